"""Fast, reproducible 1- to 8-bit neural network weights on ordinary CPUs.

The public API is what this module, `bitmill.onnx`, `bitmill.torch`, `bitmill.server`, `bitmill.ray` and
`bitmill.harness` export. Everything else is private.
"""

from typing import TYPE_CHECKING

from bitmill.base.lazy_imports import lazy_attributes

__all__ = [
    "FormatError",
    "Linear",
    "MoE",
    "Quantized",
    "compare",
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
    from bitmill.base.errors import FormatError
    from bitmill.calibration.quantize_model import quantize_model
    from bitmill.checkpoints.weights import load_weights
    from bitmill.engine.encoder import load_encoder
    from bitmill.engine.evaluation.comparison import compare
    from bitmill.engine.model import load
    from bitmill.ops.linear import Linear
    from bitmill.ops.moe import MoE
    from bitmill.ops.quantize import quantize
    from bitmill.ops.route import route
    from bitmill.quant.quantized import Quantized
    from bitmill.runtime.pool import get_num_threads, set_num_threads
else:
    _HOMES = {
        "FormatError": "base.errors",
        "Linear": "ops.linear",
        "MoE": "ops.moe",
        "Quantized": "quant.quantized",
        "compare": "engine.evaluation.comparison",
        "get_num_threads": "runtime.pool",
        "load": "engine.model",
        "load_encoder": "engine.encoder",
        "load_weights": "checkpoints.weights",
        "quantize": "ops.quantize",
        "quantize_model": "calibration.quantize_model",
        "route": "ops.route",
        "set_num_threads": "runtime.pool",
    }
    __getattr__ = lazy_attributes(__name__, _HOMES | dict.fromkeys(("onnx", "server", "torch"), ""))

    def __dir__() -> list[str]:
        return __all__
