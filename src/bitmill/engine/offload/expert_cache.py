"""Holds the experts that are used most, and reads the others while the mixture's step multiplies those it has.

The step asks for its experts through an `Exchange`, and gets them in waves. Each expert is read at most once for a
step. No bit depends on what was in memory.
"""

import ctypes
import os
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.checkpoints.store.packed_file import PackedFile
from bitmill.engine.offload.lookahead import Lookahead, lookaheads
from bitmill.engine.offload.residents import Residents
from bitmill.graph.operations import Experts
from bitmill.graph.weights import Weights
from bitmill.kernels.experts.offload import Exchange, Offload
from bitmill.runtime.pool import MAX_DECODE_ROWS, function_address

_MAX_TOKENS = 32  # That one step counts as, so that a prompt does not sweep all else away.
_MIN_PRECISION = 0.6  # Of the guesses in one slot. A wrong one keeps the disk from experts that are needed.
_LEARNING_RATE = 0.02
_Fetch = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_WORD = {name: index for index, name in enumerate(Exchange.fields)}


class _Layer(NamedTuple):
    first: int  # Experts are numbered through all the layers.
    experts: int
    hidden_size: int
    lookahead: Lookahead | None


class ExpertCache:
    def __init__(self, file: PackedFile) -> None:
        self.hits = self.misses = 0  # A step's expert counts once, however many of its tokens use it.
        self.residents = Residents(file)
        self.weights = Weights()
        self.weights.update(file.weights)
        self._exchange = Exchange.fill()
        self._words = self._exchange.bytes.view(np.int64)
        self._layers: list[_Layer] = []
        ahead = lookaheads(file.graph, file.weights)
        for name, first in zip(file.experts, accumulate(map(len, file.experts.values()), initial=0), strict=False):
            mixture = file.weights.mixtures[name]
            offload = Offload(self._exchange, len(self._layers), self.residents.displacements[first:])
            self.weights.mixtures[name] = replace(mixture, offload=offload)
            self._layers.append(_Layer(first, mixture.experts, mixture.hidden_size, ahead.get(name)))
        self._precision = [1.0] * max(each.routing.k for each in file.graph.all_of(Experts))
        self._guesses: dict[int, int] = {}  # The next layer's experts that were absent, each with its slot.
        self._nbytes = 0
        self._is_torn = False
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._process = os.getpid()

    @property
    def min_bytes(self) -> int:
        return self.residents.min_bytes

    def resize(self, nbytes: int) -> None:
        if nbytes != self._nbytes:
            with self._exclusively():
                self.residents.resize(nbytes)
                self._nbytes = nbytes

    @contextmanager
    def serving(self) -> Iterator[None]:
        """One plan at a time runs within this. If an expert could not be had, its output is void, and this raises."""
        with self._exclusively():
            answers = self._answers()
            next(answers)
            fetch = _Fetch(answers.send)
            self._words[_WORD["fetch"]] = function_address(fetch)
            self._words[_WORD["has_failed"]] = 0
            self._error = None
            yield
            if self._words[_WORD["has_failed"]] or self._error:
                raise self._error or KeyboardInterrupt

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Whatever has ended the last use early, the reads that it left are dropped first."""
        if self._process != os.getpid():  # A fork has left the other threads behind, and whatever they were doing.
            self._process = os.getpid()
            self._lock = threading.Lock()
            self.residents.abandon_reads(after_fork=True)
        with self._lock:
            if self._is_torn:
                self.residents.abandon_reads()
            self._is_torn = True
            yield
            self._is_torn = False

    def _answers(self) -> Generator[None, object, None]:
        """Ctrl-C strikes on entering Python, where ctypes would swallow it. A generator is entered within its `try`."""
        try:
            while True:
                yield
                self._next_wave()
        except GeneratorExit:
            raise
        except BaseException as error:
            self._error = error
        while True:
            yield

    def _next_wave(self) -> None:
        request = dict(zip(_WORD, self._words.tolist(), strict=True))
        residents = self.residents
        layer = self._layers[request["layer"]]
        listed = _array_at(request["waiting"], request["count"], np.int32)
        waiting = [layer.first + expert for expert in listed.tolist()]
        if request["is_first"]:
            self._count(layer, waiting, request)
        self._fetch(waiting, wait=False)
        if request["is_first"] and layer.lookahead and request["rows"] <= MAX_DECODE_ROWS:
            self._read_ahead(layer, layer.lookahead, waiting, request)
        while not (is_ready := residents.displacements[waiting] != 0).any():
            self._fetch(waiting, wait=True)
        listed[:] = [*listed[is_ready], *listed[~is_ready]]
        self._words[_WORD["ready"]] = np.count_nonzero(is_ready)

    def _fetch(self, waiting: list[int], *, wait: bool) -> None:
        self.residents.finish_reads(wait=wait)
        if absent := self.residents.absent(waiting):
            self.residents.prepare_reads(absent, kept=waiting)
            self.residents.reader.release()

    def _count(self, layer: _Layer, needed: list[int], request: dict[str, int]) -> list[int]:
        """Returns the experts that were missed. One that was read ahead is among them."""
        rows = np.diff(_array_at(request["first_place"], layer.experts + 1, np.int32))
        tokens = min(request["rows"], _MAX_TOKENS)
        self.residents.count_uses(layer.first, rows * (tokens / request["rows"]), tokens / len(self._layers))
        missed = [expert for expert in needed if expert in self._guesses or not self.residents.displacements[expert]]
        self.misses += len(missed)
        self.hits += len(needed) - len(missed)
        for expert, slot in self._guesses.items():
            self._precision[slot] += _LEARNING_RATE * ((expert in needed) - self._precision[slot])
        self._guesses = {}
        return missed

    def _read_ahead(self, layer: _Layer, lookahead: Lookahead, waiting: list[int], request: dict[str, int]) -> None:
        residents = self.residents
        stride = request["x_stride"]
        floats = _array_at(request["x"], (request["rows"] - 1) * stride + layer.hidden_size, np.float32)
        x = np.stack([floats[first : first + layer.hidden_size] for first in range(0, len(floats), stride)])
        slots: dict[int, int] = {}
        for slot, experts in enumerate((lookahead(x).T + (layer.first + layer.experts)).tolist()):
            slots = dict.fromkeys(experts, slot) | slots
        self._guesses = {expert: slots[expert] for expert in sorted(residents.absent(slots), key=slots.__getitem__)}
        likely = [expert for expert, slot in self._guesses.items() if self._precision[slot] >= _MIN_PRECISION]
        if not residents.absent(waiting):
            residents.prepare_reads(likely, kept=[*waiting, *slots])
        if residents.reads.keys().isdisjoint(
            waiting
        ):  # Otherwise they start once the disk is about through with those.
            residents.reader.release()


def _array_at(address: int, count: int, dtype: type[np.int32 | np.float32]) -> NDArray[Any]:
    return np.frombuffer(memoryview((ctypes.c_int32 * count).from_address(address)), dtype)
