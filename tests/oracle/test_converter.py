"""Each family's tiny model through llama.cpp's converter. LLAMA_CPP names the folder of llama.cpp's source."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from encoders import rows_of, write_encoder
from families import CASES, ENCODER_IDS, IDS, read_golden, write_case
from record_golden import their_logits
from support import error
from tokenizers import Tokenizer

import bitmill
from bitmill.checkpoints.store.hub import locate

# The converter does not take these.
REFUSED = ("bitnet", "gemma4_unified_text", "kimi_k2", "lfm2-biases", "qwen3_moe-mixed", "qwen4_moe_text", "qwen4_text")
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
NOMIC = {"n_positions": 8192, "max_trained_positions": 2048, "activation_function": "swiglu", "rotary_emb_fraction": 1}
NOMIC |= dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved", "qkv_proj_bias", "mlp_fc1_bias"), False)
NOMIC |= {"mlp_fc2_bias": False, "rotary_emb_scale_base": None, "rotary_emb_base": 1000}
AS_PUBLISHED = {"embeddinggemma": ASSUMED["gemma3_text"], "nomic_bert": NOMIC}


def write(case, folder):
    golden = read_golden(case)
    golden["config"].get("text_config", golden["config"]).update(ASSUMED.get(case, {}))
    if case == "qwen3_vl_moe":  # As they are published. transformers saves them the other way around.
        experts = {name: shape for name, shape in golden["shapes"].items() if ".experts." in name}
        golden["shapes"] |= {name: [count, b, a] for name, (count, a, b) in experts.items()}
    if case == "gemma3n_text":  # The converter fills the rows for images and sound with zeros.
        golden["config"]["vocab_size_per_layer_input"] = 258
        golden["shapes"]["model.embed_tokens_per_layer.weight"][0] = 258
    return write_case(folder, golden)


def convert(*folders, mtp="none"):
    script = Path(__file__).with_name("convert.py")
    subprocess.run([sys.executable, script, os.environ["LLAMA_CPP"], mtp, *folders], check=True, capture_output=True)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    convert(*(write(case, root / case) for case in CASES))
    return root


@pytest.mark.parametrize("case", ["embeddinggemma", "modernbert", "distilbert", "roberta", "nomic_bert"])
def test_an_encoder_gives_what_its_safetensors_do(case, tmp_path):
    folder = write_encoder(tmp_path, case, pooling={"pooling_mode_mean_tokens": True})
    config = json.loads((folder / "config.json").read_text()) | AS_PUBLISHED.get(case, {})
    (folder / "config.json").write_text(json.dumps(config))
    expected = rows_of(bitmill.load_encoder(folder, bits=16), ENCODER_IDS)
    convert(folder)
    assert not list(folder.glob("refusal.txt")), (folder / "refusal.txt").read_text()
    assert error(rows_of(bitmill.load_encoder(folder / "model.gguf", bits=16), ENCODER_IDS), expected) < 2e-4


def test_a_real_tokenizer_and_template(tmp_path):
    """The converter writes these itself."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    script = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    command = [sys.executable, script, locate(name), "--outtype", "q8_0", "--outfile", tmp_path / "a.gguf"]
    subprocess.run(command, check=True, capture_output=True)
    model, theirs = bitmill.load(tmp_path / "a.gguf"), Tokenizer.from_file(str(locate(name) / "tokenizer.json"))
    text = Path(__file__).read_text(encoding="utf-8") + "naïve 🙂 今日は 12345\r\n"
    assert model.encode(text) == theirs.encode(text).ids
    assert model.complete("Say hello.", temperature=0, max_tokens=200).finish_reason == "stop"


@pytest.mark.parametrize("case", [case for case in CASES if case not in REFUSED])
def test_logits_match_transformers(case, converted, tmp_path):
    assert not list((converted / case).glob("refusal.txt")), (converted / case / "refusal.txt").read_text()
    found = bitmill.load(converted / case / "model.gguf", bits=16).logits(IDS)
    assert error(found, np.asarray(their_logits(write(case, tmp_path)))) < 2e-3
