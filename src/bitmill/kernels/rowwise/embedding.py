"""Looks tokens up in a packed matrix, so that a tied output head needs no second copy."""

from bitmill import jit
from bitmill.kernels.matmul.floating import dequantized
from bitmill.kernels.matmul.layout import CHUNK, TILE, Layout
from bitmill.kernels.matmul.packed import Packed
from bitmill.kernels.matmul.reader import Reader, Weights
from bitmill.kernels.matmul.records import Matrix
from bitmill.runtime.calls import Call, each_row
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, F32, I64
from bitmill.simd.values import Value


class Token(Record):
    id = Field()
    position = Field()
    overflowed = Field()  # Set if one of its keys or values is beyond float16.


class _Table(Record):
    matrix = Field(BYTES)
    scale = Field(F32)


def step(table: Packed, scale: float) -> Step:
    """Operands: each row's `Token`, and its row of the table times `scale`."""
    assert table.layout.kernel != "lut" and table.order is None
    return Step(jit.native(embed, table.layout), _Table.fill(matrix=Matrix.fill_array(table.matrices()), scale=scale))


def embed(b: Builder, layout: Layout) -> None:
    def look_up(b: Builder, call: Call, row: Value) -> None:
        job, token, lanes = _Table(call.settings), Token(call.operand(0), row).id.to(I64), b.target.lanes
        matrix, neighbours = Matrix(job.matrix), b.stack(F32, CHUNK * lanes)
        weights, out = Weights(layout, matrix), call.operand(1).view(F32) + row * matrix.inputs
        with b.loop(0, matrix.inputs.ceil_div(CHUNK)) as chunk:
            reader = Reader(weights, token // TILE, chunk, CHUNK)
            for k, vector in enumerate(dequantized(reader, token % TILE // lanes * lanes, lanes)):
                neighbours[k * lanes] = vector
            with b.loop(0, (matrix.inputs - chunk * CHUNK).min(CHUNK)) as i:
                out[chunk * CHUNK + i] = neighbours[i * lanes + token % lanes] * job.scale

    call = Call.parameter(b)
    each_row(b, call, call.rows, Matrix(_Table(call.settings).matrix).inputs * 8, look_up)
