"""Structures that Python fills and generated code reads, declared once for both."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitmill.simd.atomics import Atomic
from bitmill.simd.builder import Builder
from bitmill.simd.types import BYTES, F32, I64, U8, Type
from bitmill.simd.values import Operand, Value

CACHE_LINE = 64
_SLOT = 8  # Every field takes one 64-bit slot.

FieldValue: TypeAlias = "float | NDArray[Any] | Memory | None"


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    """Uninitialized memory that starts on a cache line."""
    spare = np.empty(count + CACHE_LINE, np.uint8)
    start = -spare.ctypes.data % CACHE_LINE
    return spare[start : start + count]


class Memory:
    """Filled records. It keeps alive every array and record that they point to."""

    def __init__(self, data: bytes, referents: list[object], is_pointer: bytes = b"") -> None:
        """`is_pointer` has a flag for each word. Without it, the records cannot be saved."""
        self.bytes = aligned_bytes(len(data))
        self.bytes[:] = np.frombuffer(data, np.uint8)
        self.address = self.bytes.ctypes.data
        self.referents = referents
        self.is_pointer = is_pointer

    def reachable(self) -> Iterator[NDArray[Any]]:
        """Yields its own bytes, and all the arrays and records that they lead to."""
        yield self.bytes
        for referent in self.referents:
            if isinstance(referent, Memory):
                yield from referent.reachable()
            elif isinstance(referent, np.ndarray):
                yield referent

    @staticmethod
    def join(parts: Iterable[Memory]) -> Memory:
        listed = list(parts)
        return Memory(
            b"".join(part.bytes.tobytes() for part in listed),
            [each for part in listed for each in part.referents],
            b"".join(part.is_pointer for part in listed),
        )

    @staticmethod
    def of_addresses(addresses: Sequence[int]) -> Memory:
        """Returns an array of pointers into memory that something else keeps alive."""
        return Memory(np.array(addresses, np.int64).tobytes(), [], b"\1" * len(addresses))


class Field:
    def __init__(self, type: Type = I64) -> None:
        self.type = type

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self.offset = len(owner.fields) * _SLOT
        owner.fields = {**owner.fields, name: self}

    def __get__(self, record: Record, owner: type[Record]) -> Value:
        return (record.address + self.offset).view(self.type).load()

    def __set__(self, record: Record, value: Operand) -> None:
        if isinstance(value, Value) and self.type.pointee:
            value = value.view(self.type.pointee)
        (record.address + self.offset).view(self.type).store(value)

    def word(self, value: FieldValue) -> float:
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous or (value.ndim == 3 and value[0].flags.c_contiguous)  # A stack's gaps.
            return value.ctypes.data
        return value.address if isinstance(value, Memory) else value or 0


class Separate(Field):
    """Far enough from the fields before it that threads which write to them do not slow each other."""

    def __set_name__(self, owner: type[Record], name: str) -> None:
        while len(owner.fields) * _SLOT % (2 * CACHE_LINE):  # Lines are fetched in pairs.
            Field().__set_name__(owner, f"gap {len(owner.fields)}")
        super().__set_name__(owner, name)


class Record:
    """Subclasses list `Field`s. On an instance, reading one emits a load and setting one a store."""

    fields: ClassVar[dict[str, Field]] = {}

    def __init__(self, address: Value, index: Operand = 0) -> None:
        self.address = address.view(U8) + index * self.size()

    @classmethod
    def size(cls) -> int:
        return len(cls.fields) * _SLOT

    @classmethod
    def parameter(cls, b: Builder) -> Self:
        return cls(b.parameter(BYTES))

    @classmethod
    def on_stack(cls, b: Builder, **values: Operand) -> Self:
        record = cls(b.stack(I64, len(cls.fields)))
        for name, value in values.items():
            cls.fields[name].__set__(record, value)
        return record

    def address_of(self, name: str) -> Value:
        field = self.fields[name]
        return (self.address + field.offset).view(field.type)

    def atomic(self, name: str) -> Atomic:
        return Atomic(self.address_of(name))

    @classmethod
    def fill(cls, **values: FieldValue) -> Memory:
        """One record in memory. Fields that are left out are zero."""
        return cls.fill_array([values])

    @classmethod
    def fill_series(cls, name: str, numbers: Sequence[int], **values: FieldValue) -> Memory:
        """Records that differ in one field. A model has thousands of experts, so it fills one and copies it."""
        first = cls.fill(**values)
        words = np.tile(first.bytes.view(np.int64), (len(numbers), 1))
        words[:, cls.fields[name].offset // _SLOT] = numbers
        return Memory(words.tobytes(), first.referents, first.is_pointer * len(numbers))

    @classmethod
    def fill_array(cls, rows: Iterable[Mapping[str, FieldValue]]) -> Memory:
        listed = list(rows)
        assert all(row.keys() <= cls.fields.keys() for row in listed)
        form = struct.Struct("".join("f4x" if field.type == F32 else "q" for field in cls.fields.values()))
        data = b"".join(form.pack(*[field.word(row.get(name)) for name, field in cls.fields.items()]) for row in listed)
        is_pointer = bytes(bool(field.type.pointee) for field in cls.fields.values())
        return Memory(data, [value for row in listed for value in row.values()], is_pointer * len(listed))
