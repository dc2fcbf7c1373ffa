"""Each API of a real server, through its maker's own client."""

import json

import anthropic
import numpy as np
import openai
import pydantic
import pytest
from bodies import CLOSED, HI, damaged, full_bodies
from encoders import write_encoder
from openai.types import chat as chat_types
from openai.types import responses as response_types
from scripting import script
from serving import events, serving
from support import same_bits
from tiny_model import write_model
from tool_calls import END, FAMILIES, SCHEMA, WEATHER, family

import bitmill

CALL = f"<think>Hmm</think>Let me see.\n{FAMILIES['qwen3'][2]}"
both_ways = pytest.mark.parametrize("streams", [False, True])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "own/er": bitmill.load(write_model(new("plain"))),
        "embedder": bitmill.load_encoder(write_encoder(new("embedder"), pooling={"pooling_mode_mean_tokens": True})),
        "ranker": bitmill.load_encoder(write_encoder(new("ranker"), ranks=True)),
    }


@pytest.fixture(scope="module")
def server(models):
    with serving(models) as clients:
        yield clients


@pytest.fixture
def caller(tmp_path):
    """It thinks and calls a tool, and then answers. Gives the clients, and what gives the second turn's prompt."""
    model = family(tmp_path, *FAMILIES["qwen3"][:2])
    prompts = script(model, [*model.encode(CALL), END, *b"Snow.", END])
    with serving({"m": model}) as clients:
        yield clients, lambda: model.decode(prompts[-6])


def holds_the_first_turn(prompt):
    parts = ["system\nBe brief.", '"name": "weather"', "user\nHi", "Let me see.", json.dumps(WEATHER[1]), "-7 degrees"]
    places = [prompt.index(part) for part in parts]
    return places == sorted(places) and prompt.endswith("assistant\n")


@both_ways
def test_a_tool_over_two_turns_of_chat_completions(caller, streams):
    clients, last_prompt = caller
    chat = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HI]
    fields = {"model": "m", "messages": chat, "tools": [{"type": "function", "function": {"name": "weather"}}]}

    def ask():
        if not streams:
            return clients.openai.chat.completions.create(**fields)
        with clients.openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    first = ask()
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
    assert (call.function.name, json.loads(call.function.arguments)) == WEATHER
    assert (choice.message.reasoning_content, first.usage.completion_tokens_details.reasoning_tokens) == ("Hmm", 12)
    chat += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "-7 degrees"}]
    second = ask()
    assert (second.choices[0].finish_reason, second.choices[0].message.content) == ("stop", "Snow.")
    assert holds_the_first_turn(last_prompt())
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@both_ways
def test_a_tool_over_two_turns_of_responses(caller, streams):
    clients, last_prompt = caller
    items, tool = list(HI), {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
    fields = {"model": "m", "instructions": "Be brief.", "input": items, "tools": [tool]}

    def ask():
        if not streams:
            return clients.openai.responses.create(**fields)
        with clients.openai.responses.stream(**fields) as stream:
            numbers = [event.sequence_number for event in stream]
            assert numbers == list(range(len(numbers)))
            return stream.get_final_response()

    first = ask()
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Hmm", "Let me see.", "completed")
    assert (call.name, json.loads(call.arguments)) == WEATHER
    items += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "-7 degrees"}]
    second = ask()
    assert second.output_text == "Snow." and holds_the_first_turn(last_prompt())
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


@both_ways
def test_a_tool_over_two_turns_of_messages(caller, streams):
    clients, last_prompt = caller
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    chat = list(HI)
    fields = {"model": "m", "system": system, "messages": chat, "tools": [{"name": "weather", "input_schema": SCHEMA}]}

    def ask():
        if not streams:
            return clients.anthropic.messages.create(**fields, max_tokens=999)
        with clients.anthropic.messages.stream(**fields, max_tokens=999) as stream:
            return stream.get_final_message()

    first = ask()
    thought, text, call = first.content
    assert (thought.thinking, text.text, (call.name, call.input)) == ("Hmm", "Let me see.", WEATHER)
    assert first.stop_reason == "tool_use" and thought.signature
    assert clients.anthropic.messages.count_tokens(**fields).input_tokens == first.usage.input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "-7 degrees"}]}
    chat += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask()
    assert (second.content[0].text, second.stop_reason) == ("Snow.", "end_turn") and holds_the_first_turn(last_prompt())
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens


@pytest.mark.parametrize(
    ("path", "fields", "kind"),
    [
        ("chat/completions", {"logprobs": True, "top_logprobs": 2}, chat_types.ChatCompletion),
        ("chat/completions", {"logprobs": True, "stream": True}, chat_types.ChatCompletionChunk),
        ("responses", {"top_logprobs": 2}, response_types.Response),
        ("responses", {"top_logprobs": 2, "stream": True}, response_types.ResponseStreamEvent),
        ("messages", {"max_tokens": 999}, anthropic.types.Message),
        ("messages", {"max_tokens": 999, "stream": True}, anthropic.types.RawMessageStreamEvent),
    ],
)
def test_every_object_fits_the_clients_own_type(caller, path, fields, kind):
    tool = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
    tool = {"responses": tool, "messages": {"name": "weather", "input_schema": SCHEMA}}.get(path, {"function": tool})
    response = caller[0].post(path, {"input" if path == "responses" else "messages": HI, "tools": [tool]} | fields)
    objects = events(response) if "stream" in fields else [response.json()]
    assert [pydantic.TypeAdapter(kind).validate_python(each) for each in objects]


def test_a_namespace_and_a_custom_tool(tmp_path):
    model = family(tmp_path, *FAMILIES["qwen3"][:2])
    calls = '<tool_call>{"name": "files.patch", "arguments": {"input": "+1"}}</tool_call>'
    prompts = script(model, [*model.encode(calls), END, END])
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    with serving({"m": model}) as clients:
        (call,) = clients.openai.responses.create(model="m", input="Hi", tools=tools).output
        assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "+1")
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
        assert clients.openai.responses.create(model="m", input=[*HI, call, result], tools=tools).output_text == ""
    assert '{"name": "files.patch", "arguments": {"input": "+1"}}' in model.decode(prompts[-1])


def test_choices_seeds_and_logprobs_are_the_librarys(server, models):
    settings = {"temperature": 0.9, "top_p": 0.8, "logprobs": True, "top_logprobs": 3, "logit_bias": {"97": 2}}
    fields = {"model": "own/er", "messages": HI, "n": 3, "seed": 5, "max_completion_tokens": 20} | settings
    whole = server.openai.chat.completions.create(**fields)
    chunks = [each for chunk in server.openai.chat.completions.create(**fields, stream=True) for each in chunk.choices]
    for index, choice in enumerate(whole.choices):
        expected = models["own/er"].complete(HI, seed=5 + index, max_tokens=20, **settings)
        rated, own = choice.logprobs.content, [chunk for chunk in chunks if chunk.index == index]
        assert choice.message.content == "".join(chunk.delta.content or "" for chunk in own) == expected.text
        assert choice.finish_reason == own[-1].finish_reason == expected.finish_reason
        assert [each.logprob for each in rated] == expected.logprobs
        assert rated == [each for chunk in own if chunk.logprobs for each in chunk.logprobs.content]
        assert [each.logprob for each in rated[0].top_logprobs] == list(expected.top_logprobs[0].values())
        assert bytes(byte for each in rated for byte in each.bytes).decode(errors="replace") == expected.text
    assert whole.usage.prompt_tokens == expected.prompt_tokens


@both_ways
def test_completions_with_an_echo(server, models, streams):
    fields = {"prompt": ["né", [97, 98]], "echo": True, "logprobs": 1, "logit_bias": {"99": 99}, "max_tokens": 2}
    answer = server.openai.completions.create(model="own/er", stream=streams, **fields)
    choices = [each for chunk in (answer if streams else [answer]) for each in chunk.choices]
    assert ["".join(each.text for each in choices if each.index == index) for index in (0, 1)] == ["nécc", "abcc"]
    parts = [each.logprobs for each in choices if each.index == 0 and each.logprobs]
    (score,) = models["own/er"].score([110], [[*"écc".encode()]])
    assert [each for part in parts for each in part.token_logprobs] == [None, *score.logprobs]
    assert [each for part in parts for each in part.text_offset] == [0, 1, 2, 2, 3]
    idle = server.openai.completions.create(model="own/er", prompt="a", echo=True, logprobs=0, max_tokens=0)
    assert (idle.choices[0].text, idle.choices[0].logprobs.token_logprobs) == ("a", [None])


def test_each_api_stops_and_says_why(server):
    only_a = {"model": "own/er", "extra_body": {"logit_bias": {"97": 99}}}
    chat = server.openai.chat.completions.create(messages=HI, stop="aaa", **only_a).choices[0]
    assert (chat.message.content, chat.finish_reason) == ("", "stop")
    assert server.openai.completions.create(prompt="b", **only_a).choices[0].text == "a" * 16
    cut = server.openai.responses.create(input="Hi", max_output_tokens=3, **only_a)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("aaa", "incomplete", "max_output_tokens")
    endings = [({"stop_sequences": ["aa"]}, "stop_sequence"), ({}, "max_tokens")]
    for fields, reason in [*endings, ({"max_tokens": 9999}, "model_context_window_exceeded")]:
        message = server.anthropic.messages.create(messages=HI, **{"max_tokens": 9} | fields, **only_a)
        assert (message.stop_reason, message.stop_sequence) == (reason, fields.get("stop_sequences", [None])[0])


def test_each_api_enforces_a_schema(server):
    form, model = {"type": "json_schema", "name": "seven", "schema": CLOSED}, "own/er"
    chat = server.openai.chat.completions.create(
        model=model, messages=HI, response_format={"type": "json_schema", "json_schema": form}
    )
    response = server.openai.responses.create(model=model, input="Hi", text={"format": form})
    message = server.anthropic.messages.create(model=model, messages=HI, max_tokens=99, output_config={"format": form})
    texts = [chat.choices[0].message.content, response.output_text, message.content[0].text]
    assert list(map(json.loads, texts)) == [{"n": 7}] * 3


def test_each_api_enforces_a_choice_of_tool(server):
    tools = [{"type": "function", "name": name, "parameters": CLOSED} for name in "ab"]
    named = {"type": "function", "function": {"name": "b"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        fields = {"messages": HI, "tools": [{"function": tool} for tool in tools], "parallel_tool_calls": False}
        message = server.post("chat/completions", fields | {"tool_choice": choice}).json()["choices"][0]["message"]
        assert (message["content"], [call["function"]["name"] for call in message["tool_calls"]]) == (None, ["b"])
    (call,) = server.post("responses", {"input": "Hi", "tools": tools, "tool_choice": tools[1]}).json()["output"]
    assert (call["name"], call["arguments"]) == ("b", '{"n": 7}')
    fields = {"messages": HI, "max_tokens": 200, "tools": [{"name": "b", "input_schema": CLOSED}]}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    (block,) = server.post("messages", fields | {"tool_choice": choice}).json()["content"]
    assert (block["name"], block["input"]) == ("b", {"n": 7})


def test_reasoning_settings_reach_the_template(tmp_path):
    model = family(tmp_path, opening="{{ enable_thinking }} {{ reasoning_effort }}")
    prompts = script(model, [END] * 4)
    with serving({"m": model}) as clients:
        clients.post("chat/completions", {"messages": HI, "reasoning_effort": "none"})
        clients.post("chat/completions", {"messages": HI, "chat_template_kwargs": {"enable_thinking": True}})
        clients.post("responses", {"input": HI, "reasoning": {"effort": "xhigh"}})
        clients.post("messages", {"messages": HI, "max_tokens": 1})
    assert [model.decode(ids).split("\n")[-1] for ids in prompts] == ["False low", "True ", "True high", "False "]


def test_embeddings_and_ranks_are_the_librarys(server, models):
    texts = ["", "Żółć", *(f"text {number} " * 9 for number in range(50))]
    expected = models["embedder"].embed(texts)
    for fields in ({}, {"encoding_format": "float"}):  # The client asks for base64 by default.
        answer = server.openai.embeddings.create(model="embedder", input=texts, **fields)
        assert same_bits(np.array([each.embedding for each in answer.data], np.float32), expected)
    short = server.openai.embeddings.create(model="embedder", input="Żółć", dimensions=8)
    assert short.data[0].embedding == pytest.approx(expected[1, :8] / np.linalg.norm(expected[1, :8]))
    assert short.usage.total_tokens == 2 + len("Żółć".encode())
    scores = models["ranker"].rank("?", texts)
    fields = {"query": "?", "documents": [{"text": texts[0]}, *texts[1:]], "top_n": 2, "return_documents": True}
    best, second = server.post("rerank", fields).json()["results"]
    index = int(scores.argmax())
    assert best == {"index": index, "relevance_score": scores[index], "document": {"text": texts[index]}}
    assert second["relevance_score"] == np.sort(scores)[-2]


def test_the_models_are_listed_for_both_clients(server, models):
    for client in (server.openai, server.anthropic):
        assert [each.id for each in client.models.list()] == list(models)
        assert client.models.retrieve("own/er").max_input_tokens == models["own/er"]._decoder.graph.context
    with pytest.raises(anthropic.NotFoundError) as caught:
        server.anthropic.models.retrieve("other")
    assert caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(openai.NotFoundError, match="own/er, embedder") as caught:
        server.openai.chat.completions.create(model="HuggingFaceTB/SmolLM2-135M-Instruct", messages=HI)
    assert caught.value.code == "model_not_found"


def said(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("chat/completions", {"messages": said({"type": "input_audio"})}, "input_audio"),
        ("chat/completions", {"modalities": ["text", "audio"]}, "modalities"),
        ("chat/completions", {"mirostat": 2}, "mirostat"),
        ("chat/completions", {"functions": [{"name": "a"}]}, "functions"),
        ("chat/completions", {"tools": [{"type": "custom"}]}, "custom"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a" * 9999}]}, "too long"),
        ("chat/completions", {"temperature": "hot"}, "temperature must be a number"),
        ("chat/completions", {"temperature": -1, "stream": True}, "temperature"),
        ("chat/completions", {"n": 129}, "n must be an integer <= 128"),
        ("chat/completions", {"stop": ["a"] * 65}, "stop"),
        ("chat/completions", {"model": "embedder"}, "can write text"),
        ("chat/completions", {"response_format": {"type": "json_object", "schema": {"const": "a" * 2**20}}}, "Shorten"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("completions", {"prompt": [[999]]}, "999"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, "128"),
        ("responses", {"input": said({"type": "input_file"})}, "input_file"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "web_search"),
        ("messages", {"max_tokens": None}, "max_tokens is required"),
        ("messages", {"messages": said({"type": "document"})}, "document"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("embeddings", {"input": [[1, 2]]}, "token ids"),
        ("embeddings", {"input": "a", "dimensions": 9999}, "dimensions"),
        ("embeddings", {"input": "a", "model": "ranker"}, "can embed"),
        ("rerank", {"query": "a", "documents": [{"image": "a.png"}]}, "documents"),
    ],
)
def test_what_we_lack_is_refused_by_name(server, path, fields, cause):
    response = server.post(path, {"messages": HI, "max_tokens": 1} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error") and cause in error["message"]
    assert error.keys() == ({"type", "message"} if path == "messages" else {"type", "message", "param", "code"})


def test_harmless_fields_are_ignored_and_unknown_ones_are_logged_once(server, caplog):
    fields = {"messages": HI, "max_tokens": 1, "user": "a", "store": True, "mirostat": 0, "audio": None, "stop": []}
    fields |= {"min_tokens": 1, "ignore_eos": True}
    assert [server.post("chat/completions", fields | {"novelty": 1}).status_code for _ in range(2)] == [200, 200]
    assert [record.args for record in caplog.records if record.levelname == "WARNING"] == [("novelty",)]


@pytest.mark.parametrize("path", full_bodies())
def test_no_damaged_request_is_a_fault_of_the_server(server, path, caplog):
    body, rng = full_bodies()[path], np.random.default_rng(0)
    assert server.post(path, body).status_code == 200
    for _ in range(150):
        content = json.dumps(damaged(body, rng)).replace("Infinity", "1e999")
        assert server.http.post(f"/v1/{path}", content=content).status_code in (200, 400, 404), content
    for content in (b"", b"{", b"\xff\xfe\xfd", b"[" * 99999, b'{"top_p": NaN}', b"9" * 9999):
        assert server.http.post(f"/v1/{path}", content=content).status_code == 400
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
