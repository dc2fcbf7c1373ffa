"""Helpers for tests of the calibrated quantizer."""

from dataclasses import replace

import numpy as np

from bitmill.calibration.blocks import normed
from bitmill.calibration.layers import blocks_of
from bitmill.calibration.rotation import Rotated
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.engine.batch import Feed
from bitmill.engine.decoder import Decoder


def write_text(path, letters=19_000, seed=0):
    """Few distinct letters, so that a tiny model's activations are far from random."""
    path.write_text("".join(np.random.default_rng(seed).choice(list("etaoin shrdlu"), letters)))
    return path


def rotated(folder):
    source = open_checkpoint(folder).without_copied_head()
    return Rotated(source.graph(), source.tensors, seed=0)


def hidden_and_logits(folder, ids):
    """Of the rotated model, run in floats."""
    model = rotated(folder)
    tensors = {"embedding": model.embedding()} | model.output()
    for layer in range(len(model.layers)):
        tensors |= model.layer(layer)
    checkpoint = replace(open_checkpoint(folder), tensors={name: tensor.copy for name, tensor in tensors.items()})
    decoder = Decoder.load(checkpoint.graph(), checkpoint.tensors, "float")
    hidden = decoder.hidden_states([Feed(decoder.sequence(), list(ids), len(ids))])
    return hidden, decoder.logits(hidden)


def hidden_by_blocks(folder, ids):
    """As calibration computes it."""
    model = rotated(folder)
    hidden = model.embedding()[ids] * np.float32(model.graph.embedding.scale)
    for layer in range(len(model.layers)):
        for block in blocks_of(model, layer, model.layer(layer), [len(ids)]):
            x = normed(hidden, block.residual.norm)
            block.forward(hidden, x, block.shares(x))
    return hidden
