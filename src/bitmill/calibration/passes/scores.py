"""Compares a quantized model with its float one, each run by the decoder a layer at a time."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.engine.evaluation.divergence import Divergence, Passage, log_softmax
from bitmill.engine.layerwise import LayerwiseDecoder
from bitmill.quant.floats import Floats


class HeldOutStates:
    """A model's last hidden states, where perplexity is scored: in the second half of each window."""

    def __init__(self, checkpoint: Checkpoint, windows: NDArray[np.int64], advance: Callable[[], None]) -> None:
        self._decoder = LayerwiseDecoder(checkpoint)
        hidden = self._decoder.hidden_states(windows, advance)
        if not np.isfinite(hidden).all():
            raise self._decoder.graph.refuse(
                "its output is not finite, so its weights are damaged or overflow float32."
            )
        half = windows.shape[1] // 2
        self._hidden = np.concatenate(hidden[:, half:-1])
        self.windows = windows
        self.first = half + 1  # Of the tokens that are predicted.
        self.following = windows[:, self.first :].ravel()

    def logits(self) -> Iterator[Floats]:
        return self._decoder.logits(self._hidden)


def compare(exact: HeldOutStates, rounded: HeldOutStates, kinds: list[str]) -> tuple[Divergence, NDArray[np.float64]]:
    """Returns the divergence, and each window's mean loss in the float model and in the rounded one."""
    losses = []

    def both() -> Iterator[tuple[Floats, Floats]]:
        first = 0
        for pair in zip(exact.logits(), rounded.logits(), strict=True):
            right = np.arange(len(pair[0])), exact.following[first : first + len(pair[0])]
            losses.append([-log_softmax(logits)[right] for logits in pair])
            first += len(pair[0])
            yield pair

    passages = [Passage(kind, ids, exact.first) for kind, ids in zip(kinds, exact.windows.tolist(), strict=True)]
    divergence = Divergence.of(passages, both())
    by_window = np.concatenate(losses, axis=1).reshape(2, len(kinds), -1)
    return divergence, by_window.mean(axis=2, dtype=np.float64).T
