import pytest
from tiny_model import write_model

import bitmill
from bitmill.engine.speculative import planner, step_cost, track_record


@pytest.fixture
def model(tmp_path):
    return bitmill.load(write_model(tmp_path))


@pytest.fixture
def eager(monkeypatch):
    """Draft tokens seem free, so every one is tried."""
    monkeypatch.setattr(step_cost.StepCost, "__call__", lambda self, rows: 1e6)
    monkeypatch.setattr(track_record.Cost, "add", lambda self, cost: None)
    monkeypatch.setattr(planner, "_MIN_ACCEPTANCE_RATE", 0)
