"""A rotated layer as `Block`s, whose steps between matrices are the decoder's own."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np

from bitmill.calibration.blocks import Block, Branch, Key, Matrix, apply_step, normed
from bitmill.calibration.rotation import Rotated, Tensors
from bitmill.kernels.attention import flash as attention
from bitmill.kernels.attention import pages
from bitmill.kernels.rowwise import norm as rowwise
from bitmill.llm.config import Config
from bitmill.llm.graph import Graph
from bitmill.llm.kv_cache import KvCache, placed, require_within_range
from bitmill.llm.parts import Parts
from bitmill.quant.floats import Floats
from bitmill.runtime.plan import Argument, Plan


def blocks_of(model: Rotated, layer: int, own: Tensors, lengths: list[int]) -> list[Block]:
    """Attention takes sequences of these lengths end to end, or the first so many of their tokens."""
    config = model.config

    def matrix(name: str, expert: int | None = None) -> Matrix:
        bias, index = own.get(f"{name}_bias"), ... if expert is None else expert
        return Matrix(Key(f"{layer}.{name}", expert), own[name][index], None if bias is None else bias[index])

    def with_sub_norm(mix: Callable[[Floats], Floats]) -> Callable[[Floats], Floats]:
        return (lambda x: normed(mix(x), config)) if config.architecture.sub_norms else mix

    attend, gated = with_sub_norm(_attention(model, layer, lengths)), partial(_gated, config)
    attending = Block(config, [Branch([matrix(name) for name in "qkv"], attend, matrix("o"))], is_attention=True)
    if "router" not in own:
        return [
            attending,
            Block(config, [Branch([matrix("gate"), matrix("up")], with_sub_norm(gated), matrix("down"))]),
        ]
    experts = [
        Branch([matrix("experts.gate", e), matrix("experts.up", e)], gated, matrix("experts.down", e))
        for e in range(len(own["router"]))
    ]
    return [attending, Block(config, experts, router=matrix("router"))]


def _attention(model: Rotated, layer: int, lengths: list[int]) -> Callable[[Floats], Floats]:
    config = model.config
    graph, cache = Graph(config, Parts(model.source, "auto")), KvCache(config)
    heads, width = graph.heads(layer), config.projected["q"]
    cached = [Argument(0, 4 * sum(config.projected.values())), graph.tokens, graph.pages]
    plan = Plan([(pages.step(heads), cached), (attention.step(heads), [*cached, Argument(3, 4 * width)])])
    tokens = placed(np.zeros(max(lengths), np.int64))
    cache.reserve(max(lengths))

    def attend(projected: Floats) -> Floats:
        mixed = np.empty((len(projected), width), np.float32)
        for first, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
            rows = slice(first, first + length)
            plan(len(projected[rows]), projected[rows], tokens, cache.addresses, mixed[rows])
        require_within_range(tokens)
        return mixed

    return attend


def _gated(config: Config, both: Floats) -> Floats:
    return apply_step(rowwise.gate_step(both.shape[1] // 2, config.activation), both, both.shape[1] // 2)
