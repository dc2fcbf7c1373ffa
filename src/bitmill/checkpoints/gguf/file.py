"""The tensors of a GGUF file, or of all its parts."""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitmill.base import checks
from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.files import SourceFile, file_beside, visible_files
from bitmill.checkpoints.gguf import companions
from bitmill.checkpoints.gguf.blocks import BlockBytes
from bitmill.checkpoints.gguf.file_names import gguf_type, projector_for
from bitmill.checkpoints.gguf.header import Header, TensorInfo, read_header
from bitmill.checkpoints.gguf.types import BLOCK_TYPES, F8_E4M3, I2_S, PLAIN_TYPES, read_i2_s
from bitmill.checkpoints.tensor_file import TensorEntry, TensorFile
from bitmill.graph.tables import Span, Table
from bitmill.graph.tensors import Tensor
from bitmill.quant.floats import small_float
from bitmill.quant.quantized import from_fp8

DRAFTER_PREFIX = "mtp-"
_SIDECAR = re.compile(rf"mmproj|(^|/)(\.|{DRAFTER_PREFIX}|(dflash|dspark|eagle3)-)", re.IGNORECASE)
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    if not (match := _SPLIT.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}{match[3]}" for part in range(1, int(match[2]) + 1)]


def whole_models(names: Iterable[str]) -> list[str]:
    """Returns each model's first part among these files. A projector, a drafter or an importance matrix is none."""
    models = (
        name for name in names if not _SIDECAR.search(name) and (gguf_type(name) or "imatrix" not in name.lower())
    )
    return sorted({part_names(name)[0] for name in models})


def projector_beside(model: Path) -> Path | None:
    files = [file.name for file in visible_files(model.parent, ".gguf")]
    found = projector_for(model.name, files, whole_models(files))
    return model.parent / found if found else None


class Gguf(TensorFile):
    def __init__(self, path: Path) -> None:
        self.metadata: dict[str, Any] = {}
        self._places: dict[str, tuple[SourceFile, int, TensorInfo]] = {}
        files = [path if name == path.name else file_beside(path, name) for name in part_names(path.name)]
        super().__init__(path, files, {})
        for file in map(SourceFile, self.files):
            header = read_header(file)
            self.metadata = header.metadata | self.metadata
            self._add(file, header)
        if not np.array_equal(stated := self.metadata.get("split.count") or 1, len(self.files)):
            raise FormatError(
                f"{path} is one of {stated} parts. Keep all together, named like model-00001-of-00002.gguf."
            )
        as_stored = dict(self.entries)
        companions.join_scales(self.entries)
        companions.undo_hadamard(self.entries, Config(str(path), self.metadata))
        self._places = {
            name: place for name, place in self._places.items() if self.entries.get(name) is as_stored[name]
        }

    def _add(self, file: SourceFile, header: Header) -> None:
        size = file.size - header.data_start
        tensors = sorted(header.tensors, key=lambda info: info.offset)
        for info, limit in zip(tensors, [*(following.offset for following in tensors[1:]), size], strict=False):
            try:
                name, nbytes, convert = _interpret(info)
                if info.name in self.entries:
                    raise ValueError("it appears twice.")
                if info.offset + nbytes > min(limit, size):
                    other = " Other programs use type 42 for layouts of their own." if name == "Q2_0" else ""
                    raise ValueError(f"its {nbytes:,} bytes of {name} do not fit. Download the file again.{other}")
            except ValueError as error:
                raise FormatError(f"{file.path}: the tensor {info.name:.80} cannot be read: {error}") from None
            read = partial(_read, file, header.data_start + info.offset, nbytes, convert, info.shape)
            self.entries[info.name] = TensorEntry(read, name, nbytes, info.shape)
            self._places[info.name] = (file, header.data_start + info.offset, info)

    def _table(self, names: list[str]) -> Table:
        (name,) = names
        if name not in self._places:
            raise ValueError("it has a scale or a Hadamard transform besides its rows.")
        file, start, info = self._places[name]
        if len(info.shape) != 2 or info.type == I2_S:
            raise ValueError("it has no rows that can be read alone.")
        rows = info.shape[0]
        return Table([[Span(file, start, rows, self.entries[name].nbytes // rows)]], partial(_rows, info))


_Convert = Callable[[BlockBytes, tuple[int, ...]], Tensor]


def _read(file: SourceFile, start: int, nbytes: int, convert: _Convert, shape: tuple[int, ...]) -> Tensor:
    return convert(file.read(start, nbytes), shape)


def _rows(info: TensorInfo, data: BlockBytes) -> Tensor:
    return _interpret(info)[2](data.ravel(), (len(data), info.shape[1]))


def _interpret(info: TensorInfo) -> tuple[str, int, _Convert]:
    if not (count := math.prod(info.shape)):
        raise ValueError("it is empty.")
    if info.type in PLAIN_TYPES:
        name, dtype, itemsize = PLAIN_TYPES[info.type]
        return (
            name,
            count * itemsize,
            lambda data, shape: data.view(small_float(dtype) if name == "BF16" else dtype).reshape(shape),
        )
    if info.type == F8_E4M3:
        return "F8_E4M3", count, lambda data, shape: from_fp8(data.reshape(shape))
    if info.type != I2_S and info.type not in BLOCK_TYPES:
        raise ValueError(f"bitmill does not know its type, number {info.type}. Use a file of type Q4_K or Q4_0.")
    checks.weight_shape("it", info.shape)
    if info.type == I2_S:
        if count % 128:
            raise ValueError("I2_S comes in blocks of 128.")
        return "I2_S", count // 4 + 4, read_i2_s
    kind = BLOCK_TYPES[info.type]
    if info.shape[-1] % kind.weights:
        raise ValueError(f"its rows of {info.shape[-1]} are not whole {kind.name} blocks of {kind.weights}.")
    return kind.name, count // kind.weights * kind.nbytes, kind.read
