"""The engine and its scheduler. Nothing that happens around a request may change a bit of it."""

import gc
import inspect
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from engines import (
    LONG,
    add,
    alone,
    folder_of,
    in_one_engine,
    limit_kv,
    stats,
    watch,
)
from tiny_model import write_model

import bitmill
from bitmill.cli.run import run
from bitmill.engine import scheduler
from bitmill.engine.engine import Engine
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.model import Model
from bitmill.engine.request_factory import RequestFactory
from bitmill.engine.results import Completion
from bitmill.server.apis.common import GenerationRequest
from bitmill.text.sampling_params import NUMBERS, SamplingParams


def random_request(rng, stems):
    stem = stems[rng.integers(len(stems))]
    prompt = (
        stem[: rng.choice([len(stem), rng.integers(len(stem))])] + rng.integers(4, size=rng.integers(1, 30)).tolist()
    )
    settings = {"max_tokens": int(rng.integers(1, 90)), "logprobs": True, "seed": int(rng.integers(9))}
    settings["logit_bias"] = dict.fromkeys(range(3), 6)  # So that answers repeat, and some draft tokens are right.
    if rng.random() < 0.5:
        settings |= {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.05, "presence_penalty": 0.1}
    return prompt, settings | ({"regex": r"[\x00-\x02]{20,60}"} if rng.random() < 0.2 else {})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", ["llama-3", "mixtral", "gemma4", "qwen3_next", "lfm3"])
def test_whatever_happens_around_it_a_request_gets_what_it_gets_alone(case, seed, tmp_path, monkeypatch, eager):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_CHUNK", 50)
    rng, folder = np.random.default_rng(seed), folder_of(case, tmp_path / "model")
    model = bitmill.load(folder, draft=write_model(tmp_path / "draft") if seed else "auto")
    engine, steps = model.engine, watch(model)
    budget = limit_kv(model, 500 * (1 + seed))
    stems = [rng.integers(256, size=length).tolist() for length in (40, 130, 420)]
    waiting, started = [random_request(rng, stems) for _ in range(30)], []
    while waiting or engine.has_work:
        if waiting and rng.random() < 0.2:
            prompt, settings = waiting.pop()
            started.append((prompt, settings, add(model, prompt, **settings)))
        if started and rng.random() < 0.02:
            engine.abort(started[rng.integers(len(started))][2])
        engine.step()
    for prompt, settings, request in started:
        found, expected = Completion.of(request), alone(model, prompt, **settings)
        count = len(found.token_ids)
        assert (found.token_ids, found.logprobs) == (expected.token_ids[:count], expected.logprobs[:count])
        assert found == expected or found.finish_reason == "cancelled"
    assert max(map(len, steps)) > 1 and any(request.cached_tokens for *_, request in started)
    assert stats(model).kv_bytes <= budget


def test_past_the_budget_requests_wait_or_are_computed_again(model):
    prompts = [[token] * 60 for token in range(6)]
    budget = limit_kv(model, 4 * 64)
    steps, forward, used = watch(model), model._decoder.forward, []
    model._decoder.forward = lambda chunks: (forward(chunks), used.append(stats(model).kv_bytes))[0]
    found = model.complete_many(prompts, **LONG)
    assert max(used) <= budget and max(map(len, steps)) == 4
    assert sum(len(ids) for step in steps for ids in step if len(ids) >= 60) > 6 * 60
    assert found == [alone(model, prompt, **LONG) for prompt in prompts]


def test_a_request_larger_than_the_budget_runs_alone(tmp_path):
    model = bitmill.load(write_model(tmp_path), kv_gb=1e-9)
    assert model.complete_many(["a" * 200, "b"], **LONG) == [alone(model, each, **LONG) for each in ("a" * 200, "b")]
    assert stats(model).kv_bytes == 0


def test_a_long_prompt_does_not_stall_an_answer(model):
    stream, steps = model.stream([1], max_tokens=99, logit_bias={97: 99}), watch(model)
    next(stream)
    model.complete([2] * 600, max_tokens=1)
    assert [[len(ids) for ids in step[1:]] for step in steps[1:]] == [[256], [256], [88]]


@pytest.mark.parametrize("drop", [lambda stream: stream.close(), lambda stream: None])
def test_cancelling_frees_the_pages_at_once(tmp_path, drop):
    model = bitmill.load(write_model(tmp_path), kv_gb=1e-9)
    stream = model.stream("a", logit_bias={97: 99})
    next(stream)
    assert stats(model).kv_bytes
    drop(stream)
    del stream
    gc.collect()
    assert stats(model) == (0, 0, 0)


@pytest.mark.parametrize("fault", ["step", "logits"])
def test_one_requests_error_harms_no_other(model, fault):
    expected, forward = alone(model, [1, 2], **LONG), model._decoder.forward

    def faulty(chunks):
        rows = np.repeat(
            [[*chunk.sequence.ids, *chunk.ids][0] == 9 for chunk in chunks], [chunk.outputs for chunk in chunks]
        )
        if rows.any() and fault == "step":
            raise MemoryError
        hidden, logits = forward(chunks)
        return hidden, np.where(rows[:, None], np.nan, logits)

    model._decoder.forward = faulty
    good = add(model, [1, 2], **LONG)
    with pytest.raises(MemoryError if fault == "step" else ValueError):
        model.complete([9, 9], **LONG)
    model.engine.wait_for(good)
    assert Completion.of(good) == expected


def test_ctrl_c_in_one_requests_thread_harms_no_other(tmp_path):
    model = bitmill.load(folder_of("qwen3_next", tmp_path))
    expected, forward = alone(model, [1, 2], **LONG), model._decoder.forward

    def interrupted(chunks):
        forward(chunks)
        raise KeyboardInterrupt

    good = add(model, [1, 2], **LONG)
    model.engine.run_until(lambda: good.answer_length > 9)
    model._decoder.forward = interrupted
    with pytest.raises(KeyboardInterrupt):
        model.complete([3])
    del model._decoder.forward
    model.engine.wait_for(good)
    assert Completion.of(good) == expected


def test_threads_share_their_steps(model):
    prompts, settings = [[token] for token in range(8)], LONG | {"temperature": 1, "seed": 3, "max_tokens": 200}
    expected, steps = [alone(model, prompt, **settings) for prompt in prompts], watch(model)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: model.complete(prompt, **settings), prompts)) == expected
    assert max(map(len, steps)) > 1


def test_an_answer_scores_as_it_was_drawn(model):
    done = model.complete("Hi", max_tokens=9, logprobs=True, logit_bias=dict.fromkeys(range(128, 258), -99))
    (score,) = model.score("Hi", [done.text])
    assert (score.token_ids, score.logprobs) == (done.token_ids, done.logprobs)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process")
def test_a_child_that_was_forked_during_a_step_can_answer(model):
    expected = model.complete([1], **LONG)
    model.engine._is_busy = True
    if not os.fork():
        os._exit(model.complete([1], **LONG) != expected)
    assert os.wait()[1] == 0


@pytest.mark.parametrize("pages", [8, 9999])
def test_a_call_of_many_answers_keeps_nobody_waiting(model, pages):
    engine = model.engine
    limit_kv(model, pages * 64)
    many = RequestFactory(model.loaded, SamplingParams(max_tokens=None, ignore_eos=True)).requests([1], 128)
    engine.add_requests(model.loaded, many)
    engine.run_until(lambda: many[0].answer_length > 2)
    steps = watch(model)
    model.complete([2], max_tokens=3)
    assert len(steps) <= 4


def test_models_share_one_budget_of_memory(tmp_path, monkeypatch):
    engine, folder = Engine(), write_model(tmp_path)
    nbytes = bitmill.load(folder).loaded.nbytes
    monkeypatch.setattr("bitmill.base.cgroups.memory_limit", lambda: int(2.5 * nbytes))
    models = [engine.load(folder, LoadOptions()) for _ in range(2)]
    assert sum(engine._runners[each].kv_cache.budget for each in models) == pytest.approx(nbytes / 8, abs=2)
    with pytest.raises(MemoryError, match=r"loaded before it.*fewer models"):
        engine.load(folder, LoadOptions())


def test_a_slow_model_leaves_a_quick_one_half_of_the_time(tmp_path, monkeypatch):
    models, clock = [bitmill.load(write_model(tmp_path), draft=None) for _ in range(2)], [0]
    engine = in_one_engine(models)
    monkeypatch.setattr("bitmill.engine.engine.time", Mock(perf_counter=lambda: clock[-1]))
    for model, seconds in zip(models, (10, 1), strict=True):
        forward = model.loaded.decoder.forward
        model.loaded.decoder.forward = lambda chunks, f=forward, s=seconds: clock.append(clock[-1] + s) or f(chunks)
    slow, quick = (add(model, [1], **LONG) for model in models)
    engine.wait_for(quick)
    assert slow.answer_length == 4


def test_a_new_sampling_setting_needs_only_its_field():
    flags = set(inspect.signature(run).parameters)
    for name in NUMBERS:
        assert name in flags and name in GenerationRequest.__struct_fields__
        assert name in inspect.signature(Model.generate).parameters
    assert {*inspect.signature(bitmill.load).parameters} == {"hub_name_or_path", *LoadOptions.__annotations__}
