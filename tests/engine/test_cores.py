"""Many threads, several NUMA nodes, and steps that are fused. None of them may change a bit."""

import ctypes
import os

import numpy as np
import pytest
from engines import folder_of, load_decoder, without_speculation
from families import CASES, IDS
from support import gaussian, run_python, same_bits
from tiny_model import write_model

import bitmill
from bitmill.engine import placement, thread_tuner
from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.decoder import Decoder
from bitmill.graph import lowering
from bitmill.graph.fusion import fuse
from bitmill.kernels.matmul import linear
from bitmill.kernels.rowwise import elementwise, norm
from bitmill.runtime import pool
from bitmill.runtime.calls import Executor
from bitmill.runtime.places import Argument, Buffer, split
from bitmill.runtime.plan import Plan
from bitmill.runtime.topology import Topology


def logits_in_steps(decoder):
    """A prompt, a few rows, and one."""
    sequence = decoder.sequence()
    pieces = [IDS[:140].tolist(), IDS[140:143].tolist(), IDS[143:144].tolist()]
    return np.vstack([decoder.step([ScheduledTokens(sequence, ids, len(ids))]) for ids in pieces])


@pytest.mark.parametrize("case", CASES)
def test_neither_fusion_nor_the_number_of_threads_changes_a_bit(case, tmp_path, monkeypatch):
    decoder = load_decoder(folder_of(case, tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(lowering, "fuse", list)
        bitmill.set_num_threads(1)
        expected = logits_in_steps(Decoder(decoder.graph, decoder.weights))
    for threads in (1, 2, 7, 64, 128):
        bitmill.set_num_threads(threads)
        assert same_bits(logits_in_steps(decoder), expected)


class Backwards:
    """An executor that runs each job's tasks from the last, and lists how many there were."""

    def __init__(self, threads, nodes=1):
        self.counts = []
        self._function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(self._run)
        address = pool.function_address(self._function)
        self._record = Executor.fill(parallel_for=address, threads=threads, further_nodes=nodes - 1)

    def _run(self, _, task, count, __, data):
        self.counts.append(count)
        for index in reversed(range(count)):
            ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(task)(data, index)

    def __call__(self, function, *arguments):
        return pool.call_on(self._record.address, function, *arguments)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its matrices are large enough to be shared out, and none is whole tiles or whole panels."""
    rng = np.random.default_rng(0)
    shapes = {"self_attn.q_proj": (1200, 1200), "self_attn.o_proj": (1200, 1200), "self_attn.k_proj": (400, 1200)}
    shapes |= {"self_attn.v_proj": (400, 1200), "input_layernorm": (1200,), "post_attention_layernorm": (1200,)}
    shapes |= {"self_attn.q_norm": (80,), "self_attn.k_norm": (80,)}
    dense = {"mlp.gate_proj": (2100, 1200), "mlp.up_proj": (2100, 1200), "mlp.down_proj": (1200, 2100)}
    sparse = {
        "mlp.gate": (5, 1200),
        "mlp.experts.gate_up_proj": (5, 660, 1200),
        "mlp.experts.down_proj": (5, 1200, 330),
    }
    names = {
        f"model.layers.{i}.{name}": shape
        for i, own in enumerate((dense, sparse))
        for name, shape in (shapes | own).items()
    }
    names |= {"model.embed_tokens": (258, 1200), "model.norm": (1200,)}
    tensors = {f"{name}.weight": gaussian(rng, *shape) / (35 if shape[1:] else 1) for name, shape in names.items()}
    sizes = {"hidden_size": 1200, "num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 80}
    folder = tmp_path_factory.mktemp("wide")
    return load_decoder(write_model(folder, tensors, model_type="qwen3_moe", num_experts_per_tok=3, **sizes))


@pytest.mark.parametrize(("threads", "nodes"), [(2, 1), (7, 1), (64, 1), (128, 1), (2, 2), (12, 3), (64, 4)])
def test_shares_of_large_matrices_cover_each_column_once(wide, threads, nodes):
    assert same_bits(Backwards(threads, nodes)(logits_in_steps, wide), Backwards(1)(logits_in_steps, wide))


def test_a_layer_of_decode_is_five_jobs_and_a_short_context_has_a_task_for_each_head(wide):
    executor = Backwards(16)
    executor(wide.step, [ScheduledTokens(wide.sequence(), [1])])
    qkv, attention, *rest = executor.counts
    assert len(executor.counts) == 2 * 5 + 1 and attention == 15 and min(qkv, *rest[:-1]) >= 15


def test_a_step_stays_out_of_an_epilogue_if_it_needs_other_columns():
    rng = np.random.default_rng(0)
    matrices = [bitmill.Linear(bitmill.quantize(gaussian(rng, 1024, 1024), bits=4)).packed for _ in range(2)]
    x, y, both = Argument(1024), Argument(1024), Buffer(2048)
    first, second = split(both, [1024, 1024])
    across = split(both, [512, 1024])[1]
    ones = np.ones(1024, np.float32)
    for later, is_fused in (
        (elementwise.add_step(1, first, second, y), True),
        (norm.step(ones, 64, 1e-6, second, y), True),
        (norm.step(ones, 1024, 1e-6, second, y), False),
        (elementwise.add_step(1, first, across, y), False),
    ):
        steps = [linear.step(matrices, x, both), later]
        rows, outputs = gaussian(rng, 1, 1024), np.zeros((2, 1, 1024), np.float32)
        for each, output in zip((steps, fuse(steps)), outputs, strict=True):
            Backwards(4)(Plan(each, x, y), 1, rows, output)
        assert same_bits(*outputs) and len(fuse(steps)) == 2 - is_fused


def test_each_node_copies_its_own_tiles(wide, monkeypatch):
    copied = {}
    copy_on = placement._copy_on
    monkeypatch.setattr(placement, "_copy_on", lambda cpus, copies: copy_on((), copied.setdefault(cpus, copies)))
    weights = type(wide.weights)()
    weights.update(wide.weights)
    placement.place_on_nodes(weights, ["first", "second"])
    assert same_bits(logits_in_steps(Decoder(wide.graph, weights)), logits_in_steps(wide))
    codes, experts = weights.matrices["0.up"].codes, weights.mixtures["1.experts"].down[0].codes
    for part, node in (
        (codes[0, :33], "first"),
        (codes[0, 33:], "second"),
        (experts[:2], "first"),
        (experts[3:], "second"),
    ):
        assert {name for name, own in copied.items() for new, _ in own if np.shares_memory(new, part)} == {node}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_workers_stay_on_their_nodes_and_give_the_same_bits(tmp_path):
    program = f"""
        import os, bitmill
        from bitmill.runtime import topology
        from support import *
        before = os.sched_getaffinity(0)
        first, second = ({{cpu}} for cpu in sorted(before)[:2])
        topology.host = lambda: topology.Topology(6, 0, 6, (first, second))
        rng = np.random.default_rng(0)
        layer, x = bitmill.Linear(random_weights(rng, (3000, 1024), 4)[0]), gaussian(rng, 99, 1024)
        model = bitmill.load({str(write_model(tmp_path))!r})
        run = lambda: [layer(x).tobytes(), layer(x[:1]).tobytes(), model.logits(range(99)).tobytes()]
        found = [run() for _ in range(20)]
        places = [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]
        bitmill.set_num_threads(1)
        print(found == [run()] * 20, places.count(first), places.count(second), os.sched_getaffinity(0) == before)
        print(all(stack.codes.flags.writeable for stack in model.loaded.decoder.weights.stacks))
    """
    assert run_python(program, BITMILL_NUM_THREADS="").split() == ["True", "2", "3", "True", "True"]


def test_decode_finds_its_own_number_of_threads_and_follows_a_change(monkeypatch):
    monkeypatch.setattr(pool, "_count", None)
    monkeypatch.delenv("BITMILL_NUM_THREADS", raising=False)
    monkeypatch.setattr(pool, "machine", lambda: Topology(fast_cores=2, slow_cores=8, cpus=12))
    pool.decode_threads.cache_clear()
    tuner = thread_tuner.ThreadTuner()

    def usual_threads(seconds):
        chosen = []
        for _ in range(thread_tuner._PERIOD):
            chosen.append(tuner.threads(1))
            tuner.record(1, chosen[-1], seconds[chosen[-1]])
        assert chosen.count(chosen[-1]) > 0.99 * len(chosen)
        return chosen[-1]

    assert [usual_threads({2: 1, 10: each}) for each in (0.6, 3, 0.99)] == [10, 2, 2]
    assert (tuner.threads(100), bitmill.get_num_threads()) == (None, 10)
    bitmill.set_num_threads(3)
    assert (tuner.threads(1), pool.decode_threads()) == (None, [3])


def test_the_engine_tries_each_number_on_real_steps(model, monkeypatch):
    expected, used = model.complete([1], max_tokens=20), []
    without_speculation(model)
    executor_of = pool.executor_of
    with monkeypatch.context() as patch:
        patch.setattr(pool, "decode_threads", lambda: [2, 5])
        patch.setattr(pool, "executor_of", lambda threads: used.append(threads) or executor_of(threads))
        assert model.complete([1], max_tokens=20) == expected
    assert used[:10] == [2, 5] * 5 and len(set(used[10:])) == 1
