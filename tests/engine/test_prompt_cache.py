"""Prompts that outlive the process."""

import os

import numpy as np
import pytest
from families import read_golden, write_case

import bitmill
from bitmill.engine.kv_cache import prompt_cache

PROMPT = np.random.default_rng(0).integers(250, size=700).tolist()
SETTINGS = {"max_tokens": 4, "temperature": 0, "top_logprobs": 3, "ignore_eos": True}


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_cache, "folder", lambda: tmp_path / "prompts")
    return tmp_path / "prompts"


def model_of(case, folder):
    golden = read_golden(case)
    golden["config"]["max_position_embeddings"] = 1024
    return write_case(folder / "model", golden)


def in_new_engine(folder, prompt=PROMPT, gigabytes=1, salt=None, **options):
    done = bitmill.load(folder, prompt_cache_gb=gigabytes, **options).complete(prompt, cache_salt=salt, **SETTINGS)
    prompt_cache._writer.submit(int).result()
    return done


@pytest.mark.parametrize("case", ["olmo2", "gemma2", "mistral", "qwen3_next", "lfm2", "nemotron_h", "qwen4_text"])
def test_the_bits_are_those_of_computing_afresh(case, kept, tmp_path):
    folder = model_of(case, tmp_path)
    in_new_engine(folder)
    for prompt, least in ((PROMPT, 640), ([*PROMPT, 5, 6], 640), ([*PROMPT[:600], *[7] * 99], 448)):
        again = in_new_engine(folder, prompt)
        assert again.cached_tokens >= least
        assert again == in_new_engine(folder, prompt, gigabytes=0)


def test_it_is_off_by_default_and_private(kept, tmp_path):
    folder = model_of("olmo2", tmp_path)
    bitmill.load(folder).complete(PROMPT, **SETTINGS)
    assert not kept.exists()
    in_new_engine(folder)
    if os.name == "posix":
        assert {path.stat().st_mode & 0o077 for path in (kept, *kept.iterdir())} == {0}


@pytest.mark.parametrize("change", [{"salt": "other"}, {"bits": 8}, {"kv_bits": 8}, {"kernel": "float"}])
def test_another_party_or_another_setting_finds_nothing(kept, tmp_path, change):
    in_new_engine(folder := model_of("olmo2", tmp_path))
    assert in_new_engine(folder, **change).cached_tokens == 0


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: bytes([data[0] ^ 1]) + data[1:]])
def test_a_damaged_file_is_computed_again(kept, tmp_path, damage):
    first = in_new_engine(folder := model_of("olmo2", tmp_path))
    for file in kept.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert in_new_engine(folder) == first
    assert in_new_engine(folder).cached_tokens == 640


def test_it_keeps_to_its_size(kept, tmp_path):
    folder = model_of("olmo2", tmp_path)
    for salt in "abc":
        in_new_engine(folder, gigabytes=2e-4, salt=salt)
        assert 0 < sum(file.stat().st_size for file in kept.iterdir()) <= 2e5
    assert 128 <= in_new_engine(folder, salt="c").cached_tokens < 640
