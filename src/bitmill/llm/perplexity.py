"""Perplexity by llama.cpp's method: windows of 512 tokens, with the second half of each scored."""

import numpy as np

from bitmill.llm.checkpoint import Progress
from bitmill.llm.kv_cache import KvCache
from bitmill.llm.model import Model

WINDOW = 512
_ROWS_AT_ONCE = 64  # Logits are large.


def perplexity(model: Model, text: str, most_windows: int | None, progress: Progress) -> tuple[float, int]:
    """Also returns how many windows were scored."""
    decoder, start = model._decoder, model.encode("")[:1]
    ids = model._ids(model._tokenizer.encode(text, add_start=True, parse_specials=False))
    if len(ids) < WINDOW:
        raise ValueError(f"Perplexity needs {WINDOW} tokens, and the text has {len(ids)}. Use a longer text.")
    if decoder.config.context < WINDOW:
        raise ValueError(f"Perplexity needs a context of {WINDOW}, and this model's is {decoder.config.context}.")
    windows, losses = min(len(ids) // WINDOW, most_windows or len(ids)), []
    for index in range(windows):
        window = start + ids[index * WINDOW + len(start) : (index + 1) * WINDOW]
        hidden = decoder.hidden_states(window, KvCache(decoder.config))[:-1]
        for first in range(WINDOW // 2, WINDOW - 1, _ROWS_AT_ONCE):
            logits = decoder.logits(hidden[first : first + _ROWS_AT_ONCE])
            logits -= logits.max(axis=1, keepdims=True)
            right = logits[np.arange(len(logits)), window[first + 1 : first + 1 + len(logits)]]
            losses.append(np.log(np.exp(logits, out=logits).sum(axis=1, dtype=np.float64)) - right)
        progress("Scoring", index + 1, windows)
    return float(np.exp(np.concatenate(losses).mean())), windows
