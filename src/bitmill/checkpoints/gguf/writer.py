"""A GGUF file for stock llama.cpp."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bitmill.base.config import Config
from bitmill.checkpoints.checkpoint import Checkpoint, is_table, layer_of
from bitmill.checkpoints.exporter import Exporter
from bitmill.checkpoints.gguf.metadata_writer import keys_of, transformer_of
from bitmill.checkpoints.gguf.reader import OF_ROPE
from bitmill.checkpoints.gguf.tensor_writer import Encoded, GgufNames, Joins
from bitmill.checkpoints.gguf.types import BLOCK_TYPES
from bitmill.checkpoints.gguf.vocabulary_writer import vocabulary_keys
from bitmill.graph.tables import Table
from bitmill.models.edits import Edits
from bitmill.ops.quantize import quantize
from bitmill.quant.quantized import Quantized

_F32 = 0
_SMALLEST_BLOCK = 32
_TABLE_ROWS_AT_ONCE = 4096
_COUNTS_SHARED_EXPERTS = ("deepseek2", "glm4moe")  # Others state their size.
# general.file_type, by the number of the commonest type. Programs show it as the file's kind.
_FILE_TYPES = {2: 2, 6: 8, 8: 7, 10: 10, 11: 12, 12: 15, 13: 17, 14: 18}


class GgufExporter(Exporter):
    def __init__(self, source: Checkpoint) -> None:
        self.source = source = _in_gguf_order(source)
        keys, self._of_rope = keys_of(source)
        self._family = family = transformer_of(source)
        self._architecture = keys.pop("general.architecture")
        if self._architecture in _COUNTS_SHARED_EXPERTS:
            _require_whole_shared_experts(source)
        self._joins = Joins(family)
        self._name_of = GgufNames(family, source.tensors)
        for name in source.tensors:
            self._name_of(self._joins.whole_of(name))
        self._tables = {name: read for name, read in source.tensors.items() if is_table(name)}
        self._keys = keys | vocabulary_keys(source, family.vocabulary)

    def stored_with(self, name: str) -> str:
        return self._joins.whole_of(name)

    @staticmethod
    def paths(path: Path) -> list[Path]:
        return [path]

    def write(self, model: Checkpoint, path: Path) -> int:
        import gguf

        encoded = {name: _encoded(read()) for name, read in (model.tensors | self._tables).items()}
        sizes = self._sizes(encoded)
        shapes = self._family.gguf_shapes()
        tensors = {
            self._name_of(name): Encoded(data.reshape(shapes.get(name.partition(".")[2], data.shape)), number)
            for name, (data, number) in self._joins.joined(encoded).items()
        }
        for name, key in OF_ROPE.items():
            tensors |= {name: Encoded(np.array(self._of_rope[key], np.float32), _F32)} if key in self._of_rope else {}
        writer = gguf.GGUFWriter(path, self._architecture)
        for key, value in (self._keys | sizes).items():
            plain = value.tolist() if isinstance(value, np.ndarray) else value
            kind = gguf.GGUFValueType.get_type(plain)
            is_count = kind == gguf.GGUFValueType.INT32 and not key.startswith("general.sampling.")
            writer.add_key_value(key, plain, gguf.GGUFValueType.UINT32 if is_count else kind)
        for name, (data, number) in tensors.items():
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType(number))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        return sum(data.nbytes for data, _ in tensors.values())

    def _sizes(self, tensors: dict[str, Encoded]) -> dict[str, Any]:
        """The keys that repeat what the tensors show."""

        def rows(name: str, axis: int = -2) -> list[int]:
            """By layer, and 0 where there is no such matrix."""
            found = (tensors.get(f"{layer}.{name}") for layer in range(self._family.layers))
            return [each.data.shape[axis] if each else 0 for each in found]

        dense, routed, shared = map(rows, ("up", "experts.up", "shared.up"))
        neurons = [own or of_expert for own, of_expert in zip(dense, routed, strict=True)]
        is_listed = f"{self._architecture}.feed_forward_length" in self._keys
        own = {
            "feed_forward_length": neurons if is_listed else max(dense) or max(routed) or max(shared),
            "expert_count": max(rows("experts.up", 0)),
            "expert_feed_forward_length": max(routed),
            "expert_shared_feed_forward_length": max(shared),
            "attention.q_lora_rank": max(rows("q_down")),
            "moe_latent_size": max(rows("to_latent")),
        }
        if f"{self._architecture}.expert_gating_func" in self._keys and max(routed):
            own["expert_shared_count"] = max(shared) // max(routed)
        commonest = max(_FILE_TYPES, key=lambda kind: sum(d.nbytes for d, number in tensors.values() if number == kind))
        general = {"general.file_type": _FILE_TYPES[commonest], "general.quantization_version": 2}
        even_if_zero = {"expert_shared_count", *(["attention.q_lora_rank"] if max(rows("kv_down")) else [])}
        stated = {key: value for key, value in own.items() if value or key in even_if_zero}
        return general | {f"{self._architecture}.{key}": value for key, value in stated.items()}


def _require_whole_shared_experts(source: Checkpoint) -> None:
    if layer := next((layer_of(name) for name in source.tensors if name.endswith(".shared.up")), None):
        shared, routed = (
            np.asarray(source.tensors[f"{layer}.{stem}.up"]()).shape[-2] for stem in ("shared", "experts")
        )
        if shared % routed:
            raise ValueError("llama.cpp needs shared experts of the routed ones' size. Save this model as a folder.")


def _in_gguf_order(source: Checkpoint) -> Checkpoint:
    edits = Edits(source.source, source.tensors, is_gguf=False)
    settings = transformer_of(source).reorder_for_gguf(edits)
    config = Config(source.config.source, {**source.config.entries, **settings}, lenient=source.config.lenient)
    return replace(source, config=config, tensors=edits.tensors)


def _encoded(tensor: Any) -> Encoded:
    if isinstance(tensor, list):
        experts = list(map(_encoded, tensor))
        return Encoded(np.stack([data for data, _ in experts]), experts[0].type)
    if isinstance(tensor, Table):
        parts = np.array_split(np.arange(tensor.shape[0]), -(-tensor.shape[0] // _TABLE_ROWS_AT_ONCE))
        encoded = [_encoded(quantize(tensor.take(rows), bits=8, symmetric=True)) for rows in parts]
        return Encoded(np.concatenate([data for data, _ in encoded]), encoded[0].type)
    if isinstance(tensor, Quantized):
        if tensor.shape[-1] % _SMALLEST_BLOCK or not (
            fitting := [n for n, kind in BLOCK_TYPES.items() if kind.holds(tensor)]
        ):
            return _encoded(tensor.dequantize())  # A small matrix that calibration has rounded in a form of its own.
        return Encoded(BLOCK_TYPES[fitting[0]].write(tensor), fitting[0])
    return Encoded(np.asarray(tensor, np.float32), _F32)
