"""Causal attention over the pages of the KV cache.

    out = sum over visible positions p of  softmax(query . key[p]) * value[p]

The softmax is carried from page to page as a maximum and a total, so memory does not grow with the
context. Pages start at fixed positions and hidden positions add exact zeros, so a query's result
does not depend on which others it is computed with.
"""

import math

from bitmill import jit
from bitmill.kernels.attention.pages import LARGEST_HEAD, PAGE, STRIP, Heads
from bitmill.kernels.matmul.accumulators import strip_vectors
from bitmill.kernels.rowwise.embedding import Token
from bitmill.kernels.vectors import LANES, each_vector
from bitmill.runtime.calls import Call, parallel
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.numerics import exp
from bitmill.simd.records import Memory
from bitmill.simd.types import BYTES, F32, FLOATS, I32, I64, U16
from bitmill.simd.values import Value

_LOWEST_MAXIMUM = -1e30  # Finite, so that a page with nothing visible makes no NaN.
_AHEAD = 1024  # Elements between a read and its prefetch.


def step(heads: Memory) -> Step:
    """Operands: those of `pages.step`, and the output."""
    return Step(jit.native(attend), heads)


def attend(b: Builder) -> None:
    """A task is a few queries that share a KV head. They are numbered by row, and then by head."""
    call = Call.parameter(b)
    job = Heads(call.settings)
    sharing = call.rows * job.queries // job.kv_heads
    batches = sharing.ceil_div(b.target.float_tile.rows).max(call.threads // job.kv_heads).min(sharing)
    with parallel(b, call, batches * job.kv_heads, sharing, batches) as (b, call, index, (sharing, batches)):
        batch = batches - 1 - index % batches  # The longest first.
        first = sharing * batch // batches
        _attend_together(b, call, index // batches, first, sharing * (batch + 1) // batches - first)


def _attend_together(b: Builder, call: Call, kv_head: Value, first: Value, count: Value) -> None:
    job, most = Heads(call.settings), b.target.float_tile.rows
    size, window, group = job.head_size, job.window, job.queries // job.kv_heads
    padded = size.ceil_div(STRIP) * STRIP
    queries, sums = b.stack(F32, most * LARGEST_HEAD), b.stack(F32, most * LARGEST_HEAD)
    scores, totals = b.stack(F32, most * PAGE), b.stack(F32, most * LANES)
    maxima, positions = b.stack(F32, most), b.stack(I64, most)
    add_product = _product_function(b)

    def place(query: Value) -> tuple[Value, Value]:
        return (first + query) // group, kv_head * group + (first + query) % group

    with b.loop(0, count) as query:
        row, head = place(query)
        positions[query], maxima[query] = Token(call.operand(1), row).position, _LOWEST_MAXIMUM
        totals[query * LANES] = b.constant(F32[LANES], 0)
        with b.when(job.sinks.ne(0)):
            maxima[query], totals[query * LANES] = job.sinks[head], 1
        source = job.row(call, row) + head * size
        for i, lanes in each_vector(b, size):
            queries[query * size + i] = (source + i).load(lanes)
    with b.loop(0, count * padded, LANES) as i:
        sums[i] = b.constant(F32[LANES], 0)

    last = positions[count - 1]
    with b.loop((positions[0] - window + 1).max(0) // PAGE, last // PAGE + 1) as page:
        keys, values = job.keys_and_values(call.operand(2).view(BYTES)[page], kv_head)
        filled = (last + 1 - page * PAGE).min(PAGE)
        with b.loop(0, count) as query:
            scores[query * PAGE] = b.constant(F32[PAGE], 0)
        with b.loop(0, filled, STRIP) as strip:
            add_product(count, queries, size, keys + strip * size, size, scores + strip, PAGE)
        with b.loop(0, count) as query:
            newest = positions[query] - page * PAGE
            kept = _to_weights(b, scores + query * PAGE, newest, window, maxima + query, totals + query * LANES)
            with b.when(kept.ne(1)), b.loop(query * padded, query * padded + padded, LANES) as i:
                sums[i] = (sums + i).load(LANES) * kept
        with b.loop(0, padded, STRIP) as strip:
            add_product(count, scores, PAGE, values + strip * PAGE, filled, sums + strip, padded)

    with b.loop(0, count) as query:
        row, head = place(query)
        out = call.operand(3).view(F32) + (row * job.queries + head) * size
        total = (totals + query * LANES).load(LANES).sum()
        for i, lanes in each_vector(b, size):
            out[i] = (sums + query * padded + i).load(lanes) * (1 / total)


def _to_weights(b: Builder, scores: Value, newest: Value, window: Value, maximum: Value, totals: Value) -> Value:
    """Turns a page's scores into e**(score - maximum), and returns the factor by which earlier sums shrink."""
    with b.when((newest < PAGE - 1) | (newest >= window)), b.loop(0, PAGE, LANES) as i:
        age = (newest - i).to(I32) - b.constant(I32[LANES], range(LANES))
        scores[i] = ((age >= 0) & (age < window.to(I32))).select((scores + i).load(LANES), -math.inf)
    higher = scores.load(PAGE).fold(Value.max).max(maximum.load())
    kept = b.variable(b.constant(F32, 1))
    with b.when(higher.ne(maximum.load())):
        kept.value = exp(maximum.load() - higher)
    maximum.store(higher)
    total = b.variable(totals.load(LANES) * kept.value)
    for first in range(0, PAGE, LANES):
        scores[first] = weights = exp((scores + first).load(LANES) - higher)
        total.value += weights
    totals.store(total.value)
    return kept.value


def _product_function(outer: Builder) -> Value:
    """f(rows, left, left_stride, lines, count, out, out_stride): out[r] += sum of left[r][i] * lines[i]."""
    b, address = outer.function()
    rows, left, left_stride = b.parameter(I64), b.parameter(FLOATS), b.parameter(I64)
    lines, count, out, out_stride = b.parameter(U16.pointer), b.parameter(I64), b.parameter(FLOATS), b.parameter(I64)
    lanes, tile = b.target.lanes, b.target.float_tile
    for height in range(1, tile.rows + 1):
        vectors = strip_vectors(b, height, tile.rows, tile.vectors)
        with b.when(rows.eq(height)), b.loop(0, STRIP, vectors * lanes) as strip:
            places = [[out + (row * out_stride + strip + v * lanes) for v in range(vectors)] for row in range(height)]
            sums = [[b.variable(place.load(lanes)) for place in row] for row in places]
            with b.loop(0, count) as i:
                line = lines + (i * STRIP + strip)
                (line + _AHEAD).prefetch()
                right = [b.target.from_half((line + v * lanes).load(lanes)) for v in range(vectors)]
                for row in range(height):
                    factor = (left + row * left_stride)[i].splat(lanes)
                    for total, vector in zip(sums[row], right, strict=True):
                        total.value = b.target.pin(b.target.fma(vector, factor, total.value))
            for row_places, row_sums in zip(places, sums, strict=True):
                for place, total in zip(row_places, row_sums, strict=True):
                    place.store(total.value)
    return address
