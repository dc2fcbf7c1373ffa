"""OpenAI's `/v1/completions`: text that is continued with no template."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from bitmill.engine.request import TokenOutput
from bitmill.engine.sampling import TokenLogprobs
from bitmill.server import limits
from bitmill.server.apis import common
from bitmill.server.apis.choices import ChoicesHandler, ChoicesRequest
from bitmill.server.apis.common import (
    TokenLimit,
    TopLogprobs,
)
from bitmill.server.apis.handler import Job
from bitmill.server.errors import Json
from bitmill.server.validation import refuse
from bitmill.text.tokenizers.detokenizer import detokenize

_DEFAULT_TOKENS = 16

_Scored = tuple[int, TokenLogprobs | None]  # A prompt's first token has none.


class _Request(ChoicesRequest, kw_only=True):  # type: ignore[call-arg]
    prompt: str | list[str | int | list[int]]  # Text or token ids, or several of those.
    max_tokens: TokenLimit = _DEFAULT_TOKENS
    logprobs: TopLogprobs | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int = 1


class Completions(ChoicesHandler):
    request_type = _Request
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def read(self, request: _Request, fields: Json) -> Job:
        given = request.prompt
        prompts: list[Any] = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if not all(isinstance(each, str) or _are_ids(each) for each in prompts):
            refuse("prompt", "must be a string or a list of token ids, or a list of those.")
        if request.n * len(prompts) > limits.CHOICES:
            refuse("prompt", f"and n ask for over {limits.CHOICES} answers. Send them in several requests.")
        if request.best_of not in (1, request.n):
            refuse("best_of", "would change the answer, and bitmill does not support it. Leave it out.")
        if request.echo and request.suffix:
            refuse("echo", "cannot go with a suffix. Leave one out.")
        self._echoes = request.echo
        self._echoed_prompts = prompts if request.echo else []
        self._has_logprobs = request.logprobs is not None
        self._offsets: Counter[int] = Counter()
        self._echoed: set[int] = set()
        params = {
            "raw": True,
            "suffix": request.suffix or None,
            "max_tokens": None if request.max_tokens == -1 else request.max_tokens,
            "logprobs": self._has_logprobs,
            "top_logprobs": request.logprobs,
        }
        return Job(prompts, params | request.shared_params(), request.n, request.echo and self._has_logprobs)

    @property
    def kept(self) -> object:
        return self.job.params, self._echoed_prompts * self.job.n

    def choice(self, index: int) -> Json:
        return self._part(index, self.requests[index].outputs)

    def first_events(self) -> list[Json]:
        return []

    def on_output(self, index: int, output: TokenOutput) -> Iterator[Json]:
        part = self._part(index, [output])
        if part["text"] or (self._has_logprobs and part["logprobs"]["tokens"]):
            yield self.chunk(index, **part)

    def on_end(self, index: int) -> Iterator[Json]:
        yield self.chunk(index, text="", finish_reason=self.requests[index].finish_reason)

    def _part(self, index: int, outputs: list[TokenOutput]) -> Json:
        """An answer's first part begins with any echo."""
        text = "".join(output.raw for output in outputs)
        scored: list[_Scored] = [(output.logprobs.token, output.logprobs) for output in outputs if output.logprobs]
        if self._echoes and index not in self._echoed:
            self._echoed.add(index)
            request = self.requests[index]
            prompt = self._echoed_prompts[index // self.job.n]
            text = (prompt if isinstance(prompt, str) else detokenize(self.tokenizer, request.prompt)) + text
            scored = [*zip(request.tokens, [None, *request.prompt_logprobs], strict=False), *scored]
        return {"text": text, "logprobs": self._logprobs(index, scored, text) if self._has_logprobs else None}

    def _logprobs(self, index: int, scored: list[_Scored], text: str) -> Json:
        def with_top_logprobs(logprobs: TokenLogprobs) -> dict[str, float]:
            entries = (*logprobs.top_logprobs, (logprobs.token, logprobs.logprob))
            return {common.token_text(self.tokenizer, token): logprob for token, logprob in entries}

        offsets = []
        for token, logprobs in scored:
            offsets.append(self._offsets[index])
            token_bytes = self.tokenizer.bytes_of(token)
            is_start = logprobs is None and token in self.tokenizer.start
            is_unwritten = is_start and not text.startswith(token_bytes.decode(errors="replace"))
            self._offsets[index] += 0 if is_unwritten else _characters_begun(token_bytes)
        return {
            "tokens": [common.token_text(self.tokenizer, token) for token, _ in scored],
            "token_logprobs": [logprobs and logprobs.logprob for _, logprobs in scored],
            "top_logprobs": [logprobs and with_top_logprobs(logprobs) for _, logprobs in scored],
            "text_offset": offsets,
        }


def _are_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(type(token) is int for token in prompt)


def _characters_begun(token_bytes: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in token_bytes)
