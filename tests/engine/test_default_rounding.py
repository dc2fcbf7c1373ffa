"""The default rounding, which is guided by a model's inputs on a short text."""

import numpy as np
import pytest
from calibrating import contents
from families import IDS, read_golden, write_case
from support import error, gaussian
from tiny_model import random_tensors, write_model

import bitmill
from bitmill.checkpoints import recipe
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.engine.layerwise import LayerwiseDecoder
from bitmill.engine.rounding import default
from bitmill.engine.rounding.moments import low_rank_moments
from bitmill.ops.guided import Guide, quantize_guided
from bitmill.simd import targets


def logits_of(checkpoint):
    decoder = LayerwiseDecoder(checkpoint)
    return np.concatenate(list(decoder.logits(decoder.hidden_states(IDS[None, :60], lambda: None)[0])))


def with_outliers(experts=0):
    """A few inputs of each matrix are far larger than the rest, as in trained models."""
    tensors = random_tensors(experts)
    for name, tensor in tensors.items():
        if "layernorm" in name:
            tensor[::16] *= 8
        elif tensor.shape[1:] == (96,) and "embed" not in name and "o_proj" not in name:
            tensor /= 2
    return tensors


@pytest.mark.parametrize(("bits", "symmetric"), [(2, False), (4, True), (4, False), (6, True)])
@pytest.mark.parametrize("inputs", [256, 200])
def test_a_guide_halves_the_error_on_new_inputs_of_the_same_kind(bits, symmetric, inputs):
    rng = np.random.default_rng(0)
    x = gaussian(rng, 1200, 8) @ gaussian(rng, 8, inputs) + gaussian(rng, 1200, inputs) / 2
    weights = gaussian(rng, 40, inputs)
    moments = low_rank_moments(x[:800])
    guide = Guide(moments.diagonal, moments.directions, np.ones(inputs, np.float32))
    guided = quantize_guided(weights, guide, bits, symmetric)
    plain = bitmill.quantize(weights, bits=bits, symmetric=symmetric)
    found, nearest = (error(x[800:] @ each.dequantize().T, x[800:] @ weights.T) for each in (guided, plain))
    assert found < nearest / 2
    assert guided.bits_per_weight < plain.bits_per_weight - 0.1 or symmetric


def test_the_default_is_closer_than_rounding_to_nearest(tmp_path):
    source = open_checkpoint(write_model(tmp_path / "model", with_outliers()))
    exact = logits_of(source)
    nearest, guided = (error(logits_of(how(source, 4)), exact) for how in (recipe.quantized, default.at_width))
    assert guided < 0.8 * nearest


@pytest.mark.parametrize(
    "case",
    "llama-3 qwen3_moe gemma4 gemma3n_text gpt_oss deepseek_v3 qwen3_next qwen4_text nemotron_h-experts lfm2".split(),  # noqa: SIM905
)
def test_column_factors_leave_the_float_model_as_it_was(case, tmp_path):
    source = open_checkpoint(write_case(tmp_path / "model", read_golden(case)))
    rescaled = default.rescaled(source, 4)
    assert any(not np.array_equal(read(), source.tensors[name]()) for name, read in rescaled.tensors.items())
    assert np.median(list(map(error, logits_of(rescaled), logits_of(source)))) < 2e-3  # The KV cache has 16 bits.


def test_its_bytes_depend_on_neither_the_cpu_nor_the_threads(tmp_path, monkeypatch, restore_threads):
    source = write_case(tmp_path / "source", read_golden("qwen3_moe"))
    found = []
    for threads, name in enumerate((name for name, each in targets.available().items() if each.has_fma), 1):
        monkeypatch.setenv("BITMILL_TARGET", name)
        bitmill.set_num_threads(threads)
        bitmill.quantize_model(source, tmp_path / name)
        found.append(contents(tmp_path / name))
    assert all(each == found[0] for each in found)


def test_weights_that_were_trained_on_a_grid_are_rounded_to_nearest(tmp_path):
    tensors = {name: np.sign(each) / 8 if "proj" in name else each for name, each in random_tensors().items()}
    source = open_checkpoint(write_model(tmp_path / "model", tensors))
    assert np.array_equal(logits_of(default.at_width(source, 4)), logits_of(recipe.quantized(source, 4)))
