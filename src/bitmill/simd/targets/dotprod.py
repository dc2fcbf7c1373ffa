"""Arm with a dot product of bytes: Apple silicon, Graviton 2 and later, Raspberry Pi 5."""

from dataclasses import dataclass
from functools import partial

from bitmill.simd.sums import Dot4, FusedDot4, Start
from bitmill.simd.target import Target
from bitmill.simd.targets.neon import Neon
from bitmill.simd.types import I8
from bitmill.simd.values import Value


@dataclass(frozen=True)
class Dotprod(Neon):
    registers_per_sum = 1

    def dot4(self, largest: int, start: Start | None = None) -> Dot4:
        """sdot reads codes as signed."""
        return FusedDot4(partial(sum_products, "sdot"), start)


def sum_products(mnemonic: str, total: Value, codes: Value, activations: Value) -> Value:
    name = f"llvm.aarch64.neon.{mnemonic}.v4i32.v16i8"
    return total.builder.intrinsic(name, total.type, total, codes, activations.view(I8))


def describe(triple: str, features: frozenset[str]) -> Target:
    return Dotprod("dotprod", triple, features=("neon", "dotprod"), converts_halves=True)
