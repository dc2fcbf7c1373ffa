"""DeepSeek-V2 and V3, Kimi K2 and GLM Flash: latent attention, and a shared expert beside the routed ones.

A head's key and value are both linear in one latent vector. So the key's matrix is applied to the query, and the
value's after the sum, and all heads attend to that vector and to one key with RoPE.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from bitmill.base.config import Config
from bitmill.graph.operations import Rope, Routing, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.graph.tensors import Loaded
from bitmill.kernels.attention.pages import LARGEST_HEAD, Heads
from bitmill.models import routing
from bitmill.models.edits import Edits, floats_of, rows_of, runs
from bitmill.models.family import MAX_HEADS
from bitmill.models.roles import EXPERTS, MLP, SHARED_EXPERTS
from bitmill.models.rope.scaling import mscale, read_rope, rope_settings, scaling_of
from bitmill.models.transformer import Transformer

_INNER_EPSILON = 1e-6


class DeepSeek3(Transformer):
    runs_mtp_head = True
    defaults = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    defaults |= {"n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5}
    roles = MLP | EXPERTS | SHARED_EXPERTS
    roles |= dict.fromkeys(("q_down", "q", "q_turned", "o"), Role.ATTENTION)  # "q_turned" is q_rope, as stored.
    roles |= dict.fromkeys(("kv_down", "k_up", "v_up"), Role.KEY_VALUE)
    safetensors_names = {
        **Transformer.safetensors_names,
        **routing.SHARED_EXPERT,
        r"self_attn\.q_a_proj": "q_down",
        r"self_attn\.q_a_layernorm": "q_down_norm",
        r"self_attn\.q_b_proj": "q",
        r"self_attn\.kv_a_proj_with_mqa": "kv_down",
        r"self_attn\.kv_a_layernorm": "kv_down_norm",
        r"self_attn\.kv_b_proj": "kv_up",
        r"self_attn\.embed_q": "k_up",  # These two are MLX's.
        r"self_attn\.unembed_out": "v_up",
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("deepseek2",)
    gguf_names = {
        **Transformer.gguf_names,
        **routing.GGUF_SHARED_EXPERT,
        "attn_(q|kv)_a(?:_mqa)?": r"\1_down",
        "attn_(q|kv)_a_norm": r"\1_down_norm",
        "attn_q_b": "q",
        "attn_(k|v|kv)_b": r"\1_up",
    }

    def __init__(self, config: Config) -> None:
        self.latent_size = config.count("kv_lora_rank", maximum=LARGEST_HEAD)
        self.rope_dimensions, self.nope_dimensions, self.value_size = (
            config.count(key, maximum=LARGEST_HEAD) for key in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        )
        super().__init__(config)
        self.pairs_rows = config.get("rope_interleave", bool, True)
        self.mtp_layers = routing.mtp_layers(config)
        config.allow("q_lora_rank qk_head_dim head_dim num_key_value_heads")

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        """Older files give a head's sizes where newer ones give the cache's, and newer ones may name no scoring."""
        rope_dimensions = keys.count("rope.dimension_count")
        scaling = config["rope_scaling"]
        if weight := scaling.get("mscale_all_dim"):
            scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * weight)
        keys.allow("attention.q_lora_rank")
        return routing.grouped_routing_from_gguf(keys, config, "softmax") | {
            "kv_lora_rank": keys.count("attention.kv_lora_rank"),
            "qk_rope_head_dim": rope_dimensions,
            "qk_nope_head_dim": keys.count("attention.key_length_mla", config["head_dim"]) - rope_dimensions,
            "v_head_dim": keys.count("attention.value_length_mla", keys.count("attention.value_length")),
            "topk_group": keys.get("expert_group_used_count", int) or 1,
            "scoring_follows_bias": not keys.get("expert_gating_func", int),
            "partial_rotary_factor": None,
        }

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        weight = self.rope.settings.get("mscale_all_dim")
        return routing.grouped_routing_to_gguf(self.routing) | {
            "attention.kv_lora_rank": self.latent_size,
            "attention.key_length_mla": self.nope_dimensions + self.rope_dimensions,
            "attention.value_length_mla": self.value_size,
            "rope.scaling.yarn_log_multiplier": weight / 10 if weight else None,
        }

    def read_heads(self, config: Config) -> Heads:
        queries = config.count("num_attention_heads", maximum=MAX_HEADS)
        return Heads(queries, 1, self.latent_size + self.rope_dimensions, self.latent_size)

    def read_rope(self, config: Config) -> Rope:
        rope = rope_settings(config, self.context)
        weight = 0 if scaling_of(rope) == "default" else rope.number("mscale_all_dim", 0, minimum=0)
        self.attention_scale = (self.nope_dimensions + self.rope_dimensions) ** -0.5 * mscale(rope, weight) ** 2
        return read_rope(rope, self.rope_dimensions)

    def read_routing(self, config: Config) -> Routing:
        self.scoring_follows_bias = config.get("scoring_follows_bias", bool, False)
        return routing.read_grouped_routing(config)

    def gguf_spellings_for(self, tensors: Collection[str]) -> tuple[str, ...]:
        """`q` has another name where it is the second of two factors."""
        return ("attn_q_b",) if "0.q_down" in tensors else ()

    def edit(self, edits: Edits) -> None:
        heads = self.heads.queries
        q_nope, q_rope = runs(heads, self.nope_dimensions, self.rope_dimensions)
        edits.cut("q", {"q": q_nope, "q_turned": q_rope})
        if self.pairs_rows:
            edits.unpair("q_turned", heads, self.rope_dimensions, range(self.rope_dimensions))
            edits.unpair("kv_down", 1, self.heads.size, range(self.latent_size, self.heads.size))
        keys, values = runs(heads, self.nope_dimensions, self.value_size)

        def of_heads(tensor: Any, rows: Any) -> Loaded:
            if tensor.shape != (keys.size + values.size, self.latent_size):
                raise ValueError(f"it has shape {list(tensor.shape)}.")
            return rows_of(tensor, rows)

        def transposed(tensor: Any) -> Loaded:
            return np.ascontiguousarray(floats_of(of_heads(tensor, keys)).swapaxes(1, 2))

        edits.replace("kv_up", {"k_up": transposed, "v_up": lambda tensor: of_heads(tensor, values)})

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        h += g.linear(self._attention(g, g.rms_norm(h, "attention_norm")), "o")
        if self.scoring_follows_bias and g.has("selection_bias"):
            self.routing = replace(self.routing, scoring="sigmoid")
        return h + self.feed_forward(g, g.rms_norm(h, "mlp_norm"))

    def _attention(self, g: Graph, x: Rows) -> Rows:
        heads = self.heads.queries
        both = g.linear(x, "kv_down")
        if g.has("q_down"):
            x = g.rms_norm(g.linear(x, "q_down"), "q_down_norm", epsilon=_INNER_EPSILON)
        q = g.linear(x, "q", heads * self.nope_dimensions)
        q_rope = g.rope(g.linear(x, "q_turned", heads * self.rope_dimensions), self.rope)
        latent, k_rope = g.split(both, self.latent_size, self.rope_dimensions)
        latent = g.rms_norm(latent, "kv_down_norm", epsilon=_INNER_EPSILON)
        q = g.concat(g.head_linear(q, "k_up", heads=heads, size=self.latent_size), q_rope, groups=heads)
        k = g.concat(latent, g.rope(k_rope, self.rope))
        mixed = g.attention(q, k, latent, self.heads, scale=self.attention_scale)
        return g.head_linear(mixed, "v_up", heads=heads, size=self.value_size)


class DeepSeek2(DeepSeek3):
    defaults = DeepSeek3.defaults | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1, "norm_topk_prob": False}
    defaults |= {"scoring_func": "softmax", "topk_method": "greedy"}
    gguf_architectures = ()

    def read_routing(self, config: Config) -> Routing:
        if config.get("norm_topk_prob", bool):
            raise config.refuse("DeepSeek's code and transformers disagree on what norm_topk_prob does in deepseek_v2.")
        return super().read_routing(config)


class KimiK2(DeepSeek3):
    gguf_architectures = ()


class GlmFlash(DeepSeek3):
    defaults = DeepSeek3.defaults | {"qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5}
    defaults |= {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8}
    gguf_architectures = ()
