"""Writes a grammar in llguidance's dialect of Lark. Each method returns an expression."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from bitmill.text.dates import with_real_dates
from bitmill.text.tokenizer import any_of

ANY_TEXT = "(?s:.*)"
MOST_SCHEMA_CHARACTERS = 1 << 20
# A small model can lose itself in free whitespace, and a schema may not ask for its own keywords to be skipped.
_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": False}


class Lark:
    def __init__(self, markers: Mapping[str, int]) -> None:
        """`markers` are the tokens that text cannot spell."""
        self._markers = markers
        self._marker = re.compile(f"({any_of(markers).pattern})")
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        text = "\n".join([f"start: {start}", *self._rules])
        if len(text) > MOST_SCHEMA_CHARACTERS:
            raise ValueError(f"Schemas may take {MOST_SCHEMA_CHARACTERS:,} characters in all. Shorten them.")
        return text

    def rule(self, body: str, attribute: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def one_of(self, choices: Iterable[str]) -> str:
        return self.rule(" | ".join(choices))

    def literal(self, text: str) -> str:
        parts = filter(None, self._marker.split(text))
        spelt = (f"<[{self._markers[p]}]>" if p in self._markers else json.dumps(p, ensure_ascii=False) for p in parts)
        return " ".join(spelt) or '""'

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(with_real_dates(dict(schema)) | {'x-guidance': _JSON})}")

    def regex(self, pattern: str) -> str:
        import llguidance

        return f"/{llguidance.regex_to_lark(pattern, 'dws')}/"

    def until(self, closing: str, pattern: str = ANY_TEXT) -> str:
        """Text that fits the pattern, and then the closing."""
        plain, *rest = self._marker.split(closing, maxsplit=1)
        if rest:
            return f"{self.regex(pattern)} {self.literal(closing.removeprefix(plain))}"
        return self.rule(f"{self.regex(pattern)} {self.literal(closing)}", "[lazy]")
