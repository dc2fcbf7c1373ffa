"""A GGUF file as a checkpoint: its metadata becomes a config.json, and its tensors get bitmill's names."""

import re
from functools import partial
from typing import Any

import numpy as np

from bitmill.formats.gguf import Gguf
from bitmill.formats.lazy import Tensor
from bitmill.llm.architectures import ARCHITECTURES
from bitmill.llm.checkpoint import Checkpoint, LazyTensors, rows_of, split_gate_up
from bitmill.llm.gguf_vocabulary import read_vocabulary
from bitmill.llm.settings import Settings
from bitmill.quant.quantized import Quantized

_MODEL_TYPES = {each.gguf_name: name for name, each in ARCHITECTURES.items() if each.gguf_name}

_KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.clamp_kqv": "clip_qkv",
    "attention.scale": "attention_multiplier",
    "rope.freq_base": "rope_theta",
    "expert_used_count": "num_experts_per_tok",
    "hidden_activation": "hidden_act",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_ROPE_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}
_UNSUPPORTED_KEYS = re.compile(r"prism\.hadamard.*|.*\.(attention\.temperature_scale|\w+_logit_softcapping)")

_OUTSIDE_LAYERS = {"token_embd.weight": "embedding", "output_norm.weight": "norm", "output.weight": "head"}
_MODULES = {
    **{f"attn_{name}": name for name in ("q", "k", "v", "q_norm", "k_norm", "sinks")},
    **{f"ffn_{name}": name for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps": f"experts.{name}" for name in ("gate", "up", "down", "gate_up")},
    "attn_norm": "attention_norm",
    "attn_sub_norm": "attention_sub_norm",
    "attn_output": "o",
    "ffn_gate_inp": "router",
    "ffn_norm": "mlp_norm",
    "post_attention_norm": "mlp_norm",
    "ffn_sub_norm": "mlp_sub_norm",
}


def from_gguf(file: Gguf) -> Checkpoint:
    metadata = Settings(str(file.path), file.metadata)
    if (name := metadata.get("general.architecture", str)) not in _MODEL_TYPES:
        raise metadata.refuse(
            f"the architecture {name!r} is unknown. From GGUF, bitmill runs {', '.join(_MODEL_TYPES)}."
        )
    if keys := list(filter(_UNSUPPORTED_KEYS.fullmatch, file.metadata)):
        raise metadata.refuse(f"the model needs {keys[0]}, which bitmill does not apply.")
    if "token_embd.weight" not in file:
        raise metadata.refuse("the tensor token_embd.weight is missing.")
    model_type = _MODEL_TYPES[name]
    own = Settings(metadata.source, {key.removeprefix(f"{name}."): value for key, value in file.metadata.items()})
    head_size = own.count("attention.key_length", own.count("embedding_length") // own.count("attention.head_count"))
    config = {entry: own.entries[key] for key, entry in _KEYS.items() if key in own.entries} | {
        "model_type": model_type,
        "head_dim": head_size,
        "vocab_size": (file.entries["token_embd.weight"].shape or (0,))[0],
        "tie_word_embeddings": "output.weight" not in file,
        "partial_rotary_factor": own.count("rope.dimension_count", head_size) / head_size,
        "rope_scaling": _rope(file, own, name),
    }
    tensors = rename(file, head_size if ARCHITECTURES[model_type].gguf_pairs_rows else None)
    # bitnet.cpp's own file names no pre-tokenizer. The model's is Llama 3's.
    text = read_vocabulary(metadata, "llama3" if name == "bitnet-b1.58" else None)
    is_quantized = any(entry.type not in ("F32", "F16", "BF16") for entry in file.entries.values())
    settings = Settings(metadata.source, config | ARCHITECTURES[model_type].gguf_config)
    return Checkpoint(metadata.source, settings, text, tensors, file, is_quantized)


def _rope(file: Gguf, own: Settings, architecture: str) -> dict[str, Any]:
    scaling = {
        entry: own.entries[full] for key, entry in _ROPE_KEYS.items() if (full := f"rope.scaling.{key}") in own.entries
    }
    kind = own.get("rope.scaling.type", str, "linear" if "factor" in scaling else "none")
    scaling |= {"rope_type": "default" if kind == "none" else kind, "truncate": architecture != "gpt-oss"}
    if "rope_freqs.weight" in file:
        divisors = file["rope_freqs.weight"]
        scaling["frequency_divisors"] = (
            [] if isinstance(divisors, Quantized) else divisors.astype(float).ravel().tolist()
        )
    return scaling


def rename(file: Gguf, paired_head_size: int | None) -> LazyTensors:
    def unpaired(name: str, size: int) -> Tensor:
        tensor = file[name]
        return rows_of(tensor, np.arange(tensor.shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel())

    tensors: LazyTensors = {}
    for name in file.keys() - {"rope_freqs.weight"}:
        own, match = _OUTSIDE_LAYERS.get(name, name), re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", name)
        module = _MODULES.get(match[2]) if match else None
        if match and module:
            own = f"{match[1]}.{module}{'_bias' if match[3] == 'bias' else ''}"
        if module == "experts.gate_up":
            tensors |= split_gate_up(file.path, own, partial(file.__getitem__, name))
        elif module in ("q", "k") and paired_head_size:
            tensors[own] = partial(unpaired, name, paired_head_size)
        else:
            tensors[own] = partial(file.__getitem__, name)
    return tensors
