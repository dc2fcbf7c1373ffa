"""Causal attention on a host's cache.

y = softmax(cap(scale * q @ k.T)) @ v,  over a token's own position and the earlier ones within its window
"""

from dataclasses import dataclass

from bitmill.kernels.attention.host_cache import FLOAT_BITS, Cache, decoded, encoded
from bitmill.kernels.attention.pages import Heads
from bitmill.kernels.attention.queries import SEGMENT, UNSEEN, Queries, Segment
from bitmill.kernels.attention.spots import SpotsCall
from bitmill.kernels.rowwise.activation import ALL_FUNCTIONS
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import RowsOf, each_row, parallel
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS, I32, I64
from bitmill.simd.values import Value

_NO_WINDOW = 1 << 30


class _Layer(Record):
    index = Field()
    kv_heads = Field()
    group = Field()  # Queries for each KV head.
    window = Field()
    sinks = Field(FLOATS)
    scale = Field(F32)
    softcap = Field(F32)
    cache_scales = Field(FLOATS)

    def scales_of(self, part: int, head: Value, size: int) -> Value:
        return self.cache_scales + (self.kv_heads * part + head) * size


class _Append(SpotsCall):
    k = RowsOf(F32)
    v = RowsOf(F32)


class _Attend(SpotsCall):
    q = RowsOf(F32)
    y = RowsOf(F32)


@dataclass(frozen=True)
class Layer:
    index: int
    heads: Heads
    scale: float
    window: int | None
    softcap: float
    sinks: Floats | None
    cache_bits: int
    cache_scales: Floats | None  # [keys, then values][KV head][dimension]

    def steps(self, spots: Place, y: Place, q: Place, k: Place, v: Place) -> list[Step]:
        heads = self.heads
        settings = _Layer.fill(
            index=self.index,
            kv_heads=heads.kv_heads,
            group=heads.queries // heads.kv_heads,
            window=min(self.window or _NO_WINDOW, _NO_WINDOW),
            sinks=self.sinks,
            scale=self.scale,
            softcap=self.softcap,
            cache_scales=self.cache_scales,
        )
        attending = jit.native(attend, heads.size, self.cache_bits, self.softcap > 0)
        return [
            Step(jit.native(append, heads.size, self.cache_bits), settings, _Append.bind(spots=spots, k=k, v=v)),
            Step(attending, settings, _Attend.bind(spots=spots, q=q, y=y)),
        ]


def append(b: Builder, size: int, bits: int) -> None:
    def append_row(b: Builder, call: _Append, row: Value) -> None:
        layer = _Layer(call.settings)
        spot = call.spot(row)
        for part, new in enumerate((call.k[row], call.v[row])):
            cache = Cache.of(spot, layer.index * 2 + part)
            with b.loop(0, layer.kv_heads) as head:
                content = encoded((new + head * size).load(size), layer.scales_of(part, head, size), bits)
                cache.head(spot, head)[spot.position * cache.row_bytes] = content

    call = _Append.parameter(b)
    each_row(b, call, call.rows, _Layer(call.settings).kv_heads * size, append_row)


def attend(b: Builder, size: int, bits: int, is_capped: bool) -> None:
    """A task is one KV head for some rows. The last rows see the most, and so go first."""
    lanes = b.target.lanes
    call = _Attend.parameter(b)
    block = (call.rows >= 8 * lanes).select(2 * lanes, (call.rows >= 2 * lanes).select(4, 1))
    blocks = call.rows.ceil_div(block)
    with parallel(b, call, blocks * _Layer(call.settings).kv_heads, block, blocks) as (b, call, index, (block, blocks)):
        layer = _Layer(call.settings)
        head = index % layer.kv_heads
        first = b.variable((blocks - 1 - index // layer.kv_heads) * block)
        stop = (first.value + block).min(call.rows)
        with b.loop(first.value, stop) as row:
            is_last = (row + 1).eq(stop) | call.spot((row + 1).min(stop - 1)).sequence.ne(call.spot(row).sequence)
            with b.when(is_last):
                last_query = (row + 1) * layer.group - 1
                with b.loop(first.value * layer.group, last_query + 1, 2 * lanes) as query:
                    count = (last_query + 1 - query).min(2 * lanes)
                    for width in (lanes, 2 * lanes):
                        with b.when((count > width - lanes) & (count <= width)):
                            _attend_queries(b, call, (size, bits, is_capped), width, head, query, count)
                first.value = row + 1


def _attend_queries(
    b: Builder, call: _Attend, kind: tuple[int, int, bool], width: int, kv_head: Value, first: Value, count: Value
) -> None:
    """They are of one sequence. Query i is of row i // group."""
    size, bits, is_capped = kind
    layer = _Layer(call.settings)

    def row_and_head(lane: Value) -> tuple[Value, Value]:
        query = first + lane.min(count - 1)  # Spare lanes repeat the last.
        return query // layer.group, kv_head * layer.group + query % layer.group

    def segment_at(start: Value, length: Value) -> Segment:
        def adjust(score: Value, key: Value) -> Value:
            if is_capped:
                score = ALL_FUNCTIONS["tanh"](score / layer.softcap) * layer.softcap
            distance = own_positions - (start + key).to(I32)
            return ((distance >= 0) & (distance < layer.window.to(I32))).select(score, UNSEEN)

        keys, values = (floats_at(part, start, length) for part in range(2))
        return Segment(keys, values, size, size, adjust, prefetches=bits == FLOAT_BITS)

    def floats_at(part: int, start: Value, length: Value) -> Value:
        row_bytes = size * bits // 8
        rows = cached[part] + start * row_bytes
        if bits == FLOAT_BITS:
            return rows.view(F32)
        floats = b.stack(F32, SEGMENT * size)
        with b.loop(0, length) as index:
            floats[index * size] = decoded(rows + index * row_bytes, layer.scales_of(part, kv_head, size), bits, size)
        return floats

    def y(lane: Value) -> Value:
        row, head = row_and_head(lane)
        return call.y[row] + head * size

    spot = call.spot(first // layer.group)
    cached = [Cache.of(spot, layer.index * 2 + part).head(spot, kv_head) for part in range(2)]
    queries = Queries(b, size, width, count)
    positions = b.stack(I32, width)
    with b.loop(0, width) as lane:
        row, head = row_and_head(lane)
        queries.set_query(lane, call.q[row] + head * size, layer.scale)
        positions[lane] = call.spot(row).position.to(I32)
        with b.when(layer.sinks.ne(0)):
            queries.set_sink(lane, layer.sinks[head])
    own_positions = positions.load(width)
    oldest = (positions[0].to(I64) + 1 - layer.window).max(0)
    queries.attend(oldest, positions[width - 1].to(I64) + 1, segment_at, y)
