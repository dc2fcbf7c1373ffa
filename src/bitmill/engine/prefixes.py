"""Keeps a chat's sequence between its turns, so that only what is new is computed."""

import threading

from bitmill.engine.decoder import Decoder
from bitmill.engine.sequence import Sequence


class LastChat:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._kept: list[Sequence] = []
        self._lock = threading.Lock()

    def take(self, prompt: list[int]) -> Sequence:
        """The longest start of the prompt that is at hand, but never its last token, whose logits are wanted."""
        with self._lock:
            kept = self._kept
            self._kept = []
        sequence = max(kept, key=lambda each: each.reusable(prompt[:-1])) if kept else self._decoder.sequence()
        sequence.rewind(sequence.reusable(prompt[:-1]))
        return sequence

    def keep(self, sequences: list[Sequence]) -> None:
        self._kept = sequences
