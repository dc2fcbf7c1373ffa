"""One digest of layers and whole models. Run as a program, it prints that of each target with fused multiply-add."""

import hashlib
import os

import numpy as np
from support import random_trellis

import bitmill
from bitmill.base.config import Config
from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.decoder import Decoder
from bitmill.engine.sampling import Sampler
from bitmill.kernels.matmul.layout import SHORT_DOT, WINOGRAD_DOT
from bitmill.kernels.matmul.packed import pack
from bitmill.models import read_config
from bitmill.ops.linear import plan_of
from bitmill.simd import targets
from bitmill.text.generation_config import GenerationConfig
from bitmill.text.sampling_params import SamplingParams

ENCODINGS = {
    "lut": [(1, 32), (2, 64), (3, 16), (4, 32), ("ternary", None)],
    "dot": [(2, 64), (4, 32), (6, 16), (8, 64), ("nvfp4", 16)],
    "float": [(4, 32), ("mxfp4", 32)],
}
CONFIG = {"vocab_size": 70, "hidden_size": 96, "num_hidden_layers": 2, "head_dim": 24, "tie_word_embeddings": True}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2, "sliding_window": 37}
ATTENTION = {"attention_norm": (96,), "q": (96, 96), "k": (48, 96), "v": (48, 96), "o": (96, 96), "mlp_norm": (96,)}
EXPERTS = {"router": (4, 96), "experts.gate": (4, 64, 96), "experts.up": (4, 64, 96), "experts.down": (4, 96, 64)}
DELTA_NET = {"attention_norm": (96,), "mixer_in": (96, 96), "mixer_gate": (64, 96), "alpha": (2, 96), "beta": (2, 96)}
DELTA_NET |= {"conv": (96, 4), "rates": (2,), "time_step_bias": (2,), "mixer_norm": (32,), "mixer_out": (96, 64)}
DELTA_NET |= {"mlp_norm": (96,)} | EXPERTS
LAYERS = {
    "qwen3": ATTENTION | {"q_norm": (24,), "k_norm": (24,), "gate": (64, 96), "up": (64, 96), "down": (96, 64)},
    "gpt_oss": ATTENTION | EXPERTS | {"sinks": (4,)},
    "qwen3_5_text": DELTA_NET,
}
SETTINGS = {"qwen3_5_text": {"layer_types": ["linear_attention"] * 2, "linear_num_key_heads": 1}}
SETTINGS["qwen3_5_text"] |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 32}


def floats(rng, *shape):
    """From integers, because NumPy's own normal numbers may depend on the CPU."""
    return (rng.integers(-9999, 10000, (*shape, 3)).sum(-1) / 9973).astype(np.float32)


def layer_outputs(rng):
    x = floats(rng, 31, 200)
    for kernel, encodings in ENCODINGS.items():
        for bits, block in encodings:
            weights = bitmill.quantize(floats(rng, 70, 200), bits=bits, block_size=block)
            layer = bitmill.Linear(weights, floats(rng, 70), kernel=kernel)
            yield layer(x)
            yield layer(x[:1])
        gate, up, down = (bitmill.quantize(floats(rng, 4, *s) / 8, bits=4) for s in ((50, 200), (50, 200), (200, 50)))
        moe = bitmill.MoE(gate=gate, up=up, down=down, down_bias=floats(rng, 4, 200), kernel=kernel)
        yield moe(x, *bitmill.route(floats(rng, 31, 4), k=2))
    for bits, hadamard_block in ((2, None), (2.5, 64)):
        layer = bitmill.Linear(random_trellis(rng, (170, 192), bits, hadamard_block))
        yield layer(x[:, :192])
        yield layer(x[:3, :192])
    yield bitmill.Linear(floats(rng, 70, 200).astype(np.float16))(x)
    # What `auto` packs on one CPU may be pickled, and loaded anywhere.
    for bits, kernel in ((4, SHORT_DOT), (8, SHORT_DOT), (4, WINOGRAD_DOT)):
        plan = plan_of(pack(bitmill.quantize(floats(rng, 70, 200), bits=bits), None, kernel))
        plan(len(x), x, y := np.empty((len(x), 70), np.float32))
        yield y


def model_outputs(rng):
    """Embeddings, norms, RoPE, attention, recurrence and routing as well."""
    for family, layer in LAYERS.items():
        shapes = {f"{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
        tensors = {}
        for name, shape in (shapes | {"embedding": (70, 96), "norm": (96,)}).items():
            tensor = bitmill.quantize(floats(rng, *shape) / 8, bits=4) if shape[1:] else floats(rng, *shape)
            tensor = -abs(tensor) if name.endswith("rates") else tensor
            tensors[name] = lambda tensor=tensor: tensor
        graph = read_config(Config(family, CONFIG | {"model_type": family} | SETTINGS.get(family, {}))).graph(tensors)
        decoder = Decoder.load(graph, tensors, "dot", kv_bits=8 if family == "gpt_oss" else 16)
        sequence = decoder.sequence()
        for count in (290, 1):
            yield decoder.step([ScheduledTokens(sequence, rng.integers(0, 70, count).tolist(), count)])


def sampled_tokens(rng):
    generation = GenerationConfig()
    for settings in ({"top_p": 0.9}, {"top_k": 40, "repetition_penalty": 1.1, "frequency_penalty": 0.3}):
        params = generation.with_own_sampling(SamplingParams(temperature=0.8, **settings))
        sampler, tokens = Sampler(params, generation, 0, 0), []
        for logits in floats(rng, 99, 1001):
            tokens.append(sampler(logits, tokens))
        yield np.array(tokens)


def digest():
    rng = np.random.default_rng(0)
    outputs = [*layer_outputs(rng), *model_outputs(rng), *sampled_tokens(rng)]
    assert all(np.isfinite(output).all() for output in outputs)
    return hashlib.sha256(b"".join(map(np.ndarray.tobytes, outputs))).hexdigest()


if __name__ == "__main__":
    for name, target in targets.available().items():
        if target.has_fma:
            os.environ["BITMILL_TARGET"] = name
            print(name, digest())
