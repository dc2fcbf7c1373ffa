"""A LoRA that PEFT trains for a few steps, against PEFT."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import error
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitmill
from bitmill.checkpoints.store.hub import locate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of France is Quimper, where seven herons keep the mill."


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The adapter's folder, some tokens, and their logits without and with it."""
    torch.manual_seed(0)
    ids = AutoTokenizer.from_pretrained(locate(SMOL))(TEXT, return_tensors="pt").input_ids
    base = AutoModelForCausalLM.from_pretrained(locate(SMOL), dtype=torch.float32)
    before = base(ids).logits[0].detach().numpy()
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
    for _ in range(5):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"), save_embedding_layers=False)
    return folder, ids[0].tolist(), before, model(ids).logits[0].detach().numpy()


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_logits_are_pefts_within_the_error_of_the_quantization(trained, bits):
    folder, ids, before, after = trained
    rounding = error(bitmill.load(SMOL, bits=bits).logits(ids), before)
    found = error(bitmill.load(SMOL, bits=bits, adapter=folder).logits(ids), after)
    assert found < min(2 * rounding, error(before, after))


def test_through_llama_cpps_converters(trained, tmp_path):
    folder, ids, _, after = trained
    for script, name, *arguments in (("hf", "base", locate(SMOL)), ("lora", "adapter", "--base", locate(SMOL), folder)):
        command = [sys.executable, Path(os.environ["LLAMA_CPP"], f"convert_{script}_to_gguf.py"), *arguments]
        subprocess.run([*command, "--outtype", "f32", "--outfile", tmp_path / name], check=True, capture_output=True)
    for base in (SMOL, tmp_path / "base"):
        for adapter in (folder, tmp_path / "adapter"):
            assert error(bitmill.load(base, bits=16, adapter=adapter).logits(ids), after) < 2e-3
