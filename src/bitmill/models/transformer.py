"""What decoder-only transformers share: their settings, their tensors' names, and all around their blocks.

Tensors go by bitmill's own names: `embedding`, `norm`, `before_head` and `head`, and in a layer those that its
forward function gives, after the layer's number. A projection's bias adds `_bias` to its name.
"""

import abc
from collections.abc import Collection
from typing import Any, ClassVar

from bitmill import checks
from bitmill.formats.settings import Settings
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.kernels.attention.pages import LARGEST_HEAD, Heads
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models.harmless import allow_harmless_keys
from bitmill.models.rope import read_rope

MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 24
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "relu2": "relu2"}
_ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu")
_EXPERTS = r"(?:mlp|block_sparse_moe)"

Names = dict[str, str]  # From a pattern of a module in a layer to our name. One expert's ends in `#` and its number.


class Transformer(abc.ABC):
    # For the entries that config.json leaves out. A family lists those in which it differs.
    defaults: ClassVar[dict[str, Any]] = {
        "rope_theta": 1e4,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "norm_topk_prob": True,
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
    # In safetensors: gate and up rows alternate, and fused float experts are stored [E, K, N].
    interleaves_experts: ClassVar[bool] = False

    gguf_architectures: ClassVar[tuple[str, ...]] = ()  # Its general.architecture, unless it goes as another's.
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
    # In GGUF: the two dimensions that RoPE turns lie side by side, and not half a head apart.
    gguf_pairs_rows: ClassVar[bool] = False
    gguf_pre_tokenizer: ClassVar[str] = "default"  # If the file names none.

    def __init__(self, config: Settings) -> None:
        self.source = config.source
        self.vocabulary = config.count("vocab_size", most=checks.MAX_OUTPUTS)
        self.hidden_size = config.count("hidden_size", most=checks.MAX_INPUTS)
        self.layers = config.count("num_hidden_layers", most=MAX_LAYERS)
        self.context = config.count("max_position_embeddings", 2048, most=MAX_CONTEXT)
        self.heads = _heads(config, self.hidden_size)
        self.rope = read_rope(config, self.heads.size, self.context)
        self.windows = self._windows(config)  # How far back each layer sees. None is all the way.
        self.epsilon = config.number("rms_norm_eps")
        self.activation = self.read_activation(config)
        self.experts_per_token = config.count("num_experts_per_tok", 0, least=0)
        self.normalizes_routing = config.get("norm_topk_prob", bool, False)
        self.may_tie = config.get("tie_word_embeddings", bool, False)
        allow_harmless_keys(config)

    @classmethod
    def from_gguf(cls, keys: Settings, config: dict[str, Any]) -> dict[str, Any]:
        """The entries of config.json that the family's own keys stand for, beside the common ones in `config`."""
        return {}

    def slides(self, config: Settings, layer: int) -> bool:
        """Whether a layer has a sliding window, if layer_types does not say."""
        return False

    def read_activation(self, config: Settings) -> Activation:
        if (name := config.get("hidden_act", str)) not in _ACTIVATIONS:
            raise config.refuse(f"the activation {name!r} is unknown. bitmill has {', '.join(_ACTIVATIONS)}.")
        return Activation(_ACTIVATIONS[name])

    def graph(self, tensors: Collection[str]) -> Graph:
        """Refuses a checkpoint with these tensors, if it lacks one or has one too many."""
        sizes = {"vocabulary": self.vocabulary, "hidden_size": self.hidden_size, "context": self.context}
        g = Graph(self.source, tensors, **sizes, epsilon=self.epsilon)
        g.finish(self.forward(g))
        return g

    def forward(self, g: Graph) -> Rows:
        h = g.embed("embedding")
        for layer in g.layers(self.layers):
            h = self.block(g, h, layer)
        return self.head(g, g.rms_norm(h, "norm"))

    @abc.abstractmethod
    def block(self, g: Graph, h: Rows, layer: int) -> Rows: ...

    def feed_forward(self, g: Graph, x: Rows) -> Rows:
        """A gated MLP, or a mixture of them if the layer has a router."""
        if not g.has("router"):
            return g.linear(g.glu(g.linear(x, "gate"), g.linear(x, "up"), self.activation), "down")
        logits = g.linear(x, "router")
        return g.experts(
            x, logits, "experts", self.activation, k=self.experts_per_token, normalize=self.normalizes_routing
        )

    def head(self, g: Graph, x: Rows) -> Rows:
        if g.has("before_head"):  # Calibration leaves this, where it cannot rotate a tied head.
            x = g.linear(x, "before_head")
        return g.linear(x, "embedding" if self.may_tie and not g.has("head") else "head")

    def _windows(self, config: Settings) -> list[int | None]:
        usual = [
            "sliding_attention" if self.slides(config, layer) else "full_attention" for layer in range(self.layers)
        ]
        kinds = config.get("layer_types", list, usual)
        if len(kinds) != self.layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise config.refuse(
                f"layer_types must give full_attention or sliding_attention for each of {self.layers} layers."
            )
        stated = config.entries.get("sliding_window")
        if "layer_types" in config or (isinstance(stated, int) and stated >= self.context):
            config.allow("sliding_window")
        if "sliding_attention" not in kinds or (window := config.count("sliding_window", self.context)) >= self.context:
            return [None] * self.layers
        return [window if kind == "sliding_attention" else None for kind in kinds]


def _heads(config: Settings, hidden_size: int) -> Heads:
    queries = config.count("num_attention_heads", most=4096)
    kv_heads = config.count("num_key_value_heads", queries)
    size = config.count("head_dim", hidden_size // queries, most=LARGEST_HEAD)
    if queries % kv_heads or size % 2:
        raise config.refuse("num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    return Heads(queries, kv_heads, size)
