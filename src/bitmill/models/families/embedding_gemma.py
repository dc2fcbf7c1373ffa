"""EmbeddingGemma: Gemma 3 as an encoder. A sliding layer looks half of its window each way."""

from typing import Any

from bitmill.base.config import Config
from bitmill.models.families.gemma3 import Gemma3
from bitmill.models.family import MAX_ENCODER_CONTEXT


class EmbeddingGemma(Gemma3):
    is_causal = False
    gguf_architectures = ("gemma-embedding",)
    gguf_outside = Gemma3.gguf_outside | {"dense_2": "dense.0", "dense_3": "dense.1"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.context = min(self.context, MAX_ENCODER_CONTEXT)
        self.windows = [window and window // 2 + 1 for window in self.windows]
        config.allow("use_bidirectional_attention")

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        keys.allow("dense_*_feat_*")
        keys.require("attention.causal", False)
        return super().from_gguf(keys, config)
