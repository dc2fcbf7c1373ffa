"""Tool calls, thoughts and constrained answers."""

import json
import re

import jsonschema
import numpy as np
import pytest
from engines import (
    request_for,
    without_speculation,
)
from scripting import prompt_of, script, with_template
from tiny_model import TEMPLATE
from tool_calls import END, FAMILIES, SCHEMA, TOOLS, WEATHER, family, validated_answers


def said(model, text, **settings):
    script(model, [*model.encode(text), END])
    return model.complete("?", max_tokens=None, **settings)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_calls_are_parsed(name, tmp_path):
    *marks, call = FAMILIES[name]
    model = family(tmp_path, *marks)
    done = said(model, f"Let me see.\n{call}", tools=TOOLS)
    assert (done.text, done.finish_reason) == ("Let me see.", "tool_calls")
    assert [(each.name, each.arguments) for each in done.tool_calls] == [WEATHER]
    assert said(model, call).tool_calls == []
    broken = said(model, f"Well \n{(start := call[: call.index('days') + 4])}", tools=TOOLS)
    assert (broken.tool_calls, broken.finish_reason) == ([], "stop") and re.match("(?s)Well.*12.*days", broken.text)
    done = said(model, start + "<|python_tag|>" * (name == "llama3") + call, tools=TOOLS)
    assert [(each.name, each.arguments) for each in done.tool_calls] == [WEATHER]
    assert not [token for token in marks[1] if token in broken.text + done.text]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_is_enforced(name, tmp_path):
    model = family(tmp_path, *FAMILIES[name][:2])
    bias = dict.fromkeys(range(128, 256), -99) | {END: 3, ord("]"): 4}
    names = set()
    for seed, choice in enumerate(["required", "weather", {"type": "function", "function": {"name": "weather"}}] * 6):
        settings = {"temperature": 9, "top_k": 0, "seed": seed, "logit_bias": bias, "max_tokens": 900}
        done = model.complete("?", tools=TOOLS, tool_choice=choice, **settings)
        assert (done.finish_reason, done.text) == ("tool_calls", ""), model.decode(done.token_ids)
        assert choice == "required" or [call.name for call in done.tool_calls] == ["weather"]
        assert len({call.id for call in done.tool_calls}) == len(done.tool_calls)
        for call in done.tool_calls:
            jsonschema.validate(call.arguments, SCHEMA if call.name == "weather" else {"maxProperties": 0})
            names |= call.arguments.keys()
    assert names > {"days", "city"}


def awkward_argument(rng, markers, depth=0):
    """A schema that allows few values, and the one that is wanted: it looks like another type, or like syntax."""
    pieces = [*markers, *"\"'\\{}[](),:=\n <>é", "12", "true", "null", "</parameter>", "a", "b", "\n</parameter>\n"]
    kind = rng.integers(5 if depth > 1 else 7)
    if kind < 2:
        return {"type": "string"}, "".join(rng.choice(pieces, rng.integers(4)))
    if kind == 2:
        value = int(rng.choice([7, 2**53 + 1, -(2**63) + 1]))
        return {"type": "integer", "minimum": value, "maximum": value}, value
    if kind == 3:
        return {"anyOf": [{"type": "string"}, {"type": ["integer", "null"]}]}, [12, "12", None, "null"][rng.integers(4)]
    if kind == 4:
        return {"enum": (values := ["1", "true", " a ", 1.5, False])}, values[rng.integers(5)]
    schema, value = awkward_argument(rng, markers, depth + 1)
    if kind == 5:
        return {"type": "array", "items": schema, "maxItems": 2}, [value]
    return {"properties": {"a b": schema}, "required": ["a b"], "type": "object"}, {"a b": value}


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_grammar_lets_through_parses_back(name, tmp_path):
    """The grammar is walked at random, with a bias to markers and syntax. Each walk must give one valid call."""
    signs, specials, _ = FAMILIES[name]
    model, rng = family(tmp_path, signs, specials), np.random.default_rng(0)
    markers = [*specials, *model.loaded.processor.template.output_format.tool_parser.markers]

    def forward(chunks):
        hidden, logits = type(model._decoder).forward(model._decoder, chunks)
        logits[:] = rng.normal(size=logits.shape)
        if not wanted:
            text = str(rng.choice([*markers, *'"\\{}[](),:\n <>1', "null", *["\n</parameter>\n"] * 3]))
            wanted.extend(model.encode(text) if rng.random() < 0.6 else text.encode())
        logits[:, 32:127] += 3
        logits[:, [*b'"]}),\n', END, *range(258, 258 + len(specials))]] += rng.choice([0, 3, 9], p=[0.6, 0.2, 0.2])
        logits[:, wanted.pop(0)] += 20
        return hidden, logits

    model._decoder.forward, wanted, whole = forward, [], 0
    without_speculation(model)
    for _ in range(25):
        properties = {key: awkward_argument(rng, markers)[0] for key in ("a", "b_2")}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        tools = [{"name": "f", "parameters": schema, "strict": True}]
        done = model.complete("?", tools=tools, tool_choice="f", max_tokens=500, stop=["a", "\n"])
        if done.finish_reason != "length":
            assert (done.text, [call.name for call in done.tool_calls]) == ("", ["f"]), model.decode(done.token_ids)
            jsonschema.validate(done.tool_calls[0].arguments, schema)
            whole += 1
    assert whole >= 12


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_only_one_value_fits_comes_back_as_that(name, tmp_path):
    signs, specials, _ = FAMILIES[name]
    model, rng, enforced = family(tmp_path, signs, specials), np.random.default_rng(1), 0
    for seed in range(12):
        arguments = {key: awkward_argument(rng, specials)[1] for key in ("a", "b_2")}
        schema = {"properties": {key: {"const": each} for key, each in arguments.items()}, "required": [*arguments]}
        try:
            done = model.complete("?", tools=[{"name": "f", "parameters": schema}], tool_choice="f", seed=seed)
        except ValueError as error:  # A bare string cannot hold the tag that ends it.
            assert "cannot be enforced" in str(error)
            continue
        assert json.dumps([call.arguments for call in done.tool_calls]) == json.dumps([arguments])
        enforced += 1
    assert enforced >= 8


def test_stop_strings_leave_thoughts_calls_and_enforced_answers_alone(tmp_path):
    assert family(tmp_path).generate("?", json_schema={"const": "a.b" * 99}, stop=".") == json.dumps("a.b" * 99)
    model = family(tmp_path, *FAMILIES["qwen3"][:2])
    done = said(model, "<think>One. Two</think>Three. Four", stop=".")
    assert (done.reasoning, done.text) == ("One. Two", "Three")
    assert len(said(model, FAMILIES["qwen3"][2], tools=TOOLS, stop=",").tool_calls) == 1


def test_an_answer_that_the_context_cuts_is_no_string(tmp_path):
    with pytest.raises(ValueError, match="context was full"):
        family(tmp_path).generate("?", regex="a{3000}")


@pytest.mark.parametrize("value", [2**53 + 1, -1234567890123456789])
@pytest.mark.parametrize("keywords", [["const"], ["minimum", "maximum"]])
def test_large_integers_stay_exact(value, keywords, tmp_path):
    schema = {
        "type": "array",
        "minItems": 1,
        "maxItems": 1,
        "items": {"type": "integer"} | dict.fromkeys(keywords, value),
    }
    assert json.loads(family(tmp_path).generate("?", json_schema=schema)) == [value]


@pytest.mark.parametrize(
    ("signs", "opening", "text"),
    [
        ("", "", "<think>\nHmm <b>\n</think>\n\nYes <think> "),
        ("", "<think>\n", "Hmm <b></think>Yes <think> "),
        ("[THINK]", "", "[THINK]Hmm <b>[/THINK]Yes <think> "),
        ("<channel|>", "", "<|channel>thought\nHmm <b>\n<channel|>Yes <think> "),
        (
            "<|channel|>",
            "",
            "<|channel|>analysis<|message|>Hmm <b><|end|><|start|>assistant<|channel|>final<|message|>Yes <think> ",
        ),
    ],
)
def test_thoughts_are_told_from_text(signs, opening, text, tmp_path):
    model = family(tmp_path, signs, opening=opening)
    done = said(model, text)
    assert (done.reasoning, done.text) == ("Hmm <b>", "Yes <think> ")
    for size in (2, 5, 999):
        reader = request_for(model, "?").parser
        deltas = [reader.read(text[i : i + size], "stop" * (i + size >= len(text))) for i in range(0, len(text), size)]
        assert ("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)) == ("Hmm <b>", "Yes <think> ")
    script(model, [*text.encode(), END])
    assert model.generate("?") == text


def test_a_constraint_waits_for_the_thought(tmp_path):
    model = family(tmp_path, specials=["<think>", "</think>"], opening="<think>\n")
    settings = {"regex": "yes|no", "temperature": 1, "top_k": 0, "logit_bias": {259: 3}}
    answers = [model.complete("?", seed=seed, **settings) for seed in range(4)]
    assert any(done.reasoning for done in answers) and {done.text for done in answers} <= {"yes", "no"}


def test_what_a_template_leaves_out_goes_into_the_text(tmp_path):
    model = family(tmp_path, "<|tool_call|>", ["<|tool_call|>"])
    script(model, [258, *b'[{"name": "time", "arguments": {"a": "<|im_end|>"}}]', END])
    (call,) = model.complete("?", tools=TOOLS).tool_calls
    chat = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, {"role": "user", "content": "?"}]
    chat += [{"role": "assistant", "content": None, "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": call.id, "content": "Noon"}]
    ids = request_for(model, chat, tools=TOOLS).tokens
    text = model.decode(ids)
    assert re.match(r'<.im_start.>system\nBe brief\..*"name": "weather".*"name": "time"', text, re.DOTALL)
    assert '<|tool_call|>[{"name": "time", "arguments": {"a": "<|im_end|>"}}]' in text and "Noon" in text
    assert (ids.count(258), ids.count(END)) == (2, 4)


def test_a_template_gets_tools_calls_and_arguments(tmp_path):
    template = """{{ tools | tojson }}|{{ mood }}|
        {%- for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments.word }}{% endfor %}
        {{- m.name }}{{ m.content }}{% endfor %}"""
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"word": "now"}'}}
    chat = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Noon"}]
    model = with_template(tmp_path, template)
    ids = request_for(model, chat, tools=TOOLS[1:], template_args={"mood": "<|im_end|>"}).tokens
    tools, rest = bytes(ids).decode().split("|", 1)
    assert json.loads(tools)[0]["function"]["name"] == "time" and rest == "<|im_end|>|nowtimeNoon"


def test_the_assistants_last_message_is_continued(tmp_path):
    model = family(tmp_path)
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "It is "}]
    assert model.complete(chat, regex="It is (late|early)").text in ("late", "early")
    with pytest.raises(ValueError, match="does not begin as regex"):
        model.complete(chat, regex="No")
    assert prompt_of(family(tmp_path), chat)[-17:] == [256, *b"assistant\nIt is "]


@pytest.mark.parametrize(
    ("format", "real", "unreal"),
    [
        ("date", ["2024-02-29", "2000-02-29", "0001-12-31"], ["2023-02-29", "1900-02-29", "0000-01-01", "2023-04-31"]),
        ("time", ["23:59:59Z"], ["10:30:60Z"]),
        ("date-time", ["2024-02-29T10:30:59.5+01:00"], ["2025-02-29T10:30:00Z", "2024-02-29T10:30:60Z"]),
    ],
)
def test_dates_and_times_are_real_ones(tmp_path, format, real, unreal):
    own = {"type": "string", "format": format, "pattern": "^[0-9]"}
    schema = {"properties": {"enum": own, "format": {"const": {"format": format}}}, "required": ["enum", "format"]}
    model = family(tmp_path)
    for text in real + unreal:
        wanted = json.dumps({"enum": text, "format": {"format": format}})
        script(model, wanted.encode() * 2)
        found = model.complete([0], json_schema=schema, max_tokens=len(wanted), temperature=0).text
        assert (found == wanted) == (text in real)


def test_answers_fit_their_schemas(tmp_path):
    assert validated_answers(family(tmp_path), "?", 200, temperature=1, top_k=0) > 190


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be enforced.*uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema cannot be enforced"),
        ({"json_schema": {"const": "a" * (1 << 20)}}, "Shorten"),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"regex": "a(?=b)"}, "regex cannot be enforced"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"tools": TOOLS, "tool_choice": "date"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "tool_choice must be"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS, "raw": True}, "chat template"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        family(tmp_path).stream("?", **settings)


@pytest.mark.parametrize("pattern", [r"\d{3}/é+\.", r"^(a|b c)\n\w$", ""])
def test_an_answer_matches_its_regex(pattern, tmp_path):
    assert re.fullmatch(pattern, family(tmp_path).generate("?", regex=pattern, temperature=1, seed=0))


def test_a_python_string_may_hold_a_line_break(tmp_path):
    model = family(tmp_path, *FAMILIES["lfm"][:2])
    (call,) = said(model, "<|tool_call_start|>[weather(city='a\nb')]<|tool_call_end|>", tools=TOOLS).tool_calls
    assert call.arguments == {"city": "a\nb"}


def test_a_template_with_no_system_role_gets_the_tools_from_the_user(tmp_path):
    model = with_template(tmp_path, "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE)
    assert re.search(
        r'user\n.*"name": "time".*\n\nHi<', model.decode(request_for(model, "Hi", tools=TOOLS[1:]).tokens), re.S
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_strict_tool_leaves_the_text_free_and_enforces_a_call(name, tmp_path):
    model = family(tmp_path, *FAMILIES[name][:2])
    tools = [{"name": "time", "strict": True, "parameters": {"properties": {"n": {"enum": [7]}}, "required": ["n"]}}]
    start = "<|channel|>final<|message|>" * (name == "gpt-oss")
    assert said(model, start + "No <need> {at} all.", tools=tools).text == "No <need> {at} all."
    for opening in model.loaded.processor.template.output_format.tool_parser.start_markers:
        script(model, [*model.encode(f"Well.\n{opening}"), *[END] * 200])
        done = model.complete("?", tools=tools, parallel_tool_calls=False)
        assert (done.text, [call.arguments for call in done.tool_calls]) == ("Well.", [{"n": 7}])
