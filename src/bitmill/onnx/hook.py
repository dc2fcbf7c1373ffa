"""Hooks bitmill into a session's options: its custom operators, and its execution provider."""

import ctypes
import functools
import importlib
import os
import sys
import threading
import weakref
from ctypes import c_size_t
from pathlib import Path
from typing import Any

from bitmill.base import atomic, caches
from bitmill.onnx import c_api, library, provider, sessions
from bitmill.onnx.c_api import Api, OrtError, api_at, callback
from bitmill.onnx.custom_ops import domain_of
from bitmill.onnx.operators import BY_LEVEL, KERNEL_SETTING, LUT_SETTING
from bitmill.onnx.placement import creation
from bitmill.ops.choice import check_kernel
from bitmill.simd import targets
from bitmill.simd.jit import cache, compiler

_MFD_CLOEXEC = 1

_lock = threading.RLock()
_attached: weakref.WeakSet[Any] = weakref.WeakSet()
_with_provider: weakref.WeakSet[Any] = weakref.WeakSet()
_apis_of_python: set[Api] = set()  # genai loads a copy of ONNX Runtime of its own.


def register(session_options: Any, *, kernel: str | None = None) -> None:
    """Makes sessions created with these options run MatMulNBits, QMoE and the operators around them on bitmill.

    `kernel=None` follows each node's `accuracy_level`. A session in which nothing runs on bitmill warns why.
    """
    if not hasattr(session_options, "register_custom_ops_library"):
        raise TypeError(f"session_options must be an onnxruntime.SessionOptions, not {type(session_options).__name__}.")
    name = _kernel_name(kernel)
    if (earlier := sessions.session_setting(session_options, KERNEL_SETTING)) is None:
        _attach(session_options, kernel)
        session_options.add_session_config_entry(KERNEL_SETTING, name)
    elif earlier != name:
        raise ValueError(f"These options were registered with the {earlier} kernel. Make new ones for another.")
    sessions.watch(importlib.import_module("onnxruntime").InferenceSession, _attach_if_registered, _add_provider)


def _attach_if_registered(session_options: Any) -> bool:
    """Options that were read back from a session keep their settings, and lose their custom operators."""
    if name := sessions.session_setting(session_options, KERNEL_SETTING):
        _attach(session_options, None if name == _kernel_name(None) else name)
    return bool(name)


def _attach(session_options: Any, kernel: str | None) -> None:
    with _lock:
        if session_options not in _attached:
            session_options.register_custom_ops_library(_private_library(kernel))
            _attached.add(session_options)


def _add_provider(session_options: Any) -> bool:
    """Returns whether they have it. Options that name providers of their own are left as they are."""
    onnxruntime = importlib.import_module("onnxruntime")
    with _lock:
        if c_api.takes_providers(onnxruntime) and not session_options.has_providers():
            for device in _devices(onnxruntime):
                session_options.add_provider_for_devices([device], {})
            _with_provider.add(session_options)
        return session_options in _with_provider


def provider_options(onnxruntime: Any, kernel: str | None) -> Any:
    """Returns session options with the provider alone, so that nodes outside its regions stay ONNX Runtime's."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(KERNEL_SETTING, _kernel_name(kernel))
    _add_provider(options)
    return options


@functools.cache
def _devices(onnxruntime: Any) -> list[Any]:
    onnxruntime.register_execution_provider_library(provider.NAME, _private_library(None))
    devices = {device.ep_name: device for device in onnxruntime.get_ep_devices()}
    return [devices[name] for name in provider.IN_ORDER]


def write_library(folder: str | os.PathLike[str], *, kernel: str | None = None) -> str:
    """Writes a custom-op library for hosts that take one by path, such as onnxruntime-genai, and returns its path.

    It works only in a process that has made this call.
    """
    with _lock:
        return _activate(_written(Path(folder), f"bitmill-{_kernel_name(kernel)}"), kernel, is_private=False)


def _written(folder: Path, stem: str) -> str:
    path = folder.resolve() / library.file_name(stem)
    content = _library_bytes()
    if not path.is_file() or path.read_bytes() != content:
        atomic.write_bytes(path, content)
    return str(path)


def _kernel_name(kernel: str | None) -> str:
    return BY_LEVEL if kernel is None else check_kernel(kernel)


@functools.cache
def _library_bytes() -> bytes:
    if sys.platform == "linux":
        return library.build()
    key = compiler.fingerprint(Path(library.__file__).read_text(encoding="utf-8"), targets.current())
    if (content := cache.read(key)) is None:
        cache.write(key, content := library.build())
    return content


@functools.cache
def _private_library(kernel: str | None) -> str:
    if sys.platform != "linux":
        caches.root().mkdir(parents=True, exist_ok=True)
        return _activate(_written(caches.root(), f"bitmill-own-{_kernel_name(kernel)}"), kernel, is_private=True)
    # This needs no disk that is both writable and executable. conda's Pythons lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"bitmill", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"Cannot make a file in memory: {os.strerror(ctypes.get_errno())}")
    os.write(descriptor, _library_bytes())
    return _activate(f"/proc/self/fd/{descriptor}", kernel, is_private=True)


@functools.cache
def _activate(path: str, kernel: str | None, *, is_private: bool) -> str:
    def register_custom_ops(options: int, api_base: int) -> int:
        api = api_at(api_base)
        try:
            if api.minor_version < c_api.VERSION:
                raise OrtError(f"ONNX Runtime {api.version} is too old. Install 1.22 or later.")
            if is_private:
                _apis_of_python.add(api)
            else:
                creation.begin()
            if api.minor_version >= c_api.PROVIDER_VERSION and not is_private and not _is_pythons(api):
                api.checked("AddSessionConfigEntry", options, KERNEL_SETTING.encode(), _kernel_name(kernel).encode())
                provider.append(api, options, _private_library(None))
            return api.call(
                "AddCustomOpDomain", options, domain_of(api, kernel, api.setting(options, LUT_SETTING) == "1")
            )
        except BaseException as error:  # Nothing may unwind into ONNX Runtime, or be lost on the way.
            return api.status("bitmill", error)

    hooks = (c_size_t * 2).in_dll(ctypes.CDLL(path), library.POINTER)
    hooks[:] = [callback(register_custom_ops, 2), callback(provider.create_factories, 6)]
    return path


def _is_pythons(api: Api) -> bool:
    """Python's sessions get the provider from `register` alone, which can see whether they are for the CPU."""
    if onnxruntime := sys.modules.get("onnxruntime"):
        _attach(onnxruntime.SessionOptions(), None)
    return api in _apis_of_python
