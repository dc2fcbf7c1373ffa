"""The attention step alone, against float64."""

import numpy as np
import pytest
from support import error, gaussian, guarded, guarded_bytes, same_bits

import bitmill
from bitmill.kernels.attention import flash, pages
from bitmill.kernels.attention.pages import PAGE, Heads
from bitmill.kernels.tokens import Token
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan
from bitmill.simd.types import I64


def plan_of(heads, bits=16, window=None, sinks=None):
    tokens = Argument(len(Token.fields), I64)
    places = [Argument(count * heads.size) for count in (heads.queries, heads.kv_heads, heads.kv_heads, heads.queries)]
    settings = {"scale": heads.size**-0.5, "window": window, "sinks": sinks}
    steps = [
        pages.append_step(heads, bits, 0, 1, tokens, *places[1:3]),
        flash.step(heads, bits, 0, 1, **settings, tokens=tokens, q=places[0], y=places[3]),
    ]
    return Plan(steps, tokens, *places)


def attend(heads, q, k, v, cuts, bits=16, window=None, sinks=None):
    """In steps that end at `cuts`, on pages that start full of NaN."""
    plan = plan_of(heads, bits, window, sinks)
    memory = [guarded_bytes(heads.kv_heads * heads.layout(bits).nbytes) for _ in range(0, len(q), PAGE)]
    table = np.array([page.ctypes.data for page in memory])
    rows = np.array([(0, position, table.ctypes.data, 0, position, 0) for position in range(len(q))])
    y = np.empty_like(q)
    for first, stop in zip((0, *cuts), (*cuts, len(q)), strict=True):
        plan(stop - first, *(array[first:] for array in (rows, q, k, v, y)))
    return y


def expected(heads, q, k, v, window=None, sinks=None):
    q, k, v = (array.astype(float).reshape(len(q), -1, heads.size).swapaxes(0, 1) for array in (q, k, v))
    k, v = (array.repeat(heads.queries // heads.kv_heads, 0) for array in (k, v))
    age = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    scores = np.where((age >= 0) & (age < (window or np.inf)), q @ k.swapaxes(1, 2) / heads.size**0.5, -np.inf)
    top = scores.max(-1, keepdims=True)
    odds = np.exp(scores - top)
    total = odds.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - top))
    return (odds / total @ v).swapaxes(0, 1).reshape(len(age), -1)


def operands(heads, length):
    rng = np.random.default_rng(0)
    return [gaussian(rng, length, count * heads.size) for count in (heads.queries, heads.kv_heads, heads.kv_heads)]


@pytest.mark.parametrize(
    ("heads", "bits", "window"), [(Heads(6, 2, 64), 16, None), (Heads(3, 3, 10), 16, 300), (Heads(7, 1, 96), 8, 70)]
)
def test_error_and_the_same_bits_however_threads_share_the_context(target, heads, bits, window):
    q, k, v = operands(heads, 800)
    sinks = np.linspace(-3, 9, heads.queries, dtype=np.float32) if window else None
    bitmill.set_num_threads(1)
    whole = attend(heads, q, k, v, (), bits, window, sinks)
    assert error(whole, expected(heads, q, k, v, window, sinks)) < {16: 1e-3, 8: 0.015}[bits]
    for threads in (2, 5):
        bitmill.set_num_threads(threads)
        cuts = (1, 63, 255, 256, 257, 510, 514, 515, 767, 768, 769, 799)
        assert same_bits(attend(heads, q, k, v, cuts, bits, window, sinks), whole)


@pytest.mark.parametrize(
    ("heads", "window"), [(Heads(6, 2, 64), None), (Heads(3, 3, 10), None), (Heads(6, 2, 64), 300)]
)
def test_sequences_with_common_pages_get_the_bits_that_they_get_alone(heads, window):
    rng = np.random.default_rng(0)
    plan = plan_of(heads, window=window)
    common = operands(heads, 9 * PAGE)
    memory = []

    def new_pages(count):
        memory.extend(guarded_bytes(heads.kv_heads * heads.layout(16).nbytes) for _ in range(count))
        return [page.ctypes.data for page in memory[-count:]]

    def rows_of(table, length):
        return np.array([(0, position, table.ctypes.data, 0, position, 0) for position in range(length)])

    common_table = np.array(new_pages(9))
    plan(9 * PAGE, rows_of(common_table, 9 * PAGE), *common, np.empty_like(common[0]))
    # Each sequence's common pages, its own earlier tokens, and its tokens in the last step.
    sequences = [
        (9, 0, 1),
        (9, 300, 1),
        (9, 63, 3),
        (8, 1, 1),
        (9, 70, 30),
        (1, 600, 1),
        (9, 5, 1),
        (8, 0, 70),
        (9, 9, 1),
    ]
    batch, alone = [], []
    for shared, earlier, count in sequences:
        start = shared * PAGE
        arrays = [np.vstack([each[:start], gaussian(rng, earlier + count, each.shape[1])]) for each in common]
        addresses = [*common_table[:shared], *new_pages(-(-(earlier + count) // PAGE))]
        memory.append(table := guarded(np.array(addresses)))
        arrays.insert(0, rows_of(table, len(arrays[0])))
        plan(earlier, *(array[start:] for array in arrays), np.empty_like(arrays[1]))
        batch.append([array[-count:] for array in arrays])
        alone.append(attend(heads, *arrays[1:], (), window=window)[-count:])
    arrays = [np.vstack(parts) for parts in zip(*batch, strict=True)]
    for threads in (1, 2, 9):
        bitmill.set_num_threads(threads)
        plan(len(arrays[0]), *arrays, y := np.empty_like(arrays[1]))
        assert same_bits(y, np.vstack(alone))


@pytest.mark.parametrize("size", [64, 512])
def test_the_largest_sums_fit_32_bits(size):
    """Equal vectors have the largest product, and a lone dimension makes the largest value."""
    heads = Heads(1, 1, size)
    q = np.ones((130, size), np.float32)
    k = q * np.float32([[1], [-1]] * 65)
    v = np.zeros_like(q)
    v[:, 0] = 1
    assert error(attend(heads, q, k, v, ()), expected(heads, q, k, v)) < 1e-3


def test_sharp_attention_with_scores_in_the_hundreds():
    heads = Heads(2, 1, 64)
    q, k, v = operands(heads, 600)
    q *= 100
    assert error(attend(heads, q, k, v, ()), expected(heads, q, k, v)) < 3e-3


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_not_finite_spoils_only_the_rows_that_see_it(operand, poison):
    heads = Heads(2, 1, 64)
    arrays = operands(heads, 400)
    arrays[operand][100, 3] = poison
    spoiled = np.isnan(attend(heads, *arrays, (), window=200)).any(axis=1)
    assert np.flatnonzero(spoiled).tolist() == list(range(100, 300 if operand else 101))


@pytest.mark.parametrize("length", [700, 2300])
def test_segments_that_do_not_all_fit_are_shared_in_rounds(length):
    """With so many large heads, a few rows' results fill the room for them."""
    heads = Heads(128, 1, 512)
    rng = np.random.default_rng(0)
    k, v = (gaussian(rng, length, 512) for _ in range(2))
    q = gaussian(rng, 10, 128 * 512)
    memory = [guarded_bytes(heads.layout(16).nbytes) for _ in range(0, length, PAGE)]
    table = np.array([page.ctypes.data for page in memory])
    rows = np.array([(0, position, table.ctypes.data, 0, position, 0) for position in range(length)])
    tokens, keys, values = Argument(len(Token.fields), I64), Argument(512), Argument(512)
    Plan([pages.append_step(heads, 16, 0, 1, tokens, keys, values)], tokens, keys, values)(length, rows, k, v)
    outputs = np.zeros((2, *q.shape), np.float32)
    for threads, y in zip((1, 7), outputs, strict=True):
        bitmill.set_num_threads(threads)
        plan_of(heads)(10, rows[-10:], q, k[-10:], v[-10:], y)
    assert same_bits(*outputs) and np.isfinite(outputs).all()
