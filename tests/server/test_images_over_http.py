"""Images in each API. The same chat must give the same answer in all."""

import socket

import pytest
from serving import serving
from tiny_model import write_model
from towers import PICTURES, base64_of, file_of, url_of, user, write_seeing_model

import bitmill

IMAGE = PICTURES[0]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": "{}"}}
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return bitmill.load(write_seeing_model(tmp_path_factory.mktemp("seeing")))


@pytest.fixture(scope="module")
def clients(model, tmp_path_factory):
    with serving({"seeing": model, "blind": bitmill.load(write_model(tmp_path_factory.mktemp("b") / "blind"))}) as each:
        yield each


def bodies(url, in_result=False):
    """By path: a request with one image, and the image's place in it."""
    data = url.partition("base64,")[2] or url
    source = {"type": "base64", "data": data} if url.startswith("data:") else {"type": "url", "url": url}
    chat = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, {"type": "text", "text": "This?"}]
    blocks = [{"type": "image", "source": source}, chat[1]]
    items = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "This?"}]
    listed = {"content": "This?", "images": [data]}
    if not in_result:
        return {
            "/v1/chat/completions": ({"messages": [{"role": "user", "content": chat}]}, "messages[0].content[0]"),
            "/v1/messages": ({"messages": [{"role": "user", "content": blocks}]}, "messages[0].content[0]"),
            "/v1/responses": ({"input": [{"role": "user", "content": items}]}, "input[0].content[0]"),
            "/api/chat": ({"messages": [{"role": "user"} | listed]}, "messages[0].images[0]"),
            "/api/generate": ({"prompt": "This?", "images": [data]}, "images[0]"),
        }
    asked = {"role": "user", "content": "Look."}
    called = {"role": "assistant", "content": ""}
    use = {"type": "tool_use", "id": CALL["id"], "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": CALL["id"], "content": blocks}
    call = {"type": "function_call", "call_id": CALL["id"], "name": "look", "arguments": "{}"}
    tool = {"role": "tool", "tool_call_id": CALL["id"]}
    ollama_call = {"id": CALL["id"], "function": {"name": "look"}}
    return {
        "/v1/chat/completions": (
            {"messages": [asked, called | {"tool_calls": [CALL]}, tool | {"content": chat}]},
            "messages[2].content[0]",
        ),
        "/v1/messages": (
            {"messages": [asked, called | {"content": [use]}, {"role": "user", "content": [result]}]},
            "messages[2].content[0].content[0]",
        ),
        "/v1/responses": (
            {"input": [asked, call, {"type": "function_call_output", "call_id": CALL["id"], "output": items}]},
            "input[2].output[0]",
        ),
        "/api/chat": (
            {"messages": [asked, called | {"tool_calls": [ollama_call]}, tool | listed]},
            "messages[2].images[0]",
        ),
    }


def post(clients, path, body, name="seeing"):
    limit = (
        {"options": GREEDY | {"num_predict": 8}}
        if "api" in path
        else GREEDY | {"max_tokens": 8, "max_output_tokens": 8}
    )
    return clients.http.post(path, json={"model": name, "stream": False} | limit | body)


def answer_of(path, reply):
    assert reply.status_code == 200, reply.text
    done = reply.json()
    return {
        "/v1/chat/completions": lambda: (done["choices"][0]["message"]["content"], done["usage"]["prompt_tokens"]),
        "/v1/messages": lambda: (done["content"][0]["text"], sum(done["usage"][each] for each in INPUT_COUNTS)),
        "/v1/responses": lambda: (done["output"][0]["content"][0]["text"], done["usage"]["input_tokens"]),
        "/api/chat": lambda: (done["message"]["content"], done["prompt_eval_count"]),
        "/api/generate": lambda: (done["response"], done["prompt_eval_count"]),
    }[path]()


INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens")


@pytest.mark.parametrize("in_result", [False, True])
def test_every_api_gives_what_python_does(clients, model, in_result):
    requests = bodies(url_of(IMAGE), in_result)
    expected = model.complete(requests["/v1/chat/completions"][0]["messages"], max_tokens=8, **GREEDY)
    assert expected.prompt_tokens > 100
    for path, (body, _) in requests.items():
        assert answer_of(path, post(clients, path, body)) == (expected.text, expected.prompt_tokens), path
    counted = post(clients, "/v1/messages/count_tokens", requests["/v1/messages"][0]).json()
    assert counted["input_tokens"] == expected.prompt_tokens


@pytest.mark.parametrize("in_result", [False, True])
def test_a_damaged_image_and_a_blind_model_are_refused_by_name(clients, in_result):
    for path, (body, place) in bodies(url_of(file_of(IMAGE)[:400]), in_result).items():
        damaged, blind = (post(clients, path, body, name) for name in ("seeing", "blind"))
        assert (damaged.status_code, blind.status_code) == (400, 400)
        assert f"{place} is a damaged image" in damaged.text and "blind cannot see" in blind.text


def test_no_url_is_fetched_and_no_path_is_opened(clients, tmp_path):
    IMAGE.save(file := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", str(file), file.as_uri()):
            for path, (body, place) in bodies(url).items():
                reply = post(clients, path, body)
                assert reply.status_code == 400 and place in reply.text and "fetches no URL" in reply.text
            for message in (
                user("Hi") | {"images": [url]},
                {"role": "user", "content": [{"type": "image", "path": url}]},
            ):
                for path in ("/tokenize", "/v1/chat/completions"):
                    assert clients.http.post(path, json={"model": "seeing", "messages": [message]}).status_code == 400
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_ollamas_clients_are_told_who_sees_and_a_context_holds_no_image(clients):
    assert ["vision" in clients.ollama.show(name).capabilities for name in ("seeing", "blind")] == [True, False]
    options = {"num_predict": 2}
    first = clients.ollama.generate("seeing", "This?", images=[base64_of(IMAGE)], options=options)
    assert clients.ollama.generate("seeing", "Why?", context=first.context, options=options).prompt_eval_count < 70
