"""The cache of rounded models."""

import os
import shutil
import time

import pytest
from support import same_bits
from tiny_model import random_tensors, write_model

import bitmill
from bitmill.checkpoints import model_cache, recipe
from bitmill.engine import loading
from bitmill.jit import cache, housekeeping


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setattr(model_cache, "folder", lambda: tmp_path / "models")
    return tmp_path / "models"


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "tiny")


def logits(folder, progress=lambda *_: None):
    return loading.load_with_progress(folder, None, "auto", progress).logits(range(9))


def age(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


def test_a_second_start_rounds_nothing(folder, models, monkeypatch):
    first = logits(folder)
    monkeypatch.setattr(recipe, "quantize", None)
    assert same_bits(logits(folder), first)


def test_a_flipped_bit_in_any_file_is_repaired(folder, models):
    expected = logits(folder)
    for file in sorted(models.glob("*/*")):
        whole = file.read_bytes()
        file.write_bytes(whole[:-30] + bytes([whole[-30] ^ 1]) + whole[-29:])
        assert same_bits(logits(folder), expected)
        assert file.read_bytes() == whole


@pytest.mark.skipif(os.name == "nt", reason="Python gives no time of change there")
def test_new_weights_of_the_same_size_and_date_replace_the_old(folder, models):
    first, status = logits(folder), (folder / "model.safetensors").stat()
    write_model(folder, {name: array * 2 for name, array in random_tensors().items()})
    os.utime(folder / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not same_bits(logits(folder), first)
    assert len(list(models.iterdir())) == 1


def test_the_key_covers_all_of_the_code(tmp_path, monkeypatch):
    copy = shutil.copytree(bitmill.__path__[0], tmp_path / "bitmill")
    monkeypatch.setattr(model_cache, "__file__", str(copy / "checkpoints" / "model_cache.py"))
    before = model_cache._code.__wrapped__()
    (copy / "quant" / "fp4.py").write_text("")
    assert model_cache._code.__wrapped__() != before


@pytest.mark.parametrize("when", ["Quantizing", "Loading"])
@pytest.mark.parametrize("other", ["starts too", "empties the cache"])
def test_what_another_process_does_meanwhile(folder, models, when, other):
    meanwhile = [lambda: logits(folder) if other == "starts too" else shutil.rmtree(models)]
    found = logits(folder, lambda what, *_: what == when and meanwhile and meanwhile.pop()())
    assert not meanwhile
    assert same_bits(found, logits(folder))
    assert len(list(models.iterdir())) == 1


def test_a_cache_that_cannot_be_written_costs_only_time(folder, monkeypatch):
    expected = logits(folder)
    monkeypatch.setattr(model_cache, "folder", lambda: folder / "config.json" / "models")
    assert same_bits(logits(folder), expected)


def test_the_least_recently_used_model_makes_room(models, tmp_path, monkeypatch):
    folders, entries = [write_model(tmp_path / name) for name in "abc"], []
    for folder in folders[:2]:
        logits(folder)
        entries += set(models.iterdir()) - set(entries)
        age(entries[-1], 3 - len(entries))
    each = sum(file.stat().st_size for file in entries[0].iterdir())
    monkeypatch.setenv("BITMILL_CACHE_GB", f"{2.5 * each / 1e9:.9f}")
    logits(folders[0])
    logits(folders[2])
    assert ([entry.exists() for entry in entries], len(list(models.iterdir()))) == ([True, False], 2)
    monkeypatch.setenv("BITMILL_CACHE_GB", "lots")
    with pytest.raises(ValueError, match="BITMILL_CACHE_GB is 'lots'"):
        logits(folders[1])


def test_only_our_own_leftovers_are_cleared(folder, models):
    entry = models / f"4-bit-{'a' * 12}-{'b' * 12}"
    killed, busy = housekeeping.partial_beside(entry), housekeeping.partial_beside(entry)
    for path, days in ((entry, 31), (killed, 1), (busy, 0), (models / "my-own-model", 999)):
        path.mkdir(parents=True)
        age(path, days)
    logits(folder)
    assert [path.exists() for path in (entry, killed, busy, models / "my-own-model")] == [False, False, True, True]


def test_kernels_that_go_unused_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("BITMILL_CACHE_DIR", str(tmp_path))
    for key in "ab":
        cache.write(key * 64, b"code")
        age(cache.folder() / (key * 64), 31)
    cache.read("a" * 64)
    cache._prune_once.cache_clear()
    cache.write("c" * 64, b"code")
    assert sorted(path.name[0] for path in cache.folder().iterdir()) == ["a", "c"]
