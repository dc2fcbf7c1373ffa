"""The step of a dense layer: pack the rows, then multiply in tasks.

A task is some tiles times some rows, and then the epilogue of those columns. Matrices that share an epilogue, such as
gate and up, form a group, and a task takes the same tiles of each.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from bitmill.kernels.matmul import shares
from bitmill.kernels.matmul.layout import TILE
from bitmill.kernels.matmul.packed import Packed
from bitmill.kernels.matmul.records import MatrixRecord, Product
from bitmill.kernels.matmul.shared_input import InputCall, SharedInput, pack_x_rows, shared_input
from bitmill.runtime.calls import RowsOf, parallel, parallel_runs, share
from bitmill.runtime.places import Place, split
from bitmill.runtime.rowwise import Chain, Range
from bitmill.runtime.step import Epilogue, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32
from bitmill.simd.values import Value

_MIN_ROWS = 48  # Of a task, where rows are cut.
_TASKS_PER_THREAD = 8  # With many rows.
_UNITS_PER_THREAD = 4  # With fewer, keeping an epilogue's columns together would leave threads idle,
_BARRIER_BYTES = 64 << 10  # unless they are no more than a thread multiplies in the time of a barrier.


class _Call(InputCall):
    y = RowsOf(F32)


class _Grid(Record):
    """The tasks of one NUMA node."""

    tiles = Field()  # Of all the matrices.
    column_cuts = Field()
    row_cuts = Field()
    is_tapered = Field()
    is_fused = Field()  # Whether the tasks run the epilogues. Otherwise those are a job of their own.


class _Group(NamedTuple):
    epilogue: Chain
    first: Value  # The index of its first matrix.
    tiles: Value  # Of each matrix.
    tile_bytes: Value  # Of a tile of each.
    unit: Value  # The fewest tiles that the epilogue can take.


def step(matrices: Sequence[Packed], x: Place, y: Place) -> Step:
    """The outputs of several matrices lie side by side in y."""
    settings, packed_x_bytes = shared_input(matrices)
    # The arena and the model cache keep them end to end.
    streamed = (matrices[0].codes.ctypes.data, sum(each.nbytes for each in matrices[:-1]) + matrices[-1].codes.nbytes)
    return Step(
        jit.native(project),
        settings,
        _Call.bind(x=x, y=y),
        packed_x_bytes,
        work_per_row=sum(matrix.work_per_row for matrix in matrices),
        streamed=streamed,
        prologue=(),
        epilogues=[Epilogue([columns]) for columns in split(y, [matrix.outputs for matrix in matrices])],
    )


def project(b: Builder) -> None:
    call = _Call.parameter(b)
    pack_x_rows(b, call, SharedInput(call.settings))
    grid = _plan_grid(b, call)
    tasks = call.nodes * grid.column_cuts * grid.row_cuts
    with parallel(b, call, tasks, grid.address, is_last=True) as (task, own, index, (address,)):
        _run_task(task, own, _Grid(address), index)
    with b.when(grid.is_fused.eq(0)):
        _run_epilogues(b, call, grid)


@contextmanager
def _each_group(b: Builder, call: _Call) -> Iterator[_Group]:
    shared = SharedInput(call.settings)
    index = b.variable(0)
    first = b.variable(0)
    with b.forever() as groups:
        groups.leave_if(first.value >= shared.count)
        epilogue = Chain(call.epilogues, index.value)
        matrix = MatrixRecord(shared.matrices, first.value)
        unit = epilogue.unit // (epilogue.unit & -epilogue.unit).min(TILE)  # Their least common multiple, in tiles.
        yield _Group(epilogue, first.value, matrix.tiles, matrix.tile_bytes * epilogue.outputs, unit)
        index.value += 1
        first.value += epilogue.outputs


def _plan_grid(b: Builder, call: _Call) -> _Grid:
    """Columns are cut first, since each part of the rows unpacks its weights again."""
    tiles, nbytes, unit_bytes = (b.variable(0) for _ in range(3))
    with _each_group(b, call) as group:
        tiles.value += group.tiles * group.epilogue.outputs
        nbytes.value += group.tiles * group.tile_bytes
        unit_bytes.value = unit_bytes.value.max((group.unit > 1).select(group.unit * group.tile_bytes, 0))
    is_fine = unit_bytes.value * call.threads * _UNITS_PER_THREAD <= nbytes.value
    is_quick = unit_bytes.value * call.rows <= _BARRIER_BYTES
    # Many rows go faster whole, than as narrow strips.
    is_fused = (is_fine | is_quick | call.threads.eq(1)) & (call.rows < _MIN_ROWS)
    units = b.variable(0)
    with _each_group(b, call) as group:
        units.value += group.tiles.ceil_div(shares.whole_panels(call, is_fused.select(group.unit, 1)))

    threads = call.threads // call.nodes
    max_cuts = units.value.ceil_div(call.nodes).max(1)
    wanted_tasks = (call.threads > 1).select(threads * _TASKS_PER_THREAD, 1)
    by_size = shares.column_parts(max_cuts, nbytes.value // call.nodes, call.rows, threads)
    column_cuts = (call.rows >= _MIN_ROWS).select(by_size.max(wanted_tasks).min(max_cuts), by_size)
    is_tapered = shares.is_tapered(call, nbytes.value)
    return _Grid.on_stack(
        b,
        tiles=tiles.value,
        column_cuts=is_tapered.select(shares.tapered_tasks(call), column_cuts),
        row_cuts=(wanted_tasks // column_cuts).min(call.rows // _MIN_ROWS).max(1),
        is_tapered=is_tapered.select(1, 0),
        is_fused=is_fused.select(1, 0),
    )


def _run_task(b: Builder, call: _Call, grid: _Grid, task: Value) -> None:
    cuts = grid.column_cuts
    node = task // (cuts * grid.row_cuts)
    rows = share(call.rows, task // cuts % grid.row_cuts, grid.row_cuts)
    bounds = shares.share_of_node(call, grid.tiles, task % cuts, cuts, grid.is_tapered.ne(0))
    is_fused = grid.is_fused.ne(0)
    earlier_tiles = b.variable(0)
    output = b.variable(call.y[rows[0]])
    with _each_group(b, call) as group:
        count = group.epilogue.outputs
        unit = shares.whole_panels(call, is_fused.select(group.unit, 1))
        first, stop = (_tile_at(call, group, node, bound - earlier_tiles.value, unit) for bound in bounds)
        with b.loop(group.first, group.first + count) as index:
            matrix = MatrixRecord(SharedInput(call.settings).matrices, index)
            with b.when(first < stop):
                _multiply(b, call, matrix, (first, stop), rows, output.value)
            output.value += matrix.outputs
        with b.when(is_fused & (first < stop)):
            group.epilogue.run(b, call, rows, (first * TILE, stop * TILE))
        earlier_tiles.value += group.tiles * count


def _tile_at(call: _Call, group: _Group, node: Value, bound: Value, unit: Value) -> Value:
    """From a bound that counts through all of a group's tiles, to the nearest whole unit in the node's part of them."""
    count = group.epilogue.outputs
    total = group.tiles * count
    position = node * total + bound.max(0).min(total)
    step = call.nodes * count * unit
    nearest = ((position + step // 2) // step * unit).min(group.tiles)
    return position.eq(call.nodes * total).select(group.tiles, nearest)


def _multiply(b: Builder, call: _Call, matrix: MatrixRecord, tiles: Range, rows: Range, output: Value) -> None:
    shared = SharedInput(call.settings)
    product = Product.on_stack(
        b,
        matrix=matrix.address,
        first_tile=tiles[0],
        stop_tile=tiles[1],
        packed_x=call.scratch + (rows[0] * shared.packed_x_bytes + matrix.packed_x_offset),
        packed_x_stride=shared.packed_x_bytes,
        row_list=0,
        rows=rows[1] - rows[0],
        output=output,
        output_stride=call.y.stride,
    )
    matrix.multiply(product.address)


def _run_epilogues(b: Builder, call: _Call, grid: _Grid) -> None:
    """Runs all the epilogues in one job, whose work is counted by row and then through the tiles."""
    cost = b.variable(0)
    with _each_group(b, call) as group:
        cost.value += group.epilogue.cost
    tiles = grid.tiles
    with parallel_runs(b, call, call.rows * tiles, cost.value // tiles, tiles) as (b, call, bounds, (tiles,)):
        with b.loop(bounds[0] // tiles, bounds[1].ceil_div(tiles)) as row:
            earlier_tiles = b.variable(row * tiles)
            with _each_group(b, call) as group:
                count = group.epilogue.outputs
                own = ((bound - earlier_tiles.value).max(0).ceil_div(count * group.unit) for bound in bounds)
                first, stop = ((each * group.unit).min(group.tiles) for each in own)
                with b.when(first < stop):
                    group.epilogue.run(b, call, (row, row + 1), (first * TILE, stop * TILE))
                earlier_tiles.value += group.tiles * count
