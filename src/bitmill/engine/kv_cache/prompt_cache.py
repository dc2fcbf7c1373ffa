"""The prompt cache keeps sequences on disk, for later processes. It holds their pages as they are, and so their bits.

Each full KV block is a file, named by the model and the block's key, so a chat's turns and prompts that start alike
share files. That serves attention over the whole context. What cannot be rewound, which is a sliding window or a
recurrent state, is one more file for each snapshot. A file ends in a checksum of its name and its content.
"""

import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from bitmill.base import atomic, housekeeping
from bitmill.checkpoints.store.prompts import NAME_LENGTH, NAMES, folder
from bitmill.engine.kv_cache.block_keys import Content, ExtraKeys
from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.kernels.attention.pages import PAGE

MIN_TOKENS = 2 * PAGE  # Fewer are not worth a visit to the disk.
_MAX_UNWRITTEN = 16  # Sequences. They hold memory, so a disk that falls further behind misses some.
_CHECKSUM_BYTES = 16

_Files = dict[Path, list[memoryview]]
_writer = ThreadPoolExecutor(1, "bitmill-prompts")  # Python lets it finish before it exits.


class PromptCache:
    def __init__(self, model_key: str, prefix: str, max_bytes: float, new_sequence: Callable[[], Sequence]) -> None:
        """`model_key` stands for all that shapes the pages besides their tokens. Names start with `prefix`."""
        self._prefix = prefix
        self._model_key = model_key.encode()
        self._max_bytes = max_bytes
        self._new_sequence = new_sequence
        self._folder = folder()
        self._places = threading.Semaphore(_MAX_UNWRITTEN)
        self._has_snapshots = new_sequence().reach < float("inf")

    def keep(self, extra_keys: ExtraKeys, sequence: Sequence) -> None:
        """Writes a sequence in the background. A prompt that comes again must compute its last token."""
        length = len(sequence.ids) if sequence.is_recurrent else (len(sequence.ids) - 1) // PAGE * PAGE
        if length >= MIN_TOKENS and sequence.can_rewind(length) and self._places.acquire(blocking=False):
            twin = sequence.fork()
            twin.rewind(length)
            _writer.submit(self._write, extra_keys, twin).add_done_callback(lambda _: self._places.release())

    def length_at_hand(self, extra_keys: ExtraKeys, tokens: list[int], least: int) -> int:
        """Returns how long a start of `tokens` the files hold, or 0 if that is less than `least`."""
        if len(tokens) < least:
            return 0
        content = extra_keys.content(tokens)
        keys = extra_keys.block_keys(content)
        names = set(os.listdir(self._folder)) if self._folder.is_dir() else set()  # noqa: PTH208 (it is much faster)
        blocks = next((i for i, key in enumerate(keys[1:]) if self._path(key).name not in names), len(keys) - 1)
        if not self._has_snapshots:
            return blocks * PAGE if blocks * PAGE >= least else 0
        step = 1 if self._new_sequence().is_recurrent else PAGE
        lengths = range(min(len(tokens), (blocks + 1) * PAGE - 1) // step * step, least - 1, -step)
        return next((each for each in lengths if self._snapshot_path(keys, content, each).name in names), 0)

    def read(self, extra_keys: ExtraKeys, tokens: list[int]) -> Sequence | None:
        """A damaged file is deleted, so its tokens are computed and written again."""
        sequence = self._new_sequence()
        sequence.take_pages_for(tokens)
        files = dict(self._files(extra_keys, sequence))
        if damaged := [path for path, parts in files.items() if not _read_into(parts, path)]:
            for path in damaged:
                housekeeping.remove(path)
            return None
        _mark_used(files)
        return sequence

    def _write(self, extra_keys: ExtraKeys, sequence: Sequence) -> None:
        files: _Files = {}
        room = self._max_bytes
        for path, parts in self._files(extra_keys, sequence):
            if (room := room - _size(parts)) < 0:
                break
            files[path] = parts
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)
            _mark_used(files)
            new_bytes = sum(_size(parts) for path, parts in files.items() if not path.exists())
            housekeeping.prune(self._folder, NAMES, self._max_bytes - new_bytes)
            for path, parts in files.items():
                if not path.exists():
                    atomic.write_cache_entry(path, b"".join([*parts, _checksum(path, parts)]), mode=0o600)
            _mark_used(files)
        except OSError as error:
            warnings.warn(f"The prompt cache cannot write in {self._folder}: {error.strerror}.", stacklevel=1)

    def _files(self, extra_keys: ExtraKeys, sequence: Sequence) -> Iterator[tuple[Path, list[memoryview]]]:
        content = extra_keys.content(sequence.ids)
        keys = extra_keys.block_keys(content)
        for block, key in enumerate(keys[1:]):
            yield self._path(key), sequence.block_memory(block)
        if self._has_snapshots:
            yield self._snapshot_path(keys, content, len(content)), sequence.snapshot_memory()

    def _snapshot_path(self, keys: list[bytes], content: Content, length: int) -> Path:
        tail = content[length // PAGE * PAGE : length]
        return self._path(b"snapshot" + keys[length // PAGE] + tail.astype("<i8").tobytes())

    def _path(self, key: bytes) -> Path:
        return self._folder / (self._prefix + hashlib.sha256(self._model_key + key).hexdigest())[:NAME_LENGTH]


def _read_into(parts: list[memoryview], path: Path) -> bool:
    """Returns whether the file was sound."""
    try:
        with path.open("rb") as file:
            is_whole = all(file.readinto(part) == len(part) for part in parts)
            return is_whole and file.read(_CHECKSUM_BYTES + 1) == _checksum(path, parts)
    except OSError:
        return False


def _checksum(path: Path, parts: list[memoryview]) -> bytes:
    digest = xxhash.xxh3_128(path.name.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def _size(parts: list[memoryview]) -> int:
    return sum(map(len, parts)) + _CHECKSUM_BYTES


def _mark_used(files: _Files) -> None:
    """The first block last, so that pruning shortens a prompt from its end."""
    for path in reversed(files):
        housekeeping.mark_used(path)
