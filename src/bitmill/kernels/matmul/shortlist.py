"""The step of a drafter's head: only the listed tiles of the matrix are multiplied. All other outputs are -inf."""

import math

from bitmill.kernels.matmul import shares
from bitmill.kernels.matmul.packed import Packed
from bitmill.kernels.matmul.records import MatrixRecord, Product
from bitmill.kernels.matmul.shared_input import InputCall, SharedInput, pack_x_rows, shared_input
from bitmill.kernels.vectors import each_vector
from bitmill.runtime.calls import RowsOf, parallel, share
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, I32, I64

_TASKS_PER_THREAD = 4  # Tiles that stand alone take longer than those in a run.


class _Call(InputCall):
    tiles = RowsOf(I32)  # Their number, and then each of them.
    y = RowsOf(F32)


def step(matrix: Packed, tiles: Place, y: Place, x: Place) -> Step:
    """It takes one row."""
    settings, packed_x_bytes = shared_input([matrix])
    return Step(jit.native(project_some), settings, _Call.bind(x=x, tiles=tiles, y=y), packed_x_bytes, prologue=())


def project_some(b: Builder) -> None:
    call = _Call.parameter(b)
    shared = SharedInput(call.settings)
    matrix = MatrixRecord(shared.matrices)
    pack_x_rows(b, call, shared)
    y = call.y[0]
    for i, lanes in each_vector(b, matrix.outputs):
        y[i] = b.constant(F32[lanes], -math.inf)
    count = call.tiles[0][0].to(I64)
    tasks = shares.column_parts(count, count * matrix.tile_bytes, call.rows, call.threads * _TASKS_PER_THREAD)
    with parallel(b, call, tasks, count, tasks) as (b, call, task, (count, tasks)):
        matrix = MatrixRecord(SharedInput(call.settings).matrices)
        tiles = call.tiles[0] + 1
        product = Product.on_stack(
            b, matrix=matrix.address, packed_x=call.scratch, packed_x_stride=0, row_list=0, rows=1, output_stride=0
        )
        product.output = call.y[0]
        first, stop = share(count, task, tasks)
        run_start = b.variable(first)
        with b.loop(first, stop) as index, b.when(tiles[(index + 1).min(stop - 1)].ne(tiles[index] + 1)):
            product.first_tile = tiles[run_start.value].to(I64)
            product.stop_tile = tiles[index].to(I64) + 1
            matrix.multiply(product.address)
            run_start.value = index + 1
