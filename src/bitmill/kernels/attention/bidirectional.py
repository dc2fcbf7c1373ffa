"""An encoder's attention, in a host's graph. A call has whole sequences, which are equally long.

y = softmax(scale * q @ k.T + mask) @ v
"""

from bitmill.kernels.attention.queries import SEGMENT, Queries, Segment
from bitmill.kernels.attention.spots import Inputs, SpotsCall
from bitmill.runtime.calls import RowsOf, parallel
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32
from bitmill.simd.values import Value

_LOWEST_MASK = -2e38  # Above `UNSEEN`, so that a query whose keys are all masked still has a softmax.


class _Call(SpotsCall):
    q = RowsOf(F32)
    k = RowsOf(F32)
    v = RowsOf(F32)
    y = RowsOf(F32)


class _Layer(Record):
    heads = Field()
    scale = Field(F32)


def steps(size: int, scale: float, is_masked: bool, spots: Place, y: Place, q: Place, k: Place, v: Place) -> list[Step]:
    settings = _Layer.fill(heads=y.width // size, scale=scale)
    return [Step(jit.native(attend_all, size, is_masked), settings, _Call.bind(spots=spots, q=q, k=k, v=v, y=y))]


def attend_all(b: Builder, size: int, is_masked: bool) -> None:
    """A task is one head for some rows of one sequence."""
    lanes = b.target.lanes
    call = _Call.parameter(b)
    length = call.spot(0).stop
    blocks = length.ceil_div(2 * lanes)
    tasks = call.rows // length * _Layer(call.settings).heads * blocks
    with parallel(b, call, tasks, length, blocks) as (b, call, index, (length, blocks)):
        heads = _Layer(call.settings).heads
        first_row = index // blocks // heads * length
        query = index % blocks * (2 * lanes)
        count = (length - query).min(2 * lanes)
        for width in (lanes, 2 * lanes):
            with b.when((count > width - lanes) & (count <= width)):
                _attend_queries(b, call, (size, width, is_masked), index // blocks % heads, first_row, query, count)


def _attend_queries(
    b: Builder, call: _Call, kind: tuple[int, int, bool], head: Value, first_row: Value, first: Value, count: Value
) -> None:
    size, width, is_masked = kind
    spot = call.spot(first_row)

    def query_of(lane: Value) -> Value:
        return first + lane.min(count - 1)  # Spare lanes repeat the last.

    def segment_at(start: Value, length: Value) -> Segment:
        mask = transposed_mask(start, length) if is_masked else None

        def adjust(score: Value, key: Value) -> Value:
            return score if mask is None else score + (mask + key * width).load(width).max(_LOWEST_MASK)

        keys, values = (each[first_row + start] + head * size for each in (call.k, call.v))
        return Segment(keys, values, call.k.stride, call.v.stride, adjust)

    def transposed_mask(start: Value, length: Value) -> Value:
        """Returns it as [key][query]."""
        inputs = Inputs(spot.inputs)
        by_sequence, by_head, by_query, by_key = (inputs.mask_strides[axis] for axis in range(4))
        source = inputs.mask + (spot.sequence * by_sequence + head * by_head + start * by_key)
        mask = b.stack(F32, SEGMENT * width)
        with b.when(by_query.eq(0)), b.loop(0, length) as key:
            mask[key * width] = source[key * by_key].splat(width)
        with b.when(by_query.ne(0)), b.loop(0, width) as lane, b.loop(0, length) as key:
            mask[key * width + lane] = source[query_of(lane) * by_query + key * by_key]
        return mask

    queries = Queries(b, size, width, count)
    with b.loop(0, width) as lane:
        queries.set_query(lane, call.q[first_row + query_of(lane)] + head * size, _Layer(call.settings).scale)
    queries.attend(count.like(0), spot.stop, segment_at, lambda lane: call.y[first_row + first + lane] + head * size)
