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

# A model's opset_import for com.microsoft, as protobuf spells it, and the entry that marks external data.
_DOMAIN = b"\x0a\x0dcom.microsoft\x10"
_IMPORT = b"\x42\x11" + _DOMAIN + b"\x01"
_EXTERNAL = b"\x0a\x08location\x12"
_EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"


class _Creation(threading.local):
    stands_aside = False  # The operators then go by other names, and replace nothing.
    nodes = 0


creation = _Creation()
_external_folder_lock = threading.Lock()


@dataclass(frozen=True)
class _Source:
    """What a session is made from: a path, or else bytes."""

    path: str | None
    content: bytes | None
    external_folder: str | None = None
    is_ort_format: bool = False


@functools.cache
def watch(session_class: Any, attach: Callable[[Any], bool]) -> None:
    """`attach` readies a session's options, and says whether they are registered."""
    create = session_class._create_inference_session

    @functools.wraps(create)
    def create_with_bitmill(session: Any, *arguments: Any, **keywords: Any) -> None:
        plainly = functools.partial(create, session, *arguments, **keywords)
        if session._sess_options is None or not attach(session._sess_options):
            plainly()
            return
        source = _importing_our_domain(_Source(session._model_path, session._model_bytes))
        with _made_from(session, source):
            reason = _create(plainly)
        if reason and source.is_ort_format:
            reason = "ONNX Runtime keeps its own kernels for a model in .ort format. Use the .onnx file."
        if reason:
            warnings.warn(f"No node of this session runs on bitmill: {reason}", stacklevel=3)

    session_class._create_inference_session = create_with_bitmill


def _create(create: Callable[[], None]) -> str | None:
    """Returns the reason, if ONNX Runtime runs all of the session by itself."""
    creation.nodes = 0
    try:
        create()
    except Exception as error:  # ONNX Runtime's have no narrower base.
        creation.stands_aside = True
        try:
            create()
        except Exception:
            raise error from None
        finally:
            creation.stands_aside = False
        return str(error)
    return (
        None if creation.nodes else "it has no MatMulNBits or QMoE on the CPU. Use a model that is quantized in blocks."
    )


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
