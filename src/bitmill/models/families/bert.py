"""BERT, RoBERTa and MPNet: encoders, in which every token sees all the others. A norm follows each sum."""

from typing import Any, ClassVar

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.models.edits import Edits, floats_of
from bitmill.models.family import MAX_ENCODER_CONTEXT, Family, activation_named
from bitmill.models.harmless import allow_harmless_keys
from bitmill.models.roles import ATTENTION, MLP

# Only training reads these, or transformers does not, or they say how to show a score.
_HARMLESS = (
    "*dropout_prob directionality pooler_* output_past sbert_ce_default_activation_function sentence_transformers"
)


class Bert(Family):
    defaults = {"max_position_embeddings": 512, "hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2}
    roles = ATTENTION | MLP | dict.fromkeys(("pooler", "classifier"), Role.CLASSIFIER)
    is_causal = False
    pooler_activation: ClassVar[str] = "tanh"
    safetensors_outside = {
        r"embeddings\.word_embeddings": "embedding",
        r"embeddings\.position_embeddings": "positions",
        r"embeddings\.token_type_embeddings": "types",
        r"embeddings\.LayerNorm": "embedding_norm",
        r"encoder\.relative_attention_bias": "distance_bias",
        r"(?:pooler|classifier)\.dense": "pooler",
        r"classifier(?:\.out_proj)?": "classifier",
    }
    safetensors_names = {
        r"attention\.(?:self|attn)\.([qkv])(?:uery|ey|alue)?": r"\1",
        r"attention\.(?:output\.dense|attn\.o)": "o",
        r"attention\.(?:output\.)?LayerNorm": "attention_out_norm",
        r"intermediate\.dense": "up",
        r"output\.dense": "down",
        r"output\.LayerNorm": "mlp_out_norm",
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("bert",)
    gguf_outside = {
        "token_embd": "embedding",
        "position_embd": "positions",
        "token_types": "types",
        "token_embd_norm": "embedding_norm",
        "cls": "pooler",
        r"cls\.output": "classifier",
    }
    gguf_names = {
        "attn_([qkv])": r"\1",
        "attn_output": "o",
        "attn_output_norm": "attention_out_norm",
        "ffn_(up|down)": r"\1",
        "layer_output_norm": "mlp_out_norm",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.first_position = self.read_first_position(config)
        self.context = config.count(
            "max_position_embeddings", minimum=self.first_position + 4, maximum=MAX_ENCODER_CONTEXT
        )
        self.context -= self.first_position
        self.epsilon = config.number("layer_norm_eps")
        self.activation = activation_named(config, "hidden_act")
        self.token_types = config.count("type_vocab_size", maximum=64)
        if config.get("is_decoder", bool) or self.heads.kv_heads != self.heads.queries:
            raise config.refuse("bitmill runs this architecture only as a plain encoder, so is_decoder must be false.")
        allow_harmless_keys(config)
        config.allow(f"{_HARMLESS} tie_word_embeddings")
        config.require("position_embedding_type", "absolute")

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        """RoBERTa goes as BERT, without its first positions. It has a single type of token."""
        keys.require("attention.causal", False)
        keys.allow("classifier.output_labels")
        types = keys.whole().count("tokenizer.ggml.token_type_count", 2)
        return {
            "model_type": "bert" if types > 1 else "xlm-roberta",
            "pad_token_id": -1,
            "type_vocab_size": types,
            "layer_norm_eps": keys.get("attention.layer_norm_epsilon", float),
            "partial_rotary_factor": None,
            "rope_scaling": None,
        }

    def read_first_position(self, config: Config) -> int:
        return 0

    def edit(self, edits: Edits) -> None:
        edits.change("positions", lambda table: floats_of(table)[self.first_position :])
        edits.change("types", lambda table: floats_of(table).reshape(self.token_types, -1))
        edits.change("classifier", lambda rows: floats_of(rows).reshape(-1, self.hidden_size))
        edits.drop(r"(.*\.)?(cls\.(predictions|seq_relationship)|lm_head|vocab_\w+)\..*|.*\.(position|token_type)_ids")
        if "classifier" not in edits.tensors:
            edits.drop("pooler(_bias)?")

    def forward(self, g: Graph) -> Rows:
        """A classifier's scores count for a text's first token."""
        h = g.layer_norm(
            g.position_embedding(self.embed(g), "positions", by="position", rows=self.context), "embedding_norm"
        )
        for _ in g.layers(self.layers):
            q, k, v = (g.linear(h, name) for name in "qkv")
            h = g.layer_norm(h + g.linear(self.attention(g, q, k, v), "o"), "attention_out_norm")
            h = g.layer_norm(h + g.linear(g.activate(g.linear(h, "up"), self.activation.name), "down"), "mlp_out_norm")
        if not g.has("classifier"):
            return g.scale(h, 1)
        return g.linear(g.activate(g.linear(h, "pooler", self.hidden_size), self.pooler_activation), "classifier", 1)

    def embed(self, g: Graph) -> Rows:
        h = g.embed("embedding")
        return g.position_embedding(h, "types", by="type", rows=self.token_types) if g.has("types") else h

    def attention(self, g: Graph, q: Rows, k: Rows, v: Rows) -> Rows:
        return g.attention(q, k, v, self.heads)


class Roberta(Bert):
    separators = 2
    gguf_architectures = ()

    def read_first_position(self, config: Config) -> int:
        return config.count("pad_token_id", 1, minimum=-1, maximum=1024) + 1


class MpNet(Bert):
    """MPNet has no token types, and its attention has a bias by distance."""

    separators = 2
    gguf_architectures = ()

    def read_first_position(self, config: Config) -> int:
        config.require("relative_attention_num_buckets", 32)
        return 2

    def attention(self, g: Graph, q: Rows, k: Rows, v: Rows) -> Rows:
        reach = max(self.context, 128)
        buckets = tuple(map(_bucket, range(-reach, reach + 1)))
        return g.attention(q, k, v, self.heads, bias="distance_bias", buckets=buckets)


def _bucket(distance: int) -> int:
    """T5's: one for each distance up to 7, then two for each doubling, and a second set for later keys."""
    size = abs(distance)
    return 16 * (distance > 0) + (size if size < 8 else min(7 + (size * size // 64).bit_length(), 15))
