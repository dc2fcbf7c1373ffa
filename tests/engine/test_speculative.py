"""Speculative decoding saves steps, and changes no bit."""

import json
import pickle

import numpy as np
import pytest
from drafters import draft_logits, with_mtp_head, write_assistant
from engines import (
    LONG,
    alone,
    folder_of,
    request_for,
    watch,
)
from families import IDS, seeded_tensor
from safetensors.numpy import save_file
from support import error, same_bits
from tiny_model import random_tensors, read_tensors, write_model

import bitmill
from bitmill.checkpoints import recipe
from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.speculative import planner, shortlist
from bitmill.engine.speculative.prompt_lookup import PromptLookup
from bitmill.engine.speculative.proposer import Proposer
from bitmill.engine.speculative.step_cost import StepCost
from bitmill.engine.speculative.track_record import Cost


def test_draft_tokens_save_steps_where_the_answer_repeats_and_stop_where_they_miss(model, monkeypatch):
    monkeypatch.setattr(StepCost, "__call__", lambda self, rows: 1 + 0.15 * (rows - 1))
    steps = watch(model)
    done = model.complete([1], max_tokens=200, logit_bias={97: 99})
    assert len(steps) < 30 and done.accepted_tokens == done.drafted_tokens == 200 - len(steps)
    steps.clear()
    model.complete([1], max_tokens=600, temperature=9, seed=0, logit_bias=dict.fromkeys(range(8), 99))
    assert sum(len(step[0]) for step in steps) - 600 < 0.03 * 600 / 0.15


def test_a_draft_that_knows_the_answer_saves_steps(tmp_path, eager):
    model = bitmill.load(folder := write_model(tmp_path), draft=folder)
    settings = LONG | {"repetition_penalty": 1}
    expected, steps = alone(model, "Hi", **settings), watch(model)
    assert model.complete("Hi", **settings) == expected and len(steps) <= 8
    assert pickle.loads(pickle.dumps(model)).complete("Hi", **settings) == expected


@pytest.mark.parametrize("case", ["glm4_moe", "deepseek_v3", "qwen3_5_text"])
def test_an_mtp_head_that_is_right_saves_steps(case, tmp_path, eager):
    """With blocks that add nothing, the next token depends on the last alone, and this head predicts it."""
    tensors = read_tensors(folder_of(case, tmp_path))
    tensors |= {
        name: 0 * tensor for name, tensor in tensors.items() if any(w in name for w in ("o_proj", "out_", "down"))
    }
    is_qwen = case.startswith("qwen")
    block = "mtp.layers.0." if is_qwen else "model.layers.2."
    names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"] if is_qwen else []
    names = [f"mtp.{n}" for n in names] or [block + n for n in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    ones = np.full(96, 0 if is_qwen else 1, np.float32)
    around = [ones, seeded_tensor("norm", [96]), np.eye(96, 192, dtype=np.float32), tensors["model.norm.weight"]]
    tensors |= {name.replace("model.layers.1.", block): tensor for name, tensor in tensors.items()}
    with pytest.raises(ValueError, match="no multi-token head"):
        bitmill.load(tmp_path, draft="mtp")
    tensors |= {f"{name}.weight": tensor for name, tensor in zip(names, around, strict=True)}
    save_file(tensors, tmp_path / "model.safetensors")
    model = bitmill.load(tmp_path, bits=16)
    expected, steps = alone(model, [1], **LONG | {"max_tokens": 15}), watch(model)
    assert model.complete([1], **LONG | {"max_tokens": 15}) == expected and len(steps) <= 3


def test_prompt_lookup_goes_on_after_one_token_that_was_edited():
    tokens = [*range(100, 140), *range(100, 110)]
    proposer = PromptLookup(tokens)
    for token in (110, 111, 7):
        tokens.append(token)
        proposer.observe(token, None)
    assert [token for token, _ in proposer.propose(None)][:3] == [113, 114, 115] and proposer.acceptance_rates()[
        0
    ] > 0.5
    tokens.append(8)
    proposer.observe(8, None)
    assert not proposer.acceptance_rates()


@pytest.mark.parametrize("case", ["glm4_moe", "deepseek_v3", "qwen3_5_text"])
def test_an_mtp_head_follows_its_formula(case, tmp_path):
    """logits = head(norm(block(merge @ [norm(embedding), norm(hidden)]))), with every tensor random.

    NumPy does the merge in float64. Its rows become the embeddings of an ordinary model of that one block, whose family
    the golden logits check against transformers.
    """
    is_qwen = case.startswith("qwen")
    own = read_tensors(folder := folder_of(case, tmp_path / "whole"))
    layer = {name.removeprefix("model.layers.1."): each for name, each in own.items() if "layers.1." in name}
    block = {name: seeded_tensor(f"mtp.{name}", each.shape) for name, each in layer.items()}
    token_norm, hidden_norm, head_norm = (seeded_tensor(f"{name}_norm", [96]) for name in ("token", "hidden", "head"))
    merge = seeded_tensor("merge", [96, 192])
    prefix = "mtp.layers.0." if is_qwen else "model.layers.2."
    names = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
    names = names if is_qwen else [prefix + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    head = dict(zip((f"{name}.weight" for name in names), (token_norm, hidden_norm, merge, head_norm), strict=True))
    save_file(own | head | {prefix + name: each for name, each in block.items()}, folder / "model.safetensors")
    model, tokens = bitmill.load(folder, bits=16, draft="mtp"), IDS[:30].tolist()
    loaded = model.loaded
    states = loaded.decoder.forward([ScheduledTokens(loaded.decoder.sequence(), tokens[:-1], 29)])[0]

    def norm(rows, weights):
        rows = rows.astype(float)
        return rows / np.sqrt((rows**2).mean(1, keepdims=True) + 1e-6) * (weights + is_qwen)

    embedding = own["model.embed_tokens.weight"]
    inputs = [norm(embedding[tokens[1:]], token_norm), norm(norm(states, own["model.norm.weight"]), hidden_norm)]
    single = {f"model.layers.0.{name}": each for name, each in block.items()}
    single["model.embed_tokens.weight"] = np.resize(np.hstack(inputs) @ merge.T, embedding.shape).astype(np.float32)
    single |= {"model.norm.weight": head_norm, "lm_head.weight": own.get("lm_head.weight", embedding)}
    save_file(single, folder_of(case, tmp_path / "block") / "model.safetensors")
    config = json.loads((file := tmp_path / "block/config.json").read_text())
    file.write_text(json.dumps(config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}))
    expected = bitmill.load(tmp_path / "block", bits=16).logits(range(29))

    assert error(draft_logits(model, tokens, 1, observed=29), expected[-1:]) < 1e-3


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 9, "top_p": 0.8}, {"repetition_penalty": 1.3, "frequency_penalty": 0.2}]
)
def test_a_draft_draws_with_the_answers_own_random_numbers(tmp_path, eager, settings):
    """Were it to draw by itself, or take its likeliest token, next to none would be accepted."""
    model = bitmill.load(folder := write_model(tmp_path), draft=folder)
    settings = LONG | {"temperature": 3, "top_k": 0, "seed": 5, "max_tokens": 300} | settings
    steps = watch(model)
    assert (done := model.complete([1], **settings)) == alone(model, [1], **settings)
    assert len(set(done.token_ids)) > 30 and done.accepted_tokens == done.drafted_tokens == 300 - len(steps) > 250


def test_a_hopeless_draft_is_given_up_and_tried_again_cheaply(tmp_path, monkeypatch):
    other = {name: -each[::-1].copy() for name, each in random_tensors().items()}
    model = bitmill.load(write_model(tmp_path / "model"), draft=write_model(tmp_path / "draft", other))
    monkeypatch.setattr(StepCost, "__call__", lambda self, rows: 1 + 0.1 * (rows - 1))
    monkeypatch.setattr(Cost, "add", lambda *_: None)
    record = model.engine._runners[model.loaded].scheduler._drafting.record
    record.token_cost.value, record.prefill_cost.value = 0.1, 0.01
    head, calls = model.loaded.draft.head, []
    model.loaded.draft.head = lambda *arguments: calls.append(head(*arguments))
    done = model.complete([1], max_tokens=500, ignore_eos=True, frequency_penalty=9)
    assert len(calls) > 20 and 0.1 * (len(calls) + done.drafted_tokens) + 0.01 * 500 < 0.03 * 500 + done.accepted_tokens


def test_a_chats_next_turn_finds_the_drafts_own_sequence(tmp_path, eager):
    model = bitmill.load(folder := write_model(tmp_path), draft=folder)
    done = model.complete(prompt := IDS.tolist(), **LONG)
    drafting = model.engine._runners[model.loaded].scheduler._drafting
    for salt, found in ((None, True), ("another party", False)):
        request = request_for(model, [*prompt, *done.token_ids, 1, 2], cache_salt=salt)
        assert (len(drafting.proposer(request)._sequence.ids) > len(prompt)) is found


def test_the_cost_of_a_step_is_learnt_while_the_machine_drifts(model):
    cost, rng = StepCost(model.loaded.decoder), np.random.default_rng(0)
    truth = {1: 1, 2: 1.02, 4: 1.1, 5: 1.9, 8: 2.1}
    for step in range(600):
        rows = rng.choice(list(truth))
        cost.record(rows, truth[rows] * (0.01 + step * 2e-5) * (9 if step % 50 == 3 else rng.normal(1, 0.01)))
    assert {rows: cost(rows) / cost(1) for rows in truth} == pytest.approx(truth, rel=0.07)
    assert cost(9) > cost(8)


class Scripted(Proposer):
    token_cost = 0.1

    def __init__(self, chances):
        self.chances, self.asked = chances, 0

    def observe(self, token, hidden): ...

    def acceptance_rates(self):
        return [0.7] * len(self.chances)

    def propose(self, sequence):
        for token, chance in enumerate(self.chances):
            self.asked += 1
            yield token, chance


@pytest.mark.parametrize(
    ("chances", "steep_from", "asked", "verified"),
    [([0.99] * 9, 99, 9, 9), ([0.9, 0.9, 0.05, *[0.9] * 6], 99, 3, 2), ([0.99] * 9, 5, 3, 3), ([0.05] * 9, 99, 1, 0)],
)
def test_drafting_stops_where_confidence_falls_or_rows_get_dear(chances, steep_from, asked, verified):
    proposer = Scripted(chances)
    plan = planner.DraftPlanner(lambda rows: 1 + 0.08 * (rows - 1) + 5 * (rows >= steep_from), 1)
    assert (len(plan.draft_tokens([proposer], None, 15)), proposer.asked) == (verified, asked)


def test_a_shortlist_has_the_whole_heads_logits_for_the_first_tokens_and_those_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(shortlist, "_MIN_FIRST_TOKENS", 64)
    model = bitmill.load(folder := write_model(tmp_path), draft=folder)
    tokens = [3, 257, 130, 100]
    listed = np.isin(np.arange(258) // 32, [0, 1, 3, 4, 8])
    for threads in (1, 3):
        bitmill.set_num_threads(threads)
        assert same_bits(draft_logits(model, tokens, 1), np.where(listed, model.logits(tokens)[-1:], -np.inf))


def test_a_drafter_beside_its_model_is_used_and_cached_and_changes_no_bit(tmp_path, eager, monkeypatch):
    folder = folder_of("gemma4", tmp_path / "gemma")
    assert bitmill.load(folder).loaded.draft is None
    assistant = write_assistant(tmp_path / "gemma-assistant")
    settings = LONG | {
        "max_tokens": 120,
        "temperature": 9,
        "top_k": 0,
        "seed": 0,
    }  # So hot that any drafter is often right.
    for options in ({}, {"draft": "mtp", "kv_bits": 8}, {"draft": assistant}):
        model = bitmill.load(folder, **options)
        monkeypatch.setattr(recipe, "quantize", None)
        done = model.complete(IDS, **settings)
        assert done == alone(model, IDS, **settings) == pickle.loads(pickle.dumps(model)).complete(IDS, **settings)
        assert done.accepted_tokens > 30
    assert bitmill.load(folder, draft=None).loaded.draft is None


def test_a_drafter_that_does_not_fit_stops_only_those_who_ask_for_it(tmp_path):
    folder = folder_of("llama-3", tmp_path / "llama")
    assistant = write_assistant(tmp_path / "llama-assistant")
    with pytest.warns(UserWarning, match="runs without its drafter.*only for Gemma 4"):
        assert bitmill.load(folder).loaded.draft is None
    with pytest.raises(bitmill.FormatError, match="only for Gemma 4"):
        bitmill.load(folder, draft=assistant)


def test_a_head_takes_only_memory_that_is_spare(tmp_path, monkeypatch):
    folder = folder_of("glm4_moe", tmp_path)
    save_file(with_mtp_head("glm4_moe", read_tensors(folder)), folder / "model.safetensors")
    whole = bitmill.load(folder).loaded
    monkeypatch.setattr("bitmill.base.memory.room_for_weights", lambda: whole.decoder.weights.nbytes + 1000)
    assert whole.draft and not bitmill.load(folder).loaded.draft
