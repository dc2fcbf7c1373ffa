"""Looks tokens up in a packed matrix, so that a tied output head needs no second copy."""

from bitmill.kernels.matmul import hadamard
from bitmill.kernels.matmul.floating import dequantized
from bitmill.kernels.matmul.layout import TILE, Layout
from bitmill.kernels.matmul.packed import Packed
from bitmill.kernels.matmul.reader import MatrixPointers, Reader
from bitmill.kernels.matmul.records import MatrixRecord
from bitmill.kernels.rowwise import grouped
from bitmill.kernels.tokens import TokensCall
from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.runtime.places import Buffer, Place
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, F32, I64, Type
from bitmill.simd.values import Value


class _Call(TokensCall):
    y = RowsOf(F32)


class _Table(Record):
    matrix = Field(BYTES)
    scale = Field(F32)


def step(table: Packed, scale: float, tokens: Place, y: Place) -> Step:
    """y is each token's row of the table, times `scale`."""
    assert table.layout.kernel != "lut" and table.order is None
    hadamard_block = table.hadamard.block if table.hadamard else None
    settings = _Table.fill(matrix=table.matrices(), scale=scale)
    return Step(
        jit.native(embed, table.layout, hadamard_block),
        settings,
        _Call.bind(tokens=tokens, y=y),
    )


def embed(b: Builder, layout: Layout, hadamard_block: int | None) -> None:
    def look_up(b: Builder, call: _Call, row: Value) -> None:
        job = _Table(call.settings)
        token = call.token(row).id
        lanes = b.target.lanes
        matrix = MatrixRecord(job.matrix)
        neighbours = b.stack(F32, layout.chunk * lanes)
        weights = MatrixPointers(layout, matrix)
        out = call.y[row]
        with b.loop(0, matrix.inputs.ceil_div(layout.chunk)) as chunk:
            reader = Reader(weights, token // TILE, chunk, layout.chunk)
            for k, vector in enumerate(dequantized(reader, token % TILE // lanes * lanes, lanes)):
                neighbours[k * lanes] = vector
            with b.loop(0, (matrix.inputs - chunk * layout.chunk).min(layout.chunk)) as i:
                out[chunk * layout.chunk + i] = neighbours[i * lanes + token % lanes] * job.scale
        if hadamard_block:
            hadamard.undo(b, matrix, out, hadamard_block)

    call = _Call.parameter(b)
    each_row(b, call, call.rows, MatrixRecord(_Table(call.settings).matrix).inputs * 8, look_up)


class _Ids(Call):
    ids = RowsOf(I64)  # Or of 32 bits.
    rows_of_table = RowsOf(I64)
    gains = RowsOf(F32)


def gather_steps(table: Packed, ids: Place, y: Place) -> list[Step]:
    """Looks up rows for ids that nobody has checked.

    A negative one counts from the end, and one out of range gives zeros.
    """
    rows = Buffer(1, I64)
    gains = Buffer(1)
    resolving = Step(jit.native(resolve, ids.element), _Table.fill(matrix=table.matrices()), [ids, rows, gains])
    return [resolving, step(table, 1, rows, y), grouped.weigh_step(y, gains, y)]


def resolve(b: Builder, element: Type) -> None:
    call = _Ids.parameter(b)
    count = MatrixRecord(_Table(call.settings).matrix).outputs
    with b.loop(0, call.rows) as row:
        id = call.ids[row].view(element)[0].to(I64)
        is_inside = (id >= -count) & (id < count)
        call.rows_of_table[row][0] = is_inside.select((id < 0).select(id + count, id), 0)
        call.gains[row][0] = is_inside.select(b.constant(F32, 1), 0)
