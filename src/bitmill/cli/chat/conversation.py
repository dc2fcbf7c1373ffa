"""The messages so far, and the settings of the next answer."""

import contextlib
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from pathlib import Path

from bitmill.base.image_input import ImageInput
from bitmill.cli import terminal
from bitmill.cli.chat import answers
from bitmill.engine.model import Model
from bitmill.engine.request import Request
from bitmill.engine.request_factory import Prompt, RequestFactory
from bitmill.text.limits import PromptTooLong
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.templates.messages import Message
from bitmill.text.templates.system_messages import ROLES

Content = str | list[Message]  # A user's text, or parts with images.


def image_part(path: Path) -> Message:
    """Reads an image into OpenAI's form, in which a chat is saved."""
    image = ImageInput.from_file(path)
    image.decoded()  # A damaged one is refused now, by its file's name.
    return {"type": "image_url", "image_url": {"url": image.as_data_url()}}


def with_images(images: list[Message], text: str) -> Content:
    return [*images, {"type": "text", "text": text}] if images else text


@dataclass
class Conversation:
    name: str
    model: Model
    params: SamplingParams
    system: str | None
    is_markdown: bool
    turns: list[Message] = field(default_factory=list)  # The user's and the model's, all of them.
    dropped: int = 0  # So many of the oldest have left the context.

    @property
    def messages(self) -> list[Message]:
        return self._with_system(self.turns)

    @property
    def is_chat(self) -> bool:
        """Whether texts are messages of a chat. Otherwise each is continued by itself."""
        return not self.params.raw and bool(self.model.loaded.processor.template.source)

    def request(self, content: Content) -> Request:
        """Builds the request for one message, with no history."""
        turn = self._with_system([{"role": "user", "content": content}])
        if isinstance(content, str) and not self.is_chat and self.system is None:
            return self._factory().request(content)
        return self._factory().request(turn)

    def show(self, request: Request) -> None:
        is_free = self.is_chat and self.params.json_schema is None and self.params.regex is None
        answers.show(self.model, request, is_markdown=self.is_markdown and is_free)
        answers.note_speed(self.model, request, self.params.max_tokens)

    def answer(self, content: Content, attempt: int = 0) -> None:
        """Ctrl-C stops it, and keeps what was said so far. Each further attempt takes the next seed."""
        turns = [*self.turns, {"role": "user", "content": content}]
        dropped = self._to_drop(turns) if self.is_chat else 0
        if dropped > self.dropped:
            gone = terminal.counted(dropped, "message")
            terminal.note(f"The context is full, so the model no longer sees the oldest {gone}.", "yellow")
        request = self._factory(attempt).request(self._seen(turns, dropped)) if self.is_chat else self.request(content)
        try:
            self.show(request)
        except KeyboardInterrupt:
            terminal.note("Stopped.", "yellow")
        if self.is_chat and request.outputs:
            self.turns = [*turns, {"role": "assistant", "content": "".join(output.raw for output in request.outputs)}]
            self.dropped = dropped

    def check(self) -> None:
        """Refuses now what would fail with the next message."""
        self.request("Hello")

    def _with_system(self, turns: list[Message]) -> list[Message]:
        return turns if self.system is None else [{"role": "system", "content": self.system}, *turns]

    def _factory(self, attempt: int = 0) -> RequestFactory:
        params = self.model.loaded.processor.generation.with_default_sampling(self.params)
        if params.seed is not None:
            params = replace(params, seed=(params.seed + attempt) % 2**64)
        return RequestFactory(self.model.loaded, params)

    def _seen(self, turns: list[Message], dropped: int) -> list[Message]:
        """System messages are never dropped."""
        return self._with_system([*(turn for turn in turns[:dropped] if turn["role"] in ROLES), *turns[dropped:]])

    def _to_drop(self, turns: list[Message]) -> int:
        """Returns how many of the oldest turns must go, in whole exchanges, to leave room for an answer."""
        context = self.model.loaded.context
        limit = self.params.max_tokens
        wanted = min(limit if isinstance(limit, int) and limit else context, context // 4)

        def leaves_room(dropped: int) -> bool:
            with contextlib.suppress(PromptTooLong):
                return context - self._length(self._seen(turns, dropped)) >= wanted
            return False

        if leaves_room(self.dropped):
            return self.dropped
        starts = [index for index, turn in enumerate(turns) if turn["role"] == "user" and index >= self.dropped]
        # A message that is too long by itself is refused, and costs no history.
        self._length(self._seen(turns, starts[-1]))
        return starts[bisect_left(starts, True, hi=len(starts) - 1, key=leaves_room)]

    def _length(self, prompt: Prompt) -> int:
        return len(self._factory().encoded(prompt).ids)
