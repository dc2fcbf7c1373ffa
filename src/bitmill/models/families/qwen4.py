"""Qwen4: Qwen3.5 with hyper-connections, attention to chosen blocks, and perhaps a table of n-grams.

Hyper-connections are several copies of the residual stream. Each block reads a mix of them, and writes to each.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, ClassVar

import numpy as np

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.kernels.attention.index import BLOCKS, Index
from bitmill.kernels.attention.pages import LARGEST_HEAD
from bitmill.models.edits import Edits, runs
from bitmill.models.families.qwen3_5 import Qwen35
from bitmill.models.family import MAX_HEADS
from bitmill.models.mixers import MAX_TAPS
from bitmill.models.transformer import FULL

# GGUF has these as keys, and safetensors as tensors.
_HASHING = {"multipliers": "layer_multipliers", "sizes": "head_vocab_sizes", "offsets": "head_offsets"}
# The tensors show these, or they only say how to make the tensors.
_HARMLESS = "ngram_vocab_size_base make_ngram_vocab_size_divisible_by seed split_ngram_parts number_of_conv_states"


class Qwen4(Qwen35):
    runs_mtp_head = False
    defaults = Qwen35.defaults | {"partial_rotary_factor": 1, "indexer_n_heads": 16}
    roles = Qwen35.roles | dict.fromkeys(("attn_mix.inject", "mlp_mix.inject"), Role.ROUTER)
    roles |= dict.fromkeys(("index_q", "index_k", "n_grams.key", "n_grams.value"), Role.BOTTLENECK)
    roles |= {f"{stem}_mix.{part}": Role.BOTTLENECK for stem in ("attn", "mlp", "output") for part in ("down", "up")}
    layer_types = Qwen35.layer_types | {"indexed_attention": FULL}
    output_gates = Qwen35.output_gates | {"sigmoid": "sigmoid"}
    safetensors_outside = Qwen35.safetensors_outside | {
        r"hyper_connection_mixer\.(?:hc_|input_mix_weight_)(norm|down|up)": r"output_mix.\1"
    }
    safetensors_names = Qwen35.safetensors_names | {
        r"(attn|mlp)_hyper_connection\.(?:hc_|input_mix_weight_)(norm|down|up)": r"\1_mix.\2",
        r"(attn|mlp)_hyper_connection\.block_inject_weight": r"\1_mix.inject",
        r"self_attn\.indexer\.index_qk_proj": "index_qk",
        r"self_attn\.indexer\.([qk])_layernorm": r"index_\1_norm",
        r"ple\.(key|value)_proj": r"n_grams.\1",
        r"ple\.norm_(key|query|conv)": r"n_grams.\1_norm",
        r"ple\.conv1d": "n_grams.conv",
        r"ple\.ple_embedding\.(?:layer_|ngram_heads_vocab_|ngram_heads_)(multipliers|sizes|offsets)": r"n_grams.\1",
        r"ple\.ple_embedding\.ngram_embedding": "n_grams.table",
        r"ple\.ple_embedding\.ngram_embedding\.shard_(\d+)": r"n_grams.table#\1",
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen4exp",)
    gguf_outside = Qwen35.gguf_outside | {
        "output_hc_(norm|down|up)": r"output_mix.\1",
        "per_layer_token_embd": "n_grams.table",
    }
    gguf_names = Qwen35.gguf_names | {
        r"hc_attn_(norm|down|up|inject|down_inject)": r"attn_mix.\1",
        r"hc_ffn_(norm|down|up|inject|down_inject)": r"mlp_mix.\1",
        r"indexer\.([qk])_proj": r"index_\1",
        r"indexer\.([qk]_norm)": r"index_\1",
        r"ple_(key|value)": r"n_grams.\1",
        r"ple_norm_(key|query|conv)": r"n_grams.\1_norm",
        "ple_conv1d": "n_grams.conv",
    }
    writes_gguf = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.hyper_connections = config.count("hc_count", 4, minimum=2, maximum=4)
        self.mix_rank = config.count("hc_lowrank", 320)
        block = config.count("indexer_compress_ratio", 4)
        size = config.count("indexer_head_dim", 256, minimum=self.rope.dimensions, maximum=LARGEST_HEAD)
        kept, rest = divmod(config.count("indexer_budget", 2048), block)
        if block not in BLOCKS or rest:
            raise config.refuse(f"indexer_compress_ratio must be one of {BLOCKS}, and divide indexer_budget.")
        self.indexing = Index(config.count("indexer_n_heads", maximum=MAX_HEADS), size, block, kept)
        config.require("indexer_kv_heads", 1)

        self.n_gram_layers = [number - 1 for number in config.several("ple_layer_ids", int)]
        self.n_gram_width = config.count("ple_embed_dim", self.hidden_size)
        self.n_gram_taps = config.count("ple_conv_kernel_size", 4, maximum=MAX_TAPS)
        self.longest_n_gram = config.count("ngram_size", 3, minimum=2, maximum=8)
        self.heads_per_length = config.count("heads_per_ngram", 8, maximum=MAX_HEADS)
        self.end = config.count("ple_eos_token_id", next(iter(config.several("eos_token_id", int)), 0), minimum=0)
        self.hashing = {name: config.several(f"ple_{key}", int) for name, key in _HASHING.items()}
        config.allow(_HARMLESS)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        ratios = set(keys.several("attention.compress_ratios", int)) - {0}
        if len(ratios) != 1:
            raise keys.refuse("attention.compress_ratios must be the same in every layer that has attention.")
        sizes = keys.several("ple.head_vocab_sizes", int)
        keys.allow("ple.image_token_id")
        return {
            **super().from_gguf(keys, config),
            "output_gate_type": "sigmoid",  # The file does not say, and llama.cpp has no other.
            "hc_count": keys.get("hyper_connection.count", int),
            "hc_lowrank": keys.get("hyper_connection.low_rank", int),
            "indexer_n_heads": keys.get("attention.indexer.head_count", int),
            "indexer_head_dim": keys.get("attention.indexer.key_length", int),
            "indexer_budget": keys.get("attention.indexer.top_k", int),
            "indexer_compress_ratio": ratios.pop(),
            "ple_layer_ids": [layer + 1 for layer in keys.several("ple.layers", int)],
            "ple_embed_dim": keys.get("embedding_length_per_layer_input", int, 0) * len(sizes) or None,
            "ple_conv_kernel_size": keys.get("ple.conv_kernel", int),
            "ple_eos_token_id": keys.get("ple.eos_token_id", int),
            "ngram_size": keys.get("ple.ngram_size", int),
            "heads_per_ngram": keys.get("ple.heads_per_ngram", int),
            **{f"ple_{key}": keys.several(f"ple.{key}", int) for key in _HASHING.values()},
        }

    def edit(self, edits: Edits) -> None:
        super().edit(edits)
        edits.split("index_qk", index_q=self.indexing.heads * self.indexing.size, index_k=self.indexing.size)
        down, inject = runs(1, self.mix_rank, self.hyper_connections)
        for stem in ("attn_mix", "mlp_mix"):
            edits.cut(f"{stem}.down_inject", {f"{stem}.down": down, f"{stem}.inject": inject})
        if self.n_gram_layers and "n_grams.table" in edits.tensors:
            stem = f"{self.n_gram_layers[0]}.n_grams"
            edits.tensors[f"{stem}.table"] = edits.tensors.pop("n_grams.table")
            edits.tensors |= {f"{stem}.{name}": partial(np.array, numbers) for name, numbers in self.hashing.items()}

    def forward(self, g: Graph) -> Rows:
        h = self._in_every_copy(g, self.embed(g))
        for layer in g.layers(self.layers):
            h = self.block(g, h, layer)
        return self.head(g, self._mix(g, self._normed(g, h, "output_mix.norm"), "output_mix"))

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        if layer in self.n_gram_layers:
            h += self._n_grams(g, h)
        x, gains = self._read(g, h, "attn_mix")
        h += g.weigh(self._in_every_copy(g, self.mixer(g, x, layer)), gains)
        x, gains = self._read(g, h, "mlp_mix")
        return h + g.weigh(self._in_every_copy(g, self.feed_forward(g, x)), gains)

    def index(self, g: Graph, x: Rows) -> tuple[Index, Rows, Rows]:
        """A block's key is the mean of its tokens', with RoPE at the first one's position."""
        index = self.indexing
        rope = replace(self.rope, head_size=index.size)
        q = g.linear(x, "index_q", index.heads * index.size)
        k = g.convolve(g.linear(x, "index_k", index.size), None, taps=index.block)
        q = g.rope(g.rms_norm(q, "index_q_norm", group=index.size), rope)
        k = g.rope(g.rms_norm(k, "index_k_norm"), replace(rope, delay=index.block - 1))
        return index, q, k

    def _read(self, g: Graph, h: Rows, stem: str) -> tuple[Rows, Rows]:
        """A block's input, and how much of its output each stream takes."""
        u = self._normed(g, h, f"{stem}.norm")
        inject = g.linear(u, f"{stem}.inject", self.hyper_connections)
        return self._mix(g, u, stem), g.activate(inject, "sigmoid", slope=1 / self.hyper_connections, scale=2)

    def _mix(self, g: Graph, u: Rows, stem: str) -> Rows:
        low = g.activate(g.linear(u, f"{stem}.down", self.mix_rank), "silu", slope=1 / self.hyper_connections)
        weighted = g.split(
            g.gate(u, g.linear(low, f"{stem}.up"), "sigmoid"), *[self.hidden_size] * self.hyper_connections
        )
        return g.scale(reduce(Rows.__add__, weighted), 1 / self.hyper_connections)

    def _n_grams(self, g: Graph, h: Rows) -> Rows:
        rows = g.n_grams(
            "n_grams",
            self.n_gram_width,
            longest=self.longest_n_gram,
            heads_per_length=self.heads_per_length,
            end=self.end,
        )
        key = g.linear(rows, "n_grams.key", h.columns)
        value = self._in_every_copy(g, g.linear(rows, "n_grams.value"))
        key = self._normed(g, key, "n_grams.key_norm")
        agreement = g.dot(key, self._normed(g, h, "n_grams.query_norm"), groups=self.hyper_connections)
        gated = g.weigh(
            value, g.activate(g.activate(agreement, "signed_root", slope=self.hidden_size**-0.5), "sigmoid")
        )
        normed = self._normed(g, gated, "n_grams.conv_norm")
        taps = self.n_gram_taps
        return gated + g.convolve(normed, "n_grams.conv", taps=taps, dilation=self.longest_n_gram, function="silu")

    def _normed(self, g: Graph, h: Rows, weights: str) -> Rows:
        return g.rms_norm(h, weights, groups=self.hyper_connections)

    def _in_every_copy(self, g: Graph, x: Rows) -> Rows:
        return g.repeat(x, self.hidden_size, self.hyper_connections)


class Qwen4Moe(Qwen4):
    defaults = Qwen4.defaults | {"indexer_n_heads": 4}
    gguf_architectures = ()
