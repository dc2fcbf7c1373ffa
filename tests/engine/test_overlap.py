"""The next step may run while Python hands out the last one's tokens."""

import os
import threading

import pytest
from engines import LONG, add, alone, folder_of, stats

import bitmill
from bitmill.engine import decoder, overlap
from bitmill.engine.results import Completion
from bitmill.runtime import pool
from bitmill.runtime.topology import Topology


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(overlap.Overlap, "pays", True)


def ahead(model):
    return model.engine._runners[model.loaded].ahead


@pytest.mark.parametrize("case", ["mixtral", "qwen3_next"])
def test_answers_are_the_same_whatever_joins_or_leaves(case, tmp_path, eager):
    model = bitmill.load(folder_of(case, tmp_path))
    settings = LONG | {"temperature": 1, "seed": 1, "logit_bias": dict.fromkeys(b"abc", 9), "presence_penalty": 0.1}
    kinds = [settings, settings | {"stop": "abca"}, settings | {"regex": "[ab]{30}"}, settings]
    requests, steps_ahead = [], 0
    for step in range(99):
        if step % 5 == 0 and len(requests) < len(kinds):
            requests.append(add(model, [step], **kinds[len(requests)]))
        if step == 18:
            model.engine.abort(requests[-1])
        model.engine.step()
        steps_ahead += bool(ahead(model))
    for index, request in enumerate(requests[:-1]):
        assert Completion.of(request) == alone(model, [5 * index], **kinds[index])
    assert steps_ahead > 3 and requests[-1].finish_reason == "cancelled" and not ahead(model)


def test_a_token_is_handed_out_while_the_next_step_runs(model, monkeypatch):
    may_go_on, run = threading.Event(), overlap.BackgroundStep._run
    monkeypatch.setattr(overlap.BackgroundStep, "_run", lambda *given: may_go_on.wait(30) and run(*given))
    stream = model.stream([1], logit_bias={97: 99})
    assert next(stream) == "a" and not ahead(model)[1]._is_over.is_set()
    may_go_on.set()
    stream.close()
    assert not ahead(model) and stats(model).running == 0


def test_a_step_that_fails_ahead_fails_its_request_and_no_later_one(model, monkeypatch):
    expected, finish = alone(model, [1], **LONG), decoder.PreparedStep.finish
    request = add(model, [1], **LONG)
    model.engine.step()
    monkeypatch.setattr(decoder.PreparedStep, "finish", lambda _: 1 / 0)
    model.engine.step()
    assert isinstance(request.error, ZeroDivisionError) and stats(model).running == 0
    monkeypatch.setattr(decoder.PreparedStep, "finish", finish)
    assert model.complete([1], **LONG) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process")
def test_a_child_does_not_wait_for_its_parents_step(model):
    expected = alone(model, [2], **LONG)
    stream = model.stream([1], logit_bias={97: 99})
    next(stream)
    ahead(model)[1].wait()
    ahead(model)[1]._is_over.clear()
    if not os.fork():
        os._exit(model.complete([2], **LONG) != expected)
    ahead(model)[1]._is_over.set()
    assert os.wait()[1] == 0


@pytest.mark.parametrize(("pause", "cpus", "pays"), [(1e-3, 4, True), (1e-5, 4, False), (1e-3, 2, False)])
def test_it_needs_work_to_overlap_and_a_spare_cpu(monkeypatch, pause, cpus, pays):
    monkeypatch.undo()
    bitmill.set_num_threads(2)
    monkeypatch.setattr(pool, "machine", lambda: Topology(2, 0, cpus))
    clock = iter(pause * tick for tick in range(99))
    monkeypatch.setattr(overlap, "time", type("Clock", (), {"perf_counter": clock.__next__}))
    timing = overlap.Overlap()
    for _ in range(9):
        timing.start_clock()
        timing.stop_clock()
    assert timing.pays is pays
