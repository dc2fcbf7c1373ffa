"""The messages so far, and the settings of the next answer."""

from dataclasses import dataclass, field
from typing import Any

from bitmill.cli import terminal
from bitmill.cli.chat import answers
from bitmill.engine.model import Model
from bitmill.engine.request import Request
from bitmill.engine.settings import Prompt, Settings, encode_prompt
from bitmill.text.limits import PromptTooLong

Message = dict[str, Any]


@dataclass
class Conversation:
    model: Model
    settings: Settings
    system: str | None
    is_markdown: bool
    turns: list[Message] = field(default_factory=list)  # The user's and the model's.

    @property
    def messages(self) -> list[Message]:
        return self._with_system(self.turns)

    @property
    def is_chat(self) -> bool:
        """Or else each text is continued by itself."""
        return not self.settings.get("raw") and bool(self.model._template.source)

    def request(self, text: str) -> Request:
        """For one message, with no history."""
        turn = self._with_system([{"role": "user", "content": text}])
        return self.model._request(turn if self.is_chat or self.system is not None else text, self.settings)

    def show(self, request: Request) -> None:
        is_free = self.is_chat and all(self.settings.get(form) is None for form in ("json_schema", "regex"))
        answers.show(self.model, request, is_markdown=self.is_markdown and is_free)
        answers.note_speed(self.model, request, self.settings.get("max_tokens"))

    def answer(self, text: str) -> None:
        """Ctrl-C stops it, and keeps what was said so far."""
        turns = self._fitting([*self.turns, {"role": "user", "content": text}]) if self.is_chat else []
        request = self.model._request(self._with_system(turns), self.settings) if turns else self.request(text)
        try:
            self.show(request)
        except KeyboardInterrupt:
            terminal.note("Stopped.", "yellow")
        if turns and request.pieces:
            self.turns = [*turns, {"role": "assistant", "content": "".join(piece.raw for piece in request.pieces)}]

    def check(self) -> None:
        """Refuses now what would fail with the next message."""
        self.request("Hello")

    def _with_system(self, turns: list[Message]) -> list[Message]:
        return turns if self.system is None else [{"role": "system", "content": self.system}, *turns]

    def _fitting(self, turns: list[Message]) -> list[Message]:
        """Without as many of the oldest exchanges as it takes to leave room for an answer."""
        context = self.model._decoder.graph.context
        wanted = min(self.settings.get("max_tokens") or context, context // 4)
        for first in (index for index, turn in enumerate(turns) if turn["role"] == "user"):
            try:
                if context - self._length(self._with_system(turns[first:])) >= wanted:
                    break
            except PromptTooLong:
                if first == len(turns) - 1:  # A message that is too long by itself is refused, and costs no history.
                    raise
        if first > next(index for index, turn in enumerate(turns) if turn["role"] == "user"):
            terminal.note(f"The context is full, so the oldest {first} messages are dropped.", "yellow")
            return turns[first:]
        return turns

    def _length(self, prompt: Prompt) -> int:
        return len(encode_prompt(self.model._conventions, self.model._decoder.graph, prompt, self.settings)[0])
