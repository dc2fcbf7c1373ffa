"""RoPE, rotary position embedding. Dimension i of a head rotates with dimension i + half. Any after those stay.

y[i]        = x[i] * cos[i] - x[i + half] * sin[i]
y[i + half] = x[i + half] * cos[i] + x[i] * sin[i]

Interleaved, dimension 2i rotates with dimension 2i + 1.
"""

from bitmill.kernels.vectors import LANES, each_vector
from bitmill.runtime.calls import Call, RowsOf
from bitmill.runtime.places import Place
from bitmill.runtime.rowwise import alone, row_function
from bitmill.runtime.step import RowStep, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32
from bitmill.simd.values import Value


class _Call(Call):
    x = RowsOf(F32)
    rotations = RowsOf(F32)  # The cosines of the row's angles, and then their sines.
    y = RowsOf(F32)


class _Heads(Record):
    head_size = Field()
    half = Field()


def step(head_size: int, x: Place, rotations: Place, y: Place, *, interleaved: bool = False) -> Step:
    """y may take x's place."""
    assert x.width % head_size == 0 and rotations.width <= head_size
    settings = _Heads.fill(head_size=head_size, half=rotations.width // 2)
    operands = _Call.bind(x=x, rotations=rotations, y=y)
    return alone(RowStep(jit.native(rotate, interleaved), settings, operands, [y], x.width // 2, [x, y], head_size))


def rotate(b: Builder, interleaved: bool) -> None:
    with row_function(b, _Call) as (call, row, columns):
        job = _Heads(call.settings)
        angles = (call.rotations[row], call.rotations[row] + job.half)
        with b.loop(*columns, job.head_size) as head:
            rotate_head(b, call.x[row] + head, call.y[row] + head, job.head_size, angles, job.half, interleaved)


def rotate_head(
    b: Builder, x: Value, y: Value, size: Value, angles: tuple[Value, Value], half: Value, interleaved: bool
) -> None:
    cosines, sines = angles
    for i, lanes in each_vector(b, half, 1 if interleaved else LANES):
        first, second = (i * 2, i * 2 + 1) if interleaved else (i, i + half)
        low, high, cos, sin = (at.load(lanes) for at in (x + first, x + second, cosines + i, sines + i))
        y[first] = low * cos - high * sin
        y[second] = high * cos + low * sin
    for i, lanes in each_vector(b, size - half * 2):
        y[half * 2 + i] = (x + half * 2 + i).load(lanes)
