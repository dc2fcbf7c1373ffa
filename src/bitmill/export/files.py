"""An export's files, which appear together or not at all."""

import abc
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from bitmill.caches import housekeeping
from bitmill.checkpoints.checkpoint import Checkpoint


class Exporter(abc.ABC):
    @abc.abstractmethod
    def __init__(self, source: Checkpoint) -> None:
        """From the float model. Refuses one that the format cannot express."""

    @staticmethod
    @abc.abstractmethod
    def paths(path: Path) -> list[Path]:
        """All that it writes. The model's own file comes last."""

    @abc.abstractmethod
    def write(self, model: Checkpoint, path: Path) -> int:
        """Returns the bytes that its tensors take."""


def check_free(paths: list[Path], *, overwrite: bool) -> None:
    for path in reversed(paths):
        if path.is_dir():
            raise FileExistsError(f"{path} is a folder. Choose another name.")
        if os.path.lexists(path) and not overwrite:
            raise FileExistsError(f"{path} exists. Choose another place, or add --overwrite to replace it.")


@contextlib.contextmanager
def staged(paths: list[Path], *, overwrite: bool) -> Iterator[Path]:
    """Yields where to write the last path, with the others beside it.

    The model's own file is the first to go and the last to come, so it is never seen with another's companions.
    """
    staging = housekeeping.partial_beside(paths[-1])
    (former := staging / "former").mkdir(parents=True)
    try:
        yield staging / paths[-1].name
        for path in paths:
            with (staging / path.name).open("r+b") as file:
                os.fsync(file.fileno())
        check_free(paths, overwrite=overwrite)
        with contextlib.ExitStack() as undoing:
            old = [(path, former / path.name) for path in reversed(paths) if os.path.lexists(path)]
            for source, target in [*old, *((staging / path.name, path) for path in paths)]:
                source.rename(target)
                undoing.callback(target.rename, source)
            undoing.pop_all()
        housekeeping.remove(former)
    finally:
        if not former.exists() or not any(former.iterdir()):  # What could not be put back is not thrown away.
            housekeeping.remove(staging)
