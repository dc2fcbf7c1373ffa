"""Loads a tile's codes, scales and zero points, one column to a lane."""

from collections.abc import Callable, Sequence
from functools import reduce

from bitmill.kernels.matmul.layout import CHUNK, TILE, BlockParameter, Layout, quad_pieces
from bitmill.kernels.matmul.records import MatrixRecord, ParameterArray
from bitmill.simd import numerics
from bitmill.simd.records import CACHE_LINE
from bitmill.simd.tiles import DotTile
from bitmill.simd.types import F32, I8, I16, I32, U8, U16, U32
from bitmill.simd.values import Operand, Value


def _small_integers(line: Value, column: Value, lanes: int, bits: int) -> Value:
    """See `layout`. The line is `bits` words, which a vector repeats."""
    words = line.view(U32).load(bits).repeat(lanes // bits)
    shifts = words.builder.constant(U32[lanes], [lane // bits * bits for lane in range(lanes)]) + column.to(U32)
    return (words >> shifts & (1 << bits) - 1).to(I32)


# For each `Blockwise.storage` of whole bytes: (address, lanes) to floats.
_LOADERS: dict[str, Callable[[Value, int], Value]] = {
    "float32": lambda at, lanes: at.view(F32).load(lanes),
    "float16": lambda at, lanes: at.builder.target.from_half(at.view(U16).load(lanes)),
    "bfloat16": lambda at, lanes: numerics.from_bfloat16(at.view(U16).load(lanes)),
    # Zero stands for 2**-127, which is a subnormal float32.
    "float8_e8m0fnu": lambda at, lanes: (at.load(lanes).to(I32) << 23).max(1 << 22).view(F32),
    # Its bits fit a float16 whose exponent is 8 too small.
    "float8_e4m3fn": lambda at, lanes: at.builder.target.from_half(at.view(I8).load(lanes).to(I16) << 7 & 0xBFFF) * 256,
    "int8": lambda at, lanes: at.view(I8).load(lanes).to(I32).to(F32),
    "uint8": lambda at, lanes: at.load(lanes).to(I32).to(F32),
}


class MatrixPointers:
    """A matrix's addresses, loaded once ahead of the loops."""

    def __init__(self, layout: Layout, matrix: MatrixRecord) -> None:
        self.layout = layout
        self.codes = matrix.codes + (matrix.index * matrix.matrix_bytes + matrix.displacement)
        self.tile_bytes = matrix.tile_bytes
        self.zero = matrix.zero
        self.output_scales = matrix.output_scales + matrix.first_column(0)
        arrays = (ParameterArray(matrix.block_parameters, parameter.index) for parameter in layout.block_parameters)
        self.block_parameters = [
            (array.values + (matrix.index * array.matrix_bytes + matrix.displacement), array.tile_bytes)
            for array in arrays
        ]


class Reader:
    """Run number `index` of `length` inputs in one tile. Methods count inputs from its start."""

    width = TILE

    def __init__(self, weights: MatrixPointers, tile: Value, index: Value, length: int) -> None:
        self.layout = weights.layout
        self._weights = weights
        self._tile = tile
        self._loaded: dict[tuple[BlockParameter | None, int, Value], Value] = {}
        self.index = index
        self.length = length
        self.codes = weights.codes + index * self.layout.code_bytes(length) + tile * weights.tile_bytes
        # Addresses are found here, ahead of any loop over columns, which LLVM would not do by itself.
        self._first_lines = {parameter: self._find_line(parameter, 0) for parameter in self.layout.block_parameters}
        self._output_scales = weights.output_scales + tile * TILE

    def prefetch(self, k: int, strip: Value, columns: int) -> None:
        """Fetches ahead as much as inputs k to k + 3 take in a strip. A burst of prefetches would stall."""
        tuning = self.codes.builder.target.tuning
        nbytes = self.layout.code_bytes(self.length) * columns // TILE
        codes = self.codes + strip * (nbytes // columns)
        for level, ahead in enumerate((tuning.near_bytes, tuning.far_bytes), 1):
            for offset in range(0, nbytes if ahead else 0, CACHE_LINE):
                if k <= offset * self.length // nbytes < k + 4:
                    (codes + (ahead + offset)).prefetch(level)

    def prefetch_later_parameters(self) -> None:
        """Fetches ahead as many block parameters as this run takes."""
        tuning = self.codes.builder.target.tuning
        for parameter in self.layout.block_parameters:
            for k in self._new_lines(parameter):
                # As many inputs ahead as the codes, in whole lines.
                ahead = max(tuning.near_bytes, tuning.far_bytes) * parameter.line_bytes
                lines = -(-ahead // (self.layout.code_bytes(parameter.block or 0) * CACHE_LINE))
                for offset in range(0, parameter.line_bytes, CACHE_LINE):
                    (self._line(parameter, k) + (lines * CACHE_LINE + offset)).prefetch(tuning.deepest_prefetch)

    def prefetch_parameters(self) -> None:
        for parameter in self.layout.block_parameters:
            for k in self._new_lines(parameter):
                for offset in range(0, parameter.line_bytes, CACHE_LINE):
                    (self._line(parameter, k) + offset).prefetch(level=2)

    def arranged(self, primitive: type[DotTile], k: int, column: Value, lanes: int) -> list[Value]:
        """The levels that one step of the primitive takes, from input k on."""
        return primitive.arrange([self.quad(k + 4 * quad, column, lanes) for quad in range(primitive.quads)])

    def quad(self, k: int, column: Value, lanes: int, levels: Sequence[int] = ()) -> Value:
        """The levels of inputs k to k + 3, a byte each, in each column's 32-bit lane. Other `levels` may be given."""
        b = column.builder
        width = self.layout.coding.width
        levels = levels or self.layout.coding.levels
        chunk = (self.codes + self.layout.code_bytes(k - k % CHUNK)).view(U32) + column
        parts = []
        for line, position, size, first in quad_pieces(width)[k % CHUNK // 4]:
            word = (chunk + line * TILE).load(lanes)
            left = first - position
            if size == 8 or (levels and width == 4):  # A lookup ignores the high nibble.
                parts.append(word.shifted(left))
            else:
                parts.append(b.target.move_bits(word, (1 << size) - 1 << first, left))
        if top_bits := self.layout.top_bits:
            pair = _small_integers(self._line(top_bits, k), column, lanes, top_bits.bits).view(U32)
            parts.append((pair >> k // 8 % 2 & 1) * (0x01010101 << width))
        codes = reduce(Value.__or__, parts).view(U8)
        return b.target.lookup16(b.constant(U8[16], [*levels, *[0] * (16 - len(levels))]), codes) if levels else codes

    def nibbles(self, k: int, plane: int, place: Operand, nbytes: int) -> Value:
        """Table indices for inputs k to k + 3, in low nibbles, from `place` on in this pair of planes' line."""
        chunk, within = divmod(k, CHUNK)
        line_bytes = min(2, self.layout.coding.width - plane) * TILE
        line = self.layout.code_bytes(chunk * CHUNK) + plane * CHUNK * TILE // 8 + within // 8 * line_bytes
        packed = (self.codes + place + line).view(U16).load(nbytes // 2)
        return packed.shifted(-(within % 8)).view(U8)

    def plain_float(self, k: int, column: Value, lanes: int) -> Value:
        coding = self.layout.coding
        return _LOADERS[str(coding.name)](self.codes + column * (coding.width // 8) + self.layout.code_bytes(k), lanes)

    def scale(self, k: int, column: Value, lanes: int, unit: float | None = None) -> Value:
        scale = self._product(self.layout.scales, k, column, lanes)
        unit = unit or self.layout.coding.unit
        return scale if unit == 1 else scale * unit

    def zero(self, k: int, column: Value, lanes: int) -> Value:
        zeros = self.layout.zeros
        return self._product((zeros,), k, column, lanes) if zeros else self._weights.zero.splat(lanes)

    def offset(self, k: int, column: Value, lanes: int) -> Value:
        return self._product(self.layout.offsets, k, column, lanes)

    def output_scale(self, column: Value, lanes: int) -> Value:
        if (key := (None, 0, column)) not in self._loaded:
            self._loaded[key] = (self._output_scales + column).load(lanes)
        return self._loaded[key]

    def parameter(self, load: "ParameterLoader", k: int, column: Value, lanes: int) -> Value:
        """Loads what a panel would have kept."""
        return load(self, k, column, lanes)

    def factors(self, parameters: tuple[BlockParameter, ...], k: int, column: Value, lanes: int) -> list[Value]:
        """Loads each of these parameters, for the block of input k."""
        return [self._parameter(parameter, k, column, lanes) for parameter in parameters]

    def _product(self, parameters: tuple[BlockParameter, ...], k: int, column: Value, lanes: int) -> Value:
        return reduce(Value.__mul__, self.factors(parameters, k, column, lanes))

    def _parameter(self, parameter: BlockParameter, k: int, column: Value, lanes: int) -> Value:
        is_constant = (parameter.block or 0) % self.length == 0
        if (key := (parameter, 0 if is_constant else k, column)) not in self._loaded:
            line = self._line(parameter, k)
            if parameter.bits < 8:
                whole = _small_integers(line, column, lanes, parameter.bits)
                self._loaded[key] = (whole << 1 | 1 if parameter.storage == "odd4" else whole).to(F32)
            else:
                self._loaded[key] = _LOADERS[parameter.storage](line + column * (parameter.bits // 8), lanes)
        return self._loaded[key]

    def _new_lines(self, parameter: BlockParameter) -> range:
        """The inputs at which it may move on to another cache line."""
        if parameter.block is None:
            return range(0)
        return range(0, self.length, parameter.block * max(CACHE_LINE // parameter.line_bytes, 1))

    def _line(self, parameter: BlockParameter, k: int) -> Value:
        block = parameter.block or self.length
        if self.length % block and block % self.length:  # Then a block may end anywhere in the run.
            return self._find_line(parameter, k)
        return self._first_lines[parameter] + k // block * parameter.line_bytes

    def _find_line(self, parameter: BlockParameter, k: int) -> Value:
        values, tile_bytes = self._weights.block_parameters[parameter.index]
        if parameter.block is None:
            return values + self._tile * tile_bytes
        if self.length % parameter.block == 0:  # Written so that LLVM sees constant steps.
            line = self.index * (self.length // parameter.block)
        else:
            line = (self.index * self.length + k) // parameter.block
        return values + line * parameter.line_bytes + self._tile * tile_bytes


ParameterLoader = Callable[[Reader, int, Value, int], Value]  # (reader, input, column, lanes) to a vector of floats
