"""Texts as an encoder takes them: between its special tokens, in windows of its longest input."""

from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import NamedTuple

from bitmill.text.tokenizers.tokenizer import Tokenizer

_MAX_QUERY_WINDOWS = 16
_JUDGING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>:",
    "<Document>:",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)


class EncoderWindow(NamedTuple):
    ids: list[int]
    second_text: int | None = None  # In a pair, where the tokens of type 1 start.
    weight: int = 1  # How many of the text's tokens it holds.


class EncoderInputs:
    def __init__(self, tokenizer: Tokenizer, longest: int, *, lowercases: bool, separators: int) -> None:
        """With one separator between a pair's texts, the second has a type of its own. RoBERTa has two, and none."""
        self._tokenizer = tokenizer
        self.longest = longest
        self._lowercases = lowercases
        self._separators = separators
        self._before, self._after = tokenizer.around

    def windows(self, prompt: str, text: str, *, truncate: bool) -> Iterator[EncoderWindow]:
        """Cuts a text into windows that lie end to end. Each starts with the prompt."""
        room = max(self.longest - len(self._before + self._after), 1)
        ids = self._ids(prompt + text)
        window = list(islice(ids, room))
        if not self._before + window + self._after:
            raise ValueError("A text is empty, and this model adds no token of its own. Leave that text out.")
        pairs = zip(self._ids(prompt), window, strict=False)
        repeated = [own for own, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        yield EncoderWindow([*self._before, *window, *self._after], weight=max(len(window) - len(repeated), 1))
        while not truncate and (window := list(islice(ids, max(room - len(repeated), 1)))):
            if 2 * len(repeated) > room:
                raise ValueError("The prompt takes over half of each window of a long text. Use truncate=True.")
            yield EncoderWindow([*self._before, *repeated, *window, *self._after], weight=len(window))

    def pairs(self, query: str, document: str, *, truncate: bool) -> Iterator[EncoderWindow]:
        """The longer text is cut first, and each keeps at least half of the room if it needs it.

        Unless it is truncated, a text that is cut goes on in windows that overlap.
        """
        before, between, after = self._around_pair()
        room = max(self.longest - len(before + between + after), 2)
        query_ids = list(islice(self._ids(query), _MAX_QUERY_WINDOWS * room + 1))
        document_ids = self._ids(document)
        start = list(islice(document_ids, _MAX_QUERY_WINDOWS * room + 1))
        shorter = min(len(query_ids), len(start), room // 2)
        for_query = room - shorter if len(query_ids) > len(start) else shorter
        if not truncate and len(query_ids) > _MAX_QUERY_WINDOWS * room:
            raise ValueError(
                f"The query is over {_MAX_QUERY_WINDOWS * room:,} tokens. Shorten it, or use truncate=True."
            )
        queries = list(_overlapping(iter(query_ids), for_query))
        for window in _overlapping(chain(start, document_ids), room - for_query):
            for part in queries:
                head = [*before, *part, *between]
                yield EncoderWindow([*head, *window, *after], len(head) if self._separators == 1 else None)
                if truncate:
                    return

    def prompt_length(self, prompt: str) -> int:
        return len(next(self.windows("", prompt, truncate=True)).ids) - len(self._after)

    def _around_pair(self) -> tuple[list[int], list[int], list[int]]:
        return self._before, self._after * self._separators, self._after

    def _ids(self, text: str) -> Iterator[int]:
        return chain.from_iterable(self._tokenizer.encode_in_slices(text.lower() if self._lowercases else text))


class PromptedInputs(EncoderInputs):
    """A decoder judges a pair in the prompt that Qwen3-Reranker was trained on."""

    def pairs(self, query: str, document: str, *, truncate: bool) -> Iterator[EncoderWindow]:
        return super().pairs(f" {query}\n", f" {document}", truncate=truncate)  # No token spans these seams.

    def _around_pair(self) -> tuple[list[int], list[int], list[int]]:
        before, between, after = (self._tokenizer.encode(each, add_start=False) for each in _JUDGING)
        return before, between, after


def _overlapping(ids: Iterator[int], length: int) -> Iterator[list[int]]:
    """Neighbours share a quarter, so that a sentence on a seam lies whole in one. The last window is full too."""
    window = list(islice(ids, length))
    yield window
    while new := list(islice(ids, length - length // 4)):
        window = (window + new)[-length:]
        yield window
