"""Qwen3 and its mixture of experts: Qwen2, with a norm on each head's query and key."""

from typing import Any, ClassVar

import numpy as np

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.edits import Edits, floats_of
from bitmill.models.roles import ATTENTION, EXPERTS, MLP
from bitmill.models.transformer import Transformer


class Qwen3(Transformer):
    defaults = {"sliding_window": 4096, "head_dim": 128}
    roles = ATTENTION | MLP | EXPERTS
    safetensors_outside = Transformer.safetensors_outside | {"score": "classifier"}
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen3",)
    gguf_outside = Transformer.gguf_outside | {r"cls\.output": "classifier"}

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        keys.require("classifier.output_labels", ["yes", "no"])
        return {}

    def edit(self, edits: Edits) -> None:
        """A reranker's GGUF file has the head's rows for "yes" and "no"."""
        if edits.is_gguf:
            edits.change("classifier", lambda rows: -np.diff(floats_of(rows), axis=0))

    def slides(self, config: Config, layer: int) -> bool:
        config.allow("sliding_window")
        first = config.count("max_window_layers", 28, minimum=0)
        return bool(config.get("use_sliding_window", bool)) and layer >= first

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        q = g.rope(g.rms_norm(q, "q_norm", group=self.heads.size), self.rope)
        k = g.rope(g.rms_norm(k, "k_norm", group=self.heads.size), self.rope)
        h += g.linear(g.attention(q, k, v, self.heads, window=self.windows[layer]), "o")
        return h + self.feed_forward(g, g.rms_norm(h, "mlp_norm"))


class Qwen3Moe(Qwen3):
    defaults = {"sliding_window": 4096, "norm_topk_prob": False}
    gguf_architectures = ("qwen3moe",)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        return {"norm_topk_prob": config.get("norm_topk_prob", True)}

    def slides(self, config: Config, layer: int) -> bool:
        config.allow("sliding_window max_window_layers")
        return bool(config.get("use_sliding_window", bool))
