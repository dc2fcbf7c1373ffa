"""The fields that the APIs share, with those that llama.cpp's server and vLLM have added to them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, defstruct, field

from bitmill.base import cancellation
from bitmill.engine.request import Request
from bitmill.engine.sampling import TokenLogprobs
from bitmill.server import limits
from bitmill.server.errors import Json
from bitmill.server.validation import validated
from bitmill.text.sampling_params import MAX_TOP_LOGPROBS, MIN_TOP_P, NUMBERS
from bitmill.text.tokenizers.tokenizer import Tokenizer

_NEVER: tuple[Any, ...] = ()
_EMPTY: tuple[Any, ...] = ("", [], {}, False)
# What would change an answer, and the values with which it would not.
UNSUPPORTED = {
    **dict.fromkeys(("audio", "moderation", "web_search_options", "function_call"), _NEVER),
    **dict.fromkeys(("functions", "suffix", "background", "conversation", "previous_response_id"), _EMPTY),
    **dict.fromkeys(("container", "mcp_servers", "thread", "compaction", "documents", "chat_template"), _EMPTY),
    **dict.fromkeys(("grammar", "json_schema", "lora", "samplers", "images", "image_data", "options"), _EMPTY),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), _EMPTY),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words", "use_beam_search"), _EMPTY),
    **dict.fromkeys(("include_stop_str_in_output", "truncate_prompt_tokens", "prompt_logprobs", "echo"), _EMPTY),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,)),
    **dict.fromkeys(("min_tokens", "n_probs"), (0,)),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("top_n_sigma", "repeat_last_n", "n_predict"), (-1,)),
    "add_generation_prompt": (True,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
HARMLESS = [
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "cache_control"),
    *("client_metadata", "storage_routing", "access_programs", "max_tool_calls", "keep_alive"),
    *("diagnostics", "inference_geo", "speed", "user_profile_id", "workspace_id"),
    *("truncation", "context_management"),  # They shorten a chat that is too long, and we refuse one.
]

Stop = Annotated[str, Meta(max_length=limits.STOP_CHARACTERS)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=limits.STOPS)]
Choices = Annotated[int, Meta(ge=1, le=limits.CHOICES)]
TokenLimit = Annotated[int, Meta(ge=-1, le=2**31)]  # -1 is llama.cpp's spelling of no limit.
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

# `SamplingParams` checks their ranges.
_Numbers: Any = defstruct(
    "_Numbers", [(name, each.kind | int | None, None) for name, each in NUMBERS.items()], kw_only=True
)


class GenerationRequest(_Numbers, kw_only=True):  # type: ignore[misc, call-arg]
    model: str | None = None
    stream: bool = False
    repeat_penalty: float | int | None = None
    logit_bias: Json | None = None
    ignore_eos: bool = False
    chat_template_kwargs: Json | None = None
    # These name its party.
    cache_salt: str = ""
    user: str = ""
    safety_identifier: str = ""
    user_profile_id: str = ""
    metadata: Any = None

    def sampling(self, stop: str | list[str]) -> Json:
        """Returns keywords for `SamplingParams`, from other servers' spellings too."""
        own = {name: getattr(self, name) for name in NUMBERS}
        own["top_k"] = 0 if self.top_k == -1 else self.top_k
        own["top_p"] = MIN_TOP_P if self.top_p == 0 else self.top_p
        own["seed"] = None if self.seed in (None, -1) else self.seed + 2**64 * (self.seed < 0)
        own["repetition_penalty"] = self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty
        stops = list(filter(None, [stop] if isinstance(stop, str) else stop))
        return own | {"logit_bias": self.logit_bias, "ignore_eos": self.ignore_eos, "stop": stops}

    def template_args(self, effort: str | None, thinks: bool | None = None) -> Json:
        """Returns the variables for the chat template, which uses those that it knows."""
        arguments: Json = {}
        if thinks is None and effort:
            thinks = effort != "none"
        if thinks is not None:
            arguments |= {"enable_thinking": thinks, "thinking": thinks}
        if effort:
            arguments["reasoning_effort"] = effort
        return arguments | (self.chat_template_kwargs or {})


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    text: str = field(name="refusal")


class Reasoning(Struct):
    effort: str | None = None


class NamedSchema(Struct):
    schema: Json
    strict: bool | None = None


class ResponseFormat(Struct):
    """Chat completions have the schema under `json_schema`, and the other APIs have it in place."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None
    schema: Json | None = None
    strict: bool | None = None

    def params(self, path: str) -> Json:
        if self.type == "json_object":
            return {"json_schema": {"type": "object"} if self.schema is None else self.schema, "strict": False}
        if self.type == "json_schema":
            given = self.json_schema or validated({"schema": self.schema, "strict": self.strict}, NamedSchema, path)
            return {"json_schema": given.schema, "strict": bool(given.strict)}
        return {}


class _Named(Struct):
    name: str


class _AllowedTool(Struct):
    name: str | None = None
    function: _Named | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_AllowedTool] = []

    def params(self, functions: list[Json]) -> Json:
        names = [(each.function or each).name for each in self.tools]
        return {"tools": [each for each in functions if each.get("name") in names], "tool_choice": self.mode}


def texts_of(content: str | Sequence[Any] | None) -> list[str]:
    """Returns the texts of a string, or of a list of parts that each have a `text`."""
    parts: Sequence[Any] = [TextPart(content)] if isinstance(content, str) else content or ()
    return [part.text for part in parts]


def timings_of(request: Request) -> Json:
    """As llama.cpp's server has them."""
    timings: Json = {"cache_n": request.cached_tokens}
    for phase, own in (("prompt", request.prefill_timing), ("predicted", request.decode_timing)):
        timings |= {f"{phase}_n": own.tokens, f"{phase}_ms": 1000 * own.seconds, f"{phase}_per_second": own.per_second}
    return timings


def token_text(tokenizer: Tokenizer, token: int) -> str:
    cancellation.check()
    return tokenizer.bytes_of(token).decode(errors="backslashreplace")


def logprobs_json(tokenizer: Tokenizer, logprobs: TokenLogprobs) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": token_text(tokenizer, token), "bytes": list(tokenizer.bytes_of(token)), "logprob": logprob}

    return entry(logprobs.token, logprobs.logprob) | {"top_logprobs": [entry(*each) for each in logprobs.top_logprobs]}
