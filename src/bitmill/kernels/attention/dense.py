"""Attention on a caller's cache of floats, [sequence][KV head][position][dimension], as ONNX Runtime keeps it.

    y = softmax(cap(scale * q @ k.T)) @ v,  over a token's own position and the earlier ones within its window

For the scores a lane is a query, and for the sum of values a dimension, so nothing is summed across lanes. The softmax
is renewed at fixed positions. So a token's bits do not depend on the tokens that it comes with.
"""

from dataclasses import dataclass

from bitmill.kernels.attention.pages import Heads
from bitmill.kernels.rowwise.activation import ALL_FUNCTIONS
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import Call, RowsOf, each_row, parallel
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit, numerics
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, Record
from bitmill.simd.types import BYTES, F32, FLOATS, I32, I64
from bitmill.simd.values import Value

_SEGMENT = 64  # Positions.
_SUMS = 12  # Vectors that stay in registers.
_QUERIES_PER_SUM = 3
_UNROLLED = 8
_LOWEST = -3e38
_NO_WINDOW = 1 << 30


class Spot(Record):
    """The place of a row in its sequence. The rows of one sequence follow each other."""

    position = Field()  # In the cache.
    given_position = Field()  # From the caller's position ids.
    sequence = Field()
    caches = Field(BYTES)  # For each layer, a `Cache` of keys and one of values.


class Cache(Record):
    floats = Field(FLOATS)
    capacity = Field()  # In positions.
    kv_heads = Field()
    head_size = Field()
    past = Field(FLOATS)  # What it continues, which may be itself.
    past_capacity = Field()

    def head(self, sequence: Value, head: Value) -> Value:
        return self.floats + (sequence * self.kv_heads + head) * self.capacity * self.head_size


class SpotsCall(Call):
    spots = RowsOf(I64)

    def spot(self, row: Value) -> Spot:
        return Spot(self.spots[row])


class _Layer(Record):
    index = Field()
    kv_heads = Field()
    group = Field()  # Queries for each KV head.
    window = Field()
    sinks = Field(FLOATS)
    scale = Field(F32)
    softcap = Field(F32)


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
        )
        return [
            Step(jit.native(append, heads.size), settings, _Append.bind(spots=spots, k=k, v=v)),
            Step(jit.native(attend, heads.size, self.softcap > 0), settings, _Attend.bind(spots=spots, q=q, y=y)),
        ]


def append(b: Builder, size: int) -> None:
    def append_row(b: Builder, call: _Append, row: Value) -> None:
        layer = _Layer(call.settings)
        spot = call.spot(row)
        for part, new in enumerate((call.k[row], call.v[row])):
            cache = Cache(spot.caches, layer.index * 2 + part)
            with b.loop(0, layer.kv_heads) as head:
                cache.head(spot.sequence, head)[spot.position * size] = (new + head * size).load(size)

    call = _Append.parameter(b)
    each_row(b, call, call.rows, _Layer(call.settings).kv_heads * size, append_row)


def attend(b: Builder, size: int, is_capped: bool) -> None:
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
                            _Queries(b, call, size, width, head, query, count).attend(is_capped)
                first.value = row + 1


class _Queries:
    """Up to `width` queries on one head of one sequence. Query i is of row i // group."""

    def __init__(
        self, b: Builder, call: _Attend, size: int, width: int, head: Value, first: Value, count: Value
    ) -> None:
        self._b = b
        self._call = call
        self._layer = layer = _Layer(call.settings)
        self._size = size
        self._width = width
        self._head = head
        self._first = first
        self._count = count
        spot = call.spot(first // layer.group)
        self._keys, self._values = (Cache(spot.caches, layer.index * 2 + i).head(spot.sequence, head) for i in range(2))
        self._q = b.stack(F32, size * width)  # [dimension][query]
        self._scores = b.stack(F32, (_SEGMENT + _SUMS) * width)  # [position][query]
        self._sums = b.stack(F32, (width + _QUERIES_PER_SUM) * size)  # [query][dimension]

    def attend(self, is_capped: bool) -> None:
        b = self._b
        layer = self._layer
        width = self._width
        positions = b.stack(I32, width)
        per_query = b.stack(F32, 2 * width)
        self._load(positions, per_query)
        own = positions.load(width)
        best = b.variable(per_query.load(width))
        total = b.variable((best.value > _LOWEST).select(b.constant(F32[width], 1), 0))
        stop = positions[width - 1].to(I64) + 1
        start = (positions[0].to(I64) + 1 - layer.window).max(0) // _SEGMENT * _SEGMENT
        with b.loop(start, stop, _SEGMENT) as segment:
            count = (stop - segment).min(_SEGMENT)
            self._score(segment, count)
            earlier = best.value
            with b.loop(0, count) as key:
                score = (self._scores + key * width).load(width)
                if is_capped:
                    score = ALL_FUNCTIONS["tanh"](score / layer.softcap) * layer.softcap
                distance = own - (segment + key).to(I32)
                seen = ((distance >= 0) & (distance < layer.window.to(I32))).select(score, _LOWEST)
                self._scores[key * width] = seen
                best.value = best.value.max(seen)
            fading = numerics.exp(earlier - best.value)
            per_query.store(fading)
            total.value *= fading
            with b.loop(0, count) as key:
                score = (self._scores + key * width).load(width)
                odds = score.eq(_LOWEST).select(b.constant(F32[width], 0), numerics.exp(score - best.value))
                self._scores[key * width] = odds
                total.value += odds
            self._add_values(segment, count, per_query)
        per_query.store(1 / total.value)
        with b.loop(0, self._count) as lane:
            row, head = self._row_and_head(lane)
            self._call.y[row][head * self._size] = (self._sums + lane * self._size).load(self._size) * per_query[lane]

    def _row_and_head(self, lane: Value) -> tuple[Value, Value]:
        """Spare lanes repeat the last query."""
        query = self._first + lane.min(self._count - 1)
        group = self._layer.group
        return query // group, self._head * group + query % group

    def _load(self, positions: Value, sinks: Value) -> None:
        b = self._b
        layer = self._layer
        sinks.store(b.constant(F32[2 * self._width], _LOWEST))
        with b.loop(0, self._width) as lane:
            row, head = self._row_and_head(lane)
            q = self._call.q[row] + head * self._size
            scale = layer.scale
            with b.loop(0, self._size) as dimension:
                self._q[dimension * self._width + lane] = q[dimension] * scale
            positions[lane] = self._call.spot(row).position.to(I32)
            with b.when(layer.sinks.ne(0)):
                sinks[lane] = layer.sinks[head]
        with b.loop(0, self._count + (_QUERIES_PER_SUM - 1)) as lane:
            self._sums[lane * self._size] = b.constant(F32[self._size], 0)

    def _score(self, segment: Value, count: Value) -> None:
        b = self._b
        size = self._size
        width = self._width
        together = min(_SUMS * b.target.lanes // width, 8)
        with b.loop(0, count, together) as first:
            keys = [self._keys + (segment + (first + i).min(count - 1)) * size for i in range(together)]
            scores = [b.variable(b.constant(F32[width], 0)) for _ in keys]
            with b.loop(0, size, _UNROLLED) as start:
                ahead = (segment + first) * size + start * together
                for line in range(0, _UNROLLED * together, CACHE_LINE // F32.nbytes):
                    (self._keys + ahead + (2 * together * size + line)).prefetch()
                    (self._values + ahead + line).prefetch(level=2)
                for dimension in (start + i for i in range(_UNROLLED)):
                    q = (self._q + dimension * width).load(width)
                    for score, key in zip(scores, keys, strict=True):
                        score.value = b.target.fma(q, key[dimension].splat(width), score.value)
            for i, score in enumerate(scores):
                self._scores[(first + i) * width] = score.value

    def _add_values(self, segment: Value, count: Value, fading: Value) -> None:
        b = self._b
        size = self._size
        strip = _SUMS // _QUERIES_PER_SUM * b.target.lanes
        with b.loop(0, self._count, _QUERIES_PER_SUM) as first:
            lanes = [first + i for i in range(_QUERIES_PER_SUM)]
            factors = [lane.min(self._width - 1) for lane in lanes]
            for start in range(0, size, strip):
                length = min(strip, size - start)
                places = [self._sums + (lane * size + start) for lane in lanes]
                sums = [b.variable(place.load(length) * fading[f]) for place, f in zip(places, factors, strict=True)]
                with b.loop(0, count) as key:
                    value = (self._values + ((segment + key) * size + start)).load(length)
                    for total, lane in zip(sums, factors, strict=True):
                        odds = self._scores[key * self._width + lane].splat(length)
                        total.value = b.target.fma(odds, value, total.value)
                for place, total in zip(places, sums, strict=True):
                    place.store(total.value)
