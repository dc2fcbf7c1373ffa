"""Messages to token ids, through the model's own template."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bitmill.base.config import Config
from bitmill.text.output_parser import OutputFormat
from bitmill.text.reasoning_parser import reasoning_parser_for
from bitmill.text.templates import efforts, harmony, image_parts, sandbox, system_messages, tool_prompts
from bitmill.text.templates.image_parts import ImageTexts
from bitmill.text.templates.messages import Message, Messages, SpecialTokenEscaper, plain_data, plain_messages
from bitmill.text.templates.tool_prompts import TemplateCapabilities
from bitmill.text.tokenizers.tokenizer import Tokenizer, named_tokens
from bitmill.text.tools.definitions import Tools, call_id
from bitmill.text.tools.tool_parser import HERMES, tool_parser_for

OPENING_MESSAGES = "opening_messages"  # The setting for those that come before every chat.
_REASONING = "Six fours"
_ANSWER = "Four and twenty"
_OURS = ("messages", "tools", "add_generation_prompt")


class GenerationPrompt(NamedTuple):
    """The state in which a generation prompt leaves the answer."""

    is_thinking: bool
    may_think: bool
    begun: str  # The text of an assistant's last message, which is continued.


class ChatTemplate:
    def __init__(self, settings: Config, tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._is_harmony = harmony.is_spoken_with(tokenizer.added)
        source = settings.get("chat_template", (str, list), "")
        named = {}
        if isinstance(source, list):
            named = {str(each.get("name")): each.get("template") for each in source if isinstance(each, dict)}
            source = named.get("default", "{{ raise_exception('none of its templates is named default') }}")
        self.source = str(source)
        self._source_for_tools = str(named.get("tool_use", source))
        self._efforts: dict[str, str] = {}
        if self.source:
            sandbox.start()

    @functools.cached_property
    def output_format(self) -> OutputFormat:
        tool_parser = tool_parser_for(self._source_for_tools, " ".join(self._tokenizer.added))
        return OutputFormat(reasoning_parser_for(self.source), tool_parser or HERMES)

    def prompt(
        self,
        messages: Messages,
        context: int,
        tools: Tools | None = None,
        arguments: Mapping[str, Any] | None = None,
        images: ImageTexts | None = None,
    ) -> tuple[list[int], GenerationPrompt]:
        """`arguments` are further variables for the template. `images` are for the marks of `without_images`."""
        if not isinstance(arguments, Mapping | None) or any(name in (arguments or ()) for name in _OURS):
            raise ValueError(f"template_args must be a dict, without {', '.join(_OURS)}.")
        plain = self._as_expected(self._after_opening(plain_messages(messages, context)))
        given = [plain, tools and tools.definitions, plain_data(arguments or {})]
        escaper = SpecialTokenEscaper([*self._tokenizer.specials, images.marker]) if images else self._escaper
        (chat, definitions, variables), unescaped = escaper.escape(given)
        if tools or any(each["role"] == "tool" or "tool_calls" in each for each in plain):
            chat = tool_prompts.as_the_template_takes(
                chat, definitions, self._capabilities, self.output_format.tool_parser
            )
        may_continue = variables.pop("continue_final_message", True)
        continues = bool(may_continue) and plain[-1]["role"] == "assistant" and "tool_calls" not in plain[-1]
        variables |= {"tools": definitions}
        if (effort := variables.get("reasoning_effort")) in efforts.LEVELS:
            variables["reasoning_effort"] = self._nearest_effort(effort)

        def unless_refused(messages: list[Message]) -> str:
            with contextlib.suppress(sandbox.TemplateRefusal, sandbox.TemplateError):
                return self._text(messages, variables, continues=continues)
            return ""

        try:
            chat = system_messages.all_shown(chat, unless_refused)
            text_of = functools.partial(self._text, variables=variables, continues=continues)
            text = _with_images(chat, images, text_of) if images else text_of(chat)
        except sandbox.TemplateRefusal as refusal:
            raise ValueError(f"The model's chat template refuses these messages: {unescaped(str(refusal))}") from None
        except sandbox.TemplateFailure as failure:
            raise self._settings.refuse(f"the chat template failed: {unescaped(str(failure))}") from None
        parts = list(map(unescaped, self._at_special_tokens(text)))
        self._tokenizer.require_room("".join(parts), context)
        ids = self._tokenizer.encode_parts(parts)
        start = self._tokenizer.start if self._settings.get("chat_starts_with_bos", bool) else []
        opening = self._opening(text, plain[-1]["content"] if continues else "")
        return ids if ids[: len(start)] == start else start + ids, opening

    def _as_expected(self, messages: list[Message]) -> list[Message]:
        if "developer" not in self.source:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        messages = tool_prompts.with_calls_in_full(messages, short_ids="[TOOL_CALLS]" in self.source)
        return list(map(harmony.as_template_expects, messages)) if self._is_harmony else messages

    def _nearest_effort(self, effort: str) -> str:
        def renders(level: str) -> bool:
            variables = {"reasoning_effort": level, "enable_thinking": True}
            with contextlib.suppress(sandbox.TemplateRefusal, sandbox.TemplateFailure):
                return bool(self._render([{"role": "user", "content": "Hi"}], variables, add_generation_prompt=True))
            return False

        if effort not in self._efforts:
            self._efforts[effort] = efforts.nearest_effort(effort, self.source, renders)
        return self._efforts[effort]

    def _text(self, chat: list[Message], variables: dict[str, Any], *, continues: bool) -> str:
        if not continues:
            return self._render(chat, variables, add_generation_prompt=True)
        end = call_id(chat) * 2  # No message can hold its own digest.
        marked = [*chat[:-1], chat[-1] | {"content": chat[-1]["content"] + end}]
        text, found, _ = self._render(marked, variables, add_generation_prompt=False).partition(end)
        if not found:
            raise sandbox.TemplateRefusal("it leaves out the assistant's last message, so that cannot be continued.")
        return text

    def _opening(self, text: str, begun: str) -> GenerationPrompt:
        if not (reasoning_parser := self.output_format.reasoning_parser):
            return GenerationPrompt(False, False, begun)
        if reasoning_parser.opening in begun:
            _, closed, answer = begun.partition(reasoning_parser.closing)
            return GenerationPrompt(not closed, False, answer.lstrip() if closed else "")
        end = text.rstrip()
        has_reasoned = bool(begun) or (end.endswith(reasoning_parser.closing) and not self._is_harmony)
        return GenerationPrompt(not begun and end.endswith(reasoning_parser.opening.rstrip()), not has_reasoned, begun)

    @functools.cached_property
    def _capabilities(self) -> TemplateCapabilities:
        def render(messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
            with contextlib.suppress(sandbox.TemplateRefusal, sandbox.TemplateFailure):
                return self._render(messages, {"tools": tools}, add_generation_prompt=True)
            return ""

        return TemplateCapabilities.of(render)

    @functools.cached_property
    def end_of_turn_ids(self) -> set[int]:
        """The token that the template puts after an answer: its own end, or else the start of the next turn."""
        added = self._tokenizer.added
        if self._is_harmony:
            return {added[token] for token in harmony.ENDS_OF_TURN if token in added}
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER, "thinking": _REASONING}]
        for chat in (turns, [*turns, turns[0]]) if self.source else ():
            with contextlib.suppress(sandbox.TemplateRefusal, sandbox.TemplateFailure):
                text = self._render(plain_messages(chat, context=0), {}, add_generation_prompt=False)
                before, _, after = text.partition(_ANSWER)
                if token := self._tokenizer.added_pattern.match(after.lstrip()):
                    also_ends_reasoning = token[0] in before.partition(_REASONING)[2]
                    return set() if also_ends_reasoning else {added[token[0]]}
        return set()

    @property
    def end_of_calls_ids(self) -> set[int]:
        """Some families end a turn of calls otherwise: Llama 3, Gemma 4 and GLM."""
        names = ("<|eom_id|>", "<|tool_response>", "<|observation|>")
        return {self._tokenizer.added[name] for name in names if name in self._tokenizer.added and name in self.source}

    def _after_opening(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A chat's own system message takes the place of the model's."""
        opening = self._settings.several(OPENING_MESSAGES, dict)
        if not messages or messages[0]["role"] not in system_messages.ROLES:
            return [*opening, *messages]
        return [messages[0], *(each for each in opening if each.get("role") != "system"), *messages[1:]]

    @functools.cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self._tokenizer.specials)

    def _at_special_tokens(self, text: str) -> list[str]:
        """Plain text and special tokens, in turn."""
        parts = []
        start = 0
        for token in self._tokenizer.added_pattern.finditer(text):
            if token[0] in self._tokenizer.specials:
                parts += [text[start : token.start()], token[0]]
                start = token.end()
        return [*parts, text[start:]]

    @functools.cached_property
    def _takes_only_parts(self) -> bool:
        """Some templates that know images loop over a message's content, and so would drop a plain string."""
        chat = [{"role": "user", "content": _ANSWER}]

        def shows(messages: list[Message]) -> bool:
            with contextlib.suppress(sandbox.TemplateRefusal, sandbox.TemplateFailure):
                return _ANSWER in self._run_template(messages, {}, True)
            return False

        is_suspect = "image" in self.source and "string" not in self.source
        return is_suspect and not shows(chat) and shows(image_parts.as_parts(chat, even_without_images=True))

    def _render(self, messages: list[Message], variables: dict[str, Any], *, add_generation_prompt: bool) -> str:
        if self._takes_only_parts:
            messages = image_parts.as_parts(messages, even_without_images=True)
        return self._run_template(messages, variables, add_generation_prompt)

    def _run_template(self, messages: list[Message], variables: dict[str, Any], add_generation_prompt: bool) -> str:
        tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "") | named_tokens(self._settings)
        chat = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
        source = self._source_for_tools if variables.get("tools") else self.source
        return sandbox.render(source, tokens | chat | variables)


def _with_images(chat: list[Message], images: ImageTexts, text_of: Callable[[list[Message]], str]) -> str:
    """The template writes each image's marker if it can. Otherwise the marker goes into the message's text."""
    pieces: list[str] = []
    with contextlib.suppress(sandbox.TemplateRefusal, sandbox.TemplateError):
        pieces = text_of(image_parts.as_parts(chat)).split(images.marker)
    if len(pieces) != len(images.replacements) + 1:
        pieces = text_of(image_parts.as_text(chat, images.in_text)).split(images.marker)
    if len(pieces) != len(images.replacements) + 1:
        raise sandbox.TemplateRefusal("it does not show each of their images once.")
    return "".join(piece + image for piece, image in zip(pieces, [*images.replacements, ""], strict=True))
