"""The step of a layer in which each head has a matrix of its own: y[head] = x[head] @ weights[head].T"""

from bitmill.kernels.matmul.packed import Packed
from bitmill.kernels.matmul.records import MatrixRecord, Product
from bitmill.runtime.calls import Call, RowsOf, parallel
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, F32


class _Call(Call):
    x = RowsOf(F32)
    y = RowsOf(F32)


class _Heads(Record):
    count = Field()
    matrices = Field(BYTES)
    packed_x_bytes = Field()


def step(stack: Packed, x: Place, y: Place) -> Step:
    heads = len(stack)
    assert (x.width, y.width) == (heads * stack.inputs, heads * stack.outputs)
    return Step(
        jit.native(project_heads),
        _Heads.fill(count=heads, matrices=stack.matrices(), packed_x_bytes=stack.packed_x_bytes),
        _Call.bind(x=x, y=y),
        scratch_per_row=heads * stack.packed_x_bytes,
        work_per_row=heads * stack.work_per_row,
        streamed=(stack.codes.ctypes.data, stack.codes.nbytes),
    )


def project_heads(b: Builder) -> None:
    call = _Call.parameter(b)
    with parallel(b, call, _Heads(call.settings).count, is_last=True) as (b, call, head, _):
        job = _Heads(call.settings)
        matrix = MatrixRecord(job.matrices, head)
        packed_x = call.scratch + head * call.rows * job.packed_x_bytes
        with b.loop(0, call.rows) as row:
            matrix.pack_x(matrix.address, call.x[row] + head * matrix.inputs, packed_x + row * job.packed_x_bytes)
        product = Product.on_stack(
            b,
            matrix=matrix.address,
            first_tile=0,
            stop_tile=matrix.tiles,
            packed_x=packed_x,
            packed_x_stride=job.packed_x_bytes,
            row_list=0,
            rows=call.rows,
            output=call.y[0] + head * matrix.outputs,
            output_stride=call.y.stride,
        )
        matrix.multiply(product.address)
