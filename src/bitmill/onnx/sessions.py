"""Sees to it that a session with registered options is created if it could be without them.

A custom operator cannot see the model that it is about to meet, so this wraps the method of
`onnxruntime.InferenceSession` that creates sessions. Those with other options pass straight through.
"""

import functools
import mmap
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitmill.onnx import provider
from bitmill.onnx.placement import creation

# A model's opset_import for com.microsoft, as protobuf spells it, and the entry that marks external data.
_DOMAIN = b"\x0a\x0dcom.microsoft\x10"
_IMPORT = b"\x42\x11" + _DOMAIN + b"\x01"
_EXTERNAL = b"\x0a\x08location\x12"
_EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"
_ONLY_CPU: tuple[Any, ...] = (None, [], (), [provider.CPU], (provider.CPU,), [(provider.CPU, {})])
_external_folder_lock = threading.Lock()


@dataclass(frozen=True)
class _Source:
    """What a session is made from: a path, or else bytes."""

    path: str | None
    content: bytes | None
    external_folder: str | None = None
    is_ort_format: bool = False


@functools.cache
def watch(session_class: Any, attach: Callable[[Any], bool], add_provider: Callable[[Any], bool]) -> None:
    """`attach` readies a session's options, and says whether they are registered. `add_provider` is like it."""
    create = session_class._create_inference_session

    @functools.wraps(create)
    def create_with_bitmill(session: Any, providers: Any, provider_options: Any, *more: Any, **keywords: Any) -> None:
        options = session._sess_options
        if options is None or not attach(options):
            create(session, providers, provider_options, *more, **keywords)
            return
        source = _importing_our_domain(_Source(session._model_path, session._model_bytes))
        is_for_cpu = not any(provider_options or ()) and providers in _ONLY_CPU
        # A graph with a provider's own nodes cannot be saved.
        fuses = is_for_cpu and not source.is_ort_format and not options.optimized_model_filepath
        if is_for_cpu and add_provider(options):
            providers = provider_options = None  # Or those of the options would not count.
        with _made_from(session, source):
            reason = _create(functools.partial(create, session, providers, provider_options, *more, **keywords), fuses)
        creation.keep_with(session)
        # Programs pass these on to other sessions.
        session._providers = [name for name in session._providers if name != provider.NAME]
        session._provider_options.pop(provider.NAME, None)
        if reason and source.is_ort_format:
            reason = "ONNX Runtime keeps its own kernels for a model in .ort format. Use the .onnx file."
        if reason:
            warnings.warn(f"No node of this session runs on bitmill: {reason}", stacklevel=3)

    session_class._create_inference_session = create_with_bitmill


def _create(create: Callable[[], None], fuses: bool) -> str | None:
    """Creates the session with regions, or else with single nodes, or else without bitmill.

    Returns the reason if no node runs on it.
    """
    refusal = first = _refusal(create, fuses=fuses)
    cause = first or creation.failure
    if first and fuses:
        refusal = _refusal(create)
    if cause and not refusal:
        warnings.warn(f"bitmill runs this session's matrices one by one, and no more: {cause}", stacklevel=4)
    if refusal:
        if _refusal(create, stands_aside=True):
            raise refusal
        return str(refusal)
    if any(each.kernel for each in creation.placements.values()):
        return None
    return "it has no MatMulNBits or QMoE on the CPU. For a float model, run `bitmill quantize MODEL -o FILE.onnx`."


def _refusal(create: Callable[[], None], *, fuses: bool = False, stands_aside: bool = False) -> Exception | None:
    creation.begin()
    creation.fuses = fuses
    creation.stands_aside = stands_aside
    try:
        create()
    except Exception as error:  # ONNX Runtime's have no narrower base.
        return error
    finally:
        creation.fuses = True
        creation.stands_aside = False
    return None


def _importing_our_domain(source: _Source) -> _Source:
    """With custom operators in com.microsoft, a model that does not import that domain gets version 1000 of it.

    That version has none of the operators that ONNX Runtime fuses nodes into, such as Gelu.
    """
    if not source.path:
        return _with_import(source, source.content or b"")
    with suppress(OSError, ValueError), Path(source.path).open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _with_import(source, content)
    return source  # ONNX Runtime says what is wrong with the file.


def _with_import(source: _Source, content: bytes | mmap.mmap) -> _Source:
    if content[4:8] == b"ORTM":
        return _Source(source.path, source.content, is_ort_format=True)
    if content.rfind(_DOMAIN) >= 0:
        return source
    has_external_data = source.path and content.find(_EXTERNAL) >= 0
    folder = str(Path(str(source.path)).absolute().parent) if has_external_data else None
    return _Source(None, b"".join([content, _IMPORT]), folder)  # Protobuf merges messages that follow each other.


@contextmanager
def _made_from(session: Any, source: _Source) -> Iterator[None]:
    """Afterwards the session names what it was given, as its users expect."""
    given = session._model_path, session._model_bytes
    session._model_path = source.path
    session._model_bytes = source.content
    try:
        with _external_data_in(source.external_folder, session._sess_options):
            yield
    finally:
        session._model_path, session._model_bytes = given


@contextmanager
def _external_data_in(folder: str | None, options: Any) -> Iterator[None]:
    if folder is None:
        yield
        return
    with _external_folder_lock:
        if session_setting(options, _EXTERNAL_FOLDER) != folder:
            options.add_session_config_entry(_EXTERNAL_FOLDER, folder)
        yield


def session_setting(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None
