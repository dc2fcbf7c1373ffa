"""What every family of models has: its sizes, its tensors' names in each format, and a forward function.

Tensors go by bitmill's own names: `embedding`, `norm`, `before_head` and `head`, and in a layer those that its
forward function gives, after the layer's number. A projection's bias adds `_bias` to its name.
"""

import abc
from collections.abc import Callable, Collection
from itertools import count, takewhile
from typing import Any, ClassVar

from bitmill.base import checks
from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import LOW_RANK, Graph
from bitmill.graph.roles import Role
from bitmill.kernels.attention.pages import LARGEST_HEAD, Heads
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models.edits import Edits
from bitmill.models.roles import OUTSIDE, Roles
from bitmill.models.rope.scaling import yarn_context
from bitmill.text.sentences import dense_width

MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 24
MAX_ENCODER_CONTEXT = 1 << 15  # A text goes through each layer in one piece.
MAX_HEADS = 4096
_ACTIVATIONS = {"relu": "relu", "relu2": "relu2", "gelu": "exact_gelu"}
_ACTIVATIONS |= dict.fromkeys(("silu", "swish", "swiglu"), "silu")
_ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu")

Names = dict[str, str]  # From a pattern of a module to our name. One expert's or shard's ends in `#` and its number.


class Family(abc.ABC):
    # For the entries that config.json leaves out. A family lists those in which it differs.
    defaults: ClassVar[dict[str, Any]] = {}
    aliases: ClassVar[dict[str, str]] = {}  # From a common key to the one that its files may have instead.
    is_causal: ClassVar[bool] = True
    runs_mtp_head: ClassVar[bool] = False  # Whether `mtp_forward` is that of its published heads.
    separators: ClassVar[int] = 1  # Between the two texts of a pair.

    roles: ClassVar[Roles]  # Of every matrix that its forward function may use, besides those in `OUTSIDE`.

    safetensors_names: ClassVar[Names]  # In a layer.
    safetensors_outside: ClassVar[Names]
    interleaves_experts: ClassVar[bool] = False  # In safetensors, their gate and up rows alternate.

    gguf_architectures: ClassVar[tuple[str, ...]] = ()  # Its general.architecture, unless it goes as another's.
    gguf_names: ClassVar[Names]
    gguf_outside: ClassVar[Names]
    gguf_varies_heads: ClassVar[bool] = False  # Whether layers may differ in their number of KV heads.
    gguf_pre_tokenizer: ClassVar[str] = "default"  # If the file names none.

    epsilon: float
    classifies_mean = False  # Whether a classifier takes the mean of a text's rows, and not one of them.

    def __init__(self, config: Config) -> None:
        self.source = config.source
        self.vocabulary = config.count("vocab_size", maximum=checks.MAX_OUTPUTS)
        self.hidden_size = config.count("hidden_size", maximum=checks.MAX_INPUTS)
        self.layers = config.count("num_hidden_layers", maximum=MAX_LAYERS)
        stated_context = config.count("max_position_embeddings", 2048, maximum=MAX_CONTEXT)
        self.context = min(yarn_context(config, stated_context), MAX_CONTEXT)
        self.heads = self.read_heads(config)
        self.dense_width = dense_width(config, self.hidden_size)
        self.mtp_layers = 0  # After the others, a checkpoint may hold layers for multi-token prediction (MTP).

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        """The entries of config.json that the family's own keys stand for, beside the common ones in `config`.

        An entry of None takes a common one away.
        """
        return {}

    @classmethod
    def role_of(cls, name: str) -> Role | None:
        """Returns the role of a tensor, or None if it is no matrix."""
        if name.endswith(LOW_RANK):
            return Role.ADAPTER
        layer, _, rest = name.partition(".")
        if layer == "dense" and rest.isdecimal():
            return Role.BOTTLENECK
        return cls.roles.get(rest) if layer.isdecimal() else OUTSIDE.get(name) or cls.roles.get(name)

    def read_heads(self, config: Config) -> Heads:
        queries = config.count("num_attention_heads", maximum=MAX_HEADS)
        kv_heads = config.count("num_key_value_heads", queries)
        return checked_heads(config, queries, kv_heads, config.count("head_dim", self.hidden_size // queries))

    def edit(self, edits: Edits) -> None:
        """Splits, reorders and drops tensors that a format stores otherwise than `forward` takes them."""
        return

    def graph(self, tensors: Collection[str], *, predicts: bool = True) -> Graph:
        """Refuses a checkpoint with these tensors, if it lacks one or has one too many."""

        def with_dense_modules(g: Graph) -> Rows:
            """Those of sentence-transformers follow the pooling. They are linear, and so may come before it."""
            y = self.forward(g)
            names = list(takewhile(g.has, map("dense.{}".format, count())))
            for name in names:
                y = g.linear(y, name, self.dense_width if name == names[-1] else None)
            return y

        if predicts and self.is_causal:
            for_writing = [name for name in tensors if not name.startswith(("dense.", "classifier"))]
            return self.recorded(self.forward, for_writing, predicts=True)
        return self.recorded(with_dense_modules, tensors, predicts=False)

    def mtp_graph(self, tensors: Collection[str]) -> Graph:
        return self.recorded(self.mtp_forward, tensors, predicts=True)

    def mtp_forward(self, g: Graph) -> object:
        """Records the multi-token prediction (MTP) head."""
        raise NotImplementedError

    def recorded(self, forward: Callable[[Graph], object], tensors: Collection[str], *, predicts: bool) -> Graph:
        g = Graph(
            self.source,
            tensors,
            vocabulary=self.vocabulary,
            hidden_size=self.hidden_size,
            context=self.context,
            epsilon=self.epsilon,
            is_causal=self.is_causal,
            predicts=predicts,
        )
        forward(g)
        g.finish(self.role_of)
        return g

    @abc.abstractmethod
    def forward(self, g: Graph) -> Rows:
        """The last operation that it records gives the model's output."""


def checked_heads(config: Config, queries: int, kv_heads: int, size: int) -> Heads:
    if queries % kv_heads or size % 2 or size > LARGEST_HEAD:
        raise config.refuse(
            f"num_key_value_heads must divide num_attention_heads, and head_dim must be even, up to {LARGEST_HEAD}."
        )
    return Heads(queries, kv_heads, size)


def activation_named(config: Config, key: str) -> Activation:
    if (name := config.get(key, str)) not in _ACTIVATIONS:
        raise config.refuse(f"the activation {name!r} is unknown. bitmill has {', '.join(_ACTIVATIONS)}.")
    return Activation(_ACTIVATIONS[name])
