"""Every setting and tensor of a model's files is applied, or harmless, or refused by name."""

import json

import numpy as np
import pytest
from gguf_files import write_llama
from support import error, same_bits
from tiny_model import llama_logits, random_tensors, write_model

import bitmill
from bitmill import FormatError

IDS = list(range(30, 70))
YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
GRANITE = {"model_type": "granite", "attention_multiplier": 24**-0.5}


def logits(path):
    return bitmill.load(path, bits=16).logits(IDS)


def gguf(folder, metadata=None, **options):
    return write_llama(folder / "a.gguf", random_tensors(), metadata=metadata, **options)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"next_years_key": False, "transformers_version": "99.0.0"}, "next_years_key"),
        ({"its_own_key": False, "auto_map": {"AutoModel": "own.Model"}}, "its_own_key"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0, "alpha": 1000}}, "alpha"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"no_repeat_ngram_size": 2}, "no_repeat_ngram_size"),
    ],
)
def test_a_config_key_that_is_not_applied(tmp_path, config, key, monkeypatch):
    with pytest.raises(FormatError, match=f"config.json: bitmill does not apply {key}=.*BITMILL_IGNORE_SETTINGS={key}"):
        logits(write_model(tmp_path, **config))
    with pytest.raises(FormatError, match=key):
        bitmill.quantize_model(tmp_path, tmp_path / "out")
    monkeypatch.setenv("BITMILL_IGNORE_SETTINGS", f"other,{key}")
    assert error(logits(tmp_path), llama_logits(random_tensors(), IDS)) < 2e-3


def test_keys_that_are_known_to_be_harmless(tmp_path):
    notes = {"_name_or_path": "x", "attention_dropout": 0.1, "unsloth_fixed": True, "rope_interleaved": False}
    folder = write_model(tmp_path, **notes, sliding_window=700, unheard_of=None, num_beams=1, pad_token_id=0)
    assert error(logits(folder), llama_logits(random_tensors(), IDS)) < 2e-3


def test_keys_that_transformers_does_not_read_for_the_family(tmp_path):
    folder = write_model(tmp_path, transformers_version="4.52.3", qkv_bias=False, clip_qkv=1.0, logits_scaling=2.0)
    assert error(logits(folder), llama_logits(random_tensors(), IDS)) < 2e-3


@pytest.mark.parametrize("setting", [{"num_beams": 4}, {"typical_p": 0.5}, {"bad_words_ids": [[3]]}, {"novel": 1}])
def test_a_way_of_sampling_that_is_not_applied(tmp_path, setting):
    (write_model(tmp_path) / "generation_config.json").write_text(json.dumps(setting))
    with pytest.raises(FormatError, match=f"generation_config.json: bitmill does not apply {next(iter(setting))}"):
        logits(tmp_path)


def test_an_unknown_key_of_the_tokenizer_warns(tmp_path):
    (write_model(tmp_path) / "tokenizer_config.json").write_text('{"padding_side": "left", "novel": 1}')
    with pytest.warns(UserWarning, match="does not apply novel=1,"):
        logits(tmp_path)


@pytest.mark.parametrize(
    "metadata",
    [
        {"llama.next_years_key": 0},
        {"general.next_years_key": 0},
        {"tokenizer.ggml.next_years_key": 0},
        {"llama.attention.causal": False},
        {"llama.attention.max_alibi_bias": 8.0},
        {"llama.attention.value_length": 12},
        {"llama.attention.temperature_scale": 0.1},
        {"llama.attention.head_count_kv": [2, 4]},
        {"llama.expert_weights_scale": 2.5},
        {"llama.embedding_scale": 12.0},
        {"llama.pooling_type": 9},
        {"general.type": "mmproj"},
        {"general.sampling.mirostat": 2},
    ],
)
def test_a_gguf_key_that_is_not_applied(tmp_path, metadata):
    with pytest.raises(FormatError, match=next(iter(metadata)).removeprefix("llama.")):
        logits(gguf(tmp_path, metadata))


@pytest.mark.parametrize(
    ("architecture", "metadata", "config"),
    [
        ("mistral3", {"general.tags": ["a"], "quantize.imatrix.file": "b", "llama.attention.causal": True}, {}),
        ("llama", {"llama.attention.head_count_kv": [2, 2], "llama.rope.scaling.factor": 0.0}, {}),
        ("llama", {"llama.rope.scale_linear": 4.0}, {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"llama.attention.sliding_window": 9}, {"model_type": "mistral", "sliding_window": 9}),
        (
            "llama",
            YARN | {"llama.rope.scaling.attn_factor": 0.5},
            {"rope_scaling": {"type": "yarn", "factor": 4.0, "attention_factor": 0.5 + np.log(4) / 20}},
        ),
        (
            "mistral3",
            YARN | {"llama.rope.scaling.yarn_log_multiplier": 1.0},
            {"rope_scaling": {"type": "yarn", "factor": 4.0, "attention_factor": 1.0}},
        ),
        ("granite", {"llama.logit_scale": 2.0, "llama.residual_scale": 0.0}, GRANITE | {"logits_scaling": 2.0}),
    ],
)
def test_gguf_keys_act_as_their_twins_in_a_config(tmp_path, architecture, metadata, config):
    found = logits(gguf(tmp_path, metadata, architecture=architecture))
    assert error(found, logits(write_model(tmp_path / "twin", **config))) < 1e-4


def test_granite_without_rope(tmp_path):
    found = logits(gguf(tmp_path, {"llama.rope.scaling.finetuned": False}, architecture="granite"))
    assert error(found, llama_logits(random_tensors(), IDS, np.inf)) < 2e-3


def test_sampling_settings_in_gguf_and_in_an_old_config(tmp_path):
    asked = {"temperature": 1.5, "top_k": 9, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 1.5}
    names = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
    metadata = {f"general.sampling.{names.get(key, key)}": value for key, value in asked.items()}
    expected = bitmill.load(write_model(tmp_path / "plain")).generate("Hi", max_tokens=30, seed=0, **asked)
    for path in (gguf(tmp_path, metadata), write_model(tmp_path / "old", do_sample=True, **asked)):
        assert bitmill.load(path).generate("Hi", max_tokens=30, seed=0) == expected


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("factor", [1, -2])
def test_a_tied_model_that_stores_a_head(tmp_path, factor, bits):
    tensors = random_tensors()
    tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]
    tied, both = (bitmill.load(write_model(tmp_path / n, t), bits=bits) for n, t in (("a", None), ("b", tensors)))
    assert error(both.logits(IDS), factor * tied.logits(IDS)) < 0.01
    assert (both._decoder.weights.nbytes == tied._decoder.weights.nbytes) == (factor == 1)


def test_two_tensors_for_one_place_and_an_adapter(tmp_path):
    with pytest.raises(FormatError, match=r"ffn_norm.*post_attention_norm.*both stand for 0\.mlp_norm"):
        logits(gguf(tmp_path, extra={"blk.0.post_attention_norm.weight": np.ones(96, np.float32)}))
    (write_model(tmp_path / "adapted") / "adapter_config.json").write_text("{}")
    with pytest.raises(FormatError, match="adapter"):
        logits(tmp_path / "adapted")


def test_gguf_with_a_tensor_for_each_expert(tmp_path):
    tensors, separate = random_tensors(experts=3), {}
    expected = logits(
        write_model(tmp_path / "twin", tensors, model_type="mixtral", num_experts_per_tok=2, rope_theta=1e4)
    )
    for name in [name for name in tensors if ".experts." in name]:
        _, _, layer, _, _, expert, part, _ = name.split(".")
        separate[f"blk.{layer}.ffn_{part.removesuffix('_proj')}.{expert}.weight"] = tensors.pop(name)
    path = write_llama(tmp_path / "a.gguf", tensors, metadata={"llama.expert_used_count": 2}, extra=separate)
    assert same_bits(logits(path), expected)


def test_gpt_osss_float_experts_as_mlx_saves_them(tmp_path):
    tensors, layouts = random_tensors(experts=2), ({}, {})
    for layer in ("model.layers.0", "model.layers.1"):
        tensors[f"{layer}.self_attn.sinks"] = np.ones(4, np.float32)
        stem = f"{layer}.mlp.experts"
        stacks = {
            p: np.stack([tensors.pop(f"{stem}.{e}.{p}_proj.weight") for e in range(2)]) for p in ("gate", "up", "down")
        }
        both = np.stack([stacks["gate"], stacks["up"]], 2).reshape(2, -1, 96)
        layouts[0].update({f"{stem}.gate_up_proj": both.mT.copy(), f"{stem}.down_proj": stacks["down"].mT.copy()})
        layouts[1].update({f"{stem}.{part}_proj.weight": stack for part, stack in stacks.items()})
    config = {"model_type": "gpt_oss", "num_experts_per_tok": 1, "head_dim": 24}
    assert same_bits(
        *(logits(write_model(tmp_path / str(i), tensors | own, **config)) for i, own in enumerate(layouts))
    )
