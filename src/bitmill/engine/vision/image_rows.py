"""The rows of a batch that stand for images. They take the tower's features in place of tokens' embeddings."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from bitmill.engine.vision.prompt_images import Features, PromptImages
from bitmill.kernels.tokens import Token
from bitmill.quant.floats import Floats

_LAST_SEEN = list(Token.fields).index("last_seen")


class ImageRows:
    def __init__(self, tokens: NDArray[np.int64], chunks: Iterable[tuple[int, range, PromptImages, Features]]) -> None:
        """Each chunk comes with its first row in the batch, and its positions in its sequence."""
        self.bidirectional_layers: frozenset[int] = frozenset()
        self._last_seen = tokens[:, _LAST_SEEN].copy()
        rows = []
        features = []
        for first_row, positions, images, own in chunks:
            self.bidirectional_layers = images.bidirectional_layers
            for crop in images.within(positions.start, positions.stop):
                inside = (crop.positions >= positions.start) & (crop.positions < positions.stop)
                rows.append(crop.positions[inside] - positions.start + first_row)
                features.append(own[crop][inside])
                self._last_seen[rows[-1]] = crop.stop - 1
        self._rows = np.concatenate(rows)
        self._features = np.concatenate(features)

    def keep(self, wanted_rows: list[int]) -> None:
        """From now on, the batch has only these rows."""
        is_kept = np.isin(self._rows, wanted_rows)
        self._rows = np.searchsorted(wanted_rows, self._rows[is_kept])
        self._features = self._features[is_kept]
        self._last_seen = self._last_seen[wanted_rows]

    def embed(self, stream: Floats) -> None:
        stream[self._rows] = self._features[:, : stream.shape[1]]

    def tokens_in(self, layer: int, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        if layer in self.bidirectional_layers:
            tokens = tokens.copy()
            tokens[:, _LAST_SEEN] = self._last_seen
        return tokens

    def add_after(self, layer: int, stream: Floats) -> None:
        """DeepStack: features past the first width are added to the stream, one width after each layer."""
        width = stream.shape[1]
        if 0 <= layer < self._features.shape[1] // width - 1:
            stream[self._rows] += self._features[:, (layer + 1) * width : (layer + 2) * width]
