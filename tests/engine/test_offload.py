"""Mixtures that read their experts from disk. No bit depends on what was in memory, and no fault gives a wrong one."""

import errno
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engines import LONG, add, alone, folder_of
from families import IDS
from support import gaussian, same_bits
from tiny_model import write_model

import bitmill
from bitmill import FormatError
from bitmill.base import memory
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.checkpoints.store import model_cache, packed_file
from bitmill.engine import fitting
from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.decoder import Decoder
from bitmill.engine.offload import read_queues, reader
from bitmill.engine.offload.expert_cache import ExpertCache
from bitmill.engine.results import Completion
from bitmill.graph import weights as graph_weights
from bitmill.graph.packing import Packing

pytestmark = pytest.mark.filterwarnings("ignore:.*read from disk")
EXPERTS, LAYERS = 32, 3


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.setattr(model_cache, "folder", lambda: tmp_path / "models")
    monkeypatch.setattr(Decoder, "scratch_bytes", 0)  # It would dwarf so small a model.
    return tmp_path / "models"


@pytest.fixture(params=["kernel", "threads"])
def either_queue(request, monkeypatch):
    if request.param == "threads":
        monkeypatch.setattr(reader, "queue_for", read_queues.ThreadQueue)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """About 3 MB, nearly all of them experts."""
    rng = np.random.default_rng(0)
    layer = dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (96, 96))
    layer |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (48, 96))
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (96,))
    layer |= {"mlp.gate": (EXPERTS, 96), "mlp.experts.gate_up_proj": (EXPERTS, 384, 96)}
    layer |= {"mlp.experts.down_proj": (EXPERTS, 96, 192)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (258, 96), "model.norm": (96,)}
    tensors = {
        f"{name}.weight": gaussian(rng, *shape) / (1 if name in list(shapes)[-2:] else 20)
        for name, shape in shapes.items()
    }
    tensors |= {name: np.ones(96, np.float32) for name in tensors if "norm" in name}
    settings = {"num_experts_per_tok": 4, "num_hidden_layers": LAYERS, "max_position_embeddings": 4096}
    return write_model(tmp_path_factory.mktemp("mixture"), tensors, model_type="mixtral", **settings)


def limited(folder, **options):
    return bitmill.load(folder, memory_gb=0.0015, **options)


def cache_of(model):
    return model.loaded.decoder.expert_cache


def slot_bytes(model):
    return sum(len(slots.holders) * slots.nbytes for slots in cache_of(model).residents._slots.values())


def in_steps(decoder):
    sequence = decoder.sequence()
    pieces = [IDS[:140].tolist(), IDS[140:143].tolist(), *([id] for id in IDS[143:].tolist())]
    return np.vstack([decoder.step([ScheduledTokens(sequence, ids, len(ids))]) for ids in pieces])


@pytest.mark.parametrize(
    "case", ["mixtral", "gpt_oss", "gemma4_text", "qwen3_next", "lfm2_moe", "nemotron_h-experts", "deepseek_v3"]
)
def test_one_slot_gives_the_bits_of_a_model_in_memory(case, tmp_path, monkeypatch, either_queue):
    expected = in_steps(bitmill.load(folder := folder_of(case, tmp_path / "model")).loaded.decoder)
    monkeypatch.setattr(fitting.Fitting, "must_offload", lambda *_: True)
    decoder = bitmill.load(folder).loaded.decoder
    for nbytes, threads in ((1, 3), (40_000, 1), (1 << 30, 7)):
        decoder.expert_cache.resize(nbytes)
        bitmill.set_num_threads(threads)
        assert same_bits(in_steps(decoder), expected)
    assert decoder.expert_cache.misses > 20


def test_experts_of_several_widths_keep_their_own_sizes(folder, tmp_path):
    source = find_checkpoint(folder)
    tensors = dict(source.tensors)
    up = tensors["1.experts.up"]()
    tensors["1.experts.up"] = lambda: [bitmill.quantize(each, bits=2 << index % 3) for index, each in enumerate(up)]
    entry = model_cache.CacheEntry.of(source, 16, "auto")
    entry.write(graph := source.graph(), Packing(graph, tensors).parts(), 1)
    file = entry.read()
    assert file.has_whole_experts() and len({piece.nbytes for piece in file.experts["1.experts"]}) == 3
    cache = ExpertCache(file)
    cache.resize(2_000_000)
    expected = in_steps(Decoder.load(source.graph(), tensors))
    assert same_bits(in_steps(Decoder(file.graph, file.weights)), expected)
    assert same_bits(in_steps(Decoder(file.graph, cache.weights, expert_cache=cache)), expected)


def test_it_says_so_and_answers_as_in_memory_from_many_threads(folder):
    whole = bitmill.load(folder)
    with pytest.warns(UserWarning, match=r"up to \d+% of its experts stay in memory"):
        model = limited(folder)
    prompts = [[token] * 9 for token in range(6)]
    assert model.complete_many(prompts, **LONG) == [alone(whole, each, **LONG) for each in prompts]
    with ThreadPoolExecutor(3) as threads:
        assert all(map(same_bits, threads.map(model.logits, prompts), map(whole.logits, prompts)))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)


def test_a_batch_reads_each_expert_once_and_those_in_use_stay(folder, monkeypatch):
    model, reads = limited(folder), []
    hold = reader.ExpertReader.hold
    monkeypatch.setattr(reader.ExpertReader, "hold", lambda self, *given: reads.append(given[0]) or hold(self, *given))
    model.logits(IDS)
    assert len(reads) == len(set(reads)) > 0.9 * EXPERTS * LAYERS
    for _ in range(40):
        model.logits([7])
    model.logits(IDS)  # A prompt does not sweep them away.
    misses = cache_of(model).misses
    model.logits([7])
    assert cache_of(model).misses == misses


def test_the_next_layers_experts_are_read_ahead(folder, monkeypatch):
    cache = cache_of(model := limited(folder, kernel="lut"))  # Other kernels pad so narrow an expert on some CPUs.
    count, early = cache._count, []

    def counting(layer, needed, request):
        missed = count(layer, needed, request)
        early.extend(not cache.residents.absent([each]) for each in missed if layer.first)

    monkeypatch.setattr(cache, "_count", counting)
    for token in range(50):
        model.logits([token])
    assert np.mean(early) > 0.7


def test_experts_give_way_to_a_long_context_up_to_the_limit(folder):
    model = limited(folder, draft=None)
    limit, at_first = model.loaded.memory_limit, slot_bytes(model)
    request = add(model, [1] * 600, **LONG)
    while not request.is_done:
        model.engine.step()
        assert limit.fixed + slot_bytes(model) + model.engine.stats(model.loaded).kv_bytes <= 1.5e6
    assert Completion.of(request) == alone(bitmill.load(folder), [1] * 600, **LONG) and slot_bytes(model) < at_first / 2
    with pytest.raises(MemoryError, match=r"no room for more than .* tokens of context. Raise memory_gb"):
        model.complete([2] * 3000)
    assert model.complete([3], **LONG).finish_reason == "length"


def test_a_mixture_that_the_machine_cannot_hold_runs_and_a_dense_model_is_refused(folder, tmp_path, monkeypatch):
    expected = bitmill.load(folder).logits(IDS)
    monkeypatch.setattr(memory, "usable_memory", lambda: 2_000_000)
    assert cache_of(model := bitmill.load(folder)) and same_bits(model.logits(IDS), expected)
    with pytest.raises(MemoryError, match="even with its experts on disk, and memory_gb is 1e-05"):
        bitmill.load(folder, memory_gb=1e-5)
    monkeypatch.setattr(memory, "usable_memory", lambda: 100_000)
    with pytest.raises(MemoryError, match=r"At 3(\.5)? bits it would: bitmill quantize"):
        bitmill.load(write_model(tmp_path / "dense"))


def test_a_cache_that_cannot_take_the_experts_is_named(folder, monkeypatch):
    monkeypatch.setenv("BITMILL_CACHE_GB", "0.001")
    with pytest.raises(OSError, match=r"cannot keep its experts.*BITMILL_CACHE_GB"):
        limited(folder)


@pytest.mark.parametrize("loaders", [1, 2])
def test_a_first_start_holds_few_layers_at_a_time(folder, monkeypatch, loaders):
    held, load, add_part = [0], graph_weights.Weights.load, packed_file.Writer.add
    monkeypatch.setattr(fitting.Fitting, "loaders", loaders)
    bitmill.set_num_threads(4)

    def loading(self, *arguments):
        load(self, *arguments)
        if arguments[-1] != "float":  # The sample runs in floats, and drops each layer before the next.
            held.append(held[-1] + len(self.mixtures))
        return self

    monkeypatch.setattr(graph_weights.Weights, "load", loading)
    monkeypatch.setattr(
        packed_file.Writer, "add", lambda self, part: (add_part(self, part), held.append(held[-1] - len(part.mixtures)))
    )
    bitmill.load(folder)
    assert 0 < max(held) <= loaders and held[-1] == 0


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("damage", ["flipped", "zeroed"])
def test_a_damaged_expert_is_an_error_and_the_next_start_mends_it(folder, models, damage, was_read, either_queue):
    model = limited(folder)
    expected = bitmill.load(folder).complete(IDS, **LONG)
    if was_read:
        model.logits(IDS)
    (file,) = models.iterdir()
    with file.open("r+b") as opened:
        for piece in cache_of(model).residents.pieces:
            opened.seek(piece.start + 99)
            old = opened.read(1)
            opened.seek(piece.start + 99)
            opened.write(bytes([old[0] ^ 1]) if damage == "flipped" else bytes(9000))
    for _ in range(2):
        with pytest.raises(FormatError, match=r"is damaged.*Load the model again"):
            model.complete(IDS, **LONG)
    assert limited(folder).complete(IDS, **LONG) == expected


@pytest.mark.parametrize("fault", [-errno.EIO, 4096, "Ctrl-C"])
def test_a_read_that_fails_gives_no_token_and_harms_no_later_answer(folder, monkeypatch, fault, either_queue, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # In a shell's background it is ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    expected = bitmill.load(folder).complete(IDS, **LONG)
    model = limited(folder)
    queue = cache_of(model).residents.reader._queue
    collect = queue.collect

    def faulty(wait):
        ended = collect(wait=wait)
        if fault == "Ctrl-C":
            signal.raise_signal(signal.SIGINT)
        return [(key, fault) for key, _ in ended]

    monkeypatch.setattr(queue, "collect", faulty)
    with pytest.raises({-errno.EIO: OSError, 4096: FormatError, "Ctrl-C": KeyboardInterrupt}[fault]):
        model.complete(IDS, **LONG)
    assert model.complete(IDS, **LONG) == expected


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
def test_a_signal_at_any_moment_is_raised_and_spoils_nothing(folder):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("needs the main thread")
    model = limited(folder)
    expected = bitmill.load(folder).logits(IDS[:40])
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 3e-3, 20):
            sequence = model._decoder.sequence()
            prepared = model._decoder.prepare([ScheduledTokens(sequence, IDS[:40].tolist(), 40)])
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(5000):
                    prepared.run()
            assert same_bits(model.logits(IDS[:40]), expected)
    finally:
        signal.signal(signal.SIGALRM, before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process")
def test_a_child_reads_for_itself(folder, either_queue):
    model = limited(folder)
    expected = model.logits(IDS)
    if not os.fork():
        os._exit(not same_bits(model.logits(IDS), expected))
    assert same_bits(model.logits(IDS), expected) and os.wait()[1] == 0
