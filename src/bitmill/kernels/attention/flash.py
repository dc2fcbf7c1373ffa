"""Causal attention over the pages of the KV cache.

    out = sum over visible positions p of  softmax(query . key[p]) * value[p]

As in FlashAttention, the softmax is carried from page to page as a maximum and a total, so memory does
not grow with the context. Pages start at fixed positions and hidden positions add exact zeros, so a
query's result does not depend on which others it is computed with.
"""

import math

from bitmill import jit
from bitmill.kernels.attention.pages import LARGEST_HEAD, PAGE, STRIP, Heads, Paged
from bitmill.kernels.matmul.accumulators import strip_vectors
from bitmill.kernels.tokens import TokensCall
from bitmill.kernels.vectors import LANES, each_vector
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import RowsOf, parallel
from bitmill.runtime.places import Place
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.numerics import exp
from bitmill.simd.records import Field
from bitmill.simd.types import F32, FLOATS, I32, I64, U16
from bitmill.simd.values import Value

_LOWEST_MAXIMUM = -1e30  # Finite, so that a page with nothing visible makes no NaN.
_NO_WINDOW = 1 << 30
_AHEAD = 1024  # Elements between a read and its prefetch.


class _Call(TokensCall):
    q = RowsOf(F32)
    y = RowsOf(F32)


class _Attention(Paged):
    group = Field()  # Query heads for each KV head.
    window = Field()
    scale = Field(F32)
    sinks = Field(FLOATS)  # For each query head, the score of a position that has no value.


def step(
    heads: Heads,
    layer: int,
    layers: int,
    *,
    scale: float,
    window: int | None,
    sinks: Floats | None,
    tokens: Place,
    q: Place,
    y: Place,
) -> Step:
    """The tokens' own keys and values must be in their pages."""
    assert q.width == y.width == heads.queries * heads.size
    group = heads.queries // heads.kv_heads
    paged = Paged.fields_for(heads, layer, layers)
    settings = _Attention.fill(**paged, group=group, window=window or _NO_WINDOW, scale=scale, sinks=sinks)
    operands = _Call.bind(tokens=tokens, q=q, y=y)
    return Step(jit.native(attend), settings, operands, scratch_per_row=group * I64.nbytes, fixed_scratch=I64.nbytes)


def attend(b: Builder) -> None:
    """A task is a few queries of one sequence that share a KV head. They are numbered by row, and then by head."""
    call = _Call.parameter(b)
    tiles = _cut_into_tiles(b, call)
    with parallel(b, call, tiles * _Attention(call.settings).kv_heads, tiles) as (b, call, index, (tiles,)):
        tile = tiles - 1 - index % tiles  # The longest first.
        starts = call.scratch.view(I64)
        _attend_together(b, call, index // tiles, starts[tile], starts[tile + 1] - starts[tile])


def _cut_into_tiles(b: Builder, call: _Call) -> Value:
    """Leaves the first query of each tile, and the end of the last, in scratch memory. Returns how many there are."""
    job = _Attention(call.settings)
    starts = call.scratch.view(I64)
    count = b.variable(0)
    first_row = b.variable(0)
    with b.loop(1, call.rows + 1) as stop_row:
        following = call.token(stop_row.min(call.rows - 1))
        with b.when(stop_row.eq(call.rows) | following.page_table.ne(call.token(stop_row - 1).page_table)):
            rows = stop_row - first_row.value
            queries = rows * job.group
            for_all_threads = call.threads * rows // (job.kv_heads * call.rows)
            tiles = queries.ceil_div(b.target.float_tile.rows).max(for_all_threads).min(queries)
            with b.loop(0, tiles) as tile:
                starts[count.value + tile] = first_row.value * job.group + queries * tile // tiles
            count.value += tiles
            first_row.value = stop_row
    starts[count.value] = call.rows * job.group
    return count.value


def _attend_together(b: Builder, call: _Call, kv_head: Value, first: Value, count: Value) -> None:
    job = _Attention(call.settings)
    most = b.target.float_tile.rows
    size = job.head_size
    window = job.window
    group = job.group
    padded = size.ceil_div(STRIP) * STRIP
    queries = b.stack(F32, most * LARGEST_HEAD)
    sums = b.stack(F32, most * LARGEST_HEAD)
    scores = b.stack(F32, most * PAGE)
    denominators = b.stack(F32, most * LANES)
    maxima = b.stack(F32, most)
    positions = b.stack(I64, most)
    add_product = _product_function(b)

    def place(query: Value) -> tuple[Value, Value]:
        return (first + query) // group, kv_head * group + (first + query) % group

    with b.loop(0, count) as query:
        row, head = place(query)
        positions[query] = call.token(row).position
        maxima[query] = _LOWEST_MAXIMUM
        denominators[query * LANES] = b.constant(F32[LANES], 0)
        with b.when(job.sinks.ne(0)):
            maxima[query] = job.sinks[head]
            denominators[query * LANES] = 1
        source = call.q[row] + head * size
        scale = job.scale
        for i, lanes in each_vector(b, size):
            queries[query * size + i] = (source + i).load(lanes) * scale
    with b.loop(0, count * padded, LANES) as i:
        sums[i] = b.constant(F32[LANES], 0)

    last = positions[count - 1]
    with b.loop((positions[0] - window + 1).max(0) // PAGE, last // PAGE + 1) as page:
        keys, values = job.keys_and_values(call.token(first // group), page, kv_head)
        filled = (last + 1 - page * PAGE).min(PAGE)
        with b.loop(0, count) as query:
            scores[query * PAGE] = b.constant(F32[PAGE], 0)
        with b.loop(0, filled, STRIP) as strip:
            add_product(count, queries, size, keys + strip * size, size, scores + strip, PAGE)
        with b.loop(0, count) as query:
            newest = positions[query] - page * PAGE
            kept = _to_weights(b, scores + query * PAGE, newest, window, maxima + query, denominators + query * LANES)
            with b.when(kept.ne(1)), b.loop(query * padded, query * padded + padded, LANES) as i:
                sums[i] = (sums + i).load(LANES) * kept
        with b.loop(0, padded, STRIP) as strip:
            add_product(count, scores, PAGE, values + strip * PAGE, filled, sums + strip, padded)

    with b.loop(0, count) as query:
        row, head = place(query)
        out = call.y[row] + head * size
        total = (denominators + query * LANES).load(LANES).sum()
        for i, lanes in each_vector(b, size):
            out[i] = (sums + query * padded + i).load(lanes) * (1 / total)


def _to_weights(b: Builder, scores: Value, newest: Value, window: Value, maximum: Value, denominators: Value) -> Value:
    """Turns a page's scores into e**(score - maximum), and returns the factor by which earlier sums shrink."""
    with b.when((newest < PAGE - 1) | (newest >= window)), b.loop(0, PAGE, LANES) as i:
        age = (newest - i).to(I32) - b.constant(I32[LANES], range(LANES))
        scores[i] = ((age >= 0) & (age < window.to(I32))).select((scores + i).load(LANES), -math.inf)
    higher = scores.load(PAGE).fold(Value.max).max(maximum.load())
    kept = b.variable(b.constant(F32, 1))
    with b.when(higher.ne(maximum.load())):
        kept.value = exp(maximum.load() - higher)
    maximum.store(higher)
    total = b.variable(denominators.load(LANES) * kept.value)
    for first in range(0, PAGE, LANES):
        scores[first] = weights = exp((scores + first).load(LANES) - higher)
        total.value += weights
    denominators.store(total.value)
    return kept.value


def _product_function(outer: Builder) -> Value:
    """f(rows, left, left_stride, lines, count, out, out_stride): out[r] += sum of left[r][i] * lines[i]."""
    b, address = outer.function()
    rows = b.parameter(I64)
    left = b.parameter(FLOATS)
    left_stride = b.parameter(I64)
    lines = b.parameter(U16.pointer)
    count = b.parameter(I64)
    out = b.parameter(FLOATS)
    out_stride = b.parameter(I64)
    lanes = b.target.lanes
    tile = b.target.float_tile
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
