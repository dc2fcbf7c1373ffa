"""From a float model to a quantized one on disk."""

import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from bitmill import checks
from bitmill.calibration import scores, windows
from bitmill.calibration.budget import Inventory
from bitmill.calibration.destinations import destination
from bitmill.calibration.fitting import fit
from bitmill.calibration.menus import OWN, WIDTHS
from bitmill.calibration.rotation import Rotated
from bitmill.calibration.rounding import uniform
from bitmill.calibration.sensitivity import measure_sensitivity
from bitmill.calibration.structure import Structure
from bitmill.checkpoints import recipe, stored
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.runtime.memory import require_memory
from bitmill.runtime.pool import get_num_threads
from bitmill.runtime.progress import Progress, silently
from bitmill.text.conventions import Conventions

DEFAULT_BUDGET = 4.5

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Report:
    nbytes: int  # Of all its files.
    bits_per_weight: float  # All tensors' bits, over the float model's weights. Tables that stay in files do not count.
    # These need a calibration, and are measured on text that it did not see.
    perplexity: float | None = None
    float_perplexity: float | None = None
    kl_divergence: float | None = None


def quantize_model(
    hub_name_or_path: PathLike,
    output: PathLike,
    *,
    bits: int | str | None = None,
    bits_per_weight: float | None = None,
    calibration: PathLike | None = None,
    calibrate: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Saves a float model, quantized, as a folder that `load` opens, or as a .gguf or .onnx file for other programs.

    With `calibration`, the path of a text, weights are fitted to the model's activations on that text. With
    `calibrate`, or `bits_per_weight` alone, the model writes the text itself. Otherwise they are rounded to nearest.
    `bits_per_weight` is a budget for the whole model, 4.5 by default, and `bits` one width in its place.
    `progress(what, done, total)` is called along the way.
    """
    calibrated = calibrate or calibration is not None or bits_per_weight is not None
    _check_choices(bits, bits_per_weight, calibration, calibrate, calibrated)
    seed = checks.integer("seed", seed, 0, 2**64)
    output = Path(output).expanduser()
    progress = progress or silently
    target = destination(output, recipe.table_bits(bits, bits_per_weight), overwrite=overwrite)
    source = find_checkpoint(hub_name_or_path)
    if source.is_quantized:
        raise ValueError(f"{hub_name_or_path} is quantized already. Run it as it is, or start from the float model.")
    is_causal = source.is_causal
    tokenizer = Conventions(source.text, source.config).tokenizer
    weights = source.float_weights
    source = source.without_copied_head()
    if not is_causal or ("sentence_embedding" in source.config and (calibrated or "head" not in source.tensors)):
        source = source.for_embedding()
    source.graph()
    target.accept(source, bits)
    output.resolve().parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=output.resolve().parent).close()  # Fails now, if nothing could be written later.
    if not calibrated:
        saved = target.save(source, stored.by_layer(target.rounded(source, bits), progress))
        return Report(saved.nbytes, 8 * saved.tensor_bytes / weights)

    if calibration is None and not source.predicts:
        raise ValueError("A model that embeds cannot write a text to calibrate on. Give one with --calibration.")
    model = Rotated(source, seed, must_fold=target.menu is not OWN)
    graph = model.graph
    text = None if calibration is None else windows.from_file(Path(calibration).expanduser(), tokenizer, graph)
    inventory = Inventory.of(source, graph, target.menu)
    budget = DEFAULT_BUDGET if bits_per_weight is None else bits_per_weight
    if bits is None:
        inventory.spare_bytes(budget)
    writing = recipe.estimated_bytes(source, None) if text is None else 0
    require_memory(
        f"Calibrating {hub_name_or_path}", max(inventory.working_bytes(graph), writing), "Do not calibrate it"
    )
    text = text or windows.written_by(source, tokenizer, source.graph(), seed, progress)
    if not model.turns_stream:
        problem = "No rotation of the residual stream is exact for this model in this format"
        warnings.warn(f"{problem}, so it is calibrated without one.", stacklevel=2)

    stages = _Stages(progress, model.structure, measures_sensitivity=bits is None)
    with threadpool_limits(get_num_threads()):
        exact = scores.Run(source, text.held_out, stages.advancing("Running the float model"))
        if bits is None:
            sensitivity = measure_sensitivity(model, text, inventory, stages.advancing("Measuring sensitivity"))
            encodings = inventory.allocate(budget, sensitivity.costs)
            table = sensitivity.table
        else:
            encodings = inventory.at_width(int(bits))
            table = uniform(graph.hidden_size)
        shards = fit(model, text.calibration(), encodings, table, stages.advancing("Quantizing"))
        saved = target.save(source, shards)
    rounded = scores.Run(replace(saved.reopen(), predicts=source.predicts), text.held_out, stages.advancing("Scoring"))
    size = (saved.nbytes, 8 * saved.tensor_bytes / inventory.weights)
    if not source.predicts:
        return Report(*size)
    float_perplexity, perplexity, divergence = scores.compare(exact, rounded)
    return Report(*size, perplexity, float_perplexity, divergence)


def _check_choices(
    bits: int | str | None,
    bits_per_weight: float | None,
    calibration: PathLike | None,
    calibrate: bool,
    calibrated: bool,
) -> None:
    recipe.check_bits(bits)
    if bits is not None and bits_per_weight is not None:
        raise ValueError("Give bits for one width, or bits per weight for a budget, but not both.")
    if calibrate and calibration is not None:
        raise ValueError("Give a calibration text, or let the model write one with calibrate, but not both.")
    if calibrated and bits is not None and bits not in WIDTHS:
        raise ValueError(f"Calibration takes bits from {WIDTHS[0]} to {WIDTHS[-1]}, not {bits!r}.")
    if bits_per_weight is not None and not 0 < checks.number("bits_per_weight", bits_per_weight) <= 16:
        raise ValueError(f"bits_per_weight must be above 0 and at most 16, not {bits_per_weight}.")


class _Stages:
    """One measure of progress for all the work, so that the time left is the whole job's."""

    def __init__(self, progress: Progress, structure: Structure, *, measures_sensitivity: bool) -> None:
        layers = len(structure.layers)
        blocks = sum(map(len, structure.layers))
        # How many steps each stage has, and about how long one takes.
        self._costs = {
            "Running the float model": (layers + 1, 2),
            "Measuring sensitivity": (blocks * measures_sensitivity, 8),
            "Quantizing": (blocks, 18),
            "Scoring": (layers + 1, 1),
        }
        self._progress = progress
        self._done = 0
        self._total = sum(n * cost for n, cost in self._costs.values())

    def advancing(self, what: str) -> Callable[[], None]:
        def advance() -> None:
            self._done += self._costs[what][1]
            self._progress(what, self._done, self._total)

        self._progress(what, self._done, self._total)
        return advance
