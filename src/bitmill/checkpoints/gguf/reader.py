"""A GGUF file as a checkpoint: its metadata becomes a config.json, and its tensors get bitmill's names."""

import re
from typing import Any

from bitmill.base.config import Config
from bitmill.checkpoints.checkpoint import Checkpoint, loaded_entries, own_name, renamed
from bitmill.checkpoints.gguf.file import Gguf
from bitmill.checkpoints.gguf.metadata import config_of, model_type_of, mtp_layers
from bitmill.checkpoints.gguf.ollama_names import llama_cpp_keys, llama_cpp_tensor_name
from bitmill.checkpoints.gguf.vocabulary import read_vocabulary
from bitmill.models import read_config
from bitmill.models.edits import Edits
from bitmill.models.family import Family
from bitmill.quant.quantized import Quantized
from bitmill.text.files import TextFiles

# Tensors that stand for settings of RoPE.
OF_ROPE = {
    "rope_freqs.weight": "frequency_divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.+?)(?:\.weight|(\.bias))?")


def read_settings(metadata: Config, of_rope: dict[str, list[float]], sizes: dict[str, Any]) -> tuple[Config, TextFiles]:
    """Accounts for every key. `of_rope` and `sizes` are the settings that only the tensors show."""
    config = Config(metadata.source, config_of(metadata, of_rope) | sizes)
    text = read_vocabulary(metadata, read_config(config).gguf_pre_tokenizer)
    metadata.finish()
    return config, text


def from_gguf(file: Gguf) -> Checkpoint:
    metadata = llama_cpp_keys(Config(str(file.path), file.metadata), file)
    if metadata.entries.get("general.type") == "adapter":
        raise metadata.refuse("it is an adapter. Give it as adapter= or --adapter, beside its model.")
    model_type_of(metadata)
    if "token_embd.weight" not in file:
        raise metadata.refuse("the tensor token_embd.weight is missing.")
    sizes = {"vocab_size": (file.entries["token_embd.weight"].shape or (0,))[0]}
    sizes["tie_word_embeddings"] = "output.weight" not in file
    of_rope = {key: _numbers(file, name) for name, key in OF_ROPE.items() if name in file}
    config, text = read_settings(metadata, of_rope, sizes)
    model = read_config(config)
    drafting = tuple(f"blk.{model.layers + layer}." for layer in range(mtp_layers(metadata)))

    used = {name: llama_cpp_tensor_name(name) for name in file if name not in OF_ROPE and not name.startswith(drafting)}
    own_names = {name: own_name_of(standard_name, type(model)) for name, standard_name in used.items() if standard_name}
    edits = Edits(metadata.source, renamed(file, own_names, file.__getitem__), is_gguf=True)
    model.edit(edits)
    loaded = loaded_entries(file, own_names)
    is_quantized = any(entry.type not in ("F32", "F16", "BF16") for entry in loaded.values())
    return Checkpoint(metadata.source, config, text, edits.tensors, file, loaded, is_quantized)


def _numbers(file: Gguf, name: str) -> list[float]:
    tensor = file[name]
    return [] if isinstance(tensor, Quantized) else list(tensor.astype(float).ravel().tolist())


def own_name_of(name: str, family: type[Family]) -> str:
    """A name that is unknown stays as it is."""
    layer, module, bias = match.groups() if (match := _NAME.fullmatch(name)) else (None, name, None)
    return own_name(family.gguf_names if layer else family.gguf_outside, layer, module, is_bias=bool(bias)) or name
