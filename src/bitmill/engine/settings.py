"""From a caller's prompt and settings to a request. Whatever is wrong with them is refused here."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill import checks
from bitmill.engine.request import Request
from bitmill.engine.sampling import Sampler
from bitmill.graph.recording import Graph
from bitmill.text import limits
from bitmill.text.answers import AnswerReader
from bitmill.text.chat import Opening
from bitmill.text.constraints import Constraint
from bitmill.text.conventions import Conventions
from bitmill.text.generation import Generation
from bitmill.text.grammars import grammar_for
from bitmill.text.messages import Messages, plain_messages
from bitmill.text.stops import StopStrings, check_stops
from bitmill.text.tokenizer import Speller
from bitmill.text.tools import Tools

MOST_ALTERNATIVES = 20
USUAL_TOKENS = 256

Prompt = str | Messages | Sequence[int] | NDArray[np.integer[Any]]


class Settings(TypedDict, total=False):
    """Where a sampling setting is None, it is the model's own."""

    max_tokens: int | None  # 256. None goes on until the context is full.
    temperature: float | None  # 0 always takes the likeliest token.
    top_k: int | None  # 0 sets no limit.
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    raw: bool  # Continue the text, with no chat template.
    template_args: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    json_schema: Mapping[str, Any] | None
    regex: str | None
    logprobs: bool
    top_logprobs: int


_SAMPLING = [each.name for each in fields(Generation) if each.name in Settings.__annotations__]


def make_request(
    conventions: Conventions, graph: Graph, prompt: Prompt, settings: Settings, rated_from: int | None = None
) -> Request:
    if unknown := sorted(settings.keys() - Settings.__annotations__.keys()):
        raise TypeError(f"There is no setting {unknown[0]!r}. The settings are {', '.join(Settings.__annotations__)}.")
    generation = sampling_of(settings, conventions.generation)
    checked_ids([token for token, _ in generation.logit_bias], graph)
    wanted = settings.get("max_tokens", USUAL_TOKENS)
    most_tokens = graph.context if wanted is None else checks.integer("max_tokens", wanted, 0, 2**31)
    alternatives = checks.integer("top_logprobs", settings.get("top_logprobs") or 0, 0, MOST_ALTERNATIVES)
    stops = check_stops(() if (stop := settings.get("stop")) is None else stop)
    tools = tools_of(settings)

    ids, opening = encode_prompt(conventions, graph, prompt, settings, tools)
    style = conventions.template.style if opening else None
    constraint = None
    form = (settings.get("json_schema"), settings.get("regex"))
    if grammar := grammar_for(conventions, graph.vocabulary, opening, tools, *form):
        constraint = Constraint(conventions.token_trie(graph.vocabulary), grammar, opening.begun if opening else "")
    continues = not opening or bool(opening.begun) or constraint is not None
    return Request(
        tokens=ids,
        most_tokens=min(most_tokens, graph.context - len(ids) + 1),
        sampler=Sampler(generation, settings.get("seed"), ids),
        ends=() if settings.get("ignore_eos") and not constraint else conventions.ends,
        speller=Speller(conventions.tokenizer, continues=continues),
        stops=StopStrings(stops if constraint else [*generation.stops, *stops]),
        reader=AnswerReader(style, tools, is_thinking=bool(opening and opening.is_thinking), prompt=ids),
        constraint=constraint,
        alternatives=alternatives if settings.get("logprobs") or alternatives else None,
        rated_from=rated_from,
    )


def sampling_of(settings: Settings, own: Generation) -> Generation:
    return own.overridden(**{name: settings.get(name) for name in _SAMPLING})


def tools_of(settings: Settings) -> Tools | None:
    return Tools.checked(settings.get("tools"), settings.get("tool_choice"), settings.get("parallel_tool_calls", True))


def encode_prompt(
    conventions: Conventions, graph: Graph, prompt: Any, settings: Settings, tools: Tools | None = None
) -> tuple[list[int], Opening | None]:
    """With how a chat leaves the answer. Text that is only continued has no `Opening`."""
    template = conventions.template
    arguments = settings.get("template_args")
    is_listed = isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes) and len(prompt) > 0
    are_ids = isinstance(prompt, np.ndarray) or (is_listed and hasattr(prompt[0], "__index__"))
    opening = None
    if template.source and not are_ids and not settings.get("raw"):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt, opening = template.prompt(messages, graph.context, tools, arguments)
    elif (tools or arguments) and (are_ids or isinstance(prompt, str)):
        raise ValueError("tools and template_args need a chat template, and so messages or a string that is not raw.")
    elif isinstance(prompt, str):
        conventions.tokenizer.require_room(prompt, graph.context)
        prompt = conventions.tokenizer.encode(prompt, add_start=True)
    elif not are_ids:
        plain_messages(prompt, graph.context)
        cause = "raw=True takes" if template.source else "This model has no chat template, so it takes"
        raise ValueError(f"{cause} one string to continue, and no messages.")
    if not len(prompt):
        raise ValueError("The prompt is empty. Give the model some text to continue.")
    return checked_ids(limits.require_few_tokens(prompt, graph.context), graph), opening


def checked_ids(ids: ArrayLike, graph: Graph) -> list[int]:
    array = np.asarray(ids)
    count = graph.vocabulary
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"ids must be a list of integers, not {array.dtype} of shape {list(array.shape)}.")
    if len(outside := array[(array < 0) | (array >= count)]):
        raise ValueError(f"Token ids must be from 0 to {count - 1} for this model, but one is {outside[0]}.")
    return list(array.tolist())
