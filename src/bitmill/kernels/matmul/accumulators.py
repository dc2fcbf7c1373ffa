"""A tile's accumulators, [row][column] on the stack, from zero to the output."""

from bitmill.kernels.matmul.layout import TILE
from bitmill.kernels.matmul.records import MatrixRecord, Product
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE
from bitmill.simd.types import F32
from bitmill.simd.values import Value


def strip_vectors(b: Builder, height: int, max_rows: int, vectors: int, width: int = TILE) -> int:
    """Returns how many vectors of columns to take at once. Far fewer rows leave registers for more."""
    return min(vectors << max((max_rows - 1) // height, 1).bit_length() - 1, width // b.target.lanes)


def clear(b: Builder, accumulators: Value, rows: Value) -> None:
    with b.loop(0, rows) as row:
        accumulators[row * TILE] = b.constant(F32[TILE], 0)


def store(
    b: Builder, product: Product, tile: Value, first_row: Value, rows: Value, accumulators: Value, width: int = TILE
) -> None:
    """Writes a tile's real columns. Any output scale and then any bias come last, here and in `panels`."""
    matrix = MatrixRecord(product.matrix)
    first_column = tile * TILE
    in_stack = matrix.first_column(tile)
    scales = matrix.output_scales
    bias = matrix.bias
    with b.when(scales.ne(0)):  # The next tile needs its own from its first input on.
        for ahead in range(TILE, 2 * TILE, CACHE_LINE // F32.nbytes):
            (scales + in_stack + ahead).prefetch()
    columns = matrix.outputs - first_column
    stride = product.output_stride
    corner = product.output + (first_row * stride + first_column)
    with b.loop(0, rows) as row:
        sums = accumulators + row * width
        out = corner + row * stride
        with b.when(scales.ne(0)):
            sums.store(sums.load(TILE) * (scales + in_stack).load(TILE))
        with b.when(bias.ne(0)):
            sums.store(sums.load(TILE) + (bias + in_stack).load(TILE))
        with b.when(columns >= TILE):
            out.store(sums.load(TILE))
        with b.when(columns < TILE), b.loop(0, columns) as column:
            out[column] = sums[column]
