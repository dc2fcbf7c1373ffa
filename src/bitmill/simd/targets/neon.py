"""Any 64-bit Arm CPU, such as a Raspberry Pi 4."""

from dataclasses import dataclass

from bitmill.simd.builder import Builder
from bitmill.simd.sums import Dot4, RunningSum, Start
from bitmill.simd.target import Target
from bitmill.simd.types import I8, I16, I32, U16
from bitmill.simd.values import Value


@dataclass(frozen=True)
class Neon(Target):
    registers_per_sum = 2

    def lookup_nibbles(self, table: Value, indices: Value) -> Value:
        return table.builder.intrinsic("llvm.aarch64.neon.tbl1.v16i8", table.type, table, indices)

    def weigh_pairs(self, unsigned: Value, even: int, odd: int) -> list[Value]:
        # Each term folds into the addition that follows, as uadalp and usra.
        both = unsigned.builder.intrinsic("llvm.aarch64.neon.uaddlp.v8i16.v16i8", U16[8], unsigned)
        return [both * even, *([(unsigned.view(U16) >> 8) * (odd - even)] if odd != even else [])]

    def dot4(self, largest: int, start: Start | None = None) -> Dot4:
        return _WideningDot4(largest, start)

    def pin(self, value: Value) -> Value:
        return value.builder.emit(value.type, f'call {value.type} asm sideeffect "", "=w,0"({value})')

    def pause(self, b: Builder) -> None:
        b.intrinsic("llvm.aarch64.isb", None, b.constant(I32, 15))  # `yield` takes no time on most cores.


class _WideningDot4(Dot4):
    """smlal keeps a 16-bit sum for each byte. They are added in fours only at the end."""

    def __init__(self, largest: int, start: Start | None) -> None:
        self._safe_steps = 32767 // (largest * 127)  # 17 at 4 bits, 2 at 7 bits.
        self._halves = (RunningSum(), RunningSum())
        self._wide = RunningSum()
        self._start = start

    def add(self, codes: Value, activations: Value) -> None:
        if self._halves[0].terms == self._safe_steps:
            self._wide.add(self._widened())
            self._halves = (RunningSum(), RunningSum())
        for half, c, a in zip(self._halves, codes.view(I8).split(2), activations.view(I8).split(2), strict=True):
            half.add(c.builder.intrinsic("llvm.aarch64.neon.smull.v8i16", I16[8], c, a))

    def total(self) -> Value:
        total = self._wide.value + self._widened() if self._wide.terms else self._widened()
        return total if self._start is None else total + self._start()

    def _widened(self) -> Value:
        b = self._halves[0].value.builder
        pairs = (b.intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", I32[4], half.value) for half in self._halves)
        return b.intrinsic("llvm.aarch64.neon.addp.v4i32", I32[4], *pairs)


def describe(triple: str, features: frozenset[str]) -> Target:
    return Neon("neon", triple, features=("neon",), converts_halves=True)
