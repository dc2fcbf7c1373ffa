"""Checkpoints in transformers' layout."""

import re

import numpy as np

from bitmill.formats.errors import FormatError
from bitmill.formats.lazy import LazyWeights, Tensor
from bitmill.formats.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.formats.settings import Settings
from bitmill.llm.checkpoint import Checkpoint, LazyTensors, renamed
from bitmill.text.files import read_text_files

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
    if (adapter := folder / "adapter_config.json").exists():
        raise FormatError(f"{adapter} describes an adapter, which bitmill does not apply. Merge it, or remove it.")
    config = Settings.read(folder / "config.json")
    tensors = rename(weights, interleaved=config.entries.get("model_type") == "gpt_oss")
    return Checkpoint(str(folder), config, read_text_files(folder, config), tensors, weights, weights.is_quantized)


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
    """With `interleaved`, as in gpt-oss, gate and up rows alternate, and fused float experts are stored [E, K, N]."""

    def read(name: str) -> Tensor:
        tensor = weights[name]
        is_fused = interleaved and name.endswith("_proj")
        return tensor.swapaxes(1, 2) if is_fused and isinstance(tensor, np.ndarray) and tensor.ndim == 3 else tensor

    # Older checkpoints saved RoPE's frequencies, which transformers too takes from the config.
    own_names = {name: own_name(name) for name in weights if not name.endswith("rotary_emb.inv_freq")}
    return renamed(weights.path, own_names, read, interleaved=interleaved)
