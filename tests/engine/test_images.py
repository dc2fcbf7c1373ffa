"""Images in prompts: each family's logits, and the promises that hold for text."""

import json
import pickle
import shutil

import numpy as np
import pytest
from calibrating import write_text
from engines import add, alone, watch
from gguf_files import write_store
from support import error, same_bits
from tiny_model import TEMPLATE, write_model, write_tokenizer
from towers import (
    CHAT,
    IMAGE_TOKENS,
    PICTURES,
    RECORDED,
    TOWERS,
    file_of,
    in_text,
    logits_after,
    picture,
    read_golden,
    url_of,
    user,
    write_gguf_pair,
    write_seeing_model,
)

import bitmill
from bitmill.base.image_input import Size
from bitmill.checkpoints.gguf.file_names import projector_for
from bitmill.checkpoints.store.hub import locate, tower_files
from bitmill.engine import batch, scheduler
from bitmill.engine.kv_cache import prompt_cache
from bitmill.engine.vision import encoding, tower_runner
from bitmill.engine.vision.tower_runner import TowerRunner

SHORT = {"max_tokens": 5, "ignore_eos": True, "logprobs": True}


@pytest.fixture
def folder(tmp_path):
    return write_seeing_model(tmp_path / "model")


@pytest.fixture
def encoded(monkeypatch):
    """Gets each crop that a tower is run on."""
    crops, encode = [], TowerRunner.encode
    monkeypatch.setattr(TowerRunner, "encode", lambda self, pixels: crops.append(pixels) or encode(self, pixels))
    return crops


@pytest.mark.parametrize("case", TOWERS)
def test_golden_logits(case, tmp_path):
    folder = write_seeing_model(tmp_path, case)
    assert error(logits_after(bitmill.load(folder, bits=16))[RECORDED], np.array(read_golden(case)["logits"])) < 1e-3


@pytest.mark.parametrize("case", ["gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_bits_depend_on_no_cut_batch_or_thread(case, tmp_path, monkeypatch):
    model = bitmill.load(write_seeing_model(tmp_path, case))
    chats = [CHAT, CHAT[:1], "No image.", [user(picture(1, 1), picture(9, 400))]]
    expected = [alone(model, chat, **SHORT) for chat in chats]
    (score,) = model.score(CHAT, [expected[0].token_ids], cache_salt="score")
    assert score.logprob == pytest.approx(sum(expected[0].logprobs), abs=1e-9)  # Decode goes on as prefill would.
    for threads, (size, cut) in enumerate([(23, 512), (512, 41)], 1):
        bitmill.set_num_threads(2 * threads - 1)
        for module, name in [(scheduler, "MAX_BATCHED_TOKENS"), (scheduler, "MAX_PREFILL_CHUNK")]:
            monkeypatch.setattr(module, name, size)
        monkeypatch.setattr(batch, "MAX_BATCHED_TOKENS", cut)
        monkeypatch.setattr(tower_runner, "MAX_BATCHED_TOKENS", size + 7)
        found = model.complete_many(chats, cache_salt=str(size), **SHORT)
        assert [each.logprobs for each in found] == [each.logprobs for each in expected]


@pytest.mark.parametrize("case", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_an_image_is_part_of_the_caches_key(case, tmp_path, encoded):
    model = bitmill.load(write_seeing_model(tmp_path, case))
    twin = PICTURES[0].copy()
    twin.putpixel((60, 40), (0, 0, 0))
    first = model.complete([user(PICTURES[0], "One?")], **SHORT)
    again, other = ([user(image, "Another question?")] for image in (PICTURES[0].copy(), twin))
    second = model.complete(again, **SHORT)
    assert second.cached_tokens >= first.prompt_tokens - 20 and len(encoded) == 1
    third = model.complete(other, **SHORT)
    assert third.cached_tokens < 12 and len(encoded) == 2
    assert (second.logprobs, third.logprobs) == tuple(alone(model, chat, **SHORT).logprobs for chat in (again, other))
    assert second.logprobs != third.logprobs
    encoded.clear()
    model.complete([user("Elsewhere in a prompt:", twin)], **SHORT)
    assert not encoded
    assert not model.complete(again, cache_salt="another party", **SHORT).cached_tokens and len(encoded) == 1


def test_prompts_on_disk_tell_images_and_towers_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_cache, "folder", lambda: tmp_path / "prompts")
    folder = write_seeing_model(tmp_path, "gemma3")
    chats = [[user(image, "A question. " * 30)] for image in PICTURES]
    first = bitmill.load(folder, prompt_cache_gb=1)
    expected = first.complete(chats[0], **SHORT)
    prompt_cache._writer.submit(int).result()
    later = bitmill.load(folder, prompt_cache_gb=1)
    assert not later.complete(chats[1], **SHORT).cached_tokens
    found = later.complete(chats[0], **SHORT)
    assert found.cached_tokens > 300 and found.logprobs == expected.logprobs
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0]}')
    assert not bitmill.load(folder, prompt_cache_gb=1).complete(chats[0], **SHORT).cached_tokens


def test_a_tower_gives_way_to_answers_and_stops_when_cancelled(folder, monkeypatch):
    monkeypatch.setattr(tower_runner, "MAX_BATCHED_TOKENS", 1)  # Thousands of slices.
    model = bitmill.load(folder, draft=None)
    seeing = add(model, [user(picture(80, 80))], **SHORT)
    writing = add(model, "Hi", **SHORT)
    monkeypatch.setattr(encoding.time, "perf_counter", iter(range(10**9)).__next__)
    steps = watch(model)
    model.engine.wait_for(writing)
    assert len(steps) == 5 and not seeing.computed_tokens
    encoder = model.engine._runners[model.loaded]._crop_encoder
    assert encoder._in_flight
    model.engine.abort(seeing)
    assert not encoder._in_flight and not model.engine.has_work


def test_a_tower_that_fails_fails_only_its_request(folder, monkeypatch):
    model = bitmill.load(folder)
    monkeypatch.setattr(tower_runner, "Patches", lambda *_: 1 / 0)
    seeing, writing = add(model, CHAT, **SHORT), add(model, "Hi", **SHORT)
    model.engine.run_until(lambda: seeing.is_done and writing.is_done)
    assert isinstance(seeing.error, ZeroDivisionError) and writing.finish_reason == "length"


@pytest.mark.parametrize("case", ["idefics3", "gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_text_that_spells_an_image_token_stays_text(case, tmp_path):
    model = bitmill.load(write_seeing_model(tmp_path, case))
    spelt = "".join(IMAGE_TOKENS)
    plain, with_text = (model.complete([user(text, PICTURES[0], text)], max_tokens=1) for text in ("", spelt))
    assert with_text.prompt_tokens == plain.prompt_tokens + 2 * len(spelt)


def test_each_form_of_an_image_and_of_a_template(folder, tmp_path):
    model = bitmill.load(folder)
    PICTURES[0].save(path := tmp_path / "a.png")
    expected = logits_after(model, CHAT[:1])
    text = {"type": "text", "text": "What is this?"}
    parts = [{"type": "image", "image": each} for each in (path, str(path), path.read_bytes(), url_of(PICTURES[0]))]
    parts += [{"type": "image_url", "image_url": {"url": url_of(PICTURES[0])}}, {"type": "image", "path": str(path)}]
    for message in [*({"content": [part, text]} for part in parts), {"content": text["text"], "images": [path]}]:
        assert same_bits(logits_after(model, [{"role": "user"} | message]), expected)
    loop = f"{{% for p in m.content %}}{{{{ '{in_text('qwen')}' if p.type == 'image' else p.text }}}}{{% endfor %}}"
    for template in (
        TEMPLATE,
        TEMPLATE.replace("m.content", "'' + m.content"),
        TEMPLATE.replace("{{ m.content }}", loop),
    ):
        write_tokenizer(
            other := shutil.copytree(folder, tmp_path / "other", dirs_exist_ok=True), IMAGE_TOKENS, template
        )
        assert same_bits(logits_after(bitmill.load(other)), logits_after(model))


def test_refusals(folder, tmp_path):
    model = bitmill.load(folder)
    for chat, problem in [
        ([user("Look", file_of(PICTURES[0])[:300])], r"messages\[0\].content\[1\] is a damaged image"),
        ([{"role": "user", "content": [{"type": "image", "url": "https://example.com/a.png"}]}], "fetches no URL"),
        ([user(PICTURES[0]) | {"role": "system"}], "only a user's message or a tool's result"),
        ([user(*[PICTURES[0]] * 101)], "may hold 100 images"),
        ([user(*[PICTURES[0]] * 40)], "tokens in images alone"),
    ]:
        with pytest.raises(ValueError, match=problem):
            model.complete(chat)
    with pytest.raises(ValueError, match=r"content\[0\] is an image, and .*blind cannot see: it has no vision tower"):
        bitmill.load(write_model(tmp_path / "blind")).complete(CHAT)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["rope_parameters"]["rope_type"] = "yarn"
    (folder / "config.json").write_text(json.dumps(config))
    model = bitmill.load(folder)
    assert model.generate("Hi", **SHORT)
    with pytest.raises(bitmill.FormatError, match="rope_type"):
        model.complete(CHAT)


@pytest.mark.parametrize("case", ["idefics3", "gemma4", "mistral3", "qwen3_vl"])
def test_max_image_tokens(case, tmp_path):
    tower = bitmill.load(write_seeing_model(tmp_path, case), max_image_tokens=20).loaded.vision.tower()
    for shape in [(1, 1), (500, 500), (4000, 3000), (20, 9000), (9000, 1)]:
        assert 0 < sum(map(tower.tokens, tower.crop_sizes(Size(*shape)))) <= 20


def test_a_tower_loads_with_the_first_image_and_goes_with_a_pickle(folder):
    model = bitmill.load(folder)
    model.generate("Hi", **SHORT)
    assert not model.loaded.vision.nbytes
    pickled = pickle.dumps(model)
    expected = logits_after(model)
    assert model.loaded.vision.nbytes and same_bits(logits_after(bitmill.load(folder)), expected)
    shutil.rmtree(folder)
    assert same_bits(logits_after(pickle.loads(pickled)), expected)


def test_weights_that_changed_since_the_load_are_refused(folder):
    model = bitmill.load(folder)
    write_seeing_model(folder)
    with pytest.raises(bitmill.FormatError, match="has changed"):
        model.complete(CHAT)


@pytest.mark.parametrize("case", ["gemma4-large", "qwen3_vl"])
def test_a_quantized_folder_keeps_the_tower(case, tmp_path):
    folder = write_seeing_model(tmp_path / "model", case)
    for bits in (16, 4):
        bitmill.quantize_model(folder, saved := tmp_path / "saved", bits=bits, overwrite=True)
        assert same_bits(logits_after(bitmill.load(saved)), logits_after(bitmill.load(folder, bits=bits)))
    (file,) = saved.glob("vision-*")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    with pytest.raises(bitmill.FormatError, match=f"{file.name} is damaged"):
        bitmill.load(saved).complete(CHAT)


def test_calibration_rotates_the_towers_features_too(folder, tmp_path, one_thread):
    bitmill.quantize_model(folder, tmp_path / "saved", bits=8, calibration=write_text(tmp_path / "text"), mix=False)
    chat = [user(*PICTURES)]
    assert (
        error(logits_after(bitmill.load(tmp_path / "saved"), chat), logits_after(bitmill.load(folder, bits=16), chat))
        < 0.04
    )


def test_a_gguf_files_mmproj_is_found_named_or_in_ollamas_store(tmp_path, monkeypatch):
    source = write_seeing_model(tmp_path / "source", "idefics3")
    file, mmproj = write_gguf_pair(source, tmp_path / "gguf")
    expected = logits_after(bitmill.load(file, bits=16))
    assert error(expected[RECORDED], np.array(read_golden("idefics3")["logits"])) < 1e-3
    moved = mmproj.rename(tmp_path / "elsewhere.gguf")
    with pytest.raises(ValueError, match="cannot see: no mmproj file lies beside it"):
        bitmill.load(file).complete(CHAT)
    assert same_bits(logits_after(bitmill.load(file, bits=16, mmproj=moved)), expected)
    with pytest.raises(bitmill.FormatError, match="made for another model"):
        bitmill.load(write_seeing_model(tmp_path / "qwen"), mmproj=moved).complete(CHAT)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    write_store(tmp_path / "store", "seeing", model=file.read_bytes(), projector=moved.read_bytes())
    assert same_bits(logits_after(bitmill.load("ollama:seeing", bits=16)), expected)


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("a-4b-Q4_K_M.gguf", "a-4b-Q8_0.gguf mmproj-F32.gguf mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("a-4b-Q4_K_M.gguf", "mmproj-model-f16.gguf", "mmproj-model-f16.gguf"),
        ("a-4b-Q4_K_M.gguf", "b-Q4_0.gguf mmproj-b-f16.gguf mmproj-a-4b-Q8_0.gguf", "mmproj-a-4b-Q8_0.gguf"),
        ("a-4b.Q4_K_M.gguf", "a-4b.mmproj-Q8_0.gguf", "a-4b.mmproj-Q8_0.gguf"),
        ("a-4b-Q4_K_M.gguf", "b-Q4_0.gguf mmproj-F16.gguf", None),
        ("a-4b-Q4_K_M.gguf", "mmproj-other-F16.gguf", None),
    ],
)
def test_which_mmproj_goes_with_a_model(model, others, expected):
    files = [model, *others.split()]
    assert projector_for(model, files, [each for each in files if "mmproj" not in each]) == expected


def test_an_mmproj_is_downloaded_with_the_first_image_or_by_pull(hub, tmp_path):
    shutil.rmtree(hub.revisions["main"])
    _, mmproj = write_gguf_pair(write_seeing_model(tmp_path / "source", "idefics3"), hub.revisions["main"])
    model = bitmill.load("owner/tiny")
    assert mmproj.name not in hub.downloads
    with pytest.raises(ValueError, match="bitmill pull owner/tiny"):
        bitmill.load(locate("owner/tiny")).complete(CHAT)
    assert model.complete(CHAT, **SHORT).token_ids and mmproj.name in hub.downloads
    shutil.rmtree(hub.entry)
    tower_files.complete(path := locate("owner/tiny"))
    assert bitmill.load(path).loaded.description.sees
