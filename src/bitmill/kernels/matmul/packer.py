"""Moves bits from rows of codes to the lines of `layout`. It is derived from the lines alone."""

from collections import defaultdict
from functools import reduce

from bitmill.kernels.matmul.layout import CHUNK, TILE, Line, lines
from bitmill.quant.coding import TERNARY, Coding
from bitmill.runtime.calls import Call, each_row
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, U32, Type
from bitmill.simd.values import Value


class Packing(Record):
    rows = Field(BYTES)
    row_bytes = Field()
    outputs = Field()  # Rows of one matrix. Several matrices may follow each other.
    chunks = Field()
    tiles = Field(BYTES)
    tile_bytes = Field()
    tile_count = Field()


def pack_codes(b: Builder, kernel: str, coding: Coding) -> None:
    call = Call.parameter(b)
    chunk_lines = lines(kernel, coding)
    width = coding.width

    def pack_tile(b: Builder, call: Call, tile: Value) -> None:
        job = Packing(call.settings)
        tiles_per_matrix = job.outputs.ceil_div(TILE)
        last_row = job.outputs - 1
        row_bytes = job.row_bytes
        rows = job.rows + tile // tiles_per_matrix * job.outputs * row_bytes
        first_row = tile % tiles_per_matrix * TILE
        words = b.stack(U32, width * TILE)
        packed = b.stack(U32, len(chunk_lines) * TILE)
        with b.loop(0, job.chunks) as chunk:
            with b.loop(0, TILE) as column:  # Spare columns repeat the last row.
                row = (rows + (first_row + column).min(last_row) * row_bytes).view(U32)
                for word in range(width):
                    words[column + word * TILE] = row[chunk * width + word]
            with b.loop(0, TILE, b.target.lanes) as column:
                source = [(words + (column + word * TILE)).load(b.target.lanes) for word in range(width)]
                if kernel == "lut" and coding == TERNARY:  # Two planes of equal weight: 2 is 1 + 1.
                    source = [word | word >> 1 & 0x55555555 for word in source]
                for index, line in enumerate(chunk_lines):
                    packed[column + index * TILE] = _gather_bits(line, source, width)
            out = job.tiles + (tile * job.tile_bytes + chunk * (CHUNK * TILE * width // 8))
            for index, line in enumerate(chunk_lines):
                lane = Type("unsigned", len(line.bits))
                out.view(lane).store((packed + index * TILE).load(TILE).to(lane).shuffle(line.columns))
                out += TILE * lane.nbytes

    job = Packing(call.settings)
    each_row(b, call, job.tile_count, job.tile_bytes // 4, pack_tile)


def _gather_bits(line: Line, words: list[Value], width: int) -> Value:
    """One shift and mask for all the bits that travel the same distance from the same word."""
    masks: dict[tuple[int, int], int] = defaultdict(int)
    for destination, (k, bit) in enumerate(line.bits):
        word, position = divmod(k * width + bit, 32)
        masks[word, destination - position] |= 1 << destination
    return reduce(Value.__or__, (words[word].shifted(left) & mask for (word, left), mask in masks.items()))
