"""The server's guards and limits, and how it behaves under load."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import httpx
import numpy as np
import pydantic
import pytest
from calibrating import write_text
from commands import bitmill as command
from encoders import write_encoder
from engines import (
    alone,
    unfinished,
)
from scripting import with_template
from serving import Clients, events, serving, wait_for
from starlette.testclient import TestClient
from tiny_model import TEMPLATE, write_model

import bitmill
from bitmill.server import create_app, limits, streaming
from bitmill.text.templates import sandbox

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
LONG = {"prompt": "a", "max_tokens": 600, "ignore_eos": True, "temperature": 1, "seed": 0}


@pytest.fixture
def model(tmp_path):
    return bitmill.load(write_model(tmp_path))


@contextlib.contextmanager
def stepping(model):
    """Each step needs a release of the semaphore."""
    steps, forward = threading.Semaphore(0), model._decoder.forward
    model._decoder.forward = lambda chunks: steps.acquire() and forward(chunks)
    try:
        yield steps
    finally:
        steps.release(1 << 16)


def test_32_clients_get_what_they_get_alone(model):
    def ask(seed):
        stream = clients.openai.chat.completions.create(
            model="m", messages=chats[seed], seed=seed, **settings, stream=True
        )
        choices = [chunk.choices[0] for chunk in stream]
        logprobs = [each.logprob for choice in choices if choice.logprobs for each in choice.logprobs.content]
        return "".join(choice.delta.content or "" for choice in choices), logprobs

    chats = [[{"role": "user", "content": "Tell me more. " * (seed % 9)}] for seed in range(32)]
    settings = {"temperature": 0.8, "max_tokens": 30, "logprobs": True}
    with serving({"m": model}) as clients, ThreadPoolExecutor(32) as pool:
        with stepping(model):
            answers = pool.map(ask, range(32))
            wait_for(lambda: unfinished(model) == 32)
        found = list(answers)
        assert clients.metric("bitmill_generated_tokens_total") == sum(len(logprobs) for _, logprobs in found)
        clients.post("completions", {"prompt": "a", "max_tokens": 60, "logit_bias": {"97": 99}})
        assert clients.metric("bitmill_drafted_tokens_total") >= clients.metric("bitmill_accepted_tokens_total") > 30
    expected = [alone(model, chat, seed=seed, **settings) for seed, chat in enumerate(chats)]
    assert found == [(done.text, done.logprobs) for done in expected]


def test_foreign_hosts_and_pages_are_refused(model):
    with serving({"m": model}, hosts=["*.home.test"], origins=["app://*", "https://chat.test"]) as clients:

        def status(**headers):
            return clients.post("chat/completions", HI, headers=headers).status_code

        assert {status(host=host) for host in ("localhost:1", "[::1]:80", "127.0.0.1", "Pc.home.test")} == {200}
        assert {status(host=host) for host in ("evil.test", "127.0.0.1.evil.test", "localhost.evil.test")} == {403}
        assert {status(origin=page) for page in ("null", "http://localhost:1", "https://chat.test.evil.test")} == {403}
        for page in ("app://editor", "https://chat.test"):
            answer = clients.post("chat/completions", HI, headers={"origin": page})
            assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, page)


def test_a_key_guards_all_but_health(model):
    with serving({"m": model}, api_key="secret", origins=["*"]) as clients:
        assert clients.openai.models.list().data and clients.anthropic.messages.create(model="m", **HI)
        assert clients.http.get("/health").json() == {"status": "ok"}
        for headers in ({}, {"authorization": "Bearer secre"}, {"x-api-key": "sécret".encode()}):
            paths = ("/metrics", "/v1/models", "/v1/models/health", "/nothing")
            assert {clients.http.get(path, headers=headers).status_code for path in paths} == {401}
        assert clients.post("messages", HI).json()["error"]["type"] == "authentication_error"
        asking = {"origin": "https://a.test", "access-control-request-method": "POST"}
        assert clients.http.options("/v1/messages", headers=asking).status_code == 200


def test_bodies_have_limits_of_size_and_time(model, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 2)
    with serving({"m": model}) as clients:
        with clients.open("completions", {}, length=limits.BODY_BYTES + 1) as large:
            assert large.recv(12) == b"HTTP/1.1 413"
        with clients.open("completions", {}, length=9) as slow:
            assert slow.recv(12) == b"HTTP/1.1 408"
        monkeypatch.setattr(limits, "BODY_BYTES", 1000)
        chunked = clients.http.post("/v1/messages", content=iter([b" " * 600] * 2))
        assert (chunked.status_code, chunked.json()["error"]["type"]) == (413, "request_too_large")
        monkeypatch.setattr(limits, "BODY_BYTES", 1 << 20)
        monkeypatch.setattr(limits, "BYTES_IN_TRANSIT", 100)
        bodies = ({"prompt": "a", "metadata": {"a": "a" * size}} for size in (1 << 18, 999))
        assert [clients.post("completions", body).status_code for body in bodies] == [429, 200]
        assert [clients.http.get(path).status_code for path in ("/v1/completions", "/v2")] == [405, 404]


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_and_a_hang_up_makes_room(model, monkeypatch, streams):
    monkeypatch.setattr(limits, "QUEUE", 1)
    with serving({"m": model}) as clients, stepping(model) as steps:
        with clients.open("completions", LONG | {"n": 2, "stream": streams}):
            wait_for(lambda: unfinished(model) == 2)
            steps.release(2)
            refused = clients.post("chat/completions", HI)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        wait_for(lambda: clients.metric('bitmill_responses_total{endpoint="/v1/completions",status="499"}'))
        steps.release(2)
        wait_for(lambda: not unfinished(model))
        steps.release(9)
        assert clients.post("chat/completions", HI).status_code == 200


def test_parties_learn_nothing_of_each_other_and_a_new_session_finds_its_prompt(model):
    def cached(key="a", **fields):
        usage = clients.post("messages", HI | fields, headers={"x-api-key": key}).json()["usage"]
        return usage["cache_read_input_tokens"] > 0

    def session(user, number):
        return {"metadata": {"user_id": json.dumps({"device_id": user, "session_id": str(number)})}}

    parties = [{}, {"key": "b"}, {"cache_salt": "c"}, {"user": "c"}, {"safety_identifier": "c"}, session("c", 1)]
    with serving({"m": model}, api_key=["a", "b"]) as clients:
        assert [cached(**party) for party in parties * 2] == [False] * 6 + [True] * 6
        assert cached(**session("c", 2)) and cached(prompt_cache_key="new") and not cached(**session("d", 1))


def test_one_keys_full_queue_leaves_room_for_another(model, monkeypatch):
    monkeypatch.setattr(limits, "QUEUE", 1)
    with serving({"m": model}) as clients, stepping(model), clients.open("completions", LONG):
        wait_for(lambda: unfinished(model))
        idle = {"prompt": "a", "max_tokens": 0}
        assert [clients.post("completions", idle, headers={"x-api-key": k}).status_code for k in ("", "b")] == [
            429,
            200,
        ]


def test_slow_preparing_holds_up_nobody_and_stops_when_its_client_leaves(model, tmp_path):
    endless = (
        "{% for a in range(99999) if 'x' in messages[0].content %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    )
    with serving({"m": with_template(tmp_path / "slow", endless + TEMPLATE)}) as clients:
        assert clients.post("chat/completions", HI).status_code == 200
        with clients.open("chat/completions", {"messages": [{"role": "user", "content": "x"}]}):
            wait_for(lambda: sandbox._pool.busy)
            (worker,) = sandbox._pool.busy
            assert clients.post("chat/completions", HI).status_code == 200 and worker.process.poll() is None
        wait_for(lambda: worker.process.poll() is not None)
        assert worker.process.returncode != 1  # It was killed, and did not reach its own limit of time.


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a", "metadata": {"a": [{}] * 20_000}},
        {"prompt": "a", "n": 32, "response_format": {"type": "json_object", "schema": {"enum": list(range(2000))}}},
        LONG | {"n": 16, "logprobs": 20},
    ],
)
def test_bodies_grammars_and_results_are_bounded_in_total(model, monkeypatch, fields):
    monkeypatch.setattr(limits, "MEMORY_BYTES", 2 << 20)
    with serving({"m": model}) as clients:
        assert "would hold over 2 MB" in clients.post("completions", fields).json()["error"]["message"]
        assert clients.post("completions", LONG).status_code == 200


def test_silent_and_stalled_connections_are_dropped(model, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.3)
    with serving({"m": model}) as clients:
        for start in (b"", b"POST /v1/comp"):
            with socket.create_connection(("127.0.0.1", httpx.URL(clients.url).port), timeout=60) as silent:
                silent.sendall(start)
                with contextlib.suppress(ConnectionError):
                    assert not silent.recv(1)
        with clients.open("completions", {"prompt": "a" * 300, "n": 16, "echo": True, "logprobs": 20, "max_tokens": 1}):
            wait_for(lambda: clients.metric('bitmill_responses_total{endpoint="/v1/completions",status="499"}'))


def test_a_model_that_names_no_sampling_is_sampled(model):
    with serving({"m": model}) as clients:
        found = clients.post("completions", {"prompt": "a", "seed": 5}).json()["choices"][0]["text"]
    assert found == model.generate("a", raw=True, max_tokens=16, temperature=0.7, top_p=0.9, seed=5)
    assert found != model.generate("a", raw=True, max_tokens=16, seed=5)


def test_schemas_of_ordinary_pydantic_types_work(model):
    class Ticket(pydantic.BaseModel):
        tags: Annotated[set[Literal["a"]], pydantic.Field(max_length=1)]
        path: Path
        blob: bytes
        counts: dict[Literal["x", "y"], bool]

    form = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": Ticket.model_json_schema()}}
    fields = HI | {"max_tokens": 300, "logit_bias": {ord('"'): 20}, "seed": 0, "response_format": form}
    with serving({"m": model}) as clients:
        assert Ticket.model_validate_json(
            clients.post("chat/completions", fields).json()["choices"][0]["message"]["content"]
        )
        form["json_schema"]["strict"] = True
        assert "uniqueItems" in clients.post("chat/completions", fields).json()["error"]["message"]


def test_a_reader_that_has_stopped_holds_up_nobody(model):
    with serving({"m": model}) as clients:
        fields = {"n": 16, "stream": True, "top_logprobs": 20, "ignore_eos": True, "max_tokens": 500}
        with clients.open("chat/completions", HI | fields) as stopped:
            stopped.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            assert stopped.recv(12) == b"HTTP/1.1 200"
            wait_for(lambda: not unfinished(model))
            assert clients.post("completions", {"prompt": "a"}).status_code == 200
            assert not clients.metric('bitmill_responses_total{endpoint="/v1/chat/completions"')


def test_a_stream_that_must_wait_shows_signs_of_life(model, monkeypatch):
    monkeypatch.setattr(streaming, "QUIET_SECONDS", 0.01)
    with serving({"m": model}) as clients, stepping(model):
        with clients.http.stream("POST", "/v1/messages", json=HI | {"stream": True}) as response:
            names = (line for line in response.iter_lines() if line.startswith("event"))
            assert [next(names), next(names)] == ["event: message_start", "event: ping"]


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_a_failure_reaches_its_client_and_quotes_no_prompt(model, path, caplog):
    def failing(chunks):
        if len(chunks[0].sequence.ids) >= (30 if is_streamed else 0):
            wait_for(lambda: has_begun or not is_streamed)
            raise RuntimeError(model.decode([115, 101, 99, 114, 101, 116]))
        return forward(chunks)

    forward, model._decoder.forward, has_begun = model._decoder.forward, failing, False
    fields = HI | {"input": "Hi", "max_tokens": 99, "ignore_eos": True}
    with serving({"m": model}) as clients:
        is_streamed = False
        assert clients.post(path, fields).status_code == 500
        is_streamed = True
        with clients.http.stream("POST", f"/v1/{path}", json=fields | {"stream": True}) as response:
            has_begun = True
            response.read()
        last = events(response)[-1]
        assert "RuntimeError" in last.get("response", last)["error"]["message"]
        del model._decoder.forward
        assert clients.post(path, fields | {"max_output_tokens": 1}).status_code == 200
    assert "failing" in caplog.text and "secret" not in caplog.text


def test_create_app_tells_encoders_from_language_models(tmp_path):
    names = [str(write_model(tmp_path / "writer")), str(write_encoder(tmp_path / "encoder"))]
    client = TestClient(create_app(*names, api_key="key", bits=8), headers={"x-api-key": "key"})
    assert client.post("/v1/chat/completions", json=HI).json()["model"] == names[0]
    vector = client.post("/v1/embeddings", json={"input": "a"}).json()["data"][0]["embedding"]
    assert np.array_equal([vector], bitmill.load_encoder(names[1]).embed(["a"]))
    for options, cause in [({"api_key": ""}, "API key"), ({"allow_hosts": "a"}, "list"), ({"bit": 4}, "'bit'")]:
        with pytest.raises((ValueError, TypeError), match=cause):
            create_app(names[0], **options)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_the_command_lets_answers_finish_and_logs_no_prompt(tmp_path):
    arguments = [sys.executable, "-m", "bitmill", "serve", write_model(tmp_path), "--port", "0"]
    environment = os.environ | {"BITMILL_API_KEY": "key"}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            clients = Clients(re.search(r"http://127.0.0.1:\d+", process.stderr.readline())[0], "key")
            assert clients.http.get("/v1/models").status_code == 401
            taken = command("serve", tmp_path, "--port", httpx.URL(clients.url).port)
            assert taken.returncode == 1 and "--port" in taken.stderr
            fields = {"prompt": "Private", "max_tokens": 600, "n": 8, "extra_body": {"ignore_eos": True}}
            stream = clients.openai.completions.create(model=str(tmp_path), stream=True, **fields)
            process.send_signal(signal.SIGTERM)
            assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 8
            log = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 0 and "/v1/completions 200" in log and "Private" not in log


def test_a_calibrated_folder_is_served(tmp_path):
    source = write_model(tmp_path / "floats", max_position_embeddings=64)
    bitmill.quantize_model(source, tmp_path / "small", calibration=write_text(tmp_path / "text.txt"))
    assert TestClient(create_app(tmp_path / "small")).post("/v1/chat/completions", json=HI).status_code == 200
