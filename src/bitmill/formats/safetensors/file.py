"""The tensors of a safetensors file, or of a folder of shards."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import safetensors
from numpy.typing import NDArray

from bitmill.formats.errors import FormatError
from bitmill.formats.files import file_beside, read_json, require_inside
from bitmill.quant.floats import small_float

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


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
        for shard in self.files:
            with _opened(shard) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if name in self._homes and not self._supersedes(shard, name):
                        continue
                    header = file.get_slice(name)
                    self.shapes[name] = tuple(header.get_shape())
                    self.types[name] = header.get_dtype()
                    self._homes[name] = shard

    def _supersedes(self, shard: Path, name: str) -> bool:
        if not (index := self.path / INDEX).exists():
            raise FormatError(f"{name} is in both {self._homes[name]} and {shard.name}. Keep one model to a folder.")
        return shard == self.path / _weight_map(index).get(name, "")

    def nbytes(self, name: str) -> int:
        bits = re.search(r"\d+", self.types[name])
        return math.prod(self.shapes[name]) * (int(bits[0]) if bits else 8) // 8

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


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path} is damaged or is not a safetensors file ({error}). Download it again.") from None
