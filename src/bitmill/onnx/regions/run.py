"""The native function that ONNX Runtime calls to run a region. It checks every shape and position first."""

from bitmill.kernels.attention.dense import Cache, Spot
from bitmill.onnx.calling import Context
from bitmill.onnx.runner import Runner
from bitmill.runtime import nested_pool
from bitmill.runtime.calls import Executor
from bitmill.runtime.plan import Invocation
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, F32, I32, I64
from bitmill.simd.values import Operand, Value

MAX_CACHES = 2048  # Keys and values count apart.
ABSENT = -1


class Fused(Record):
    """A fused node's plan takes a `Spot` for each row, the origin, and then each of `outputs`."""

    # These four are an OrtNodeComputeInfo.
    version = Field()
    create_state = Field(BYTES)
    compute = Field(BYTES)
    release_state = Field(BYTES)

    api = Field(BYTES.pointer)
    input_ports = Field(BYTES)  # Arrays of `Port`.
    input_count = Field()
    output_ports = Field(BYTES)
    output_port_count = Field()
    origin = Field()  # This and the next three are numbers of inputs.
    last_positions = Field()
    total_length = Field()
    position_ids = Field()
    width = Field()  # Of the origin's rows, or 0 if it is token ids.
    rank = Field()  # That it must have, or 0.
    positions = Field()  # That RoPE's tables hold.
    given_positions = Field()
    outputs = Field(BYTES)
    output_count = Field()
    caches = Field(BYTES)
    cache_count = Field()

    runner = Field(BYTES)
    copy = Field(BYTES)
    fill_bytes = Field(BYTES)
    yield_core = Field(BYTES)
    # Messages.
    misshapen = Field(BYTES)
    bad_cache = Field(BYTES)
    bad_position = Field(BYTES)


class Port(Record):
    """Where the node that runs has one of the inputs or outputs that the region was made with."""

    number = Field()


class _Context(Context):
    def __init__(self, b: Builder, fused: Fused, context: Value) -> None:
        super().__init__(b, fused.api, context)
        self._fused = fused

    def input(self, index: Operand, misshapen: Value) -> tuple[Value, Value, Value]:
        return super().input(Port(self._fused.input_ports, index).number, misshapen)

    def output(self, index: Operand, shape: Value, rank: Operand) -> Value:
        return super().output(Port(self._fused.output_ports, index).number, shape, rank)


class RegionOutput(Record):
    index = Field()
    width = Field()


class CachePorts(Record):
    past = Field()
    present = Field()
    kv_heads = Field()
    head_size = Field()


class _Batch(Record):
    fused = Field(BYTES)
    sequences = Field()
    tokens = Field()  # Of each.
    last_positions = Field(I32.pointer)  # Null if all start at 0.
    position_ids = Field(I64.pointer)
    id_count = Field()  # One stands for itself and those that follow.
    caches = Field(BYTES)

    def start(self, b: Builder, sequence: Value) -> Value:
        """Returns how many positions the sequence has from before."""
        start = b.variable(0)
        with b.when(self.last_positions.ne(0)):
            start.value = self.last_positions[sequence].to(I64) + 1 - self.tokens
        return start.value

    def given_position(self, b: Builder, row: Value) -> Value:
        position = b.variable(0)
        with b.when(self.position_ids.ne(0)):
            is_offset = self.id_count.eq(1)
            position.value = self.position_ids[is_offset.select(0, row)] + is_offset.select(row % self.tokens, 0)
        return position.value


def compute(b: Builder) -> None:
    fused = Fused.parameter(b)
    b.parameter()
    context = _Context(b, fused, b.parameter())
    call = Invocation.with_room(b)
    origin, rank, shape = context.input(fused.origin, fused.misshapen)
    axes = rank - fused.width.min(1)  # Before the last of an output.
    context.fail_if((axes < 0) | (fused.rank.ne(0) & fused.rank.ne(axes + 1)), fused.misshapen)
    context.fail_if(fused.width.ne(0) & shape[axes].ne(fused.width), fused.misshapen)
    rows = context.product(shape, axes)
    has_sequences = fused.rank.ne(0)
    batch = _Batch.on_stack(
        b,
        fused=fused.address,
        sequences=has_sequences.select(shape[0], 0),
        tokens=has_sequences.select(shape[1], 0),
        last_positions=0,
        position_ids=0,
        caches=b.stack(I64, MAX_CACHES * len(Cache.fields)),
    )
    runner = Runner(fused.runner)
    host = context.executor(runner.threads)
    with b.when(fused.position_ids.ne(ABSENT)):
        _check_position_ids(b, context, fused, batch, rows)
    with b.when(fused.cache_count > 0):
        _open_caches(b, context, fused, batch, host)
    with b.loop(0, fused.output_count) as position:
        output = RegionOutput(fused.outputs, position)
        shape[axes] = output.width
        call.arguments[position + 2] = context.output(output.index, shape, axes + 1)

    memory = runner.prepare(context, call, rows, batch.sequences * batch.tokens * Spot.size())
    with b.loop(0, batch.sequences) as sequence, b.loop(0, batch.tokens) as token:
        row = sequence * batch.tokens + token
        spot = Spot(memory, row)
        spot.position = batch.start(b, sequence) + token
        spot.given_position = batch.given_position(b, row)
        spot.sequence = sequence
        spot.caches = batch.caches
    call.arguments[0] = memory
    call.arguments[1] = origin
    nested_pool.run(b, host, runner.run_program, call, fused.yield_core)
    runner.free(memory)


def _check_position_ids(b: Builder, context: Context, fused: Fused, batch: _Batch, rows: Value) -> None:
    ids, rank, shape = context.input(fused.position_ids, fused.bad_position)
    batch.position_ids = ids
    batch.id_count = context.product(shape, rank)
    context.fail_if(batch.id_count.ne(1) & batch.id_count.ne(rows), fused.bad_position)
    with b.loop(0, rows) as row:
        position = batch.given_position(b, row)
        context.fail_if((position < 0) | (position >= fused.given_positions), fused.bad_position)


def _open_caches(b: Builder, context: Context, fused: Fused, batch: _Batch, host: Executor) -> None:
    """A batch whose total length is its own length is a first prompt, which may be padded at its end."""
    message = fused.bad_cache
    total, rank, shape = context.input(fused.total_length, message)
    context.fail_if(context.product(shape, rank).ne(1), message)
    total_length = total.view(I32)[0].to(I64)
    last_positions, rank, shape = context.input(fused.last_positions, message)
    context.fail_if(context.product(shape, rank).ne(batch.sequences), message)
    with b.when(total_length.ne(batch.tokens)):
        batch.last_positions = last_positions
    latest = b.variable(0)
    with b.loop(0, batch.sequences) as sequence:
        start = batch.start(b, sequence)
        context.fail_if(start < 0, message)
        latest.value = latest.value.max(start)
    context.fail_if(latest.value + batch.tokens > fused.positions, fused.bad_position)

    is_shared = b.variable(1)
    with b.loop(0, fused.cache_count) as index:
        ports = CachePorts(fused.caches, index)
        past, rank, shape = context.input(ports.past, message)
        context.fail_if(rank.ne(4), message)
        context.fail_if(
            shape[0].ne(batch.sequences) | shape[1].ne(ports.kv_heads) | shape[3].ne(ports.head_size), message
        )
        cache = Cache(batch.caches, index)
        cache.past = past
        cache.past_capacity = shape[2]
        cache.capacity = shape[2] = shape[2].max(total_length)
        cache.kv_heads = ports.kv_heads
        cache.head_size = ports.head_size
        context.fail_if((latest.value > cache.past_capacity) | (latest.value + batch.tokens > cache.capacity), message)
        cache.floats = context.output(ports.present, shape, 4)
        with b.when(cache.floats.as_integer().ne(past.as_integer())):
            is_shared.value = 0
    with b.when(is_shared.value.eq(0)):
        host.parallel_for(host.context, _carry_over(b), fused.cache_count, 0, batch.address)


def _carry_over(outer: Builder) -> Value:
    """Copies a cache's past into its present, and clears the rest."""
    b, address = outer.function()
    batch = _Batch.parameter(b)
    cache = Cache(batch.caches, b.parameter(I64))
    fused = Fused(batch.fused)
    with b.when(cache.floats.as_integer().ne(cache.past.as_integer())):
        with b.loop(0, batch.sequences) as sequence, b.loop(0, cache.kv_heads) as head:
            kept = batch.start(b, sequence) * cache.head_size
            present = cache.head(sequence, head)
            past = cache.past + (sequence * cache.kv_heads + head) * cache.past_capacity * cache.head_size
            fused.copy(present, past, kept * F32.nbytes)
            fused.fill_bytes(present + kept, 0, (cache.capacity * cache.head_size - kept) * F32.nbytes)
    return address
