"""From a float model to a quantized one on disk."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from bitmill.base import atomic
from bitmill.base.memory import require_memory
from bitmill.base.progress import Progress, silently
from bitmill.calibration.data import windows
from bitmill.calibration.data.synthetic import write_synthetic_set
from bitmill.calibration.effort import EFFORTS
from bitmill.calibration.grids.candidates import OWN
from bitmill.calibration.grids.hessian import uniform
from bitmill.calibration.onnx_matrices import is_onnx_file, quantize_onnx
from bitmill.calibration.passes import scores
from bitmill.calibration.passes.budget import Inventory
from bitmill.calibration.passes.fitting import fit
from bitmill.calibration.passes.rotation import Rotated
from bitmill.calibration.passes.sensitivity import measure_sensitivity
from bitmill.calibration.quantize_options import PathLike, QuantizeOptions
from bitmill.calibration.report import Report, with_scores
from bitmill.calibration.resume import ResumeCheckpoint
from bitmill.calibration.stages import Stages
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.genai.onnx_file import OnnxFile
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.checkpoints.stored import folder
from bitmill.runtime.pool import get_num_threads
from bitmill.text.processor import TextProcessor


def quantize_model(
    hub_name_or_path: PathLike,
    output: PathLike,
    *,
    bits: int | str | None = None,
    bits_per_weight: float | None = None,
    calibration: PathLike | None = None,
    calibrate: bool = False,
    mix: bool = True,
    effort: str = "quick",
    trellis: bool = True,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Saves a float model, quantized, as a folder that `load` opens, or as a .gguf or .onnx file for other programs.

    With `calibration`, the path of a text, weights are fitted to the model's activations on that text. Unless
    `mix` is false, it is blended with prose, code, other languages and chat that the model writes. With `calibrate`,
    or `bits_per_weight` alone, that mix is the whole text. Otherwise weights are rounded as `load` rounds them.
    `bits_per_weight` is a budget for the whole model, 4.5 by default, and `bits` one width in its place.
    `effort` is "quick" or "thorough". Without `trellis`, a folder has only evenly spaced levels.
    An ONNX file keeps its graph, and its matrices are rounded to nearest.
    `progress(what, done, total)` is called along the way.
    """
    choices = QuantizeOptions(bits, bits_per_weight, calibration, calibrate, mix, effort, trellis, seed)
    calibrated = choices.is_calibrated
    work = EFFORTS[effort]
    seed = int(seed)
    output = Path(output).expanduser()
    progress = progress or silently
    if is_onnx_file(hub_name_or_path):
        return quantize_onnx(OnnxFile(Path(hub_name_or_path).expanduser()), output, choices, overwrite, progress)
    target = choices.destination(output, overwrite=overwrite)
    source = find_checkpoint(hub_name_or_path)
    if source.is_quantized:
        raise ValueError(f"{hub_name_or_path} is quantized already. Run it as it is, or start from the float model.")
    is_causal = source.is_causal
    processor = TextProcessor(source.text, source.config)
    tokenizer = processor.tokenizer
    weights = source.float_weights
    source = source.without_copied_head()
    if not is_causal or ("sentence_embedding" in source.config and (calibrated or "head" not in source.tensors)):
        source = source.for_embedding()
    source.graph()
    source = target.accept(source, bits)
    tower = target.tower_of(source)
    output.resolve().parent.mkdir(parents=True, exist_ok=True)
    with atomic.staging(output if output.is_dir() else output.resolve().parent, output.name):
        pass  # Fails now, if nothing could be written later.
    if not calibrated:
        saved = target.save(
            source, folder.by_layer(target.rounded(source, bits, progress), progress), tower and tower.at_width(bits)
        )
        return Report(saved.nbytes, 8 * saved.tensor_bytes / weights)

    if calibration is None and not source.predicts:
        raise ValueError("A model that embeds cannot write a text to calibrate on. Give one with --calibration.")
    model = Rotated(source, seed, must_fold=target.candidates is not OWN)
    graph = model.graph
    mix = mix and source.predicts and _can_write(source, hub_name_or_path, must=calibration is None)
    given = []
    if choices.file:
        given = windows.from_file(choices.file, tokenizer, graph, work.file_windows)
    candidates = OWN.with_trellises(work.beam_width) if trellis and target.candidates is OWN else target.candidates
    inventory = Inventory.of(source, graph, candidates)
    if bits is None:
        inventory.spare_bytes(choices.budget)
    count = work.mixed_in if given else work.without_file
    working_bytes = inventory.working_bytes(graph, len(given) + (count + work.chats) * mix)
    require_memory(f"Calibrating {hub_name_or_path}", working_bytes, "Do not calibrate it")
    origin = (source.config.entries, source.text.tokenizer, processor.template.source)
    settings = (mix, bits, choices.budget, effort, trellis, seed)
    resume = ResumeCheckpoint(graph, source.files, origin, str(output.resolve()), given, settings)
    write = partial(write_synthetic_set, source, processor, count, work.chats, seed, progress)
    written = resume.once("text", write) if mix else []
    text = windows.Windows.of(given + written, tokenizer, graph)
    if not model.rotates_residual:
        problem = "No rotation of the residual stream is exact for this model in this format"
        warnings.warn(f"{problem}, so it is calibrated without one.", stacklevel=2)

    stages = Stages(progress, model.structure, measures_sensitivity=bits is None)
    with threadpool_limits(get_num_threads()):
        exact = scores.HeldOutStates(source, text.held_out, stages.advancing("Running the float model"))
        if bits is None:
            advance = stages.advancing("Measuring sensitivity")
            sensitivity = measure_sensitivity(model, text, inventory, work, resume, advance)
            encodings = inventory.allocate(choices.budget, sensitivity.costs)
            table = sensitivity.table
        else:
            encodings = inventory.at_width(int(bits))
            table = uniform(graph.hidden_size)
        shards = fit(model, text.calibration(), encodings, table, work, resume, stages.advancing("Quantizing"))
        saved = target.save(source, shards, tower and model.tower(tower).at_width(bits))
    resume.discard()
    rounded = scores.HeldOutStates(
        replace(saved.reopen(), predicts=source.predicts), text.held_out, stages.advancing("Scoring")
    )
    report = Report(saved.nbytes, 8 * saved.tensor_bytes / inventory.weights)
    return with_scores(report, exact, rounded, text.held_out_kinds) if source.predicts else report


def _can_write(source: Checkpoint, name: PathLike, *, must: bool) -> bool:
    """Whether the model fits in memory, which it must do to generate the synthetic calibration set."""
    try:
        require_memory(f"Writing text with {name}", recipe.estimated_bytes(source, None), "Calibrate on a file alone")
    except MemoryError:
        if must:
            raise
        problem = f"{name} is too large to generate the synthetic calibration set here"
        warnings.warn(f"{problem}, so it is calibrated on your text alone.", stacklevel=3)
        return False
    return True
