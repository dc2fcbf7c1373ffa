"""Each architecture's logits against transformers, on a tiny random model."""

import json

import manual
import numpy as np
import pytest
import torch
from calibrating import hidden_and_logits, hidden_by_blocks
from support import error
from tiny_model import write_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.bitnet import pack_weights, unpack_weights
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import bitmill
from bitmill.formats.hub import locate
from bitmill.formats.safetensors import packed_layers
from bitmill.models import FAMILIES

IDS = np.random.default_rng(0).integers(0, 258, 150)
SIZES = {"vocab_size": 258, "hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
SLIDING = {"use_sliding_window": True, "sliding_window": 37}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.15, "residual_multiplier": 0.4, "logits_scaling": 5.0}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 5000.0}
CASES = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 5000.0}, "head_dim": 40}),
    (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 5000.0}, "hidden_act": "gelu_new"},
    ),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED}),
    ("mistral", {"sliding_window": 37}),
    ("qwen2", SLIDING | {"max_window_layers": 1, "rope_parameters": {"rope_type": "yarn"} | TRAINED}),
    ("qwen3", SLIDING | {"max_window_layers": 0, "head_dim": 32}),
    (
        "qwen3_moe",
        SLIDING | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "mlp_only_layers": [0]},
    ),
    ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "norm_topk_prob": True}),
    ("mixtral", {"sliding_window": 70, "num_local_experts": 4}),
    ("olmoe", {"num_experts": 6, "num_experts_per_tok": 2, "clip_qkv": 1.5}),
    ("granite", GRANITE),
    ("granitemoe", GRANITE | {"num_local_experts": 4}),
    ("bitnet", {}),
    (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 37, "head_dim": 16, "swiglu_limit": 1.5},
    ),
]


@torch.no_grad()
def write_random_model(name, settings, folder):
    """Returns transformers' logits for `IDS`."""
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(name, **SIZES | settings), attn_implementation="eager"
    )
    for key, parameter in theirs.named_parameters():
        if "norm" in key:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 0.3 if "bias" in key or "sinks" in key else parameter.shape[-1] ** -0.5)
    theirs.eval().save_pretrained(folder)
    write_tokenizer(folder)
    return theirs(torch.from_numpy(IDS)[None]).logits[0].numpy()


def test_every_architecture_has_a_case():
    assert {name for name, _ in CASES} == set(FAMILIES)


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_rotation_keeps_the_logits_and_calibration_comes_close(name, settings, tmp_path):
    expected = write_random_model(name, settings, source := tmp_path / "source")
    hidden, logits = hidden_and_logits(source, IDS)
    assert error(logits, expected) < 2e-3
    assert error(hidden_by_blocks(source, IDS), hidden) < 1e-3

    # A token that changes experts is far off, so the typical token is compared.
    (text := tmp_path / "text.txt").write_text(
        "".join(map(chr, np.random.default_rng(0).integers(32, 900, 6000))), "utf-8"
    )
    report = bitmill.quantize_model(source, tmp_path / "out", calibration=text, bits_per_weight=10)
    found = bitmill.load(tmp_path / "out", kernel="float").logits(IDS)
    assert np.median(list(map(error, found, expected))) < 0.04
    assert report.kl_divergence < 0.02


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_logits_match_transformers(name, settings, tmp_path):
    expected = write_random_model(name, settings, tmp_path)
    assert error(bitmill.load(tmp_path, bits=16, kernel="float").logits(IDS), expected) < 2e-3

    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert error(bitmill.load(tmp_path, bits=16, kernel="float").logits(IDS), expected) > 2e-3


def test_bitnet_and_mxfp4_as_transformers_packs_them():
    rng = np.random.default_rng(0)
    packed = pack_weights(torch.from_numpy(rng.integers(-1, 2, (32, 48))))
    ours = packed_layers.bitnet({"weight": packed.numpy(), "weight_scale": np.ones(1)}, {})
    assert np.array_equal(ours.dequantize(), unpack_weights(packed, torch.float32))

    parts = {
        "blocks": rng.integers(0, 256, (2, 6, 3, 16), np.uint8),
        "scales": rng.integers(120, 130, (2, 6, 3), np.uint8),
    }
    theirs = convert_moe_packed_tensors(*map(torch.from_numpy, parts.values()), dtype=torch.float32)
    assert np.array_equal(packed_layers.mxfp4_experts(parts, {}).dequantize(), theirs.transpose(1, 2))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_real_model_gets_the_references_ids_answers_and_stops(name):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    model, reference = bitmill.load(name), AutoTokenizer.from_pretrained(locate(name))
    assert (
        model._template.encode(messages, 1000)
        == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert "Paris" in model.generate(messages, max_tokens=400)
    assert model._timing.finished


def test_the_manuals_example(capsys):
    manual.run(*manual.examples("docs/models.md"))
    assert "Paris" in capsys.readouterr().out
