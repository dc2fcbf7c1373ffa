"""Helpers for tests of the calibrated quantizer."""

from dataclasses import replace

import numpy as np

from bitmill.calibration.data.windows import FILE, Sequences, Window
from bitmill.calibration.float_model.interpreter import Interpreter, embedded
from bitmill.calibration.passes.rotation import Rotated
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.decoder import Decoder


def write_text(path, letters=19_000, seed=0):
    """Few distinct letters, so that a tiny model's activations are far from random."""
    path.write_text("".join(np.random.default_rng(seed).choice(list("etaoin shrdlu"), letters)))
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rotated(folder):
    return Rotated(open_checkpoint(folder).without_copied_head(), seed=0)


def hidden_and_logits(folder, ids):
    """Of the rotated model, run in floats."""
    model = rotated(folder)
    tensors = (
        {"embedding": model.embedding()} | model.outside() | ({} if model.graph.is_tied else {"head": model.head()})
    )
    for layer in range(len(model.structure.layers)):
        tensors |= model.layer(layer)
    lazy = {name: tensor.copy for name, tensor in tensors.items()} | model.tables
    decoder = Decoder.load(replace(open_checkpoint(folder), tensors=lazy).graph(), lazy, "float")
    hidden = decoder.hidden_states([ScheduledTokens(decoder.sequence(), list(ids), len(ids))])
    return hidden[:, : decoder.graph.streams[0].columns], decoder.logits(hidden)


def hidden_by_blocks(folder, ids):
    """As calibration computes it."""
    model = rotated(folder)
    text = Sequences.of([Window(FILE, list(ids), is_held_out=False)])
    values = embedded(model, model.embedding()[ids], text)
    for layer, blocks in enumerate(model.structure.layers):
        for block in blocks:
            values = Interpreter(model, model.outside() | model.layer(layer), text).run(block, values)
    return values[block.output]
