"""ONNX Runtime's operators on bitmill's kernels."""

from typing import TYPE_CHECKING

from bitmill.base.lazy_imports import lazy_attributes

__all__ = ["MatMulNBits", "QMoE", "compile", "placements", "register", "write_library"]

if TYPE_CHECKING:
    from bitmill.onnx.compiled.build import compile
    from bitmill.onnx.hook import register, write_library
    from bitmill.onnx.matmul_nbits import MatMulNBits
    from bitmill.onnx.placement import placements
    from bitmill.onnx.qmoe import QMoE
else:
    _HOMES = {"MatMulNBits": "matmul_nbits", "QMoE": "qmoe", "placements": "placement", "compile": "compiled.build"}
    __getattr__ = lazy_attributes(__name__, _HOMES | dict.fromkeys(("register", "write_library"), "hook"))

    def __dir__() -> list[str]:
        return __all__
