"""Text to token ids and back, through either generation of the `tokenizers` library."""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tokenizers

from bitmill.formats.errors import FormatError


class Tokenizer:
    def __init__(self, description: str, source: str) -> None:
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(description)
            self._compiles = hasattr(loaded, "compile")  # From version 1.0.
            if self._compiles:
                loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
            else:
                loaded.no_padding()
                loaded.no_truncation()
        except Exception as error:  # The library raises nothing more specific.
            raise FormatError(f"{source}: the tokenizer cannot be read: {error}") from None
        self._inner, self._lock = loaded, threading.Lock()
        added = loaded.added_tokens if self._compiles else loaded.get_added_tokens_decoder()
        self.specials = {token.content: id for id, token in added.items() if token.special}
        longest_first = sorted(self.specials, key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, *, add_start: bool, parse_specials: bool = True) -> list[int]:
        """`add_start` adds what the model expects around raw text, such as a first token."""
        text.encode()  # Names a lone surrogate, which the library would not.
        if self._compiles:
            return list(
                self._inner.encode(text, add_special_tokens=add_start, encode_special_tokens=not parse_specials).ids
            )
        with self._lock:
            self._inner.encode_special_tokens = not parse_specials
            return list(self._inner.encode(text, add_special_tokens=add_start).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    def id_of(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def pieces(self, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """The text as it becomes certain: never half a character. `before` decides a leading space."""
        window = list(before[-1:])
        shown = len(self.decode(window))
        for id in ids:
            window.append(id)
            text = self.decode(window)
            if len(text) > shown and not text.endswith("\ufffd"):
                yield text[shown:]
                if "\ufffd" not in self.decode(window[-1:]):
                    window = window[-1:]
                shown = len(self.decode(window))
        if rest := self.decode(window)[shown:]:
            yield rest
