"""Models written for llama.cpp and ONNX Runtime."""

import json

import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
from calibrating import write_text
from commands import bitmill as command
from exporting import EXPORTED, exportable, whole_blocks
from families import read_golden, write_case
from support import error, gaussian
from tiny_model import llama_logits, random_tensors, write_model

import bitmill
from bitmill.calibration.grids import candidates
from bitmill.calibration.grids.hessian import uniform
from bitmill.checkpoints.gguf.types import BLOCK_TYPES

pytestmark = pytest.mark.filterwarnings("ignore:No rotation", "ignore:Round-to-nearest", "ignore:.*vision tower")
IDS = np.random.default_rng(0).integers(0, 258, 100).tolist()
NAMES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_0", "Q8_0"]


def wide_model(folder, experts=0, **config):
    tensors = random_tensors(experts, width=256, hidden=256)
    more = {"model_type": "mixtral", "num_experts_per_tok": 2} if experts else {}
    return write_model(folder, tensors, hidden_size=256, **more | config)


def in_onnxruntime(path, ids, first=None, options=None):
    """The first ids in one step, and then each of the others with the cache."""
    session = onnxruntime.InferenceSession(path, options)
    caches = session.get_inputs()[2:]
    past = [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in caches]
    logits, stops = [], range(first or len(ids), len(ids) + 1)
    for start, stop in zip([0, *stops], stops, strict=False):
        feed = {"input_ids": np.array([ids[start:stop]]), "attention_mask": np.ones((1, stop), np.int64)}
        found, *past = session.run(None, feed | {each.name: array for each, array in zip(caches, past, strict=True)})
        logits.append(found[0])
    return np.concatenate(logits)


def typical_error(found, expected):
    """A token that changes experts is far off."""
    return np.median(list(map(error, found, expected)))


@pytest.mark.parametrize(("name", "grid"), list(zip(NAMES, candidates.GGUF.grids, strict=True)))
def test_each_grid_is_a_type_of_the_gguf_package(name, grid):
    weights, type = gaussian(np.random.default_rng(0), 9, 512) / 50, gguf.GGMLQuantizationType[name]
    rounded = grid.round(weights, uniform(512))
    assert [number for number, kind in BLOCK_TYPES.items() if kind.holds(rounded.codes)] == [type]
    data = BLOCK_TYPES[type].write(rounded.codes)
    assert data.nbytes == grid.nbytes(9, 512)
    assert error(gguf.dequantize(data, type), rounded.floats) < 1e-6
    if name.endswith("_0"):  # The package cannot round to the others.
        assert error(rounded.floats, weights) < error(gguf.dequantize(gguf.quantize(weights, type), type), weights)


@pytest.mark.parametrize("case", EXPORTED)
def test_a_family_as_gguf(case, tmp_path):
    source = exportable(tmp_path / "source", case)
    bitmill.quantize_model(source, path := tmp_path / "a.gguf", bits=8)
    ours, exact = bitmill.load(path, kernel="float"), bitmill.load(source, bits=16)
    rounded = bitmill.load(source, bits=8, kernel="float")
    ids = IDS[: ours.loaded.context]
    found, of_rounding = (typical_error(each.logits(ids), exact.logits(ids)) for each in (ours, rounded))
    assert found < 1.5 * of_rounding
    assert found < 0.03 or case == "qwen3_next"  # Rounding alone moves that model by 0.034.
    assert ours.encode(text := "Héllo <|im_end|> 12") == exact.encode(text)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {"F32", "Q8_0"}


@pytest.mark.parametrize("case", ["llama-biases", "mixtral", "qwen3", "olmoe", "granitemoe", "gpt_oss", "gemma3_text"])
def test_a_family_in_onnxruntime(case, tmp_path):
    source = whole_blocks(tmp_path / "source", case)
    bitmill.quantize_model(source, path := tmp_path / "out" / "model.onnx", bits=8)
    found, expected = in_onnxruntime(path, IDS[:70], first=60), bitmill.load(source, bits=16).logits(IDS[:70])
    for part in (np.s_[:30], np.s_[40:60], np.s_[60:]):  # Within any window, past it, and decoded.
        assert typical_error(found[part], expected[part]) < 0.06


@pytest.mark.parametrize(("suffix", "experts", "budget"), [(".gguf", 0, 4), (".gguf", 4, 3.5), (".onnx", 4, 5)])
def test_a_budget_is_kept_and_the_report_is_true(suffix, experts, budget, tmp_path, one_thread):
    source, text = wide_model(tmp_path / "source", experts), write_text(tmp_path / "text.txt")
    path, plain = (tmp_path / name / f"model{suffix}" for name in ("fitted", "plain"))
    report = bitmill.quantize_model(source, path, bits_per_weight=budget, calibration=text, mix=False)
    assert budget - 0.3 < report.bits_per_weight < budget + 0.001
    assert report.nbytes == sum(file.stat().st_size for file in path.parent.iterdir())
    bitmill.quantize_model(source, plain, bits=4 if suffix == ".onnx" else 3)
    ids = list(text.read_bytes()[:100])
    run = in_onnxruntime if suffix == ".onnx" else lambda path, ids: bitmill.load(path).logits(ids)
    expected = bitmill.load(source, bits=16).logits(ids)
    assert typical_error(run(path, ids), expected) < typical_error(run(plain, ids), expected)


def test_a_file_has_what_numpy_computes_from_the_gguf_packages_weights(tmp_path):
    bitmill.quantize_model(wide_model(tmp_path / "source"), path := tmp_path / "a.gguf", bits=3)
    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    tensors = {name: stored[names.get_name(name, [".weight"])] for name in random_tensors()}
    for name in (name for name in tensors if "q_proj" in name or "k_proj" in name):
        tensors[name] = tensors[name].reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(-1, 256)
    assert error(bitmill.load(path, kernel="float").logits(IDS), llama_logits(tensors, IDS)) < 2e-3


@pytest.mark.parametrize(
    ("case", "name", "options", "message"),
    [
        ("qwen3_5_text", "a.onnx", {}, "qwen3_5_text model as ONNX"),
        ("gemma3n_text", "a.gguf", {}, "does not write gemma3n_text as GGUF"),
        ("olmoe", "a.gguf", {}, "keys for each head"),
        ("gpt_oss", "a.gguf", {}, "would run it wrongly"),
        ("qwen3", "a.onnx", {"bits": 3}, "takes bits of 2, 4, 8"),
        ("qwen3", "a.gguf", {"bits_per_weight": 3}, "cannot fit"),
        ("bert", "a.gguf", {}, "only as a folder"),
    ],
)
def test_what_cannot_be_written_is_refused_at_once(case, name, options, message, tmp_path):
    source = whole_blocks(tmp_path / "source", case)
    with pytest.raises(ValueError, match=message):
        bitmill.quantize_model(source, tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == [source]


def test_shared_experts_that_llama_cpp_cannot_count_are_refused_before_any_rounding(tmp_path):
    golden = read_golden("deepseek_v3")
    for name, shape in golden["shapes"].items():
        if "shared_experts" in name:
            shape["down_proj" in name] += 8
    source = write_case(tmp_path / "source", golden)
    with pytest.raises(ValueError, match="shared experts of the routed ones' size"):
        bitmill.quantize_model(source, tmp_path / "a.gguf", progress=lambda *_: pytest.fail("It began to round."))


def test_an_export_spares_the_files_of_another(tmp_path):
    source = wide_model(tmp_path / "source")
    bitmill.quantize_model(source, tmp_path / "out" / "model.onnx")
    with pytest.raises(FileExistsError, match="--overwrite"):
        bitmill.quantize_model(source, tmp_path / "out" / "other.onnx")


@pytest.mark.parametrize("case", ["llama-biases", "mixtral", "qwen3", "olmoe", "granitemoe", "gpt_oss", "gemma3_text"])
def test_a_genai_folder_runs_in_bitmill_and_as_one_node_in_onnxruntime(case, tmp_path):
    bitmill.quantize_model(whole_blocks(tmp_path / "source", case), path := tmp_path / "out" / "model.onnx", bits=8)
    model = bitmill.load(path.parent, kernel="float")
    found, options = model.logits(IDS[:70]), onnxruntime.SessionOptions()
    assert typical_error(found, in_onnxruntime(path, IDS[:70], first=60)) < 0.05
    assert model.generate("Hi", max_tokens=3, seed=0) == bitmill.load(path, kernel="float").generate(
        "Hi", max_tokens=3, seed=0
    )
    bitmill.onnx.register(options, kernel="float")
    assert typical_error(found, in_onnxruntime(path, IDS[:70], first=60, options=options)) < 1e-3
    left = {each.operator for each in bitmill.onnx.placements() if not each.kernel}
    assert left <= {"ReduceSum", "Sub", "Cast", "Shape", "Gather"}


def test_a_genai_folder_that_bitmill_cannot_run_is_refused_by_name(tmp_path):
    bitmill.quantize_model(whole_blocks(tmp_path / "source", "qwen3"), path := tmp_path / "out" / "model.onnx", bits=8)
    whole = json.loads(command("bench", path, "--json").stdout)["whole"]
    assert [run["work"] for run in whole["runs"]] == ["Prefill", "Decode"] and whole["nodes"][
        "MatMulNBits on bitmill, dot"
    ]
    assert all(0 < run["largest_difference"] < run["largest_output"] / 4 for run in whole["runs"])
    model = onnx.load(path, load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Softsign"
    onnx.save(model, path)
    with pytest.raises(bitmill.FormatError, match="Softsign"):
        bitmill.load(path.parent)
