"""ONNX Runtime's operators on bitmill's kernels."""

from bitmill.onnx.matmul_nbits import MatMulNBits

__all__ = ["MatMulNBits"]
