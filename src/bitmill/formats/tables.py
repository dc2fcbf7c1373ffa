"""Tables that are too large to load. They stay in their files, and only the rows that tokens ask for are read."""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.quant.floats import Floats, small_float
from bitmill.quant.quantized import Quantized

Bytes = NDArray[np.uint8]


class Span(NamedTuple):
    """Rows that lie end to end in a file."""

    path: Path
    start: int
    rows: int
    row_bytes: int


class Table:
    """It pickles as the names of its files."""

    def __init__(self, arrays: Sequence[Sequence[Span]], decode: Callable[..., Quantized | NDArray[Any]]) -> None:
        """Each array is its shards in order. `decode` gets the bytes of the same rows of each array."""
        cuts = {tuple(span.rows for span in shards) for shards in arrays}
        if len(cuts) > 1 or any(len({span.row_bytes for span in shards}) > 1 for shards in arrays):
            raise ValueError("its shards differ in shape.")
        self._arrays = [[span._replace(path=span.path.resolve()) for span in shards] for shards in arrays]
        self._decode = decode
        files = {path: _mapped(path) for path in {span.path for shards in self._arrays for span in shards}}
        self._shards = [
            [np.ndarray((span.rows, span.row_bytes), np.uint8, files[span.path], span.start) for span in shards]
            for shards in self._arrays
        ]
        self._starts = np.cumsum([0, *cuts.pop()])
        self.shape = (int(self._starts[-1]), self.take(np.zeros(1, np.int64)).shape[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._arrays, self._decode)

    def take(self, rows: NDArray[np.int64]) -> Floats:
        homes = np.searchsorted(self._starts, rows, side="right") - 1
        gathered = [np.empty((len(rows), shards[0].shape[1]), np.uint8) for shards in self._shards]
        for home in set(homes.tolist()):
            chosen = np.flatnonzero(homes == home)
            for out, shards in zip(gathered, self._shards, strict=True):
                out[chosen] = shards[home][rows[chosen] - self._starts[home]]
        decoded = self._decode(*gathered)
        return decoded.dequantize() if isinstance(decoded, Quantized) else decoded.astype(np.float32)


def viewed_as(dtype: str, rows: Bytes) -> NDArray[Any]:
    return rows.view(small_float(dtype) if dtype == "bfloat16" else dtype)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(OSError, AttributeError):  # Or each row would bring its neighbours from the disk.
        mapping.madvise(mmap.MADV_RANDOM)
    return mapping
