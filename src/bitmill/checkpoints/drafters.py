"""Drafters that work on their target's hidden states: a multi-token prediction (MTP) head, or Gemma 4's assistant.

Qwen keeps a head under `mtp`, and others as one more layer. llama.cpp's converter may put it in a file of its own.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.model_files import ModelFile
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint, loaded_entries, renamed
from bitmill.checkpoints.gguf import reader as gguf
from bitmill.checkpoints.gguf.file import Gguf
from bitmill.checkpoints.safetensors import reader as safetensors
from bitmill.checkpoints.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.checkpoints.tensor_file import TensorFile
from bitmill.graph.recording import Graph
from bitmill.models import read_config
from bitmill.models.edits import Edits
from bitmill.models.families import gemma4_assistant
from bitmill.models.families.gemma4 import Gemma4
from bitmill.models.family import Family

_AROUND_THE_BLOCK = {
    **dict.fromkeys(("enorm", "pre_fc_norm_embedding"), "token_norm"),
    **dict.fromkeys(("hnorm", "pre_fc_norm_hidden"), "hidden_norm"),
    **dict.fromkeys(("eh_proj", "fc"), "merge"),
    **dict.fromkeys(("shared_head.norm", "shared_head_norm", "norm"), "head_norm"),
}
_COPIES = ("embed_tokens", "shared_head.head", "shared_head_head")  # Of the model's own.


@dataclass(frozen=True)
class Drafter:
    checkpoint: Checkpoint  # Only its tensors are its own. Its block is layer 0.
    record: Callable[[Collection[str]], Graph]
    shared: tuple[str, ...]  # The matrices that it takes from its target.

    def graph(self) -> Graph:
        return self.record({*self.checkpoint.tensors, *self.shared})

    def at_width(self, bits: int | str | None) -> "Drafter":
        """Floats are rounded even if the target is stored quantized."""
        if bits == recipe.UNQUANTIZED:
            return self
        return replace(self, checkpoint=recipe.quantized(self.checkpoint, bits or recipe.DEFAULT_BITS))


def drafter_in(weights: TensorFile, target: Checkpoint) -> Drafter | None:
    """Returns the drafter in these files, which may be the target's own. Of several heads, it is the first."""
    if not isinstance(weights, Gguf | PackedCheckpoint) or not isinstance(target.stored, Gguf | PackedCheckpoint):
        return None
    model = read_config(target.config)
    if weights is not target.stored and is_assistant(settings := _settings_of(weights)):
        return _assistant(weights, settings, model, target)
    own_names = _head_names(weights, model)
    if "merge" not in own_names.values() or not model.runs_mtp_head:
        return None
    shared = ("embedding", "head") if "head" in target.tensors else ("embedding",)
    return Drafter(_checkpoint(weights, own_names, model, target), model.mtp_graph, shared)


def is_only_drafter(weights: TensorFile) -> bool:
    """A whole model may have a head too."""
    has_layers = not isinstance(weights, Gguf) or any(name.startswith("blk.0.") for name in weights)
    return is_assistant(_settings_of(weights)) or not has_layers


def _settings_of(weights: TensorFile) -> Config:
    if isinstance(weights, Gguf):
        return Config(str(weights.path), weights.metadata)
    folder: Path = weights.path if weights.path.is_dir() else weights.path.parent
    return Config.read(folder / ModelFile.CONFIG, optional=True)


def is_assistant(settings: Config) -> bool:
    return settings.get("general.architecture", str, settings.get("model_type", str)) in gemma4_assistant.MODEL_TYPES


def _assistant(weights: TensorFile, settings: Config, model: Family, target: Checkpoint) -> Drafter:
    if not isinstance(model, Gemma4):
        raise FormatError(f"{weights.path} drafts only for Gemma 4.")
    assistant = gemma4_assistant.Gemma4Assistant(model, target.graph(), settings)
    name_of = gguf.own_name_of if isinstance(weights, Gguf) else safetensors.own_name_of
    own = _checkpoint(weights, {name: name_of(name, type(assistant)) for name in weights}, assistant, target)
    own.tensors["target_norm"] = target.tensors["norm"]
    return Drafter(own, assistant.mtp_graph, ("embedding",))


def _head_names(weights: TensorFile, model: Family) -> dict[str, str]:
    prefix = re.compile(
        rf"(?:model\.)?(?:mtp\.(?:layers\.0\.|(?!layers))|(?:layers|blk)\.{model.layers}\.(?:nextn\.)?)"
    )
    own_names = {}
    for name in weights:
        if (match := prefix.match(name)) and (module := name[match.end() :]).removesuffix(".weight") not in _COPIES:
            own_names[name] = _AROUND_THE_BLOCK.get(module.removesuffix(".weight")) or (
                gguf.own_name_of(f"blk.0.{module}", type(model))
                if isinstance(weights, Gguf)
                else safetensors.own_name_of(f"layers.0.{module}", type(model))
            )
    return own_names


def _checkpoint(weights: TensorFile, own_names: Mapping[str, str], model: Family, target: Checkpoint) -> Checkpoint:
    tensors = renamed(weights, own_names, weights.__getitem__)
    model.edit(edits := Edits(str(weights.path), tensors, is_gguf=isinstance(weights, Gguf)))
    return replace(target, tensors=edits.tensors, stored=weights, loaded=loaded_entries(weights, own_names))
