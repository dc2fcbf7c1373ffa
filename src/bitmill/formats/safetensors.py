"""The tensors of a safetensors file, or of a folder of shards."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import safetensors
from numpy.typing import NDArray

from bitmill.formats.errors import FormatError
from bitmill.formats.files import file_beside, read_json
from bitmill.quant.floats import small_float

INDEX = "model.safetensors.index.json"


def shards(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (path / INDEX).exists():
        names = read_json(path / INDEX).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
            raise FormatError(f"{path / INDEX} has no weight_map from tensors to files.")
        return [file_beside(path / INDEX, name) for name in sorted(set(names.values()))]
    if (path / "model.safetensors").is_file():
        return [path / "model.safetensors"]
    if found := sorted(path.glob("[!.]*.safetensors")):
        return found
    raise FormatError(f"{path} holds no .safetensors file. bitmill does not read pickled checkpoints such as .bin.")


class Safetensors(Mapping[str, NDArray[Any]]):
    """Each tensor is read when it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, shards(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.types: dict[str, str] = {}
        self._homes: dict[str, Path] = {}
        for shard in self.files:
            with _opened(shard) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(name)
                    self.shapes[name], self.types[name] = tuple(header.get_shape()), header.get_dtype()
                    self._homes[name] = shard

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
