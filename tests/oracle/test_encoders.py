"""Real encoders against sentence-transformers."""

import argparse
import inspect
import shutil
from pathlib import Path

import manual
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense
from test_converter import convert

import bitmill
from bitmill.checkpoints.store.hub import locate

PARAGRAPHS = (Path(__file__).parents[2] / "docs/kernels.md").read_text(encoding="utf-8").split("\n\n")[:12]
SHORT_TEXTS = [
    *("", " ", "a", "42", "THE QUICK BROWN FOX!!!", "query: how tall is the Eiffel Tower?", "tabs\tand\r\nlines  "),
    *("Der Zug nach München fällt heute aus.", "Где находится ближайшая аптека?", "今日は雨が降っています。"),
    *("القهوة جاهزة الآن", "नमस्ते दुनिया", "naïve café 🙂🙂", "https://example.org/a?b=c&d=%20"),
]
TEXTS = [*SHORT_TEXTS, inspect.getsource(argparse.HelpFormatter), *PARAGRAPHS]
EMBEDDERS = [
    *(f"sentence-transformers/{name}" for name in ("all-MiniLM-L6-v2", "all-mpnet-base-v2")),
    *("intfloat/e5-small-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
]


def cosines(a, b):
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings(name):
    found = bitmill.load_encoder(name).embed(TEXTS, truncate=True)
    expected = SentenceTransformer(str(locate(name))).encode(TEXTS)
    assert cosines(found, expected).min() > 0.995
    assert np.linalg.norm(found, axis=1) == pytest.approx(np.linalg.norm(expected, axis=1), 0.02)


@pytest.mark.parametrize("name", [EMBEDDERS[0], EMBEDDERS[3]])
def test_through_llama_cpps_converter(name, tmp_path):
    """One has a vocabulary of word pieces, and the other of unigrams."""
    convert(folder := shutil.copytree(locate(name), tmp_path / "model"))
    found = bitmill.load_encoder(folder / "model.gguf", bits=16).embed(SHORT_TEXTS)
    expected = bitmill.load_encoder(name, bits=16).embed(SHORT_TEXTS)
    assert cosines(found, expected).min() > 0.9999


def test_ranking():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "How many people live in Berlin?"
    documents = [
        "Berlin had a population of 3.7 million registered inhabitants in 2021.",
        "Berlin is well known for its museums.",
        "About two million people live in Paris.",
        "The number of people in the Berlin area has grown since 2000. " * 80,
        "Bread is made from flour and water.",
        "Germany has some 84 million people, and its capital is Berlin.",
    ]
    found = bitmill.load_encoder(name).rank(query, documents, truncate=True)
    expected = CrossEncoder(str(locate(name))).predict([(query, document) for document in documents])
    assert found.argsort().tolist() == expected.argsort().tolist()
    assert found == pytest.approx(expected, abs=0.15)


def test_the_manuals_example():
    manual.run(*manual.examples("docs/encoders.md"))


@pytest.mark.parametrize("name", ["answerdotai/ModernBERT-base", "FacebookAI/roberta-base"])
def test_encoders_without_sentence_files_take_the_mean(name):
    texts = [*SHORT_TEXTS, inspect.getsource(argparse.HelpFormatter)[:900]]  # Longer than ModernBERT's window.
    found = bitmill.load_encoder(name, bits=16).embed(texts)
    assert cosines(found, SentenceTransformer(str(locate(name))).encode(texts, batch_size=1)).min() > 0.9999


def test_dense_modules(tmp_path):
    """As EmbeddingGemma has them."""
    torch.manual_seed(0)
    body, pooling, normalize = SentenceTransformer(str(locate(EMBEDDERS[0])))
    dense = [Dense(*sizes, activation_function=torch.nn.Identity()) for sizes in ((384, 512, False), (512, 96, True))]
    (theirs := SentenceTransformer(modules=[body, pooling, *dense, normalize])).save(str(tmp_path))
    assert bitmill.load_encoder(tmp_path, bits=16).embed(SHORT_TEXTS) == pytest.approx(
        theirs.encode(SHORT_TEXTS), abs=1e-3
    )
