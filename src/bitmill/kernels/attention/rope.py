"""Rotary position embedding. Dimension i of a head turns with dimension i + half. Any after those stay.

y[i]        = x[i] * cos[i] - x[i + half] * sin[i]
y[i + half] = x[i + half] * cos[i] + x[i] * sin[i]
"""

from bitmill import jit
from bitmill.kernels.vectors import each_vector
from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.runtime.places import Place
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32
from bitmill.simd.values import Value


class _Call(Call):
    x = RowsOf(F32)
    rotations = RowsOf(F32)  # The cosines of the row's angles, and then their sines.
    y = RowsOf(F32)


class _Heads(Record):
    length = Field()
    head_size = Field()
    half = Field()


def step(head_size: int, x: Place, rotations: Place, y: Place) -> Step:
    """y may take x's place."""
    assert x.width % head_size == 0 and rotations.width <= head_size
    settings = _Heads.fill(length=x.width, head_size=head_size, half=rotations.width // 2)
    return Step(jit.native(rotate), settings, _Call.bind(x=x, rotations=rotations, y=y))


def rotate(b: Builder) -> None:
    call = _Call.parameter(b)
    each_row(b, call, call.rows, _Heads(call.settings).length // 2, _rotate_row)


def _rotate_row(b: Builder, call: _Call, row: Value) -> None:
    job = _Heads(call.settings)
    half = job.half
    cosines = call.rotations[row]
    with b.loop(0, job.length, job.head_size) as head:
        x = call.x[row] + head
        y = call.y[row] + head
        for i, lanes in each_vector(b, half):
            low, high, cos, sin = ((start + i).load(lanes) for start in (x, x + half, cosines, cosines + half))
            y[i] = low * cos - high * sin
            y[i + half] = high * cos + low * sin
        for i, lanes in each_vector(b, job.head_size - half * 2):
            y[half * 2 + i] = (x + half * 2 + i).load(lanes)
