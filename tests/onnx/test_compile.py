"""Compiled models, with Python as their host."""

import itertools
import shutil
import sys
import uuid

import numpy as np
import onnx
import onnxruntime
import ort_oracle
import pytest
from onnx_nets import VERSION, Net, attend, attention_net, empty
from ort_sessions import hooked, session
from support import gaussian, same_bits

import bitmill
from bitmill.base.errors import FormatError
from bitmill.onnx.compiled import build
from bitmill.simd import targets

pytestmark = pytest.mark.skipif(VERSION < 24 or sys.platform != "linux", reason="compiles only there")


def compiled(model, folder, **options):
    onnx.save(model, folder / "source.onnx")
    bitmill.onnx.compile(folder / "source.onnx", folder / "compiled", **options)
    return folder / "compiled"


def opened(folder, model=None, **config):
    name = uuid.uuid4().hex
    onnxruntime.register_execution_provider_library(name, str(folder / build.LIBRARY))
    options = ort_oracle.options(**config)
    options.add_provider_for_devices([each for each in onnxruntime.get_ep_devices() if each.ep_name == name], {})
    return onnxruntime.InferenceSession(model or folder / build.MODEL, options, enable_fallback=False)


def two_regions(seed=0):
    net = Net(x=gaussian(np.random.default_rng(1), 2, 5, 64))
    net.rng = np.random.default_rng(seed)
    between = net("Sub", net("Relu", net.project("x", 64, 512)), net.floats(512))
    return net, net.model(net.project(between, 512, 40))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return compiled(two_regions()[1], tmp_path_factory.mktemp("original"), kernel="auto")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved")


def test_each_target_gives_the_bits_of_register(folder, monkeypatch):
    net, model = two_regions()
    (expected,) = session(model, hooked("auto")).run(None, net.feed)
    for name in ["", *(each for each in targets.available() if each not in ("portable", "amx"))]:
        monkeypatch.setenv("BITMILL_TARGET", name)
        assert same_bits(opened(folder).run(None, net.feed)[0], expected)
    monkeypatch.setenv("BITMILL_TARGET", "other")
    with pytest.raises(Exception, match="BITMILL_TARGET names none"):
        opened(folder)


def test_attention_with_its_caches(tmp_path):
    net = attention_net(turned=32)
    model, x = net.model("y", "k", "v"), net.floats(1, 40, 32)
    ours, caches = opened(compiled(model, tmp_path)), empty(net, 1)
    whole, _ = attend(session(model), x, caches, [40], 40)
    for start, stop in itertools.pairwise([0, 38, 39, 40]):
        y, caches = attend(ours, x[:, start:stop], caches, [stop], stop)
        assert same_bits(y, whole[:, start:stop])
    with pytest.raises(Exception, match="disagree"):
        attend(ours, x, caches, [3], 99)


@pytest.mark.parametrize("where", [0, 0.5, 1])
def test_damaged_weights_are_refused(folder, where):
    content = bytearray((folder / build.WEIGHTS).read_bytes())
    content[int(where * (len(content) - 1))] ^= 1
    for damaged in (content, content[: len(content) // 2], b""):
        (folder / build.WEIGHTS).write_bytes(damaged)
        with pytest.raises(Exception, match=r"model\.bitmill is damaged"):
            opened(folder)
    (folder / build.WEIGHTS).unlink()
    with pytest.raises(Exception, match=r"model\.bitmill cannot be opened"):
        opened(folder)


def test_another_models_files_are_refused(folder, tmp_path):
    other = compiled(two_regions(seed=1)[1], tmp_path, kernel="auto")
    shutil.copy(other / build.WEIGHTS, folder)
    with pytest.raises(Exception, match="belongs to another model"):
        opened(folder)
    with pytest.raises(Exception, match="compiled for another model"):
        opened(folder, other / build.MODEL)


def test_a_model_in_memory_needs_its_path(folder):
    model = onnx.load(folder / build.MODEL).SerializeToString()
    with pytest.raises(Exception, match=r"ep\.context_file_path"):
        opened(folder, model)
    feed = two_regions()[0].feed
    found = opened(folder, model, **{"ep.context_file_path": str(folder / build.MODEL)}).run(None, feed)
    assert same_bits(found[0], opened(folder).run(None, feed)[0])


def test_the_library_links_for_the_other_architecture(tmp_path, monkeypatch):
    is_arm = build.host.architecture() == "aarch64"
    triple, machine = ("x86_64-unknown-linux-gnu", 62) if is_arm else ("aarch64-unknown-linux-gnu", 183)
    library = build.library
    monkeypatch.setattr(build, "library", lambda _, *contents: library(triple, *contents))
    assert (compiled(two_regions()[1], tmp_path) / build.LIBRARY).read_bytes()[18] == machine


def test_what_cannot_be_compiled_leaves_all_as_it_was(folder, tmp_path):
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    net = Net(x=np.ones((1, 32), np.float32))
    onnx.save(net.model(net("MatMul", "x", net.floats(32, 32))), floats := tmp_path / "model.onnx")
    (tmp_path / "text.onnx").write_text("Not a model")
    for model, output, kind, message in [
        (floats, folder, ValueError, "bitmill quantize"),
        (tmp_path / "text.onnx", folder, FormatError, "cannot be compiled"),
        (tmp_path / "absent.onnx", folder, FileNotFoundError, "not a file"),
        (floats, tmp_path, FileExistsError, "not its own"),
        (folder / build.MODEL, folder, FileExistsError, "not its own"),
        (floats, floats, FileExistsError, "is a file"),
    ]:
        with pytest.raises(kind, match=message):
            bitmill.onnx.compile(model, output)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
