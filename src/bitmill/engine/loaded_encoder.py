"""An encoder in memory, and the pooling requests that embed or rank texts with it."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from bitmill.base import checks
from bitmill.checkpoints.description import Description
from bitmill.engine.decoder import Decoder
from bitmill.engine.pooling import PoolingRequest
from bitmill.quant.floats import Floats
from bitmill.text.sentences import SentenceSettings
from bitmill.text.tokenizers.encoder_inputs import EncoderInputs

# From a text's rows, and their positions counted from 1.
_POOLINGS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(axis=0),
    "mean": lambda rows, _: rows.sum(axis=0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(axis=0) / np.sqrt(np.float32(len(rows))),
    "weightedmean": lambda rows, positions: (rows * positions[:, None]).sum(axis=0) / positions.sum(),
}


class LoadedEncoder:
    description: Description | None = None

    def __init__(
        self, inputs: EncoderInputs, settings: SentenceSettings, decoder: Decoder, classifies_mean: bool
    ) -> None:
        self._inputs = inputs
        self._settings = settings
        self._classifies_mean = classifies_mean
        self.decoder = decoder
        self.context = inputs.longest
        self.nbytes = decoder.weights.nbytes
        self.ranks = "classifier" in decoder.weights.matrices  # Whether it is a cross-encoder.
        self._modes = settings.modes or ["lasttoken" if decoder.graph.is_causal else "mean"]
        self.width = len(self._modes) * decoder.graph.output.columns  # Of an embedding.

    def embedding_request(self, texts: Iterable[str], prompt_name: str | None, truncate: bool) -> PoolingRequest:
        settings = self._settings
        if self.ranks:
            raise ValueError("This model scores pairs of texts, and gives no embeddings. Use rank.")
        prompt = self._prompt(prompt_name)
        skipped = self._inputs.prompt_length(prompt) if prompt and not settings.pools_prompt else 0
        modes = self._modes

        def pooled(hidden: Floats) -> Floats:
            rows = self.decoder.logits(hidden)
            first = min(skipped, len(rows) - 1)
            positions = np.arange(first + 1, len(rows) + 1, dtype=np.float32)
            vector = np.concatenate([_POOLINGS[mode](rows[first:], positions) for mode in modes])
            return np.tanh(vector, dtype=np.float64).astype(np.float32) if settings.ends_in_tanh else vector

        return PoolingRequest(
            self.decoder,
            _strings("texts", texts),
            partial(self._inputs.windows, prompt, truncate=truncate),
            pooled,
            takes_max=np.repeat([mode == "max" for mode in modes], self.width // len(modes)),
            only_last=modes == ["lasttoken"],
            normalizes=settings.normalizes,
        )

    def ranking_request(self, query: str, documents: Iterable[str], truncate: bool) -> PoolingRequest:
        if not self.ranks:
            raise ValueError(
                "This model gives embeddings, and is no cross-encoder. Use embed, and compare the vectors."
            )
        if not isinstance(query, str):
            raise TypeError(f"query must be a string, not {type(query).__name__}.")
        return PoolingRequest(
            self.decoder,
            _strings("documents", documents),
            partial(self._inputs.pairs, query, truncate=truncate),
            lambda rows: self.decoder.logits((rows.mean(axis=0) if self._classifies_mean else rows[0])[None])[0],
            takes_max=np.array([True]),
            only_last=self.decoder.graph.is_causal,
        )

    def _prompt(self, name: str | None) -> str:
        prompts = self._settings.prompts
        if name not in (None, *prompts):
            raise ValueError(f"This model has no prompt {name!r}. Its prompts are {list(prompts)}.")
        return prompts.get(name or self._settings.default_prompt or "", "")


def _strings(name: str, texts: Iterable[str]) -> list[str]:
    listed = checks.listed(name, texts, "text")
    if wrong := [index for index, text in enumerate(listed) if not isinstance(text, str)]:
        raise TypeError(f"{name}[{wrong[0]}] must be a string, not {type(listed[wrong[0]]).__name__}.")
    return listed
