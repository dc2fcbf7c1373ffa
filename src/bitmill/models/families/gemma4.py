"""Gemma 4: Gemma 3 with larger heads in the layers that see all the context.

Its small models share their last layers' keys and values, and give each layer an input of its own from a large table.
Its mixture has experts beside the dense MLP.
"""

import math
from typing import Any, ClassVar

from bitmill.base.config import Config
from bitmill.graph.operations import Rope, Routing, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.kernels.attention.pages import Heads
from bitmill.models.edits import Edits
from bitmill.models.families.gemma3 import Gemma3
from bitmill.models.family import checked_heads
from bitmill.models.roles import ATTENTION, EXPERTS, MLP
from bitmill.models.rope.scaling import rope_by_layer_type
from bitmill.models.transformer import FULL, SLIDING


class Gemma4(Gemma3):
    defaults = Gemma3.defaults | {
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }
    roles = ATTENTION | MLP | EXPERTS
    roles |= dict.fromkeys(("per_layer.projection", "per_layer_gate", "per_layer_out"), Role.BOTTLENECK)
    default_rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    safetensors_outside = Gemma3.safetensors_outside | {
        "embed_tokens_per_layer": "per_layer.table",
        "per_layer_model_projection": "per_layer.projection",
        "per_layer_projection_norm": "per_layer.norm",
    }
    safetensors_names = Gemma3.safetensors_names | {
        "layer_scalar": "scale",
        "per_layer_input_gate": "per_layer_gate",
        "per_layer_projection": "per_layer_out",
        "post_per_layer_input_norm": "per_layer_out_norm",
        r"experts\.(?:switch_glu\.)?(gate_up|gate|up|down)_proj": r"experts.\1",
        r"experts\.(\d+)\.(gate|up|down)_proj": r"experts.\2#\1",
        r"router\.proj": "router",
        r"router\.scale": "router_norm",
        r"router\.per_expert_scale": "expert_gains",
        "post_feedforward_layernorm_1": "dense_out_norm",
        "pre_feedforward_layernorm_2": "experts_norm",
        "post_feedforward_layernorm_2": "experts_out_norm",
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("gemma4",)
    gguf_varies_heads = True
    gguf_outside = Gemma3.gguf_outside | {
        "per_layer_token_embd": "per_layer.table",
        "per_layer_model_proj": "per_layer.projection",
        "per_layer_proj_norm": "per_layer.norm",
    }
    gguf_names = Gemma3.gguf_names | {
        "layer_output_scale": "scale",
        "inp_gate": "per_layer_gate",
        "proj": "per_layer_out",
        "post_norm": "per_layer_out_norm",
        r"ffn_gate_inp\.scale": "router_norm",
        r"ffn_down_exps\.scale": "expert_gains",
        "post_ffw_norm_1": "dense_out_norm",
        "pre_ffw_norm_2": "experts_norm",
        "post_ffw_norm_2": "experts_out_norm",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.types[-1] = FULL
        self.windows[-1] = None
        self.full_heads = self._full_heads(config)
        self.rope = rope_by_layer_type(config, FULL, self.full_heads.size, self.context, self.default_rope)
        self.per_layer_size = config.count("hidden_size_per_layer_input", 0, minimum=0, maximum=4096)
        self.per_layer_rows = min(config.count("vocab_size_per_layer_input", 262144), self.vocabulary)
        self.caching_layers = self.layers - config.count("num_kv_shared_layers", 0, minimum=0, maximum=self.layers)
        if set(self.types[: self.caching_layers]) != set(self.types):
            raise config.refuse("num_kv_shared_layers leaves a type of layer with no keys and values to share.")
        self.is_bidirectional_in_images = config.entries.get("use_bidirectional_attention") == "vision"
        config.allow("use_double_wide_mlp enable_moe_block expert_intermediate_size")

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        entries = cls.shared_from_gguf(keys, config)
        counts = keys.several("attention.head_count_kv", int)
        by_type = dict(zip(entries["layer_types"] or (), counts, strict=False)) if len(counts) > 1 else {}
        size = keys.count("attention.key_length_swa", config["head_dim"])
        for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
            keys.require(key, size)
        per_layer_size = keys.get("embedding_length_per_layer_input", int, 0)
        return entries | {
            "head_dim": size,
            "global_head_dim": config["head_dim"],
            "num_key_value_heads": by_type.get(SLIDING, min(counts, default=None)),
            "num_global_key_value_heads": by_type.get(FULL),
            "attention_k_eq_v": True,  # Wherever a layer has no `v`.
            "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int),
            "hidden_size_per_layer_input": per_layer_size,
            # The file does not say. Of the published models, those with no inputs for each layer do so.
            "use_bidirectional_attention": None if per_layer_size else "vision",
        }

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {
            **super().to_gguf(g),
            **self.window_to_gguf(lists_layers=True),
            **dict.fromkeys(sizes, self.full_heads.size),
            **{f"{key}_swa": self.heads.size for key in sizes},
            "attention.head_count_kv": self.kv_heads_by_layer(g),
            "attention.shared_kv_layers": self.layers - self.caching_layers,
            "embedding_length_per_layer_input": self.per_layer_size,
            "feed_forward_length": [1] * self.layers,  # The tensors give the real sizes.
        }

    def read_rope(self, config: Config) -> Rope:
        return Rope(0, ())  # It waits for the size of the larger heads.

    def read_attention_scale(self, config: Config) -> float:
        return 1

    def read_routing(self, config: Config) -> Routing:
        return Routing(config.count("top_k_experts", super().read_routing(config).k, minimum=0))

    def edit(self, edits: Edits) -> None:
        for layer in range(self.caching_layers, self.layers):
            edits.drop(rf"{layer}\.([kv](_bias)?|k_norm)")

    def forward(self, g: Graph) -> Rows:
        h = self.embed(g)
        inputs = self.per_layer_inputs(g, h) if self.per_layer_size else None
        for layer in g.layers(self.layers):
            h = self.block(g, h, layer)
            if inputs:
                own = g.slice(inputs, layer * self.per_layer_size, self.per_layer_size)
                gated = g.glu(g.linear(h, "per_layer_gate"), own, self.activation)
                h += g.rms_norm(g.linear(gated, "per_layer_out"), "per_layer_out_norm")
            h = g.scale(h, "scale") if g.has("scale") else h
        return self.head(g, g.rms_norm(h, "norm"))

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        mixed = self.attention(g, g.rms_norm(h, "attention_norm"), layer)
        h += g.rms_norm(g.linear(mixed, "o"), "attention_out_norm")
        y = self.mlp(g, g.rms_norm(h, "mlp_norm"))
        if g.has("router"):
            logits = g.linear(g.rms_norm(h, "router_norm", scale=self.hidden_size**-0.5), "router")
            routed = g.experts(g.rms_norm(h, "experts_norm"), logits, self.activation, self.routing)
            y = g.rms_norm(y, "dense_out_norm") + g.rms_norm(routed, "experts_out_norm")
        return h + g.rms_norm(y, "mlp_out_norm")

    def attention(self, g: Graph, x: Rows, layer: int) -> Rows:
        kind = self.types[layer]
        heads, rope = (self.heads, self.sliding_rope) if kind == SLIDING else (self.full_heads, self.rope)
        q = g.linear(x, "q")
        if layer >= self.caching_layers:
            source = max(each for each in range(self.caching_layers) if self.types[each] == kind)
            return g.attention_again(g.rope(g.rms_norm(q, "q_norm", group=heads.size), rope), source)
        k = g.linear(x, "k")
        v = k if kind == FULL and self.keys_are_values and not g.has("v") else g.linear(x, "v")
        v = g.rms_norm(v, None, group=heads.size)
        q = g.rope(g.rms_norm(q, "q_norm", group=heads.size), rope)
        k = g.rope(g.rms_norm(k, "k_norm", group=heads.size), rope)
        return g.attention(q, k, v, heads, window=self.windows[layer], scale=1)

    def per_layer_inputs(self, g: Graph, embedded: Rows) -> Rows:
        size = self.per_layer_size
        rows = self.per_layer_rows
        projected = g.scale(g.linear(embedded, "per_layer.projection"), self.hidden_size**-0.5)
        normed = g.rms_norm(projected, "per_layer.norm", group=size, scale=0.5**0.5)
        return normed + math.sqrt(size / 2) * g.look_up("per_layer.table", self.layers * size, rows)

    def _full_heads(self, config: Config) -> Heads:
        self.keys_are_values = config.get("attention_k_eq_v", bool, False)
        kv_heads = config.count("num_global_key_value_heads", self.heads.kv_heads)
        own = {"head_dim": config.count("global_head_dim", 512)}
        own["num_key_value_heads"] = kv_heads if self.keys_are_values else self.heads.kv_heads
        if (listed := config.get("per_layer_config", dict)) is not None:
            changes = {key.lstrip("0") or "0": value for key, value in listed.items() if value}
            first: dict[str, Any] = next(iter(changes.values()), {})
            if changes and changes != {str(layer): first for layer, kind in enumerate(self.types) if kind == FULL}:
                raise config.refuse("per_layer_config must say the same of every full_attention layer, and no more.")
            stated = Config(config.source, {"layer": first}).section("layer")
            own = {"head_dim": stated.count("head_dim", self.heads.size)}
            own["num_key_value_heads"] = stated.count("num_key_value_heads", self.heads.kv_heads)
            stated.finish()
        return checked_heads(config, self.heads.queries, own["num_key_value_heads"], own["head_dim"])


class Gemma4Unified(Gemma4):
    defaults = Gemma4.defaults | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
    gguf_architectures = ()
