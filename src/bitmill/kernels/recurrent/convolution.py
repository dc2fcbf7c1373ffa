"""A causal convolution in which each channel is on its own.

    y[t] = function(bias + sum over taps i of  weights[i] * x[t - (taps - 1 - i) * dilation])

Channels go in strips. For each strip, a sequence's state is a ring of its latest inputs. A host keeps its states
as [channel][earlier token], so there the ring lives only for the call.
"""

import numpy as np

from bitmill.kernels.attention.spots import Spot
from bitmill.kernels.rowwise.activation import ALL_FUNCTIONS
from bitmill.kernels.tokens import TokensCall
from bitmill.kernels.vectors import each_vector
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import RowsOf, parallel_rows
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS
from bitmill.simd.values import Value

_STRIP = 256


class _Call(TokensCall):
    x = RowsOf(F32)
    y = RowsOf(F32)


class _Convolution(Record):
    channels = Field()
    weights = Field(FLOATS)  # [strip][each tap, and then the bias][channel]
    state_offset = Field()


def state_bytes(channels: int, taps: int, dilation: int) -> int:
    return -(-channels // _STRIP) * _ring_length(taps, dilation) * _STRIP * F32.nbytes


def step(
    weights: Floats,
    bias: Floats,
    dilation: int,
    function: str,
    state_offset: int,
    tokens: Place,
    x: Place,
    y: Place,
    *,
    on_host: bool = False,
) -> Step:
    """`weights` is [channel][tap]. y may take x's place. On a host, `tokens` are spots, and the offset is an index."""
    channels, taps = weights.shape
    assert x.width == y.width == channels
    padded = np.pad(np.column_stack([weights, bias]), [(0, -channels % _STRIP), (0, 0)])
    strips = padded.reshape(-1, _STRIP, taps + 1).swapaxes(1, 2).copy()
    settings = _Convolution.fill(channels=channels, weights=strips, state_offset=state_offset)
    return Step(jit.native(convolve, taps, dilation, function, on_host), settings, _Call.bind(tokens=tokens, x=x, y=y))


def convolve(b: Builder, taps: int, dilation: int, function: str, on_host: bool) -> None:
    call = _Call.parameter(b)
    length = _ring_length(taps, dilation)
    strips = _Convolution(call.settings).channels.ceil_div(_STRIP)
    with parallel_rows(b, call, strips, call.rows * (_STRIP * taps)) as (b, call, strip, _):
        job = _Convolution(call.settings)
        count = (job.channels - strip * _STRIP).min(_STRIP)
        weights = job.weights + strip * ((taps + 1) * _STRIP)
        with b.loop(0, call.rows) as row:
            if on_host:
                ring = b.stack(F32, length * _STRIP)
                position = Spot(call.tokens[row]).position
                _exchange(b, call, row, strip, ring, length, is_after=False)
            else:
                token = call.token(row)
                position = token.position
                ring = (token.state + job.state_offset).view(F32) + strip * (length * _STRIP)
                with b.when(position.eq(0)):
                    for i, lanes in each_vector(b, position.like(length * _STRIP)):
                        ring[i] = b.constant(F32[lanes], 0)
            *earlier, newest = (
                ring + (position + length - age * dilation) % length * _STRIP for age in reversed(range(taps))
            )
            x = call.x[row] + strip * _STRIP
            y = call.y[row] + strip * _STRIP
            for i, lanes in each_vector(b, count):
                inputs = [(each + i).load(lanes) for each in (*earlier, x)]
                total = (weights + taps * _STRIP + i).load(lanes)
                for tap, value in enumerate(inputs):
                    total = b.target.fma((weights + tap * _STRIP + i).load(lanes), value, total)
                newest[i] = inputs[-1]
                y[i] = ALL_FUNCTIONS[function](total)
            if on_host:
                _exchange(b, call, row, strip, ring, length, is_after=True)


def _exchange(b: Builder, call: _Call, row: Value, strip: Value, ring: Value, length: int, *, is_after: bool) -> None:
    """Fills the ring from a host's state before a sequence's first row, or writes it there after its last."""
    job = _Convolution(call.settings)
    spot = Spot(call.tokens[row])
    neighbour = (row + 1).min(call.rows - 1) if is_after else (row - 1).max(0)
    with b.when(neighbour.eq(row) | Spot(call.tokens[neighbour]).sequence.ne(spot.sequence)):
        before, after = (
            each + strip * (_STRIP * length) for each in spot.states(job.state_offset, job.channels * length)
        )
        oldest_first = [ring + (spot.position + (is_after + age)) % length * _STRIP for age in range(length)]
        with b.loop(0, (job.channels - strip * _STRIP).min(_STRIP)) as channel:
            for age, inputs in enumerate(oldest_first):
                if is_after:
                    after[channel * length + age] = inputs[channel]
                else:
                    inputs[channel] = before[channel * length + age]


def _ring_length(taps: int, dilation: int) -> int:
    """The newest input takes the place of the oldest."""
    return max((taps - 1) * dilation, 1)
