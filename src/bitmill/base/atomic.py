"""The one writer of files and folders. After a kill at any moment, a path holds its old content or its new.

New content is made in a hidden staging folder, which is locked while its process lives, and then renamed into place.
"""

import contextlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

COMMITTED = ".bitmill-committed"  # In a folder: its new files, while they are moved in.
_OBSOLETE = ".obsolete"  # In that: the names of the old files that no new one replaces.
_STAGING = re.compile(r"\..*\.[0-9a-f]{8}\.partial")
_SECONDS_TO_LOCK = 3600  # A younger staging folder that is not set up may be about to be.


@contextlib.contextmanager
def staging(parent: Path, name: str) -> Iterator[Path]:
    """Yields an empty folder under `parent` that no other user can look into, and then removes it."""
    import filelock  # It is slow to import.

    clear_leftovers(parent)
    outer = _staging_path(parent, name)
    try:
        outer.mkdir(mode=0o700)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write in {parent}: {error.strerror}") from None
    try:
        with filelock.FileLock(outer / "lock", thread_local=False):
            (outer / "new").mkdir()
            yield outer / "new"
    finally:
        shutil.rmtree(outer, ignore_errors=True)


def is_staging(path: Path) -> bool:
    return bool(_STAGING.fullmatch(path.name))


def clear_leftovers(folder: Path) -> None:
    """Removes the staging folders of processes that were killed."""
    import filelock

    for path in filter(is_staging, folder.glob(".*.partial")):
        with contextlib.suppress(OSError):  # Such as that it is locked.
            if not (path / "new").exists() and time.time() - path.stat().st_mtime < _SECONDS_TO_LOCK:
                continue
            if path.is_dir():
                with filelock.FileLock(path / "lock", timeout=0):
                    pass
                shutil.rmtree(path)
            else:
                path.unlink()


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields where to write a file's new content. A cache that has checksums need not be `durable`."""
    path = path.resolve()
    with staging(path.parent, path.name) as folder:
        yield folder / path.name
        if durable:
            install(folder / path.name, path)
        else:
            (folder / path.name).replace(path)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as new:
        new.write_bytes(content)


def write_cache_entry(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Writes a file that has its own checksum. It takes no lock, so it is safe while a fork is waiting."""
    new = _staging_path(path.parent, path.name)
    try:
        new.touch(mode)
        new.write_bytes(content)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def _staging_path(parent: Path, name: str) -> Path:
    return parent / f".{name:.64}.{uuid.uuid4().hex[:8]}.partial"


def install(new: Path, path: Path) -> None:
    """Moves a staged file into place, with the owner and permissions of any that is there."""
    _make_ready(new, path)
    new.replace(path)


def require_replaceable(path: Path) -> None:
    """Refuses, before any long work, a file that renaming cannot replace."""
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not an ordinary file. Choose another name.")
    if str(path.resolve()) in {mount.mountpoint for mount in psutil.disk_partitions(all=True)}:
        raise OSError(f"{path} is mounted by itself, so it cannot be replaced safely. Mount its folder instead.")


@contextlib.contextmanager
def replacing_folder(folder: Path, old_files: Collection[str], like: str) -> Iterator[Path]:
    """Yields where to write the files that take the place of `old_files`. Those that are new get the rights of `like`.

    A folder that exists stays the same folder, since it may be a mount point or a shell's working directory. One
    rename inside it commits the change, and `finish` does the rest. Whoever reads the folder calls that first.
    """
    folder = folder.resolve()
    exists = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staging(folder if exists else folder.parent, folder.name) as new:
        yield new
        names = {file.name for file in new.iterdir()}
        for name in names:
            _make_ready(new / name, folder / (name if name in old_files else like))
        if exists:
            (new / _OBSOLETE).write_text(json.dumps(sorted(set(old_files) - names)))
            _make_ready(new / _OBSOLETE, new / _OBSOLETE)
        new.rename(folder / COMMITTED if exists else folder)
        finish(folder)


def finish(folder: Path) -> None:
    """Completes a change to a folder that was committed. Any number of processes may do so at once."""
    committed = folder / COMMITTED
    if not committed.is_dir() or committed.is_symlink():
        return
    with contextlib.suppress(FileNotFoundError):
        obsolete = json.loads((committed / _OBSOLETE).read_text())
        for file in (file for file in folder.iterdir() if file.name in obsolete):
            file.unlink(missing_ok=True)
        (committed / _OBSOLETE).unlink()
    for file in list(committed.glob("[!.]*")):
        with contextlib.suppress(FileNotFoundError):
            file.replace(folder / file.name)
    shutil.rmtree(committed, ignore_errors=True)


def _make_ready(new: Path, old: Path) -> None:
    with new.open("r+b") as file:
        os.fsync(file.fileno())
    if old.exists():
        with contextlib.suppress(OSError, AttributeError):  # Only some may give a file away, and Windows has no chown.
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
        with contextlib.suppress(PermissionError):  # Some file systems have no permissions.
            shutil.copystat(old, new)  # Unlike copymode, it keeps access control lists.
            os.utime(new)
