"""nomic-embed-text: BERT with RoPE and a gated MLP. Its mixture has plain MLPs, and experts in every other layer."""

from typing import Any

import numpy as np

from bitmill.base.config import Config
from bitmill.graph.operations import Routing, Rows
from bitmill.graph.recording import Graph
from bitmill.models.edits import Edits, floats_of
from bitmill.models.family import MAX_ENCODER_CONTEXT, Family, activation_named
from bitmill.models.harmless import allow_harmless_keys
from bitmill.models.roles import ATTENTION, EXPERTS, MLP
from bitmill.models.rope.scaling import read_rope, rope_settings

# Its makers' code takes GPT-2's config. The tensors show these, or they are about training, GPUs or a longer context.
_HARMLESS = """
    *dropout_prob n_inner n_positions *_bias fused_* summary_* use_xentropy dense_seq_output reorder_and_upcast_attn
    rotary_scaling_factor moe_every_n_layers moe_impl ffn_div add_pooling_layer router_aux_loss_coef *_checkpointing
    parallel_block_tied_norm tie_word_embeddings
"""
_OFF = """
    prenorm causal parallel_block use_rms_norm rotary_emb_interleaved scale_attn_by_inverse_layer_idx norm_mlp
    expert_choice_router num_shared_experts rotary_head_dim
"""


class NomicBert(Family):
    defaults = {"rope_theta": 1e3, "layer_norm_eps": 1e-12, "type_vocab_size": 2}
    aliases = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "max_trained_positions",
        "layer_norm_eps": "layer_norm_epsilon",
        "rope_theta": "rotary_emb_base",
        "hidden_act": "activation_function",
        "num_experts_per_tok": "moe_top_k",
    }
    roles = ATTENTION | MLP | EXPERTS
    is_causal = False
    safetensors_outside = {
        r"embeddings\.word_embeddings": "embedding",
        r"embeddings\.token_type_embeddings": "types",
        "emb_ln": "embedding_norm",
    }
    safetensors_names = {
        r"attn\.Wqkv": "qkv",
        r"attn\.out_proj": "o",
        "norm1": "attention_out_norm",
        r"mlp\.fc11?": "up",
        r"mlp\.fc12": "gate",
        r"mlp\.fc2": "down",
        r"mlp\.router\.layer": "router",
        r"mlp\.experts\.mlp\.w1": "experts.up",
        r"mlp\.experts\.mlp\.w2": "experts.down",
        r"mlp\.experts": "mixture",
        "norm2": "mlp_out_norm",
    }
    gguf_architectures = ("nomic-bert", "nomic-bert-moe")
    gguf_outside = {"token_embd": "embedding", "token_types": "types", "token_embd_norm": "embedding_norm"}
    gguf_names = {
        "attn_qkv": "qkv",
        "attn_output": "o",
        "attn_output_norm": "attention_out_norm",
        "ffn_(gate|up|down)": r"\1",
        "ffn_gate_inp": "router",
        "ffn_(up|down)_exps": r"experts.\1",
        "layer_output_norm": "mlp_out_norm",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.context = min(self.context, MAX_ENCODER_CONTEXT)
        self.epsilon = config.number("layer_norm_eps")
        self.activation = activation_named(config, "hidden_act")
        self.token_types = config.count("type_vocab_size", maximum=64)
        self.rope = read_rope(rope_settings(config, self.context), self.heads.size)
        self.experts = config.count("num_experts", 0, minimum=0)
        normalizes = config.get("moe_normalize_expert_weights", bool, False)
        self.routing = Routing(config.count("num_experts_per_tok", 0, minimum=0), normalizes)
        allow_harmless_keys(config)
        config.allow(_HARMLESS)
        for key in _OFF.split():
            config.require(key, False)
        for key in ("rotary_emb_fraction", "scale_attn_weights"):
            config.require(key, 1)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        keys.require("attention.causal", False)
        keys.allow("classifier.output_labels")
        return {
            "type_vocab_size": keys.whole().count("tokenizer.ggml.token_type_count", 2),
            "layer_norm_eps": keys.get("attention.layer_norm_epsilon", float),
            "hidden_act": "gelu" if keys.get("moe_every_n_layers", int) else "silu",
            "rms_norm_eps": None,
        }

    def edit(self, edits: Edits) -> None:
        edits.split("qkv", **dict.fromkeys("qkv", self.heads.queries * self.heads.size))
        edits.change("types", lambda table: floats_of(table).reshape(self.token_types, -1))
        edits.drop(r"(.*\.)?cls\..*")
        if not edits.is_gguf:
            shape = (self.experts, -1, self.hidden_size)
            edits.change(r"experts\.up", lambda rows: floats_of(rows).reshape(shape))
            edits.change(r"experts\.down", lambda rows: floats_of(rows).reshape(shape).swapaxes(1, 2).copy())
            edits.change("mixture_bias", lambda bias: np.tile(floats_of(bias), (self.token_types, 1)))

    def forward(self, g: Graph) -> Rows:
        h = g.layer_norm(self._plus(g, g.embed("embedding"), "types"), "embedding_norm")
        for _ in g.layers(self.layers):
            q, k, v = (g.linear(h, name) for name in "qkv")
            mixed = g.attention(g.rope(q, self.rope), g.rope(k, self.rope), v, self.heads)
            h = g.layer_norm(h + g.linear(mixed, "o"), "attention_out_norm")
            h = g.layer_norm(h + self._feed_forward(g, h), "mlp_out_norm")
        return g.scale(h, 1)

    def _feed_forward(self, g: Graph, x: Rows) -> Rows:
        if g.has("router"):
            y = g.experts(x, g.linear(x, "router"), self.activation, self.routing, gated=False)
            return self._plus(g, y, "mixture_bias") if g.has("mixture_bias") else y
        if g.has("gate"):
            return g.linear(g.glu(g.linear(x, "gate"), g.linear(x, "up"), self.activation), "down")
        return g.linear(g.activate(g.linear(x, "up"), self.activation.name), "down")

    def _plus(self, g: Graph, x: Rows, table: str) -> Rows:
        return g.position_embedding(x, table, by="type", rows=self.token_types)
