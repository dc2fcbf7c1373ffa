"""The libraries that bitmill links, without ONNX Runtime, so that they also run under emulation."""

import ctypes
import sys

import pytest

from bitmill.onnx import library
from bitmill.onnx.compiled import cpu_features
from bitmill.simd import host, jit
from bitmill.simd.jit import compiler, linker
from bitmill.simd.targets import portable
from bitmill.simd.types import I64


@pytest.mark.skipif(sys.platform != "linux", reason="ELF")
def test_the_entry_jumps_through_the_pointer(tmp_path):
    (tmp_path / "hook.so").write_bytes(library.build())
    loaded = ctypes.CDLL(str(tmp_path / "hook.so"))
    hook = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 3)(lambda options, api_base: 10 * options + api_base)
    ctypes.c_void_p.in_dll(loaded, library.POINTER).value = ctypes.cast(hook, ctypes.c_void_p).value
    assert loaded.RegisterCustomOps(ctypes.c_size_t(4), ctypes.c_size_t(2)) == 42
    factory = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 7)(lambda *arguments: int("".join(map(str, arguments))))
    (ctypes.c_void_p * 2).in_dll(loaded, library.POINTER)[1] = ctypes.cast(factory, ctypes.c_void_p).value
    assert (loaded.CreateEpFactories(*map(ctypes.c_size_t, range(1, 7))), loaded.ReleaseEpFactory(1)) == (123456, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="ELF")
def test_a_compiled_library_knows_the_cpu_as_llvm_does(tmp_path):
    listed = cpu_features.targets_for(host.triple())

    def runnable(b):
        b.finish(sum((cpu_features.can_run(b, each).to(I64) << bit for bit, each in enumerate(listed)), start=0))

    any_cpu = portable.describe(host.triple(), frozenset())
    code = compiler.to_object(jit.generate(any_cpu, runnable), any_cpu, for_linker=True)
    (tmp_path / "cpu.so").write_bytes(linker.shared_library(host.architecture(), {"find": code}, exports=["find"]))
    found = ctypes.CDLL(str(tmp_path / "cpu.so")).find()
    assert found == sum((set(each.features) <= host.features()) << bit for bit, each in enumerate(listed))
