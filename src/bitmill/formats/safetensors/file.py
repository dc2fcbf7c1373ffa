"""The tensors of a safetensors file, or of a folder of shards."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from bitmill.formats.errors import FormatError
from bitmill.formats.files import file_beside, mapped, read_json, require_inside
from bitmill.formats.tables import Span
from bitmill.quant.floats import small_float

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_BYTE_FLOATS = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}


def shards(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    names = shard_names([file.name for file in path.iterdir()], lambda: path / INDEX)
    if not names:
        raise FormatError(f"{path} holds no .safetensors file. bitmill does not read pickled checkpoints such as .bin.")
    return [file_beside(path / INDEX, name) for name in names]


def shard_names(files: Collection[str], index: Callable[[], Path]) -> list[str]:
    """Which of a folder's files hold the model. As in transformers, one whole file goes before a stale index."""
    listed = sorted(set(_weight_map(index()).values())) if INDEX in files else []
    if WHOLE in files and not (WHOLE in listed and set(listed) <= set(files)):
        return [WHOLE]
    found = sorted(name for name in files if re.fullmatch(r"[^./][^/]*\.safetensors", name, re.IGNORECASE))
    return listed or [name for name in found if not name.startswith("consolidated")] or found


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
        self._homes: dict[str, Path] = {}
        self._starts: dict[str, int] = {}
        for shard in self.files:
            self._add(shard)

    def _add(self, shard: Path) -> None:
        with _opened(shard) as file:
            slices = ((name, file.get_slice(name)) for name in file.offset_keys())
            headers = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices}
        # The library has checked that the tensors end the file, with no gaps.
        sizes = [_nbytes(*header) for header in headers.values()]
        starts = dict(zip(headers, accumulate(sizes, initial=shard.stat().st_size - sum(sizes)), strict=False))
        for name in sorted(headers):
            if name not in self._homes or self._supersedes(shard, name):
                self.shapes[name], self.types[name] = headers[name]
                self._starts[name] = starts[name]
                self._homes[name] = shard

    def _supersedes(self, shard: Path, name: str) -> bool:
        if not (index := self.path / INDEX).exists():
            raise FormatError(f"{name} is in both {self._homes[name]} and {shard.name}. Keep one model to a folder.")
        return shard == self.path / _weight_map(index).get(name, "")

    def nbytes(self, name: str) -> int:
        return _nbytes(self.shapes[name], self.types[name])

    def span(self, name: str) -> Span:
        if len(shape := self.shapes[name]) != 2 or not all(shape):
            raise ValueError(f"{name} has shape {list(shape)}, and not rows and columns.")
        return Span(self._homes[name], self._starts[name], shape[0], self.nbytes(name) // shape[0])

    def borrow(self, name: str) -> NDArray[Any]:
        """Floats where they lie in the file, for a reader that soon drops them. It spares a copy."""
        if self.types[name] not in ("F32", "F16", "BF16") or not self.nbytes(name):
            return self[name]
        dtype = small_float("bfloat16") if self.types[name] == "BF16" else f"float{self.types[name][1:]}"
        return mapped(self._homes[name], self._starts[name], self.nbytes(name)).view(dtype).reshape(self.shapes[name])

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.read([name])[name]

    def read(self, names: Iterable[str]) -> dict[str, NDArray[Any]]:
        """Many small tensors are far quicker together, since opening a file parses its whole header."""
        tensors: dict[str, NDArray[Any]] = {}
        for home, neighbours in groupby(names, self._homes.__getitem__):
            # Closing the file again unmaps what was read, which keeps resident memory low.
            with _opened(home) as file:
                tensors |= {name: self._tensor(file, name) for name in neighbours}
        return tensors

    def _tensor(self, file: Any, name: str) -> NDArray[Any]:
        if self.types[name] in _BYTE_FLOATS and self.nbytes(name):  # The library gives these only to PyTorch.
            data = np.array(mapped(self._homes[name], self._starts[name], self.nbytes(name)))
            return data.view(small_float(_BYTE_FLOATS[self.types[name]])).reshape(self.shapes[name])
        if self.types[name] == "BF16":
            small_float("bfloat16")  # Makes the type known to NumPy.
        try:
            tensor: NDArray[Any] = file.get_tensor(name)
        except (AttributeError, TypeError, ValueError):
            raise FormatError(
                f"{self._homes[name]}: {name} has type {self.types[name]}, which bitmill cannot read."
            ) from None
        return tensor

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
