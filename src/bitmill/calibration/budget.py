"""Chooses each matrix's width and block size, for the least cost within a size."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bitmill.calibration.blocks import Key
from bitmill.calibration.rounding import Encoding, Hessian
from bitmill.calibration.windows import WINDOWS, window_length
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint, layer_of
from bitmill.graph.recording import Graph
from bitmill.quant.floats import Floats

WIDTHS = range(2, 9)
ENCODINGS = [Encoding(bits, block) for bits in WIDTHS for block in (128, 64, 32)]  # From the smallest.
TRIAL = Encoding(4, 64)
_SAMPLED_ROWS = 64

KlCosts = dict[Key, list[float]]  # What each of `ENCODINGS` would add to the KL divergence.


def relative_losses(weights: Floats, hessian: Hessian) -> list[float]:
    """Each encoding's loss, relative to the trial's."""
    sample = weights[:: max(len(weights) // _SAMPLED_ROWS, 1)]
    losses = [hessian.round(sample, encoding).loss for encoding in ENCODINGS]
    return [loss / (losses[ENCODINGS.index(TRIAL)] or 1) for loss in losses]


@dataclass(frozen=True)
class Inventory:
    shapes: dict[Key, tuple[int, int]]  # Of the matrices to quantize.
    other_bytes: int
    weights: int  # All that the float model has.

    @staticmethod
    def of(source: Checkpoint, graph: Graph) -> "Inventory":
        shapes: dict[Key, tuple[int, int]] = {}
        other_bytes = 2 * graph.hidden_size**2 * graph.is_tied
        weights = 0
        for name, read in sorted(source.tensors.items()):
            shape = np.shape(read())  # type: ignore[arg-type]
            weights += math.prod(shape)
            if recipe.fewest_bits(name) is None or len(shape) < 2:
                other_bytes += math.prod(shape) * (2 if name.endswith(".router") else 4)
            else:
                shapes |= {Key(name, e): (shape[-2], shape[-1]) for e in (range(shape[0]) if shape[2:] else [None])}
        return Inventory(shapes, other_bytes, weights)

    def nbytes(self, encodings: Mapping[Key, Encoding]) -> int:
        return self.other_bytes + sum(encodings[key].nbytes(*shape) for key, shape in self.shapes.items())

    def working_bytes(self, graph: Graph) -> int:
        """About the most that calibration holds: copies of one layer or table, and the activations around a matrix."""
        layers: Counter[str] = Counter()
        for key, shape in self.shapes.items():
            layers[layer_of(key.name)] += math.prod(shape)
        widest = max((inputs for _, inputs in self.shapes.values()), default=0)
        return 4 * (4 * max(layers.values(), default=0) + 6 * widest * (widest + WINDOWS * window_length(graph)))

    def spare_bytes(self, bits_per_weight: float) -> int:
        """What a budget leaves once every matrix has the smallest encoding."""
        least = self.nbytes(dict.fromkeys(self.shapes, ENCODINGS[0]))
        if (spare := int(bits_per_weight * self.weights / 8) - least) < 0:
            raise ValueError(
                f"This model cannot fit {bits_per_weight:g} bits per weight. With 2-bit codes throughout, "
                f"it comes to {math.ceil(800 * least / self.weights) / 100:.2f}. Give at least that."
            )
        return spare

    def at_width(self, bits: int) -> dict[Key, Encoding]:
        widths = {key: max(bits, recipe.fewest_bits(key.name) or 0) for key in self.shapes}
        return {key: Encoding(width, 64 if width < 4 else 32) for key, width in widths.items()}

    def allocate(self, bits_per_weight: float, costs: KlCosts) -> dict[Key, Encoding]:
        """Keeps making the change that spares most cost for each byte, while one fits."""
        spare = self.spare_bytes(bits_per_weight)
        keys = list(self.shapes)
        sizes = [[encoding.nbytes(*self.shapes[key]) for encoding in ENCODINGS] for key in keys]
        chosen = [0] * len(keys)

        def best_change(index: int) -> list[tuple[float, int, int]]:
            size = sizes[index]
            cost = costs[keys[index]]
            now = chosen[index]
            affordable = [new for new in range(len(size)) if size[new] - size[now] <= spare and cost[new] < cost[now]]
            ranked = (((cost[new] - cost[now]) / max(size[new] - size[now], 1), index, new) for new in affordable)
            return heapq.nsmallest(1, ranked)

        changes = sorted(change for index in range(len(keys)) for change in best_change(index))
        while changes:
            _, index, new = heapq.heappop(changes)
            if (cost := sizes[index][new] - sizes[index][chosen[index]]) <= spare:
                spare = spare - cost
                chosen[index] = new
            for change in best_change(index):
                heapq.heappush(changes, change)
        return {key: ENCODINGS[choice] for key, choice in zip(keys, chosen, strict=True)}
