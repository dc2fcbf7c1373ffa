"""The shared library that ONNX Runtime loads. Its entries jump through pointers that Python sets."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bitmill.simd import host
from bitmill.simd.jit import compiler, linker
from bitmill.simd.target import Target

POINTER = "bitmill_hook"  # To what registers the custom operators. The one to the provider's factory follows it.
_ENTRY = "RegisterCustomOps"
_CREATE = "CreateEpFactories"
_RELEASE = "ReleaseEpFactory"
_UNSET = b"This library works only in a Python process that has called bitmill.onnx.write_library.\0"

# While the pointer is unset, this returns a status with the message that follows the pointers.
_JUMP = """
define ptr @jump(ptr %options, ptr %api_base, ptr %pointer) nounwind {
  %hook = load ptr, ptr %pointer
  %unset = icmp eq ptr %hook, null
  br i1 %unset, label %refuse, label %go
go:
  %result = call ptr %hook(ptr %options, ptr %api_base)
  ret ptr %result
refuse:
  %get_api = load ptr, ptr %api_base
  %api = call ptr %get_api(i32 1)
  %create_status = load ptr, ptr %api
  %message = getelementptr ptr, ptr %pointer, i64 2
  %status = call ptr %create_status(i32 1, ptr %message)
  ret ptr %status
}
"""


def build() -> bytes:
    if sys.platform != "linux" or host.architecture() not in linker.MACHINES:
        return linked()
    objects = {"hook": linkable_object(host.triple())}
    return linker.shared_library(host.architecture(), objects, exports=(_ENTRY, POINTER, _CREATE, _RELEASE))


def file_name(stem: str) -> str:
    return stem + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")


def linkable_object(triple: str) -> bytes:
    export = "dllexport" if "windows" in triple else "dso_local" if "darwin" in triple else "protected"
    message = "".join(f"\\{byte:02X}" for byte in _UNSET)
    text = f"[{len(_UNSET)} x i8]"
    arguments = ", ".join(f"ptr %argument{index}" for index in range(6))
    source = f"""{_JUMP.replace("define", "define internal")}
        @{POINTER} = {export} global {{ ptr, ptr, {text} }} {{ ptr null, ptr null, {text} c"{message}" }}
        define {export} ptr @{_CREATE}({arguments}) nounwind {{
          %hook = load ptr, ptr getelementptr (ptr, ptr @{POINTER}, i64 1)
          %result = call ptr %hook({arguments})
          ret ptr %result
        }}
        define {export} ptr @{_RELEASE}(ptr %factory) nounwind {{
          ret ptr null
        }}
        define {export} ptr @{_ENTRY}(ptr %options, ptr %api_base) nounwind {{
          %result = call ptr @jump(ptr %options, ptr %api_base, ptr @{POINTER})
          ret ptr %result
        }}"""
    return compiler.to_object(source, Target("hook", triple), for_linker=True)


def linked() -> bytes:
    linkers = [[path] for name in ("cc", "clang", "gcc") if (path := shutil.which(name))]
    if importlib.util.find_spec("ziglang"):
        linkers.insert(0, [sys.executable, "-m", "ziglang", "cc"])
    complaint = "none was found"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "hook.o")
        library = Path(folder, file_name("hook"))
        source.write_bytes(linkable_object(host.triple()))
        for command in linkers:
            done = subprocess.run([*command, "-shared", "-o", library, source], capture_output=True, text=True)
            if done.returncode == 0:
                return library.read_bytes()
            complaint = f"{command[0]} said: {done.stderr.strip()}"
    raise OSError(
        f"On this system bitmill needs a linker once, to hook into ONNX Runtime, and {complaint}. "
        "Run `pip install ziglang`, or on macOS `xcode-select --install`."
    )
