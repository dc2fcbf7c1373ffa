"""The folder that `bitmill quantize` writes."""

import hashlib
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import error, same_bits
from tiny_model import random_tensors, write_model
from towers import logits_after, picture, user

import bitmill
from bitmill.checkpoints import recipe
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.checkpoints.stored.folder import by_layer, save_shards
from bitmill.checkpoints.stored.tensors import FORMAT_VERSION
from bitmill.engine.rounding import default
from bitmill.simd import targets

KEPT = Path(__file__).parents[1] / "stored"
# Of each kept folder's weights, as the release that wrote it read them.
DIGESTS = {
    1: "73b002f47f66ec9d",
    2: "3750fd965164d3c3",
    3: "73b002f47f66ec9d",
    4: "a89f76dcc878e5bf",
    5: "72d3e9397dd3e27b",
    6: "ec8ede0bc1fb893d",
}


def save(source, folder, bits=4, progress=lambda *_: None, overwrite=False):
    checkpoint = recipe.quantized(open_checkpoint(source), bits)
    save_shards(checkpoint, by_layer(checkpoint, progress), folder, 6, overwrite=overwrite)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", random_tensors(experts=3), model_type="mixtral", num_experts_per_tok=2)


@pytest.mark.filterwarnings("ignore:Round-to-nearest")
@pytest.mark.parametrize("bits", [1, "ternary", 4, "mxfp4", "nvfp4"])
def test_a_saved_folder_stands_alone(source, tmp_path, bits):
    model = bitmill.load(source, bits=bits)
    bitmill.quantize_model(source, folder := tmp_path / "saved", bits=bits)
    in_memory = default.at_width(open_checkpoint(source), bits).tensors["1.experts.down"]()
    shutil.rmtree(source)
    assert same_bits(bitmill.load_weights(folder)["1.experts.down"].dequantize(), in_memory.dequantize())
    assert bitmill.load(folder).generate("Hi", max_tokens=8) == model.generate("Hi", max_tokens=8)
    with pytest.raises(ValueError, match="quantized already"):
        bitmill.load(folder, bits=8)


def test_the_files_are_the_same_on_every_target_and_thread_count(source, tmp_path, monkeypatch):
    saved = []
    for threads, name in enumerate(targets.available(), 1):
        monkeypatch.setenv("BITMILL_TARGET", name)
        bitmill.set_num_threads(threads)
        saved.append(contents(save(source, tmp_path / name)))
    assert all(other == saved[0] for other in saved)


def test_version_1_as_the_manual_describes_it(tmp_path):
    """Every later release must pass this unchanged."""
    tensors = {
        "a.codes": np.array([[0b11_010_001, 0b1] + [0] * 6], np.uint8),  # 3 bits each: 1, 2, 7, and zeros.
        "a.scales.0": np.array([[0.5, 2]], np.float16),
        "a.zero_points": np.array([[0x31]], np.uint8),
        "b.codes": np.array([[0x9F] + [0] * 7], np.uint8),  # E2M1: -6, -0.5, and zeros.
        "b.scales.0": np.array([[0x40]], np.uint8),  # E4M3: 2.
        "b.scales.1": np.array([[3]], np.float32),
        "c": np.array([1.5], np.float32),
    }
    a_sides = {"scales": [{"block_size": 16, "type": "float16"}], "zero_points": {"block_size": 16, "type": "uint4"}}
    b_scales = [{"block_size": 16, "type": "float8_e4m3fn"}, {"block_size": None, "type": "float32"}]
    described = {
        "a": {"shape": [1, 20], "bits": 3} | a_sides,
        "b": {"shape": [1, 16], "bits": "nvfp4", "scales": b_scales, "zero_points": None},
        "c": {},
    }
    save_file(tensors, tmp_path / "model-0000.safetensors")
    (tmp_path / "bitmill.json").write_text(json.dumps({"format_version": 1, "tensors": described}))
    weights = bitmill.load_weights(tmp_path)
    assert weights["a"].dequantize().tolist() == [[0, 0.5, 3] + [-0.5] * 13 + [-6] * 4]
    assert weights["b"].dequantize().tolist() == [[-36, -3] + [0] * 14]
    assert weights["c"].tolist() == [1.5]


@pytest.mark.filterwarnings("ignore:.*does not apply")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=7), "format version 7.*Upgrade"),
        (lambda m: m.pop("tensors"), "damaged"),
        (lambda m: m["tensors"]["0.q"].update(bits=8), r"0\.q is damaged: codes must have shape"),
        (lambda m: m["tensors"]["0.q"]["scales"][0].update(type="float32"), r"0\.q is damaged"),
        (lambda m: m["tensors"]["0.q"].pop("shape"), r"0\.q is damaged: 'shape' is missing"),
    ],
)
def test_a_bad_manifest(tmp_path, change, message):
    path = shutil.copytree(KEPT / "version1", tmp_path / "saved") / "bitmill.json"
    change(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    with pytest.raises(bitmill.FormatError, match=message):
        bitmill.load(path.parent)


def test_nothing_is_overwritten_unasked(source, tmp_path):
    folder, source_before = save(source, tmp_path / "saved"), contents(source)
    before = contents(folder)
    with pytest.raises(FileExistsError, match="--overwrite"):
        save(source, folder, 8)
    with pytest.raises(FileExistsError, match="not a folder that bitmill wrote"):
        save(source, source, overwrite=True)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        save(source, folder, 8, overwrite=True)
    (folder / "notes.txt").unlink()
    assert (contents(folder), contents(source)) == (before, source_before)
    assert contents(save(source, folder, 8, overwrite=True)) != before


def test_an_interrupted_save_leaves_what_was_there(source, tmp_path):
    folder = save(source, tmp_path / "out" / "saved")
    before = contents(folder)

    def interrupt(what, done, total):
        assert contents(folder) == before  # So it would be, if the process were killed here.
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(source, folder, 8, interrupt, overwrite=True)
    assert [path for path in folder.parent.rglob("*") if path.is_dir()] == [folder]
    assert contents(folder) == before


def test_version_2_as_the_manual_describes_it(tmp_path):
    """Every later release must pass this unchanged."""
    source = write_model(tmp_path / "source", random_tensors(experts=2), model_type="mixtral", num_experts_per_tok=2)
    plain = {name: np.ascontiguousarray(read()) for name, read in open_checkpoint(source).tensors.items()}
    up = plain.pop("0.experts.up")
    tensors = plain | {"0.experts.up#0": up[0], "0.experts.up#1": up[1], "before_head": -2 * np.eye(96, dtype="f2")}
    folder = shutil.copytree(source, tmp_path / "saved")
    save_file(tensors, folder / "model.safetensors")
    manifest = {"format_version": 2, "tensors": {name: {} for name in tensors}}
    (folder / "bitmill.json").write_text(json.dumps(manifest))
    assert same_bits(bitmill.load(folder).logits([1, 2, 3]), -2 * bitmill.load(source, bits=16).logits([1, 2, 3]))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_folder_of_each_version_as_its_release_wrote_it(version):
    """The first two hold settings that were ignored then."""
    tensors = (tensor for _, tensor in sorted(bitmill.load_weights(KEPT / f"version{version}").items()))
    floats = (tensor.dequantize() if isinstance(tensor, bitmill.Quantized) else tensor for tensor in tensors)
    assert hashlib.sha256(b"".join(map(np.ndarray.tobytes, floats))).hexdigest().startswith(DIGESTS[version])
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = bitmill.load(KEPT / f"version{version}", kernel="float")
    assert len(caught) == (version < 3)
    # That release's logits, which carry the rounding of its float16 KV cache.
    assert error(model.logits(range(40, 48))[-2:], np.load(KEPT / f"version{version}.npy")) < np.finfo(np.float16).eps
    assert model.generate("Hi", max_tokens=3)


def test_damage_to_any_file_is_noticed_by_name(source, tmp_path):
    folder = save(source, tmp_path / "saved")
    for file in folder.iterdir():
        whole = file.read_bytes()
        digits = [place for place, byte in enumerate(whole) if chr(byte) in "2345"]
        if not digits:
            continue
        place = digits[len(digits) // 2]
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with (
            warnings.catch_warnings(action="error"),
            pytest.raises((bitmill.FormatError, UserWarning), match=file.name),
        ):
            bitmill.load(folder)
        file.write_bytes(whole)
    (folder / "generation_config.json").unlink()
    with pytest.raises(bitmill.FormatError, match=r"generation_config\.json, which is missing"):
        bitmill.load(folder)


def test_settings_may_be_edited(source, tmp_path):
    (save(source, tmp_path / "saved") / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [*range(258)]})
    )
    with pytest.warns(UserWarning, match=r"generation_config\.json has changed"):
        assert bitmill.load(tmp_path / "saved").generate("Hi") == ""


def test_a_folder_never_gets_a_files_name(source, tmp_path):
    with pytest.raises(ValueError, match=r"not a \.safetensors file"):
        bitmill.quantize_model(source, tmp_path / "out.safetensors")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hadamard": 48}, "a power of two that divides"),
        ({"hadamard": 256}, "a power of two that divides"),
        ({"hadamard": "yes"}, "hadamard"),
        ({"bits": "trellis9"}, "bits must be"),
        ({"zero_points": 1}, "only scales of whole rows"),
        ({"shape": [128, 127]}, "whole groups of 64|must have shape"),
    ],
)
def test_a_bad_description_of_trellis_codes(tmp_path, change, message):
    path = shutil.copytree(KEPT / "version5", tmp_path / "saved") / "bitmill.json"
    described = json.loads(path.read_text())["tensors"]
    described["0.down"] |= change
    path.write_text(json.dumps({"format_version": 2, "tensors": described}))  # That version has no checksums.
    with pytest.raises(bitmill.FormatError, match=message):
        bitmill.load(path.parent)


def test_the_vision_tower_of_version_6_as_its_release_wrote_it():
    logits = logits_after(bitmill.load(KEPT / "version6", kernel="float"), [user(picture(8, 8))], [40])
    assert error(logits, np.load(KEPT / "version6-image.npy")) < 0.02  # The tower's kernel depends on the CPU.
