"""What the matrix kernels are told at run time."""

from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, F32, FLOATS, I32, I64
from bitmill.simd.values import Value


class Matrix(Record):
    outputs = Field()
    inputs = Field()
    padded_inputs = Field()
    tiles = Field()
    tile_bytes = Field()
    codes = Field(BYTES)
    sides = Field(BYTES)  # An array of `SideArray`.
    bias = Field(FLOATS)  # Padded to whole tiles, or null.
    order = Field(I32.pointer)  # `Quantized.order` with padding, or null.
    zero = Field(F32)  # The zero point if all blocks share one, else 0.
    top = Field(F32)  # The largest code.
    prepare = Field(BYTES)  # prepare(matrix, floats, prepared) readies one row of activations.
    prepared_offset = Field()  # Where this form starts, in a row that is prepared in several.
    multiply = Field(BYTES)  # multiply(product)


class SideArray(Record):
    values = Field(BYTES)
    tile_bytes = Field()


class Product(Record):
    """Some tiles of a matrix times some prepared rows."""

    matrix = Field(BYTES)
    first_tile = Field()
    stop_tile = Field()
    prepared = Field(BYTES)
    prepared_stride = Field()
    row_list = Field(I32.pointer)  # Which prepared rows to take, or null for the first ones.
    rows = Field()
    output = Field(FLOATS)
    output_stride = Field()

    def prepared_row(self, b: Builder, row: Value) -> Value:
        index = b.variable(row)
        with b.when(self.row_list.ne(0)):
            index.value = self.row_list[row].to(I64)
        return self.prepared + index.value * self.prepared_stride
