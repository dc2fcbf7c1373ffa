"""Gets a model onto the disk, and says beforehand what that will take."""

import os
from functools import partial
from pathlib import Path

import typer

from bitmill.base.memory import room_for_weights, usable_memory
from bitmill.checkpoints import opening, recipe
from bitmill.checkpoints.store.hub import locate, tower_files
from bitmill.checkpoints.store.hub.sizes import Planned
from bitmill.cli import terminal


def fetch(name: str, bits: int | str | None = None, *, any_family: bool = False, will_run: bool = False) -> Path:
    """Downloads a model.

    With `will_run`, a user at a terminal is asked before a model that will not fit is downloaded.
    """
    recipe.check_bits(bits)
    vet = (lambda settings: None) if any_family else opening.vet
    path = locate(name, None, vet, partial(_announce, name, bits, will_run))
    if path.suffix.lower() == ".gguf" and ".gguf" not in name.lower():
        terminal.note(f"{name} is {path.name}.")
    return path


def fetch_for_images(name: str, path: Path) -> None:
    def announce(planned: Planned) -> None:
        terminal.note(f"Downloading its vision tower, {planned.name}: {terminal.size(planned.nbytes)}.", "none")

    if not os.path.lexists(name):
        tower_files.complete(path, announce)


def fit_in_memory(name: str, nbytes: int, float_weights: int | None, is_mixture: bool | None = None) -> str:
    """What follows a size, and with what to do if it is too large. Before a download, `is_mixture` is not known."""
    memory = f"the {terminal.size(usable_memory())} of memory here"
    if nbytes <= room_for_weights():
        return f"which fits {memory}."
    problem = f"which {'does not fit' if nbytes > usable_memory() else 'barely fits'} {memory}."
    advice = recipe.width_that_fits(name, room_for_weights(), float_weights)
    offload = "runs all the same, more slowly, and reads its experts from disk as they are needed."
    if is_mixture is None:
        return f"{problem} {advice}\nA mixture of experts {offload}"
    return f"{problem} It {offload}" if is_mixture else f"{problem} {advice}"


def _announce(name: str, bits: int | str | None, will_run: bool, planned: Planned) -> None:
    weights = planned.float_weights
    nbytes = planned.nbytes if weights is None else recipe.rounded_bytes(weights, bits)
    width = "It" if weights is None else f"At bits={bits or recipe.DEFAULT_BITS} it"
    left = f", of which {terminal.size(planned.missing_bytes)} is left" * (planned.missing_bytes < planned.nbytes)
    terminal.note(f"Downloading {planned.name}: {terminal.size(planned.nbytes)}{left}.", "none")
    fit = f"{width} takes about {terminal.size(nbytes)}, {fit_in_memory(name, nbytes, weights)}"
    terminal.note(fit, "none" if nbytes <= room_for_weights() else "yellow")
    if will_run and nbytes > usable_memory() and terminal.can_ask():
        typer.confirm("Download it all the same?", abort=True, err=True)
