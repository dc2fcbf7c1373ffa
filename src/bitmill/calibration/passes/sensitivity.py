"""Measures what each matrix's rounding costs the model, in KL divergence.

Each matrix gets a trial rounding, which shows the error that it alone causes in its block's output.
What such an error does to the logits is measured by probes: copies of the hidden states that pass through rounded
matrices in one kind of block, such as attention, or in one band of layers, and through float ones elsewhere.

    cost = error in the block * the kind's factor * the band's factor * the encoding's relative error
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bitmill.calibration.data.windows import Windows
from bitmill.calibration.effort import Effort
from bitmill.calibration.float_model.interpreter import Interpreter, Values, embedded, matrix_inputs
from bitmill.calibration.float_model.matrices import Key, importance
from bitmill.calibration.float_model.structure import ResidualBlock
from bitmill.calibration.grids.hessian import Hessian, uniform
from bitmill.calibration.grids.rounding import round_to
from bitmill.calibration.passes.budget import TRIAL, Inventory, KlCosts, relative_losses
from bitmill.calibration.passes.expert_trials import ExpertTrials
from bitmill.calibration.passes.output import FloatOutput
from bitmill.calibration.passes.rotation import Rotated
from bitmill.calibration.resume import ResumeCheckpoint
from bitmill.graph.operations import Experts, MatMul
from bitmill.quant.floats import Floats

_MAX_OVER_TYPICAL = 16

Probe = str | int  # A kind of block, named for one of its matrices, or a band.


@dataclass(frozen=True)
class Sensitivity:
    costs: KlCosts
    table: Hessian  # The embedding's.


def measure_sensitivity(
    model: Rotated,
    windows: Windows,
    inventory: Inventory,
    effort: Effort,
    resume: ResumeCheckpoint,
    advance: Callable[[], None],
) -> Sensitivity:
    """Calls `advance` after each layer."""
    window = windows.length // 2
    text = windows.calibration(count=effort.sensitivity_windows, length=window)
    probed_windows = min(effort.probed_windows, len(windows.fitted) // 2)  # The rest make the trials' Hessians.
    layers = model.structure.layers
    bands = [layer * min(effort.bands, len(layers)) // len(layers) for layer in range(len(layers))]
    outside = model.outside()

    def start() -> _Walk:
        rows = model.embedding()[text.ids]
        walk = _Walk(embedded(model, rows, text), probed_windows, window, inventory)
        rounded = TRIAL.round(rows[: walk.probed], uniform(rows.shape[1])).floats
        walk.probes["embedding"] = embedded(model, rounded, text)
        return walk

    def through(layer: int, band: int, walk: _Walk) -> None:
        own = outside | model.layer(layer)
        for block in layers[layer]:
            walk.through(model, block, Interpreter(model, own, text), band)

    steps = [partial(through, layer, band) for layer, band in enumerate(bands)]
    for walk, _ in resume.walk("sensitivity", start, steps):  # noqa: B007 (the last is wanted)
        advance()

    output = FloatOutput(model, text, walk.values, walk.probed)
    measured = {probe: output.divergence(values) for probe, values in walk.probes.items()}
    costs = _explain(measured, walk.errors, walk.places)
    table, table_costs = output.tables(measured["embedding"], inventory.candidates.grids)
    return Sensitivity(
        {key: [cost * r for r in walk.curves[key.name]] for key, cost in costs.items()} | table_costs, table
    )


class _Walk:
    """The float stream and the probes, on their way through the layers.

    The probed rows are kept out of the Hessians, because errors are smaller on rows that shaped them.

    A probe keeps each window's first token exact. Whether a trial breaks that token's path is a matter of chance,
    and if it did, one probe would claim the whole budget. The matrices on that path stand out by their own errors.
    """

    def __init__(self, values: Values, windows: int, window: int, inventory: Inventory) -> None:
        self._keys = inventory.shapes
        self._grids = inventory.candidates.grids
        self.values = values
        self.probed = windows * window
        self._firsts = slice(0, self.probed, window)
        self.probes: dict[Probe, Values] = {}
        self.places: dict[Key, tuple[str, int]] = {}  # Each matrix's two probes.
        self.errors: dict[Key, float] = {}
        self.curves: dict[str, list[float]] = {}

    def probed_values(self) -> Values:
        return {rows: floats[: self.probed] for rows, floats in self.values.items()}

    def through(self, model: Rotated, block: ResidualBlock, interpreter: Interpreter, band: int) -> None:
        before = self.probed_values()
        exact = interpreter.run(block, self.values, kept=matrix_inputs(block))
        matters = importance(exact[block.output]) * interpreter.text.emphasis
        trial: dict[Key, Floats] = {}
        for first, *others in block.units:
            if not isinstance(first, Experts | MatMul):
                continue
            x = exact[first.inputs[0]]
            emphasis = np.ones_like(matters) if block.serves_other_tokens(first) else matters / matters.mean()
            names = [each.weights for each in (first, *others) if isinstance(each, MatMul)]
            keys = list(filter(self._keys.__contains__, map(Key, names)))
            if not keys and isinstance(first, MatMul):
                continue
            hadamard_transform = model.hadamard_of(first.inputs[0], x.shape[1])
            hessian = Hessian.of(x[self.probed :], emphasis[self.probed :], hadamard_transform)
            if isinstance(first, Experts):
                inners = interpreter.inners[first]
                inner_hadamard = model.hadamard_of_width(inners[0].shape[1])
                experts = ExpertTrials(
                    interpreter.mixtures[first], x, inners, matters, self.probed, hessian, inner_hadamard
                )
                found, curves = experts.run(self._grids)
                trial |= {key: each.weights for key, each in found.items()}
                self.errors |= {key: each.error for key, each in found.items()}
                self.curves |= curves
            for key in keys:
                trial[key] = round_to(TRIAL, interpreter.own[key.name], hessian).floats
                self.curves[key.name] = relative_losses(interpreter.own[key.name], hessian, self._grids)
                output = interpreter.run(block, before, {key: trial[key]})[block.output]
                error = _mean_square(output - exact[block.output][: self.probed], matters[: self.probed])
                self.errors[key] = error * float(matters.sum())
        place = (min((key.kind for key in trial), default=""), band)
        self.places |= dict.fromkeys(trial, place)
        for probe in place if trial else ():
            self.probes.setdefault(probe, before)
        for probe, values in self.probes.items():
            own = trial if probe in place else {}
            self.probes[probe] = probed = interpreter.run(block, values, own)
            for rows in probed.keys() - values.keys():
                probed[rows][self._firsts] = exact[rows][self._firsts]
        self.values = {rows: floats for rows, floats in exact.items() if rows in block.needed_later}


def _mean_square(errors: Floats, emphasis: Floats) -> float:
    return float(np.average(np.square(errors).sum(axis=1), weights=emphasis))


def _explain(
    measured: dict[Probe, float], errors: dict[Key, float], places: dict[Key, tuple[str, int]]
) -> dict[Key, float]:
    """Scales the errors by kind and by band in turn, until each probe's matrices add up to what it measured.

    A few matrices have huge errors on a few tokens, as where the last layer removes the sink of attention. A token's
    divergence is bounded, so those must not take all of a probe's. Their excess counts by its square root.
    """
    kinds = {key.kind for key in errors}
    default = {kind: np.median([error for key, error in errors.items() if key.kind == kind]) for kind in kinds}
    bounded = {key: min(error, _MAX_OVER_TYPICAL * float(default[key.kind])) for key, error in errors.items()}
    costs = dict(bounded)
    for axis in (1, 0) * 4:
        sums: dict[Probe, float] = defaultdict(float)
        for key, cost in costs.items():
            sums[places[key][axis]] += cost
        factors = {probe: measured[probe] / (total or 1) for probe, total in sums.items()}
        costs = {key: cost * factors[places[key][axis]] for key, cost in costs.items()}
    return {key: cost * math.sqrt(errors[key] / (bounded[key] or 1)) for key, cost in costs.items()}
