"""AVX2 with a dot product of bytes: Intel since Alder Lake, AMD since Zen 5."""

from dataclasses import dataclass
from functools import partial

from bitmill.simd.sums import Dot4, FusedDot4, Start
from bitmill.simd.target import Target
from bitmill.simd.targets.avx2 import Avx2
from bitmill.simd.types import I32, I64, U8, U32
from bitmill.simd.values import Value

HINTS = ("fast-dpwssd",)  # Else LLVM splits vpdpwssd in two for its latency, and halves its rate.


@dataclass(frozen=True)
class Vnni(Avx2):
    largest_code = 255  # vpdpbusd never saturates.

    def dot4(self, largest: int, start: Start | None = None) -> Dot4:
        return FusedDot4(partial(_sum_products, "vpdpbusd"), start)

    def add_pair_products(self, total: Value, pairs: Value, pair: Value) -> Value:
        return _sum_products("vpdpwssd", total, pairs, total.like(pair.view(I32)))

    def move_bits(self, words: Value, mask: int, left: int) -> Value:
        if "gfni" not in self.features or not left:
            return super().move_bits(words, mask, left)
        # GFNI multiplies each byte by a matrix of bits, whose last byte picks the result's lowest bit.
        matrix = sum(1 << bit - left << 8 * (7 - bit) for bit in range(8) if mask >> bit & 1)
        b = words.builder
        operand = words.view(U8)
        matrices = b.constant(I64[operand.type.lanes // 8], matrix).view(U8)
        name = f"llvm.x86.vgf2p8affineqb.{8 * operand.type.nbytes}"
        return b.intrinsic(name, operand.type, operand, matrices, b.constant(U8, 0)).view(U32)

    def lookup16(self, table: Value, indices: Value) -> Value:
        if "avx512vbmi" not in self.features:
            return super().lookup16(table, indices)
        # vpermb looks in the whole register. With the table repeated, the indices need no mask.
        name = f"llvm.x86.avx512.permvar.qi.{8 * indices.type.nbytes}"
        return table.builder.intrinsic(name, indices.type, table.repeat(indices.type.lanes // 16), indices)


def _sum_products(mnemonic: str, total: Value, first: Value, second: Value) -> Value:
    name = f"llvm.x86.avx512.{mnemonic}.{8 * total.type.nbytes}"
    return total.builder.intrinsic(name, total.type, total, first.view(I32), second.view(I32))


def describe(triple: str, features: frozenset[str]) -> Target:
    return Vnni(
        "avxvnni",
        triple,
        features=("avx2", "fma", "f16c", "avxvnni", *features & {"gfni"}),
        llvm_cpu="alderlake",
        llvm_hints=HINTS,
        vector_bytes=32,
        converts_halves=True,
        checks_itself=True,
    )
