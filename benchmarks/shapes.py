"""Writes GGUF files of random weights in the shapes of published models, for `model.py`. Needs llama-cpp-python.

python benchmarks/shapes.py FOLDER [SHAPE ...] [--type Q4_0] [--layers N]

With fewer layers, the vocabulary shrinks in proportion, so that the head keeps its share of the work.
"""

import argparse
from pathlib import Path

import ggml
import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType
DISTINCT_ROWS = 512
VOCABULARY = -1  # In a shape, it stands for the number of tokens.
rng = np.random.default_rng(0)


def mlp(width, neurons):
    return {"ffn_gate.weight": (neurons, width), "ffn_up.weight": (neurons, width), "ffn_down.weight": (width, neurons)}


def attention(width, queries, keys, outputs):
    shapes = {"attn_q.weight": (queries, width), "attn_k.weight": (keys, width), "attn_v.weight": (keys, width)}
    return shapes | {"attn_output.weight": (width, outputs)}


def norms(width, *names):
    return {f"{name}.weight": (width,) for name in names}


def llama_8b():
    """Llama-3.1-8B"""
    keys = {"attention.head_count": 32, "attention.head_count_kv": 8, "feed_forward_length": 14336}
    layer = attention(4096, 4096, 1024, 4096) | mlp(4096, 14336) | norms(4096, "attn_norm", "ffn_norm")
    return "llama", keys, (128256, 4096), [layer] * 32, {"output.weight": (VOCABULARY, 4096)}


def qwen3_30b():
    """Qwen3-30B-A3B"""
    keys = {"attention.head_count": 32, "attention.head_count_kv": 4, "feed_forward_length": 6144}
    keys |= {"attention.key_length": 128, "attention.value_length": 128}
    keys |= {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    layer = attention(2048, 4096, 512, 4096) | norms(128, "attn_q_norm", "attn_k_norm")
    layer |= {name.replace(".", "_exps."): (128, *shape) for name, shape in mlp(2048, 768).items()}
    layer |= {"ffn_gate_inp.weight": (128, 2048)} | norms(2048, "attn_norm", "ffn_norm")
    return "qwen3moe", keys, (151936, 2048), [layer] * 48, {"output.weight": (VOCABULARY, 2048)}


def qwen35():
    """Qwen3.5-0.8B"""
    keys = {"attention.head_count": 8, "attention.head_count_kv": 2, "feed_forward_length": 3584}
    keys |= {"attention.key_length": 256, "attention.value_length": 256, "full_attention_interval": 4}
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 16}
    keys |= {"ssm.inner_size": 2048}
    full = attention(1024, 4096, 512, 2048) | norms(256, "attn_q_norm", "attn_k_norm")
    delta = {"attn_qkv.weight": (6144, 1024), "attn_gate.weight": (2048, 1024), "ssm_out.weight": (1024, 2048)}
    delta |= {"ssm_alpha.weight": (16, 1024), "ssm_beta.weight": (16, 1024), "ssm_conv1d.weight": (6144, 4)}
    delta |= {"ssm_a": (16,), "ssm_dt.bias": (16,), "ssm_norm.weight": (128,)}
    rest = mlp(1024, 3584) | norms(1024, "attn_norm", "post_attention_norm")
    return "qwen35", keys, (248320, 1024), [(delta if (layer + 1) % 4 else full) | rest for layer in range(24)], {}


def gemma4():
    """Gemma 4 E2B"""
    slides = [(layer + 1) % 5 > 0 for layer in range(35)]
    neurons = [6144] * 15 + [12288] * 20
    keys = {"attention.head_count": 8, "attention.head_count_kv": 1, "feed_forward_length": neurons}
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {name: 512, f"{name}_swa": 256}
    keys |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": slides, "rope.freq_base_swa": 1e4}
    keys |= {"attention.shared_kv_layers": 20, "embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0}
    rest = norms(1536, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
    rest |= {"inp_gate.weight": (256, 1536), "proj.weight": (1536, 256), "layer_output_scale.weight": (1,)}
    layers = [
        attention(1536, 8 * size, size, 8 * size) | norms(size, "attn_q_norm", "attn_k_norm") | mlp(1536, count) | rest
        for size, count in zip((256 if each else 512 for each in slides), neurons, strict=True)
    ]
    outside = {"per_layer_token_embd.weight": (262144, 35 * 256), "per_layer_model_proj.weight": (35 * 256, 1536)}
    return "gemma4", keys, (262144, 1536), layers, outside | norms(256, "per_layer_proj_norm", "rope_freqs")


def granitehybrid():
    """Granite 4.0 H 1B"""
    kv_heads = [4 * (layer % 10 == 5) for layer in range(40)]
    keys = {"attention.head_count": 12, "attention.head_count_kv": kv_heads, "feed_forward_length": 4096}
    keys |= {"embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0, "attention.scale": 1 / 128}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 1, "ssm.time_step_rank": 48}
    keys |= {"ssm.inner_size": 3072, "rope.scaling.finetuned": False}
    mamba = {"ssm_in.weight": (6448, 1536), "ssm_out.weight": (1536, 3072), "ssm_norm.weight": (1, 3072)}
    mamba |= {"ssm_conv1d.weight": (3328, 4), "ssm_conv1d.bias": (3328,), "ssm_dt.bias": (48,)}
    mamba |= {"ssm_a": (48, 1), "ssm_d": (48, 1)}
    rest = mlp(1536, 4096) | norms(1536, "attn_norm", "ffn_norm")
    layers = [(attention(1536, 1536, 512, 1536) if each else mamba) | rest for each in kv_heads]
    return "granitehybrid", keys, (100352, 1536), layers, {}


def type_of(name, file_type):
    """Q4_K_M has Q6_K in the head, and in the values and down projections of half the layers."""
    if file_type != "Q4_K_M":
        return TYPES[file_type]
    is_sensitive = ("attn_v" in name or "ffn_down" in name) and int(name.split(".")[1]) % 2
    return TYPES.Q6_K if is_sensitive or name == "output.weight" else TYPES.Q4_K


def add_tensor(writer, name, shape, file_type):
    if "ffn_gate_inp" in name:  # A router of mixed signs spreads tokens over the experts.
        writer.add_tensor(name, rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5)
    elif len(shape) >= 2 and min(shape) >= 16:
        kind = type_of(name, file_type)
        # Small outputs leave each token's own embedding in charge of its routing.
        size = 1 if name == "token_embd.weight" else 0.3 / shape[-1] ** 0.5
        rows = ggml.quantize(rng.standard_normal((DISTINCT_ROWS, shape[-1]), np.float32) * np.float32(size), kind)
        writer.add_tensor(name, rows[rng.integers(0, DISTINCT_ROWS, shape[:-1])], raw_dtype=kind)
    else:
        sign = -1 if name.endswith("ssm_a") else 1
        writer.add_tensor(name, sign * rng.uniform(0.25, 1, shape).astype(np.float32))


def write(folder, describe, file_type, layer_count):
    architecture, keys, (vocabulary, width), layers, outside = describe()
    stem = describe.__doc__.replace(" ", "-")
    if layer_count:
        vocabulary = vocabulary * layer_count // len(layers) // 32 * 32
        layers = layers[:layer_count]
        stem += f"-{layer_count}-layers"
    keys |= {"embedding_length": width, "block_count": len(layers), "context_length": 32768, "rope.freq_base": 1e6}
    writer = gguf.GGUFWriter(folder / f"{stem}-{file_type}.gguf", architecture)
    for key, value in (keys | {"attention.layer_norm_rms_epsilon": 1e-6}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["a", "b", "ab", "Ċ", *(f"t{id}" for id in range(4, vocabulary))])
    writer.add_token_merges(["a b"])
    shapes = {"token_embd.weight": (vocabulary, width), "output_norm.weight": (width,)} | outside
    shapes |= {f"blk.{index}.{name}": shape for index, layer in enumerate(layers) for name, shape in layer.items()}
    for name, shape in shapes.items():
        add_tensor(writer, name, [vocabulary if size == VOCABULARY else size for size in shape], file_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    described = {each.__name__: each for each in (llama_8b, qwen3_30b, qwen35, gemma4, granitehybrid)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("shapes", nargs="*", default=list(described), help=", ".join(described))
    parser.add_argument("--type", default="Q4_0", help="Q4_K_M, or one of GGUF's block types")
    parser.add_argument("--layers", type=int, help="for the first two shapes")
    arguments = parser.parse_args()
    for name in arguments.shapes:
        write(arguments.folder, described[name], arguments.type, arguments.layers)
