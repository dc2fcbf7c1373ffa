"""Checked access to the entries of a model's JSON settings."""

from collections.abc import Mapping
from typing import Any

from bitmill.formats.errors import FormatError


class Settings:
    """An entry that is null counts as missing. Errors name `source`."""

    def __init__(self, source: str, entries: Mapping[str, Any]) -> None:
        self.source, self.entries = source, entries

    def refuse(self, problem: str) -> FormatError:
        return FormatError(f"{self.source}: {problem}")

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self.entries.get(key)
        if value is not None and not isinstance(value, kind):
            wanted = " or ".join(each.__name__ for each in (kind if isinstance(kind, tuple) else [kind]))
            raise self.refuse(f"{key} must be of type {wanted}, not {value!r:.80}.")
        return default if value is None else value

    def count(self, key: str, default: int | None = None, most: int = 1 << 24, least: int = 1) -> int:
        return int(self._within(key, self.get(key, int, default), least, most))

    def number(self, key: str, default: float | None = None, least: float = 1e-30) -> float:
        return float(self._within(key, self.get(key, (int, float), default), least, 1e30))

    def section(self, key: str) -> "Settings":
        return Settings(self.source, self.get(key, dict, {}))

    def _within(self, key: str, value: float | None, least: float, most: float) -> float:
        if value is None:
            raise self.refuse(f"{key} is missing.")
        if not least <= value <= most:
            raise self.refuse(f"{key} must be from {least:g} to {most:g}, not {value}.")
        return value
