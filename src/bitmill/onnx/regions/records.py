"""What the generated code that runs a region is told of it, and of one run's batch."""

from bitmill.onnx.calling import Context
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, I32, I64
from bitmill.simd.values import Operand, Value

MAX_CACHES = 2048  # Keys and values count apart. There may be as many states.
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
    origin = Field()  # This and the next six are numbers of inputs.
    last_positions = Field()
    total_length = Field()
    position_ids = Field()
    cosines = Field()
    sines = Field()
    mask = Field()
    width = Field()  # Of the origin's rows, or 0 if it is token ids.
    rank = Field()  # That it must have, or 0.
    positions = Field()  # That RoPE's tables hold.
    given_positions = Field()
    position_axes = Field()
    max_pairs = Field()  # In tables that are fed at run time.
    encoder_heads = Field()  # 0 without an encoder's attention.
    outputs = Field(BYTES)
    output_count = Field()
    caches = Field(BYTES)
    cache_count = Field()
    states = Field(BYTES)
    state_count = Field()

    runner = Field(BYTES)
    copy = Field(BYTES)
    fill_bytes = Field(BYTES)
    yield_core = Field(BYTES)
    # Messages.
    misshapen = Field(BYTES)
    bad_cache = Field(BYTES)
    bad_state = Field(BYTES)
    bad_position = Field(BYTES)
    bad_mask = Field(BYTES)


class Port(Record):
    """Where the node that runs has one of the inputs or outputs that the region was made with."""

    number = Field()


class RegionContext(Context):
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
    columns = Field()  # The size of its last axis.
    row_bytes = Field()
    window = Field()  # 0 if it keeps all positions.


class StatePorts(Record):
    past = Field()
    present = Field()
    shape = Field(I64.pointer)  # Of one sequence's.
    rank = Field()


class Batch(Record):
    fused = Field(BYTES)
    sequences = Field()
    tokens = Field()  # Of each, with any padding.
    last_positions = Field(I32.pointer)  # Null without caches.
    continues = Field()  # Otherwise all start at 0, and may be padded at their ends.
    inputs = Field(BYTES)

    def lengths(self, b: Builder, sequence: Value) -> tuple[Value, Value]:
        """Returns a sequence's length before this run, and after it."""
        stop = b.variable(self.tokens)
        with b.when(self.last_positions.ne(0)):
            stop.value = self.last_positions[sequence].to(I64) + 1
        continues = self.continues.ne(0)
        start = continues.select(stop.value - self.tokens, 0)
        return start, continues.select(stop.value, stop.value.max(0).min(self.tokens))
