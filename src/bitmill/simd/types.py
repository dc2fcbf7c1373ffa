"""The types of generated code. Unlike LLVM's, they remember signedness and what a pointer points to."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class Type:
    kind: Literal["float", "signed", "unsigned", "pointer"]
    bits: int
    lanes: int = 1
    pointee: Type | None = None

    def __getitem__(self, lanes: int) -> Type:
        """`F32[8]` is a vector of eight floats."""
        if lanes not in self._vectors:
            self._vectors[lanes] = Type(self.kind, self.bits, lanes, self.pointee)
        return self._vectors[lanes]

    # A kernel asks for these many thousand times, so each is made once.

    @cached_property
    def _vectors(self) -> dict[int, Type]:
        return {self.lanes: self}

    @cached_property
    def pointer(self) -> Type:
        return Type("pointer", 64, pointee=self)

    @property
    def nbytes(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def suffix(self) -> str:
        """This type as it stands in the name of an overloaded intrinsic."""
        scalar = f"{'f' if self.kind == 'float' else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def __str__(self) -> str:
        return self._spelling

    @cached_property
    def _spelling(self) -> str:
        if self.kind == "float":
            scalar = {16: "half", 32: "float"}[self.bits]
        else:
            scalar = "ptr" if self.kind == "pointer" else f"i{self.bits}"
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    def literal(self, number: float) -> str:
        """One lane's worth of a constant."""
        if self.kind == "float":
            (rounded,) = struct.unpack("f", struct.pack("f", number))
            return "0x" + struct.pack(">d", rounded).hex()
        if self.kind == "pointer":
            assert number == 0, "the only constant pointer is null"
            return "null"
        assert number == int(number) and -(1 << self.bits - 1) <= number < 1 << self.bits, (number, self)
        return str(int(number))


BOOL = Type("unsigned", 1)
I8, I16, I32, I64 = (Type("signed", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("unsigned", bits) for bits in (8, 16, 32, 64))
F16 = Type("float", 16)
F32 = Type("float", 32)
BYTES = U8.pointer
FLOATS = F32.pointer
