"""What Hugging Face's cache holds of a model. It is read directly, because importing the hub's client is slow."""

import contextlib
import shutil
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from bitmill.formats.errors import FormatError
from bitmill.formats.files import read_json, visible_files
from bitmill.formats.gguf.file import part_names
from bitmill.formats.hub.names import SETTINGS, HubName
from bitmill.formats.safetensors.file import INDEX, WHOLE, shards


@dataclass(frozen=True)
class Snapshot:
    """A download that has all its weights."""

    commit: str
    path: Path
    lacking: list[str] = field(default_factory=list)  # Files that the repository is known to have.
    unsure: list[str] = field(default_factory=list)  # Files that it may have.

    def as_it_is(self, name: HubName) -> Path:
        """For when the hub is out of reach."""
        if self.lacking:
            raise FileNotFoundError(
                f"The download of {name.repository} stopped before {', '.join(self.lacking)}, "
                "and Hugging Face is out of reach. Connect to it, and try again."
            )
        if unsure := [file for file in self.unsure if file in SETTINGS[:5]]:
            warnings.warn(
                f"Hugging Face is out of reach, so {name.repository} runs without {', '.join(unsure)}, "
                "which it may or may not have.",
                stacklevel=2,
            )
        return self.path


def current(name: HubName) -> Snapshot | None:
    return _whole(name, _snapshot(_entry(name), name.revision or "main"))


def any_other(name: HubName) -> Snapshot | None:
    """The main branch may have moved on with another file's download, or the model was fetched by its commit."""
    folders = [] if name.revision else list(_entry(name).glob("snapshots/*"))
    folders.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
    return next(filter(None, (_whole(name, folder) for folder in folders)), None)


def within_entry(path: Path) -> Path:
    """People also give the cache's models--owner--name folder."""
    return _snapshot(path, "main") if (path / "snapshots").is_dir() and (path / "refs/main").is_file() else path


def holds(name: HubName, revision: str | None, file: str) -> bool:
    return (_snapshot(_entry(name), revision or "main") / name.folder / file).is_file()


def require_room(what: str, nbytes: int) -> None:
    nearest = next(folder for folder in (cache(), *cache().resolve().parents) if folder.exists())
    if nbytes > (free := shutil.disk_usage(nearest).free):
        raise OSError(
            f"{what} takes {nbytes / 1e9:.1f} GB, and {cache()} has {free / 1e9:.1f} GB free. "
            "Make room, as with `bitmill rm`, or set HF_HUB_CACHE to another disk."
        )


def cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).expanduser()


def record_absent(snapshot: Path, files: Iterable[str]) -> None:
    """As the hub's client does, so that the next start knows that the download is whole."""
    with contextlib.suppress(OSError):
        for file in files:
            marker = _absent(snapshot) / file
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _entry(name: HubName) -> Path:
    return cache() / "--".join(["models", *name.repository.split("/")])


def _snapshot(entry: Path, revision: str) -> Path:
    with contextlib.suppress(OSError):
        revision = (entry / "refs" / revision).read_text().strip() or revision
    return entry / "snapshots" / revision


def _absent(snapshot: Path) -> Path:
    return snapshot.parent.parent / ".no_exist" / snapshot.name


def _listing(snapshot: Path) -> list[str] | None:
    """The repository's files, which newer clients keep."""
    with contextlib.suppress(FormatError):
        return list(read_json(snapshot.parent.parent / "trees" / f"{snapshot.name}.json").get("files") or ()) or None
    return None


def _whole(name: HubName, snapshot: Path) -> Snapshot | None:
    folder = snapshot / name.folder
    listing = _listing(snapshot)
    file = name.file and name.file.removeprefix(name.folder)
    absent = _absent(snapshot) / name.folder
    with contextlib.suppress(OSError, FormatError):
        is_only_gguf = (
            (absent / WHOLE).exists() and (absent / INDEX).exists() and not visible_files(folder, ".safetensors")
        )
        if not file and (name.type or is_only_gguf):
            at_hand = filter(Path.is_file, folder.rglob("*"))
            file = name.gguf_among({each.relative_to(folder).as_posix(): each.stat().st_size for each in at_hand})
        if file and file.lower().endswith(".gguf"):
            parts = [folder / part for part in part_names(file)]
            return Snapshot(snapshot.name, parts[0]) if all(map(Path.is_file, parts)) else None
        weights = [folder / file] if file else shards(folder)
        # Without their index, some of the shards cannot be told from all.
        expected = SETTINGS if file or weights[0].name == WHOLE else (*SETTINGS, INDEX)
        if all(map(Path.is_file, weights)):
            missing = [each for each in expected if not (folder / each).is_file() and not (absent / each).exists()]
            path = folder / (file or "")
            if listing is None:
                return Snapshot(snapshot.name, path, unsure=missing)
            return Snapshot(snapshot.name, path, lacking=[each for each in missing if name.folder + each in listing])
    return None
