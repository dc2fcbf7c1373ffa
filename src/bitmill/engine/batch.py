"""The rows of one step, from any number of sequences."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bitmill.engine.page_pool import PagePool
from bitmill.engine.rotations import Rotations
from bitmill.engine.sequence import LayerMemory, Sequence
from bitmill.graph.lowering import Lowering
from bitmill.graph.operations import Operation
from bitmill.kernels.tokens import Token

_ROWS_AT_ONCE = 512
_POSITION = list(Token.fields).index("position")


class Feed(NamedTuple):
    """Tokens to append to a sequence."""

    sequence: Sequence
    ids: list[int]
    outputs: int = 1  # For so many of the last ones, results are wanted.


class KvCache:
    """What the sequences of one model share."""

    def __init__(self, lowering: Lowering, operations: Collection[Operation] | None = None) -> None:
        """With `operations`, only those among them get pages."""
        self.pool = PagePool()
        self.rotations = Rotations(lowering.ropes)
        self._columns = len(lowering.attentions)
        self._layers = {
            column: LayerMemory(lowering.page_bytes(attention), attention.window)
            for column, attention in enumerate(lowering.attentions)
            if operations is None or attention in operations
        }

    def sequence(self) -> Sequence:
        return Sequence(self.pool, self._layers, self._columns)


class Batch:
    """Run its `tokens` and `rotations` through every layer, and then `commit`. Until then, no sequence has grown."""

    def __init__(self, cache: KvCache, feeds: list[Feed]) -> None:
        self._feeds = feeds
        self.wanted_rows: list[int] = []
        tokens: list[tuple[int, int, int]] = []
        for sequence, ids, outputs in feeds:
            sequence.make_room(len(ids))
            tokens += [(id, position, sequence.table_address) for position, id in enumerate(ids, len(sequence.ids))]
            self.wanted_rows += range(len(tokens) - outputs, len(tokens))
        self.rows = len(tokens)
        self.tokens = np.array(tokens, np.int64)
        longest = max(len(feed.sequence.ids) + len(feed.ids) for feed in feeds)
        self.rotations = cache.rotations.up_to(longest).take(self.tokens[:, _POSITION], axis=0)

    def commit(self) -> None:
        for feed in self._feeds:
            feed.sequence.extend(feed.ids)


def batches(cache: KvCache, feeds: Iterable[Feed]) -> Iterator[Batch]:
    """Of a bounded size, with long feeds cut. Each is committed when the next is asked for."""
    for pieces in _cut(feeds):
        batch = Batch(cache, pieces)
        yield batch
        batch.commit()


def _cut(feeds: Iterable[Feed]) -> Iterator[list[Feed]]:
    pieces: list[Feed] = []
    room = _ROWS_AT_ONCE
    for sequence, ids, outputs in feeds:
        first = 0
        while first < len(ids):
            piece = ids[first : first + room]
            first += len(piece)
            room -= len(piece)
            pieces.append(Feed(sequence, piece, min(max(outputs - (len(ids) - first), 0), len(piece))))
            if not room:
                yield pieces
                pieces = []
                room = _ROWS_AT_ONCE
    if pieces:
        yield pieces
