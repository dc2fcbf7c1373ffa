"""Ollama's API, through its Python client, and the paths of llama.cpp and Cohere."""

import json

import numpy as np
import ollama
import pytest
from encoders import write_encoder
from scripting import script, with_template
from serving import events, serving
from tiny_model import TEMPLATE, write_model
from tool_calls import END, FAMILIES, TOOLS, WEATHER, family

import bitmill

HI = [{"role": "user", "content": "Hi"}]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "plain": bitmill.load(write_model(new("plain"))),
        "embedder": bitmill.load_encoder(write_encoder(new("embedder"))),
        "ranker": bitmill.load_encoder(write_encoder(new("ranker"), ranks=True)),
    }


@pytest.fixture(scope="module")
def server(models):
    with serving(models) as clients:
        yield clients


def test_options_streams_and_timings(server, models):
    options = {"temperature": 1.2, "seed": 3, "num_predict": 20, "repeat_penalty": 1.5, "repeat_last_n": 4}
    settings = {"temperature": 1.2, "seed": 3, "max_tokens": 20, "repetition_penalty": 1.5, "penalty_last_n": 4}
    expected = models["plain"].complete(HI, logprobs=True, **settings)
    whole = server.ollama.chat("plain", HI, options=options | {"num_ctx": 2048}, logprobs=True)
    *parts, last = server.ollama.chat("plain", HI, options=options, stream=True)
    assert whole.message.content == "".join(each.message.content for each in parts) == expected.text
    assert [each.logprob for each in whole.logprobs] == expected.logprobs
    assert (last.done_reason, last.eval_count, last.prompt_eval_count) == ("length", 20, expected.prompt_tokens)
    assert last.total_duration > last.load_duration + last.prompt_eval_duration + last.eval_duration > 3


def test_generate_goes_on_from_its_context(server, models):
    options = {"temperature": 0, "num_predict": 5}
    first = server.ollama.generate("plain", "Hi", system="Be brief.", options=options)
    second = server.ollama.generate("plain", "More", context=first.context, options=options)
    chat = [{"role": "system", "content": "Be brief."}, *HI, {"role": "assistant", "content": first.response}]
    expected = models["plain"].complete([*chat, {"role": "user", "content": "More"}], temperature=0, max_tokens=5)
    assert (second.response, second.prompt_eval_count) == (expected.text, expected.prompt_tokens)
    assert server.ollama.generate("plain", "Hi", raw=True, options=options).prompt_eval_count == 2


def test_format(server):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(server.ollama.chat("plain", HI, format=schema).message.content) == {"a": 7}
    assert server.ollama.generate("plain", "Hi", format="json", options={"num_predict": 9}).response.lstrip()[0] == "{"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"temperature": "hot"}}, "temperature"),
        ({"think": True}, "does not support thinking"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1, 2, 999]}, "context"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"suffix": "end"}, "filling in the middle"),
        ({"model": "embedder"}, "write text"),
    ],
)
def test_refusals(server, fields, message):
    reply = server.http.post("/api/generate", json={"model": "plain", "prompt": "Hi"} | fields)
    assert reply.status_code == 400 and message in reply.json()["error"]


def test_embedding_and_ranking(server, models):
    expected = models["embedder"].embed(["a", "b c"])
    assert server.ollama.embeddings("embedder", "a").embedding == expected[0].tolist()
    found = server.ollama.embed("embedder", ["a", "b c"], dimensions=8).embeddings
    assert found == pytest.approx(expected[:, :8] / np.linalg.norm(expected[:, :8], axis=1, keepdims=True))
    assert server.ollama.embed("embedder", []).embeddings == []
    for path in ("/rerank", "/v2/rerank"):
        (best,) = server.http.post(path, json={"query": "q", "documents": ["d"]}).json()["results"]
        assert best["relevance_score"] == models["ranker"].rank("q", ["d"])[0]


def test_show_and_version(server):
    shown = server.ollama.show("plain")
    assert shown.capabilities == ["completion", "tools"] and shown.template == TEMPLATE
    assert shown.modelinfo["llama.embedding_length"] == 96
    assert server.ollama.show("embedder").capabilities == ["embedding"]
    assert server.http.head("/").status_code == 200 and server.http.get("/api/version").json()["version"]
    with pytest.raises(ollama.ResponseError, match="not found") as refusal:
        server.ollama.show("other")
    assert refusal.value.status_code == 404


def test_thinking_and_a_round_of_tools(tmp_path):
    *marks, call = FAMILIES["qwen3"]
    model = family(tmp_path, *marks)
    prompts = script(model, [*model.encode(f"<think>Hm.</think>{call}"), END, *b"Snow.", END])
    with serving({"m": model}) as clients:
        message = clients.ollama.chat("m", HI, tools=TOOLS[:1]).message
        assert (message.thinking, message.content) == ("Hm.", "")
        assert [(each.function.name, each.function.arguments) for each in message.tool_calls] == [WEATHER]
        chat = [*HI, message, {"role": "tool", "tool_name": "weather", "content": "-3 degrees"}]
        assert clients.ollama.chat("m", chat, tools=TOOLS[:1]).message.content == "Snow."
    assert "-3 degrees" in model.decode(prompts[-1])


def test_filling_in_the_middle(tmp_path):
    model = with_template(tmp_path, TEMPLATE, FIM)
    prompts = script(model, [*b"x", 261] * 5)
    assert model.complete("a", suffix="<|fim_middle|>").text == "x"
    assert prompts[0] == [258, *b"a", 259, *b"<|fim_middle|>", 260]
    with serving({"m": model}) as clients:
        assert clients.ollama.generate("m", "a", suffix="b").response == "x"
        assert clients.openai.completions.create(model="m", prompt="a", suffix="b").choices[0].text == "x"
        assert prompts[2] == prompts[4] == [258, *b"a", 259, *b"b", 260]
        body = {"input_prefix": "a", "prompt": "c", "input_suffix": "", "input_extra": [{"filename": "f", "text": "t"}]}
        assert clients.http.post("/infill", json=body).json()["content"] == "x"
        assert prompts[6] == [261, *b"f\nt\n", 258, *b"ac", 259, 260]
        assert [each["stop"] for each in events(clients.http.post("/infill", json=body | {"stream": True}))] == [0, 1]


def test_tokenize_and_continuing(server, models):
    def count(**fields):
        reply = server.post("chat/completions", {"messages": chat, "max_tokens": 1} | fields).json()
        return reply["usage"]["prompt_tokens"] if "usage" in reply else reply["error"]["param"]

    assert server.http.post("/tokenize", json={"content": "é"}).json()["tokens"] == [*"é".encode()]
    assert server.http.post("/detokenize", json={"tokens": [*"é".encode()]}).json()["content"] == "é"
    chat = [*HI, {"role": "assistant", "content": "Well"}]
    continued = server.http.post("/tokenize", json={"messages": chat}).json()["tokens"]
    assert models["plain"].decode(continued).endswith("Well")
    assert count() == count(continue_final_message=True, add_generation_prompt=False) == len(continued)
    assert count(continue_final_message=False) > len(continued)
    chat = HI
    assert count(continue_final_message=True) == "continue_final_message"


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_are_streamed_as_they_are_written(name, tmp_path):
    model = family(tmp_path, *FAMILIES[name][:2])
    arguments = {"days": 12, "city": 'A long "name" <b> \\ é😀\n  of a place, far away'}
    written = model.loaded.processor.template.output_format.tool_parser.write([("weather", arguments)])
    script(model, [*model.encode(written), END] * 3)
    function = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
    with serving({"m": model}) as clients:
        chunks = clients.openai.chat.completions.create(
            model="m", messages=HI, tools=[{"function": function}], stream=True
        )
        calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        assert len(calls) > 10 and {call.index for call in calls} == {0} and calls[0].function.name == "weather"
        assert json.loads("".join(call.function.arguments for call in calls)) == arguments
        tools = [{"name": "weather", "input_schema": function["parameters"]}]
        with clients.anthropic.messages.stream(model="m", messages=HI, tools=tools, max_tokens=400) as stream:
            assert [block.input for block in stream.get_final_message().content] == [arguments]
        with clients.openai.responses.stream(model="m", input="Hi", tools=[{"type": "function", **function}]) as stream:
            assert [json.loads(item.arguments) for item in stream.get_final_response().output] == [arguments]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_two_streamed_calls_and_one_that_breaks_off(name, tmp_path):
    model = family(tmp_path, *FAMILIES[name][:2])
    calls = [("weather", {"city": f"The {which} of two cities"}) for which in ("first", "second")]
    written = model.loaded.processor.template.output_format.tool_parser.write(calls)
    script(model, [*model.encode(written), END, *model.encode(written.partition(" cities")[0]), END])
    with serving({"m": model}) as clients:
        for texts, reason in (
            ([json.dumps(each) for _, each in calls], "tool_calls"),
            (['{"city": "The first of two'], "stop"),
        ):
            chunks = list(clients.openai.chat.completions.create(model="m", messages=HI, tools=TOOLS[:1], stream=True))
            joined = {}
            for part in (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()):
                joined[part.index] = joined.get(part.index, "") + part.function.arguments
            assert (list(joined.values()), chunks[-1].choices[0].finish_reason) == (texts, reason)
