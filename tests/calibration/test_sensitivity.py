"""The probes that say what each matrix's rounding costs."""

import numpy as np
import pytest
from calibrating import rotated
from tiny_model import write_model

from bitmill.calibration.data.windows import CHAT, Sequences, Window
from bitmill.calibration.float_model.interpreter import Interpreter, embedded
from bitmill.calibration.grids.candidates import OWN
from bitmill.calibration.passes.budget import Inventory
from bitmill.calibration.passes.output import FloatOutput
from bitmill.calibration.passes.sensitivity import _Walk
from bitmill.checkpoints.opening import open_checkpoint

pytestmark = pytest.mark.usefixtures("one_thread")
LENGTH = 32
PROMPT = 12
PROBED = 2


@pytest.fixture
def walked(tmp_path):
    folder = write_model(tmp_path / "dense")
    model = rotated(folder)
    answers = dict.fromkeys(range(PROMPT, LENGTH), 0.5)
    all_ids = np.random.default_rng(0).integers(0, 256, (6, LENGTH)).tolist()
    text = Sequences.of([Window(CHAT, ids, False, answers) for ids in all_ids])
    inventory = Inventory.of(open_checkpoint(folder), model.graph, OWN)
    walk = _Walk(embedded(model, model.embedding()[text.ids], text), PROBED, LENGTH, inventory)
    for layer, blocks in enumerate(model.structure.layers):
        for block in blocks:
            walk.through(model, block, Interpreter(model, model.outside() | model.layer(layer), text), layer)
    return model, text, walk


def test_a_probe_changes_every_token_but_the_first_of_each_window(walked):
    *_, walk = walked
    ((rows, exact),) = walk.probed_values().items()
    assert len(walk.probes) == 4  # Two kinds of block, and two bands.
    for probe in walk.probes.values():
        assert np.flatnonzero((probe[rows] == exact).all(axis=1)).tolist() == [0, LENGTH]


def test_what_a_model_predicts_in_a_prompt_costs_nothing(walked):
    model, text, walk = walked
    output = FloatOutput(model, text, walk.values, walk.probed)
    ((rows, exact),) = walk.probed_values().items()

    def cost_of_flipping(position):
        changed = exact.copy()
        changed[position] *= -1
        return output.divergence({rows: changed})

    assert cost_of_flipping(PROMPT - 1) < 1e-6 < 1e-3 < cost_of_flipping(PROMPT)
