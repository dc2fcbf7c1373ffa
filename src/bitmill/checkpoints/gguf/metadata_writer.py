"""A model's settings as a GGUF file's keys. They are read back, so that none can be lost on the way."""

import dataclasses
from typing import Any

import numpy as np

from bitmill.base.config import Config
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.gguf.header import Keys
from bitmill.checkpoints.gguf.metadata import config_of
from bitmill.graph.operations import Attention, Operation
from bitmill.graph.recording import Graph
from bitmill.models import read_config
from bitmill.models.rope.scaling import scaling_of
from bitmill.models.transformer import Transformer

_YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
_STRUCTURE = ("inputs", "output", "source")
_NEVER = 1e30  # The divisor of a frequency that is zero.

OfRope = dict[str, list[float]]  # Settings that a file keeps as tensors.


def transformer_of(source: Checkpoint) -> Transformer:
    model = read_config(source.config)
    if not isinstance(model, Transformer) or not model.writes_gguf:
        raise ValueError(f"bitmill does not write {source.config.get('model_type', str)} as GGUF. Save it as a folder.")
    return model


def keys_of(source: Checkpoint) -> tuple[Keys, OfRope]:
    model = transformer_of(source)
    routed = [layer for layer in range(model.layers) if f"{layer}.router" in source.tensors]
    rope, of_rope = _rope(model)
    own = {
        "vocab_size": model.vocabulary,
        "block_count": model.layers,
        # Most architectures have no window in llama.cpp. Within one, there is no difference.
        "context_length": min(filter(None, (model.context, *model.windows))),
        "embedding_length": model.hidden_size,
        "attention.head_count": model.heads.queries,
        "attention.head_count_kv": model.heads.kv_heads,
        "attention.key_length": model.heads.size,
        "attention.value_length": model.heads.value_size,
        "attention.layer_norm_rms_epsilon": model.epsilon,
        "expert_used_count": model.routing.k if routed else None,
        "rope.dimension_count": model.rope.dimensions,
        **rope,
        **model.to_gguf(source.graph()),
    }
    if "expert_gating_func" in own:
        own["leading_dense_block_count"] = min(routed, default=model.layers)
    elif len(routed) not in (0, model.layers):
        raise ValueError("llama.cpp needs experts in all of this architecture's layers, or in none.")
    names = next(filter(None, (getattr(kind, "gguf_architectures", ()) for kind in type(model).mro())), ("llama",))
    architecture = names[-1 if routed else 0]
    keys = {f"{architecture}.{key}": value for key, value in own.items() if value is not None}
    keys["general.architecture"] = architecture
    _require_same_model(source, keys, of_rope)
    return keys, of_rope


def _rope(model: Transformer) -> tuple[Keys, OfRope]:
    if not model.rope.settings:
        return {}, {}
    rope = Config(model.source, model.rope.settings)
    kind = scaling_of(rope)
    base = rope.number("rope_theta")
    keys: Keys = {"rope.freq_base": base}
    original = {"rope.scaling.original_context_length": rope.count("original_max_position_embeddings")}
    if kind == "longrope":
        factors = {key: rope.several(key, object) for key in ("short_factor", "long_factor") if key in rope}
        return keys | original | {"rope.scaling.attn_factor": float(model.rope.amplitude)}, factors
    if kind == "proportional" or ((kind == "llama3" or "frequency_divisors" in rope) and model.gguf_pairs_rows):
        plain = base ** (np.arange(0, model.rope.dimensions, 2) / -model.rope.dimensions)
        divisors = [own / each if each else _NEVER for own, each in zip(plain, model.rope.frequencies, strict=True)]
        return keys, {"frequency_divisors": list(map(float, divisors))}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    if kind == "yarn":
        keys |= original | {f"rope.scaling.{key}": rope.number(name) for name, key in _YARN.items() if name in rope}
    return keys, {}


def _require_same_model(source: Checkpoint, keys: Keys, of_rope: OfRope) -> None:
    ours = source.graph()
    entries = config_of(Config(source.source, keys), dict(of_rope))
    entries |= {"vocab_size": ours.vocabulary, "tie_word_embeddings": ours.is_tied}
    theirs = read_config(Config(source.source, entries)).graph(source.tensors)
    for own, other in zip(ours.operations, theirs.operations, strict=False):
        kind = type(own).__name__
        lost = [kind] if type(own) is not type(other) else _differences(_within(theirs, own), other)
        if lost:
            raise ValueError(
                f"A GGUF file cannot say what this model does in its {kind} step ({', '.join(lost)}), "
                "so llama.cpp would run it wrongly. Save it as a folder."
            )


def _within(graph: Graph, operation: Operation) -> Operation:
    """A window as long as the context is none."""
    is_idle = isinstance(operation, Attention) and (operation.window or 0) >= graph.context
    return dataclasses.replace(operation, window=None) if isinstance(operation, Attention) and is_idle else operation


def _differences(first: Any, second: Any) -> list[str]:
    names = []
    for name in (field.name for field in dataclasses.fields(first) if field.compare and field.name not in _STRUCTURE):
        own, other = (getattr(each, name) for each in (first, second))
        if dataclasses.is_dataclass(own):
            names += _differences(own, other)
        elif not (
            np.allclose(own, other, rtol=1e-6, atol=10 / _NEVER) if isinstance(own, float | tuple) else own == other
        ):
            names.append(name)
    return names
