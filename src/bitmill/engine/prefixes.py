"""Keeps a chat's sequence between its turns, so that only what is new is computed."""

import threading

from bitmill.engine.batch import Feed
from bitmill.engine.decoder import Decoder
from bitmill.engine.sequence import Sequence

_MOST_SNAPSHOTS = 6
_SNAPSHOT_INTERVAL = 512
_OPENING = 8  # A template may end a prompt with tokens that the next turn drops, such as the start of a thought.


class LastChat:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._kept: list[Sequence] = []
        self._lock = threading.Lock()

    def take(self, prompt: list[int]) -> "Chat":
        """With the longest start of the prompt that is at hand, but never its last token, whose logits are wanted."""
        with self._lock:
            kept = self._kept
            self._kept = []
        start = prompt[:-1]
        sequence = max(kept, key=lambda each: each.reusable(start)) if kept else self._decoder.sequence()
        sequence.rewind(sequence.reusable(start))
        if not sequence.is_recurrent:
            return Chat(self._decoder, sequence, [])
        snapshots = sorted((each for each in kept if each.reusable(start)), key=lambda each: len(each.ids))
        return Chat(self._decoder, sequence.fork() if sequence.ids else sequence, snapshots)

    def keep(self, chat: "Chat") -> None:
        self._kept = [chat.sequence, *chat.snapshots]


class Chat:
    """A sequence, and forks of it at the earlier points that it could not be rewound to."""

    def __init__(self, decoder: Decoder, sequence: Sequence, snapshots: list[Sequence]) -> None:
        self._decoder = decoder
        self.sequence = sequence
        self.snapshots = snapshots

    def read_ahead(self, prompt: list[int]) -> None:
        """A recurrent model reads most of the prompt, and leaves snapshots on the way."""
        sequence = self.sequence
        last = len(prompt) - _OPENING
        if sequence.is_recurrent and last > len(sequence.ids):
            for stop in [*range(len(sequence.ids) + _SNAPSHOT_INTERVAL, last, _SNAPSHOT_INTERVAL), last]:
                self._decoder.step([Feed(sequence, prompt[len(sequence.ids) : stop], outputs=0)])
                self.snapshots.append(sequence.fork())
                self._thin_out()

    def begin_answer(self) -> None:
        """The next turn may rewrite the answer, which can outlast a sliding window."""
        if self.sequence.forgets and not self.sequence.is_recurrent:
            self.snapshots.append(self.sequence.fork())

    def _thin_out(self) -> None:
        """Drops the snapshot whose neighbours lie closest together. The newest stays."""
        while len(self.snapshots) > _MOST_SNAPSHOTS:
            lengths = [0, *(len(each.ids) for each in self.snapshots)]
            del self.snapshots[min(range(len(lengths) - 2), key=lambda index: lengths[index + 2] - lengths[index])]
