"""Loading a model, and its logits."""

import json
import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import error, guarded_bytes, guarded_internals, same_bits
from tiny_model import llama_logits, random_tensors, read_tensors, write_model

import bitmill
from bitmill import FormatError
from bitmill.base import memory
from bitmill.checkpoints import recipe
from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.kv_cache import page_pool
from bitmill.runtime import plan

IDS = np.random.default_rng(0).integers(0, 258, 600).tolist()
MIXTRAL = {"model_type": "mixtral", "num_experts_per_tok": 2, "sliding_window": 70}


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "tiny")


@pytest.mark.parametrize(("bits", "kernel", "bound"), [(16, "auto", 2e-3), (8, "float", 0.05), (8, "auto", 0.06)])
def test_logits_against_float64(target, folder, bits, kernel, bound, monkeypatch):
    monkeypatch.setattr(page_pool, "aligned_bytes", guarded_bytes)
    monkeypatch.setattr(page_pool, "_SLAB_BYTES", 0)
    with guarded_internals():
        found = bitmill.load(folder, bits=bits, kernel=kernel).logits(IDS[:150])
    assert error(found, llama_logits(read_tensors(folder), IDS[:150])) < bound


@pytest.mark.parametrize("experts", [0, 4])
def test_the_cache_gives_the_bits_of_one_full_pass(target, tmp_path, experts):
    model = bitmill.load(write_model(tmp_path, random_tensors(experts), **MIXTRAL if experts else {}))
    expected, decoder = model.logits(IDS), model._decoder
    for threads in (1, 2, 3, 7):
        bitmill.set_num_threads(threads)
        sequence = decoder.sequence()
        for length in (1, 2, 7, *range(60, 70), 127, 128, 129, 140, 599, 600):
            assert same_bits(
                decoder.step([ScheduledTokens(sequence, IDS[len(sequence.ids) : length])])[0], expected[length - 1]
            )
        sequence.rewind(590)
        assert same_bits(decoder.step([ScheduledTokens(sequence, IDS[590:591])])[0], expected[590])


def test_a_token_for_each_of_several_sequences_is_one_native_call(folder, monkeypatch):
    decoder, calls, executor = bitmill.load(folder)._decoder, [], plan.executor
    monkeypatch.setattr(plan, "executor", lambda rows: calls.append(1) or executor(rows))
    decoder.step([ScheduledTokens(decoder.sequence(), [id]) for id in range(8)])
    assert len(calls) == 1


def test_shards_give_the_same_model(folder, tmp_path):
    sharded, tensors = shutil.copytree(folder, tmp_path / "sharded"), read_tensors(folder)
    (sharded / "model.safetensors").unlink()
    homes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(homes.values()):
        save_file({name: array for name, array in tensors.items() if homes[name] == shard}, sharded / shard)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert same_bits(bitmill.load(sharded).logits(IDS[:9]), bitmill.load(folder).logits(IDS[:9]))
    (sharded / "part1.safetensors").unlink()
    with pytest.raises(FormatError, match=r"needs part1\.safetensors, which is missing"):
        bitmill.load(sharded)


def test_a_ruinous_width_warns_and_the_real_bits_are_told(folder):
    with pytest.warns(UserWarning, match="ruins"):
        assert 3 < bitmill.load(folder, bits=2).bits_per_weight < bitmill.load(folder, bits=4).bits_per_weight


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "does not run the architecture 'gemma'"),
        ({"hidden_act": "mish"}, "activation 'mish' is unknown"),
        ({"rope_scaling": {"type": "next_year"}}, "RoPE scaling 'next_year' is unknown"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "96"}, "hidden_size must be of type int, not '96'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be from 1"),
        ({"num_hidden_layers": 3}, r"2\.attention_norm is missing"),
        ({"num_hidden_layers": 1}, "no place for the tensor 1"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_key_value_heads": 4}, r"0\.k does not fit"),
        ({"vocab_size": 300}, "embedding does not fit"),
        ({"tie_word_embeddings": False}, "head is missing"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized by 'hqq'"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(FormatError, match=message):
        bitmill.load(write_model(tmp_path, **change), bits=16)


@pytest.mark.parametrize("bits", [4, 16])
def test_a_weight_that_is_not_finite_is_named(tmp_path, bits):
    tensors = random_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    with pytest.raises(FormatError, match=r"1\.up.*\[3, 4\] is nan"):
        bitmill.load(write_model(tmp_path, tensors), bits=bits)


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json"])
def test_missing_and_damaged_files_are_named(folder, name):
    (folder / name).write_text("{")
    with pytest.raises(FormatError, match=name.partition(".")[0]):
        bitmill.load(folder)
    (folder / name).unlink()
    with pytest.raises(FormatError, match=f"{name} is missing"):
        bitmill.load(folder)


def test_a_model_too_large_for_memory_is_refused_before_any_work(folder, monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 1000)
    monkeypatch.setattr(recipe, "quantize", None)
    with pytest.raises(MemoryError, match="Choose fewer bits"):
        bitmill.load(folder)


def test_bad_ids(folder):
    model = bitmill.load(folder)
    assert model.logits([]).shape == (0, 258)
    for ids, kind, message in [
        ([258], ValueError, "0 to 257"),
        ([-1], ValueError, "is -1"),
        ([1.0], TypeError, "integers"),
    ]:
        with pytest.raises(kind, match=message):
            model.logits(ids)
    with pytest.raises(ValueError, match="701 tokens, and this model's context is 700"):
        model.logits([0] * 701)


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**17, 2.0**40])
def test_keys_and_values_may_have_any_size(folder, tmp_path, factor):
    tensors = random_tensors()
    for name, power in {"q": -1, "k": 1, "v": 1, "o": -1}.items():
        tensors[f"model.layers.1.self_attn.{name}_proj.weight"] *= factor**power
    found = bitmill.load(write_model(tmp_path / "scaled", tensors), bits=16).logits(IDS[:70])
    assert error(found, llama_logits(read_tensors(folder), IDS[:70])) < 2e-3


def test_a_kv_cache_of_8_bits(folder):
    whole, small = (bitmill.load(folder, bits=16, kv_bits=bits) for bits in (16, 8))
    found = small.logits(IDS)
    assert 2e-3 < error(found[:150], llama_logits(read_tensors(folder), IDS[:150])) < 0.03
    assert same_bits(pickle.loads(pickle.dumps(small)).logits(IDS), found)
    sequences = [model._decoder.sequence() for model in (whole, small)]
    for model, sequence in zip((whole, small), sequences, strict=True):
        model._decoder.step([ScheduledTokens(sequence, IDS[:599])])
    assert same_bits(small._decoder.step([ScheduledTokens(sequences[1], IDS[599:])])[0], found[599])
    assert 0.5 < sequences[1].pool.used_bytes / sequences[0].pool.used_bytes < 0.55
    for bad in (4, "8", 8.0, None):
        with pytest.raises(ValueError, match="kv_bits must be 16 or 8"):
            bitmill.load(folder, kv_bits=bad)


def test_lut_runs_the_layers_that_it_can(folder):
    by_lut, by_dot = (bitmill.load(folder, kernel=kernel).logits(IDS[:9]) for kernel in ("lut", "dot"))
    assert 0 < error(by_lut, by_dot) < 0.06
    with pytest.raises(ValueError, match="no layer has them"):
        bitmill.load(folder, bits=8, kernel="lut")


@pytest.mark.parametrize("experts", [0, 4])
def test_a_model_pickles_with_its_weights(tmp_path, experts):
    model = bitmill.load(write_model(tmp_path / "tiny", random_tensors(experts), **MIXTRAL if experts else {}))
    pickled = pickle.dumps(model)
    shutil.rmtree(tmp_path / "tiny")
    again = pickle.loads(pickled)
    assert same_bits(again.logits(IDS[:9]), model.logits(IDS[:9]))
    assert again.generate("Hi", max_tokens=9) == model.generate("Hi", max_tokens=9)
