"""Finds and loads the draft model that the `draft` option means."""

import contextlib
import os
import warnings
from dataclasses import replace

from bitmill.base.errors import FormatError
from bitmill.base.progress import Progress
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.drafters import Drafter, drafter_in, is_only_drafter
from bitmill.checkpoints.opening import find_checkpoint, vet_draft
from bitmill.checkpoints.store.drafts import drafter_at_hand, have_one_vocabulary
from bitmill.checkpoints.store.hub import locate
from bitmill.checkpoints.store.model_cache import CacheEntry
from bitmill.checkpoints.weights import open_weights
from bitmill.engine.decoder import Decoder
from bitmill.engine.fitting import Fitting
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.speculative.draft_model import DraftModel
from bitmill.engine.weight_loading import load_decoder
from bitmill.graph.packing import Packing


def asked_for(name: str | os.PathLike[str], source: Checkpoint, options: LoadOptions) -> Drafter | Checkpoint | None:
    """Returns a drafter, or a smaller model. It comes before any work, so that memory is kept for it."""
    if draft := options.draft_model:
        files = open_weights(locate(draft, None, vet_draft))
        if not is_only_drafter(files):
            return find_checkpoint(draft)
        if drafter := drafter_in(files, source):
            return drafter
        raise ValueError(f"{draft} is no drafter for {name}. Choose the one that was published for it.")
    if options.draft != "mtp":
        return None
    if drafter := drafter_at_hand(name, source):
        return drafter
    raise ValueError(
        f"{source.source} has no multi-token head of a kind that bitmill runs, and no drafter lies beside it. "
        'Give a drafter\'s name as the draft, or use draft="auto".'
    )


def bytes_of(draft: Drafter | Checkpoint | None, bits: int | str | None) -> int:
    if isinstance(draft, Drafter):
        return recipe.estimated_bytes(draft.checkpoint, bits)
    return recipe.estimated_bytes(draft, None) if draft else 0


def load_draft(
    draft: Drafter | Checkpoint | None, target: LoadedModel, fitting: Fitting, progress: Progress
) -> DraftModel | None:
    if isinstance(draft, Drafter):
        return _load_drafter(draft, target.decoder, fitting)
    if draft:
        return _load_smaller_model(draft, target, fitting, progress)
    return _load_unasked(target.decoder, fitting) if fitting.options.draft == "auto" else None


def _load_unasked(target: Decoder, fitting: Fitting) -> DraftModel | None:
    """Nobody has asked for it, so it takes only memory that is spare, and its faults stop nothing."""
    try:
        drafter = drafter_at_hand(fitting.name, fitting.source)
        if drafter and fitting.has_room(target, bytes_of(drafter, fitting.bits)):
            return _load_drafter(drafter, target, fitting)
    except (FormatError, OSError) as error:
        warnings.warn(f"{fitting.name} runs without its drafter. {error}", stacklevel=2)
    return None


def _load_drafter(drafter: Drafter, target: Decoder, fitting: Fitting) -> DraftModel:
    kernel = fitting.options.kernel
    shared = {name: matrix for name, matrix in target.weights.matrices.items() if name in drafter.shared}
    drafter = replace(drafter.at_width(fitting.bits), shared=tuple(shared))  # A copied head has been dropped.
    entry = CacheEntry.of(fitting.source, fitting.bits or recipe.DEFAULT_BITS, kernel, drafter.checkpoint)
    if (file := entry.read()) and file.has_whole_experts():
        graph, weights = file.graph, file.weights
    else:
        graph = drafter.graph()
        weights = Packing(graph, drafter.checkpoint.tensors, kernel, kv_bits=fitting.kv_bits, shared=shared).whole()
        with contextlib.suppress(OSError):
            entry.write(graph, [weights], weights.nbytes)
    weights.matrices |= shared
    return DraftModel(Decoder(graph, weights, fitting.kv_bits, target))


def _load_smaller_model(source: Checkpoint, target: LoadedModel, fitting: Fitting, progress: Progress) -> DraftModel:
    name = str(fitting.options.draft_model)
    if not source.is_causal or not have_one_vocabulary(source, target.processor.tokenizer):
        raise ValueError(f"The draft {name} has another vocabulary. Choose a smaller model of the same family.")
    own = Fitting(name, source, None, LoadOptions(), fitting.held_bytes)
    _, decoder = load_decoder(own, progress, lambda: None)
    return DraftModel(decoder)
