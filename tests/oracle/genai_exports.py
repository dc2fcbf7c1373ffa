"""Tiny random models, as onnxruntime-genai's builder exports them for the CPU."""

import contextlib
import copy
import io
import json
import sys
from pathlib import Path

import families
import numpy as np
import onnxruntime_genai.models
import record_golden
from safetensors.numpy import load_file, save_file

# The builder's modules import each other by their bare names.
sys.path.append(str(Path(onnxruntime_genai.models.__file__).parent))

from onnxruntime_genai.models import builder

_SIZES = {"hidden_size": 128, "intermediate_size": 192, "bos_token_id": 256, "eos_token_id": 257}
_EXPERTS = {"moe_intermediate_size": 64}
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "vision_config": families.QWEN_TOWER}


_DELTA_NET["rope_parameters"] = {"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.5}
_DELTA_NET["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_BETAS = {"beta_fast": 4.0, "beta_slow": 1.0}
_LONG_ROPE = {"type": "longrope", "partial_rotary_factor": 0.5, "long_factor": [3.0] * 8, "short_factor": [1.5] * 8}

# By name: a case of `families`, and what the builder needs changed in it.
CASES = {
    "llama": ("llama-3", {}),
    "llama-tied": ("llama-biases", {}),
    "mistral": ("mistral", {}),
    "mistral3": ("mistral3", {"rope_parameters": families.MINISTRAL["rope_parameters"] | _BETAS}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn"} | families.TRAINED | _BETAS}),
    "qwen3": ("qwen3", {"use_sliding_window": False, "sliding_window": None}),
    "smollm3": ("smollm3", {"no_rope_layers": [1] * 4}),
    "granite": ("granite", {}),
    "granitemoehybrid": ("granitemoehybrid-dense", {"layer_types": ["full_attention"] * 2, "mamba_n_heads": 8}),
    "phi3": ("phi3", {"original_max_position_embeddings": 256}),
    "phi3-long": ("phi3-long", {"original_max_position_embeddings": 64, "rope_parameters": _LONG_ROPE}),
    "gemma3_text": ("gemma3_text", {}),
    "gpt_oss": ("gpt_oss", {"head_dim": 32}),
    "lfm2": ("lfm2", {"block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", _EXPERTS),
    "qwen3_5": ("qwen3_5", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 64}),
}


def export(name, folder, precision="int4", **options):
    """Returns the folder for genai. The float model lies beside it."""
    case, changes = CASES[name]
    settings = copy.deepcopy(families.SIZES | _SIZES | families.CASES[case] | changes)
    source = folder / "floats"
    golden = record_golden.describe_settings(families.model_type(name), settings, source)
    families.write_case(source, golden)
    if name == "gpt_oss":
        _add_mxfp4_experts(source / "model.safetensors")
    if "kv_cache_quant_scheme" in options:
        options["kv_cache_scale_file"] = _kv_scales(folder / "scales.json", options["kv_cache_quant_scheme"])
    listed = [f"{key}={value}" for key, value in ({"hf_token": "false"} | options).items()]
    arguments = (None, str(source), str(folder / "genai"), precision, "cpu", str(folder / "cache"))
    with contextlib.redirect_stdout(io.StringIO()):
        parsed = builder.parse_extra_options(*arguments, listed)
        if name == "gemma3_text":
            _as_in_transformers_4(parsed["hf_details"]["hf_config"])
        builder.create_model(*arguments, **parsed)
    return folder / "genai"


def _kv_scales(file, scheme):
    shape = (2, 2, 64) if scheme.endswith("channel") else (2, 2)
    keys, values = np.random.default_rng(0).uniform(0.02, 0.03, shape).tolist()
    file.write_text(json.dumps({"qmax": 128, "scales": {"k_scales": keys, "v_scales": values}}))
    return file


def _add_mxfp4_experts(file):
    """The builder reads gpt-oss's experts only in the form that they were published in."""
    tensors, rng = load_file(file), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors[name].shape
        tensors[f"{name}_blocks"] = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        tensors[f"{name}_scales"] = np.full((experts, outputs, inputs // 32), 122, np.uint8)
    save_file(tensors, file, {"format": "pt"})


def _as_in_transformers_4(config):
    """The builder cannot read RoPE's settings by the type of layer. Published exports of Gemma 3 predate those."""
    config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
    config.rope_parameters = config.rope_parameters["full_attention"]
