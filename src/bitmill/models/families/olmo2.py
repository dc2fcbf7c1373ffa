"""OLMo 2 and 3: each block's output is normed, and not its input. OLMo 3 has a window in three layers of four."""

from typing import Any, ClassVar

from bitmill.base.config import Config
from bitmill.graph.operations import Rope, Rows
from bitmill.graph.recording import Graph
from bitmill.models.roles import ATTENTION, MLP
from bitmill.models.rope.scaling import rope_by_layer_type
from bitmill.models.transformer import FULL, SLIDING, Transformer


class Olmo2(Transformer):
    defaults = {"rms_norm_eps": 1e-5}
    roles = ATTENTION | MLP
    safetensors_names = Transformer.safetensors_names | {
        "post_attention_layernorm": "attention_out_norm",
        "post_feedforward_layernorm": "mlp_out_norm",
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("olmo2",)
    gguf_names = {"post_attention_norm": "attention_out_norm", "post_ffw_norm": "mlp_out_norm"} | Transformer.gguf_names

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        if "sliding_window" not in config:
            return {}
        pattern = keys.several("attention.sliding_window_pattern", int)
        return {
            "model_type": "olmo3",
            "layer_types": [SLIDING if slides else FULL for slides in pattern] or None,
            "rope_local_base_freq": keys.get("rope.freq_base_swa", (int, float)),
        }

    def rope_of(self, layer: int) -> Rope:
        return self.rope

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        q, k, v = (g.linear(h, name) for name in "qkv")
        q = g.rope(g.rms_norm(q, "q_norm"), self.rope_of(layer))
        k = g.rope(g.rms_norm(k, "k_norm"), self.rope_of(layer))
        mixed = g.attention(q, k, v, self.heads, window=self.windows[layer])
        h += g.rms_norm(g.linear(mixed, "o"), "attention_out_norm")
        return h + g.rms_norm(self.mlp(g, h), "mlp_out_norm")


class Olmo3(Olmo2):
    defaults = Olmo2.defaults | {"sliding_window": 4096, "rope_theta": 5e5}
    gguf_architectures = ()

    def slides(self, config: Config, layer: int) -> bool:
        return (layer + 1) % 4 != 0

    def read_rope(self, config: Config) -> Rope:
        plain = {"rope_theta": config.number("rope_theta")}
        self._sliding_rope = rope_by_layer_type(config, SLIDING, self.heads.size, self.context, plain)
        return rope_by_layer_type(config, FULL, self.heads.size, self.context, plain)

    def rope_of(self, layer: int) -> Rope:
        return self._sliding_rope if self.types[layer] == SLIDING else self.rope

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        base = float(self._sliding_rope.settings["rope_theta"])
        return self.window_to_gguf(lists_layers=True) | {"rope.freq_base_swa": base}
