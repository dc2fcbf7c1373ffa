"""Helpers for tests of the calibrated quantizer."""

from dataclasses import replace

import numpy as np

from bitmill.calibration.blocks import normed
from bitmill.calibration.layers import blocks_of
from bitmill.calibration.rotation import Rotated
from bitmill.llm.config import read_config
from bitmill.llm.decoder import Decoder
from bitmill.llm.kv_cache import KvCache
from bitmill.llm.loading import open_checkpoint
from bitmill.llm.parts import Parts


def write_text(path, letters=19_000, seed=0):
    """Few distinct letters, so that a tiny model's activations are far from random."""
    path.write_text("".join(np.random.default_rng(seed).choice(list("etaoin shrdlu"), letters)))
    return path


def rotated(folder):
    source = open_checkpoint(folder)
    return Rotated(source, read_config(source.config), seed=0)


def decoder_of(model):
    """Runs a rotated model in floats."""
    tensors = {"embedding": model.embedding()} | model.output()
    for layer in range(model.config.layers):
        tensors |= {f"{layer}.{name}": tensor for name, tensor in model.layer(layer).items()}
    checkpoint = replace(model.source, tensors={name: tensor.copy for name, tensor in tensors.items()})
    return Decoder(model.config, Parts(checkpoint, "float"), lambda *_: None)


def hidden_and_logits(model, ids):
    decoder = decoder_of(model)
    hidden = decoder.hidden_states(list(ids), KvCache(model.config))
    return hidden, decoder.logits(hidden)


def hidden_by_blocks(model, ids):
    """As calibration computes it."""
    hidden = model.embedding()[ids] * np.float32(model.config.embedding_scale)
    for layer in range(model.config.layers):
        for block in blocks_of(model, layer, model.layer(layer), [len(ids)]):
            x = normed(hidden, model.config)
            block.forward(hidden, x, block.shares(x))
    return hidden
