"""A drafter's head computes the logits of a shortlist of tokens. One that it leaves out costs only a rejected draft.

BPE numbers its tokens about in the order of their frequency. So the list is the first tokens, as in FR-Spec (Zhao et
al.), and all that the request has seen. Each comes with the other tokens of its tile.
"""

from collections.abc import Iterable

import numpy as np

from bitmill.engine.decoder import Decoder
from bitmill.engine.sampling import DRAWS
from bitmill.graph.operations import Foreign
from bitmill.kernels.matmul import shortlist
from bitmill.kernels.matmul.layout import TILE
from bitmill.kernels.sampling import draw
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan
from bitmill.simd.types import I32

_MIN_FIRST_TOKENS = 24576
_FIRST_SHARE = 5  # Of a larger vocabulary, one in so many.


class Shortlist:
    def __init__(self, vocabulary: int) -> None:
        total = -(-vocabulary // TILE)
        first = min(max(_MIN_FIRST_TOKENS // TILE, total // _FIRST_SHARE), total)
        self.tiles = np.arange(-1, total, dtype=np.int32)  # Their number, and then each of them.
        self.tiles[0] = first
        self._unlisted = set(range(first, total))

    def add(self, tokens: Iterable[int]) -> None:
        for tile in sorted(self._unlisted.intersection(token // TILE for token in tokens)):
            self._unlisted.remove(tile)
            self.tiles[0] += 1
            self.tiles[self.tiles[0]] = tile


def head_plan(decoder: Decoder) -> Plan:
    """Returns a plan that is called with one hidden state, room for its logits, a shortlist's tiles and a draw."""
    lowering = decoder.cache.lowering
    head = decoder.graph.head
    assert head
    matrix = decoder.weights.matrices[head.weights]
    tiles = Argument(1 + matrix.codes.shape[1], I32)
    shortened = Foreign(head.inputs, head.output, lambda y, x: [shortlist.step(matrix, tiles, y, x)])
    steps = lowering.stage([shortened if each is head else each for each in decoder.graph.stages[-1]], decoder.weights)
    return lowering.output_plan([*steps, draw.step(lowering.output, DRAWS)], tiles, DRAWS)
