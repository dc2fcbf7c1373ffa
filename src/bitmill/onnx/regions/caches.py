"""Checks a run's KV caches and recurrent states, and carries each one's past over into its present."""

from collections.abc import Callable

from bitmill.kernels.attention.host_cache import Cache
from bitmill.kernels.attention.spots import Inputs, State
from bitmill.onnx.calling import Context
from bitmill.onnx.regions.records import Batch, CachePorts, Fused, StatePorts
from bitmill.runtime.calls import Executor
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, I32, I64
from bitmill.simd.values import Value


def open_caches(b: Builder, context: Context, batch: Batch, positions: Value) -> Value:
    """Returns the bytes that stand-ins need. RoPE's tables hold so many positions.

    A batch whose total length is its own length is a first prompt.
    """
    fused = Fused(batch.fused)
    message = fused.bad_cache
    total, rank, shape = context.input(fused.total_length, message)
    context.fail_if(context.product(shape, rank).ne(1), message)
    total_length = total.view(I32)[0].to(I64)
    batch.last_positions, rank, shape = context.input(fused.last_positions, message)
    context.fail_if(context.product(shape, rank).ne(batch.sequences), message)
    batch.continues = total_length.ne(batch.tokens).to(I64)
    latest = b.variable(0)
    with b.loop(0, batch.sequences) as sequence:
        start, _ = batch.lengths(b, sequence)
        context.fail_if(start < 0, message)
        latest.value = latest.value.max(start)
    context.fail_if(latest.value + batch.tokens > positions, fused.bad_position)

    staging_bytes = b.variable(0)
    with b.loop(0, fused.cache_count) as index:
        ports = CachePorts(fused.caches, index)
        cache = Cache(Inputs(batch.inputs).caches, index)
        cache.past, rank, shape = context.input(ports.past, message)
        context.fail_if(rank.ne(4), message)
        context.fail_if(
            shape[0].ne(batch.sequences) | shape[1].ne(ports.kv_heads) | shape[3].ne(ports.columns), message
        )
        cache.kv_heads = ports.kv_heads
        cache.row_bytes = ports.row_bytes
        cache.window = ports.window
        cache.past_capacity = shape[2]
        keeps_all = cache.window.eq(0)
        cache.capacity = shape[2] = keeps_all.select(shape[2].max(total_length), shape[2])
        overflows = (latest.value > cache.past_capacity) | (latest.value + batch.tokens > cache.capacity)
        context.fail_if(keeps_all.select(overflows, cache.capacity < cache.window), message)
        cache.rows = cache.present = context.output(ports.present, shape, 4)
        cache.is_staged = _must_stage(b, batch, cache)
        with b.when(cache.is_staged.ne(0)):
            cache.capacity += batch.tokens
            staging_bytes.value += _nbytes(batch, cache)
    return staging_bytes.value


def _must_stage(b: Builder, batch: Batch, cache: Cache) -> Value:
    must = b.variable(0)
    with b.when(cache.window.ne(0)), b.loop(0, batch.sequences) as sequence:
        start, stop = batch.lengths(b, sequence)
        first = cache.evicted(stop)
        with b.when((first > (start + 1 - cache.window).max(0)) | (start + batch.tokens - first > cache.capacity)):
            must.value = 1
    return must.value


def _nbytes(batch: Batch, cache: Cache) -> Value:
    return batch.sequences * cache.kv_heads * cache.capacity * cache.row_bytes


def carry_over(b: Builder, batch: Batch, host: Executor, staging: Value) -> None:
    """Most runs of a cache that is shared between its past and its present have nothing to move."""
    count = Fused(batch.fused).cache_count
    used = b.variable(0)
    must_move = b.variable(0)
    with b.loop(0, count) as index:
        cache = Cache(Inputs(batch.inputs).caches, index)
        with b.when(cache.is_staged.ne(0)):
            cache.rows = staging + used.value
            used.value += _nbytes(batch, cache)
        with b.loop(0, batch.sequences) as sequence, b.when(_moves(cache, *batch.lengths(b, sequence))):
            must_move.value = 1
    with b.when(must_move.value.ne(0)):
        host.parallel_for(host.context, _for_each_head(b, _from_past), count, 0, batch.address)


def write_back(b: Builder, batch: Batch, host: Executor) -> None:
    """Fills each present that had a stand-in."""
    host.parallel_for(host.context, _for_each_head(b, _to_present), Fused(batch.fused).cache_count, 0, batch.address)


def _moves(cache: Cache, start: Value, stop: Value) -> Value:
    is_elsewhere = cache.rows.as_integer().ne(cache.past.as_integer())
    return is_elsewhere | cache.first_position(start, stop).ne(cache.evicted(start))


def _for_each_head(outer: Builder, move: Callable[[Builder, Fused, Cache, Value, Value, Value], None]) -> Value:
    """Returns a task for one cache. Heads count through all the sequences."""
    b, address = outer.function()
    batch = Batch.parameter(b)
    cache = Cache(Inputs(batch.inputs).caches, b.parameter(I64))
    with b.loop(0, batch.sequences * cache.kv_heads) as head:
        move(b, Fused(batch.fused), cache, head, *batch.lengths(b, head // cache.kv_heads))
    return address


def _from_past(b: Builder, fused: Fused, cache: Cache, head: Value, start: Value, stop: Value) -> None:
    with b.when(_moves(cache, start, stop)):
        first = cache.first_position(start, stop)
        source = cache.past + (head * cache.past_capacity + first - cache.evicted(start)) * cache.row_bytes
        _fill_head(fused, cache, cache.rows, cache.capacity, head, source, start - first)


def _to_present(b: Builder, fused: Fused, cache: Cache, head: Value, start: Value, stop: Value) -> None:
    with b.when(cache.is_staged.ne(0)):
        first = cache.evicted(stop)
        source = cache.rows + (head * cache.capacity + first - cache.evicted(start)) * cache.row_bytes
        _fill_head(fused, cache, cache.present, cache.past_capacity, head, source, stop - first)


def _fill_head(
    fused: Fused, cache: Cache, rows: Value, capacity: Value, head: Value, source: Value, kept: Value
) -> None:
    """Copies so many rows, and clears the rest."""
    own = rows + head * capacity * cache.row_bytes
    fused.copy(own, source, kept * cache.row_bytes)
    fused.fill_bytes(own + kept * cache.row_bytes, 0, (capacity - kept) * cache.row_bytes)


def open_states(b: Builder, context: Context, batch: Batch) -> None:
    """A sequence's first token reads the past and writes the present, so only a run without tokens must copy."""
    fused = Fused(batch.fused)
    with b.loop(0, fused.state_count) as index:
        ports = StatePorts(fused.states, index)
        state = State(Inputs(batch.inputs).states, index)
        state.past, rank, shape = context.input(ports.past, fused.bad_state)
        context.fail_if(rank.ne(ports.rank + 1) | shape[0].ne(batch.sequences), fused.bad_state)
        with b.loop(0, ports.rank) as axis:
            context.fail_if(shape[axis + 1].ne(ports.shape[axis]), fused.bad_state)
        state.present = context.output(ports.present, shape, rank)
        with b.when(batch.tokens.eq(0)):
            fused.copy(state.present, state.past, context.product(shape, rank) * F32.nbytes)
