"""GGUF files, written by the `gguf` package."""

import re

import gguf
import numpy as np
from tiny_model import CONFIG, SPECIALS, TEMPLATE, byte_tokens

Type = gguf.GGMLQuantizationType


def write_gguf(path, tensors, architecture="llama", metadata=None, **options):
    """`tensors` maps a name to an array, or to (bytes, type)."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(rng, type, shape):
    """Random bytes, redrawn wherever they stand for a scale that is huge or not finite."""
    weights, nbytes = gguf.GGML_QUANT_SIZES[type]
    blocks = rng.integers(0, 256, (40 * np.prod(shape) // weights, nbytes), np.uint8)
    with np.errstate(all="ignore"):
        sane = abs(gguf.dequantize(blocks, type)).max(axis=1) < 1e4
    return blocks[sane][: np.prod(shape) // weights].reshape(*shape[:-1], -1)


def write_llama(path, tensors, type=Type.F32, metadata=None, extra=None, architecture="llama"):
    """The tiny model, as llama.cpp's converter would lay it out."""
    names, converted = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4), {}
    size = len(tensors["model.norm.weight"]) // 4
    for name, array in tensors.items():
        if "q_proj" in name or "k_proj" in name:
            array = array.reshape(-1, 2, size // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        converted[names.get_name(name, [".weight"])] = (gguf.quantize(array, type), type) if array.ndim == 2 else array
    settings = {
        "llama.embedding_length": 4 * size,
        "llama.block_count": 2,
        "llama.context_length": CONFIG["max_position_embeddings"],
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": byte_tokens() + SPECIALS,
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3],
        "tokenizer.ggml.eos_token_id": 257,
        "tokenizer.chat_template": TEMPLATE,
    }
    settings = {
        re.sub(r"^llama\.", f"{architecture}.", key): value for key, value in (settings | (metadata or {})).items()
    }
    return write_gguf(path, converted | (extra or {}), architecture, settings)
