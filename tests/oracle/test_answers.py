"""Real models' constrained answers and scores, and the multi-token head, beside transformers."""

import json
import os
import re
import subprocess
import sys

import manual
import numpy as np
import pytest
import torch
import transformers
from engines import request_for
from families import IDS, read_golden, seeded_tensor, write_case
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from safetensors.numpy import save_file
from support import error
from tiny_model import read_tensors
from tool_calls import TOOLS, validated_answers
from transformers.modeling_layers import MtpModel

import bitmill
from bitmill.checkpoints.store.hub import locate
from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.kv_cache.prefix_cache import PrefixCache
from bitmill.engine.speculative.draft_model import Drafting
from bitmill.engine.speculative.planner import StepCost
from bitmill.harness import BitmillLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_answers_fit_their_schemas():
    finished = validated_answers(bitmill.load(SMOL), "Describe a city, in JSON.", 200, temperature=0.8, max_tokens=256)
    assert finished > 180


def test_granite_calls_a_tool_and_uses_its_result():
    model, chat = bitmill.load(GRANITE), [{"role": "user", "content": "What is the weather in Oslo for 2 days?"}]
    (call,) = model.complete(chat, tools=TOOLS, tool_choice="weather").tool_calls
    assert (call.arguments["city"], call.arguments["days"]) == ("Oslo", 2)
    chat += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Snow, and -7 degrees"}]
    assert "-7" in model.complete(chat, tools=TOOLS).text


def test_the_harness_gets_what_its_own_adapter_gives():
    def ask(kind, *arguments):
        requests = [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]
        return [getattr(model, kind)(requests) for model in (ours, theirs)]

    ours, theirs = BitmillLM(SMOL, bits=16), HFLM(str(locate(SMOL)), dtype="float32", device="cpu")
    start = "The capital of France is"
    found, expected = ask("loglikelihood", (start, " Paris"), (f"{start} ", "a big cheese"), ("", "Hello there"))
    assert np.array(found) == pytest.approx(np.array(expected), abs=0.02)
    found, expected = ask("loglikelihood_rolling", ("One fine day in May, it rained.",))
    assert found == pytest.approx(expected, rel=1e-3)
    found, expected = ask("generate_until", (start, {"until": ["."], "max_gen_toks": 9, "do_sample": False}))
    assert found == expected


def test_the_manuals_command_for_the_harness(tmp_path):
    """With a task of two questions in place of the one that would be downloaded."""
    rows = [{"q": f"The capital of {land} is", "a": index} for index, land in enumerate(("France", "Italy"))]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.json"}}, "test_split": "test"}
    form = {"doc_to_text": "q", "doc_to_choice": ["Paris", "Rome"], "doc_to_target": "a"}
    task = {"task": "capitals", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "capitals.yaml").write_text(json.dumps(task | data | form))
    command = manual.examples("docs/answers.md", "sh")[-1].splitlines()[-1]
    _, *words = command.replace("MODEL", SMOL).replace("hellaswag", "capitals.yaml").split()
    environment = os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    locate(SMOL)
    printed = subprocess.check_output([sys.executable, *words], cwd=tmp_path, env=environment, text=True)
    assert re.search(r"capitals.*acc.*\|\s*1(\.0*)?\|", printed)


def test_a_multi_token_head_has_the_references_logits(tmp_path):
    golden = read_golden("glm4_moe")
    golden["config"] |= {"num_nextn_predict_layers": 1, "num_mtp_layers": 1}
    tensors = read_tensors(write_case(tmp_path, golden))
    shapes = {"enorm": [96], "hnorm": [96], "shared_head.norm": [96], "eh_proj": [96, 192]}
    shapes = {f"model.layers.2.{name}.weight": shape for name, shape in shapes.items()}
    shapes |= {name.replace("layers.1.", "layers.2."): t.shape for name, t in tensors.items() if "layers.1." in name}
    tensors |= {name: seeded_tensor(name, shape) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})

    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    reference._keys_to_ignore_on_load_unexpected = {r"model\.layers\.2.*"}
    head, ids = MtpModel.from_pretrained(reference), torch.tensor(IDS[None, :30])
    with torch.no_grad():
        states = reference(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
        expected = head(ids[:, 1:], states, None, torch.arange(1, 30)[None], None)[1].numpy().ravel()

    model, tokens = bitmill.load(tmp_path, bits=16, draft="mtp"), IDS[:30].tolist()
    draft, decoder = model.loaded.draft, model.loaded.decoder
    proposer = Drafting(draft, decoder, StepCost(decoder), PrefixCache()).proposer(request_for(model, tokens))
    for token, state in zip(
        tokens[1:], decoder.forward([ScheduledTokens(decoder.sequence(), tokens[:-1], 29)])[0], strict=True
    ):
        proposer.observe(token, state)
    assert error(draft.decoder.step([proposer._first_chunk(decoder.sequence())])[0], expected) < 2e-3
