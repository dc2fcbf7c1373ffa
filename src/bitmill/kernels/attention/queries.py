"""Attention of a few queries on keys and values in floats, for a host's graph.

    y = softmax(adjust(scale * q @ k.T)) @ v

For the scores a lane is a query, and for the sum of values a dimension, so nothing is summed across lanes. The softmax
is renewed at fixed positions. So a token's bits do not depend on the tokens that it comes with.
"""

from collections.abc import Callable
from typing import NamedTuple

from bitmill.simd import numerics
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE
from bitmill.simd.types import F32
from bitmill.simd.values import Operand, Value

SEGMENT = 64  # Positions.
UNSEEN = -3e38  # A score that counts for nothing.
_SUMS = 12  # Vectors that stay in registers.
_QUERIES_PER_SUM = 3
_UNROLLED = 8


class Segment(NamedTuple):
    keys: Value
    values: Value
    key_stride: Operand  # In floats.
    value_stride: Operand
    adjust: Callable[[Value, Value], Value]  # From the queries' scores for a key, and its index in the segment.
    prefetches: bool = False  # For rows that lie end to end in memory.


class Queries:
    """So many queries of one KV head, which is at most `width`."""

    def __init__(self, b: Builder, size: int, width: int, count: Value) -> None:
        self._b = b
        self._size = size
        self._width = width
        self._count = count
        self._q = b.stack(F32, size * width)  # [dimension][query]
        self._scores = b.stack(F32, (SEGMENT + _SUMS) * width)  # [position][query]
        self._sums = b.stack(F32, (width + _QUERIES_PER_SUM) * size)  # [query][dimension]
        self._sinks = b.stack(F32, width)
        self._sinks.store(b.constant(F32[width], UNSEEN))

    def set_query(self, lane: Value, q: Value, scale: Value) -> None:
        """Every lane needs one, the spare ones too."""
        with self._b.loop(0, self._size) as dimension:
            self._q[dimension * self._width + lane] = q[dimension] * scale

    def set_sink(self, lane: Value, score: Value) -> None:
        self._sinks[lane] = score

    def attend(
        self, start: Value, stop: Value, segment_at: Callable[[Value, Value], Segment], y: Callable[[Value], Value]
    ) -> None:
        """`segment_at` takes a first position and a count. `y` gives where a lane's result goes."""
        b = self._b
        size = self._size
        width = self._width
        with b.loop(0, self._count + (_QUERIES_PER_SUM - 1)) as lane:
            self._sums[lane * size] = b.constant(F32[size], 0)
        per_query = b.stack(F32, width)
        best = b.variable(self._sinks.load(width))
        total = b.variable((best.value > UNSEEN).select(b.constant(F32[width], 1), 0))
        with b.loop(start // SEGMENT * SEGMENT, stop, SEGMENT) as boundary:
            first = boundary.max(start)
            count = stop.min(boundary + SEGMENT) - first
            segment = segment_at(first, count)
            self._score(segment, count)
            earlier = best.value
            with b.loop(0, count) as key:
                score = segment.adjust((self._scores + key * width).load(width), key)
                self._scores[key * width] = score
                best.value = best.value.max(score)
            fading = numerics.exp(earlier - best.value)
            per_query.store(fading)
            total.value *= fading
            with b.loop(0, count) as key:
                score = (self._scores + key * width).load(width)
                odds = score.eq(UNSEEN).select(b.constant(F32[width], 0), numerics.exp(score - best.value))
                self._scores[key * width] = odds
                total.value += odds
            self._add_values(segment, count, per_query)
        per_query.store(1 / total.value)
        with b.loop(0, self._count) as lane:
            y(lane).store((self._sums + lane * size).load(size) * per_query[lane])

    def _score(self, segment: Segment, count: Value) -> None:
        b = self._b
        size = self._size
        width = self._width
        together = min(_SUMS * b.target.lanes // width, 8)
        with b.loop(0, count, together) as first:
            keys = [segment.keys + (first + i).min(count - 1) * segment.key_stride for i in range(together)]
            scores = [b.variable(b.constant(F32[width], 0)) for _ in keys]
            with b.loop(0, size, _UNROLLED) as start:
                ahead = first * size + start * together
                for line in range(0, _UNROLLED * together * segment.prefetches, CACHE_LINE // F32.nbytes):
                    (segment.keys + ahead + (2 * together * size + line)).prefetch()
                    (segment.values + ahead + line).prefetch(level=2)
                for dimension in (start + i for i in range(_UNROLLED)):
                    q = (self._q + dimension * width).load(width)
                    for score, key in zip(scores, keys, strict=True):
                        score.value = b.target.fma(q, key[dimension].splat(width), score.value)
            for i, score in enumerate(scores):
                self._scores[(first + i) * width] = score.value

    def _add_values(self, segment: Segment, count: Value, fading: Value) -> None:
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
                    value = (segment.values + (key * segment.value_stride + start)).load(length)
                    for total, lane in zip(sums, factors, strict=True):
                        odds = self._scores[key * self._width + lane].splat(length)
                        total.value = b.target.fma(odds, value, total.value)
                for place, total in zip(places, sums, strict=True):
                    place.store(total.value)
