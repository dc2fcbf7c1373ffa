"""Arm with a matrix product of bytes: Graviton 3 and later, Neoverse N2, Cortex-A510, A710 and X2."""

from dataclasses import dataclass
from functools import partial

from bitmill.simd.sums import Dot4, FusedDot4, Start
from bitmill.simd.target import Target
from bitmill.simd.targets.dotprod import sum_products
from bitmill.simd.targets.neon import Neon
from bitmill.simd.tiles import DotTile
from bitmill.simd.types import I32, I64, U8
from bitmill.simd.values import Value, concatenate


@dataclass(frozen=True)
class I8mm(Neon):
    largest_code = 255
    registers_per_sum = 1

    def dot4(self, largest: int, start: Start | None = None) -> Dot4:
        return FusedDot4(partial(sum_products, "usdot"), start)

    def dot_tile(self, rows: int, largest: int) -> type[DotTile]:
        return DotTile if rows % 2 else _MatrixTile


class _MatrixTile(DotTile):
    """usmmla multiplies eight inputs of two columns by those of two rows. Its four sums are [column][row]."""

    quads = 2

    def __init__(self, target: Target, largest: int, starts: list[Value], vectors: int) -> None:
        self._target = target
        pairs = (
            concatenate([start.load() for start in starts[row : row + 2]]).repeat(2) for row in range(0, len(starts), 2)
        )
        self._blocks = [[pair] * (2 * vectors) for pair in pairs]  # [two rows][two columns]

    @staticmethod
    def arrange(quads: list[Value]) -> list[Value]:
        first, second = (quad.view(I32) for quad in quads)
        return [first.shuffle([c, 4 + c, c + 1, 5 + c], second).view(U8) for c in (0, 2)]

    def add(self, codes: list[list[Value]], activations: list[Value]) -> None:
        for index, blocks in enumerate(self._blocks):
            q = concatenate([address.view(I64).load() for address in activations[2 * index : 2 * index + 2]])
            for place, columns in enumerate(half for vector in codes for half in vector):
                blocks[place] = self._target.pin(sum_products("usmmla", blocks[place], columns, q))

    def totals(self) -> list[list[Value]]:
        return [
            [left.shuffle(range(row, 8, 2), right) for left, right in zip(blocks[::2], blocks[1::2], strict=True)]
            for blocks in self._blocks
            for row in range(2)
        ]


def describe(triple: str, features: frozenset[str]) -> Target:
    return I8mm("i8mm", triple, features=("neon", "dotprod", "i8mm"), converts_halves=True)
