"""What a finished request gives its caller."""

import math
from dataclasses import dataclass, field
from typing import Self

from bitmill.engine.request import Request
from bitmill.text.tools.definitions import ToolCall


@dataclass(frozen=True)
class Completion:
    text: str  # Without reasoning and tool calls.
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str  # "stop", "length" or "tool_calls".
    token_ids: list[int]  # Without the token that ends the turn.
    logprobs: list[float] | None  # One for each of those.
    top_logprobs: list[dict[int, float]] | None
    prompt_tokens: int
    # Only these depend on other requests, or on the machine.
    cached_tokens: int = field(compare=False)  # Of the prompt's.
    drafted_tokens: int = field(default=0, compare=False)  # That speculative decoding verified,
    accepted_tokens: int = field(default=0, compare=False)  # and that proved right.

    @classmethod
    def of(cls, request: Request) -> Self:
        deltas = [output.delta for output in request.outputs]
        scored = [output.logprobs for output in request.outputs if output.logprobs]
        return cls(
            text="".join(delta.text for delta in deltas),
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=[call for delta in deltas for call in delta.tool_calls],
            finish_reason=request.finish_reason,
            token_ids=request.tokens[request.prompt_length :],
            logprobs=None if request.top_logprobs is None else [each.logprob for each in scored],
            top_logprobs=[dict(each.top_logprobs) for each in scored] if request.top_logprobs else None,
            prompt_tokens=request.prompt_length,
            cached_tokens=request.cached_tokens,
            drafted_tokens=request.drafted_tokens,
            accepted_tokens=request.accepted_tokens,
        )


@dataclass(frozen=True)
class Score:
    """The likelihood of a continuation."""

    logprob: float
    is_greedy: bool  # Whether each of its tokens was the likeliest.
    token_ids: list[int]
    logprobs: list[float]

    @classmethod
    def of(cls, request: Request) -> Self:
        scored = request.prompt_logprobs
        logprobs = [each.logprob for each in scored]
        is_greedy = all(each.is_likeliest for each in scored)
        return cls(math.fsum(logprobs), is_greedy, [each.token for each in scored], logprobs)
