"""The tokens to calibrate on, and others to score on."""

import itertools
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.engine import perplexity
from bitmill.engine.batch import Feed
from bitmill.engine.decoder import Decoder
from bitmill.engine.sampling import Sampler
from bitmill.graph.recording import Graph
from bitmill.runtime.progress import Progress
from bitmill.text import reading
from bitmill.text.generation import Generation
from bitmill.text.tokenizer import Tokenizer

WINDOWS = 36
FEWEST_WINDOWS = 9
_HELD_OUT = np.s_[4::9]
_FIRST_TOKENS = 1024
# Of a long text, only so much is tokenized.
_PASSAGES = 64
_PASSAGE_LETTERS = 1 << 14
_TOP_K = 100
_WRITTEN_TOGETHER = 6


@dataclass(frozen=True)
class Sequences:
    ids: NDArray[np.int64]  # End to end.
    lengths: list[int]


@dataclass(frozen=True)
class Windows:
    ids: NDArray[np.int64]  # [window][position]
    first_tokens: NDArray[np.int64]  # Tokens to calibrate on as the first of a sequence.

    @staticmethod
    def of(windows: list[list[int]], tokenizer: Tokenizer, graph: Graph) -> "Windows":
        """A model turns its first token into a sink for attention, by a path that later tokens never take.

        If rounding breaks that path for some token, all that follows it is nonsense. So, unless the first
        token is always the same, the likely ones are added: special, common, and early in the vocabulary.
        """
        common = [id for id, _ in Counter(itertools.chain(*windows)).most_common(_FIRST_TOKENS // 2)]
        likely = dict.fromkeys([*sorted(tokenizer.specials.values())[:32], *common, *range(_FIRST_TOKENS)])
        count = (
            0 if tokenizer.start or not graph.is_causal else min(_FIRST_TOKENS, len(windows) * len(windows[0]) // 16)
        )
        return Windows(
            np.array(windows, np.int64), np.array([id for id in likely if id < graph.vocabulary][:count], np.int64)
        )

    @property
    def held_out(self) -> NDArray[np.int64]:
        return self.ids[_HELD_OUT]

    def calibration(self, *, every: int = 1, length: int | None = None) -> Sequences:
        """All of it, or the start of some windows and a like share of the first tokens."""
        windows = np.delete(self.ids, _HELD_OUT, axis=0)[::every, :length]
        first_tokens = self.first_tokens[:: every * self.ids.shape[1] // windows.shape[1]]
        return Sequences(np.append(windows, first_tokens), [windows.shape[1]] * len(windows) + [1] * len(first_tokens))


def window_length(graph: Graph) -> int:
    if graph.context < 64:
        raise ValueError(f"Calibration needs a context of 64 tokens, and this model's is {graph.context}.")
    return min(perplexity.WINDOW, graph.context)


def from_file(file: Path, tokenizer: Tokenizer, graph: Graph) -> Windows:
    """Spread evenly over the text."""
    text = reading.read(file)
    length = window_length(graph)
    start, end = (tokenizer.start, []) if graph.predicts else tokenizer.around
    if not text.strip():
        raise ValueError(f"{file} is empty. Give a text like those that the model will see, or use --calibrate.")
    stride = max(len(text) // _PASSAGES, _PASSAGE_LETTERS)
    passages = "".join(text[first : first + _PASSAGE_LETTERS] for first in range(0, len(text), stride))
    ids = tokenizer.encode(passages, add_start=False, parse_specials=False)
    if max(ids, default=0) >= graph.vocabulary:
        raise ValueError(f"The tokenizer gives the id {max(ids)}, and the model has only {graph.vocabulary}.")
    if (count := min(len(ids) // length, WINDOWS)) < FEWEST_WINDOWS:
        raise ValueError(
            f"{file} is too short: it has {len(ids):,} tokens, and calibration needs {FEWEST_WINDOWS * length:,} "
            f"and is best with {WINDOWS * length:,}. Use a longer text, or --calibrate."
        )
    if count < WINDOWS:
        warnings.warn(f"{file} has {len(ids):,} tokens. {WINDOWS * length:,} would give a better model.", stacklevel=3)
    firsts = np.arange(count) * (len(ids) // count)
    return Windows.of(
        [[*start, *ids[first : first + length - len(start + end)], *end] for first in firsts], tokenizer, graph
    )


def written_by(source: Checkpoint, tokenizer: Tokenizer, graph: Graph, seed: int, progress: Progress) -> Windows:
    """The model, rounded to nearest, continues random tokens."""
    decoder = Decoder.load(graph, recipe.quantized(source, recipe.DEFAULT_BITS).tensors, "auto", progress)
    sample = Sampler(Generation(temperature=1, top_k=_TOP_K), seed)
    random = np.random.default_rng(seed)
    specials = [id for id in tokenizer.specials.values() if id < graph.vocabulary]
    windows = [[*tokenizer.start, int(random.integers(graph.vocabulary))] for _ in range(WINDOWS)]
    for first in range(0, WINDOWS, _WRITTEN_TOGETHER):
        texts = {decoder.sequence(): ids for ids in windows[first : first + _WRITTEN_TOGETHER]}
        while len(windows[first]) < window_length(graph):
            logits = decoder.step([Feed(sequence, ids[len(sequence.ids) :]) for sequence, ids in texts.items()])
            logits[:, specials] = -np.inf  # After an ending, text is nonsense.
            for ids, row in zip(texts.values(), logits, strict=True):
                ids.append(sample(row))
        progress("Writing text", first + len(texts), WINDOWS)
    return Windows.of(windows, tokenizer, graph)
