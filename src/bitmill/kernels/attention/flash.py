"""Attention over the pages of the KV cache.

    out = sum over visible positions p of  softmax(query . key[p]) * value[p]

The context is cut into segments at fixed positions. Each gets a `Softmax` of its own, and those are joined in order.
So a query's result depends neither on the queries beside it, nor on whether threads shared its segments.
"""

import math
from functools import partial

import numpy as np

from bitmill.kernels.attention.pages import PAGE, Heads, Paged, PageLayout
from bitmill.kernels.attention.prefetch import STREAMS, PagePrefetcher
from bitmill.kernels.attention.segment import Queries
from bitmill.kernels.attention.shared_prefix import TileSequences, share_half
from bitmill.kernels.attention.softmax import Softmax
from bitmill.kernels.rowwise.activation import ALL_FUNCTIONS
from bitmill.kernels.tokens import Token, TokensCall
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import RowsOf, parallel, parallel_rows, share
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BOOL, F32, FLOATS, I64
from bitmill.simd.values import Value

SEGMENT = 4 * PAGE
_NO_WINDOW = 1 << 30
_TASKS_PER_THREAD = 8  # Where tiles are too few for that, threads share the segments of a query.
_SHARED_BYTES = 16 << 20  # Room for those segments' results: some 200,000 positions of 32 heads of 128.
_MIN_SLOTS = 4  # In it, for each query. With more queries than that allows, the tiles are enough.


class _Call(TokensCall):
    q = RowsOf(F32)
    visible = RowsOf(I64)  # A word for each page, with a bit for each position.
    y = RowsOf(F32)

    @property
    def segment_results(self) -> Value:
        """[row][head][slot]. Slot 0 has earlier rounds joined, and the others a round's segments."""
        return self.scratch.view(F32)

    @property
    def tile_starts(self) -> Value:
        return (self.scratch + _SHARED_BYTES).view(I64)


class _Attention(Paged):
    group = Field()  # Query heads for each KV head.
    window = Field()
    scale = Field(F32)  # To scores in base 2.
    sinks = Field(FLOATS)  # For each query head, the score of a position that has no value.
    by_distance = Field(FLOATS)  # [query head][key's position - query's + reach], added to the scores.
    reach = Field()
    softcap = Field(F32)  # In base 2.
    ahead = Field()  # How far past its own position a query may see.


def step(
    heads: Heads,
    bits: int,
    layer: int,
    layers: int,
    *,
    scale: float,
    window: int | None,
    sinks: Floats | None,
    tokens: Place,
    q: Place,
    y: Place,
    by_distance: Floats | None = None,
    visible: Place | None = None,
    softcap: float = 0,
    is_causal: bool = True,
) -> Step:
    """The tokens' own keys and values must be in their pages.

    `by_distance` has, for each head, a score's bias for each distance from minus the context to plus the context.
    """
    assert (q.width, y.width) == (heads.queries * heads.size, heads.queries * heads.value_size)
    wanted = {"mask": visible, "distance": by_distance is not None, "softcap": softcap}
    assert sum(map(bool, wanted.values())) <= 1
    adjustment = next((name for name, is_wanted in wanted.items() if is_wanted), None)
    group = heads.queries // heads.kv_heads
    settings = _Attention.fill(
        kv_heads=heads.kv_heads,
        layer=layer,
        layers=layers,
        group=group,
        window=window or _NO_WINDOW,
        ahead=window - 1 if window and not is_causal else _NO_WINDOW,
        softcap=softcap * math.log2(math.e),
        scale=scale * math.log2(math.e),
        sinks=sinks,
        by_distance=None if by_distance is None else np.pad(by_distance * math.log2(math.e), [(0, 0), (0, PAGE - 1)]),
        reach=0 if by_distance is None else by_distance.shape[1] // 2,
    )
    return Step(
        jit.native(attend, heads.layout(bits), adjustment),
        settings,
        _Call.bind(tokens=tokens, q=q, visible=visible or tokens, y=y),
        scratch_per_row=group * I64.nbytes,
        fixed_scratch=_SHARED_BYTES + I64.nbytes,
    )


class _Round(Record):
    """The segments that threads share at one time. They are counted from the first that a tile sees."""

    tiles = Field()
    parts = Field()
    first = Field()
    count = Field()
    slots = Field()  # Of each query's results. 0 if a task takes all the segments.
    is_last = Field()


def attend(b: Builder, layout: PageLayout, adjustment: str | None) -> None:
    """A tile is some queries with a common context, numbered by row and then by head. A task takes one KV head."""
    call = _Call.parameter(b)
    job = _Attention(call.settings)
    queries = call.rows * job.kv_heads * job.group
    tiles, segments = _cut_into_tiles(b, call, b.constant(I64, Queries.maximum(b)))
    tile_count = b.variable(tiles)
    with b.when(tiles * job.kv_heads * segments < call.threads):  # A short context has only its queries to share.
        height = (queries * segments).ceil_div(call.threads).min(Queries.maximum(b))
        tile_count.value, _ = _cut_into_tiles(b, call, height)
    tasks_per_part = tile_count.value * job.kv_heads
    room = b.constant(I64, _SHARED_BYTES // (Softmax.floats(layout) * F32.nbytes)) // queries
    wanted_parts = (call.threads * _TASKS_PER_THREAD).ceil_div(tasks_per_part).min(segments)
    is_shared = (call.threads > 1) & (wanted_parts > 1) & (room >= _MIN_SLOTS)
    at_once = is_shared.select(segments.ceil_div(segments.ceil_div(room.max(_MIN_SLOTS) - 1)), segments)
    with b.loop(0, segments, at_once) as first:
        count = (segments - first).min(at_once)
        shared = _Round.on_stack(
            b,
            tiles=tile_count.value,
            parts=is_shared.select(wanted_parts.min(count), 1),
            first=first,
            count=count,
            slots=is_shared.select(at_once + 1, 0),
            is_last=(first + count).eq(segments).select(1, 0),
        )
        with parallel(b, call, tasks_per_part * shared.parts, shared.address, is_last=True) as (task, own, index, at):
            _attend_tile(task, own, layout, adjustment, _Round(at[0]), index)
        with b.when(is_shared):
            _join_segments(b, call, layout, queries, shared)


def _cut_into_tiles(b: Builder, call: _Call, height: Value) -> tuple[Value, Value]:
    """Fills `tile_starts`, and ends it. Returns how many tiles there are, and the most segments that one sees."""
    job = _Attention(call.settings)
    count = b.variable(0)
    segments = b.variable(1)
    first_row = b.variable(0)
    with b.loop(1, call.rows + 1) as stop_row:
        last = call.token(stop_row - 1)
        following = call.token(stop_row.min(call.rows - 1))
        oldest = _oldest_seen(job, call.token(first_row.value).position)
        segments.value = segments.value.max(last.last_seen // SEGMENT - oldest // SEGMENT + 1)
        goes_on = following.page_table.eq(last.page_table)
        # A window may have let the common pages go.
        goes_on |= job.window.eq(_NO_WINDOW) & share_half(job, last, following)
        with b.when(stop_row.eq(call.rows) | ~goes_on):
            with b.loop(first_row.value * job.group, stop_row * job.group, height) as query:
                call.tile_starts[count.value] = query
                count.value += 1
            first_row.value = stop_row
    call.tile_starts[count.value] = call.rows * job.group
    return count.value, segments.value


def _oldest_seen(job: _Attention, position: Value) -> Value:
    return (position - job.window + 1).max(0)


def _attend_tile(
    b: Builder, call: _Call, layout: PageLayout, adjustment: str | None, shared: _Round, task: Value
) -> None:
    """A tile that takes all the segments joins them and writes y. Otherwise it leaves the results of each."""
    job = _Attention(call.settings)
    tile = shared.tiles - 1 - task % shared.tiles  # The longest first.
    kv_head = task // shared.tiles % job.kv_heads
    taken = [shared.first + bound for bound in share(shared.count, task // (shared.tiles * job.kv_heads), shared.parts)]
    first = call.tile_starts[tile]
    count = call.tile_starts[tile + 1] - first
    queries = Queries(b, layout)
    in_segment, joined = (b.stack(F32, Queries.maximum(b) * Softmax.floats(layout)) for _ in range(2))

    def place(query: Value) -> tuple[Value, Value]:
        return (first + query) // job.group, kv_head * job.group + (first + query) % job.group

    def adjusted(page: Value, query: Value, scores: Value) -> Value:
        row, head = place(query)
        if adjustment == "mask":
            return call.visible[row][page].view(BOOL).select(scores, -math.inf)
        if adjustment == "distance":
            distance = page * PAGE - call.token(row).position
            return scores + (job.by_distance + (head * (job.reach * 2 + PAGE) + job.reach + distance)).load(PAGE)
        if adjustment == "softcap":
            return ALL_FUNCTIONS["tanh"](scores / job.softcap) * job.softcap
        return scores

    with b.loop(0, count) as query:
        row, head = place(query)
        token = call.token(row)
        last_seen = token.last_seen.min(token.position + job.ahead)
        window = job.window + last_seen - token.position  # The layer's window counts back from the query itself.
        queries.set(query, call.q[row] + head * layout.key_size, job.scale, last_seen, window)
        Softmax(layout, joined, query).clear()

    sequences = TileSequences(b, count, Queries.maximum(b), lambda query: call.token(place(query)[0]))
    oldest = _oldest_seen(job, call.token(place(b.constant(I64, 0))[0]).position)
    is_whole = shared.slots.eq(0)
    newest = sequences.newest.min(call.token(place(count - 1)[0]).position + job.ahead)
    stop = (newest + 1).min((oldest // SEGMENT + taken[1]) * SEGMENT)

    def prefetcher(token: Token, page: Value) -> PagePrefetcher:
        numbers = ((page + ahead).min((stop - 1).min(token.last_seen) // PAGE) for ahead in range(STREAMS))
        return PagePrefetcher(layout, [job.head_page(layout, token, each, kv_head) for each in numbers])

    first_page = ((oldest // SEGMENT + taken[0]) * SEGMENT).max(oldest) // PAGE
    is_of_prompt = count.eq(Queries.maximum(b))  # Then other tiles keep its pages in the cache.
    with b.when(((first_page + 1) * PAGE < stop) & ~is_of_prompt):
        prefetcher(call.token(place(count - 1)[0]), first_page).catch_up()
    with b.loop(taken[0], taken[1]) as segment:
        start = (oldest // SEGMENT + segment) * SEGMENT
        with b.loop(0, count) as query:
            Softmax(layout, in_segment, query).clear()
        with b.loop(start.max(oldest) // PAGE, stop.min(start + SEGMENT).ceil_div(PAGE)) as page:
            with sequences.each_reader(job, page) as (first_query, stop_query, token):
                own = job.head_page(layout, token, page, kv_head)
                ahead = prefetcher(token, page + 1)
                adjust = partial(adjusted, page)
                queries.attend((first_query, stop_query), own, ahead, page * PAGE, adjust, in_segment)
        with b.loop(0, count) as query:
            with b.when(is_whole):
                Softmax(layout, joined, query).join(Softmax(layout, in_segment, query))
            with b.when(~is_whole):
                row, head = place(query)
                index = (row * job.kv_heads * job.group + head) * shared.slots + 1 + segment - shared.first
                Softmax(layout, call.segment_results, index).copy(Softmax(layout, in_segment, query))
    with b.when(is_whole), b.loop(0, count) as query:
        _write(call, layout, Softmax(layout, joined, query), *place(query))


def _join_segments(b: Builder, call: _Call, layout: PageLayout, queries: Value, shared: _Round) -> None:
    work = shared.count * Softmax.floats(layout)
    with parallel_rows(b, call, queries, work, shared.address) as (b, call, query, (address,)):
        job = _Attention(call.settings)
        shared = _Round(address)
        heads = job.kv_heads * job.group
        first_slot = query * shared.slots
        result = Softmax(layout, call.segment_results, first_slot)
        with b.when(shared.first.eq(0)):
            result.clear()
        with b.loop(first_slot + 1, first_slot + 1 + shared.count) as index:
            result.join(Softmax(layout, call.segment_results, index))
        with b.when(shared.is_last.ne(0)):
            _write(call, layout, result, query // heads, query % heads)


def _write(call: _Call, layout: PageLayout, result: Softmax, row: Value, head: Value) -> None:
    result.finish(_Attention(call.settings).sinks, head, call.y[row] + head * layout.value_size)
