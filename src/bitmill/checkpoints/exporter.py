"""What every exporter does."""

import abc
import os
from pathlib import Path

from bitmill.base import atomic
from bitmill.checkpoints.checkpoint import Checkpoint


class Exporter(abc.ABC):
    source: Checkpoint  # The float model, in the order in which it must be rounded.

    @abc.abstractmethod
    def __init__(self, source: Checkpoint) -> None:
        """Takes the float model. Refuses one that the format cannot express."""

    @staticmethod
    @abc.abstractmethod
    def paths(path: Path) -> list[Path]:
        """Lists the files that the exporter writes. The model's own file comes last."""

    @abc.abstractmethod
    def write(self, model: Checkpoint, path: Path) -> int:
        """Returns the bytes that its tensors take."""

    def stored_with(self, name: str) -> str:
        """Matrices for which this is the same become one tensor, and so must have one type."""
        return name

    def install(self, staged: Path, path: Path) -> None:
        """Moves all that it has written into place."""
        atomic.install(staged, path)


def check_free(paths: list[Path], *, overwrite: bool) -> None:
    for path in reversed(paths):
        if path.is_dir():
            raise FileExistsError(f"{path} is a folder. Choose another name.")
        if os.path.lexists(path) and not overwrite:
            raise FileExistsError(f"{path} exists. Choose another place, or add --overwrite to replace it.")
        atomic.require_replaceable(path)
