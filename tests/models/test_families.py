"""Every family against the logits that transformers gave, with no need of PyTorch."""

import json

import numpy as np
import pytest
from families import CASES, ENCODERS, IDS, LONG_ROPE, RECORDED, model_type, read_golden, write_case
from gguf_files import write_llama
from safetensors.numpy import save_file
from support import error, same_bits
from tiny_model import read_tensors

import bitmill
from bitmill.models import FAMILIES, MULTIMODAL, family_named


def test_every_family_has_a_case():
    types = {*map(model_type, CASES), *ENCODERS}
    assert {MULTIMODAL.get(name, name) for name in types} == set(FAMILIES)


@pytest.mark.parametrize("case", CASES)
def test_golden_logits(case, tmp_path):
    golden = read_golden(case)
    logits = bitmill.load(write_case(tmp_path, golden), bits=16, kernel="float").logits(IDS)
    assert error(logits[RECORDED], np.array(golden["logits"])) < 2e-3


def test_smollm3_from_gguf(tmp_path):
    folder = write_case(tmp_path / "twin", read_golden("smollm3"))
    settings = {"llama.block_count": 4, "llama.rope.freq_base": 2e6, "llama.attention.layer_norm_rms_epsilon": 1e-6}

    def logits(name, metadata):
        path = write_llama(tmp_path / name, read_tensors(folder), metadata=metadata, architecture="smollm3")
        return bitmill.load(path, bits=16).logits(IDS)

    expected = bitmill.load(folder, bits=16).logits(IDS)
    assert same_bits(logits("a.gguf", settings), expected)
    assert same_bits(logits("b.gguf", settings | {"llama.attention.rope_pattern": [True] * 3 + [False]}), expected)
    assert error(logits("c.gguf", settings | {"llama.attention.rope_pattern": [True] * 4}), expected) > 0.01


@pytest.mark.parametrize("case", list(CASES)[list(CASES).index("gemma3_text") :])
@pytest.mark.filterwarnings("ignore:The saved model will not see")
def test_a_rounded_model_comes_close_and_is_saved_whole(case, tmp_path):
    golden = read_golden(case)
    source = write_case(tmp_path / "source", golden)
    bitmill.quantize_model(source, tmp_path / "saved", bits=8)
    for folder, options in ((source, {"bits": 8}), (tmp_path / "saved", {})):
        logits = bitmill.load(folder, **options).logits(IDS)[RECORDED]
        assert np.median(list(map(error, logits, np.array(golden["logits"])))) < 0.08


def logits_with(case, folder, change_config=dict, change_tensors=dict):
    golden = read_golden(case)
    write_case(folder, golden | {"config": change_config(golden["config"])})
    save_file(change_tensors(read_tensors(folder)), folder / "model.safetensors")
    return bitmill.load(folder, bits=16).logits(IDS)


def without(entries, *keys):
    return {key: value for key, value in entries.items() if key not in keys}


OLD_GEMMA3 = {"rope_theta": 5000, "rope_scaling": {"rope_type": "linear", "factor": 3}, "rope_local_base_freq": 1e4}
OLD_GEMMA4 = {"global_head_dim": 32, "num_global_key_value_heads": 1}
OLD_PHI = {"partial_rotary_factor": 0.75, "rope_scaling": without(LONG_ROPE, "rope_type", "partial_rotary_factor")}
OLD_PHI["rope_scaling"]["type"] = "su"


@pytest.mark.parametrize(
    ("case", "dropped", "added"),
    [
        ("gemma3_text", ("rope_parameters", "layer_types"), OLD_GEMMA3 | {"sliding_window_pattern": 2}),
        ("gemma4_text", ("rope_parameters", "per_layer_config"), OLD_GEMMA4),
        ("qwen3_next", ("rope_parameters", "layer_types"), {"full_attention_interval": 2, "rope_theta": 1e4}),
        ("phi3-long", ("rope_parameters",), OLD_PHI),
        ("lfm2", ("layer_types",), {"full_attn_idxs": [1], "block_ff_dim": 80, "conv_dim": 96}),
        ("granitemoehybrid", ("time_step_limit",), {"layer_types": ["mamba", "attention"], "mamba_d_head": "auto"}),
        (
            "nemotron_h",
            ("layers_block_type",),
            {"hybrid_override_pattern": "M-*-", "time_step_limit": [0, float("inf")]},
        ),
    ],
)
def test_older_spellings_of_settings(case, dropped, added, tmp_path):
    found = logits_with(case, tmp_path / "old", lambda config: without(config, *dropped) | added)
    assert same_bits(found, logits_with(case, tmp_path / "new"))


@pytest.mark.parametrize(
    ("case", "unused"),
    [
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("gemma4", "model.language_model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_tensors_that_text_does_not_use(case, unused, tmp_path):
    found = logits_with(
        case, tmp_path / "more", change_tensors=lambda tensors: tensors | {unused: np.ones((3, 5), "f")}
    )
    assert same_bits(found, logits_with(case, tmp_path / "plain"))
    with pytest.raises(bitmill.FormatError, match=r"no place for the tensor .*next_year"):
        logits_with(
            case, tmp_path, change_tensors=lambda tensors: tensors | {"model.layers.1.next_year": np.ones(3, "f")}
        )


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 32}}}, "per_layer_config"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("qwen3_next", {"linear_num_key_heads": 4}, "linear_num_key_heads must divide"),
        ("qwen3_next", {"linear_key_head_dim": 16}, "does not fit"),
        ("qwen3_next", {"linear_conv_kernel_dim": 3}, "0.conv does not fit"),
        ("qwen4_exp_text", {"ple_embed_dim": 64}, "a table of"),
        ("qwen4_text", {"indexer_compress_ratio": 3}, "indexer_compress_ratio"),
        ("deepseek_v3", {"n_group": 3, "topk_group": 1}, "n_group"),
        ("deepseek_v3", {"kv_lora_rank": 32}, "does not fit"),
        ("granitemoehybrid", {"mamba_d_state": 16}, "mixer_in does not fit"),
    ],
)
def test_settings_that_do_not_fit(case, change, message, tmp_path):
    with pytest.raises(bitmill.FormatError, match=message):
        logits_with(case, tmp_path, lambda config: config | change)


def test_a_multimodal_models_own_settings_count(tmp_path):
    folder = write_case(tmp_path, golden := read_golden("qwen3_5"))
    golden["config"]["text_config"]["next_year"] = 1
    golden["config"]["transformers_version"] = "99.0"
    (folder / "config.json").write_text(json.dumps(golden["config"]))
    with pytest.raises(bitmill.FormatError, match="next_year"):
        bitmill.load(folder)


def test_long_rope_stops_where_its_short_factors_do(tmp_path, monkeypatch):
    folder = write_case(tmp_path, read_golden("phi3-long"))
    with pytest.raises(ValueError, match="256"):
        bitmill.load(folder).logits([1] * 257)
    monkeypatch.setenv("BITMILL_IGNORE_SETTINGS", "short_factor")
    assert len(bitmill.load(folder).logits([1] * 257)) == 257


def test_a_matrix_with_no_role_is_refused(tmp_path, monkeypatch):
    monkeypatch.delitem(family_named("qwen3_5_text").roles, "alpha")
    with pytest.raises(bitmill.FormatError, match=r"no place for the tensor 0\.alpha"):
        bitmill.load(write_case(tmp_path, read_golden("qwen3_5_text")))
