"""The rows that tokens take from tables which stay in their files."""

import numpy as np
from numpy.typing import NDArray

from bitmill.graph.operations import LookUp, NGrams
from bitmill.graph.weights import Weights
from bitmill.quant.floats import Floats


def look_up(operation: LookUp, weights: Weights, texts: list[tuple[list[int], list[int]]]) -> Floats:
    """A row for each new token. Each text is a sequence's earlier tokens, and its new ones."""
    if n_grams := operation.n_grams:
        rows = np.concatenate([_hashed(n_grams, weights, earlier, new) for earlier, new in texts])
    else:
        rows = np.concatenate([new for _, new in texts])
        rows[rows >= operation.rows] = 0
    return weights.tables[operation.table].take(rows.ravel()).reshape(len(rows), -1)


def _hashed(n_grams: NGrams, weights: Weights, earlier: list[int], new: list[int]) -> NDArray[np.int64]:
    """[token][head]"""
    multipliers, sizes, offsets = (weights.integers[name] for name in n_grams.tensors)
    reach = n_grams.longest - 1
    tokens = np.array([*([n_grams.end] * reach + earlier[-reach:])[-reach:], *new], np.int64)
    mixed = [tokens[reach:] * multipliers[0]]
    has_ended = np.zeros(len(new), bool)
    for age in range(1, reach + 1):
        older = tokens[reach - age : -age]
        has_ended |= older == n_grams.end
        mixed.append(mixed[-1] ^ np.where(has_ended, n_grams.end, older) * multipliers[age])
    rows: NDArray[np.int64] = np.stack(mixed[1:], axis=1).repeat(n_grams.heads_per_length, axis=1) % sizes + offsets
    return rows
