"""llama.cpp's `/infill`, and `/tokenize` and `/detokenize` with the fields of both llama.cpp and vLLM."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field

from bitmill.engine.request import TokenOutput
from bitmill.engine.request_factory import checked_ids, encode_chat
from bitmill.server.apis import common
from bitmill.server.apis.common import GenerationRequest, Stops, TokenLimit
from bitmill.server.apis.handler import ApiHandler, GenerationHandler, Job
from bitmill.server.claim import Claim
from bitmill.server.errors import ApiError, Json
from bitmill.text.infill import InfillPrompt
from bitmill.text.limits import MAX_CHARACTERS
from bitmill.text.tokenizers.detokenizer import detokenize
from bitmill.text.tools.definitions import Tools


class _File(Struct):
    text: str = ""
    filename: str = ""


class _InfillRequest(GenerationRequest, kw_only=True):  # type: ignore[call-arg]
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[_File] = field(default_factory=list)
    prompt: str = ""  # The start of the line that is being typed.
    n_predict: TokenLimit = -1
    stop: Stops = ""
    # Editors send these so that a suggestion is short. `n_predict` bounds it here.
    samplers: Any = None
    n_indent: Any = None
    t_max_prompt_ms: Any = None
    t_max_predict_ms: Any = None
    response_fields: Any = None


class Infill(GenerationHandler):
    request_type = _InfillRequest
    id_prefix = ""

    def read(self, request: _InfillRequest, fields: Json) -> Job:
        files = [(each.filename, each.text) for each in request.input_extra]
        prompt = InfillPrompt(request.input_prefix + request.prompt, request.input_suffix, files)
        max_tokens = None if request.n_predict == -1 else request.n_predict
        return Job([prompt], request.sampling(request.stop) | {"max_tokens": max_tokens})

    def whole(self) -> Json:
        return self._ending() | {"content": "".join(output.raw for output in self.requests[0].outputs)}

    def first_events(self) -> list[Json]:
        return []

    def on_output(self, index: int, output: TokenOutput) -> Iterator[Json]:
        if output.raw:
            yield {"content": output.raw, "stop": False}

    def on_end(self, index: int) -> Iterator[Json]:
        yield self._ending() | {"content": ""}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.for_openai()

    def _ending(self) -> Json:
        (request,) = self.requests
        word = request.parser.stop_string
        return {
            "model": self.name,
            "stop": True,
            "stop_type": "word" if word else "limit" if request.finish_reason == "length" else "eos",
            "stopping_word": word,
            "truncated": False,
            "tokens_predicted": request.answer_length,
            "tokens_evaluated": request.prompt_length,
            "tokens_cached": request.cached_tokens,
            "timings": common.timings_of(request),
        }


class _TokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    content: str = ""  # This and the next three are llama.cpp's.
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None  # And the rest vLLM's.
    add_special_tokens: bool = True
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None


class Tokenize(ApiHandler):
    request_type = _TokenizeRequest
    unsupported = common.UNSUPPORTED

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        given = self.validate(fields)
        _, model = claim.language_model(given.model)
        tokenizer = model.processor.tokenizer
        if given.messages is not None:
            tools = Tools.checked(given.tools, None, True)
            ids = encode_chat(model, given.messages, MAX_CHARACTERS, tools, given.chat_template_kwargs).ids
        elif given.prompt is not None:
            ids = tokenizer.encode(given.prompt, add_start=given.add_special_tokens)
        else:
            ids = tokenizer.encode(given.content, add_start=given.add_special, parse_specials=given.parse_special)
        tokens = [{"id": id, "piece": _piece(tokenizer.bytes_of(id))} for id in ids] if given.with_pieces else ids
        self._whole = {"tokens": tokens, "count": len(ids), "max_model_len": model.context}

    def whole(self) -> Json:
        return self._whole


class _DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


class Detokenize(ApiHandler):
    request_type = _DetokenizeRequest

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        given = self.validate(fields)
        _, model = claim.language_model(given.model)
        self._text = detokenize(model.processor.tokenizer, checked_ids(given.tokens, model.graph))

    def whole(self) -> Json:
        return {"content": self._text, "prompt": self._text}


def _piece(token: bytes) -> str | list[int]:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return list(token)
