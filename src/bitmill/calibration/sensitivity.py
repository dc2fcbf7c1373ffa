"""Measures what each matrix's rounding costs the model, in KL divergence.

Each matrix gets a trial rounding, which shows the error that it alone causes in its block's output.
What such an error does to the logits is measured by probes: copies of the hidden states that pass
through rounded matrices of one kind, or in one band of layers, and through float ones elsewhere.

    cost = error in the block * the kind's factor * the band's factor * the encoding's relative error
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from bitmill.calibration.blocks import Block, Branch, Key, Share, first_emphasis, importance, normed
from bitmill.calibration.budget import TRIAL, KlCosts, relative_losses
from bitmill.calibration.layers import blocks_of
from bitmill.calibration.output import Output
from bitmill.calibration.rotation import Rotated
from bitmill.calibration.rounding import Hessian, uniform
from bitmill.calibration.windows import Windows
from bitmill.graph.operations import Experts
from bitmill.quant.floats import Floats

_WINDOWS = 16  # Of half the usual length, for more variety.
_PROBED_WINDOWS = 2
_BANDS = 8
# Other text will use other experts, so each counts as if it had this much more of an average one's use.
_LEAST_USE = 0.15

Probe = str | int  # A kind of matrix, or a band.


@dataclass(frozen=True)
class Sensitivity:
    costs: KlCosts
    table: Hessian  # The embedding's.


def measure_sensitivity(model: Rotated, windows: Windows, advance: Callable[[], None]) -> Sensitivity:
    """Calls `advance` after each block."""
    graph = model.graph
    window = windows.ids.shape[1] // 2
    text = windows.calibration(every=max(len(windows.ids) // _WINDOWS, 1), length=window)
    hidden = model.embedding()[text.ids] * np.float32(graph.embedding.scale)
    walk = _Walk(hidden, _PROBED_WINDOWS * window, _kinds(model))
    bands = {
        str(layer): layer * min(_BANDS, len(graph.layer_stages)) // len(graph.layer_stages)
        for layer in range(len(graph.layer_stages))
    }
    for layer, band in enumerate(bands.values()):
        walk.probes.setdefault(band, hidden[: walk.probed].copy())
        for block in blocks_of(model, layer, model.layer(layer), text.lengths):
            walk.through(block, band)
            advance()

    output = Output(model, hidden, walk.probed)
    measured = {probe: output.divergence(states) for probe, states in walk.probes.items()}
    places = {key: (key.kind, bands[key.name.partition(".")[0]]) for key in walk.errors}
    costs = _explain(measured, walk.errors, places)
    table, table_costs = output.tables(measured["embedding"])
    return Sensitivity(
        {key: [cost * r for r in walk.curves[key.name]] for key, cost in costs.items()} | table_costs, table
    )


def _kinds(model: Rotated) -> list[str]:
    names = []
    for residual in chain.from_iterable(model.layers):
        if isinstance(residual.writer, Experts):
            names += residual.writer.projections
        else:
            names += [linear.weights for linear in (*residual.readers, residual.writer)]
    return list(dict.fromkeys(Key(name).kind for name in names))


class _Walk:
    """The float stream and the probes, on their way through the layers."""

    def __init__(self, hidden: Floats, probed: int, kinds: list[str]) -> None:
        self._hidden = hidden
        self.probed = probed
        self.probes: dict[Probe, Floats] = {kind: hidden[:probed].copy() for kind in kinds}
        self.probes["embedding"] = uniform(hidden.shape[1]).round(hidden[:probed], TRIAL).floats
        self.errors: dict[Key, float] = {}
        self.curves: dict[str, list[float]] = {}

    def through(self, block: Block, band: int) -> None:
        x = normed(self._hidden, block.residual.norm)
        shares = block.shares(x)
        inners = block.forward(self._hidden, x, shares)
        matters = importance(self._hidden)
        probes = {probe: normed(states, block.residual.norm) for probe, states in self.probes.items()}
        uses = np.array([share.gains**2 @ matters[share.rows] for share in shares])
        typical = block.branches[int(np.argsort(uses)[len(uses) // 2])]

        def try_branch(branch: Branch, share: Share, inner: Floats) -> tuple[dict[Key, float], list[Floats]]:
            # The first rows are kept out of the Hessians, because errors are smaller on rows that shaped them.
            rows = share.rows
            emphasis = share.emphasis * matters[share.rows]
            emphasis = emphasis / emphasis.mean()
            count = int(np.searchsorted(rows, self.probed))
            first = Hessian.of(x[rows[count:]], first_emphasis(emphasis[count:], block.is_attention))
            last = Hessian.of(inner[count:], emphasis[count:])
            matrices = [*((matrix, first) for matrix in branch.first), (branch.last, last)]
            trial = {matrix.key: hessian.round(matrix.weights, TRIAL).floats for matrix, hessian in matrices}
            if branch is typical:
                self.curves |= {
                    matrix.key.name: relative_losses(matrix.weights, hessian) for matrix, hessian in matrices
                }

            changes = []
            for probe, states in probes.items():
                own = {key: weights for key, weights in trial.items() if probe in (key.kind, band)}
                changes.append(branch.with_weights(own)(states[rows[:count]]) * share.gains[:count, None])
            sample = slice(self.probed)
            return _errors(branch, trial, x[rows[sample]], inner[sample], emphasis[sample]), changes

        counted = (uses + _LEAST_USE * uses.mean()) / (1 + _LEAST_USE)
        for share, use, (errors, changes) in zip(shares, counted, block.map(try_branch, shares, inners), strict=True):
            self.errors |= {key: float(error * use) for key, error in errors.items()}
            for states, change in zip(self.probes.values(), changes, strict=True):
                states[share.rows[: len(change)]] += change


def _errors(branch: Branch, trial: dict[Key, Floats], x: Floats, inner: Floats, emphasis: Floats) -> dict[Key, float]:
    """The mean squared error in a branch's output, with each matrix in turn rounded."""
    last = branch.last
    wrong = {
        m.key: (branch.with_weights({m.key: trial[m.key]}).inner(x) - inner) @ last.weights.T for m in branch.first
    }
    wrong[last.key] = inner @ (trial[last.key] - last.weights).T
    return {key: float(np.average(np.square(error).sum(axis=1), weights=emphasis)) for key, error in wrong.items()}


def _explain(
    measured: dict[Probe, float], errors: dict[Key, float], places: dict[Key, tuple[str, int]]
) -> dict[Key, float]:
    """Scales the errors by kind and by band in turn, until each probe's matrices add up to what it measured."""
    costs = dict(errors)
    for axis in (1, 0) * 4:
        sums: dict[Probe, float] = defaultdict(float)
        for key, cost in costs.items():
            sums[places[key][axis]] += cost
        factors = {probe: measured[probe] / (total or 1) for probe, total in sums.items()}
        costs = {key: cost * factors[places[key][axis]] for key, cost in costs.items()}
    return costs
