"""`bitmill.onnx.compile`: a session is made as `register` makes it, and its regions are written down."""

import ctypes
import importlib
import os
import sys
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bitmill.base import atomic
from bitmill.base.errors import FormatError
from bitmill.kernels.matmul import dot, matrix_unit
from bitmill.onnx import hook
from bitmill.onnx.c_api import PROVIDER_VERSION, takes_providers
from bitmill.onnx.compiled import cpu_features, image, plugin
from bitmill.onnx.placement import creation
from bitmill.runtime.pool import function_address, yield_core
from bitmill.simd import host, jit
from bitmill.simd.jit import compiler, linker
from bitmill.simd.records import Memory
from bitmill.simd.targets import portable

MODEL = "model.onnx"
OTHER_CONSTANTS = "model.onnx.data"
WEIGHTS = "model.bitmill"
LIBRARY = "libbitmill_provider.so"
_FILES = (MODEL, OTHER_CONSTANTS, WEIGHTS, LIBRARY)


def compile(model: str | os.PathLike[str], folder: str | os.PathLike[str], *, kernel: str | None = None) -> None:
    """Writes a model and an execution provider's library that any host of ONNX Runtime can load, without Python.

    `kernel` is as in `register`. An earlier output in the folder is replaced.
    """
    model, folder = Path(model), Path(folder)
    onnxruntime = _onnxruntime()
    options = hook.provider_options(onnxruntime, kernel)
    if not model.is_file():
        raise FileNotFoundError(f"{model} is not a file. Give the path of an .onnx file.")
    _require_ours(folder, model)
    with atomic.replacing_folder(folder, _FILES, like=MODEL) as new:
        writer = _Writer(new)
        with creation.saving_with(writer.save):
            try:
                onnxruntime.ModelCompiler(
                    options,
                    str(model),
                    external_initializers_file_path=OTHER_CONSTANTS,
                    # What a session has done by the time that it looks for regions.
                    graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
                ).compile_to_file(str(new / MODEL))
            except Exception as error:  # ONNX Runtime's have no narrower base.
                raise writer.failure or FormatError(f"{model} cannot be compiled: {error}") from None
        _review(model, writer)


def _onnxruntime() -> Any:
    if sys.platform != "linux" or host.architecture() not in linker.MACHINES:
        raise OSError("bitmill compiles models only on Linux, for x86-64 or 64-bit Arm.")
    try:
        onnxruntime = importlib.import_module("onnxruntime")
    except ImportError:
        raise ValueError("Compiling needs ONNX Runtime: pip install 'bitmill[onnx]'.") from None
    if not takes_providers(onnxruntime):
        raise ValueError(f"Compiling needs ONNX Runtime 1.{PROVIDER_VERSION} or later: pip install -U onnxruntime.")
    return onnxruntime


def _require_ours(folder: Path, model: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Give a folder.")
    atomic.finish(folder)
    taken = [folder / name for name in _FILES if (folder / name).exists()]
    if taken and (not (folder / LIBRARY).exists() or model.resolve() in map(Path.resolve, taken)):
        raise FileExistsError(f"Compiling would replace {taken[0]}, which is not its own. Choose another folder.")


def _review(model: Path, writer: "_Writer") -> None:
    left = [
        each for each in creation.placements.values() if not each.kernel and each.operator in ("MatMulNBits", "QMoE")
    ]
    if not writer.has_saved:
        advice = f"Run `bitmill quantize {model} -o FILE.onnx` first, if it is a float model."
        reason = creation.failure or (f"{left[0]}." if left else f"It has no MatMulNBits or QMoE. {advice}")
        raise ValueError(f"No part of {model} can be compiled. {reason}")
    if left:
        warnings.warn(f"{len(left)} quantized nodes stay with ONNX Runtime. The first is {left[0]}.", stacklevel=3)


class _Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.has_saved = False
        self.failure: OSError | None = None  # ONNX Runtime passes on only the text of an error.

    def save(self, regions: list[Memory]) -> list[dict[str, int | str]]:
        """Returns the attributes of each region's `EPContext` node."""
        assert not self.has_saved
        try:
            saved = image.write(self._folder / WEIGHTS, regions)
            names = [f"{saved.checksum % 2**64:016x}-{index}" for index in range(len(regions))]
            (self._folder / LIBRARY).write_bytes(library(host.triple(), saved, names))
        except OSError as error:
            self.failure = error
            raise
        self.has_saved = True
        shared: dict[str, int | str] = {
            "source": plugin.SOURCE,
            "embed_mode": 0,
            "ep_cache_context": WEIGHTS,
            "ep_sdk_version": version("bitmill"),
            "hardware_architecture": host.architecture(),
        }
        return [shared | {"partition_name": name} for name in names]


def library(triple: str, saved: image.Image, partitions: list[str]) -> bytes:
    imported = _c_functions()
    kernels = {address: jit.kernel_at(address) for address in saved.functions if address not in imported}
    targets = cpu_features.targets_for(triple)
    objects = {}
    symbols = {}
    for number, target in enumerate(targets):
        names = imported | {address: f"target{number}.kernel{index}" for index, address in enumerate(kernels)}
        symbols[target] = [names[address] for address in saved.functions]
        for address, (kernel, settings) in kernels.items():
            # AMX's use is settled by timing it, which a library does not do.
            objects[names[address]] = jit.object_code(
                target, dot.multiply if kernel is matrix_unit.multiply else kernel, *settings
            )
    any_cpu = portable.describe(triple, frozenset())
    sources = {
        "CreateEpFactories": jit.generate(
            any_cpu, plugin.create_factories, plugin.Contents(saved, partitions, symbols)
        ),
        "ReleaseEpFactory": jit.generate(any_cpu, plugin.release_factory),
    }
    objects |= {name: compiler.to_object(source, any_cpu, for_linker=True) for name, source in sources.items()}
    return linker.shared_library(triple.partition("-")[0], objects, exports=sources)


def _c_functions() -> dict[int, str]:
    """Names the C library's function for each that a region's record points to."""
    return {
        function_address(ctypes.pythonapi.PyMem_RawMalloc): "malloc",
        function_address(ctypes.pythonapi.PyMem_RawFree): "free",
        function_address(ctypes.memmove): "memmove",
        function_address(ctypes.memset): "memset",
        yield_core(): "sched_yield",
    }
