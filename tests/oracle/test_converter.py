"""Each family's tiny model through llama.cpp's converter. LLAMA_CPP names the folder of llama.cpp's source."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from families import CASES, IDS, read_golden, write_case
from record_golden import their_logits
from support import error

import bitmill

# The converter does not take these.
REFUSED = ("bitnet", "gemma4_unified_text", "lfm2-biases", "qwen3_moe-mixed", "qwen4_moe_text", "qwen4_text")
# Its files leave out these settings, so they are given the values that llama.cpp assumes.
NO_WINDOW = {"sliding_window": 4096}
ASSUMED = {
    **dict.fromkeys(("mistral", "mixtral", "smollm3-sliding", "qwen2", "qwen3"), NO_WINDOW),
    "llama-dynamic": {"hidden_act": "silu"},
    "smollm3-sliding": NO_WINDOW | {"no_rope_layers": [1, 1]},
    "olmoe": {"clip_qkv": None},
    "gpt_oss": {"swiglu_limit": 7.0},
    "gemma3": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32, "layer_types": ["sliding_attention"] * 2},
    "granitemoehybrid-rope": {"position_embedding_type": "nope", "time_step_limit": [0.0, 1e9]},
}


def write(case, folder):
    golden = read_golden(case)
    golden["config"].get("text_config", golden["config"]).update(ASSUMED.get(case, {}))
    return write_case(folder, golden)


def convert(*folders, mtp="none"):
    script = Path(__file__).with_name("convert.py")
    subprocess.run([sys.executable, script, os.environ["LLAMA_CPP"], mtp, *folders], check=True, capture_output=True)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    convert(*(write(case, root / case) for case in CASES))
    return root


@pytest.mark.parametrize("case", [case for case in CASES if case not in REFUSED])
def test_logits_match_transformers(case, converted, tmp_path):
    assert not list((converted / case).glob("refusal.txt")), (converted / case / "refusal.txt").read_text()
    found = bitmill.load(converted / case / "model.gguf", bits=16).logits(IDS)
    assert error(found, np.asarray(their_logits(write(case, tmp_path)))) < 2e-3
