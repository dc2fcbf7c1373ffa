"""The online Hadamard transform: a row's inputs get their signs, are transformed, and are then packed as usual.

for each distance d = 1, 2, 4, ... within a block:  x[i], x[i + d] = x[i] + x[i + d], x[i] - x[i + d]
"""

from bitmill.kernels.matmul.records import MatrixRecord
from bitmill.quant.hadamard import SMALLEST_BLOCK
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, FLOATS, I64
from bitmill.simd.values import Value

_LANES = SMALLEST_BLOCK


def transform(b: Builder, x: Value, count: Value | int, block: int) -> None:
    """Applies the fast Walsh-Hadamard transform to a block of floats, in place."""
    with b.loop(0, count, _LANES) as i:
        vector = (x + i).load(_LANES) * block**-0.5
        for distance in (1, 2, 4, 8):
            signs = b.constant(F32[_LANES], [-1 if lane & distance else 1 for lane in range(_LANES)])
            vector = vector.shuffle(lane ^ distance for lane in range(_LANES)) + vector * signs
        x[i] = vector
    for distance in (_LANES << level for level in range((block // _LANES).bit_length() - 1)):
        with b.loop(0, count, 2 * distance) as pair, b.loop(pair, pair + distance, _LANES) as i:
            first = (x + i).load(_LANES)
            second = (x + i + distance).load(_LANES)
            x[i] = first + second
            x[i + distance] = first - second


def pack_x(b: Builder, block: int, run: int, packed_x_bytes: int) -> None:
    """A `run` of inputs is whole blocks and whole spans, and takes so many bytes once it is packed."""
    matrix = MatrixRecord.parameter(b)
    row = b.parameter(FLOATS)
    packed_x = b.parameter()
    transformed = b.stack(F32, run)
    piece = matrix.changed(b, order=0)
    with b.loop(0, matrix.inputs, run) as first:
        count = (matrix.inputs - first).min(run)
        with b.when(matrix.order.ne(0)), b.loop(0, count) as k:
            transformed[k] = row[matrix.order[first + k].to(I64)]
        given = matrix.order.ne(0).select(transformed, row + first)
        with b.loop(0, count, _LANES) as k:
            transformed[k] = (given + k).load(_LANES) * (matrix.signs + first + k).load(_LANES)
        transform(b, transformed, count, block)
        piece.inputs = count
        piece.padded_inputs = (matrix.padded_inputs - first).min(run)
        matrix.pack_hadamard_x(piece.address, transformed, packed_x + first // run * packed_x_bytes)


def undo(b: Builder, matrix: MatrixRecord, row: Value, block: int) -> None:
    """Undoes the transform on a row of the stored weights, in place."""
    transform(b, row, matrix.inputs, block)
    with b.loop(0, matrix.inputs, _LANES) as k:
        row[k] = (row + k).load(_LANES) * (matrix.signs + k).load(_LANES)
