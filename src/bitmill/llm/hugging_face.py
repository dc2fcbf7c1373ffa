"""Checkpoints in transformers' layout."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitmill.formats.errors import FormatError
from bitmill.formats.files import read_json, read_text
from bitmill.formats.lazy import LazyWeights, Tensor
from bitmill.formats.packed_checkpoint import PackedCheckpoint
from bitmill.llm.checkpoint import Checkpoint, LazyTensors, TextFiles, split_gate_up
from bitmill.llm.settings import Settings
from bitmill.quant.quantized import Quantized

_BLOCK = r"(?:mlp|block_sparse_moe)"
_OUTSIDE_LAYERS = {"model.embed_tokens.weight": "embedding", "model.norm.weight": "norm", "lm_head.weight": "head"}
_MODULES = {
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "mlp_norm",
    r"self_attn\.([qkvo])_proj": r"\1",
    r"self_attn\.([qk]_norm|sinks)": r"\1",
    r"self_attn\.attn_sub_norm": "attention_sub_norm",
    r"mlp\.ffn_sub_norm": "mlp_sub_norm",
    r"mlp\.(gate|up|down)_proj": r"\1",
    rf"{_BLOCK}\.(?:gate|router|router\.layer)": "router",
    rf"{_BLOCK}\.(?:input_linear|experts\.gate_up_proj)": "experts.gate_up",
    rf"{_BLOCK}\.(?:output_linear|experts\.down_proj)": "experts.down",
    rf"{_BLOCK}\.(?:experts|switch_mlp)\.(gate|up|down)_proj": r"experts.\1",
    rf"{_BLOCK}\.experts\.(\d+)\.(?:gate_proj|w1)": r"experts.gate#\1",
    rf"{_BLOCK}\.experts\.(\d+)\.(?:up_proj|w3)": r"experts.up#\1",
    rf"{_BLOCK}\.experts\.(\d+)\.(?:down_proj|w2)": r"experts.down#\1",
}
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+?)(?:\.weight|([._]bias))?")


def from_hugging_face(weights: PackedCheckpoint) -> Checkpoint:
    folder = weights.path if weights.path.is_dir() else weights.path.parent
    config, text = read_settings(folder / "config.json"), read_text_files(folder)
    tensors = rename(weights, interleaved=config.entries.get("model_type") == "gpt_oss")
    return Checkpoint(str(folder), config, text, tensors, weights, weights.is_quantized)


def read_settings(path: Path, *, optional: bool = False) -> Settings:
    return Settings(str(path), {} if optional and not path.exists() else read_json(path))


def read_text_files(folder: Path) -> TextFiles:
    tokenizer_config = read_settings(folder / "tokenizer_config.json", optional=True)
    entries = read_settings(folder / "special_tokens_map.json", optional=True).entries
    entries = {**entries, **tokenizer_config.entries}
    if (template := folder / "chat_template.jinja").exists():
        entries["chat_template"] = read_text(template)
    generation = read_settings(folder / "generation_config.json", optional=True)
    return TextFiles(read_text(folder / "tokenizer.json"), Settings(tokenizer_config.source, entries), generation)


def own_name(name: str) -> str:
    """An expert's own tensor ends in `#` and its number. A name that is unknown stays as it is."""
    if not (match := _IN_A_LAYER.fullmatch(name)):
        return _OUTSIDE_LAYERS.get(name, name)
    layer, module, bias = match.groups()
    for pattern, own in _MODULES.items():
        if found := re.fullmatch(pattern, module):
            stem, mark, expert = found.expand(own).partition("#")
            return f"{layer}.{stem}{'_bias' if bias else ''}{mark}{expert}"
    return name


def rename(weights: LazyWeights, *, interleaved: bool = False) -> LazyTensors:
    """With `interleaved`, as in gpt-oss, gate and up rows alternate, and float experts are stored [E, K, N]."""

    def read(name: str) -> Tensor:
        tensor = weights[name]
        return tensor.swapaxes(1, 2) if interleaved and isinstance(tensor, np.ndarray) and tensor.ndim == 3 else tensor

    def stacked(names: dict[int, str]) -> Tensor | list[Tensor]:
        experts: list[Any] = [read(names[index]) for index in range(len(names)) if index in names]
        if len(experts) < len(names) or len({expert.shape for expert in experts}) > 1:
            raise FormatError(f"{weights.path}: the experts beside {min(names.values())} have gaps or differ in shape.")
        return experts if any(isinstance(expert, Quantized) for expert in experts) else np.stack(experts)

    tensors: LazyTensors = {}
    separate: dict[str, dict[int, str]] = defaultdict(dict)
    for name in weights:
        own, _, expert = own_name(name).partition("#")
        if expert.isdecimal():
            separate[own][int(expert)] = name
        elif "experts.gate_up" in own:
            tensors |= split_gate_up(weights.path, own, partial(read, name), interleaved=interleaved)
        elif not name.endswith("rotary_emb.inv_freq"):  # Older checkpoints saved what the config implies.
            tensors[own] = partial(read, name)
    return tensors | {own: partial(stacked, names) for own, names in separate.items()}
