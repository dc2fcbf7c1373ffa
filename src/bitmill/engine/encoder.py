"""A model that turns texts into vectors, or scores how well they answer a query."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from bitmill import checks
from bitmill.engine.batch import Feed
from bitmill.engine.decoder import Decoder
from bitmill.quant.floats import Floats
from bitmill.runtime import pool
from bitmill.text.inputs import Inputs, Tokens
from bitmill.text.sentences import SentenceSettings

_LETTERS_AT_ONCE = 1500  # Some 400 tokens share each read of the weights.
_LETTERS_OF_MARKS = 16  # What the tokens around a text count as.
_BATCHES_PER_THREAD = 4

# From a text's rows, and their positions counted from 1.
_POOLINGS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(axis=0),
    "mean": lambda rows, _: rows.sum(axis=0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(axis=0) / np.sqrt(np.float32(len(rows))),
    "weightedmean": lambda rows, positions: (rows * positions[:, None]).sum(axis=0) / positions.sum(),
}


class Encoder:
    """Made by `bitmill.load_encoder`. A text's result does not depend on the others. Several threads may use it."""

    def __init__(self, inputs: Inputs, settings: SentenceSettings, decoder: Decoder) -> None:
        self._inputs = inputs
        self._settings = settings
        self._decoder = decoder
        self._ranks = "classifier" in decoder.weights.matrices
        self._modes = settings.modes or ["lasttoken" if decoder.graph.is_causal else "mean"]
        self._width = len(self._modes) * decoder.graph.output.columns

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self._inputs, self._settings, self._decoder)

    def embed(self, texts: Iterable[str], *, prompt_name: str | None = None) -> Floats:
        """float32 [len(texts), width], pooled, normalized and cut to length as the model's files say.

        `prompt_name`, such as "query", puts one of the model's own prompts before each text.
        """
        settings = self._settings
        if self._ranks:
            raise ValueError("This model scores pairs of texts, and gives no embeddings. Use rank.")
        prompt = self._prompt(prompt_name)
        skipped = self._inputs.prompt_length(prompt) if prompt and not settings.pools_prompt else 0
        modes = self._modes

        def pooled(hidden: Floats) -> Floats:
            rows = self._decoder.logits(hidden)
            first = min(skipped, len(rows) - 1)
            positions = np.arange(first + 1, len(rows) + 1, dtype=np.float32)
            return np.concatenate([_POOLINGS[mode](rows[first:], positions) for mode in modes])

        texts = _strings("texts", texts)
        vectors = np.empty((len(texts), self._width), np.float32)
        self._fill(vectors, texts, lambda text: self._inputs.single(prompt + text), pooled, modes == ["lasttoken"])
        if settings.normalizes:
            vectors /= np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True)).clip(1e-12)
        return _finite(vectors)

    def rank(self, query: str, documents: Iterable[str]) -> Floats:
        """float32 [len(documents)]: a cross-encoder's raw scores. The higher, the better a document answers."""
        if not self._ranks:
            raise ValueError(
                "This model gives embeddings, and is no cross-encoder. Use embed, and compare the vectors."
            )
        if not isinstance(query, str):
            raise TypeError(f"query must be a string, not {type(query).__name__}.")
        documents = _strings("documents", documents)
        scores = np.empty((len(documents), 1), np.float32)
        self._fill(scores, documents, partial(self._inputs.pair, query), lambda rows: self._decoder.logits(rows[:1])[0])
        return _finite(scores[:, 0])

    def _prompt(self, name: str | None) -> str:
        prompts = self._settings.prompts
        if name not in (None, *prompts):
            raise ValueError(f"This model has no prompt {name!r}. Its prompts are {list(prompts)}.")
        return prompts.get(name or self._settings.usual_prompt or "", "")

    def _fill(
        self,
        results: Floats,
        texts: list[str],
        tokenize: Callable[[str], Tokens],
        finish: Callable[[Floats], Floats],
        only_last: bool = False,
    ) -> None:
        """A row for each text, from its last hidden states. A batch's texts run end to end, with no padding."""

        def run(batch: range) -> None:
            inputs = (tokenize(texts[index]) for index in batch)
            new = self._decoder.sequence
            feeds = [Feed(new(), ids, 1 if only_last else len(ids), second) for ids, second in inputs]
            starts = list(accumulate(feed.outputs for feed in feeds[:-1]))
            for index, hidden in zip(batch, np.split(self._decoder.hidden_states(feeds), starts), strict=True):
                results[index] = finish(hidden)

        def run_alone(batch: range) -> None:
            with pool.alone():
                run(batch)

        batches = list(batches_of(texts))
        if len(batches) < _BATCHES_PER_THREAD * pool.get_num_threads():
            for batch in batches:
                run(batch)
            return
        # A batch then stays in one core's cache, and no thread waits for another or for Python.
        threads = ThreadPoolExecutor(pool.get_num_threads())
        try:
            list(threads.map(run_alone, batches))
        finally:
            threads.shutdown(cancel_futures=True)


def batches_of(texts: list[str]) -> Iterator[range]:
    first = letters = 0
    for stop, text in enumerate(texts, 1):
        letters += len(text) + _LETTERS_OF_MARKS
        if letters >= _LETTERS_AT_ONCE or stop == len(texts):
            yield range(first, stop)
            first = stop
            letters = 0


def _strings(name: str, texts: Iterable[str]) -> list[str]:
    listed = checks.listed(name, texts, "text")
    if wrong := [index for index, text in enumerate(listed) if not isinstance(text, str)]:
        raise TypeError(f"{name}[{wrong[0]}] must be a string, not {type(listed[wrong[0]]).__name__}.")
    return listed


def _finite(results: Floats) -> Floats:
    if not np.isfinite(results).all():
        raise ValueError("The model's output is not finite, so its weights are damaged or overflow float32.")
    return results
