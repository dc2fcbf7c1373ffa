"""A GGUF file as a checkpoint: its metadata becomes a config.json, and its tensors get bitmill's names."""

import re

import numpy as np

from bitmill.checkpoints.checkpoint import Checkpoint, name_in_layer, renamed, rows_of
from bitmill.checkpoints.gguf_settings import config_of, model_type_of
from bitmill.formats.gguf.file import Gguf
from bitmill.formats.lazy import LazyTensors, Tensor
from bitmill.formats.settings import Settings
from bitmill.models import family_named
from bitmill.models.transformer import Transformer
from bitmill.quant.quantized import Quantized
from bitmill.text.gguf_vocabulary import read_vocabulary

_OUTSIDE_LAYERS = {"token_embd.weight": "embedding", "output_norm.weight": "norm", "output.weight": "head"}


def from_gguf(file: Gguf) -> Checkpoint:
    metadata = Settings(str(file.path), file.metadata)
    family = family_named(model_type_of(metadata))
    config = config_of(metadata)
    if "token_embd.weight" not in file:
        raise metadata.refuse("the tensor token_embd.weight is missing.")
    config["vocab_size"] = (file.entries["token_embd.weight"].shape or (0,))[0]
    config["tie_word_embeddings"] = "output.weight" not in file
    if "rope_freqs.weight" in file:
        divisors = file["rope_freqs.weight"]
        listed = [] if isinstance(divisors, Quantized) else divisors.astype(float).ravel().tolist()
        config["rope_scaling"]["frequency_divisors"] = listed
    text = read_vocabulary(metadata, family.gguf_pre_tokenizer)
    metadata.finish()
    tensors = rename(file, family, config["head_dim"] if family.gguf_pairs_rows else None)
    is_quantized = any(entry.type not in ("F32", "F16", "BF16") for entry in file.entries.values())
    return Checkpoint(metadata.source, Settings(metadata.source, config), text, tensors, file, is_quantized)


def rename(file: Gguf, family: type[Transformer], paired_head_size: int | None) -> LazyTensors:
    def read(name: str) -> Tensor:
        tensor = file[name]
        if not paired_head_size or not re.fullmatch(r"blk\.\d+\.attn_[qk]\.\w+", name):
            return tensor
        return rows_of(tensor, np.arange(tensor.shape[0]).reshape(-1, paired_head_size // 2, 2).swapaxes(1, 2).ravel())

    return renamed(file.path, {name: _own_name(name, family) for name in file if name != "rope_freqs.weight"}, read)


def _own_name(name: str, family: type[Transformer]) -> str:
    if match := re.fullmatch(r"blk\.(\d+)\.(.+)\.(weight|bias)", name):
        return name_in_layer(family.gguf_names, match[1], match[2], is_bias=match[3] == "bias") or name
    return _OUTSIDE_LAYERS.get(name, name)
