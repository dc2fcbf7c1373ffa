"""Every family against the logits that transformers gave, with no need of PyTorch."""

import numpy as np
import pytest
from families import CASES, IDS, RECORDED, model_type, read_golden, write_case
from gguf_files import write_llama
from support import error, same_bits
from tiny_model import read_tensors

import bitmill
from bitmill.models import FAMILIES


def test_every_family_has_a_case():
    assert set(map(model_type, CASES)) == set(FAMILIES)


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
