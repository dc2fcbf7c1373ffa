"""A GGUF file's header. Every count is checked against the file's size before it is believed.

The layout is specified in ggml's `docs/gguf.md` and `include/gguf.h`.
"""

import contextlib
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitmill.base.errors import FormatError
from bitmill.base.files import SourceFile

Keys = dict[str, Any]  # A file's metadata.

MAX_ITEMS = 1 << 20  # Strings in one array. The largest vocabularies have half as many merges.
MAX_ENTRIES = 1 << 16  # Keys, and tensors.
MAX_HEADER_BYTES = 256 << 20
_FIRST_READ = 2 << 20
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_STRING = 8
_ARRAY = 9


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # Arrays of numbers are NumPy arrays.
    tensors: list[TensorInfo]
    data_start: int


def read_header(file: SourceFile) -> Header:
    if not is_gguf(file.path):
        raise FormatError(
            f"{file.path} is not a GGUF file. If it is a Git LFS pointer or a web page, download the model itself."
        )
    return _Cursor(file.path, file.size, lambda start, nbytes: file.read(start, nbytes).tobytes()).header()


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def keys_of(size: int, read: Callable[[int, int], bytes]) -> Keys:
    """Reads a file of this size only as far as its keys go. If they are damaged, it returns none."""
    cursor = _Cursor(Path(), size, read)
    with contextlib.suppress(FormatError, struct.error):
        cursor.keys()
        return cursor.metadata
    return {}


class _Cursor:
    def __init__(self, path: Path, size: int, read: Callable[[int, int], bytes]) -> None:
        self._path = path
        self._read = read
        self._content = b""  # As much of the file as has been needed.
        self._at = 4
        self._end = min(size, MAX_HEADER_BYTES)
        self._reading = "the header"
        self._strings_left = 2 * MAX_ITEMS
        self.metadata: dict[str, Any] = {}

    def keys(self) -> int:
        """Returns the number of tensors, which come next."""
        if (version := self._number("I")) not in (2, 3):
            raise FormatError(f"{self._path} has GGUF version {version}. bitmill reads little-endian versions 2 and 3.")
        tensor_count = self._count(MAX_ENTRIES, 24)
        key_count = self._count(MAX_ENTRIES, 13)
        for _ in range(key_count):
            key = self._string()
            self._reading = f"the key {key:.80}"
            if key in self.metadata:
                raise self._damaged("it appears twice")
            self.metadata[key] = self._value(self._number("I"))
        return tensor_count

    def header(self) -> Header:
        tensors = [self._tensor() for _ in range(self.keys())]
        metadata = self.metadata
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment & alignment - 1:
            raise self._damaged("general.alignment is not a power of two")
        return Header(metadata, tensors, -(-self._at // alignment) * alignment)

    def _tensor(self) -> TensorInfo:
        name = self._string()
        self._reading = f"the tensor {name:.80}"
        if not 1 <= (rank := self._number("I")) <= 4:
            raise self._damaged(f"it has {rank} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(rank)]))
        return TensorInfo(name, shape, self._number("I"), self._number("Q"))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(self._form(kind))
        if (kind := self._number("I")) == _STRING:
            count = self._count(min(MAX_ITEMS, self._strings_left), 8)
            self._strings_left -= count
            return self._strings(count)
        dtype = np.dtype(self._form(kind))
        return np.frombuffer(self._take(self._number("Q") * dtype.itemsize), dtype)

    def _form(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damaged(f"it has a value of type {kind}")
        return "<" + _NUMBERS[kind]

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """One tight loop, because a vocabulary has hundreds of thousands."""
        content = self._content
        strings = []
        stop = self._at
        for _ in range(count):
            start = stop + 8
            if start > len(content):
                content = self._up_to(start)
            if (stop := start + _LENGTH.unpack_from(content, stop)[0]) > len(content):
                content = self._up_to(stop)
            strings.append(content[start:stop].decode("utf-8", "replace"))
        self._at = stop
        return strings

    def _number(self, form: str) -> Any:
        return struct.unpack(form, self._take(struct.calcsize(form)))[0]

    def _count(self, maximum: int, bytes_each: int) -> int:
        count: int = self._number("Q")
        if count > maximum or count * bytes_each > self._end - self._at:
            raise self._damaged(f"it claims {count:,} items")
        return count

    def _take(self, count: int) -> bytes:
        start = self._at
        self._at += count
        return self._up_to(self._at)[start : self._at]

    def _up_to(self, stop: int) -> bytes:
        if stop > self._end:
            raise self._damaged("it runs past the end")
        if stop > (held := len(self._content)):
            self._content += self._read(held, min(max(stop, 2 * held, _FIRST_READ), self._end) - held)
        return self._content

    def _damaged(self, problem: str) -> FormatError:
        return FormatError(f"{self._path} is damaged or cut short, at {self._reading}: {problem}. Download it again.")
