"""The tensors of a safetensors file, or of a folder of shards. Where a model has only PyTorch's files, those serve."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from bitmill.base.errors import FormatError
from bitmill.base.files import SourceFile, file_beside, read_json, require_inside
from bitmill.checkpoints.safetensors.pytorch_file import Stored, read_index
from bitmill.graph.tables import Span
from bitmill.quant.floats import small_float

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PYTORCH = re.compile(r"pytorch_model(-\d{5}-of-\d{5})?\.bin")
_SMALL_FLOATS = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_DTYPES = {"BOOL": "bool", "C64": "complex64"} | {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"{name[0].upper()}{bits}": f"{name}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)}


def shards(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    names = shard_names([file.name for file in path.iterdir()], lambda: path / INDEX)
    if not names:
        raise FormatError(f"{path} holds no .safetensors file, and no pytorch_model.bin.")
    return [file_beside(path / INDEX, name) for name in names]


def shard_names(files: Collection[str], index: Callable[[], Path]) -> list[str]:
    """Which of a folder's files hold the model. As in transformers, one whole file goes before a stale index."""
    listed = sorted(set(_weight_map(index()).values())) if INDEX in files else []
    if WHOLE in files and not (WHOLE in listed and set(listed) <= set(files)):
        return [WHOLE]
    found = sorted(name for name in files if re.fullmatch(r"[^./][^/]*\.safetensors", name, re.IGNORECASE))
    own = [name for name in found if not name.startswith("consolidated")]
    return listed or own or found or _pytorch_shards(files)


def _pytorch_shards(files: Collection[str]) -> list[str]:
    """Their names tell how many there are."""
    first = min(filter(PYTORCH.fullmatch, files), default="")
    if not (count := re.search(r"-of-(\d+)", first)):
        return [first] if first else []
    return [f"pytorch_model-{part:05}-of-{count[1]}.bin" for part in range(1, int(count[1]) + 1)]


def _weight_map(index: Path) -> dict[str, str]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
        raise FormatError(f"{index} has no weight_map from tensors to files.")
    return {tensor: require_inside(index, name) for tensor, name in homes.items()}


class Safetensors(Mapping[str, NDArray[Any]]):
    """Each tensor is read when it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = shards(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.types: dict[str, str] = {}
        self._homes: dict[str, SourceFile] = {}
        self._starts: dict[str, int] = {}
        self._views: dict[str, Stored] = {}
        for shard in self.files:
            (self._add_pytorch if shard.suffix == ".bin" else self._add)(shard)

    def _add_pytorch(self, shard: Path) -> None:
        source = SourceFile(shard)
        for name, stored in read_index(shard).items():
            self.shapes[name], self.types[name] = stored.shape, stored.type
            self._starts[name] = stored.start
            self._homes[name] = source
            self._views[name] = stored

    def _add(self, shard: Path) -> None:
        source = SourceFile(shard)
        with _opened(shard) as file:
            slices = ((name, file.get_slice(name)) for name in file.offset_keys())
            headers = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices}
        # The library has checked that the tensors end the file, with no gaps.
        sizes = [_nbytes(*header) for header in headers.values()]
        starts = dict(zip(headers, accumulate(sizes, initial=source.size - sum(sizes)), strict=False))
        for name in sorted(headers):
            if name not in self._homes or self._supersedes(shard, name):
                self.shapes[name], self.types[name] = headers[name]
                self._starts[name] = starts[name]
                self._homes[name] = source

    def _supersedes(self, shard: Path, name: str) -> bool:
        if not (index := self.path / INDEX).exists():
            raise FormatError(
                f"{name} is in both {self._homes[name].path} and {shard.name}. Keep one model to a folder."
            )
        return shard == self.path / _weight_map(index).get(name, "")

    def nbytes(self, name: str) -> int:
        return _nbytes(self.shapes[name], self.types[name])

    def span(self, name: str) -> Span:
        is_strided = name in self._views and self._views[name].strides != (*self.shapes[name][1:], 1)
        if len(shape := self.shapes[name]) != 2 or not all(shape) or is_strided:
            raise ValueError(f"{name} has shape {list(shape)}, and not rows and columns.")
        return Span(self._homes[name], self._starts[name], shape[0], self.nbytes(name) // shape[0])

    def __getitem__(self, name: str) -> NDArray[Any]:
        home = self._homes[name]
        if (type := self.types[name]) not in _DTYPES and type not in _SMALL_FLOATS:
            raise FormatError(f"{home.path}: {name} has type {type}, which bitmill cannot read.")
        dtype = _DTYPES.get(type) or small_float(_SMALL_FLOATS[type])
        if view := self._views.get(name):
            items = home.read(view.start, _nbytes((view.items_spanned,), type)).view(dtype)
            strides = [stride * items.itemsize for stride in view.strides]
            return np.ascontiguousarray(np.lib.stride_tricks.as_strided(items, view.shape, strides)).reshape(view.shape)
        return home.read(self._starts[name], self.nbytes(name)).view(dtype).reshape(self.shapes[name])

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


def _nbytes(shape: tuple[int, ...], type: str) -> int:
    bits = re.search(r"\d+", type)
    return math.prod(shape) * (int(bits[0]) if bits else 8) // 8


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path} is damaged or is not a safetensors file ({error}). Download it again.") from None
