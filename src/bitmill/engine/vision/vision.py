"""What a loaded model needs in order to see. None of it is read until the first image comes."""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from cachetools import LRUCache

from bitmill.base import caches, cancellation
from bitmill.base.errors import FormatError
from bitmill.base.image_input import ImageInput, Size
from bitmill.base.memory import require_memory
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.store.model_cache import CacheEntry
from bitmill.checkpoints.towers.checkpoint import TowerCheckpoint
from bitmill.checkpoints.towers.source import CannotSee, TowerSource
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.memory_limit import MemoryLimit
from bitmill.engine.vision.prompt_images import Crop, PromptImages
from bitmill.engine.vision.tower_runner import TowerRunner
from bitmill.graph.packing import Packing
from bitmill.models.towers.tower import Tower
from bitmill.text.limits import PromptTooLong
from bitmill.text.templates.image_parts import ImageTexts
from bitmill.text.tokenizers.tokenizer import Tokenizer

_CROP_CACHE_BYTES = 128 << 20  # A chat sends its images again with each message, and decoding a photo takes a while.


class Vision:
    def __init__(self, name: str, model: Checkpoint, options: LoadOptions, *, may_download: bool) -> None:
        self.source = TowerSource.of(model, options.mmproj)
        self.memory_limit: MemoryLimit | None = None
        self._name = name
        self._options = options
        self._may_download = may_download
        self._tower: Tower | None = None
        self._checkpoint: TowerCheckpoint | None = None
        self._runner: TowerRunner | None = None
        self._key = ""  # It stands for the tower's weights and settings.
        self._start_caches()

    def __getstate__(self) -> dict[str, Any]:
        """A model pickles with its weights, and so with its tower's."""
        if self.source.is_at_hand:
            with contextlib.suppress(ValueError, OSError):  # An image then gets that error in the other process.
                self.runner()
        return {key: each for key, each in self.__dict__.items() if key not in ("_lock", "_crops", "_crops_lock")} | {
            "_checkpoint": None
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._start_caches()

    @property
    def nbytes(self) -> int:
        return self._runner.weights.nbytes if self._runner else 0

    def texts(self, images: list[ImageInput], context: int) -> ImageTexts:
        """Returns how these images are written in a prompt. That takes only their headers."""
        try:
            tower = self.tower()
        except CannotSee as reason:
            raise ValueError(f"{images[0].place} is an image, and {self._name} cannot see: {reason}") from None
        tokens = sum(tower.tokens(crop) for image in images for crop in tower.crop_sizes(image.size))
        if tokens > context:
            raise PromptTooLong(f"{tokens:,} tokens in images alone (max_image_tokens would lower that)", context)
        return ImageTexts(tower.marker, tower.in_text, [tower.text_of(image.size) for image in images])

    def placed(self, images: list[ImageInput], ids: list[int], tokenizer: Tokenizer, party: str) -> PromptImages:
        """Decodes the images of a prompt with these ids."""
        tower = self.tower()
        runner = self.runner()
        crops = [crop for image in images for crop in self._crops_of(image, tower, party)]
        placeholders = np.flatnonzero(np.array(ids) == tokenizer.specials.get(tower.placeholder, -1))
        if len(placeholders) != sum(crop.blocks.width * crop.blocks.height for crop in crops):
            raise FormatError(
                f"{self._name} takes no images: its tokenizer lacks the special token {tower.placeholder}."
            )
        return PromptImages(runner, crops, placeholders)

    def tower(self) -> Tower:
        if self._tower is None:
            self._once(self._open)
        assert self._tower
        return self._tower

    def runner(self) -> TowerRunner:
        if self._runner is None:
            self._once(self._load)
        assert self._runner
        return self._runner

    def _start_caches(self) -> None:
        self._lock = threading.Lock()
        self._crops_lock = threading.Lock()
        self._crops: LRUCache[tuple[str, bytes], list[Crop]] = LRUCache(_CROP_CACHE_BYTES, _bytes_of)

    def _once(self, work: Callable[[], object]) -> None:
        with self._lock:
            if self._runner is None:
                work()

    def _open(self) -> TowerCheckpoint:
        if self._checkpoint is None:
            opened = self.source.open(self._options.max_image_tokens, may_download=self._may_download)
            self._checkpoint = opened.at_width(self._options.bits)
            self._tower = opened.tower
        return self._checkpoint

    def _load(self) -> None:
        checkpoint = self._open()
        entry = CacheEntry.of_tower(checkpoint.stored.files, checkpoint.settings, self._options.bits)
        if file := entry.read():
            graph, weights = file.graph, file.weights
        else:
            require_memory(f"The vision tower of {self._name}", checkpoint.nbytes, "Send it only text")
            graph = checkpoint.graph()
            weights = Packing(graph, checkpoint.tensors, compiles=False).whole()
            with contextlib.suppress(OSError):  # A cache that is read-only or full costs only time.
                entry.write(graph, [weights], weights.nbytes)
        runner = TowerRunner(checkpoint.tower, graph, weights)
        if self.memory_limit:
            self.memory_limit.reserve(weights.nbytes, f"The vision tower of {self._name}")
        self._key = caches.digest([entry.name, self._options.max_image_tokens])
        self._runner = runner
        self._checkpoint = None

    def _crops_of(self, image: ImageInput, tower: Tower, party: str) -> list[Crop]:
        """A party finds only its own images in the cache, so that speed tells it nothing of another's."""
        with self._crops_lock:
            if crops := self._crops.get((party, image.digest)):
                return crops
        cancellation.check()
        crops = []
        for index, pixels in enumerate(tower.crops(image.decoded())):
            digest = hashlib.sha256(f"{self._key} {index} ".encode() + image.digest).digest()
            crops.append(Crop(pixels, digest, tower.blocks(Size(pixels.shape[1], pixels.shape[0]))))
        if _bytes_of(crops) <= _CROP_CACHE_BYTES:
            with self._crops_lock:
                self._crops[party, image.digest] = crops
        return crops


def _bytes_of(crops: list[Crop]) -> int:
    return sum(crop.pixels.nbytes for crop in crops)
