"""A tiny model of every family, and the logits that transformers gave for it.

Each file of `golden` holds a config.json, the tensors' shapes, and some logits. The weights come from a seed.
`python tests/oracle/record_golden.py` writes the files.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tiny_model import write_tokenizer

GOLDEN = Path(__file__).parent / "golden"
IDS = np.random.RandomState(0).randint(0, 258, 150)  # NumPy promises never to change this generator.
RECORDED = np.ix_([0, 1, 40, 75, 149], range(0, 258, 8))  # Positions and tokens.

SIZES = {"vocab_size": 258, "hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
SLIDING = {"use_sliding_window": True, "sliding_window": 37}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.15, "residual_multiplier": 0.4, "logits_scaling": 5.0}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 5000.0}
SCALED = {"factor": 3.0, "rope_theta": 5000.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
FOUR_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

# A name is the model_type, and perhaps a hyphen and what is special.
CASES = {
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-linear": {"rope_parameters": {"rope_type": "linear"} | SCALED, "head_dim": 40},
    "llama-dynamic": {"rope_parameters": {"rope_type": "dynamic"} | SCALED, "hidden_act": "gelu_new"},
    "llama-3": {"rope_parameters": LLAMA3 | TRAINED},
    "mistral": {"sliding_window": 37},
    "mixtral": FOUR_EXPERTS | {"sliding_window": 70},
    "smollm3": {"num_hidden_layers": 4},
    "smollm3-sliding": SLIDING | {"no_rope_layers": [0, 1]},
    "qwen2": SLIDING | {"max_window_layers": 1, "rope_parameters": {"rope_type": "yarn"} | TRAINED},
    "qwen3": SLIDING | {"max_window_layers": 0, "head_dim": 32},
    "qwen3_moe-mixed": SLIDING | QWEN_EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2, "clip_qkv": 1.5},
    "granite": GRANITE,
    "granitemoe": GRANITE | FOUR_EXPERTS,
    "bitnet": {},
    "gpt_oss": FOUR_EXPERTS | {"sliding_window": 37, "head_dim": 16, "swiglu_limit": 1.5},
}


def model_type(case):
    return case.partition("-")[0]


def read_golden(case):
    return json.loads((GOLDEN / f"{case}.json").read_text(encoding="utf-8"))


def seeded_tensor(name, shape):
    spread = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if "norm" in name:
        return (1 + spread / 2).astype(np.float32)
    return (spread * (0.5 if "bias" in name or "sinks" in name else np.sqrt(3 / shape[-1]))).astype(np.float32)


def write_case(folder, golden):
    folder.mkdir(exist_ok=True)
    tensors = {name: seeded_tensor(name, shape) for name, shape in golden["shapes"].items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(golden["config"]))
    write_tokenizer(folder)
    return folder
