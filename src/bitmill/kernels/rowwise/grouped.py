"""Steps that treat a row as equal groups of columns, such as heads."""

from bitmill.kernels.vectors import dot_product, each_vector
from bitmill.runtime.calls import Call, RowsOf
from bitmill.runtime.places import Place
from bitmill.runtime.rowwise import alone, row_function
from bitmill.runtime.step import RowStep, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32


class _Groups(Record):
    count = Field()
    columns = Field()  # Of a group in x, or of its part that is taken.
    stride = Field()  # These two place the narrower's group in the wider.
    offset = Field()


class _Copy(Call):
    x = RowsOf(F32)
    y = RowsOf(F32)


class _Pair(_Copy):
    other = RowsOf(F32)


def copy_step(groups: int, offset: int, x: Place, y: Place) -> Step:
    """Each group of x goes into the same group of y, from its column `offset` on."""
    assert offset + x.width // groups <= y.width // groups
    settings = _Groups.fill(count=groups, columns=x.width // groups, stride=y.width // groups, offset=offset)
    return alone(RowStep(jit.native(copy, False), settings, _Copy.bind(x=x, y=y), [y], x.width // 2))


def take_step(groups: int, offset: int, x: Place, y: Place) -> Step:
    """Each group of y is the same group of x, from its column `offset` on."""
    assert offset + y.width // groups <= x.width // groups
    settings = _Groups.fill(count=groups, columns=y.width // groups, stride=x.width // groups, offset=offset)
    return alone(RowStep(jit.native(copy, True), settings, _Copy.bind(x=x, y=y), [y], y.width // 2))


def copy(b: Builder, from_wider: bool) -> None:
    with row_function(b, _Copy) as (call, row, _):
        job = _Groups(call.settings)
        with b.loop(0, job.count) as group:
            in_narrower = group * job.columns
            in_wider = group * job.stride + job.offset
            x = call.x[row] + (in_wider if from_wider else in_narrower)
            y = call.y[row] + (in_narrower if from_wider else in_wider)
            for i, lanes in each_vector(b, job.columns):
                y[i] = (x + i).load(lanes)


def weigh_step(x: Place, gains: Place, y: Place) -> Step:
    """Each group of x times its own column of `gains`. y may take x's place."""
    assert x.width % gains.width == 0
    settings = _Groups.fill(count=gains.width, columns=x.width // gains.width)
    return alone(RowStep(jit.native(weigh), settings, _Pair.bind(x=x, other=gains, y=y), [y], x.width // 2))


def weigh(b: Builder) -> None:
    with row_function(b, _Pair) as (call, row, _):
        job = _Groups(call.settings)
        with b.loop(0, job.count) as group:
            x = call.x[row] + group * job.columns
            y = call.y[row] + group * job.columns
            gain = call.other[row][group]
            for i, lanes in each_vector(b, job.columns):
                y[i] = (x + i).load(lanes) * gain


def dot_step(x: Place, other: Place, y: Place) -> Step:
    """y has a column for each group: its dot product in x and in `other`."""
    assert x.width == other.width and x.width % y.width == 0
    settings = _Groups.fill(count=y.width, columns=x.width // y.width)
    return alone(RowStep(jit.native(dot), settings, _Pair.bind(x=x, other=other, y=y), [y], x.width // 2))


def dot(b: Builder) -> None:
    with row_function(b, _Pair) as (call, row, _):
        job = _Groups(call.settings)
        with b.loop(0, job.count) as group:
            first = group * job.columns
            call.y[row][group] = dot_product(b, call.x[row] + first, call.other[row] + first, job.columns)
