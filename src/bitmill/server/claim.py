"""A request's hold on the model that it asks for."""

import time
from collections.abc import Collection

from bitmill.checkpoints.description import Task
from bitmill.engine.engine import AnyModel
from bitmill.engine.loaded_encoder import LoadedEncoder
from bitmill.engine.loaded_model import LoadedModel
from bitmill.server.errors import ApiError
from bitmill.server.registry import ANY_TASK, WRITING, ModelRegistry
from bitmill.server.residency import Slot


class Claim:
    """One request's hold on its model. Asking for one that is not in memory raises `NotLoaded`."""

    def __init__(self, registry: ModelRegistry) -> None:
        self.registry = registry
        self.slot: Slot | None = None
        self.keep_alive: float | None = None  # Seconds, if the request says.
        self.started = time.perf_counter()
        self.seconds_loading = 0.0

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        if self.slot:
            self.registry.residency.release(self.slot, self, self.keep_alive)

    def language_model(self, name: str | None) -> tuple[str, LoadedModel]:
        own_name, model = self.model(name, WRITING, "write text")
        assert isinstance(model, LoadedModel)
        return own_name, model

    def encoder(self, name: str | None, *, ranks: bool) -> tuple[str, LoadedEncoder]:
        task: Task = "rank" if ranks else "embed"
        own_name, model = self.model(name, [task], task)
        assert isinstance(model, LoadedEncoder)
        return own_name, model

    def model(self, name: str | None, tasks: Collection[Task] = ANY_TASK, need: str = "run") -> tuple[str, AnyModel]:
        self.slot = self.slot or self.registry.find(name, tasks, need)
        return self.slot.name, self.registry.residency.hold(self.slot, self)

    def unload(self, name: str | None) -> None:
        """The model leaves once its requests have ended."""
        self.slot = self.registry.find(name, need="run")
        if not self.slot.load:
            raise ApiError(400, f"{self.slot.name} was named at the start, and stays. Start with --keep-alive.")
        self.keep_alive = 0
