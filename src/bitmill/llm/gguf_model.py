"""A GGUF file as a checkpoint: its metadata becomes a config.json, and its tensors get bitmill's names."""

import re

import numpy as np

from bitmill.formats.gguf.file import Gguf
from bitmill.formats.lazy import Tensor
from bitmill.formats.settings import Settings
from bitmill.llm.architectures import ARCHITECTURES
from bitmill.llm.checkpoint import Checkpoint, LazyTensors, renamed, rows_of
from bitmill.llm.gguf_settings import config_of, model_type_of
from bitmill.quant.quantized import Quantized
from bitmill.text.gguf_vocabulary import read_vocabulary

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
    model_type, config = model_type_of(metadata), config_of(metadata)
    if "token_embd.weight" not in file:
        raise metadata.refuse("the tensor token_embd.weight is missing.")
    config["vocab_size"] = (file.entries["token_embd.weight"].shape or (0,))[0]
    config["tie_word_embeddings"] = "output.weight" not in file
    if "rope_freqs.weight" in file:
        divisors = file["rope_freqs.weight"]
        listed = [] if isinstance(divisors, Quantized) else divisors.astype(float).ravel().tolist()
        config["rope_scaling"]["frequency_divisors"] = listed
    # bitnet.cpp's own file names no pre-tokenizer. The model's is Llama 3's.
    text = read_vocabulary(metadata, "llama3" if model_type == "bitnet" else "default")
    metadata.finish()
    tensors = rename(file, config["head_dim"] if ARCHITECTURES[model_type].gguf_pairs_rows else None)
    is_quantized = any(entry.type not in ("F32", "F16", "BF16") for entry in file.entries.values())
    return Checkpoint(metadata.source, Settings(metadata.source, config), text, tensors, file, is_quantized)


def rename(file: Gguf, paired_head_size: int | None) -> LazyTensors:
    def read(name: str) -> Tensor:
        tensor = file[name]
        if not paired_head_size or not re.fullmatch(r"blk\.\d+\.attn_[qk]\.\w+", name):
            return tensor
        return rows_of(tensor, np.arange(tensor.shape[0]).reshape(-1, paired_head_size // 2, 2).swapaxes(1, 2).ravel())

    return renamed(file.path, {name: _own_name(name) for name in file if name != "rope_freqs.weight"}, read)


def _own_name(name: str) -> str:
    if match := re.fullmatch(r"blk\.(\d+)\.ffn_(gate|up|down)\.(\d+)\.weight", name):  # As early Mixtral files have.
        return f"{match[1]}.experts.{match[2]}#{match[3]}"
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", name)) and match[2] in _MODULES:
        return f"{match[1]}.{_MODULES[match[2]]}{'_bias' if match[3] == 'bias' else ''}"
    return _OUTSIDE_LAYERS.get(name, name)
