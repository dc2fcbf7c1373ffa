"""Sequentially consistent operations on a 64-bit word that threads share."""

from bitmill.simd.types import BOOL, I64
from bitmill.simd.values import Operand, Value


class Atomic:
    def __init__(self, address: Value) -> None:
        self._address = address
        self._builder = address.builder

    def load(self) -> Value:
        return self._builder.emit(I64, f"load atomic i64, {self._address} seq_cst, align 8")

    def add(self, amount: Operand) -> Value:
        """Returns the old value, as `exchange` does."""
        return self._update("add", amount)

    def exchange(self, new: Operand) -> Value:
        return self._update("xchg", new)

    def replace(self, expected: Operand, new: Operand) -> Value:
        """Stores `new` if the word is `expected`, and says whether it was."""
        b = self._builder
        operands = f"{self._address}, {b.value(I64, expected)}, {b.value(I64, new)}"
        outcome = b.emit(I64, f"cmpxchg {operands} seq_cst seq_cst")
        return b.emit(BOOL, f"extractvalue {{ i64, i1 }} {outcome.name}, 1")

    def _update(self, operation: str, operand: Operand) -> Value:
        b = self._builder
        return b.emit(I64, f"atomicrmw {operation} {self._address}, {b.value(I64, operand)} seq_cst")
