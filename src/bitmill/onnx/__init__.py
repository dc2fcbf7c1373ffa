"""ONNX Runtime's operators on bitmill's kernels."""

from bitmill.onnx.hook import register, write_library
from bitmill.onnx.matmul_nbits import MatMulNBits
from bitmill.onnx.placement import placements
from bitmill.onnx.qmoe import QMoE

__all__ = ["MatMulNBits", "QMoE", "placements", "register", "write_library"]
