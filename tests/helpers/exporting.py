"""Each family's tiny model, in sizes that the formats of other programs take."""

from families import read_golden, write_case

EXPORTED = """
    llama-3 mixtral smollm3 qwen2 qwen3 qwen3_moe olmoe granitemoe gemma2 gemma3_text gemma4_text gemma4 gemma4_unified
    gpt_oss phi3 phi3-long ministral3 olmo2 olmo3 glm4 glm4_moe qwen3_5_text qwen3_5_moe_text qwen3_next qwen2_5_vl
    qwen3_vl qwen3_vl_moe lfm2 lfm2_moe lfm3 granitemoehybrid granitemoehybrid-dense nemotron_h nemotron_h-experts
    deepseek_v2 deepseek_v3 glm4_moe_lite
""".split()  # noqa: SIM905
# A GGUF file cannot state these, so they get the values that llama.cpp assumes.
_ASSUMED = {
    "gpt_oss": {"swiglu_limit": 7.0},
    "olmoe": {"clip_qkv": None, "num_key_value_heads": 4},
    "gemma3_text": {"query_pre_attn_scalar": 32},
}


def whole_blocks(folder, case):
    golden, larger = read_golden(case), {24: 32, 48: 64, 80: 96, 96: 128, 160: 192}
    golden["shapes"] = {name: [larger.get(size, size) for size in shape] for name, shape in golden["shapes"].items()}
    config = golden["config"]
    config |= {key: larger[config[key]] for key in ("hidden_size", "head_dim") if config.get(key) in larger}
    return write_case(folder, golden)


def exportable(folder, case):
    """Only the inner sizes of MLPs and latents grow, since the hidden size is whole blocks already."""
    golden = read_golden(case)
    golden["config"].get("text_config", golden["config"]).update(_ASSUMED.get(case, {}))
    for name, shape in golden["shapes"].items():
        is_mlp = any(part in name for part in ("mlp", "expert", "feed_forward", "moe", "up_proj", "down_proj"))
        larger = {40: 64, 48: 64, 80: 128, 160: 256} if is_mlp else {40: 64} if "q_a_" in name or "q_b_" in name else {}
        fused = (
            {80: 128, 96: 128, 160: 256}
            if name.endswith(("gate_up_proj", "gate_up_proj.weight", "input_linear.weight", "gate_up_proj_bias"))
            else {}
        )
        axis = (
            2
            if case in ("gpt_oss", "qwen3_vl_moe") and len(shape) == 3 and shape[2] != 96
            else len(shape) - 2 + name.endswith("bias")
        )
        shape[:] = [(fused if fused and at == axis else larger).get(size, size) for at, size in enumerate(shape)]
        if case == "deepseek_v2" and "shared_experts" in name:  # Twice an expert's size.
            shape["down_proj" in name] = 128
        if case == "olmoe" and ("attn.k_" in name or "attn.v_" in name):
            shape[0] = 96
        if "linear_attn" in name:  # llama.cpp's keys are as large as its values.
            shape[0] = {176: 160, 272: 256}.get(shape[0], shape[0])
    if case == "qwen3_5_text":  # No published one has this bias, and llama.cpp has no place for it.
        del golden["shapes"]["model.layers.1.self_attn.o_proj.bias"]
    if "linear_key_head_dim" in golden["config"]:
        golden["config"]["linear_key_head_dim"] = golden["config"]["linear_value_head_dim"]
    return write_case(folder, golden)
