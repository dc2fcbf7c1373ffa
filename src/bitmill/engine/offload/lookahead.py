"""Guesses a layer's experts one layer early, so that the disk works while attention does.

The residual stream changes little from layer to layer. So the next router, applied to this layer's input, mostly
chooses what it will choose (Eliseev and Mazur, "Fast Inference of Mixture-of-Experts Language Models with Offloading").
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bitmill.graph import operations as ops
from bitmill.graph.fusion import fuse
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.graph.steps import router_of
from bitmill.graph.weights import Weights
from bitmill.kernels.matmul import linear
from bitmill.quant.floats import Floats
from bitmill.runtime.places import Argument, Buffer
from bitmill.runtime.plan import Plan
from bitmill.simd.types import I32


class Lookahead:
    def __init__(self, plan: Plan, factors: Floats, k: int) -> None:
        self._plan = plan
        self._factors = factors
        self._k = k

    def __call__(self, x: Floats) -> NDArray[np.int32]:
        """From a mixture's input to the next one's experts: [row][slot], the best first."""
        chosen = np.empty((len(x), self._k), np.int32)
        self._plan(len(x), x * self._factors, chosen)
        return chosen


def lookaheads(graph: Graph, weights: Weights) -> dict[str, Lookahead]:
    """Returns one for each mixture whose input the next one's router can take, by that mixture's name."""
    makers = {operation.output: operation for operation in graph.operations}

    def norm_weights(rows: Rows) -> Floats:
        norm = makers[rows]
        if isinstance(norm, ops.RmsNorm) and norm.weights and not norm.group:
            return weights.vectors[norm.weights] * np.float32(norm.scale)
        return np.ones(rows.columns, np.float32)

    found = {}
    for own, following in pairwise(graph.all_of(ops.Experts)):
        router = makers[following.inputs[1]]
        if isinstance(router, ops.MatMul) and router.inputs[0].columns == own.inputs[0].columns:
            undone = norm_weights(own.inputs[0])
            factors = norm_weights(router.inputs[0]) / np.where(abs(undone) > 1e-12, undone, np.float32(np.inf))
            plan = _routing_plan(router, following, weights)
            found[own.stem] = Lookahead(plan, factors.astype(np.float32), following.routing.k)
    return found


def _routing_plan(router: ops.MatMul, mixture: ops.Experts, weights: Weights) -> Plan:
    matrix = weights.matrices[router.weights]
    x = Argument(matrix.inputs)
    logits = Buffer(matrix.outputs)
    chosen = Argument(mixture.routing.k, I32)
    routing = router_of(mixture, matrix.outputs, weights.vectors).step(logits, chosen, Buffer(chosen.width))
    return Plan(fuse([linear.step([matrix], x, logits), routing]), x, chosen)
