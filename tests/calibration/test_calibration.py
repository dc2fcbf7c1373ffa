"""`quantize_model`, on tiny random models."""

import json
import re
import tracemalloc
import warnings

import numpy as np
import pytest
from calibrating import contents, hidden_and_logits, hidden_by_blocks, rotated, write_text
from moe_reference import softmax
from support import error
from tiny_model import llama_logits, random_tensors, write_model

import bitmill
from bitmill.base.progress import silently
from bitmill.calibration.data import windows
from bitmill.checkpoints import recipe
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.checkpoints.stored.folder import by_layer, save_shards
from bitmill.engine.evaluation.divergence import kl_divergences
from bitmill.text.tokenizers.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("one_thread")
SHORT = {"max_position_embeddings": 128}
MIXTURE = {"model_type": "mixtral", "num_experts_per_tok": 2} | SHORT
IDS = list(b"the rain in the shed is not a sound to hear at dusk or at noon")


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt")


@pytest.fixture
def dense(tmp_path):
    return write_model(tmp_path / "dense", **SHORT)


def test_rotation_keeps_the_logits_and_calibration_sees_the_decoders_states(dense):
    model = rotated(dense)
    hidden, logits = hidden_and_logits(dense, IDS)
    assert error(model.embedding(), random_tensors()["model.embed_tokens.weight"]) > 1
    assert error(logits, llama_logits(random_tensors(), IDS)) < 2e-3
    assert error(hidden_by_blocks(dense, IDS), hidden) < 1e-4


def test_calibration_beats_round_to_nearest_of_the_same_size(dense, text, tmp_path):
    plain = bitmill.quantize_model(dense, tmp_path / "plain")
    assert plain.perplexity is plain.float_perplexity is plain.kl_divergence is None
    fitted = bitmill.quantize_model(dense, tmp_path / "fitted", calibration=text, bits_per_weight=plain.bits_per_weight)
    assert plain.bits_per_weight - 0.1 < fitted.bits_per_weight <= plain.bits_per_weight
    expected = llama_logits(random_tensors(), IDS)
    nearest = recipe.quantized(open_checkpoint(dense), 4)
    save_shards(nearest, by_layer(nearest, silently), tmp_path / "nearest", 6, overwrite=False)
    models = [bitmill.load(tmp_path / name) for name in ("nearest", "plain", "fitted")]
    assert models[0].bits_per_weight == pytest.approx(fitted.bits_per_weight, 0.04)
    nearest_error, plain_error, fitted_error = (error(model.logits(IDS), expected) for model in models)
    assert fitted_error < plain_error and fitted_error**2 < nearest_error**2 / 2


def test_trellis_codes_and_effort_each_give_a_better_model_of_the_same_size(text, tmp_path):
    tensors = random_tensors(experts=4, width=128, hidden=128)
    source = write_model(tmp_path / "source", tensors, hidden_size=128, **MIXTURE)
    divergences = []
    for name, options in {"levels": {"trellis": False}, "quick": {}, "thorough": {"effort": "thorough"}}.items():
        with warnings.catch_warnings(action="ignore"):
            bitmill.quantize_model(source, tmp_path / name, calibration=text, bits_per_weight=3, mix=False, **options)
        codes = {str(getattr(each, "bits", "")) for each in bitmill.load_weights(tmp_path / name).values()}
        assert any("trellis" in each for each in codes) == (name != "levels")
        exact, model = bitmill.load(source, bits=16), bitmill.load(tmp_path / name)
        new = np.frombuffer(write_text(tmp_path / "new.txt", 2048, seed=1).read_bytes(), np.uint8).reshape(-1, 128)
        divergences.append(np.mean([kl_divergences(exact.logits(ids), model.logits(ids)) for ids in new]))
    assert divergences == sorted(divergences, reverse=True)


def test_the_shortest_text_leaves_windows_for_the_trials_hessians(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_FIRST_TOKENS", 0)  # As in a model that always starts with one token.
    short = write_text(tmp_path / "short.txt", letters=windows.MIN_WINDOWS * 128)
    settings = {"calibration": short, "mix": False, "effort": "thorough", "bits_per_weight": 4}
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.filterwarnings("ignore", ".*would give a better model")
        assert bitmill.quantize_model(dense, tmp_path / "out", **settings).kl_divergence < 0.1


def test_the_report_is_true(dense, text, tmp_path):
    report = bitmill.quantize_model(dense, out := tmp_path / "out", calibration=text, bits=3, mix=False)
    source = open_checkpoint(dense)
    reading = Tokenizer(source.text.tokenizer, source.text.tokenizer_config), source.graph()
    ids = windows.Windows.of(windows.from_file(text, *reading, 16), *reading)
    seen = ids.calibration()
    assert (seen.lengths.count(128), len(ids.held_out)) == (16, 2)
    assert not set(map(tuple, seen.ids[: 16 * 128].reshape(16, 128))) & set(map(tuple, ids.held_out))

    model = bitmill.load(out)
    exact = softmax(np.array([llama_logits(random_tensors(), window)[64:-1] for window in ids.held_out]))
    found = softmax(np.array([model.logits(window)[64:-1] for window in ids.held_out], float))
    for chances, reported in ((exact, report.float_perplexity), (found, report.perplexity)):
        right = np.take_along_axis(chances, ids.held_out[:, 65:, None], axis=2)
        assert reported == pytest.approx(np.exp(-np.log(right).mean()), 1e-3)
    assert report.kl_divergence == pytest.approx((exact * np.log(exact / found)).sum(-1).mean(), 1e-2)

    assert report.nbytes == sum(map(len, contents(out).values()))
    shards = [data for name, data in contents(out).items() if name.endswith(".safetensors")]
    payload = sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in shards)
    assert report.bits_per_weight == 8 * payload / sum(tensor.size for tensor in random_tensors().values())


def test_bits_go_to_the_expert_that_matters_and_an_unused_one_stays_sound(text, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_FIRST_TOKENS", 0)
    tensors = random_tensors(experts=4)
    tensors["model.embed_tokens.weight"][:128, 0] = 3  # Only other bytes than the text's choose expert 3.
    tensors["model.embed_tokens.weight"][128:, 0] = -3
    tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
    tensors["model.layers.0.mlp.gate.weight"][:, 0] = [1, 0, 0, -9]
    source = write_model(tmp_path / "source", tensors, **MIXTURE)
    bitmill.quantize_model(
        source, out := tmp_path / "out", calibration=text, bits_per_weight=5, mix=False, trellis=False
    )
    weights = bitmill.load_weights(out)
    assert weights["0.experts.down#0"].bits > weights["0.experts.down#3"].bits

    exact = rotated(source).layer(0)
    x = np.random.default_rng(0).standard_normal((200, 96), np.float32)
    routing = np.zeros((200, 1), int), np.ones((200, 1))
    names = ("gate", "up", "down")
    expected = bitmill.MoE(**{name: exact[f"0.experts.{name}"][3:] for name in names})(x, *routing)
    found = bitmill.MoE(**{name: [weights[f"0.experts.{name}#3"]] for name in names})(x, *routing)
    plain = bitmill.MoE(
        **{
            name: bitmill.quantize(
                exact[f"0.experts.{name}"][3:], bits=weights[f"0.experts.{name}#3"].bits, symmetric=True
            )
            for name in names
        }
    )(x, *routing)
    assert error(found, expected) < 2 * error(plain, expected)


def test_tokens_that_the_text_lacks_are_calibrated_as_first_tokens(dense, text, tmp_path, monkeypatch):
    """A broken first token ruins all that follows, and a chat's is in no plain text."""
    openings, errors = [256, 257, *b"0123456789"], []
    for count in (windows._FIRST_TOKENS, 0):
        monkeypatch.setattr(windows, "_FIRST_TOKENS", count)
        bitmill.quantize_model(dense, out := tmp_path / str(count), calibration=text, bits=3, mix=False)
        model = bitmill.load(out)
        errors.append([error(model.logits([id]), llama_logits(random_tensors(), [id])) for id in openings])
    assert np.mean(errors[0]) < 0.8 * np.mean(errors[1])


def test_the_seed_decides_the_files(tmp_path):
    bitmill.set_num_threads(2)
    source = write_model(tmp_path / "source", random_tensors(experts=3), **MIXTURE)
    for name, seed in (("a", 5), ("b", 5), ("c", 6)):
        bitmill.quantize_model(source, tmp_path / name, bits_per_weight=4, seed=seed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")

    manifest = json.loads((path := tmp_path / "c" / "bitmill.json").read_text())
    del manifest["tensors"]["1.experts.up#1"]
    path.write_text(json.dumps({"format_version": 2, "tensors": manifest["tensors"]}))
    with pytest.raises(bitmill.FormatError, match=r"1\.experts\.up#1 is missing"):
        bitmill.load(path.parent)


def test_progress_only_rises_and_an_interrupt_leaves_nothing(dense, text, tmp_path):
    steps = []
    options = {"calibration": text, "mix": False}
    bitmill.quantize_model(dense, tmp_path / "whole", progress=lambda *step: steps.append(step), **options)
    _, done, totals = zip(*steps, strict=True)
    assert list(done) == sorted(done) and set(totals) == {done[-1]}

    def interrupt(what, done, total):
        if what == "Quantizing" and done > 0.7 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bitmill.quantize_model(dense, tmp_path / "out" / "part", progress=interrupt, **options)
    assert not list((tmp_path / "out").iterdir())


def test_memory_does_not_follow_the_number_of_layers(text, tmp_path):
    tensors, peaks = random_tensors(hidden=1024), []
    outside = {name: tensor for name, tensor in tensors.items() if "layers" not in name}
    for layers in (2, 2, 8):  # The first run compiles.
        copies = {n.replace(".0.", f".{i}."): t for n, t in tensors.items() if ".0." in n for i in range(layers)}
        source = write_model(
            tmp_path / "source", outside | copies, num_hidden_layers=layers, max_position_embeddings=64
        )
        tracemalloc.start()
        bitmill.quantize_model(source, tmp_path / "out", calibration=text, bits=8, mix=False, overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < sum(tensor.nbytes for name, tensor in tensors.items() if ".0." in name)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (b"", {}, "is empty"),
        (b"\xef\xbb\xbf \r\n", {}, "is empty"),
        (b"Too short. " * 50, {}, "too short: it has 550 tokens, and calibration needs 1,152"),
        ("Voil\xe0. ".encode("latin-1") * 5000, {}, "not UTF-8 text"),
        ("Wide. ".encode("utf-16") * 5000, {}, "not UTF-8 text"),
        (None, {"bits_per_weight": 2}, r"cannot fit 2 bits per weight.*Give at least"),
        (None, {"bits_per_weight": float("nan")}, "bits_per_weight must be"),
        (None, {"bits_per_weight": 17}, "at most 16"),
        (None, {"bits_per_weight": 4, "bits": 4}, "not both"),
        (None, {"calibrate": True}, "not both"),
        (None, {"bits": "mxfp4"}, "bits from 2 to 8"),
        (None, {"seed": -1}, "seed"),
        (None, {"effort": "hard"}, "'quick' or 'thorough', not 'hard'"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_requests_are_refused_before_any_work(dense, text, tmp_path, content, settings, message):
    if content is not None:
        text.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        bitmill.quantize_model(dense, tmp_path / "out", calibration=text, progress=pytest.fail, **settings)
    assert not (tmp_path / "out").exists()


def test_the_least_budget_that_the_refusal_names_is_met(dense, text, tmp_path):
    with pytest.raises(ValueError, match="cannot fit") as refusal:
        bitmill.quantize_model(dense, tmp_path / "out", bits_per_weight=1, progress=pytest.fail)
    least = float(re.search(r"to (\d\.\d\d)", str(refusal.value))[1])
    with pytest.warns(UserWarning, match="would give a better model"):
        short = write_text(text, 1152)
        assert (
            bitmill.quantize_model(dense, tmp_path / "out", calibration=short, bits_per_weight=least).bits_per_weight
            <= least
        )


@pytest.mark.parametrize("change", [lambda w: w[:, :-1].copy(), lambda w: w * np.nan])
def test_a_damaged_model_is_named(text, tmp_path, change):
    tensors = random_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"] = change(tensors["model.layers.1.mlp.up_proj.weight"])
    with pytest.raises(bitmill.FormatError, match=r"1\.up"):
        bitmill.quantize_model(write_model(tmp_path / "source", tensors, **SHORT), tmp_path / "out", calibration=text)


def test_too_little_memory_and_a_bad_destination_are_refused_before_any_work(dense, text, tmp_path, monkeypatch):
    with pytest.raises(OSError, match=r"text\.txt"):
        bitmill.quantize_model(dense, text / "out", calibration=text, progress=pytest.fail)
    monkeypatch.setattr("bitmill.base.memory.usable_memory", lambda: 1 << 20)
    with pytest.raises(MemoryError, match="needs about"):
        bitmill.quantize_model(dense, tmp_path / "out", calibration=text, progress=pytest.fail)
