"""What the matrix kernels are told at run time."""

from bitmill.kernels.matmul.layout import TILE
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, F32, FLOATS, I32, I64
from bitmill.simd.values import Operand, Value


class MatrixRecord(Record):
    outputs = Field()
    inputs = Field()
    padded_inputs = Field()
    tiles = Field()
    tile_bytes = Field()
    index = Field()  # In its stack, which shares the next five.
    matrix_bytes = Field()  # From one matrix's codes to the next one's.
    codes = Field(BYTES)
    block_parameters = Field(BYTES)  # An array of `ParameterArray`.
    bias = Field(FLOATS)  # Padded to whole tiles, or null.
    output_scales = Field(FLOATS)  # Likewise. They multiply the sums before the bias is added.
    displacement = Field()  # Of its codes and block parameters, if they were copied elsewhere.
    order = Field(I32.pointer)  # `Quantized.order` with padding, or null.
    zero = Field(F32)  # The zero point if all blocks share one, else 0.
    top = Field(F32)  # The largest code.
    pack_x = Field(BYTES)  # pack_x(matrix, floats, packed) readies one row of activations.
    signs = Field(FLOATS)  # These two are for a `Hadamard`, or else null.
    pack_hadamard_x = Field(BYTES)
    packed_x_offset = Field()  # Where this form starts, in a row that is packed in several.
    packed_span_bytes = Field()  # Of `LARGEST_GROUP` inputs. 0 if they cannot be packed apart from the others.
    multiply = Field(BYTES)  # multiply(product)

    def changed(self, b: Builder, **values: Operand) -> "MatrixRecord":
        """Returns a copy on the stack."""
        return MatrixRecord.on_stack(b, **{name: getattr(self, name) for name in self.fields} | values)

    def first_column(self, tile: Operand) -> Value:
        """Returns where a tile starts in `bias` and in `output_scales`."""
        return (self.index * self.tiles + tile) * TILE


class ParameterArray(Record):
    values = Field(BYTES)
    matrix_bytes = Field()
    tile_bytes = Field()


class Product(Record):
    """A product is some tiles of a matrix times some packed rows."""

    matrix = Field(BYTES)
    first_tile = Field()
    stop_tile = Field()
    packed_x = Field(BYTES)
    packed_x_stride = Field()
    row_list = Field(I32.pointer)  # Which packed rows to take, or null for the first ones.
    rows = Field()
    output = Field(FLOATS)
    output_stride = Field()

    def packed_x_row(self, b: Builder, row: Value) -> Value:
        index = b.variable(row)
        with b.when(self.row_list.ne(0)):
            index.value = self.row_list[row].to(I64)
        return self.packed_x + index.value * self.packed_x_stride
