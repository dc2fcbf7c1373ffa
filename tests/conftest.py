import gc
import math
import os
import sys

# Before NumPy loads. Else its idle threads spin on the core that another test needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import pytest

import bitmill
from bitmill.simd import targets

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_finish():
    """What is imported by now lives on, and the garbage collector would walk through it again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless told which folder to use."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("BITMILL_CACHE_DIR", str(shared / "cache"))


@pytest.fixture(params=list(targets.available()))
def target(request, monkeypatch):
    """Runs a test on each target that this CPU has."""
    monkeypatch.setenv("BITMILL_TARGET", request.param)
    return targets.current()


@pytest.fixture(params=["lut", "dot", "float"])
def kernel(request):
    return request.param


@pytest.fixture(autouse=True)
def restore_threads():
    before = bitmill.get_num_threads()
    yield
    bitmill.set_num_threads(before)


@pytest.fixture(autouse=True)
def no_step_ahead(monkeypatch):
    """Whether a step runs ahead depends on the clock, and tests count steps."""
    if overlap := sys.modules.get("bitmill.engine.overlap"):
        monkeypatch.setattr(overlap, "_MIN_SECONDS", math.inf)


@pytest.fixture
def one_thread(monkeypatch):
    """For calibration. BLAS's threads spin while they wait for each other, which is very slow beside another test."""
    monkeypatch.setenv("BITMILL_NUM_THREADS", "1")
    bitmill.set_num_threads(1)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_api  # Emulated CPUs are tested without these.
    from local_hub import LocalHub
    from tiny_model import write_model

    with LocalHub() as server:
        server.revisions["main"] = write_model(tmp_path / "main")
        server.entry = tmp_path / "cache" / "models--owner--tiny"
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.entry.parent))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", server.address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
