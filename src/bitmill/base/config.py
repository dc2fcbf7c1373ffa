"""A model's settings, each of which is applied, known to be harmless, or refused by name.

Reading an entry accounts for it. Whoever reads a file's settings ends with `finish`, which refuses all that are
left. So a key that nobody has heard of cannot be ignored by accident.
"""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import numpy as np

from bitmill.base.errors import FormatError
from bitmill.base.files import read_json

_IGNORED = "BITMILL_IGNORE_SETTINGS"


def ignored_settings() -> list[str]:
    return os.environ.get(_IGNORED, "").replace(",", " ").split()


class Config:
    """An entry that is null counts as missing. Errors name `source`, and `lenient` ones only warn of what is left."""

    def __init__(self, source: str, entries: Mapping[str, Any], *, lenient: bool = False) -> None:
        ignored = ignored_settings()
        self.source = source
        self.lenient = lenient
        self.entries = _without(entries, ignored) if ignored else entries
        self._accounted: set[str] = set()
        self.prefix = ""
        self.defaults: Mapping[str, Any] = {}

    @classmethod
    def read(cls, path: Path, *, optional: bool = False, lenient: bool = False) -> Self:
        return cls(str(path), {} if optional and not path.exists() else read_json(path), lenient=lenient)

    def within(self, prefix: str) -> Self:
        """A view of the keys that start with `prefix`."""
        view = copy.copy(self)
        view.prefix += prefix
        return view

    def whole(self) -> Self:
        """A view of all the keys again."""
        view = copy.copy(self)
        view.prefix = ""
        return view

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A view that has these entries where the file leaves them out. A null is not left out."""
        view = copy.copy(self)
        view.defaults = {**self.defaults, **defaults}
        return view

    def section(self, key: str) -> "Config":
        """A nested object, which needs its own `finish`."""
        return Config(self.source, self.get(key, dict, {}), lenient=self.lenient)

    def __contains__(self, key: str) -> bool:
        return self._value(key) is not None

    # Settings that are applied

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        self._accounted.add(self.prefix + key)
        value = self._value(key)
        if value is not None and not isinstance(value, kind):
            wanted = " or ".join(each.__name__ for each in (kind if isinstance(kind, tuple) else [kind]))
            raise self.refuse(f"{self.prefix}{key} must be of type {wanted}, not {value!r:.80}.")
        return default if value is None else value

    def count(self, key: str, default: int | None = None, maximum: int = 1 << 24, minimum: int = 1) -> int:
        return int(self._bounded(key, self.get(key, int, default), minimum, maximum))

    def number(self, key: str, default: float | None = None, minimum: float = 1e-30, maximum: float = 1e30) -> float:
        return float(self._bounded(key, self.get(key, (int, float), default), minimum, maximum))

    def several(self, key: str, kind: type) -> list[Any]:
        """A list, which may be given as its only item."""
        value = self.get(key, (kind, list, np.ndarray), [])
        items = value.tolist() if isinstance(value, np.ndarray) else value if isinstance(value, list) else [value]
        if not all(item is None or isinstance(item, kind) for item in items):
            raise self.refuse(f"{self.prefix}{key} must list values of type {kind.__name__}, not {value!r:.80}.")
        return [item for item in items if item is not None]

    # Settings that are not

    def allow(self, patterns: str) -> None:
        """Accepts keys that cannot change the output. They are parted by white space, and may hold a `*`."""
        for pattern in patterns.split():
            if "*" in pattern:
                self._accounted.update(key for key in self.entries if fnmatchcase(key, self.prefix + pattern))
            self._accounted.add(self.prefix + pattern)

    def require(self, key: str, *neutral: Any) -> None:
        """This key changes nothing as long as it has one of these values. Otherwise `finish` refuses it."""
        value = self._value(key)
        if not isinstance(value, np.ndarray) and value in neutral:
            self.allow(key)

    def accept(self, keys: Iterable[str]) -> None:
        """Accepts some of the `unaccounted` keys."""
        self._accounted.update(keys)

    @property
    def unaccounted(self) -> list[str]:
        return [key for key, value in self.entries.items() if value is not None and key not in self._accounted]

    def finish(self) -> None:
        if not (left := self.unaccounted):
            return
        listed = ", ".join(f"{key:.80}={self.entries[key]!r:.40}" for key in left[:8])
        problem = f"bitmill does not apply {listed}, which may change the model's output."
        if not self.lenient:
            raise self.refuse(f"{problem} To run it regardless, set {_IGNORED}={','.join(left[:8]):.400}")
        self._accounted.update(left)
        warnings.warn(f"{self.source}: {problem}", stacklevel=2)

    def refuse(self, problem: str) -> FormatError:
        return FormatError(f"{self.source}: {problem}")

    def _value(self, key: str) -> Any:
        return self.entries.get(self.prefix + key, self.defaults.get(key))

    def _bounded(self, key: str, value: float | None, minimum: float, maximum: float) -> float:
        if value is None:
            raise self.refuse(f"{self.prefix}{key} is missing.")
        if not minimum <= value <= maximum:
            raise self.refuse(f"{self.prefix}{key} must be from {minimum:g} to {maximum:g}, not {value}.")
        return value


def _without(entries: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    kept = {key: value for key, value in entries.items() if key not in keys}
    return {key: _without(value, keys) if isinstance(value, dict) else value for key, value in kept.items()}
