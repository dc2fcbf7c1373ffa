"""A server with no models named: it finds them by their names, and loads and unloads them."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest
from commands import bitmill as command
from gguf_files import write_store
from library import add_model, use_library
from serving import hosted, wait_for
from tiny_model import write_model

import bitmill
from bitmill.checkpoints.store.short_names import in_full, named
from bitmill.server import create_app, registry, residency

GREEDY = {"temperature": 0, "num_predict": 12}


@pytest.fixture
def library(tmp_path, monkeypatch):
    use_library(tmp_path, monkeypatch, "one", "two:1b", "two:2b")


@pytest.fixture
def room_for_one(monkeypatch):
    monkeypatch.setattr(residency.Residency, "_needed", lambda self, slot: self._budget)


def loaded(clients):
    return sorted(each.model for each in clients.ollama.ps().models)


def answer(clients, name, **options):
    return clients.ollama.generate(name, "Hi", options=GREEDY, **options).response


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        *(("Plain-1B", "own/Plain-1B"), ("hf.co/own/plain-1b:latest", "own/Plain-1B"), ("mine", "/models/mine.gguf")),
        *(("hf.co/own/M-GGUF:Q8_0", "own/M-GGUF/m-Q8_0.gguf"), ("m-Q4_K_M", "own/M-GGUF/m-Q4_K_M.gguf")),
        *(("gem", "ollama:gem:latest"), ("gem:1b", "ollama:gem:1b"), ("qwen", "ollama:qwen:4b"), ("other", None)),
    ],
)
def test_spellings(wanted, found):
    names = ["own/Plain-1B", "own/M-GGUF/m-Q8_0.gguf", "own/M-GGUF/m-Q4_K_M.gguf", "/models/mine.gguf"]
    assert named(wanted, [*names, "ollama:gem:1b", "ollama:gem:latest", "ollama:qwen:4b"]) == found


def test_the_commands_take_short_names_but_an_owners_name_stays_the_hubs(library, hub, tmp_path):
    write_store(tmp_path / "store", "other", owner="owner", model=b"")
    bitmill.load("owner/tiny")
    names = ["one", "tiny", "hf.co/owner/tiny:latest", "owner/other", "owner/other:latest", "two:3b"]
    expected = ["ollama:one:latest", "owner/tiny", "owner/tiny", "owner/other", "ollama:owner/other:latest", "two:3b"]
    assert list(map(in_full, names)) == expected


def test_models_come_and_go(library, tmp_path):
    with hosted(create_app(aliases={"gpt": "two:2b"})) as clients:
        assert [each.model for each in clients.ollama.list().models] == ["one:latest", "two:1b", "two:2b", "gpt"]
        assert loaded(clients) == []
        expected = bitmill.load("ollama:two:2b").generate("Hi", temperature=0, max_tokens=12)
        assert [answer(clients, name) for name in ("gpt", "ollama:two:2b", "TWO:2b")] == [expected] * 3
        assert answer(clients, "one", keep_alive="300ms") != answer(clients, "two:1b", keep_alive=0)
        wait_for(lambda: loaded(clients) == ["two:2b"])
        assert clients.ollama.generate("gpt", keep_alive=0).done_reason == "unload"
        assert clients.ollama.chat("one").done_reason == "load"
        assert loaded(clients) == ["one:latest"]
        add_model(tmp_path, "later", 2)
        assert answer(clients, "later") == expected


def test_no_request_names_a_path_or_starts_a_download(library, hub, tmp_path):
    with hosted(create_app()) as clients:
        for name in (str(write_model(tmp_path / "own")), "owner/tiny", "hf.co/owner/tiny"):
            assert clients.post("completions", {"model": name, "prompt": "a"}).status_code == 404
        with pytest.raises(ollama.ResponseError, match="--allow-pull"):
            clients.ollama.pull("hf.co/owner/tiny")
        with pytest.raises(ollama.ResponseError, match="may mean ollama:two:1b or ollama:two:2b"):
            answer(clients, "two")
        assert clients.ollama.pull("one").status == "success"
        assert hub.requests == 0


def test_a_pull_where_it_is_allowed(library, hub, tmp_path):
    with hosted(create_app(allow_pull=True)) as clients:
        assert [each.status for each in clients.ollama.pull("hf.co/owner/tiny", stream=True)][-1] == "success"
        hub.requests = 0
        assert answer(clients, "tiny") == answer(clients, "hf.co/owner/tiny:latest")
        assert hub.requests == 0
        for name in ("llama3", str(tmp_path / "main"), "owner/missing"):
            with pytest.raises(ollama.ResponseError, match="Hugging Face"):
                clients.ollama.pull(name)


def test_a_loading_model_holds_up_no_other(library, monkeypatch):
    may_load, load = threading.Event(), registry._load
    monkeypatch.setattr(
        registry, "_load", lambda name, *rest: ("1b" not in name or may_load.wait(60)) and load(name, *rest)
    )
    with hosted(create_app()) as clients, ThreadPoolExecutor(20) as pool:
        waiting = [pool.submit(answer, clients, "two:1b") for _ in range(20)]
        try:
            assert answer(clients, "one") and answer(clients, "two:2b")
            assert not any(each.done() for each in waiting)
        finally:
            may_load.set()
        assert len({each.result() for each in waiting}) == 1


def test_room_is_never_made_under_a_running_request(library, room_for_one):
    with hosted(create_app()) as clients, ThreadPoolExecutor(9) as pool:
        names = ["one", "two:1b", "two:2b"]
        expected = {name: answer(clients, name) for name in names}
        assert loaded(clients) == ["two:2b"]
        found = pool.map(lambda name: (answer(clients, name), len(loaded(clients)) <= 1), names * 9)
        assert list(found) == [(expected[name], True) for name in names * 9]


def test_a_model_that_cannot_load_says_why(library, tmp_path):
    with hosted(create_app(memory_gb=1e-5)) as clients:
        for _ in range(2):
            with pytest.raises(ollama.ResponseError, match=r"cannot be loaded.*memory_gb"):
                answer(clients, "one")
        assert loaded(clients) == []


def test_named_models_are_served_alone_and_stay(library):
    with hosted(create_app("one")) as clients:
        assert answer(clients, "one:latest", keep_alive=0) and loaded(clients) == ["one"]
        with pytest.raises(ollama.ResponseError, match="not served here"):
            answer(clients, "two:1b")
        with pytest.raises(ollama.ResponseError, match="--keep-alive"):
            clients.ollama.generate("one", keep_alive=0)


def test_ps_and_stop(library):
    with hosted(create_app(api_key="k"), "k") as clients:
        clients.openai.completions.create(model="one", prompt="a")
        port = ["--port", clients.url.rpartition(":")[2]]
        assert "API key" in command("ps", *port).stderr
        assert "one:latest in 0:0" in " ".join(command("ps", *port, "--api-key", "k").stdout.split())
        assert command("stop", "one", *port, "--api-key", "k").returncode == 0
        assert command("ps", *port, "--json", BITMILL_API_KEY="k").stdout.strip() == "[]"


def test_apps_are_let_in_and_refusals_are_logged(library, caplog):
    caplog.set_level(logging.INFO, "bitmill.server")
    with hosted(create_app()) as clients:
        for origin in ("vscode-webview://1a2b", "app://obsidian.md", "tauri://localhost"):
            reply = clients.http.get("/api/version", headers={"Origin": origin})
            assert reply.headers["access-control-allow-origin"] == origin
        for origin in ("null", "https://app.example"):
            assert clients.http.get("/api/version", headers={"Origin": origin}).status_code == 403
        assert clients.http.get("/no%0Awhere?secret").status_code == 404
        wait_for(lambda: "GET /no%0Awhere 404" in caplog.text)
    assert "--allow-origin https://app.example" in caplog.text and "secret" not in caplog.text
