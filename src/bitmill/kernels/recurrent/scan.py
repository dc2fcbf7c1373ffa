"""Gated DeltaNet and Mamba-2. Each value head has a state S, with a row for each dimension of a key.

    dt = softplus(dt + dt_bias),  decay = exp(A * dt)
    S = decay * S + outer(k, u),  y = q @ S

    DeltaNet:  u = sigmoid(beta) * (v - decay * k @ S)
    Mamba-2:   u = dt * v, and y gains D * v

Tokens go one at a time, so no bit depends on how a prompt is cut. The columns of S never meet. So a strip of them
stays in the nearest cache while all the rows pass, a lane is a column, and nothing is summed across lanes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from bitmill.kernels.attention.spots import Spot
from bitmill.kernels.tokens import TokensCall
from bitmill.kernels.vectors import each_vector
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import RowsOf, each_row, parallel_rows
from bitmill.runtime.places import Place
from bitmill.runtime.plan import whole_lines
from bitmill.runtime.step import Step
from bitmill.simd import jit, numerics
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, Record
from bitmill.simd.types import F32, FLOATS
from bitmill.simd.values import Operand, Value

_WIDEST_STRIP = 32
_CHAINS = 2  # Sums over the even and the odd rows of S are in flight together.
_FORGOTTEN = 2.0**-60  # A smaller decay would make subnormal floats, which are slow.


@dataclass(frozen=True)
class ScanHeads:
    key_heads: int  # Mamba's groups.
    value_heads: int
    key_size: int  # It is even.
    value_size: int
    tiled: bool = False  # Value head j takes key head j % key_heads, and not j // (value_heads / key_heads).

    @property
    def state_bytes(self) -> int:
        return whole_lines(self.value_heads * self.key_size * self.value_size * F32.nbytes)


class _Call(TokensCall):
    q = RowsOf(F32)
    k = RowsOf(F32)
    v = RowsOf(F32)
    dt = RowsOf(F32)
    beta = RowsOf(F32)
    y = RowsOf(F32)

    def gates(self, row: Value) -> tuple[Value, Value]:
        """Returns the addresses of each head's decay, and of its factor in u."""
        heads = _Scan(self.settings).value_heads
        decays = self.scratch.view(F32) + row * heads * 2
        return decays, decays + heads


class _Scan(Record):
    key_heads = Field()
    value_heads = Field()
    key_size = Field()
    value_size = Field()
    run = Field()  # So many value heads in a row take the same key head.
    A = Field(FLOATS)
    dt_bias = Field(FLOATS)
    D = Field(FLOATS)
    shortest = Field(F32)  # These two bound dt.
    longest = Field(F32)
    state_offset = Field()


def step(
    heads: ScanHeads,
    *,
    A: Floats,
    dt_bias: Floats,
    D: Floats | None,
    limits: tuple[float, float],
    state_offset: int,
    on_host: bool,
    **places: Place,
) -> Step:
    """The step is Mamba-2 if it has `D`. Otherwise it is DeltaNet, and needs `beta` among the places.

    On a host, `tokens` are spots, and the offset is an index.
    """
    settings = _Scan.fill(
        key_heads=heads.key_heads,
        value_heads=heads.value_heads,
        key_size=heads.key_size,
        value_size=heads.value_size,
        run=1 if heads.tiled else heads.value_heads // heads.key_heads,
        A=A,
        dt_bias=dt_bias,
        D=D,
        shortest=limits[0],
        longest=limits[1],
        state_offset=state_offset,
    )
    return Step(
        jit.native(scan, math.gcd(heads.value_size, _WIDEST_STRIP), D is None, on_host),
        settings,
        _Call.bind(**{"beta": places["dt"]} | places),
        scratch_per_row=2 * heads.value_heads * F32.nbytes,
        work_per_row=16 * heads.state_bytes,
    )


def scan(b: Builder, width: int, is_delta: bool, on_host: bool) -> None:
    def find_gates(b: Builder, call: _Call, row: Value) -> None:
        job = _Scan(call.settings)
        decays, factors = call.gates(row)
        for head, lanes in each_vector(b, job.value_heads):
            raw = (call.dt[row] + head).load(lanes) + (job.dt_bias + head).load(lanes)
            dt = numerics.softplus(raw).max(job.shortest).min(job.longest)
            decay = numerics.exp(dt * (job.A + head).load(lanes))
            decays[head] = (decay < _FORGOTTEN).select(0, decay)
            factors[head] = numerics.sigmoid((call.beta[row] + head).load(lanes)) if is_delta else dt

    call = _Call.parameter(b)
    job = _Scan(call.settings)
    each_row(b, call, call.rows, job.value_heads * 4, find_gates)
    strips = job.value_heads * job.value_size // width
    with parallel_rows(b, call, strips, call.rows * job.key_size * width, is_last=True) as (b, call, strip, _):
        with b.loop(0, call.rows) as row:
            _advance(
                b,
                call,
                row,
                strip,
                width,
                is_delta,
                (_host_strip if on_host else _own_strip)(b, call, row, strip, width),
            )


class _Strip(NamedTuple):
    """Some columns of S."""

    before: Value
    after: Value
    stride: Operand
    ahead: Value  # What is worth prefetching meanwhile.


def _own_strip(b: Builder, call: _Call, row: Value, strip: Value, width: int) -> _Strip:
    job = _Scan(call.settings)
    token = call.token(row)
    state = (token.state + job.state_offset).view(F32) + strip * job.key_size * width
    with b.when(token.position.eq(0)), b.loop(0, job.key_size) as i:
        state[i * width] = b.constant(F32[width], 0)
    # With one row for each sequence, the state comes from memory, and its next strip is needed next.
    is_last = call.token((row + 1).min(call.rows - 1)).state.ne(token.state) | row.eq(call.rows - 1)
    return _Strip(state, state, width, state + is_last.select(job.key_size * width, 0))


def _host_strip(b: Builder, call: _Call, row: Value, strip: Value, width: int) -> _Strip:
    """A host keeps each head's S whole."""
    job = _Scan(call.settings)
    head_floats = job.key_size * job.value_size
    before, after = Spot(call.tokens[row]).states(job.state_offset, job.value_heads * head_floats)

    def start_of(strip: Value) -> Value:
        return strip * width // job.value_size * head_floats + strip * width % job.value_size

    return _Strip(before + start_of(strip), after + start_of(strip), job.value_size, before + start_of(strip + 1))


def _advance(b: Builder, call: _Call, row: Value, strip: Value, width: int, is_delta: bool, state: _Strip) -> None:
    fma = b.target.fma
    job = _Scan(call.settings)
    size = job.key_size
    head = strip * width // job.value_size
    key_head = head // job.run % job.key_heads
    q, k = (each[row] + key_head * size for each in (call.q, call.k))
    v = (call.v[row] + strip * width).load(width)
    decay, factor = (gates[head] for gates in call.gates(row))

    if is_delta:
        recalled = [b.variable(v.like(0)) for _ in range(_CHAINS)]
        with b.loop(0, size, _CHAINS) as first:
            for i, total in ((first + chain, total) for chain, total in enumerate(recalled)):
                total.value = fma((state.before + i * state.stride).load(width), k[i], total.value)
        u = (v - (recalled[0].value + recalled[1].value) * decay) * factor
    else:
        u = v * factor

    outputs = [b.variable(v.like(0)) for _ in range(_CHAINS)]
    with b.loop(0, size, _CHAINS) as first:
        for i, total in ((first + chain, total) for chain, total in enumerate(outputs)):
            for line in range(0, width, CACHE_LINE // F32.nbytes):
                (state.ahead + i * state.stride + line).prefetch(level=2)
            new = fma(u, k[i], (state.before + i * state.stride).load(width) * decay)
            state.after[i * state.stride] = new
            total.value = fma(new, q[i], total.value)
    y = outputs[0].value + outputs[1].value
    call.y[row][strip * width] = y if is_delta else fma(v, job.D[head], y)
