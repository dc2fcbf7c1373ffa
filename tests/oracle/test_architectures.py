"""Each architecture's logits against transformers, on a tiny random model."""

import manual
import numpy as np
import pytest
import torch
from calibrating import hidden_and_logits, hidden_by_blocks
from families import CASES, IDS, RECORDED, read_golden, write_case
from record_golden import STAND_INS, describe, their_logits
from support import error
from tiny_model import read_tensors
from transformers import AutoTokenizer
from transformers.integrations.bitnet import pack_weights, unpack_weights
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import bitmill
from bitmill.checkpoints.safetensors import packed_layers
from bitmill.checkpoints.store.hub import locate


def write_random_model(case, folder):
    """Returns transformers' logits for `IDS`."""
    return their_logits(write_case(folder, describe(case, folder)))


@pytest.mark.parametrize("case", CASES)
def test_the_golden_logits_are_those_of_transformers(case, tmp_path):
    golden = read_golden(case)
    golden["config"]["model_type"] = STAND_INS.get(case, golden["config"]["model_type"])
    assert error(np.array(golden["logits"]), their_logits(write_case(tmp_path, golden))[RECORDED]) < 2e-5


@pytest.mark.filterwarnings("ignore:No rotation")
@pytest.mark.parametrize("case", CASES)
def test_rotation_keeps_the_logits_and_calibration_comes_close(case, tmp_path, one_thread):
    expected = write_random_model(case, source := tmp_path / "source")
    hidden, logits = hidden_and_logits(source, IDS)
    assert error(logits, expected) < 2e-3
    assert error(hidden_by_blocks(source, IDS), hidden) < 1e-3

    # A token that changes experts is far off, so the typical token is compared.
    (text := tmp_path / "text.txt").write_text(
        "".join(map(chr, np.random.default_rng(0).integers(32, 900, 6000))), "utf-8"
    )
    report = bitmill.quantize_model(source, tmp_path / "out", calibration=text, mix=False, bits_per_weight=10)
    found, coarser = (
        np.median(list(map(error, bitmill.load(folder, bits=bits, kernel="float").logits(IDS), expected)))
        for folder, bits in ((tmp_path / "out", None), (source, 7))
    )
    assert found < coarser  # Some families lose three times as much as others to any rounding.
    assert report.kl_divergence < 0.02


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    expected = write_random_model(case, tmp_path)
    assert error(bitmill.load(tmp_path, bits=16, kernel="float").logits(IDS), expected) < 2e-3

    # No norm, gate or bias is neutral, so each of them counts.
    tensors = read_tensors(tmp_path)
    for name, tensor in tensors.items():
        assert tensor.dtype.kind == "i" or not np.isin(tensor, (0, 1)).any(), name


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
        model.loaded.processor.template.prompt(messages, 1000)[0]
        == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    done = model.complete(messages, max_tokens=400)
    assert "Paris" in done.text and done.finish_reason == "stop"


def test_the_manuals_example(capsys):
    manual.run(*manual.examples("docs/models.md"))
    assert "Paris" in capsys.readouterr().out
