"""Perplexity by llama.cpp's method: windows of 512 tokens, with the second half of each scored."""

from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from bitmill.base.progress import Progress
from bitmill.engine.model import Model
from bitmill.engine.request_factory import RequestFactory
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.tokenizers.tokenizer import Tokenizer

WINDOW = 512
FIRST_SCORED = WINDOW // 2 + 1


def windows_of(tokenizer: Tokenizer, text: str, context: int, max_windows: int | None) -> NDArray[np.int32]:
    """[window][position]"""
    before, after = tokenizer.around
    all_ids = chain(before, chain.from_iterable(tokenizer.encode_in_slices(text)), after)
    ids = np.fromiter(islice(all_ids, max_windows and max_windows * WINDOW), np.int32)
    if len(ids) < WINDOW:
        raise ValueError(f"Scoring a text needs {WINDOW} tokens, and the text has {len(ids)}. Use a longer text.")
    if context < WINDOW:
        raise ValueError(f"Scoring a text needs a context of {WINDOW}, and this model's is {context}.")
    windows = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    windows[:, : len(tokenizer.start)] = tokenizer.start
    return windows


def perplexity(model: Model, text: str, max_windows: int | None, progress: Progress) -> tuple[float, int]:
    """Returns the perplexity, and how many windows were scored."""
    windows = windows_of(model.loaded.processor.tokenizer, text, model.loaded.context, max_windows)
    factory = RequestFactory(model.loaded, SamplingParams(max_tokens=0))
    losses = []
    for done, window in enumerate(windows, 1):
        request = factory.request(window, prompt_logprobs_from=FIRST_SCORED)
        request.fills_prefix_cache = False
        model.engine.run(model.loaded, [request])
        losses.append(-np.mean([each.logprob for each in request.prompt_logprobs]))
        progress("Scoring", done, len(windows))
    return float(np.exp(np.mean(losses))), len(windows)
