"""A host's KV cache, [sequence][KV head][position][dimension], as ONNX Runtime keeps it.

It holds floats, or codes of 8 or 4 bits that stand for multiples of a scale. A windowed cache holds only the latest
positions, from its first row on.
"""

from bitmill.kernels.attention.spots import Inputs, Spot
from bitmill.simd import numerics
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, F32, I8, U8
from bitmill.simd.values import Operand, Value

FLOAT_BITS = 32


class Cache(Record):
    rows = Field(BYTES)  # What the steps work on: the present, or a larger stand-in for it.
    capacity = Field()  # In positions.
    kv_heads = Field()
    row_bytes = Field()
    past = Field(BYTES)  # What it continues, which may be the present.
    past_capacity = Field()
    present = Field(BYTES)
    window = Field()  # 0 if it keeps all positions.
    is_staged = Field()  # Whether `rows` is a stand-in, because the run evicts positions that it still reads.

    @classmethod
    def of(cls, spot: Spot, index: Operand) -> "Cache":
        return cls(Inputs(spot.inputs).caches, index)

    def evicted(self, length: Value) -> Value:
        """Returns how many positions it has dropped, by ONNX Runtime's rule, when its sequence is so long."""
        at_once = self.past_capacity - self.window + 1
        dropped = (length - self.past_capacity).max(0).ceil_div(at_once) * at_once
        return self.window.eq(0).select(0, dropped)

    def first_position(self, start: Value, stop: Value) -> Value:
        """Returns the position of the first of `rows`, in a run from one length to another."""
        return self.evicted(self.is_staged.ne(0).select(start, stop))

    def head(self, spot: Spot, head: Value) -> Value:
        """Returns where position 0 would lie."""
        first_row = (spot.sequence * self.kv_heads + head) * self.capacity
        return self.rows + (first_row - self.first_position(spot.start, spot.stop)) * self.row_bytes


def encoded(floats: Value, scales: Value, bits: int) -> Value:
    """Returns a row's bytes. `scales` points to one for each dimension."""
    if bits == FLOAT_BITS:
        return floats.view(U8)
    half = 1 << bits - 1
    size = floats.type.lanes
    codes = numerics.nearest((floats / scales.load(size)).max(-half).min(half - 1))
    if bits == 8:
        return codes.to(U8)
    nibbles = (codes + half).to(U8)
    return nibbles.shuffle(range(0, size, 2)) | nibbles.shuffle(range(1, size, 2)) << 4


def decoded(row: Value, scales: Value, bits: int, size: int) -> Value:
    if bits == 8:
        return row.view(I8).load(size).to(F32) * scales.load(size)
    pairs = row.load(size // 2)
    nibbles = (pairs & 15).shuffle((i // 2 + i % 2 * size // 2 for i in range(size)), pairs >> 4)
    return (nibbles.to(F32) - 8) * scales.load(size)
