"""Texts as an encoder takes them: between its special tokens, and cut to its longest input."""

from typing import NamedTuple

from bitmill.text.tokenizer import TOKENS_PER_CUT, Tokenizer

_LETTERS_PER_TOKEN = 16  # A first guess at how much of a long text is needed.


class Tokens(NamedTuple):
    ids: list[int]
    second_text: int | None = None  # In a pair, where the tokens of type 1 start.


class Inputs:
    def __init__(self, tokenizer: Tokenizer, longest: int, *, lowercases: bool, separators: int) -> None:
        """With one separator between a pair's texts, the second has a type of its own. RoBERTa has two, and none."""
        self._tokenizer = tokenizer
        self.longest = longest
        self._lowercases = lowercases
        self._separators = separators
        self._before, self._after = tokenizer.around

    def single(self, text: str) -> Tokens:
        ids = [*self._before, *self._start_of(text)[: self.longest - len(self._before + self._after)], *self._after]
        if not ids:
            raise ValueError("A text is empty, and this model adds no token of its own. Leave that text out.")
        return Tokens(ids)

    def pair(self, first: str, second: str) -> Tokens:
        """The longer text is cut first, and each keeps at least half of the room if it needs it."""
        between = self._after * self._separators
        room = max(self.longest - len(self._before + between + self._after), 0)
        one, other = map(self._start_of, (first, second))
        shorter = min(len(one), len(other), room // 2)
        kept = room - shorter if len(one) > len(other) else shorter
        head = [*self._before, *one[:kept], *between]
        return Tokens([*head, *other[: room - kept], *self._after], len(head) if self._separators == 1 else None)

    def prompt_length(self, prompt: str) -> int:
        return len(self.single(prompt).ids) - len(self._after)

    def _start_of(self, text: str) -> list[int]:
        """At least as many tokens as fit, without tokenizing much more."""
        letters = _LETTERS_PER_TOKEN * (self.longest + TOKENS_PER_CUT)
        while True:
            part = text[:letters].lower() if self._lowercases else text[:letters]
            ids = self._tokenizer.encode(part, add_start=False, parse_specials=False)
            if letters >= len(text) or len(ids) > self.longest + TOKENS_PER_CUT:
                return ids
            letters *= 4
