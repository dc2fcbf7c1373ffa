"""`load_encoder` and `bitmill embed`, on tiny random models."""

import json
import pickle

import numpy as np
import pytest
from calibrating import write_text
from commands import bitmill as command
from encoders import END, START, rows_of, write_encoder
from families import ENCODER_IDS, ENCODERS, RECORDED, read_golden, seeded_tensor, write_case
from safetensors.numpy import load_file, save_file
from support import error, same_bits

import bitmill
from bitmill.engine.batch import ScheduledTokens

TEXTS = ["", "a", "The rain in the shed", "Żółć 😀 " * 9, "long " * 300, "<|im_end|> is only text"]


@pytest.mark.parametrize("case", ENCODERS)
def test_golden_hidden_states_and_scores(case, tmp_path):
    golden = read_golden(case)
    second_text = 40 if case == "bert" else None
    embedder, ranker = (
        bitmill.load_encoder(write_encoder(tmp_path / str(ranks), case, ranks), bits=16) for ranks in (False, True)
    )
    # Gemma normalizes what attention gives, so its 16-bit rounding shows in full. A float16 cache is off by 4.7e-4.
    bound = 4.7e-4 if case == "embeddinggemma" else 2e-4
    hidden = rows_of(embedder, ENCODER_IDS, second_text)[RECORDED[0].ravel(), ::4]
    assert error(hidden, np.array(golden["hidden"])) < bound
    if "score" in golden:
        request = ranker.loaded.ranking_request("", [], False)
        chunk = ScheduledTokens(request.decoder.sequence(), list(ENCODER_IDS), len(ENCODER_IDS), second_text)
        assert request.pool(request.decoder.hidden_states([chunk]))[0] == pytest.approx(golden["score"], abs=1e-3)


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda rows: rows.mean(0)),
        (
            {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
            lambda rows: np.append(rows[0], rows.max(0)),
        ),
        ({"pooling_mode": "lasttoken"}, lambda rows: rows[-1]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda rows: rows.sum(0) / len(rows) ** 0.5),
        ({"pooling_mode": ["weightedmean"]}, lambda rows: np.average(rows, 0, np.arange(len(rows)) + 1)),
    ],
)
@pytest.mark.parametrize("case", ["bert", "qwen3"])
def test_pooling_and_cutting_follow_the_files(case, pooling, expected, tmp_path):
    encoder = bitmill.load_encoder(write_encoder(tmp_path, case, pooling=pooling, modules=(), max_seq_length=20))
    found = encoder.embed(TEXTS, truncate=True)
    assert found.dtype == np.float32
    for vector, text in zip(found, TEXTS, strict=True):
        assert error(vector, expected(rows_of(encoder, [START, *text.encode()[:18], END]).astype(float))) < 1e-6


def test_normalizing_lowercasing_and_prompts(tmp_path):
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    encoder = bitmill.load_encoder(
        write_encoder(tmp_path, pooling=pooling, do_lower_case=True, prompts={"query": "Q: "})
    )
    mean = rows_of(encoder, [START, *b"q: rain", END])[4:].mean(0)
    assert error(encoder.embed(["RAIN"], prompt_name="query")[0], mean / np.linalg.norm(mean)) < 1e-6
    with pytest.raises(ValueError, match=r"no prompt 'document'.*query"):
        encoder.embed(["rain"], prompt_name="document")


@pytest.mark.parametrize("case", [*ENCODERS, "qwen3_next"])
def test_a_vector_does_not_depend_on_its_company(case, tmp_path):
    encoder = bitmill.load_encoder(write_encoder(tmp_path, case))
    alone = np.concatenate([encoder.embed([text]) for text in TEXTS])
    bitmill.set_num_threads(3)
    assert same_bits(pickle.loads(pickle.dumps(encoder)).embed(TEXTS * 20), np.tile(alone, (20, 1)))
    assert encoder.embed([]).shape == (0, 96)


@pytest.mark.parametrize(("case", "between", "room"), [("bert", [END], 197), ("xlm-roberta", [END, END], 194)])
def test_a_pair_is_cut_at_its_longer_text(case, between, room, tmp_path):
    encoder = bitmill.load_encoder(write_encoder(tmp_path, case, ranks=True))
    for given, kept in (
        ((5, 9), (5, 9)),
        ((5, 999), (5, room - 5)),
        ((999, 0), (room, 0)),
        ((300, 400), (room // 2, -(-room // 2))),
    ):
        head = [START, *b"q" * kept[0], *between]
        expected = rows_of(encoder, [*head, *b"d" * kept[1], END], len(head) if case == "bert" else None)[0]
        assert same_bits(encoder.rank("q" * given[0], ["d" * given[1]], truncate=True), expected)


def test_qwen3_reranker_scores_by_the_odds_of_yes(tmp_path):
    golden = read_golden("qwen3")
    golden["config"]["max_position_embeddings"] = 512
    folder = write_case(tmp_path / "Qwen3-Reranker-tiny", golden)
    description = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    words = {0: "yes", 1: "no"}
    description["model"]["vocab"] = {words.get(id, token): id for token, id in description["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    model = bitmill.load(folder, bits=16)
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        "<Query>: rain\n<Document>: It pours.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    yes, no = model.logits(model.encode(prompt))[-1, :2]
    assert bitmill.load_encoder(folder, bits=16).rank("rain", ["It pours."]) == pytest.approx([yes - no], abs=2e-3)


def test_nomics_mixture_of_equal_experts_is_its_plain_mlp(tmp_path):
    """Its code is not in transformers. With both of two experts chosen, their weights add up to one."""

    def hidden(name, mlp, **config):
        golden = read_golden("nomic_bert")
        golden["config"] |= {"hidden_act": "gelu", **config}
        golden["shapes"] = {name: shape for name, shape in golden["shapes"].items() if ".mlp." not in name}
        file = write_case(tmp_path / name, golden) / "model.safetensors"
        mlps = {f"encoder.layers.{layer}.mlp.{name}": each for layer in range(2) for name, each in mlp.items()}
        save_file(load_file(file) | mlps, file)
        return rows_of(bitmill.load_encoder(tmp_path / name, bits=16), ENCODER_IDS)

    up, down, router = (seeded_tensor(name, (rows, 96)) for name, rows in (("up", 64), ("down", 64), ("router", 2)))
    bias = seeded_tensor("bias", (96,))
    plain = {"fc1.weight": up, "fc2.weight": down.T.copy(), "fc2.bias": bias}
    mixed = {"experts.mlp.w1": np.tile(up, (2, 1)), "experts.mlp.w2": np.tile(down, (2, 1)), "experts.bias": bias}
    mixture = hidden("mixed", mixed | {"router.layer.weight": router}, num_experts=2, moe_top_k=2)
    assert error(mixture, hidden("plain", plain)) < 2e-4


def test_wrong_uses_say_what_to_do(tmp_path):
    embedder, ranker = (
        bitmill.load_encoder(write_encoder(tmp_path / str(ranks), ranks=ranks)) for ranks in (False, True)
    )
    for use, kind, message in [
        (lambda: embedder.embed("one text"), TypeError, "Put a single text in a list"),
        (lambda: embedder.embed(["a", None]), TypeError, r"texts\[1\]"),
        (lambda: embedder.rank("q", ["d"]), ValueError, "Use embed"),
        (lambda: ranker.embed(["a"]), ValueError, "Use rank"),
        (lambda: bitmill.load(tmp_path / "False"), ValueError, "load_encoder"),
        (lambda: bitmill.quantize_model(tmp_path / "False", tmp_path / "out", calibrate=True), ValueError, "Give one"),
    ]:
        with pytest.raises(kind, match=message):
            use()
    dense = write_encoder(tmp_path / "dense", pooling={"pooling_mode": "mean"}, modules=["LSTM"])
    with pytest.raises(bitmill.FormatError, match="the module LSTM"):
        bitmill.load_encoder(dense)


@pytest.mark.parametrize("case", ["mpnet", "qwen3"])
def test_quantizing_keeps_the_vectors_and_how_they_are_made(case, tmp_path):
    source = write_encoder(tmp_path / "source", case, pooling={"pooling_mode": "cls"}, max_seq_length=20)
    expected = bitmill.load_encoder(source, bits=16).embed(TEXTS)
    bitmill.quantize_model(source, tmp_path / "rounded", bits=8)
    with pytest.warns(UserWarning, match="calibrated without"):
        text = write_text(tmp_path / "text.txt")
        bitmill.quantize_model(source, tmp_path / "fitted", calibration=text, bits_per_weight=12)
    for name in ("rounded", "fitted"):
        assert (bitmill.load_encoder(tmp_path / name).embed(TEXTS) * expected).sum(1).min() > 0.998


def test_a_model_whose_states_were_rotated_does_not_embed(tmp_path):
    source = write_case(tmp_path / "source", read_golden("qwen3"))
    bitmill.quantize_model(source, tmp_path / "out", calibration=write_text(tmp_path / "text.txt"), bits=4)
    with pytest.raises(ValueError, match="float model"):
        bitmill.load_encoder(tmp_path / "out")


def test_the_command(tmp_path):
    folder = write_encoder(tmp_path / "model")
    expected = bitmill.load_encoder(folder).embed(["a b", "", "é"])
    (tmp_path / "lines.txt").write_bytes("\ufeffa b\r\n\r\né\r\n".encode())
    for done in (command("embed", folder, "a b", "", "é"), command("embed", folder, stdin="a b\n\né")):
        assert same_bits(np.array(list(map(json.loads, done.stdout.splitlines())), np.float32), expected)
    command("embed", folder, "--file", tmp_path / "lines.txt", "-o", tmp_path / "out.npy")
    assert same_bits(np.load(tmp_path / "out.npy"), expected)
    ranker = write_encoder(tmp_path / "ranker", ranks=True)
    printed = command("embed", ranker, "--query", "q", "d").stdout
    assert np.float32(json.loads(printed)) == bitmill.load_encoder(ranker).rank("q", ["d"])[0]


def test_a_long_text_is_the_mean_of_its_windows(tmp_path):
    folder = write_encoder(tmp_path, pooling={"pooling_mode": "mean"}, modules=(), max_seq_length=20)
    encoder, text = bitmill.load_encoder(folder), "The rain in the shed fell all night. " * 7
    windows = [text.encode()[first : first + 18] for first in range(0, len(text), 18)]
    means = [rows_of(encoder, [START, *window, END]).astype(float).mean(0) for window in windows]
    assert error(encoder.embed([text])[0], np.average(means, 0, list(map(len, windows)))) < 1e-6


def test_a_long_document_is_ranked_by_its_best_window(tmp_path):
    encoder = bitmill.load_encoder(write_encoder(tmp_path, ranks=True))
    document = "".join(letter * 100 for letter in "abcdefg")
    windows = [document[first : first + 196] for first in (0, 147, 294, 441, 504)]  # They share a quarter.
    assert encoder.rank("q", [document])[0] == encoder.rank("q", windows).max() != encoder.rank("q", windows).min()
