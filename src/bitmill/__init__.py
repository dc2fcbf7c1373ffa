"""Fast, reproducible 1- to 8-bit neural network weights on ordinary CPUs.

The public API is what this module and `bitmill.onnx` export. Everything else is private.
"""

from bitmill import onnx
from bitmill.formats.errors import FormatError
from bitmill.ops.linear import Linear
from bitmill.ops.quantize import quantize
from bitmill.quant.quantized import Quantized
from bitmill.runtime.pool import get_num_threads, set_num_threads

__all__ = ["FormatError", "Linear", "Quantized", "get_num_threads", "onnx", "quantize", "set_num_threads"]
