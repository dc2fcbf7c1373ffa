"""What a model is for, as far as its files say without its being loaded."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from bitmill.base import caches
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.gguf.file import Gguf
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.checkpoints.towers.source import TowerSource
from bitmill.graph.recording import Graph
from bitmill.text import infill
from bitmill.text.generation_config import GenerationConfig
from bitmill.text.reasoning_parser import reasoning_parser_for
from bitmill.text.sampling_params import NEUTRAL

Task = Literal["chat", "complete", "embed", "rank"]

_ADDED_TOKEN = re.compile(r'"content":\s*"((?:[^"\\]|\\.){1,40})"')


@dataclass(frozen=True)
class Description:
    task: Task
    family: str
    context: int
    width: int
    weights: int
    format: str
    type: str  # That most of its bytes have.
    file_bytes: int
    loaded_bytes: int  # An estimate.
    modified: float
    digest: str  # It changes when the files do.
    template: str
    fills_in: bool
    sees: bool
    sampling: Mapping[str, float]  # What `run` and the server take, where that is not neutral.

    @property
    def writes(self) -> bool:
        return self.task in ("chat", "complete")

    @property
    def knows_tools(self) -> bool:
        """Any other model that chats is told of tools in its system message."""
        return "tools" in self.template.lower()

    @property
    def thinks(self) -> bool:
        return bool(reasoning_parser_for(self.template)) or ".Think" in self.template


def describe(
    source: Checkpoint,
    bits: int | str | None = None,
    graph: Graph | None = None,
    mmproj: str | os.PathLike[str] | None = None,
) -> Description:
    """Refuses what loading would. A model that is loaded has its `graph` already."""
    graph = graph or source.graph()
    templates = source.text.tokenizer_config.entries.get("chat_template") or ""
    named = templates if isinstance(templates, list) else [{"template": templates}]
    template = "\n".join(str(each.get("template")) for each in named if isinstance(each, dict)) * source.predicts
    for_encoder: Task = "rank" if "classifier" in source.tensors else "embed"
    stamps = caches.stamps(source.files)
    types: Counter[str] = Counter()
    for entry in source.loaded.values():
        types[entry.type] += entry.nbytes
    return Description(
        task=("chat" if template else "complete") if source.predicts else for_encoder,
        family=source.config.get("model_type", str, "").removesuffix("_text"),
        context=graph.context,
        width=graph.hidden_size,
        weights=source.float_weights,
        format="gguf" if isinstance(source.stored, Gguf) else "safetensors",
        type=max(types, key=types.__getitem__, default=""),
        file_bytes=sum(size for size, _, _ in stamps),
        loaded_bytes=recipe.estimated_bytes(source, bits),
        modified=max(modified for _, modified, _ in stamps) / 1e9,
        digest=hashlib.sha256(ascii([list(map(str, source.files)), stamps, template]).encode()).hexdigest(),
        template=template,
        fills_in=source.predicts and bool(infill.markers_among(_added_tokens(source.text.tokenizer))),
        sees=source.predicts and bool(template) and TowerSource.of(source, mmproj).is_at_hand,
        sampling=_sampling(GenerationConfig.read(source.text.generation_config)) if source.predicts else {},
    )


def as_it_is_meant(name: str, revision: str | None = None) -> Checkpoint:
    """Opens a model for writing or for embedding."""
    source = find_checkpoint(name, revision)
    return source if source.is_meant_to_write else source.for_embedding()


def _added_tokens(tokenizer: str) -> set[str]:
    """Parsing the whole of a large tokenizer.json would take a good part of a second."""
    return {json.loads(f'"{each}"') for each in _ADDED_TOKEN.findall(tokenizer)}


def _sampling(generation: GenerationConfig) -> dict[str, float]:
    values = {**generation.sampling, **generation.default_sampling}
    changed = {name: value for name, value in values.items() if value != NEUTRAL[name]}
    return changed if values["temperature"] else {"temperature": 0}
