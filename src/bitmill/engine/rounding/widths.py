"""Each matrix's width: the recipe's, and a bit or two more for the few whose errors cost most."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from bitmill.checkpoints import recipe
from bitmill.graph import operations as ops
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role

# Of the bytes that a token reads, and so of the speed of decode.
_MORE_BYTES = 0.022
_MOST_BITS = 6
_SCALE_BITS = 0.5  # For each weight.
_ZERO_POINT_BITS = 0.125


class Width(NamedTuple):
    bits: int
    is_symmetric: bool

    @property
    def bits_per_weight(self) -> float:
        return self.bits + _SCALE_BITS + (0 if self.is_symmetric else _ZERO_POINT_BITS)


def widths_of(
    graph: Graph, shapes: Mapping[str, tuple[int, ...]], costs: Mapping[str, float], bits: int
) -> dict[str, Width]:
    """Returns those of the matrices that are rounded. `costs` are of errors at equal widths."""
    widths = {}
    for name, role in graph.roles.items():
        # Keys and values need more bits only where several heads share them.
        is_unshared = role is Role.KEY_VALUE and shapes[name][0] >= graph.hidden_size
        if rule := recipe.rule_of(Role.ATTENTION if is_unshared else role):
            widths[name] = Width(max(bits, rule.min_bits), rule.is_symmetric)
    read = {name: float(math.prod(shapes[name])) for name in widths}
    for mixture in graph.all_of(ops.Experts):
        read |= {name: mixture.routing.k * read[name] / shapes[name][0] for name in mixture.projections}
    if not graph.is_tied:
        read[graph.embedding.table] = 0
    spare = _MORE_BYTES * sum(read[name] * width.bits_per_weight for name, width in widths.items())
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
