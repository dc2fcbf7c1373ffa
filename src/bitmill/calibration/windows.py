"""The tokens to calibrate on, and others to score on."""

import itertools
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitmill.llm import perplexity, recipe
from bitmill.llm.checkpoint import Checkpoint, Progress
from bitmill.llm.config import Config
from bitmill.llm.decoder import Decoder
from bitmill.llm.kv_cache import KvCache
from bitmill.llm.parts import Parts
from bitmill.llm.sampling import Sampler
from bitmill.text import reading
from bitmill.text.generation import Generation
from bitmill.text.tokenizer import Tokenizer

WINDOWS, FEWEST_WINDOWS = 36, 9
_HELD_OUT = np.s_[4::9]
_OPENINGS = 1024
_PASSAGES, _PASSAGE_LETTERS = 64, 1 << 14  # Of a long text, only so much is tokenized.
_TOP_K = 100


@dataclass(frozen=True)
class Sequences:
    ids: NDArray[np.int64]  # End to end.
    lengths: list[int]


@dataclass(frozen=True)
class Windows:
    ids: NDArray[np.int64]  # [window][position]
    openings: NDArray[np.int64]  # Tokens to calibrate on as the first of a sequence.

    @staticmethod
    def of(windows: list[list[int]], tokenizer: Tokenizer, config: Config) -> "Windows":
        """A model turns its first token into a sink for attention, by a path that later tokens never take.

        If rounding breaks that path for some token, all that follows it is nonsense. So, unless the first
        token is always the same, the likely ones are added: special, common, and early in the vocabulary.
        """
        common = [id for id, _ in Counter(itertools.chain(*windows)).most_common(_OPENINGS // 2)]
        likely = dict.fromkeys([*sorted(tokenizer.specials.values())[:32], *common, *range(_OPENINGS)])
        count = 0 if tokenizer.start else min(_OPENINGS, len(windows) * len(windows[0]) // 16)
        return Windows(
            np.array(windows, np.int64), np.array([id for id in likely if id < config.vocabulary][:count], np.int64)
        )

    @property
    def held_out(self) -> NDArray[np.int64]:
        return self.ids[_HELD_OUT]

    def calibration(self, *, every: int = 1, length: int | None = None) -> Sequences:
        """All of it, or the start of some windows and a like share of the openings."""
        windows = np.delete(self.ids, _HELD_OUT, axis=0)[::every, :length]
        openings = self.openings[:: every * self.ids.shape[1] // windows.shape[1]]
        return Sequences(np.append(windows, openings), [windows.shape[1]] * len(windows) + [1] * len(openings))


def window_length(config: Config) -> int:
    if config.context < 64:
        raise ValueError(f"Calibration needs a context of 64 tokens, and this model's is {config.context}.")
    return min(perplexity.WINDOW, config.context)


def from_file(file: Path, tokenizer: Tokenizer, config: Config) -> Windows:
    """Spread evenly over the text."""
    text, length, start = reading.read(file), window_length(config), tokenizer.start
    if not text.strip():
        raise ValueError(f"{file} is empty. Give a text like those that the model will see, or use --calibrate.")
    stride = max(len(text) // _PASSAGES, _PASSAGE_LETTERS)
    passages = "".join(text[first : first + _PASSAGE_LETTERS] for first in range(0, len(text), stride))
    ids = tokenizer.encode(passages, add_start=False, parse_specials=False)
    if max(ids, default=0) >= config.vocabulary:
        raise ValueError(f"The tokenizer gives the id {max(ids)}, and the model has only {config.vocabulary}.")
    if (count := min(len(ids) // length, WINDOWS)) < FEWEST_WINDOWS:
        raise ValueError(
            f"{file} is too short: it has {len(ids):,} tokens, and calibration needs {FEWEST_WINDOWS * length:,} "
            f"and is best with {WINDOWS * length:,}. Use a longer text, or --calibrate."
        )
    if count < WINDOWS:
        warnings.warn(f"{file} has {len(ids):,} tokens. {WINDOWS * length:,} would give a better model.", stacklevel=3)
    firsts = np.arange(count) * (len(ids) // count)
    return Windows.of([[*start, *ids[first : first + length - len(start)]] for first in firsts], tokenizer, config)


def written_by(source: Checkpoint, tokenizer: Tokenizer, config: Config, seed: int, progress: Progress) -> Windows:
    """The model, plainly rounded, continues random tokens."""
    decoder = Decoder(config, Parts(recipe.quantized(source, recipe.DEFAULT_BITS), "auto"), progress)
    length, start = window_length(config), tokenizer.start
    sample, random = Sampler(Generation(temperature=1, top_k=_TOP_K), seed), np.random.default_rng(seed)
    specials, windows = list(tokenizer.specials.values()), []
    for index in range(WINDOWS):
        ids, cache = [*start, int(random.integers(config.vocabulary))], KvCache(config)
        while len(ids) < length:
            logits = decoder.next_logits(ids[len(cache.ids) :], cache)
            logits[[id for id in specials if id < len(logits)]] = -np.inf  # After an ending, text is nonsense.
            ids.append(sample(logits))
        windows.append(ids)
        progress("Writing text", index + 1, WINDOWS)
    return Windows.of(windows, tokenizer, config)
