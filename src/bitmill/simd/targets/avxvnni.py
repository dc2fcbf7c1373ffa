"""AVX2 with a dot product of bytes: Intel since Alder Lake, AMD since Zen 5."""

from dataclasses import dataclass

from bitmill.simd.sums import Dot4
from bitmill.simd.target import Target, Tile
from bitmill.simd.targets.avx2 import Avx2
from bitmill.simd.types import I32
from bitmill.simd.values import Value


@dataclass(frozen=True)
class Vnni(Avx2):
    def dot4(self, largest: int) -> Dot4:
        return _VnniDot4()


class _VnniDot4(Dot4):
    """vpdpbusd sums straight into 32 bits and never saturates, so any code will do."""

    _sum: Value | None = None

    def add(self, codes: Value, activations: Value) -> None:
        b = codes.builder
        operands = (codes.view(I32), activations.view(I32))
        so_far = operands[0].like(0) if self._sum is None else self._sum
        name = f"llvm.x86.avx512.vpdpbusd.{8 * codes.type.nbytes}"
        self._sum = b.target.pin(b.intrinsic(name, so_far.type, so_far, *operands))

    def total(self) -> Value:
        assert self._sum is not None
        return self._sum


def describe(triple: str, features: frozenset[str]) -> Target:
    # Eight sums in flight keep two units with a latency of four busy.
    return Vnni(
        "avxvnni",
        triple,
        features=("avx2", "fma", "f16c", "avxvnni"),
        tuning="alderlake",
        vector_bytes=32,
        dot_tile=Tile(rows=4, vectors=2),
        lut_rows=4,
        float_tile=Tile(rows=6, vectors=2),
        lut_widths=(1,),  # For 128 two-bit weights and a row, `dot` takes 4 instructions and `lut` 6.
        converts_halves=True,
        checks_itself=True,
    )
