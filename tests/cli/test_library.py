"""`pull`, `list`, `rm` and `info`, over a hub on loopback."""

import json
import os
import re
from pathlib import Path

import pytest
from calibrating import write_text
from drafters import write_assistant
from encoders import write_encoder
from families import read_golden, write_case
from local_hub import only_gguf
from tiny_model import random_tensors, write_model
from typer.testing import CliRunner

import bitmill
from bitmill.checkpoints.gguf.file_names import most_sensible
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.checkpoints.store import prompts
from bitmill.cli import terminal
from bitmill.cli.app import app
from bitmill.cli.bench import estimate
from bitmill.cli.bench.estimate import Work
from bitmill.engine.kv_cache import prompt_cache

GB = 10**9


@pytest.fixture(autouse=True)
def own_machine(tmp_path, monkeypatch):
    """With 10 GB of memory, and no models. Kernels stay where they are."""
    monkeypatch.setattr("bitmill.checkpoints.store.model_cache.folder", lambda: tmp_path / "models")
    monkeypatch.setattr("bitmill.checkpoints.store.calibrations.folder", lambda: tmp_path / "calibrations")
    monkeypatch.setattr("bitmill.base.cgroups.memory_limit", lambda: 10 * GB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 10 * GB, "available": 10 * GB}))
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Disk", (), {"free": 500 * GB}))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))


def command(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, prog_name="bitmill", **options)


def listed():
    return {each["name"]: each for each in json.loads(command("list", "--json").stdout)}


def bytes_under(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def test_a_model_is_pulled_listed_and_removed(hub, tmp_path):
    assert "no models" in command("list").stderr
    pulled = command("pull", "owner/tiny")
    assert "Downloading owner/tiny: 693 KB." in pulled.stderr and "fits the 10 GB" in pulled.stderr
    hub.requests = 0
    assert command("pull", "owner/tiny").output == pulled.stdout and hub.requests == 0
    bitmill.load("owner/tiny")
    (found,) = listed().values()
    assert (found["name"], found["is_whole"]) == ("owner/tiny", True)
    assert found["downloaded_bytes"] == bytes_under(hub.revisions["main"])
    assert found["cached_bytes"] == bytes_under(tmp_path / "models") > 0

    assert str(hub.entry) in command("rm", "owner/tiny", "--dry-run").stderr
    with pytest.raises(ValueError, match=r"Nothing was deleted.*--yes"):
        command("rm", "owner/tiny")
    assert listed() == {"owner/tiny": found}
    command("rm", "owner/tiny", "--keep-download", "--yes")
    assert listed() == {"owner/tiny": found | {"cached_bytes": 0}}
    command("rm", "hf.co/owner/tiny", "-y")
    assert not hub.entry.exists() and listed() == {}
    with pytest.raises(FileNotFoundError, match="bitmill list"):
        command("rm", "owner/tiny", "-y")


def test_rm_deletes_a_models_stored_prompts_and_no_others(tmp_path, monkeypatch):
    stored = tmp_path / "prompts"
    for module in (prompts, prompt_cache):
        monkeypatch.setattr(module, "folder", lambda: stored)
    seen = []
    for name in ("kept", "removed"):
        model = bitmill.load(write_model(tmp_path / name, max_position_embeddings=512), prompt_cache_gb=1)
        model.complete(list(range(200)), max_tokens=1)
        prompt_cache._writer.submit(int).result()
        seen.append(set(stored.iterdir()))
    assert "stored prompts" in command("rm", tmp_path / "removed", "--yes").stderr
    assert set() < set(stored.iterdir()) == seen[0] < seen[1]


@pytest.mark.parametrize(("answer", "is_kept"), [("n\n", True), ("\n", True), ("y\n", False)])
def test_rm_asks(hub, monkeypatch, answer, is_kept):
    monkeypatch.setattr(terminal, "can_ask", lambda: True)
    command("pull", "owner/tiny")
    command("rm", "owner/tiny", input=answer)
    assert hub.entry.exists() == is_kept


def test_one_gguf_file_is_chosen_and_each_is_removed_by_itself(hub):
    folder = only_gguf(hub, "m-Q8_0.gguf", "m-Q4_K_M.gguf", "m-Q2_K.gguf")
    (folder / "m-Q8_0.gguf").write_bytes((folder / "m-Q8_0.gguf").read_bytes() + bytes(32))
    assert "owner/tiny is m-Q4_K_M.gguf" in command("pull", "owner/tiny").stderr
    assert hub.downloads == ["m-Q4_K_M.gguf"]
    command("pull", "owner/tiny:Q8_0")
    hub.broken = {"/"}
    assert "m-Q4_K_M.gguf" in command("pull", "owner/tiny").stdout
    bitmill.load("owner/tiny:Q8_0")
    assert [bool(each["cached_bytes"]) for each in listed().values()] == [False, True]
    command("rm", "owner/tiny:q8_0", "-y")
    assert list(listed()) == ["owner/tiny/m-Q4_K_M.gguf"]
    assert bytes_under(hub.entry / "blobs") == (folder / "m-Q4_K_M.gguf").stat().st_size
    assert bitmill.load("owner/tiny").generate("Hi", max_tokens=2)


@pytest.mark.parametrize(
    ("gigabytes", "expected"),
    [
        ({"m.Q4_0.gguf": 4, "m.Q4_K_M.gguf": 5, "m.f16.gguf": 15}, "m.Q4_K_M.gguf"),
        ({"m-Q4_K_M.gguf": 12, "m-IQ3_XS.gguf": 7.9, "m-UD-IQ2_M.gguf": 6}, "m-IQ3_XS.gguf"),
        ({"m-Q8_0.gguf": 40, "Q2_K/m-Q2_K-00001-of-00002.gguf": 20}, "Q2_K/m-Q2_K-00001-of-00002.gguf"),
        ({"m-BF16.gguf": 2, "m-Q8_0.gguf": 1}, "m-Q8_0.gguf"),
        ({"m-1B-Q4_K_M.gguf": 1, "m-7B-Q8_0.gguf": 7}, None),
    ],
)
def test_a_sensible_file(gigabytes, expected):
    assert most_sensible({file: int(size * GB) for file, size in gigabytes.items()}) == expected


@pytest.mark.parametrize(
    ("gigabytes", "advice"),
    [(16, "about 5 GB, which fits"), (40, "does not fit.*--bits-per-weight 3 "), (140, "does not fit.*smaller model")],
)
def test_before_a_download_its_size_and_a_width_that_fits(hub, monkeypatch, gigabytes, advice):
    hub.sizes = {"model.safetensors": gigabytes * GB}
    monkeypatch.setattr(terminal, "can_ask", lambda: True)
    said = command("run", "owner/tiny", "Hi", "--max-tokens", 1, "--no-stdin", input="n\n").stderr
    assert f"{gigabytes} GB" in said and re.search(advice, said)
    assert ("model.safetensors" in hub.downloads) == (gigabytes == 16)


def test_a_download_that_the_disk_cannot_hold_is_refused(hub):
    hub.sizes = {"model.safetensors": 600 * GB}
    with pytest.raises(OSError, match=r"600\.0 GB.*500\.0 GB free"):
        bitmill.load("owner/tiny")
    assert "model.safetensors" not in hub.downloads and not listed()["owner/tiny"]["is_whole"]


def test_of_a_users_own_model_only_the_cache_is_deleted(hub, tmp_path, one_thread):
    folder = write_model(tmp_path / "mine", max_position_embeddings=64)
    before = bytes_under(folder)
    bitmill.load(folder)

    def interrupt(what, done, total):
        if what == "Quantizing" and done > 0.7 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bitmill.quantize_model(folder, tmp_path / "out", calibration=write_text(tmp_path / "t"), progress=interrupt)
    (tmp_path / "models" / f"4-bit-{'0' * 12}-{'1' * 12}").write_bytes(bytes(100))
    (tmp_path / "models" / "notes.txt").write_text("Mine.")
    assert list(listed()) == [str(folder)] and listed()[str(folder)]["stopped_calibrations"] == 1
    command("rm", os.path.relpath(folder), "-y")
    assert listed() == {} and bytes_under(folder) == before and (tmp_path / "models" / "notes.txt").exists()


def test_the_shell_completes_commands_and_models(hub):
    command("pull", "owner/tiny")
    for words, expected in (("bitmill pu", "pull"), ("bitmill run ow", "owner/tiny")):
        asked = {"_BITMILL_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        assert command(env=asked).stdout.split() == [expected]


def test_info_counts_the_weights_that_a_token_uses(tmp_path):
    tensors = random_tensors(experts=4)
    folder = write_model(tmp_path / "m", tensors, model_type="mixtral", num_experts_per_tok=2)
    sizes = {name: tensor.size for name, tensor in tensors.items() if tensor.ndim == 2}
    total, experts = sum(sizes.values()), sum(size for name, size in sizes.items() if "experts" in name)
    work = Work.of(open_checkpoint(folder))
    assert (work.total, work.layers, work.head) == (total, total - experts // 2 - 258 * 96, 258 * 96)
    found = json.loads(command("info", folder, "--json").stdout)
    assert (found["family"], found["commands"][0], len(found["tensors"])) == (
        "mixtral",
        f"bitmill run {folder}",
        len(tensors),
    )
    assert 0 < found["answer_speed"][0] < found["answer_speed"][1]
    write_model(folder, tensors, model_type="novel")
    assert re.search("Does not run.*'novel'.*embed_tokens", command("info", folder).stdout, re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run owner/tiny Hi --no-stdin --kv-bits 4", "kv_bits"),
        ("run owner/tiny Hi --no-stdin --top-p 0", "top_p"),
        ("serve owner/tiny --port 0 --kv-gb 0", "kv_gb"),
        ("serve owner/tiny --port 0 --kernel fast", "kernel"),
        ("quantize owner/tiny -o out --effort high", "effort"),
        ("quantize owner/tiny -o out --calibration missing.txt", "missing.txt"),
        ("quantize owner/tiny -o taken", "taken exists"),
    ],
)
def test_a_bad_flag_is_refused_before_a_download(hub, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    with pytest.raises((ValueError, OSError), match=message):
        command(*arguments.split())
    assert hub.requests == 0


def test_info_times_a_quantized_model_on_its_own_codes(tmp_path, monkeypatch):
    bitmill.quantize_model(write_model(tmp_path / "floats"), tmp_path / "saved", bits=8)
    timed, rates = [], estimate._rates
    monkeypatch.setattr(estimate, "_rates", lambda own: timed.append(own.bits) or rates(own))
    assert json.loads(command("info", tmp_path / "saved", "--json").stdout)["prompt_speed"][0] > 0 and timed == [8]


def test_rm_spares_what_was_not_downloaded(hub):
    snapshot = Path(command("pull", "owner/tiny").stdout.strip())
    bitmill.quantize_model(snapshot, snapshot / "mine")
    (snapshot / "notes.txt").write_text("Mine.")
    assert "stays" in command("rm", "owner/tiny", "-y").stderr
    assert sorted(path.name for path in snapshot.iterdir()) == ["mine", "notes.txt"] and bitmill.load(snapshot / "mine")


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-9] + bytes(9))])
def test_a_damaged_download_is_listed_and_pull_mends_it(hub, damage):
    file = Path(command("pull", "owner/tiny").stdout.strip()) / "model.safetensors"
    damage(file.resolve())
    assert "owner/tiny" in listed()
    command("pull", "owner/tiny")
    assert file.read_bytes() == (hub.revisions["main"] / file.name).read_bytes()


def test_every_file_that_is_read_is_downloaded_and_renews_the_cache(hub, tmp_path):
    folder = hub.revisions["main"]
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "chat_template.json").write_text('{"chat_template": "1234567"}')
    assert bitmill.load("owner/tiny").complete("Hi", max_tokens=0).prompt_tokens == 7
    for content in ("{}", "{ }"):
        (folder / "quantize_config.json").write_text(content)
        before = set((tmp_path / "models").iterdir())
        bitmill.load(folder)
        assert set((tmp_path / "models").iterdir()) - before


def test_info_names_a_draft_that_is_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    tensors = random_tensors()
    layers = {name.replace(".1.", f".{index}."): each for name, each in tensors.items() for index in range(1, 16)}
    large = write_model(tmp_path / "large", layers, num_hidden_layers=16)
    assert json.loads(command("info", large, "--json").stdout)["draft"] is None
    for name in ("small", "other"):
        bitmill.load(write_model(tmp_path / name))  # That lists it.
    vocabulary = tmp_path / "other" / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace('"D"', '"?!"').replace('"Q"', '"D"').replace('"?!"', '"Q"'))
    assert f"--draft {tmp_path / 'small'}" in command("info", large).stdout

    gemma = write_case(tmp_path / "gemma", read_golden("gemma4"))
    assistant = write_assistant(tmp_path / "gemma-assistant")
    assert f"uses the drafter in {assistant}" in command("info", gemma).stdout


def test_run_reports_its_draft_tokens(tmp_path):
    done = command("run", write_model(tmp_path / "m"), "a", "--no-stdin", "--logit-bias", "97=99", "--max-tokens", 99)
    assert re.search(r"Draft tokens: (\d\d) of \1 accepted\.", done.stderr)


def test_list_and_info_say_what_a_model_is_for(hub, tmp_path):
    bitmill.load(chatting := write_model(tmp_path / "chatting"))
    bitmill.load(broken := write_model(tmp_path / "broken"))
    bitmill.load_encoder(embedding := write_encoder(tmp_path / "embedding"))
    write_model(broken, model_type="novel")
    uses = {name: each["use"] for name, each in listed().items()}
    assert uses == {str(chatting): "chat", str(broken): "cannot run", str(embedding): "embed"}
    assert re.match(r"Model:.*\nUse: +chats\nTools:.*\nThinking: +no\nSampling:", command("info", "chatting").stdout)
    assert "--repetition-penalty" in command("run", "-h").stdout
