"""Adds to each row a learned vector for its token's position, or for its type."""

from bitmill.kernels.tokens import TokensCall
from bitmill.kernels.vectors import each_vector
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import RowsOf
from bitmill.runtime.places import Place
from bitmill.runtime.rowwise import alone, row_function
from bitmill.runtime.step import RowStep, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS


class _Call(TokensCall):
    x = RowsOf(F32)
    y = RowsOf(F32)


class _Table(Record):
    table = Field(FLOATS)
    last = Field()
    length = Field()


def step(table: Floats, field: str, tokens: Place, x: Place, y: Place) -> Step:
    """`field` is that of `Token` which picks the table's row. Past its end, the last one serves."""
    assert table.shape[1] == x.width
    settings = _Table.fill(table=table, last=len(table) - 1, length=x.width)
    return alone(RowStep(jit.native(mark, field), settings, _Call.bind(tokens=tokens, x=x, y=y), [y], x.width // 2))


def mark(b: Builder, field: str) -> None:
    with row_function(b, _Call) as (call, row, _):
        job = _Table(call.settings)
        learned = job.table + getattr(call.token(row), field).min(job.last) * job.length
        x = call.x[row]
        y = call.y[row]
        for i, lanes in each_vector(b, job.length):
            y[i] = (x + i).load(lanes) + (learned + i).load(lanes)
