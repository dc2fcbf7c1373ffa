"""The native function that ONNX Runtime calls to run a region. It checks every shape and position first."""

from bitmill.kernels.attention.host_cache import Cache
from bitmill.kernels.attention.spots import Inputs, Spot, State
from bitmill.onnx.calling import Context
from bitmill.onnx.regions import caches
from bitmill.onnx.regions.records import ABSENT, MAX_CACHES, Batch, Fused, RegionContext, RegionOutput
from bitmill.onnx.runner import Runner
from bitmill.runtime import nested_pool
from bitmill.runtime.plan import MAX_ROWS, Invocation
from bitmill.simd.builder import Builder
from bitmill.simd.types import I64
from bitmill.simd.values import Value

_MASK_RANK = 4


def compute(b: Builder) -> None:
    fused = Fused.parameter(b)
    b.parameter()
    context = RegionContext(b, fused, b.parameter())
    call = Invocation.with_room(b)
    origin, rank, shape = context.input(fused.origin, fused.misshapen)
    axes = rank - fused.width.min(1)  # Before the last of an output.
    context.fail_if((axes < 0) | (fused.rank.ne(0) & fused.rank.ne(axes + 1)), fused.misshapen)
    context.fail_if(fused.width.ne(0) & shape[axes].ne(fused.width), fused.misshapen)
    rows = context.product(shape, axes)
    has_sequences = fused.rank.ne(0)
    inputs = Inputs.on_stack(
        b,
        caches=b.stack(I64, MAX_CACHES * len(Cache.fields)),
        states=b.stack(I64, MAX_CACHES * len(State.fields)),
        position_ids=0,
    )
    batch = Batch.on_stack(
        b,
        fused=fused.address,
        sequences=has_sequences.select(shape[0], 0),
        tokens=has_sequences.select(shape[1], 0),
        last_positions=0,
        continues=0,
        inputs=inputs.address,
    )
    id_count = b.variable(0)
    with b.when(fused.position_ids.ne(ABSENT)):
        id_count.value = _open_position_ids(b, context, batch)
    positions = b.variable(fused.positions)
    with b.when(fused.cosines.ne(ABSENT)):
        positions.value = positions.value.min(_open_tables(context, fused, inputs))
    with b.when(fused.mask.ne(ABSENT)):
        _open_mask(b, context, batch)
    staging_bytes = b.variable(0)
    with b.when(fused.cache_count > 0):
        staging_bytes.value = caches.open_caches(b, context, batch, positions.value)
    caches.open_states(b, context, batch)
    with b.loop(0, fused.output_count) as position:
        output = RegionOutput(fused.outputs, position)
        shape[axes] = output.width
        call.arguments[position + 2] = context.output(output.index, shape, axes + 1)

    runner = Runner(fused.runner)
    host = context.executor(runner.threads)
    # An encoder's plan cannot be cut within a sequence, so it is given a few whole ones at a time.
    length = batch.tokens.max(1)
    at_once = fused.encoder_heads.eq(0).select(rows, (length.like(MAX_ROWS) // length).max(1) * length).max(1)
    spot_bytes = batch.sequences * batch.tokens * Spot.size()
    memory = runner.prepare(context, call, rows.min(at_once), spot_bytes + staging_bytes.value)
    caches.carry_over(b, batch, host, memory + spot_bytes)
    _fill_spots(b, batch, memory, id_count.value)
    call.arguments[0] = memory
    call.arguments[1] = origin
    with b.loop(0, rows, at_once) as first:
        call.first_row = first
        call.stop_row = rows.min(first + at_once)
        nested_pool.run(b, host, runner.run_program, call, fused.yield_core)
    with b.when(staging_bytes.value > 0):
        caches.write_back(b, batch, host)
    runner.free(memory)


def _fill_spots(b: Builder, batch: Batch, spots: Value, id_count: Value) -> None:
    with b.loop(0, batch.sequences) as sequence, b.loop(0, batch.tokens) as token:
        row = sequence * batch.tokens + token
        spot = Spot(spots, row)
        spot.start, spot.stop = batch.lengths(b, sequence)
        spot.position = spot.start + token
        spot.row = row
        spot.sequence = sequence
        spot.inputs = batch.inputs
        with b.when(id_count > 0):
            spot.given_position = _given_position(batch, id_count, row)


def _given_position(batch: Batch, id_count: Value, row: Value) -> Value:
    """One id stands for itself and those that follow."""
    is_offset = id_count.eq(1)
    return Inputs(batch.inputs).position_ids[is_offset.select(0, row)] + is_offset.select(row % batch.tokens, 0)


def _open_position_ids(b: Builder, context: Context, batch: Batch) -> Value:
    """Returns their number."""
    fused = Fused(batch.fused)
    inputs = Inputs(batch.inputs)
    inputs.position_ids, rank, shape = context.input(fused.position_ids, fused.bad_position)
    inputs.axis_stride = batch.sequences * batch.tokens
    needed = inputs.axis_stride * fused.position_axes
    count = context.product(shape, rank)
    context.fail_if(count.ne(needed) & (count.ne(1) | fused.position_axes.ne(1)), fused.bad_position)
    with b.loop(0, needed) as index:
        position = _given_position(batch, count, index)
        context.fail_if((position < 0) | (position >= fused.given_positions), fused.bad_position)
    return count


def _open_tables(context: Context, fused: Fused, inputs: Inputs) -> Value:
    """Returns how many positions they hold."""
    inputs.cosines, rank, shape = context.input(fused.cosines, fused.bad_position)
    inputs.sines, other_rank, other = context.input(fused.sines, fused.bad_position)
    context.fail_if(rank.ne(2) | other_rank.ne(2), fused.bad_position)
    context.fail_if(shape[1].ne(other[1]) | (shape[1] > fused.max_pairs), fused.bad_position)
    inputs.pairs = shape[1]
    return shape[0].min(other[0])


def _open_mask(b: Builder, context: Context, batch: Batch) -> None:
    """It is broadcast to the scores."""
    fused = Fused(batch.fused)
    inputs = Inputs(batch.inputs)
    inputs.mask, rank, shape = context.input(fused.mask, fused.bad_mask)
    inputs.mask_strides = b.stack(I64, _MASK_RANK)
    context.fail_if(rank > _MASK_RANK, fused.bad_mask)
    stride = rank.like(1)
    for from_end, needed in enumerate((batch.tokens, batch.tokens, fused.encoder_heads, batch.sequences), 1):
        size = (rank >= from_end).select(shape[(rank - from_end).max(0)], 1)
        context.fail_if(size.ne(1) & size.ne(needed), fused.bad_mask)
        inputs.mask_strides[_MASK_RANK - from_end] = size.eq(1).select(0, stride)
        stride *= size
