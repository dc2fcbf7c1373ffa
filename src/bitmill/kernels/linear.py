"""The step of a dense layer: prepare the rows, then multiply in tasks.

A task is some tiles times some rows. K is never split, so no result depends on the split.
"""

from bitmill import jit
from bitmill.kernels.packed import Packed
from bitmill.kernels.records import Matrix, Product
from bitmill.runtime.calls import Call, each_row, parallel, share
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32
from bitmill.simd.values import Value

# A task's weights are read again for every few rows, so they should stay in the second-level cache.
_CACHED_BYTES = 256 << 10
_STREAMED_BYTES = 2 << 20  # With few rows they are read once, and longer runs stream better.
_FEW_ROWS = 4
_SMALLEST_TASK = 24 << 10  # Bytes of weights times rows. Less is not worth another thread's time.
_FEWEST_ROWS = 48


def step(packed: Packed) -> Step:
    """Operands: x and y, as float32."""
    return Step(
        jit.native(_linear),
        Matrix.fill_array(packed.matrices()),
        scratch_per_row=packed.prepared_bytes,
        work_per_row=packed.outputs * packed.inputs,
    )


def column_parts(matrix: Matrix, rows: Value, threads: Value) -> Value:
    """Into how many tasks to cut a matrix's tiles."""
    nbytes = matrix.tiles * matrix.tile_bytes
    helpful_threads = (nbytes * rows // _SMALLEST_TASK).min(threads).max(1)
    per_task = (rows <= _FEW_ROWS).select(_STREAMED_BYTES, _CACHED_BYTES)
    return (nbytes.ceil_div(per_task * helpful_threads) * helpful_threads).min(matrix.tiles).max(1)


def _linear(b: Builder) -> None:
    call = Call.parameter(b)
    matrix = Matrix(call.settings)
    each_row(b, call, call.rows, matrix.inputs, _prepare_row)

    across = column_parts(matrix, call.rows, call.threads)
    down = ((call.threads - 1) * 8).ceil_div(across).min(call.rows // _FEWEST_ROWS).max(1)
    with parallel(b, call, across * down, across, down) as (b, call, index, (across, down)):
        matrix = Matrix(call.settings)
        first_tile, stop_tile = share(matrix.tiles, index % across, across)
        first_row, stop_row = share(call.rows, index // across, down)
        product = Product.on_stack(
            b,
            matrix=matrix.address,
            first_tile=first_tile,
            stop_tile=stop_tile,
            prepared=call.scratch + first_row * matrix.prepared_bytes,
            prepared_stride=matrix.prepared_bytes,
            row_list=0,
            rows=stop_row - first_row,
            output=call.operand(1).view(F32) + first_row * matrix.outputs,
            output_stride=matrix.outputs,
        )
        matrix.multiply(product.address)


def _prepare_row(b: Builder, call: Call, row: Value) -> None:
    matrix = Matrix(call.settings)
    x = call.operand(0).view(F32) + row * matrix.inputs
    matrix.prepare(matrix.address, x, call.scratch + row * matrix.prepared_bytes)
