"""The tensors of a `bitmill quantize` folder, each a description and some arrays. See docs/formats.md."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.base import checks
from bitmill.base.errors import FormatError
from bitmill.base.files import file_beside, read_json
from bitmill.base.model_files import ModelFile
from bitmill.checkpoints.safetensors.file import Safetensors
from bitmill.checkpoints.stored import checksums, tables
from bitmill.checkpoints.stored.tables import TableShard
from bitmill.checkpoints.tensor_file import TensorEntry, TensorFile
from bitmill.graph.tables import Table
from bitmill.graph.tensors import Tensor
from bitmill.quant import bitstream, hadamard, trellis
from bitmill.quant.bitstream import packed_bytes
from bitmill.quant.blockwise import NARROW_INTEGERS, Blockwise, block_count
from bitmill.quant.coding import TRELLISES, coding_for
from bitmill.quant.floats import small_float
from bitmill.quant.quantized import Quantized, check_codes
from bitmill.runtime.pool import get_num_threads

MANIFEST = ModelFile.MANIFEST
# Version 5 has no vision tower, version 4 no trellis codes and no `hadamard`, and version 3 no tables. Version 2 also
# has no checksums, and version 1 no listed experts and no `before_head`.
FORMAT_VERSION = 6
TOWER_PREFIX = "vision."
TOWER_FILE = "vision-{:04}.safetensors"
TABLE_FILE = "table-{:04}.safetensors"
_EDITABLE = (ModelFile.CONFIG, ModelFile.GENERATION_CONFIG, ModelFile.TOKENIZER_CONFIG)
_ADVICE = "Copy the folder again, or quantize the model anew."

Arrays = Mapping[str, NDArray[Any]]

_BYTE_FLOATS = ("float8_e8m0fnu", "float8_e4m3fn")
_FLOAT_ARRAYS = {"bfloat16": "uint16"} | {name: name for name in ("float16", "float32", *_BYTE_FLOATS)}


def to_arrays(name: str, tensor: Tensor | TableShard) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    if isinstance(tensor, TableShard):
        return {"table": {"columns": tensor.columns, "bits": tensor.bits}}, {name: tensor.rows}
    if isinstance(tensor, np.ndarray):
        return {}, {name: np.ascontiguousarray(tensor)}
    assert tensor.order is None and not tensor.offsets
    arrays = {f"{name}.codes": bitstream.pad_last(tensor.stream, -(-tensor.stored_inputs * tensor.coding.width // 8))}

    def describe(part: str, parameter: Blockwise) -> dict[str, Any]:
        values = np.ascontiguousarray(parameter.values)
        arrays[f"{name}.{part}"] = (
            bitstream.pack(values.view(np.uint8), parameter.bits) if parameter.bits <= 8 else values
        )
        return {"block_size": parameter.size, "type": parameter.storage}

    shared_zero = None if tensor.zero == tensor.coding.zero else tensor.zero
    return {
        "shape": tensor.shape,
        "bits": tensor.bits,
        "scales": [describe(f"scales.{index}", parameter) for index, parameter in enumerate(tensor.scales)],
        "zero_points": describe("zero_points", tensor.zero) if isinstance(tensor.zero, Blockwise) else shared_zero,
        **({"hadamard": tensor.hadamard.block} if tensor.hadamard else {}),
    }, arrays


class StoredTensors(TensorFile):
    def __init__(self, folder: Path) -> None:
        manifest = read_json(folder / MANIFEST)
        version = manifest.get("format_version")
        described = manifest.get("tensors")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise FormatError(
                f"{folder} has format version {version}, newer than this release's {FORMAT_VERSION}. Upgrade bitmill."
            )
        if version not in range(1, FORMAT_VERSION + 1) or not isinstance(described, dict):
            raise FormatError(f"{folder / MANIFEST} is damaged: it needs a format_version and tensors.")
        self.version = int(manifest["format_version"])
        if self.version >= 3 or "checksums" in manifest:
            _verify_manifest(folder, manifest)
            _verify(folder, {name: each for name, each in manifest["checksums"].items() if not _is_of_tower(name)})
        self._checksums = manifest.get("checksums", {})
        self.tower_settings: dict[str, Any] | None = manifest.get("tower")
        self._raw = Safetensors(folder)
        self._described = described
        self._arrays_of: dict[str, list[str]] = defaultdict(list)
        for name in self._raw:
            self._arrays_of[re.sub(r"\.(codes|scales\.\d|zero_points)$", "", name)].append(name)
        super().__init__(folder, self._raw.files, {name: self._entry(name) for name in described})

    def verify_tower(self) -> None:
        """Text never reads the tower's files, so they are checked only when it is opened."""
        _verify(self.path, {name: each for name, each in self._checksums.items() if _is_of_tower(name)})

    def experts(self, name: str, count: int) -> list[Tensor]:
        """Reads the experts that are listed one by one."""
        names = [f"{name}#{expert}" for expert in range(count)]
        if missing := [name for name in names if name not in self]:
            raise FormatError(f"{self.path / MANIFEST} is damaged: {missing[0]} is missing.")
        return [self[name] for name in names]

    def _table(self, names: list[str]) -> Table:
        form = self._described[names[0]]["table"]
        if form["bits"] not in tables.WIDTHS:
            raise ValueError(f"its bits must be one of {tables.WIDTHS}.")
        decode = partial(tables.decode, f"{self.path}: {names[0].partition('#')[0]}", form["columns"], form["bits"])
        return Table([list(map(self._raw.span, names))], decode)

    def _entry(self, name: str) -> TensorEntry:
        raw = self._raw
        nbytes = sum(map(self._raw.nbytes, self._arrays_of[name]))
        if isinstance(description := self._described[name], dict) and "table" in description:
            return TensorEntry(lambda: (table := self.table([name])).take(np.arange(table.shape[0])), "table", nbytes)
        if description:
            return TensorEntry(partial(_quantized, raw, name, description), "bitmill", nbytes)
        return TensorEntry(partial(raw.__getitem__, name), raw.types.get(name, "plain"), nbytes, raw.shapes.get(name))


def manifest_of(folder: Path, described: dict[str, Any], tower: Mapping[str, Any] | None) -> dict[str, Any]:
    """Builds the manifest for a folder that holds all its other files. A table's rows have checksums of their own."""
    sums = {file.name: checksums.of_file(file) for file in folder.iterdir() if not file.match("table-*")}
    manifest = {"format_version": FORMAT_VERSION, "tensors": described, "checksums": sums}
    manifest |= {"tower": tower} if tower else {}
    return manifest | {"checksum": checksums.of_json(manifest)}


def _is_of_tower(file: str) -> bool:
    return file.startswith("vision-")


def _verify_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    contents = {key: value for key, value in manifest.items() if key != "checksum"}
    if checksums.of_json(contents) != manifest.get("checksum") or not isinstance(manifest.get("checksums"), dict):
        raise FormatError(f"{folder / MANIFEST} is damaged: it does not match its checksum. {_ADVICE}")


def _verify(folder: Path, sums: dict[str, str]) -> None:
    files = [file_beside(folder / MANIFEST, name) for name in sums]
    with ThreadPoolExecutor(min(get_num_threads(), 8)) as pool:
        found = list(pool.map(checksums.of_file, files))
    for file, checksum, expected in zip(files, found, sums.values(), strict=True):
        if checksum != expected and file.name not in _EDITABLE:
            raise FormatError(f"{file} is damaged: it does not match its checksum. {_ADVICE}")
        if checksum != expected:
            warnings.warn(
                f"{file} has changed since bitmill wrote it. Unless you edited it, it is damaged.", stacklevel=2
            )


def _quantized(arrays: Arrays, name: str, description: dict[str, Any]) -> Quantized:
    shape = tuple(checks.integer("shape", size, 0, checks.MAX_OUTPUTS) for size in description["shape"])
    checks.weight_shape("it", shape)
    coding = TRELLISES.get(str(description["bits"])) or coding_for(description["bits"])
    (*rows, inputs) = shape

    def stream(part: str, count: int, bits: int) -> NDArray[np.uint8]:
        packed = packed_bytes(part, arrays[f"{name}.{part}"])
        checks.require_shape(part, packed, (*rows, -(-count * bits // 8)), "by its description")
        return packed

    def parameter(part: str, described: dict[str, Any]) -> Blockwise:
        size = checks.block_size(described["block_size"])
        storage = described["type"]
        blocks = block_count(inputs, size)
        if storage in NARROW_INTEGERS:
            bits = NARROW_INTEGERS[storage]
            return Blockwise(bitstream.unpack(stream(part, blocks, bits), bits, blocks), size, storage)
        values = (
            stream(part, blocks, 8).view(small_float(storage)) if storage in _BYTE_FLOATS else arrays[f"{name}.{part}"]
        )
        if values.dtype.name != _FLOAT_ARRAYS[storage]:
            raise TypeError(f"{part} is {values.dtype}, and described as {storage!r}.")
        checks.require_shape(part, values, (*rows, blocks), "one per block")
        found = Blockwise(values, size, storage)
        checks.require_finite(part, found.floats() if storage == "bfloat16" else values)
        return found

    codes = stream("codes", int(inputs * coding.trellis.bits) if coding.trellis else inputs, coding.width)
    zero = description["zero_points"]
    zero = coding.zero if zero is None else zero
    check_codes("codes", codes, coding, inputs)
    checks.integer("the number of scales", len(description["scales"]), 1, 2)
    scales = tuple(parameter(f"scales.{index}", described) for index, described in enumerate(description["scales"]))
    zeros = parameter("zero_points", zero) if isinstance(zero, dict) else checks.number("zero_points", zero)
    if coding.trellis and (not trellis.fits(inputs) or zeros != 0 or any(scale.size for scale in scales)):
        raise ValueError(f"trellis codes take whole groups of {trellis.GROUP} inputs, and only scales of whole rows.")
    return Quantized(shape, coding, codes, scales, zeros, hadamard=_hadamard(description.get("hadamard"), inputs))


def _hadamard(block: Any, inputs: int) -> hadamard.Hadamard | None:
    if block is None:
        return None
    block = checks.integer("hadamard", block, hadamard.SMALLEST_BLOCK, hadamard.LARGEST_BLOCK)
    if block.bit_count() != 1 or inputs % block:
        raise ValueError(f"hadamard must be a power of two that divides {inputs}, not {block}.")
    return hadamard.with_own_signs(block, inputs)
