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

GOLDEN = Path(__file__).parents[1] / "golden"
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
ALTERNATING = {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = ALTERNATING | {"head_dim": 32, "query_pre_attn_scalar": 90, "final_logit_softcapping": 2.0}
GEMMA3["rope_parameters"] = {"full_attention": {"rope_type": "linear"} | SCALED, "sliding_attention": None}
# Gemma adds one to its norms' weights, which makes the scores here four times as large. Six layers would be chaotic.
SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32 * 4**2}
SIX_LAYERS |= {"final_logit_softcapping": None}  # transformers caps logits only where there is no tower.
GEMMA4 = ALTERNATING | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 2.0, "pad_token_id": 0}
SHARED_KV = {"num_hidden_layers": 4, "layer_types": ALTERNATING["layer_types"] * 2, "num_kv_shared_layers": 2}
PER_LAYER = {"vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 20}
DELTA_NET |= {"linear_value_head_dim": 16}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 40}
QWEN4 = DELTA_NET | {"hc_lowrank": 24, "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 24}
QWEN4 |= {"indexer_budget": 72, "indexer_compress_ratio": 4}
QWEN4["rope_parameters"] = {"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.5}
N_GRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 100}
N_GRAMS |= {"split_ngram_parts": 4, "eos_token_id": int(IDS[20])}
LONG_ROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75, "long_factor": [3.0] * 9}
LONG_ROPE |= {"short_factor": [1 + pair / 4 for pair in range(9)]}
YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0} | TRAINED
MINISTRAL = {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}
LFM = {"layer_types": ["conv", "full_attention"]}
GRANITE4 = GRANITE | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 40}
GRANITE4 |= {"mamba_n_heads": 6, "mamba_d_state": 20, "mamba_chunk_size": 32}
NEMOTRON = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 16}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "routed_scaling_factor": 1.7}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2}
NEMOTRON_EXPERTS = GROUPED | {"moe_shared_expert_intermediate_size": 40, "moe_latent_size": 64}
LATENT = {"kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 24}
LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 40}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 96}
GEMMA2 = {"sliding_window": 37, "head_dim": 32, "query_pre_attn_scalar": 32}
GEMMA3N = SHARED_KV | {"sliding_window": 37, "head_dim": 16, "final_logit_softcapping": 2.0, "laurel_rank": 8}
GEMMA3N |= {"vocab_size_per_layer_input": 250, "hidden_size_per_layer_input": 32, "pad_token_id": 0}
GEMMA3N |= {"activation_sparsity_pattern": [0.8, 0.5, 0.0, 0.0]}
OLMO_ROPES = {"full_attention": {"rope_type": "yarn"} | TRAINED}
OLMO_ROPES["sliding_attention"] = {"rope_type": "default", "rope_theta": 5000.0}
M_ROPE = {"rope_type": "default", "rope_theta": 5000.0, "mrope_section": [4, 4, 4]}
QWEN3_VL = {"head_dim": 24, "rope_parameters": M_ROPE, "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}}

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
    "gemma3_text": GEMMA3,
    "gemma3": GEMMA3 | SIX_LAYERS | {"vision_config": TOWER | {"model_type": "siglip_vision_model"}},
    "gemma4_text": GEMMA4 | KEYS_AS_VALUES | GEMMA_EXPERTS | {"hidden_size_per_layer_input": 0},
    "gemma4": GEMMA4 | SHARED_KV | PER_LAYER | {"vision_config": TOWER | {"num_key_value_heads": 1}},
    "gemma4_unified_text": GEMMA4 | KEYS_AS_VALUES | SHARED_KV,
    "gemma4_unified": GEMMA4 | KEYS_AS_VALUES | {"vision_config": {}},
    "qwen3_5_text": DELTA_NET | {"attention_bias": True},
    "qwen3_5": DELTA_NET | {"vision_config": QWEN_TOWER},
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | SHARED_EXPERT | {"output_gate_type": "sigmoid"},
    "qwen4_exp_text": QWEN4 | SHARED_EXPERT | N_GRAMS | {"output_gate_type": "sigmoid"},
    "phi3": {"sliding_window": 37},
    "phi3-long": {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 256,
        "rope_parameters": LONG_ROPE,
    },
    "ministral3": MINISTRAL,
    "mistral3": MINISTRAL | {"model_type": "ministral3", "vision_config": TOWER | {"model_type": "pixtral"}},
    "lfm2": LFM | {"block_multiple_of": 16},
    "lfm2-biases": LFM | {"block_multiple_of": 16, "conv_bias": True},
    "lfm2_moe": LFM | QWEN_EXPERTS | {"num_dense_layers": 1},
    "lfm3": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", *ALTERNATING["layer_types"]],
        "head_dim": 32,
        "sliding_window": 37,
    },
    "granitemoehybrid": GRANITE4 | FOUR_EXPERTS | {"mamba_n_groups": 2},
    "granitemoehybrid-dense": GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granitemoehybrid-rope": GRANITE4
    | FOUR_EXPERTS
    | {"position_embedding_type": "rope", "mamba_proj_bias": True, "time_step_limit": [0.3, 1.0]},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*-"},
    "nemotron_h-experts": NEMOTRON | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*E"},
    "glm4": {"head_dim": 32},
    "glm4_moe": GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v2": LATENT
    | ROUTED
    | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v2-groups": LATENT | GROUPED | {"topk_method": "group_limited_greedy", "attention_bias": True},
    "deepseek_v3": LATENT | GROUPED | {"first_k_dense_replace": 1, "rope_parameters": YARN},
    "glm4_moe_lite": LATENT | ROUTED,
    "kimi_k2": LATENT | ROUTED | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    "gemma2": GEMMA2 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3n_text": GEMMA3N,
    "olmo2": {},
    "olmo3": ALTERNATING | {"rope_parameters": OLMO_ROPES},
    "qwen2_vl": {"rope_parameters": M_ROPE, "vision_config": QWEN_TOWER | {"embed_dim": 8}},
    "qwen2_5_vl": {"rope_parameters": M_ROPE, "vision_config": QWEN_TOWER},
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL | QWEN_EXPERTS | {"moe_intermediate_size": 40},
}
ENCODER_SIZES = {"vocab_size": 258, "hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2}
ENCODER_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 200, "pad_token_id": 1}
ENCODERS = {name: {} for name in ("bert", "roberta", "xlm-roberta", "camembert", "mpnet", "nomic_bert")}
ENCODERS["distilbert"] = {"hidden_dim": 80}
ENCODERS["modernbert"] = {"local_attention": 74, "classifier_pooling": "mean", "global_attn_every_n_layers": 2}
ENCODERS["modernbert"] |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
ENCODERS["embeddinggemma"] = ALTERNATING | {"head_dim": 32, "num_key_value_heads": 2, "sliding_window": 74}
ENCODERS["embeddinggemma"] |= {"use_bidirectional_attention": True}
ENCODER_IDS = np.maximum(IDS, 2)  # RoBERTa counts no position for padding.


def model_type(case):
    return case.partition("-")[0]


def read_golden(case):
    return json.loads((GOLDEN / f"{case}.json").read_text(encoding="utf-8"))


def seeded_tensor(name, shape):
    spread = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if "norm" in name.lower() or name.endswith(("scale", "scalar")):
        return (1 + spread / 2).astype(np.float32)
    return (spread * (0.5 if "bias" in name or "sinks" in name else np.sqrt(3 / shape[-1]))).astype(np.float32)


def write_case(folder, golden):
    folder.mkdir(exist_ok=True)
    tensors = {name: seeded_tensor(name, shape) for name, shape in golden["shapes"].items()}
    tensors |= {name: np.array(numbers) for name, numbers in golden.get("integers", {}).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(golden["config"]))
    write_tokenizer(folder)
    return folder
