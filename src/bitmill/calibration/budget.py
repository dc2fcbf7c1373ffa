"""Chooses each matrix's width and block size, for the least cost within a size."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bitmill.calibration.matrices import Key
from bitmill.calibration.rounding import Encoding, Hessian
from bitmill.calibration.windows import WINDOWS, window_length
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint, is_table, layer_of
from bitmill.formats.lazy import Tensor
from bitmill.graph.operations import Experts, Linear
from bitmill.graph.recording import Graph
from bitmill.ops.quantize import quantize
from bitmill.quant.floats import Floats

WIDTHS = range(2, 9)
ENCODINGS = [Encoding(bits, block) for bits in WIDTHS for block in (128, 64, 32)]  # From the smallest.
TRIAL = Encoding(4, 64)
_SAMPLED_ROWS = 64
_NEAREST = Encoding(8, 32)  # With a 16-bit scale for each block.

KlCosts = dict[Key, list[float]]  # What each of `ENCODINGS` would add to the KL divergence.


def relative_losses(weights: Floats, hessian: Hessian) -> list[float]:
    """Each encoding's loss, relative to the trial's."""
    sample = weights[:: max(len(weights) // _SAMPLED_ROWS, 1)]
    losses = [hessian.round(sample, encoding).loss for encoding in ENCODINGS]
    return [loss / (losses[ENCODINGS.index(TRIAL)] or 1) for loss in losses]


def rounded_to_nearest(name: str, floats: Floats) -> Tensor:
    """For what calibration leaves alone. That is a few small matrices: those of single heads, or outside the layers."""
    if recipe.fewest_bits(name) is None:
        return floats
    return quantize(floats, bits=_NEAREST.bits, block_size=_NEAREST.block, symmetric=True)


@dataclass(frozen=True)
class Inventory:
    shapes: dict[Key, tuple[int, int]]  # Of the matrices to quantize.
    other_bytes: int
    weights: int  # All that the float model has, but for tables.

    @staticmethod
    def of(source: Checkpoint, graph: Graph) -> "Inventory":
        shapes: dict[Key, tuple[int, int]] = {}
        dense = {each.weights for each in graph.all_of(Linear)}
        stacks = {name for each in graph.all_of(Experts) for name in each.projections}
        calibrated = {name for name in dense | stacks if layer_of(name).isdecimal()} | {"embedding", "head"}
        other_bytes = 2 * graph.hidden_size**2 * ("before_head" in dense)
        weights = 0
        for name, read in sorted(item for item in source.tensors.items() if not is_table(item[0])):
            tensor = np.asarray(read())
            (*rows, inputs) = shape = tensor.shape
            weights += tensor.size
            if recipe.fewest_bits(name) is None:
                other_bytes += tensor.size * (2 if name in dense else 8 if tensor.dtype.kind == "i" else 4)
            elif name in calibrated:
                shapes |= {Key(name, e): (shape[-2], inputs) for e in (range(shape[0]) if shape[2:] else [None])}
            else:
                other_bytes += math.prod(rows) * (-(-inputs * _NEAREST.bits // 8) + 2 * -(-inputs // _NEAREST.block))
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
