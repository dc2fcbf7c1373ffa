"""Checkpoints in transformers' layout."""

import re

import numpy as np

from bitmill.checkpoints.checkpoint import Checkpoint, name_in_layer, renamed
from bitmill.formats.errors import FormatError
from bitmill.formats.lazy import LazyTensors, LazyWeights, Tensor
from bitmill.formats.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.formats.settings import Settings
from bitmill.models import family_of
from bitmill.models.transformer import Transformer
from bitmill.text.files import read_text_files

_OUTSIDE_LAYERS = {"model.embed_tokens.weight": "embedding", "model.norm.weight": "norm", "lm_head.weight": "head"}
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+?)(?:\.weight|([._]bias))?")


def from_hugging_face(weights: PackedCheckpoint) -> Checkpoint:
    folder = weights.path if weights.path.is_dir() else weights.path.parent
    if (adapter := folder / "adapter_config.json").exists():
        raise FormatError(f"{adapter} describes an adapter, which bitmill does not apply. Merge it, or remove it.")
    config = Settings.read(folder / "config.json")
    tensors = rename(weights, family_of(config))
    return Checkpoint(str(folder), config, read_text_files(folder, config), tensors, weights, weights.is_quantized)


def own_name(name: str, family: type[Transformer]) -> str:
    """A name that is unknown stays as it is."""
    if not (match := _IN_A_LAYER.fullmatch(name)):
        return _OUTSIDE_LAYERS.get(name, name)
    layer, module, bias = match.groups()
    return name_in_layer(family.safetensors_names, layer, module, is_bias=bool(bias)) or name


def rename(weights: LazyWeights, family: type[Transformer]) -> LazyTensors:
    interleaved = family.interleaves_experts

    def read(name: str) -> Tensor:
        tensor = weights.borrow(name)
        is_fused = interleaved and name.endswith("_proj")
        return tensor.swapaxes(1, 2) if is_fused and isinstance(tensor, np.ndarray) and tensor.ndim == 3 else tensor

    # Older checkpoints saved RoPE's frequencies, which transformers too takes from the config.
    own_names = {name: own_name(name, family) for name in weights if not name.endswith("rotary_emb.inv_freq")}
    return renamed(weights.path, own_names, read, interleaved=interleaved)
