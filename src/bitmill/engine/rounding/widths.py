"""Each matrix's width: the recipe's, and a bit or two more for the few whose errors cost most."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from bitmill.checkpoints import recipe
from bitmill.graph import operations as ops
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.graph.uses import Uses
from bitmill.kernels.quantize.low_rank import BLOCK

# Over the bytes that a token would read with 16-bit scales throughout. Those set the speed of decode.
_MORE_BYTES = 0.025
_MOST_BITS = 6
_UNSHARED_VALUE_BITS = 5
# For each weight. Where there are zero points, scales take a byte.
_SCALE_BITS = 0.5
_BYTE_SCALE_BITS = 0.25


class Width(NamedTuple):
    bits: int
    is_symmetric: bool

    @property
    def bits_per_weight(self) -> float:
        return self.bits + (_SCALE_BITS if self.is_symmetric else _BYTE_SCALE_BITS + self._zero_point_bits)

    @property
    def saved_bits(self) -> float:
        return 0 if self.is_symmetric else _SCALE_BITS - _BYTE_SCALE_BITS

    @property
    def _zero_point_bits(self) -> float:
        return (1 << (self.bits - 1).bit_length()) / BLOCK  # They are stored in 2, 4 or 8 bits.


def widths_of(
    graph: Graph, shapes: Mapping[str, tuple[int, ...]], costs: Mapping[str, float], bits: int
) -> dict[str, Width]:
    """Returns those of the matrices that are rounded. `costs` are of errors at equal widths."""
    widths = {}
    makers = Uses(graph.operations).makers
    values = (makers[each.inputs[2]] for each in graph.all_of(ops.Attention) if len(each.inputs) > 2)
    value_matrices = {each.weights for each in values if isinstance(each, ops.MatMul)}
    for name, role in graph.roles.items():
        # Keys and values need fewer bits where each head has its own.
        is_unshared = role is Role.KEY_VALUE and shapes[name][0] >= graph.hidden_size
        if is_unshared and name in value_matrices:
            widths[name] = Width(max(bits, _UNSHARED_VALUE_BITS), True)
        elif rule := recipe.rule_of(Role.ATTENTION if is_unshared else role):
            widths[name] = Width(max(bits, rule.min_bits), rule.is_symmetric)
    read = {name: float(math.prod(shapes[name])) for name in widths}
    for mixture in graph.all_of(ops.Experts):
        read |= {name: mixture.routing.k * read[name] / shapes[name][0] for name in mixture.projections}
    if not graph.is_tied:
        read[graph.embedding.table] = 0
    saved = sum(read[name] * width.saved_bits for name, width in widths.items())
    spare = saved + _MORE_BYTES * (saved + sum(read[name] * width.bits_per_weight for name, width in widths.items()))
    # Each further bit leaves a quarter of the error.
    steps = [
        (costs[name] / read[name] / 4 ** (own - bits), name, Width(own + 1, True))
        for name in costs.keys() & widths.keys()
        for own in range(widths[name].bits, _MOST_BITS)
    ]
    for _, name, wider in sorted(steps, reverse=True):
        if (more := read[name] * (wider.bits_per_weight - widths[name].bits_per_weight)) <= spare:
            spare -= more
            widths[name] = wider
    return widths
