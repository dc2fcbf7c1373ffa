"""The tensors of PyTorch's own files, such as pytorch_model.bin.

Such a file is a pickle, which may name any function to call. Here it gets only stand-ins that describe tensors.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from bitmill.base.errors import FormatError

_MAX_PICKLE_BYTES = 64 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a file in a ZIP archive. It ends with the lengths of two more fields.
_TYPES = {"Float": "F32", "Half": "F16", "BFloat16": "BF16", "Double": "F64", "Long": "I64", "Int": "I32"}
_TYPES |= {"Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL"}
_ITEM_BYTES = {type: int("".join(filter(str.isdigit, type)) or 8) // 8 for type in _TYPES.values()}


class Stored(NamedTuple):
    type: str  # As safetensors calls it.
    start: int  # In bytes.
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In items.

    @property
    def items_spanned(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return last + 1 if math.prod(self.shape) else 0


class _Storage(NamedTuple):
    type: str
    key: str


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        start = file.tell()
        head = file.read(_MAX_PICKLE_BYTES)
        for opcode, argument, position in pickletools.genops(head):  # A huge index would be allocated.
            if opcode.name.endswith("PUT") and argument > position:  # type: ignore[operator]
                raise ValueError("its pickle is malformed")
        file.seek(start + (position or 0) + 1)
        super().__init__(io.BytesIO(head))
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name.removesuffix("Storage") in _TYPES:
                return _TYPES[name.removesuffix("Storage")]
        raise ValueError(f"it asks to run {module:.40}.{name:.40}, and bitmill runs no code from a model's files")

    def persistent_load(self, identity: Any) -> _Storage:
        _, type, key, *_ = identity
        return self.storages.setdefault(key, _Storage(type, key))


def read_index(path: Path) -> dict[str, Stored]:
    try:
        with path.open("rb") as file:
            views, extents = _archive(file) if file.read(2) == b"PK" else _before_archives(file)
        return {str(name): _placed(view, *extents[view.storage.key], path) for name, view in views.items()}
    except (ValueError, TypeError, LookupError, AttributeError, EOFError, ArithmeticError, *_LIBRARY_ERRORS) as error:
        raise FormatError(f"{path} is damaged, or is more than a dict of tensors: {error!s:.200}.") from None


_LIBRARY_ERRORS = (pickle.UnpicklingError, zipfile.BadZipFile, struct.error, NotImplementedError)


def _placed(view: _View, start: int, nbytes: int, path: Path) -> Stored:
    size = _ITEM_BYTES[view.storage.type]
    stored = Stored(view.storage.type, start + view.offset * size, view.shape, view.strides)
    are_counts = all(isinstance(each, int) and each >= 0 for each in (view.offset, *view.shape, *view.strides))
    end = stored.start + stored.items_spanned * size
    if not are_counts or end > min(start + nbytes, path.stat().st_size) or math.prod(view.shape) > max(nbytes, 1 << 20):
        raise ValueError("a tensor does not fit in its storage")
    return stored


def _archive(file: BinaryIO) -> tuple[dict[str, _View], dict[str, tuple[int, int]]]:
    """Returns the tensors, and each storage's start and size."""
    members = {each.filename.partition("/")[2]: each for each in zipfile.ZipFile(file).infolist()}
    extents = {}
    for name, member in members.items():
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its archive is compressed")
        file.seek(member.header_offset)
        extra = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        extents[name.removeprefix("data/")] = (file.tell() + extra, member.file_size)
    file.seek(extents["data.pkl"][0])
    return _Unpickler(file).load(), extents


def _before_archives(file: BinaryIO) -> tuple[dict[str, _View], dict[str, tuple[int, int]]]:
    """Three pickles about the writer come first. The last lists the storages, which follow with their lengths."""
    file.seek(0)
    *_, tensors, keys = (_Unpickler(file) for _ in range(5))
    views = tensors.load()
    extents = {}
    for key in keys.load():
        nbytes = int.from_bytes(file.read(8), "little") * _ITEM_BYTES[tensors.storages[key].type]
        extents[key] = (file.tell(), nbytes)
        file.seek(nbytes, io.SEEK_CUR)
    return views, extents
