"""GGUF files, written by the `gguf` package."""

import hashlib
import json
import re

import gguf
import numpy as np
from tiny_model import CONFIG, SPECIALS, TEMPLATE, byte_tokens

Type = gguf.GGMLQuantizationType


def write_gguf(path, tensors, architecture="llama", metadata=None, **options):
    """`tensors` maps a name to an array, or to (bytes, type)."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (metadata or {}).items():
        if value.__class__ is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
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
    if type == Type.NVFP4:  # Its scales have no sign.
        blocks[:, :4] &= 0x7F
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


def signs_for(width):
    return np.random.default_rng(width).choice([-1, 1], width)


def hadamard_keys(block, widths, names, **more):
    own = {"version": 1, "block_size": block, "sign_mode": "explicit", "weight_names": names, "sign_widths": widths}
    own |= {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
    own |= {"sign_values": [int(sign) for width in widths for sign in signs_for(width)]}
    return {f"prism.hadamard.{key}": value for key, value in (own | more).items()}


def write_store(root, name, tag="latest", owner="library", **layers):
    """As Ollama keeps a model. Returns the file of each layer, and of the manifest."""
    contents = {kind: each.encode() if isinstance(each, str) else each for kind, each in layers.items()}
    digests = {kind: hashlib.sha256(content).hexdigest() for kind, content in contents.items()}
    listed = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{d}"} for k, d in digests.items()]
    manifest = {"schemaVersion": 2, "layers": [each for each in listed if not each["mediaType"].endswith(".config")]}
    manifest |= {"config": {"digest": f"sha256:{digests['config']}"}} if "config" in layers else {}
    paths = {kind: root / "blobs" / f"sha256-{digest}" for kind, digest in digests.items()}
    paths["manifest"] = root / "manifests" / "registry.ollama.test" / owner / name / tag
    contents["manifest"] = json.dumps(manifest).encode()
    for kind, path in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents[kind])
    return paths
