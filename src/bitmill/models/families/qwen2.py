"""Qwen2: Llama's block, with biases on q, k and v, and perhaps a sliding window in its later layers."""

from typing import ClassVar

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.roles import ATTENTION, EXPERTS, MLP
from bitmill.models.transformer import Transformer


class Qwen2(Transformer):
    defaults = {"sliding_window": 4096}
    roles = ATTENTION | MLP | EXPERTS
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen2",)

    def slides(self, config: Config, layer: int) -> bool:
        config.allow("sliding_window")
        first = config.count("max_window_layers", 28, minimum=0)
        return bool(config.get("use_sliding_window", bool)) and layer >= first

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        q, k = g.rope(q, self.rope), g.rope(k, self.rope)
        h += g.linear(g.attention(q, k, v, self.heads, window=self.windows[layer]), "o")
        return h + self.feed_forward(g, g.rms_norm(h, "mlp_norm"))
