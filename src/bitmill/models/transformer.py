"""What decoder-only transformers share: their settings, their tensors' names, and all around their blocks."""

import abc
from collections.abc import Collection
from typing import Any, ClassVar

from bitmill.base.config import Config
from bitmill.graph.operations import Attention, Rope, Routing, Rows
from bitmill.graph.recording import Graph
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models.edits import Edits
from bitmill.models.family import Family, Names, activation_named
from bitmill.models.harmless import allow_harmless_keys
from bitmill.models.rope.scaling import read_rope, rope_settings

FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"

_EXPERTS = r"(?:mlp|block_sparse_moe)"


class Transformer(Family):
    defaults: ClassVar[dict[str, Any]] = {
        "rope_theta": 1e4,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "norm_topk_prob": True,
    }
    layer_types: ClassVar[dict[str, str]] = {FULL: FULL, SLIDING: SLIDING}  # From each name that a file may give one.
    epsilon_key: ClassVar[str] = "rms_norm_eps"
    has_partial_rope: ClassVar[bool] = False  # Whether RoPE may leave the end of a head alone.

    safetensors_outside: ClassVar[Names] = {
        "embed_tokens": "embedding",
        "norm": "norm",
        "lm_head": "head",
    }
    safetensors_names: ClassVar[Names] = {
        r"input_layernorm": "attention_norm",
        r"self_attn\.([qkvo])_proj": r"\1",
        r"self_attn\.([qk]_norm)": r"\1",
        r"post_attention_layernorm": "mlp_norm",
        r"mlp\.(gate|up|down)_proj": r"\1",
        rf"{_EXPERTS}\.(?:gate|router|router\.layer)": "router",
        rf"{_EXPERTS}\.(?:input_linear|experts\.gate_up_proj)": "experts.gate_up",
        rf"{_EXPERTS}\.output_linear": "experts.down",
        rf"{_EXPERTS}\.(?:experts|switch_mlp)\.(gate|up|down)_proj": r"experts.\1",
        rf"{_EXPERTS}\.experts\.(\d+)\.(?:gate_proj|w1)": r"experts.gate#\1",
        rf"{_EXPERTS}\.experts\.(\d+)\.(?:up_proj|w3)": r"experts.up#\1",
        rf"{_EXPERTS}\.experts\.(\d+)\.(?:down_proj|w2)": r"experts.down#\1",
    }
    gguf_outside: ClassVar[Names] = {"token_embd": "embedding", "output_norm": "norm", "output": "head"}
    gguf_names: ClassVar[Names] = {
        r"attn_norm": "attention_norm",
        r"attn_([qkv]|[qk]_norm)": r"\1",
        r"attn_output": "o",
        r"ffn_norm|post_attention_norm": "mlp_norm",
        r"ffn_(gate|up|down)": r"\1",
        r"ffn_gate_inp": "router",
        r"ffn_(gate|up|down|gate_up)_exps": r"experts.\1",
        r"ffn_(gate|up|down)\.(\d+)": r"experts.\1#\2",
    }
    # In GGUF: the two dimensions that RoPE rotates together lie side by side, and not half a head apart.
    gguf_pairs_rows: ClassVar[bool] = False
    # For writing it:
    writes_gguf: ClassVar[bool] = True
    gguf_spellings: ClassVar[tuple[str, ...]] = ()  # The names to write, where several stand for one tensor.
    gguf_fused: ClassVar[tuple[str, ...]] = ()  # The tensors that `edit` cuts apart, and that a file must have whole.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.rope = self.read_rope(config)
        self.types = self._layer_types(config)
        self.windows = self._windows(config)  # How far back each layer sees. None is all the way.
        self.epsilon = config.number(self.epsilon_key, Transformer.defaults["rms_norm_eps"])
        self.activation = self.read_activation(config)
        self.routing = self.read_routing(config)
        self.may_tie = config.get("tie_word_embeddings", bool, False)
        self.logit_scale = 1.0
        self.logit_cap = 0.0
        allow_harmless_keys(config)

    def slides(self, config: Config, layer: int) -> bool:
        """Whether a layer has a sliding window, if layer_types does not say."""
        return False

    def default_type(self, config: Config, layer: int) -> str:
        """Returns a layer's type if layer_types does not say."""
        return SLIDING if self.slides(config, layer) else FULL

    def read_rope(self, config: Config) -> Rope:
        return read_rope(rope_settings(config, self.context), self.heads.size, may_be_partial=self.has_partial_rope)

    def read_activation(self, config: Config) -> Activation:
        return activation_named(config, "hidden_act")

    def read_routing(self, config: Config) -> Routing:
        return Routing(config.count("num_experts_per_tok", 0, minimum=0), config.get("norm_topk_prob", bool, False))

    def edit(self, edits: Edits) -> None:
        if edits.is_gguf and self.gguf_pairs_rows:
            self.unpair_rows(edits)

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        """Returns the keys that `from_gguf` reads, and any common ones that differ. None takes one away."""
        return {}

    def reorder_for_gguf(self, edits: Edits) -> dict[str, Any]:
        """Changes what cannot be changed once the weights are rounded. Returns the settings that then hold."""
        return {}

    def gguf_spellings_for(self, tensors: Collection[str]) -> tuple[str, ...]:
        return self.gguf_spellings

    def gguf_shapes(self) -> dict[str, tuple[int, ...]]:
        """For the vectors that llama.cpp wants in another shape."""
        return {}

    def window_to_gguf(self, *, lists_layers: bool = False) -> dict[str, Any]:
        """For an architecture that has sliding windows in llama.cpp."""
        window = max(each or 0 for each in self.windows) or self.context
        pattern = [kind == SLIDING for kind in self.types] if lists_layers else None
        keys = {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}
        return keys | {"context_length": self.context}

    def kv_heads_by_layer(self, g: Graph) -> list[int]:
        """0 where a layer has no attention."""
        return [sum(each.heads.kv_heads for each in stage if isinstance(each, Attention)) for stage in g.layer_stages]

    def unpair_rows(self, edits: Edits) -> None:
        edits.unpair("q", self.heads.queries, self.heads.size, range(self.rope.dimensions))
        edits.unpair("k", self.heads.kv_heads, self.heads.size, range(self.rope.dimensions))

    def forward(self, g: Graph) -> Rows:
        h = self.embed(g)
        for layer in g.layers(self.layers):
            h = self.block(g, h, layer)
        return self.head(g, g.rms_norm(h, "norm", scale=self.logit_scale if g.predicts else 1))

    def mtp_forward(self, g: Graph) -> Rows:
        """One more block, over a token and the state that it was drawn from, predicts the token after it."""
        merged = g.concat(g.rms_norm(self.embed(g), "token_norm"), g.rms_norm(g.input_hidden_states(), "hidden_norm"))
        h = g.linear(merged, "merge", self.hidden_size)
        for _ in g.layers(1):
            h = self.block(g, h, self.types.index(FULL))
        return self.head(g, g.rms_norm(h, "head_norm"))

    def embed(self, g: Graph) -> Rows:
        return g.embed("embedding")

    @abc.abstractmethod
    def block(self, g: Graph, h: Rows, layer: int) -> Rows: ...

    def feed_forward(self, g: Graph, x: Rows) -> Rows:
        """A gated MLP, or a mixture of them if the layer has a router. A shared expert serves every token."""
        if not g.has("router"):
            return self.mlp(g, x, "shared." if g.has("shared.up") else "")
        logits = g.linear(x, "router")
        if not g.has("shared.up"):
            return g.experts(x, logits, self.activation, self.routing)
        gain = g.linear(x, "shared_gain", 1) if g.has("shared_gain") else None
        shared = self.mlp(g, x, "shared.")
        if gain:
            shared = g.weigh(shared, g.activate(gain, "sigmoid"))
        return g.experts(x, logits, self.activation, self.routing) + shared

    def mlp(self, g: Graph, x: Rows, stem: str = "") -> Rows:
        gated = g.glu(g.linear(x, f"{stem}gate"), g.linear(x, f"{stem}up"), self.activation)
        return g.linear(gated, f"{stem}down", self.hidden_size)

    def head(self, g: Graph, x: Rows) -> Rows:
        if not g.predicts:
            return g.linear(x, "classifier", 1) if g.has("classifier") else x
        if g.has("before_head"):  # Calibration leaves this, where it cannot rotate a tied head.
            x = g.linear(x, "before_head", self.hidden_size)
        logits = g.linear(x, "embedding" if self.may_tie and not g.has("head") else "head", self.vocabulary)
        return g.activate(logits, "tanh", slope=1 / self.logit_cap, scale=self.logit_cap) if self.logit_cap else logits

    def _layer_types(self, config: Config) -> list[str]:
        default = [self.default_type(config, layer) for layer in range(self.layers)]
        names = config.get("layer_types", list, default)
        if len(names) != self.layers or any(name not in list(self.layer_types) for name in names):
            raise config.refuse(
                f"layer_types must give {' or '.join(self.layer_types)} for each of {self.layers} layers."
            )
        return [self.layer_types[name] for name in names]

    def _windows(self, config: Config) -> list[int | None]:
        stated = config.entries.get("sliding_window")
        if "layer_types" in config or (isinstance(stated, int) and stated >= self.context):
            config.allow("sliding_window")
        if SLIDING not in self.types or (window := config.count("sliding_window", self.context)) >= self.context:
            return [None] * self.layers
        return [window if each == SLIDING else None for each in self.types]
