"""What a host's steps know of each row, where the host holds the caches and the states, as ONNX Runtime does."""

from bitmill.runtime.calls import Call, RowsOf
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, FLOATS, I64
from bitmill.simd.values import Operand, Value


class Inputs(Record):
    """The host's tensors that are not rows."""

    caches = Field(BYTES)  # For each layer of attention, a `Cache` of keys and one of values.
    states = Field(BYTES)  # For each recurrent step, a `State`.
    position_ids = Field(I64.pointer)
    axis_stride = Field()  # Of the position ids, if they have three axes.
    cosines = Field(FLOATS)  # These three are RoPE's tables, if they are fed at run time.
    sines = Field(FLOATS)
    pairs = Field()
    mask = Field(FLOATS)  # What is added to an encoder's scores, or null.
    mask_strides = Field(I64.pointer)  # By sequence, head, query and key.


class State(Record):
    """Each has all the sequences' states end to end. They may be one tensor."""

    past = Field(FLOATS)
    present = Field(FLOATS)


class Spot(Record):
    """The place of a row in its sequence. The rows of one sequence follow each other."""

    position = Field()  # In the cache.
    given_position = Field()  # From the position ids.
    row = Field()  # In the whole batch.
    sequence = Field()
    start = Field()  # The sequence's length before this run,
    stop = Field()  # and after it.
    inputs = Field(BYTES)

    def states(self, index: Operand, floats: Operand) -> tuple[Value, Value]:
        """Returns where this row finds its sequence's state, and where it leaves it."""
        state = State(Inputs(self.inputs).states, index)
        before = self.position.eq(self.start).select(state.past, state.present)
        return before + self.sequence * floats, state.present + self.sequence * floats


class SpotsCall(Call):
    spots = RowsOf(I64)

    def spot(self, row: Operand) -> Spot:
        return Spot(self.spots[row])
