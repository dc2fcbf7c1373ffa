"""`bitmill.compare`, and its command."""

import json

import numpy as np
import pytest
from commands import bitmill as command
from tiny_model import llama_logits, random_tensors, read_tensors, write_model

import bitmill
from bitmill.calibration.data import seed_prompts
from bitmill.engine.evaluation import prompts
from bitmill.engine.evaluation.divergence import kl_divergences
from bitmill.engine.rounding import sample_text

TEXT = "".join(f"Line {number} of a text. " for number in range(60))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("compare") / "source", max_position_embeddings=1024)


def test_divergence_has_its_direction():
    p, q = np.array([[0.9, 0.1]]), np.array([[0.5, 0.5]])
    assert kl_divergences(np.log(p) + 3, np.log(q)) == pytest.approx((p * np.log(p / q)).sum())


def test_figures_on_a_text_are_those_of_float64(source, tmp_path):
    tensors = random_tensors()
    tensors["model.norm.weight"] = tensors["model.norm.weight"][::-1].copy()
    other = write_model(tmp_path / "other", tensors, max_position_embeddings=1024)
    found = bitmill.compare(*(bitmill.load(each, bits=16) for each in (other, source)), TEXT, windows=1)

    ids = np.array(list(TEXT.encode()[:511]))
    p, q = (np.exp(llama_logits(read_tensors(each), ids)[256:]) for each in (source, other))
    p, q = (each / each.sum(axis=1, keepdims=True) for each in (p, q))
    expected = (p * np.log(p / q)).sum(axis=1)
    assert found.tokens == len(expected)
    figures = [expected.mean(), *np.percentile(expected, [50, 99])]
    assert [found.mean, found.median, found.percentile_99] == pytest.approx(figures, 0.01)
    assert found.same_top_token == pytest.approx(np.mean(p.argmax(1) == q.argmax(1)), abs=0.01)


def test_answers_rank_widths_and_a_model_is_at_no_distance_from_itself(source):
    reference = bitmill.load(source, bits=16)
    same, wide, narrow = (bitmill.compare(bitmill.load(source, bits=bits), reference) for bits in (16, 8, 4))
    assert (same.percentile_99, same.same_top_token) == (0, 1)
    assert 0 < wide.mean < narrow.mean / 10
    assert list(narrow.by_kind) == list(prompts.PROMPTS)
    assert narrow.tokens == sum(each.tokens for each in narrow.by_kind.values())


def test_the_command_takes_a_gguf_file_and_refuses_another_vocabulary(source, tmp_path):
    bitmill.quantize_model(source, file := tmp_path / "a.gguf", bits=8)
    (text := tmp_path / "text.txt").write_text(TEXT)
    found = json.loads(command("compare", file, "--against", source, "--text", text, "--json").stdout)
    assert found["tokens"] == 2 * 255 and 0 < found["mean"] < 0.01
    assert "Same top token" in command("compare", source, "--against", file, "--text", text).stdout

    other = write_model(tmp_path / "other")
    description = json.loads((other / "tokenizer.json").read_text())
    ids = description["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(description))
    assert "different vocabularies" in command("compare", other, "--against", source).stderr


def test_nothing_that_quantizes_sees_the_prompts():
    seen = [*seed_prompts.QUESTIONS, *(each[0] for each in (*seed_prompts.TOOL_REQUESTS, *sample_text.CHATS))]
    seen += seed_prompts.FOLLOWING_QUESTIONS
    assert not {prompt for own in prompts.PROMPTS.values() for prompt in own} & set(seen)
