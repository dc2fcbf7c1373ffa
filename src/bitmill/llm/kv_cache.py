"""The keys and values of one sequence. It grows a page at a time, and nothing is ever copied."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.kernels.attention.pages import LARGEST_HALF, PAGE, PageLayout
from bitmill.llm.config import Config
from bitmill.simd.records import aligned_bytes


def page_layout(config: Config) -> PageLayout:
    return PageLayout(config.layers, config.kv_heads, config.head_size)


def placed(ids: ArrayLike, first: int = 0) -> NDArray[np.int64]:
    """A `Token` for each id along the last axis."""
    tokens = np.zeros((*np.shape(ids), 3), np.int64)
    tokens[..., 0], tokens[..., 1] = ids, np.arange(first, first + tokens.shape[-2])
    return tokens


def require_within_range(tokens: NDArray[np.int64]) -> None:
    if tokens[..., 2].any():
        raise ValueError(
            f"A key or value of attention is beyond {LARGEST_HALF}, the most that the float16 KV cache holds. "
            "Either the model's weights are damaged, or it cannot run in float16."
        )


class KvCache:
    def __init__(self, config: Config) -> None:
        self.ids: list[int] = []  # The tokens that it holds.
        self.addresses = np.empty(0, np.int64)
        self._layout, self._rope = page_layout(config), config.rope
        self._pages: list[NDArray[np.uint8]] = []

    def reserve(self, length: int) -> None:
        while len(self._pages) * PAGE < length:
            page = aligned_bytes(self._layout.offset(self._layout.layers))
            page[:] = 0
            angles = np.outer(len(self._pages) * PAGE + np.arange(PAGE), self._rope.frequencies)
            self._layout.rotations(page)[:] = np.stack([np.cos(angles), np.sin(angles)], 1) * self._rope.amplitude
            self._pages.append(page)
        if len(self.addresses) < len(self._pages):
            self.addresses = np.array([page.ctypes.data for page in self._pages], np.int64)

    def keep_common_start(self, ids: list[int]) -> None:
        """Forgets all from where `ids` differ, and always their last, whose logits are wanted."""
        pairs = enumerate(zip(self.ids, ids[:-1], strict=False))
        del self.ids[next((i for i, (held, new) in pairs if held != new), len(ids) - 1) :]
