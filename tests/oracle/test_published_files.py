"""Files as other libraries write them, against those libraries."""

import base64
import json
import os
import shutil

import numpy as np
import pytest
import tiktoken
import torch
from families import IDS, read_golden, write_case
from record_keys import recorded
from safetensors.torch import load_file, save_file
from support import same_bits
from test_encoders import TEXTS
from tiny_model import byte_tokens, write_model

import bitmill
from bitmill.checkpoints.store.hub import locate
from bitmill.models.transformers_keys import RECORD
from bitmill.text.tokenizers.ranks import KIMI_WORDS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_record_has_every_key_that_transformers_reads():
    kept, now = json.loads(RECORD.read_text(encoding="utf-8")), recorded()
    if kept["version"] != now["version"]:
        pytest.skip("The record is of another version, and later files are refused for any key that is unknown.")
    assert kept == now


@pytest.mark.parametrize("as_archive", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorchs_own_file(as_archive, dtype, tmp_path):
    folder = write_case(tmp_path, read_golden("qwen2"))
    tensors = {name: each.to(dtype) for name, each in load_file(folder / "model.safetensors").items()}
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    expected = bitmill.load(folder, bits=16).logits(IDS)
    (folder / "model.safetensors").unlink()
    views = {name: torch.cat([each.t(), each.t()])[len(each.t()) :].t() for name, each in tensors.items()}
    torch.save(views, folder / "pytorch_model.bin", _use_new_zipfile_serialization=as_archive)
    assert same_bits(bitmill.load(folder, bits=16).logits(IDS), expected)


@pytest.mark.parametrize("as_archive", [True, False])
def test_a_pickle_runs_nothing(as_archive, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (write_model(tmp_path) / "model.safetensors").unlink()
    torch.save({"a": MakesFolder()}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=as_archive)
    with pytest.raises(bitmill.FormatError, match="runs no code"):
        bitmill.load(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("kind", ["tekken", "tiktoken"])
def test_ranked_vocabularies_against_tiktoken(kind, tmp_path):
    """SmolLM2's tokens serve as the ranks."""
    folder = shutil.copytree(locate(SMOL), tmp_path / "model", ignore=shutil.ignore_patterns("*token*", "onnx"))
    vocabulary = json.loads((locate(SMOL) / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    bytes_of = {character: byte for byte, character in enumerate(byte_tokens())}
    longer = [bytes(map(bytes_of.get, token)) for token in list(vocabulary)[17:30_000] if len(token) > 1]
    ranked = [*(bytes([byte]) for byte in range(256)), *longer]
    spelt = [base64.b64encode(each).decode() for each in ranked]
    pattern, first = (r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+", 100) if kind == "tekken" else (KIMI_WORDS, 0)
    if kind == "tekken":
        config = {"pattern": pattern, "default_vocab_size": len(ranked) + first, "default_num_special_tokens": first}
        described = {"config": config, "vocab": [{"token_bytes": each} for each in spelt]}
        (folder / "tekken.json").write_text(json.dumps(described))
    else:
        (folder / "tiktoken.model").write_text("".join(f"{each} {rank}\n" for rank, each in enumerate(spelt)))
        settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": {}}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ranks = {token: rank for rank, token in enumerate(ranked)}
    theirs = tiktoken.Encoding(kind, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    model = bitmill.load(folder)
    for text in TEXTS:
        expected = (np.array(theirs.encode(text), int) + first).tolist()
        assert model.encode(text)[bool(first) :] == expected
        assert model.decode(expected) == text
