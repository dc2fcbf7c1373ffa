"""The folder that `bitmill quantize` writes. Every later release must open it: see docs/formats.md."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from bitmill.base import atomic
from bitmill.base.config import Config
from bitmill.base.model_files import ModelFile
from bitmill.base.progress import Progress
from bitmill.checkpoints.checkpoint import Checkpoint, is_table, layer_of, loaded_entries
from bitmill.checkpoints.safetensors.file import INDEX
from bitmill.checkpoints.stored.tables import TableShard, shards_of
from bitmill.checkpoints.stored.tensors import (
    MANIFEST,
    TABLE_FILE,
    TOWER_FILE,
    TOWER_PREFIX,
    StoredTensors,
    manifest_of,
    to_arrays,
)
from bitmill.checkpoints.towers.checkpoint import TowerCheckpoint
from bitmill.graph.tables import Table
from bitmill.graph.tensors import LazyTensors, Tensor
from bitmill.runtime.pool import get_num_threads
from bitmill.text.files import read_text_files

_OURS = (
    MANIFEST,
    INDEX,
    ModelFile.CONFIG,
    ModelFile.TOKENIZER,
    ModelFile.TOKENIZER_CONFIG,
    ModelFile.GENERATION_CONFIG,
)
_MODEL_FILE = "model-{:04}.safetensors"
_OF_THE_SYSTEM = ("lost+found", ".DS_Store", ".Trashes", ".fseventsd", "System Volume Information")

Shard = Mapping[str, Tensor | list[Tensor] | TableShard]


def from_stored(weights: StoredTensors) -> Checkpoint:
    # Earlier releases saved settings without knowing them, and their folders must still open.
    config = Config.read(weights.path / ModelFile.CONFIG, lenient=weights.version < 3)
    text = read_text_files(weights.path, config)
    loaded = loaded_entries(weights, {name: name for name in weights if not name.startswith(TOWER_PREFIX)})
    return Checkpoint(str(weights.path), config, text, tensors_of(weights), weights, loaded, is_quantized=True)


def tensors_of(weights: StoredTensors) -> LazyTensors:
    whole = (name for name in weights if "#" not in name and not name.startswith(TOWER_PREFIX))
    tensors: LazyTensors = {name: partial(weights.__getitem__, name) for name in whole}
    for name, count in Counter(name.partition("#")[0] for name in weights if "#" in name).items():
        shards = [f"{name}#{index}" for index in range(count)]
        tensors[name] = partial(weights.table, shards) if is_table(name) else partial(weights.experts, name, count)
    return tensors


def check_destination(folder: Path, *, overwrite: bool) -> list[str]:
    """Returns the files that would be replaced."""
    if folder.suffix.lower() == ".safetensors":
        raise ValueError("bitmill writes a folder, a .gguf or an .onnx file, and not a .safetensors file.")
    atomic.finish(folder)
    names = [path.name for path in folder.iterdir() if not atomic.is_staging(path)] if folder.is_dir() else []
    names = [name for name in names if name not in _OF_THE_SYSTEM and not name.startswith("._")]
    if not names and (folder.is_dir() or not folder.exists()):
        return []
    if MANIFEST not in names:
        raise FileExistsError(f"{folder} exists, and is not a folder that bitmill wrote. Choose another name.")
    if not overwrite:
        raise FileExistsError(f"{folder} exists. Choose another name, or add --overwrite to replace its model.")
    if others := [
        name for name in names if name not in _OURS and not re.fullmatch(r"(model|table|vision)-\d+\.safetensors", name)
    ]:
        raise FileExistsError(f"{folder} also holds {others[0]}, which is no part of its model. Move it out first.")
    return names


def save_shards(
    source: Checkpoint,
    shards: Iterable[Shard],
    folder: Path,
    table_bits: int,
    tower: TowerCheckpoint | None = None,
    *,
    overwrite: bool,
) -> None:
    """Writes a stored folder, with the settings, tokenizer and tables of `source`.

    The model appears whole or not at all.
    """
    old_files = check_destination(folder, overwrite=overwrite)
    with atomic.replacing_folder(folder, old_files, like=MANIFEST) as new:
        shards = chain(shards, _table_shards(source, table_bits), _tower_shards(tower.tensors if tower else {}))
        write(shards, new, _settings_of(source), tower.settings.entries if tower else None)
        old_files[:] = check_destination(folder, overwrite=overwrite)


def by_layer(checkpoint: Checkpoint, progress: Progress) -> Iterator[Shard]:
    """Groups tensors by layer, so that memory follows the largest layer."""
    done = 0
    tensors: dict[str, Any] = {name: read for name, read in checkpoint.tensors.items() if not is_table(name)}
    with ThreadPoolExecutor(min(get_num_threads(), 4)) as pool:
        for _, group in groupby(sorted(tensors, key=layer_of), key=layer_of):
            names = sorted(group)
            shard = {}
            for name, tensor in zip(names, pool.map(lambda name: tensors[name](), names), strict=True):
                shard[name] = tensor
                done += 1
                progress("Quantizing", done, len(tensors))
            yield shard


def _table_shards(source: Checkpoint, bits: int) -> Iterator[Shard]:
    for name in sorted(filter(is_table, source.tensors)):
        table = source.tensors[name]()
        assert isinstance(table, Table)
        yield from ({f"{name}#{index}": shard} for index, shard in enumerate(shards_of(name, table, bits)))


def _tower_shards(tensors: Mapping[str, Any]) -> Iterator[Shard]:
    if tensors:
        yield {TOWER_PREFIX + name: tensors[name]() for name in sorted(tensors)}


def _settings_of(checkpoint: Checkpoint) -> dict[str, bytes]:
    return {
        ModelFile.CONFIG: _as_json(checkpoint.config.entries),
        ModelFile.TOKENIZER_CONFIG: _as_json(checkpoint.text.tokenizer_config.entries),
        ModelFile.GENERATION_CONFIG: _as_json(checkpoint.text.generation_config.entries),
        ModelFile.TOKENIZER: checkpoint.text.tokenizer.encode(),
    }


def _as_json(content: Any) -> bytes:
    return json.dumps(content, indent=1, sort_keys=True).encode()


def write(
    shards: Iterable[Shard], folder: Path, other_files: Mapping[str, bytes], tower: Mapping[str, Any] | None = None
) -> None:
    described: dict[str, Any] = {}
    homes: dict[str, str] = {}
    for index, shard in enumerate(shards):
        pattern = TABLE_FILE if any(map(is_table, shard)) else _MODEL_FILE
        file = (TOWER_FILE if any(name.startswith(TOWER_PREFIX) for name in shard) else pattern).format(index)
        arrays: dict[str, NDArray[Any]] = {}
        for name, tensor in shard.items():
            listed = (
                {f"{name}#{e}": each for e, each in enumerate(tensor)} if isinstance(tensor, list) else {name: tensor}
            )
            for own_name, each in listed.items():
                described[own_name], own = to_arrays(own_name, each)
                arrays |= own
        try:
            save_file(arrays, folder / file)
        except SafetensorError as error:
            raise OSError(f"Could not write {file} in {folder.parent}: {error}") from None
        homes |= dict.fromkeys(arrays, file)
    for name, content in {**other_files, INDEX: _as_json({"weight_map": homes})}.items():
        (folder / name).write_bytes(content)
    (folder / MANIFEST).write_bytes(_as_json(manifest_of(folder, described, tower)))
    for path in folder.iterdir():
        shutil.copymode(folder / MANIFEST, path)  # safetensors makes its files private.
