"""What Hugging Face's cache holds of a model.

The layout is that of huggingface_hub's guide "Understand caching". A whole download is recognized from it directly,
because importing the hub's client would slow every start.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from bitmill.base import caches
from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.files import visible_files
from bitmill.base.model_files import ADAPTER_WEIGHTS, ModelFile
from bitmill.checkpoints.gguf.file import part_names
from bitmill.checkpoints.safetensors.file import INDEX, WHOLE, shards
from bitmill.checkpoints.store.hub.names import HubName

# If one of these matters and is missing, the other files show that.
_SHOWN_BY_OTHERS = (ModelFile.PROCESSOR_CHAT_TEMPLATE, ModelFile.MODELOPT_CONFIG, ModelFile.GENAI_CONFIG)


@dataclass(frozen=True)
class Snapshot:
    """A download that has all its weights."""

    commit: str
    path: Path
    lacking: list[str] = field(default_factory=list)  # Files that the repository is known to have.
    unsure: list[str] = field(default_factory=list)  # Files that it may have.

    def as_it_is(self, name: HubName) -> Path:
        """Uses the files that are cached, for when the hub is out of reach."""
        folder = self.path if self.path.is_dir() else self.path.parent
        needed = _needed_if_present(folder)
        if lacking := [file for file in self.lacking if file in needed or file not in _SHOWN_BY_OTHERS]:
            raise FileNotFoundError(
                f"The download of {name.repository} stopped before {', '.join(lacking)}, "
                "and Hugging Face is out of reach. Connect to it, and try again."
            )
        if unsure := [file for file in self.unsure if file in needed]:
            raise FileNotFoundError(
                f"The download of {name.repository} may lack {', '.join(unsure)}, and Hugging Face is out of reach. "
                f"Connect to it once. If the download is whole, you can also give its path: {self.path}"
            )
        return self.path


def current(name: HubName) -> Snapshot | None:
    return _whole(name, _snapshot(repository_folder(name), name.revision or "main"))


def adapter_of(name: HubName) -> Path | None:
    folder = _snapshot(repository_folder(name), name.revision or "main") / name.folder
    is_whole = (folder / ModelFile.ADAPTER_CONFIG).is_file() and any(
        (folder / each).is_file() for each in ADAPTER_WEIGHTS
    )
    return folder if is_whole else None


def any_other(name: HubName) -> Snapshot | None:
    """The main branch may have moved on with another file's download, or the model was fetched by its commit."""
    folders = [] if name.revision else list(repository_folder(name).glob("snapshots/*"))
    folders.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
    return next(filter(None, (_whole(name, folder) for folder in folders)), None)


def within_entry(path: Path) -> Path:
    """People also give the cache's models--owner--name folder."""
    return _snapshot(path, "main") if (path / "snapshots").is_dir() and (path / "refs/main").is_file() else path


def holds(name: HubName, revision: str | None, file: str) -> bool:
    return (_snapshot(repository_folder(name), revision or "main") / name.folder / file).is_file()


def is_settled(name: HubName, file: str) -> bool:
    """Whether a file has been downloaded, or is known not to exist."""
    snapshot = _snapshot(repository_folder(name), name.revision or "main")
    return any((folder / name.folder / file).exists() for folder in (snapshot, _absent(snapshot)))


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


def repository_folder(name: HubName) -> Path:
    return cache() / f"models--{name.repository.replace('/', '--')}"


def repository_id(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")


def record_absent(snapshot: Path, files: Iterable[str]) -> None:
    """Records missing files as the hub's client does, so that the next start knows that the download is whole."""
    with contextlib.suppress(OSError):
        for file in files:
            marker = _absent(snapshot) / file
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def record_download(file: Path) -> None:
    """Records which files were downloaded.

    Where the cache has no links, as often on Windows, nothing else tells a download from a user's own file.
    """
    if not file.is_symlink():
        with contextlib.suppress(OSError):
            _receipt(file).parent.mkdir(parents=True, exist_ok=True)
            _receipt(file).touch()


def downloaded_files(snapshot: Path) -> dict[Path, Path]:
    """Returns each file that the hub's client put in a snapshot, with the blob that holds it, which may be missing."""
    listing = set(_listing(snapshot) or ())
    blobs = snapshot.parent.parent / "blobs"
    found = {}
    for file in snapshot.rglob("*"):
        if file.is_symlink():
            if (blob := Path(os.path.normpath(file.parent / file.readlink()))).parent.resolve() == blobs.resolve():
                found[file] = blobs / blob.name
        elif file.is_file() and (file.relative_to(snapshot).as_posix() in listing or _receipt(file).exists()):
            found[file] = file
    return found


def damaged_files(name: HubName, cached: Snapshot) -> dict[str, Path]:
    """Finds damaged files, and returns them by their names in the repository.

    A blob is named by its SHA-256, or by its id in Git.
    """
    snapshot = _snapshot(repository_folder(name), cached.commit)
    is_gguf = cached.path.suffix.lower() == ".gguf"
    damaged = {}
    for file, blob in downloaded_files(snapshot).items():
        is_used = file.name in part_names(cached.path.name) if is_gguf else file.suffix.lower() != ".gguf"
        if is_used and blob.is_file() and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
            start = hashlib.sha1(b"blob %d\0" % blob.stat().st_size) if len(blob.name) == 40 else hashlib.sha256()
            with blob.open("rb") as opened:
                if hashlib.file_digest(opened, start.copy).hexdigest() != blob.name:
                    damaged[file.relative_to(snapshot).as_posix()] = file
    return damaged


def _receipt(file: Path) -> Path:
    return caches.root() / "downloads" / caches.digest([str(file.resolve()), file.stat().st_size])


def _needed_if_present(folder: Path) -> list[str]:
    """Returns the files without which this model would run, but otherwise than its makers meant."""
    config, tokenizer_config = (
        Config.read(folder / each, optional=True) for each in (ModelFile.CONFIG, ModelFile.TOKENIZER_CONFIG)
    )
    classes = " ".join(config.several("architectures", str))
    if classes and not re.search("CausalLM|Generation|SequenceClassification", classes):
        return [ModelFile.TOKENIZER_CONFIG, ModelFile.MODULES]
    if "SequenceClassification" in classes:
        return [ModelFile.TOKENIZER_CONFIG]
    templates = [ModelFile.CHAT_TEMPLATE, ModelFile.PROCESSOR_CHAT_TEMPLATE]
    has_template = "chat_template" in tokenizer_config or any((folder / each).is_file() for each in templates)
    return [ModelFile.TOKENIZER_CONFIG, ModelFile.GENERATION_CONFIG, *([] if has_template else templates)]


def _snapshot(entry: Path, revision: str) -> Path:
    with contextlib.suppress(OSError):
        revision = (entry / "refs" / revision).read_text().strip() or revision
    return entry / "snapshots" / revision


def _absent(snapshot: Path) -> Path:
    return snapshot.parent.parent / ".no_exist" / snapshot.name


def _listing(snapshot: Path) -> list[str] | None:
    """Returns the repository's files, if the hub's client has kept their list."""
    from huggingface_hub import errors, get_cached_repo_tree

    repository = snapshot.parent.parent
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError, ValueError):
        tree = get_cached_repo_tree(repository_id(repository), revision=snapshot.name, cache_dir=repository.parent)
        return [each.path for each in tree] or None
    return None


def _whole(name: HubName, snapshot: Path) -> Snapshot | None:
    folder = snapshot / name.folder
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
        expected = [*ModelFile] if file or weights[0].name == WHOLE else [*ModelFile, INDEX]
        if all(map(Path.is_file, weights)):
            missing = [each for each in expected if not (folder / each).is_file() and not (absent / each).exists()]
            path = folder / (file or "")
            if not missing or (listing := _listing(snapshot)) is None:
                return Snapshot(snapshot.name, path, unsure=missing)
            record_absent(snapshot, {name.folder + each for each in missing} - set(listing))
            return Snapshot(snapshot.name, path, lacking=[each for each in missing if name.folder + each in listing])
    return None
