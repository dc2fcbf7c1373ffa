"""Fast, reproducible 1- to 8-bit neural network weights on ordinary CPUs.

The public API is what this module, `bitmill.onnx`, `bitmill.torch`, `bitmill.server`, `bitmill.ray` and
`bitmill.harness` export. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "FormatError",
    "Linear",
    "MoE",
    "Quantized",
    "get_num_threads",
    "load",
    "load_encoder",
    "load_weights",
    "onnx",
    "quantize",
    "quantize_model",
    "route",
    "set_num_threads",
]

if TYPE_CHECKING:
    from bitmill import onnx
    from bitmill.calibration.quantize_model import quantize_model
    from bitmill.engine.loading import load, load_encoder
    from bitmill.formats.errors import FormatError
    from bitmill.formats.weights import load_weights
    from bitmill.ops.linear import Linear
    from bitmill.ops.moe import MoE
    from bitmill.ops.quantize import quantize
    from bitmill.ops.route import route
    from bitmill.quant.quantized import Quantized
    from bitmill.runtime.pool import get_num_threads, set_num_threads
else:
    # Each name loads on first use, so that a program pays only for the parts that it needs.
    _HOMES = {
        "FormatError": "formats.errors",
        "Linear": "ops.linear",
        "MoE": "ops.moe",
        "Quantized": "quant.quantized",
        "get_num_threads": "runtime.pool",
        "load": "engine.loading",
        "load_encoder": "engine.loading",
        "load_weights": "formats.weights",
        "quantize": "ops.quantize",
        "quantize_model": "calibration.quantize_model",
        "route": "ops.route",
        "set_num_threads": "runtime.pool",
    }

    def __getattr__(name: str) -> object:
        if name in ("onnx", "server", "torch"):
            return importlib.import_module(f"bitmill.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'bitmill' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(f"bitmill.{_HOMES[name]}"), name))

    def __dir__() -> list[str]:
        return __all__
