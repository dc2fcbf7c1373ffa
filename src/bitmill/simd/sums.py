"""Unrolled sums in registers, and the dot products of bytes that any target can build from its primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from bitmill.simd.types import I8, I32
from bitmill.simd.values import Value

if TYPE_CHECKING:
    from bitmill.simd.target import Target

# Loads what a sum starts from. Some add it last, and have no register for it until then.
Start = Callable[[], Value]


class RunningSum:
    """An unrolled sum, kept in the order written."""

    value: Value

    def __init__(self) -> None:
        self.terms = 0

    def add(self, *terms: Value) -> None:
        for term in terms:
            self.value = term.builder.target.pin(self.value + term if self.terms else term)
            self.terms += 1


class Dot4:
    """A running sum: each 32-bit lane gains the dot product of its four codes and four activations.

    Codes are unsigned bytes, and activations signed bytes from -127 to 127. The sum is exact.
    """

    def add(self, codes: Value, activations: Value) -> None:
        raise NotImplementedError

    def total(self) -> Value:
        raise NotImplementedError


class PairwiseDot4(Dot4):
    """Sums in 16 bits for as long as that is safe."""

    def __init__(self, target: Target, largest: int, start: Start | None) -> None:
        self._target = target
        # A step adds at most 2 * largest * 127: 43 steps fit at 2 bits, 8 at 4 bits, 1 at 7 bits.
        self._safe_steps = 32767 // (2 * largest * 127)
        self._narrow = RunningSum()
        self._wide = RunningSum()
        self._start = start

    def add(self, codes: Value, activations: Value) -> None:
        if self._narrow.terms == self._safe_steps:
            self._wide.add(self._target.add_pairs(self._narrow.value))
            self._narrow = RunningSum()
        self._narrow.add(self._target.dot2(codes, activations.view(I8)))

    def total(self) -> Value:
        widened = self._target.add_pairs(self._narrow.value)
        total = self._wide.value + widened if self._wide.terms else widened
        return total if self._start is None else total + self._start()


class FusedDot4(Dot4):
    """One instruction that sums straight into 32 bits."""

    def __init__(self, instruction: Callable[[Value, Value, Value], Value], start: Start | None) -> None:
        self._instruction = instruction  # (sum, codes, activations)
        self._sum = start() if start else None

    def add(self, codes: Value, activations: Value) -> None:
        so_far = codes.view(I32).like(0) if self._sum is None else self._sum
        self._sum = codes.builder.target.pin(self._instruction(so_far, codes, activations))

    def total(self) -> Value:
        assert self._sum is not None
        return self._sum
