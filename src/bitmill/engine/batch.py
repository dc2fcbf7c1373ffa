"""The rows of one step, from any number of sequences."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bitmill.engine.kv_cache.page_pool import PagePool
from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.engine.limits import MAX_BATCHED_TOKENS
from bitmill.engine.look_ups import look_up
from bitmill.engine.sampling import Draws
from bitmill.engine.vision.image_rows import ImageRows
from bitmill.engine.vision.prompt_images import Features, PromptImages
from bitmill.graph.lowering import Lowering
from bitmill.graph.weights import Weights
from bitmill.kernels.tokens import Token
from bitmill.models.rope.cos_sin_cache import CosSinCache
from bitmill.quant.floats import Floats

_POSITION = list(Token.fields).index("position")


class ScheduledTokens(NamedTuple):
    """Tokens to append to a sequence."""

    sequence: Sequence
    ids: list[int]
    outputs: int = 1  # For so many of the last ones, results are wanted.
    second_text: int | None = None  # In a pair, the position at which it starts.
    input_hidden_states: Floats | None = None  # For a multi-token head, a hidden state for each token.
    draws: Draws | None = None  # For each output, if the step is to sample it. They get the results.
    images: PromptImages | None = None  # Of the sequence's prompt, wherever they stand.
    features: Features | None = None  # Of the crops among these tokens, if there are any.


class ModelCache:
    """What the sequences of one model share."""

    def __init__(self, lowering: Lowering, weights: Weights, pool: PagePool | None = None) -> None:
        self.lowering = lowering
        self.weights = weights
        self.pool = pool or PagePool()
        self.cos_sin = CosSinCache(lowering.ropes)

    def sequence(self) -> Sequence:
        return Sequence(self.pool, self.lowering.layers, self.lowering.state_bytes)


class Batch:
    """Run its `tokens` and `given` through every layer, and then `commit`. Until then, no sequence has grown."""

    def __init__(self, cache: ModelCache, chunks: list[ScheduledTokens]) -> None:
        self._chunks = chunks
        self.wanted_rows: list[int] = []
        is_causal = cache.lowering.graph.is_causal
        tokens: list[tuple[int, ...]] = []
        # A drafter that reads its target's pages writes none. Its one token stands at their last position.
        self._grows = not cache.lowering.borrows_pages
        with_images = []
        for sequence, ids, outputs, second_text, _, _, images, features in chunks:
            if self._grows:
                sequence.make_room(len(ids))
            first = len(sequence.ids) - (not self._grows)
            memory = (sequence.table_address, sequence.state)
            last = first + len(ids) - 1
            if images and ids:
                with_images.append((len(tokens), range(first, last + 1), images, features or {}))
            tokens += [
                (id, position, *memory, position if is_causal else last, position >= (second_text or last + 1))
                for position, id in enumerate(ids, first)
            ]
            self.wanted_rows += range(len(tokens) - outputs, len(tokens))
        self.rows = len(tokens)
        self.tokens = np.array(tokens, np.int64)
        longest = max(len(chunk.sequence.ids) + len(chunk.ids) for chunk in chunks)
        self.given = cache.cos_sin.up_to(longest).take(self.tokens[:, _POSITION], axis=0)
        for row, positions, images, _ in with_images:
            on_axes = images.rope_positions(positions.start, positions.stop)
            self.given[row : row + len(positions)] = cache.cos_sin.on_axes(on_axes)
        has_image_rows = any(images.within(positions.start, positions.stop) for _, positions, images, _ in with_images)
        self.image_rows = ImageRows(self.tokens, with_images) if has_image_rows else None
        if look_ups := cache.lowering.look_ups:
            texts = [(chunk.sequence.ids, chunk.ids) for chunk in chunks if chunk.ids]
            self.given = np.hstack([self.given, *(look_up(each, cache.weights, texts) for each in look_ups)])
        if cache.lowering.takes_hidden_states:
            self.given = np.hstack([self.given, np.concatenate([chunk.input_hidden_states for chunk in chunks])])

    def commit(self) -> None:
        for chunk in self._chunks if self._grows else ():
            chunk.sequence.extend(chunk.ids)


def batches(cache: ModelCache, chunks: Iterable[ScheduledTokens]) -> Iterator[Batch]:
    """Yields batches of a bounded size, and cuts long prompts unless they are an encoder's.

    Each is committed when the next is taken.
    """
    for pieces in _cut(chunks) if cache.lowering.graph.is_causal else _whole(chunks):
        batch = Batch(cache, pieces)
        yield batch
        batch.commit()


def _cut(chunks: Iterable[ScheduledTokens]) -> Iterator[list[ScheduledTokens]]:
    pieces: list[ScheduledTokens] = []
    room = MAX_BATCHED_TOKENS
    for chunk in chunks:
        start = len(chunk.sequence.ids)
        length = len(chunk.ids)
        first = 0
        while first < length:
            stop = min(first + room, length)
            if chunk.images:
                stop = min(chunk.images.chunk_end(start + first, start + stop) - start, length)
            states = None if chunk.input_hidden_states is None else chunk.input_hidden_states[first:stop]
            outputs = min(max(chunk.outputs - (length - stop), 0), stop - first)
            pieces.append(chunk._replace(ids=chunk.ids[first:stop], outputs=outputs, input_hidden_states=states))
            room -= stop - first
            first = stop
            if room <= 0 or first < length:
                yield pieces
                pieces = []
                room = MAX_BATCHED_TOKENS
    if pieces:
        yield pieces


def _whole(chunks: Iterable[ScheduledTokens]) -> Iterator[list[ScheduledTokens]]:
    together: list[ScheduledTokens] = []
    rows = 0
    for chunk in chunks:
        if together and rows + len(chunk.ids) > MAX_BATCHED_TOKENS:
            yield together
            together = []
            rows = 0
        together.append(chunk)
        rows += len(chunk.ids)
    if together:
        yield together
