"""The models that are served, by their names. A request can choose among them, and cannot name any other file."""

import math
import os
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from bitmill.base import caches
from bitmill.base.progress import Progress, silently
from bitmill.checkpoints.description import Task, as_it_is_meant, describe
from bitmill.checkpoints.recipe import ENCODER_BITS
from bitmill.checkpoints.store import short_names
from bitmill.checkpoints.store.cached_models import CachedModel, cached_models
from bitmill.engine.engine import AnyModel, Engine, EngineStats
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.loading import Loader
from bitmill.server.errors import ApiError
from bitmill.server.residency import Residency, Slot

KEEP_ALIVE_SECONDS = 300
WRITING: tuple[Task, ...] = ("chat", "complete")
ANY_TASK: tuple[Task, ...] = (*WRITING, "embed", "rank")
_SECONDS_PER_LISTING = 2  # So that a busy server does not scan the disk for each request.
_CANNOT_LOAD = (ValueError, TypeError, OSError, MemoryError)


class ModelRegistry:
    def __init__(
        self,
        engine: Engine,
        models: Mapping[str, AnyModel],
        options: LoadOptions | None = None,
        keep_alive: float = math.inf,
    ) -> None:
        """`models` are in the engine, and stay there. `options` and `keep_alive` are for those that come later."""
        self.engine = engine
        self._options = options or LoadOptions()
        self.residency = Residency(engine, self._options.memory_gb, keep_alive)
        self._slots = {name: _staying(name, model) for name, model in models.items()}
        self._aliases: dict[str, str] = {}
        self._serves_library = False
        self._stamps: dict[str, object] = {}  # Of each listed model's files, when it was last opened.
        self._refusals: dict[str, str] = {}
        self._listed: dict[str, CachedModel] = {}
        self._listed_at = 0.0
        self._lock = threading.Lock()
        self._opening: dict[str, threading.Lock] = {}

    @classmethod
    def load(
        cls,
        names: Iterable[str | os.PathLike[str]],
        options: LoadOptions,
        progress: Progress = silently,
        *,
        aliases: Mapping[str, str] | None = None,
        keep_alive: float | None = None,
    ) -> "ModelRegistry":
        """With no names, it serves all that `bitmill list` shows. Named models load now, unless they may leave."""
        if keep_alive is not None and math.isnan(keep_alive):
            raise ValueError("keep_alive must be a number of seconds.")
        seconds = KEEP_ALIVE_SECONDS if keep_alive is None else math.inf if keep_alive < 0 else keep_alive
        registry = cls(Engine(), {}, options, seconds)
        registry._serve({name: short_names.in_full(name) for name in map(str, names)}, keep_alive is None, progress)
        for alias, name in (aliases or {}).items():
            try:
                registry._aliases[alias] = registry.find(name).name
            except ApiError as error:
                raise ValueError(f"The alias {alias} names no model. {error}") from None
        return registry

    def _serve(self, places: dict[str, str], stay: bool, progress: Progress) -> None:
        options = self._options
        self._serves_library = not places
        if not places and (options.adapter or options.draft_model or options.revision):
            raise ValueError("An adapter, a draft model or a revision suits one model. Name the model to serve.")
        self._slots = {name: self._slot(name, place) for name, place in places.items()}
        for name, slot in self._slots.items() if stay else ():
            model = _load(places[name], slot.description.writes, options, progress, self.engine.weight_bytes)
            self.engine.add_model(model)
            self._slots[name] = _staying(name, model)

    def all(self) -> dict[str, Slot]:
        """Those that can run, and their aliases. This may read the disk."""
        for listed in self._library().values():
            self._open(listed)
        return self._slots | {alias: self._slots[name] for alias, name in self._aliases.items() if name in self._slots}

    @property
    def loaded(self) -> list[Slot]:
        return [*(slot for slot in self._slots.values() if not slot.load), *self.residency.loaded]

    def stats(self, name: str) -> EngineStats:
        model = next((slot.model for slot in self.loaded if slot.name == name), None)
        return self.engine.stats(model) if isinstance(model, LoadedModel) else EngineStats(0, 0, 0)

    def find(self, name: str | None, tasks: Collection[Task] = ANY_TASK, need: str = "") -> Slot:
        """With no name, it is the first that fits. Of a whole library, only one that is loaded or alone is taken."""
        slot = self._named(name) if name else next((s for s in self.loaded if s.description.task in tasks), None)
        if slot and slot.description.task in tasks:
            return slot
        fitting = list(dict.fromkeys(each for each in self.all().values() if each.description.task in tasks))
        if not name and fitting and (len(fitting) == 1 or not self._serves_library):
            return fitting[0]
        names = ", ".join(each.name for each in fitting)
        advice = f"Choose from: {names}." if fitting else "Start the server with one that can."
        raise ApiError(400, f"This request needs a model that can {need}. {advice}", param="model")

    def _named(self, wanted: str) -> Slot:
        aliased = {alias.lower(): name for alias, name in self._aliases.items()}
        wanted = aliased.get(wanted.lower()) or aliased.get(wanted.lower().removesuffix(":latest"), wanted)
        is_fresh = time.monotonic() - self._listed_at < _SECONDS_PER_LISTING and short_names.named(wanted, self._listed)
        library = self._listed if is_fresh else self._library()
        names = list(library if self._serves_library else self._slots)
        if not (name := short_names.named(wanted, names)):
            known = f"The models are: {', '.join(names)}." if names else "`bitmill pull OWNER/MODEL` downloads one."
            message = f"The model {wanted!r:.200} was not found: it is not served here. {known}"
            raise ApiError(404, message, param="model", code="model_not_found")
        if self._serves_library:
            self._open(library[name])
        if not (slot := self._slots.get(name)):
            raise ApiError(400, f"{name} does not run. {self._refusals.get(name, '')}", param="model")
        return slot

    def _library(self) -> dict[str, CachedModel]:
        if not self._serves_library:
            return {}
        listed = {each.name: each for each in cached_models() if each.is_whole}
        with self._lock:
            self._listed, self._listed_at = listed, time.monotonic()
            self._slots = {name: slot for name, slot in self._slots.items() if name in listed}
            self._stamps = {name: stamps for name, stamps in self._stamps.items() if name in listed}
        return listed

    def _open(self, listed: CachedModel) -> None:
        """Reads what a model is, unless its files are as they were."""
        with self._opening.setdefault(listed.name, threading.Lock()):
            slot = None
            stamps: object = None
            try:
                if (stamps := caches.stamps(listed.files)) == self._stamps.get(listed.name):
                    return
                slot = self._slot(listed.name, listed.offline_name)
            except _CANNOT_LOAD as error:
                self._refusals[listed.name] = str(error)
            with self._lock:
                others = {name: each for name, each in self._slots.items() if name != listed.name}
                self._slots = dict(sorted((others | ({listed.name: slot} if slot else {})).items()))
                self._stamps[listed.name] = stamps

    def _slot(self, name: str, place: str) -> Slot:
        source = as_it_is_meant(place, self._options.revision)
        bits = self._options.bits if source.predicts else ENCODER_BITS
        source_is_quantized = source.is_quantized
        description = describe(source, bits)

        def load(held_bytes: int) -> AnyModel:
            options = self._options
            if self._serves_library and source_is_quantized:  # `bits` is then for those that have a choice.
                options = replace(options, bits=None)
            try:
                return _load(place, description.writes, options, silently, held_bytes)
            except _CANNOT_LOAD as error:
                raise ApiError(400, f"{name} cannot be loaded. {error}", param="model") from None

        return Slot(name, description, load)


def _staying(name: str, model: AnyModel) -> Slot:
    assert model.description
    return Slot(name, model.description, None, model, model.nbytes)


def _load(name: str, writes: bool, options: LoadOptions, progress: Progress, held_bytes: int) -> AnyModel:
    """Of the options, only the revision applies to encoders."""
    if writes:
        return Loader(name, options, progress, held_bytes, may_download_later=False).language_model()
    return Loader(name, LoadOptions(bits=ENCODER_BITS, revision=options.revision), progress, held_bytes).encoder()
