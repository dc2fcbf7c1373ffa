"""Arm with a dot product of bytes: Apple silicon, Graviton 2 and later, Raspberry Pi 5."""

from dataclasses import dataclass

from bitmill.simd.sums import Dot4, NibbleDot4
from bitmill.simd.target import Target, Tile
from bitmill.simd.targets.neon import Neon
from bitmill.simd.types import I8, I32
from bitmill.simd.values import Value


@dataclass(frozen=True)
class Dotprod(Neon):
    def dot4(self, largest: int) -> Dot4:
        return NibbleDot4(self) if largest > 127 else _SignedDot4()


class _SignedDot4(Dot4):
    """sdot sums straight into 32 bits, but reads codes as signed."""

    _sum: Value | None = None

    def add(self, codes: Value, activations: Value) -> None:
        b = codes.builder
        so_far = b.constant(I32[4], 0) if self._sum is None else self._sum
        product = b.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", I32[4], so_far, codes, activations.view(I8))
        self._sum = b.target.pin(product)

    def total(self) -> Value:
        assert self._sum is not None
        return self._sum


def describe(triple: str, features: frozenset[str]) -> Target:
    return Dotprod(
        "dotprod",
        triple,
        features=("neon", "dotprod"),
        dot_tile=Tile(rows=4, vectors=4),
        lut_rows=5,
        float_tile=Tile(rows=5, vectors=4),
        lut_widths=(1,),  # For 64 one-bit weights and a row, `lut` takes 3 instructions and `dot` 4.
        converts_halves=True,
    )
