"""Which of a session's nodes run on bitmill, and why the others do not."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from bitmill.onnx.matmul_nbits import INT8_LEVEL
from bitmill.onnx.operators import Choice
from bitmill.simd.records import Memory

_ATTRIBUTE = "_bitmill_placements"


@dataclass(frozen=True)
class Placement:
    node: str
    operator: str
    kernel: str | None  # "lut", "dot" or "float". None if it stays with ONNX Runtime.
    reason: str | None  # Why it stays, or why it runs by itself and not with its neighbours.
    region: int | None = field(default=None, compare=False)  # The number of the region that it is in.

    def __str__(self) -> str:
        where = f"bitmill, {self.kernel}" if self.kernel else "ONNX Runtime"
        return f"{self.operator} {self.node!r}: {where}" + (f" ({self.reason})" if self.reason else "")


class _Creation(threading.local):
    """The session that this thread is making, or made last."""

    stands_aside = False  # The custom operators then go by other names, and replace nothing.
    fuses = True
    has_given_advice = False
    # While a model is compiled: takes its regions' records, and returns the attributes of their new nodes.
    save: Callable[[list[Memory]], list[dict[str, int | str]]] | None = None

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self.placements: dict[str, Placement] = {}
        self.failure: Exception | None = None  # Of the search for regions.
        self._has_warned = False

    @contextmanager
    def saving_with(self, save: Callable[[list[Memory]], list[dict[str, int | str]]]) -> Iterator[None]:
        self.begin()
        self.save = save
        try:
            yield
        finally:
            self.save = None

    def place(self, name: str, operator: str, reason: str | None) -> None:
        self.placements[name] = Placement(name, operator, None, reason)

    def ran(
        self,
        name: str,
        operator: str,
        kernel: str,
        choice: Choice,
        attributes: dict[str, Any],
        region: int | None = None,
    ) -> None:
        earlier = self.placements.get(name)
        self.placements[name] = Placement(name, operator, kernel, earlier.reason if earlier else None, region)
        is_quantized = operator in ("MatMulNBits", "QMoE")
        is_held_back = kernel == "float" and not choice.kernel and attributes.get("accuracy_level") != INT8_LEVEL
        if is_quantized and is_held_back and not _Creation.has_given_advice:
            _Creation.has_given_advice = True
            logging.getLogger("bitmill").warning(
                "bitmill: the node %r lacks accuracy_level=4, so its activations stay in float32, and gains little. "
                'To round them to int8, for much more speed and an error near 1%%, give kernel="auto".',
                name,
            )

    def warn_of_departure(self, label: str, departure: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{label}, {departure}. Other nodes may be affected too.", stacklevel=1)

    def keep_with(self, session: Any) -> None:
        setattr(session, _ATTRIBUTE, self.placements)


creation = _Creation()


def placements(session: Any = None) -> list[Placement]:
    """Says where each node of an InferenceSession runs. With none, of the last session that this thread has made."""
    if session is not None and not hasattr(session, _ATTRIBUTE):
        raise ValueError("bitmill has no part in this session. Call bitmill.onnx.register on its options, beforehand.")
    return list((creation.placements if session is None else getattr(session, _ATTRIBUTE)).values())
