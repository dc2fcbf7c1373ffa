"""The tokens to calibrate on, and others to score on."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitmill.base import text_input
from bitmill.engine.evaluation import perplexity
from bitmill.graph.recording import Graph
from bitmill.quant.floats import Floats
from bitmill.text.tokenizers.tokenizer import Tokenizer

FILE = "your text"
CHAT = "chat"
MIN_WINDOWS = 9
_FIRST_TOKENS = 1024
# Of a long text, only so much is tokenized.
_PASSAGES = 64
_PASSAGE_LETTERS = 1 << 14
# How much an error at a token of a chat counts, where one of plain text counts as 1. These follow the squared gradients
# of Granite's answers with respect to its hidden states, which grow with the model's doubt of the next token.
_PROMPT_EMPHASIS = 0.5
_SURE_EMPHASIS = 0.4
_EMPHASIS_OF_DOUBT = 3.5


@dataclass(frozen=True)
class Window:
    kind: str
    ids: list[int]
    is_held_out: bool
    # For each position of a chat that an answer's token follows: the probability of the likeliest token.
    confidence: dict[int, float] = field(default_factory=dict)

    @property
    def is_scored(self) -> list[bool]:
        """Whether the prediction at each position matters. A chat model never learned to predict its prompts."""
        return [position in self.confidence or not self.confidence for position in range(len(self.ids))]

    @property
    def emphasis(self) -> list[float]:
        if not self.confidence:
            return [1.0] * len(self.ids)
        answers = {position: _SURE_EMPHASIS + _EMPHASIS_OF_DOUBT * (1 - p) for position, p in self.confidence.items()}
        return [answers.get(position, _PROMPT_EMPHASIS) for position in range(len(self.ids))]


@dataclass(frozen=True)
class Sequences:
    ids: NDArray[np.int64]  # End to end.
    lengths: list[int]
    emphasis: Floats  # These two are as in `Window`, for each of the ids.
    is_scored: NDArray[np.bool_]

    @staticmethod
    def of(windows: list[Window], length: int | None = None) -> "Sequences":
        """Joins the first `length` tokens of each window."""
        return Sequences(
            np.array([id for window in windows for id in window.ids[:length]], np.int64),
            [len(window.ids[:length]) for window in windows],
            np.array([each for window in windows for each in window.emphasis[:length]], np.float32),
            np.array([each for window in windows for each in window.is_scored[:length]]),
        )


@dataclass(frozen=True)
class Windows:
    fitted: list[Window]  # All of one length.
    held_out: NDArray[np.int64]  # [window][position]
    held_out_kinds: list[str]
    first_tokens: list[int]  # Tokens to calibrate on as the first of a sequence.

    @staticmethod
    def of(windows: list[Window], tokenizer: Tokenizer, graph: Graph) -> "Windows":
        """A model turns its first token into a sink for attention, by a path that later tokens never take.

        If rounding breaks that path for some token, all that follows it is nonsense. So, unless the first
        token is always the same, the likely ones are added: special, common, and early in the vocabulary.
        """
        ids = np.array([window.ids for window in windows], np.int64)
        common = [id for id, _ in Counter(ids.ravel().tolist()).most_common(_FIRST_TOKENS // 2)]
        likely = dict.fromkeys([*sorted(tokenizer.specials.values())[:32], *common, *range(_FIRST_TOKENS)])
        count = 0 if tokenizer.start or not graph.is_causal else min(_FIRST_TOKENS, ids.size // 16)
        held_out = [window for window in windows if window.is_held_out]
        return Windows(
            _interleaved(windows),
            np.array([window.ids for window in held_out], np.int64),
            [window.kind for window in held_out],
            [id for id in likely if id < graph.vocabulary][:count],
        )

    def calibration(self, *, count: int | None = None, length: int | None = None) -> Sequences:
        """Returns all the data, or the start of some windows and a like share of the first tokens."""
        windows = self.fitted[:count]
        stride = len(self.fitted) * self.length // (len(windows) * (length or self.length))
        alone = [Window(FILE, [id], is_held_out=False) for id in self.first_tokens[::stride]]
        return Sequences.of(windows + alone, length)

    @property
    def length(self) -> int:
        return len(self.fitted[0].ids)


def _interleaved(windows: list[Window]) -> list[Window]:
    """Orders the windows to calibrate on, so that the first few are a fair sample of the kinds."""
    kinds: dict[str, list[Window]] = {}
    for window in (window for window in windows if not window.is_held_out):
        kinds.setdefault(window.kind, []).append(window)
    placed = [((index + 0.5) / len(own), window) for own in kinds.values() for index, window in enumerate(own)]
    return [window for _, window in sorted(placed, key=lambda pair: pair[0])]


def window_length(graph: Graph) -> int:
    if graph.context < 64:
        raise ValueError(f"Calibration needs a context of 64 tokens, and this model's is {graph.context}.")
    return min(perplexity.WINDOW, graph.context)


def from_file(file: Path, tokenizer: Tokenizer, graph: Graph, wanted: int) -> list[Window]:
    """Spread evenly over the text: so many to calibrate on, and after every eight one more to hold out."""
    wanted += (wanted + 4) // 8
    text = text_input.read(file)
    length = window_length(graph)
    start, end = (tokenizer.start, []) if graph.predicts else tokenizer.around
    if not text.strip():
        raise ValueError(f"{file} is empty. Give a text like those that the model will see, or use --calibrate.")
    stride = max(len(text) // _PASSAGES, _PASSAGE_LETTERS)
    passages = "".join(text[first : first + _PASSAGE_LETTERS] for first in range(0, len(text), stride))
    ids = tokenizer.encode(passages, add_start=False, parse_specials=False)
    if max(ids, default=0) >= graph.vocabulary:
        raise ValueError(f"The tokenizer gives the id {max(ids)}, and the model has only {graph.vocabulary}.")
    if (count := min(len(ids) // length, wanted)) < MIN_WINDOWS:
        raise ValueError(
            f"{file} is too short: it has {len(ids):,} tokens, and calibration needs {MIN_WINDOWS * length:,} "
            f"and is best with {wanted * length:,}. Use a longer text, or --calibrate."
        )
    if count < wanted:
        warnings.warn(f"{file} has {len(ids):,} tokens. {wanted * length:,} would give a better model.", stacklevel=3)
    firsts = np.arange(count) * (len(ids) // count)
    inner = length - len(start + end)
    return [
        Window(FILE, [*start, *ids[first : first + inner], *end], is_held_out=index % 9 == 4)
        for index, first in enumerate(firsts)
    ]
