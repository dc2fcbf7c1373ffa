"""Which models are in memory. One is loaded for its first request, and unloaded when it is idle or in another's way.

Requests only say what they hold and await. `_settle` acts on that, on the driver's thread and so between steps.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from bitmill.base import memory
from bitmill.checkpoints.description import Description
from bitmill.engine.engine import AnyModel, Engine
from bitmill.engine.loaded_model import LoadedModel
from bitmill.server.driver import Driver
from bitmill.server.errors import log

_SECONDS_TO_FREE = 5
_SECONDS_PER_CHECK = 0.1
_MARGIN = 1.1  # For the error of an estimate, and the start of a KV cache.
_USUAL_SCRATCH_BYTES = 100e6


@dataclass(eq=False)
class Slot:
    """A model that is served, whether or not it is in memory."""

    name: str
    description: Description
    load: Callable[[int], AnyModel] | None  # It takes the bytes that others hold. With None, the model always stays.
    model: AnyModel | None = None
    nbytes: int = 0  # Set aside for it, from the start of its loading.
    measured_bytes: int = 0  # Once it has been loaded.
    users: set[object] = field(default_factory=set)
    waiters: dict[object, Future[None]] = field(default_factory=dict)
    is_leaving: bool = False  # It takes no more users, because another model needs its room.
    keep_alive: float = math.inf  # In seconds.
    last_used: float = 0

    @property
    def seconds_left(self) -> float:
        return self.keep_alive if self.users else self.last_used + self.keep_alive - time.monotonic()


class NotLoaded(Exception):
    """Says to ask again once `loaded` is done."""

    def __init__(self, loaded: Future[None]) -> None:
        self.loaded = loaded


class Residency:
    def __init__(self, engine: Engine, memory_gb: float | None, keep_alive: float) -> None:
        self.driver = Driver(engine)
        self.driver.on_tick.append(self._make_way_for_contexts)
        self._engine = engine
        self._is_stated = memory_gb is not None
        self._budget = int(min(memory_gb * 1e9, memory.usable_memory())) if memory_gb else memory.room_for_weights()
        self._keep_alive = keep_alive
        self._lock = threading.Lock()
        self._resident: list[Slot] = []  # Loaded or loading.
        self._queue: list[Slot] = []
        self._unloaded: list[tuple[weakref.ref[object], float]] = []  # Parts of models, and when they were let go.
        self._timer: threading.Timer | None = None

    def hold(self, slot: Slot, user: object) -> AnyModel:
        """Keeps the model in memory until `release`, which must follow even if this raises."""
        with self._lock:
            if slot.model and (user in slot.users or not slot.is_leaving):
                slot.users.add(user)
                return slot.model
            loaded = slot.waiters[user] = Future()
            loaded.set_running_or_notify_cancel()
            if slot not in self._queue and (slot.model or slot not in self._resident):
                self._queue.append(slot)
        self.driver.call(self._settle)
        raise NotLoaded(loaded)

    def release(self, slot: Slot, user: object, keep_alive: float | None) -> None:
        with self._lock:
            slot.users.discard(user)
            slot.waiters.pop(user, None)
            if not slot.load:
                return
            slot.keep_alive = self._keep_alive if keep_alive is None else keep_alive
            slot.last_used = time.monotonic()
        self.driver.call(self._settle)

    @property
    def loaded(self) -> list[Slot]:
        return [slot for slot in self._resident.copy() if slot.model and (slot.users or slot.seconds_left > 0)]

    def _settle(self) -> None:
        with self._lock:
            self._queue = [slot for slot in self._queue if slot.waiters]
            for slot in self._resident.copy():
                if slot.model and not slot.users and (slot.is_leaving or slot.seconds_left <= 0):
                    self._unload(slot)
            while self._queue and self._make_room(self._queue[0]) and self._is_all_freed():
                self._start_loading(self._queue.pop(0))
            self._is_all_freed()
            self._wake_at_next_expiry()

    def _is_all_freed(self) -> bool:
        """A model's last request, or the writing of its prompts, may hold its memory a moment longer."""
        if self._unloaded:
            memory.give_back()
            late = time.monotonic() - _SECONDS_TO_FREE
            self._unloaded = [(part, since) for part, since in self._unloaded if part() and since > late]
        return not self._unloaded

    def _needed(self, slot: Slot) -> int:
        """A mixture that is too large takes all there is, and reads its experts from disk."""
        weights = slot.description.loaded_bytes
        nbytes = slot.measured_bytes or weights + min(weights, _USUAL_SCRATCH_BYTES)
        return min(int(nbytes * _MARGIN), self._budget)

    def _make_room(self, new: Slot) -> bool:
        """Idle models go first, and of those the one that was used longest ago. A busy one is left to finish."""
        if new in self._resident:  # It is leaving, and has been asked for again.
            return False
        missing = self._needed(new) + sum(slot.nbytes for slot in self._resident) - self._budget
        loaded = (slot for slot in self._resident if slot.model)
        for slot in sorted(loaded, key=lambda each: (bool(each.users), not each.is_leaving, each.last_used)):
            if missing > 0:
                missing -= slot.nbytes
                slot.is_leaving = True
                if not slot.users:
                    self._unload(slot)
        return self._needed(new) + sum(slot.nbytes for slot in self._resident) <= self._budget

    def _start_loading(self, slot: Slot) -> None:
        held = sum(each.nbytes for each in self._resident)
        slot.nbytes = self._needed(slot)
        self._resident.append(slot)
        self._share_out()

        def load() -> None:
            assert slot.load
            try:
                outcome: AnyModel | Exception = slot.load(held)
            except Exception as error:
                outcome = error
            memory.give_back()
            self.driver.call(partial(self._finish_loading, slot, outcome, started))

        started = time.monotonic()
        try:
            with memory.starting_thread():  # Ending the server does not wait for it. The cache takes no half file.
                threading.Thread(target=load, name="bitmill-loader", daemon=True).start()
        except MemoryError as error:
            self.driver.call(partial(self._finish_loading, slot, error, started))

    def _finish_loading(self, slot: Slot, outcome: AnyModel | Exception, started: float) -> None:
        with self._lock:
            waiters, slot.waiters = slot.waiters, {}
            if isinstance(outcome, Exception):
                self._resident.remove(slot)
            else:
                self._engine.add_model(outcome)
                slot.model = outcome
                slot.nbytes = slot.measured_bytes = _fixed_bytes(outcome)
                slot.users |= waiters.keys()
                slot.last_used = time.monotonic()
                log.info("Loaded %s in %.1f s", slot.name, slot.last_used - started)
            self._share_out()
        for loaded in waiters.values():
            if isinstance(outcome, Exception):
                loaded.set_exception(outcome)
            else:
                loaded.set_result(None)
        self._settle()

    def _unload(self, slot: Slot) -> None:
        assert slot.model
        self._engine.remove_model(slot.model)
        self._resident.remove(slot)
        parts = (slot.model.decoder, slot.model.decoder.cache.pool)
        self._unloaded += [(weakref.ref(part), time.monotonic()) for part in parts]
        slot.model = None
        slot.is_leaving = False
        self._share_out()
        log.info("Unloaded %s", slot.name)

    def _share_out(self) -> None:
        if self._is_stated:
            self._engine.set_kv_memory(max(self._budget - sum(slot.nbytes for slot in self._resident), 0))

    def _make_way_for_contexts(self) -> None:
        """A request that is alone may outgrow its model's share of KV memory. Idle models then leave."""
        if len(self._resident) > 1 and self._engine.kv_bytes + sum(s.nbytes for s in self._resident) > self._budget:
            with self._lock:
                if idle := [slot for slot in self._resident if slot.model and not slot.users]:
                    self._unload(min(idle, key=lambda slot: slot.last_used))
                    self.driver.call(self._settle)

    def _wake_at_next_expiry(self) -> None:
        if self._timer:
            self._timer.cancel()
        seconds = min((slot.seconds_left for slot in self._resident if slot.model and not slot.users), default=math.inf)
        seconds = min(seconds, _SECONDS_PER_CHECK) if self._unloaded else seconds
        if seconds < threading.TIMEOUT_MAX:
            self._timer = threading.Timer(seconds, self.driver.call, [self._settle])
            self._timer.daemon = True
            self._timer.start()


def _fixed_bytes(model: AnyModel) -> int:
    """What it holds besides its KV cache."""
    is_offloaded = isinstance(model, LoadedModel) and model.decoder.expert_cache
    return model.nbytes + (0 if is_offloaded else model.decoder.scratch_bytes)
