"""Gemma 2: a norm before and after each block, a window in every other layer, and a softcap on scores and logits."""

from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models.edits import Edits
from bitmill.models.families.gemma3 import Gemma3, attention_scalar_from_gguf
from bitmill.models.family import activation_named
from bitmill.models.roles import ATTENTION, MLP
from bitmill.models.transformer import Transformer

_LAYERS_OF_27B = 46


class Gemma2(Transformer):
    defaults = {
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }
    roles = ATTENTION | MLP
    safetensors_names = Gemma3.safetensors_names
    gguf_architectures = ("gemma2",)
    gguf_names = Gemma3.gguf_names

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.attention_scale = config.number("query_pre_attn_scalar", 256) ** -0.5
        self.softcap = config.number("attn_logit_softcapping", 0, minimum=0)
        self.logit_cap = config.number("final_logit_softcapping", 0, minimum=0)
        config.allow("cache_implementation")
        config.require("use_bidirectional_attention", False)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        caps = {key: keys.get(key, (int, float)) for key in ("attn_logit_softcapping", "final_logit_softcapping")}
        return caps | attention_scalar_from_gguf(config, _LAYERS_OF_27B)

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        caps = {"attn_logit_softcapping": self.softcap, "final_logit_softcapping": self.logit_cap}
        return self.window_to_gguf() | caps

    def slides(self, config: Config, layer: int) -> bool:
        return layer % 2 == 0

    def read_activation(self, config: Config) -> Activation:
        return activation_named(config, "hidden_activation")

    def edit(self, edits: Edits) -> None:
        edits.add_one(r"\w*norm")

    def embed(self, g: Graph) -> Rows:
        return g.embed("embedding", scale=self.hidden_size**0.5)

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        q, k = g.rope(q, self.rope), g.rope(k, self.rope)
        window = self.windows[layer]
        mixed = g.attention(q, k, v, self.heads, window=window, scale=self.attention_scale, softcap=self.softcap)
        h += g.rms_norm(g.linear(mixed, "o"), "attention_out_norm")
        return h + g.rms_norm(self.mlp(g, g.rms_norm(h, "mlp_norm")), "mlp_out_norm")
