"""ModernBERT: an encoder with norms before its blocks, RoPE, a gated MLP, and a window in two layers of three."""

from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.models.edits import Edits, floats_of
from bitmill.models.family import MAX_ENCODER_CONTEXT, Family, activation_named
from bitmill.models.harmless import allow_harmless_keys
from bitmill.models.roles import ATTENTION, MLP
from bitmill.models.rope.scaling import rope_by_layer_type
from bitmill.models.transformer import FULL, SLIDING

# The tensors show these, or they are about training and GPUs.
_HARMLESS = """
    norm_bias decoder_bias classifier_bias initializer_cutoff_factor sparse_pred* reference_compile tie_word_embeddings
"""
_GGUF_POOLINGS = {1: "mean", 2: "cls"}


class ModernBert(Family):
    defaults = {"max_position_embeddings": 8192, "hidden_activation": "gelu", "classifier_activation": "gelu"}
    defaults |= {"rope_theta": 1.6e5, "rope_local_base_freq": 1e4}
    aliases = {"rope_theta": "global_rope_theta", "rope_local_base_freq": "local_rope_theta"}
    roles = ATTENTION | MLP | dict.fromkeys(("pooler", "classifier"), Role.CLASSIFIER)
    is_causal = False
    safetensors_outside = {
        r"embeddings\.tok_embeddings": "embedding",
        r"embeddings\.norm": "embedding_norm",
        "final_norm": "norm",
        r"head\.dense": "pooler",
        r"head\.norm": "pooler_norm",
        "classifier": "classifier",
    }
    safetensors_names = {
        "attn_norm": "attention_norm",
        r"attn\.Wqkv": "qkv",
        r"attn\.Wo": "o",
        "mlp_norm": "mlp_norm",
        r"mlp\.Wi": "gate_up",
        r"mlp\.Wo": "down",
    }
    gguf_architectures = ("modern-bert",)
    gguf_outside = {
        "token_embd": "embedding",
        "token_embd_norm": "embedding_norm",
        "output_norm": "norm",
        "cls": "pooler",
        r"cls\.norm": "pooler_norm",
        r"cls\.output": "classifier",
    }
    gguf_names = {
        "attn_norm": "attention_norm",
        "attn_qkv": "qkv",
        "attn_output": "o",
        "ffn_norm": "mlp_norm",
        "ffn_up": "gate_up",
        "ffn_down": "down",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.context = min(self.context, MAX_ENCODER_CONTEXT)
        self.epsilon = config.number("norm_eps", 1e-5)
        self.activation = activation_named(config, "hidden_activation")
        self.pooler_activation = activation_named(config, "classifier_activation")
        self.classifies_mean = config.get("classifier_pooling", str) == "mean"
        period = config.count("global_attn_every_n_layers", 3)
        self.types = config.get("layer_types", list, [SLIDING if i % period else FULL for i in range(self.layers)])
        if len(self.types) != self.layers or any(each not in (FULL, SLIDING) for each in self.types):
            raise config.refuse(f"layer_types must give {FULL} or {SLIDING} for each of {self.layers} layers.")
        self.windows = {FULL: None, SLIDING: config.count("local_attention", 128) // 2 + 1}
        self.ropes = {
            kind: rope_by_layer_type(config, kind, self.heads.size, self.context, {"rope_theta": theta})
            for kind, theta in ((FULL, 1.6e5), (SLIDING, 1e4))
        }
        config.require("position_embedding_type", "absolute")  # Published files say so, and have RoPE all the same.
        allow_harmless_keys(config)
        config.allow(_HARMLESS)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        keys.require("attention.causal", False)
        keys.allow("classifier.output_labels")
        return {
            "norm_eps": keys.get("attention.layer_norm_epsilon", float),
            "local_attention": config.get("sliding_window"),
            "global_attn_every_n_layers": keys.get("attention.sliding_window_pattern", int),
            "rope_local_base_freq": keys.get("rope.freq_base_swa", (int, float)),
            "hidden_activation": config.get("hidden_act"),
            "classifier_activation": keys.get("classifier.activation", str),
            "classifier_pooling": _GGUF_POOLINGS.get(keys.get("classifier.pooling_type", int, 1)),
            **dict.fromkeys(("sliding_window", "hidden_act", "rms_norm_eps")),
        }

    def edit(self, edits: Edits) -> None:
        edits.split("qkv", **dict.fromkeys("qkv", self.heads.queries * self.heads.size))
        edits.halve("gate_up", "gate", "up")
        edits.change("classifier", lambda rows: floats_of(rows).reshape(-1, self.hidden_size))
        edits.drop(r"decoder\..*" if "classifier" in edits.tensors else r"decoder\..*|pooler.*")
        edits.move_into(self.layers - 1, "norm")

    def forward(self, g: Graph) -> Rows:
        h = g.layer_norm(g.embed("embedding"), "embedding_norm")
        for layer in g.layers(self.layers):
            h = self._block(g, h, self.types[layer])
            if layer == self.layers - 1:  # Here, so that a classifier can take the mean of the normed rows.
                h = g.layer_norm(h, "norm")
        if not g.has("classifier"):
            return g.scale(h, 1)
        pooled = g.activate(g.linear(h, "pooler", self.hidden_size), self.pooler_activation.name)
        return g.linear(g.layer_norm(pooled, "pooler_norm"), "classifier", 1)

    def _block(self, g: Graph, h: Rows, kind: str) -> Rows:
        x = g.layer_norm(h, "attention_norm") if g.has("attention_norm") else h
        q, k, v = (g.linear(x, name) for name in "qkv")
        q, k = g.rope(q, self.ropes[kind]), g.rope(k, self.ropes[kind])
        h += g.linear(g.attention(q, k, v, self.heads, window=self.windows[kind]), "o")
        x = g.layer_norm(h, "mlp_norm")
        return h + g.linear(g.glu(g.linear(x, "gate"), g.linear(x, "up"), self.activation), "down")
