"""Finds on disk what can draft for a model. Nothing is downloaded."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from bitmill.base.housekeeping import size_of
from bitmill.base.model_files import ModelFile
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.drafters import Drafter, drafter_in
from bitmill.checkpoints.gguf.file import DRAFTER_PREFIX, Gguf
from bitmill.checkpoints.gguf.file_names import model_of
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.checkpoints.store import ollama
from bitmill.checkpoints.store.cached_models import CachedModel, cached_models
from bitmill.checkpoints.store.hub import snapshots
from bitmill.checkpoints.store.hub.names import HubName
from bitmill.checkpoints.weights import open_weights
from bitmill.text.tokenizers.tokenizer import Tokenizer

_ASSISTANT = "-assistant"
_MAX_BYTES_PER_WEIGHT = 4
_PROBE = "Draft 1,024 more tokens: naïve_café(東京)"  # Two vocabularies that agree on this are taken for one.


def drafter_at_hand(name: str | os.PathLike[str], source: Checkpoint) -> Drafter | None:
    """Returns the model's own head, or else a drafter that goes by its name. Of several widths, it takes the least."""
    if own := drafter_in(source.stored, source):
        return own
    with contextlib.suppress(PermissionError):  # A file can be read in a folder that cannot be listed.
        if beside := sorted(filter(Path.exists, _published_beside(name, source)), key=lambda each: each.stat().st_size):
            return drafter_in(open_weights(beside[0]), source)
    return None


def smaller_model(source: Checkpoint, max_weights: float, max_bytes: float) -> str | None:
    """Returns the name of the smallest model on disk that is within these sizes, and has the same vocabulary."""
    tokenizer = Tokenizer(source.text.tokenizer, source.text.tokenizer_config)
    found = {}
    for model in cached_models():
        # Many are no model that bitmill runs, and their faults are not this one's.
        with contextlib.suppress(ValueError, OSError), warnings.catch_warnings(action="ignore"):
            path = _path_of(model)
            if model.is_whole and (model.downloaded_bytes or size_of(path)) <= max_weights * _MAX_BYTES_PER_WEIGHT:
                other = open_checkpoint(path)
                nbytes = recipe.estimated_bytes(other, None)
                weights = nbytes * 2 if other.is_quantized else other.float_weights  # At about 4 bits.
                is_small = weights <= max_weights and nbytes <= max_bytes
                if is_small and other.is_meant_to_write and have_one_vocabulary(other, tokenizer):
                    found[model.name] = nbytes
    return min(found, key=found.__getitem__, default=None)


def have_one_vocabulary(source: Checkpoint, tokenizer: Tokenizer) -> bool:
    own = Tokenizer(source.text.tokenizer, source.text.tokenizer_config)
    return own.encode(_PROBE, add_start=False) == tokenizer.encode(_PROBE, add_start=False)


def _path_of(model: CachedModel) -> Path:
    """Its name would do, but that may start a download."""
    configs = [path for path in model.paths if path.name == ModelFile.CONFIG]
    return min(configs or model.paths or [Path(model.name)], key=lambda path: (len(path.parts), path))


def _published_beside(name: str | os.PathLike[str], source: Checkpoint) -> Iterator[Path]:
    path = source.stored.path
    if ollama.is_named(name):
        yield from filter(None, [ollama.layers_of(str(name)).get("draft")])
    elif isinstance(source.stored, Gguf):
        for file in (*path.parent.iterdir(), *path.parent.glob("MTP/*")):
            is_drafter = file.name.lower().startswith(DRAFTER_PREFIX) and file.suffix.lower() == ".gguf"
            if is_drafter and model_of(file.name[len(DRAFTER_PREFIX) :]) == model_of(path.name):
                yield file
    elif (beside := Path(f"{path.absolute()}{_ASSISTANT}")).is_dir():
        yield beside
    elif path.parent.name == "snapshots":
        assistant = HubName(snapshots.repository_id(path.parent.parent) + _ASSISTANT)
        if cached := snapshots.current(assistant) or snapshots.any_other(assistant):
            yield cached.path
