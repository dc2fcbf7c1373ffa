"""A tiny random model on disk, and a float64 Llama to check it against."""

import json

import numpy as np
from moe_reference import FUNCTIONS, softmax
from safetensors.numpy import load_file, save_file

SPECIALS = ["<|im_start|>", "<|im_end|>"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokens():
    """GPT-2's spelling of each byte."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]


def write_tokenizer(folder, more_specials=(), template=TEMPLATE):
    """A token's id is its byte."""
    specials = [*SPECIALS, *more_specials]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token} | flags for id, token in enumerate(specials, 256)],
        "pre_tokenizer": as_bytes,
        "decoder": as_bytes,
        "model": {
            "type": "BPE",
            "vocab": {token: id for id, token in enumerate(byte_tokens() + specials)},
            "merges": [],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


def random_tensors(experts=0, width=96, hidden=160):
    rng, shapes = np.random.default_rng(0), {"model.embed_tokens": (258, width), "model.norm": (width,)}
    for layer in range(2):
        own = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        own |= {f"self_attn.{name}_proj": (width // 2 if name in "kv" else width, width) for name in "qkvo"}
        own |= {"mlp.gate": (experts, width)} if experts else {}
        for block in [f"mlp.experts.{e}" for e in range(experts)] or ["mlp"]:
            own |= {
                f"{block}.gate_proj": (hidden, width),
                f"{block}.up_proj": (hidden, width),
                f"{block}.down_proj": (width, hidden),
            }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return {
        f"{name}.weight": (rng.standard_normal(s) / np.sqrt(s[1]) if s[1:] else rng.uniform(0.5, 1.5, s)).astype(
            np.float32
        )
        for name, s in shapes.items()
    }


def write_model(folder, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors or random_tensors(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    write_tokenizer(folder)
    return folder


def read_tensors(folder):
    return load_file(folder / "model.safetensors")


def llama_logits(tensors, ids, frequency_divisors=1):
    w, count = {name.removesuffix(".weight"): array.astype(float) for name, array in tensors.items()}, len(ids)
    size = len(w["model.norm"]) // 4
    turns = np.exp(1j * np.outer(np.arange(count), 1e4 ** (np.arange(0, size, 2) / -size) / frequency_divisors))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["model.embed_tokens"][ids]
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((h @ w[f"{layer}.self_attn.{n}_proj"].T).reshape(count, -1, size).swapaxes(0, 1) for n in "qkv")
        scores = rotate(q) @ rotate(k).repeat(2, 0).swapaxes(1, 2) / np.sqrt(size)
        mixed = softmax(np.where(np.tri(count, dtype=bool), scores, -np.inf)) @ v.repeat(2, 0)
        x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ w[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ w[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + FUNCTIONS["silu"](gate) * up @ w[f"{layer}.mlp.down_proj"].T
    return norm(x, "model.norm") @ w["model.embed_tokens"].T
