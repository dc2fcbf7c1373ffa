"""Gemma 4's drafter against transformers, and drafters through llama.cpp's converter."""

import json

import numpy as np
import pytest
import torch
from drafters import draft_logits, with_mtp_head, write_assistant
from families import IDS, read_golden, write_case
from record_golden import model_class
from safetensors.numpy import save_file
from support import error
from test_converter import convert
from tiny_model import read_tensors, write_tokenizer
from transformers import AutoConfig, Gemma4AssistantForCausalLM

import bitmill

COUNT = 3


@torch.no_grad()
def their_draft_logits(folder, assistant, tokens):
    """As transformers' SinglePositionMultiTokenCandidateGenerator drafts."""
    target = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, attn_implementation="eager")
    drafter, loading = Gemma4AssistantForCausalLM.from_pretrained(assistant, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    outputs = target(torch.tensor([tokens[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
    hidden, token, rows = outputs.hidden_states[-1][:, -1:], torch.tensor([tokens[-1:]]), []
    # In decode, the target's cache holds no more of a sliding layer than its window.
    shared = dict(outputs.shared_kv_states)
    shared["sliding_attention"] = tuple(each[:, :, -37:] for each in shared["sliding_attention"])
    for _ in range(COUNT):
        inputs = torch.cat([target.get_input_embeddings()(token), hidden], dim=-1)
        drafted = drafter(inputs_embeds=inputs, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared)
        hidden, token = drafted.last_hidden_state, drafted.logits.argmax(-1)
        rows.append(drafted.logits[0, 0].numpy())
    return np.array(rows)


@pytest.mark.parametrize("case", ["gemma4", "gemma4_text"])
def test_gemma_4s_drafter_from_safetensors_and_from_gguf(case, tmp_path):
    folder = write_case(tmp_path / "gemma", read_golden(case))
    assistant = write_assistant(tmp_path / "gemma-assistant", case)
    write_tokenizer(assistant)
    convert(folder, assistant)
    assert not [file.read_text() for file in tmp_path.glob("*/refusal.txt")]
    (folder / "model.gguf").rename(tmp_path / "gemma-F32.gguf")
    (assistant / "model.gguf").rename(tmp_path / "mtp-gemma-F32.gguf")
    for tokens in (IDS[:20].tolist(), IDS[:129].tolist()):
        expected = their_draft_logits(folder, assistant, tokens)
        for name in (folder, tmp_path / "gemma-F32.gguf"):
            assert error(draft_logits(bitmill.load(name, bits=16), tokens, COUNT), expected) < 2e-3


@pytest.mark.parametrize(
    ("case", "head"),
    [("glm4_moe", "inside"), ("glm4_moe_lite", "inside"), ("qwen3_5_text", "inside"), ("qwen3_5_moe_text", "apart")],
)
def test_a_head_is_the_same_from_gguf(case, head, tmp_path):
    folder = write_case(tmp_path / "model", read_golden(case))
    save_file(with_mtp_head(case, read_tensors(folder)), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    key = "mtp_num_hidden_layers" if case.startswith("qwen") else "num_nextn_predict_layers"
    (folder / "config.json").write_text(json.dumps(config | {key: 1}))
    expected = draft_logits(bitmill.load(folder, bits=16), IDS[:30].tolist(), COUNT, observed=9)
    files = {"m.gguf": "inside"} if head == "inside" else {"m.gguf": "none", "mtp-m.gguf": "only"}
    for name, wanted in files.items():
        convert(folder, mtp=wanted)
        assert not [file.read_text() for file in folder.glob("refusal.txt")]
        (folder / "model.gguf").rename(tmp_path / name)
    assert error(draft_logits(bitmill.load(tmp_path / "m.gguf", bits=16), IDS[:30].tolist(), COUNT, 9), expected) < 2e-3
