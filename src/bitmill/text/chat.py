"""Messages to token ids, through the model's own template."""

import contextlib
import functools
from typing import Any

from bitmill.formats.settings import Settings
from bitmill.text import harmony, sandbox
from bitmill.text.messages import Disguise, Messages, plain_messages
from bitmill.text.tokenizer import Tokenizer, named_tokens

OPENING_MESSAGES = "opening_messages"  # The setting for those that come before every chat.
_THOUGHT = "Six fours"
_ANSWER = "Four and twenty"


class ChatTemplate:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._is_harmony = harmony.is_spoken_with(tokenizer.added)
        source = settings.get("chat_template", (str, list), "")
        if isinstance(source, list):
            named = {str(each.get("name")): each.get("template") for each in source if isinstance(each, dict)}
            source = named.get("default", "{{ raise_exception('none of its templates is named default') }}")
        self.source = str(source)
        if self.source:
            sandbox.start()

    def encode(self, messages: Messages, context: int) -> list[int]:
        plain = self._after_opening(plain_messages(messages, context))
        if self._is_harmony:
            plain = list(map(harmony.as_template_expects, plain))
        disguised, revealed = self._disguise.put_on(plain)
        try:
            text = self._render(disguised, add_generation_prompt=True)
        except sandbox.TemplateRefusal as refusal:
            raise ValueError(f"The model's chat template refuses these messages: {revealed(str(refusal))}") from None
        except sandbox.TemplateFailure as failure:
            raise self._settings.refuse(f"the chat template failed: {revealed(str(failure))}") from None
        parts = list(map(revealed, self._at_special_tokens(text)))
        self._tokenizer.require_room("".join(parts), context)
        ids = self._tokenizer.encode_parts(parts)
        start = self._tokenizer.start if self._settings.get("chat_starts_with_bos", bool) else []
        return ids if ids[: len(start)] == start else start + ids

    @functools.cached_property
    def ends_of_turn(self) -> set[int]:
        """The token that the template puts after an answer: its own end, or else the start of the next turn."""
        added = self._tokenizer.added
        if self._is_harmony:
            return {added[token] for token in harmony.ENDS_OF_TURN if token in added}
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER, "thinking": _THOUGHT}]
        for chat in (turns, [*turns, turns[0]]) if self.source else ():
            with contextlib.suppress(sandbox.TemplateRefusal, sandbox.TemplateFailure):
                text = self._render(plain_messages(chat, context=0), add_generation_prompt=False)
                before, _, after = text.partition(_ANSWER)
                if token := self._tokenizer.added_pattern.match(after.lstrip()):
                    also_ends_a_thought = token[0] in before.partition(_THOUGHT)[2]
                    return set() if also_ends_a_thought else {added[token[0]]}
        return set()

    def _after_opening(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A chat's own system message takes the place of the model's."""
        opening = self._settings.several(OPENING_MESSAGES, dict)
        if not messages or messages[0]["role"] != "system":
            return [*opening, *messages]
        return [messages[0], *(each for each in opening if each.get("role") != "system"), *messages[1:]]

    @functools.cached_property
    def _disguise(self) -> Disguise:
        return Disguise(self._tokenizer.specials)

    def _at_special_tokens(self, text: str) -> list[str]:
        """Plain text and special tokens, in turn."""
        parts = []
        start = 0
        for token in self._tokenizer.added_pattern.finditer(text):
            if token[0] in self._tokenizer.specials:
                parts += [text[start : token.start()], token[0]]
                start = token.end()
        return [*parts, text[start:]]

    def _render(self, messages: list[dict[str, Any]], *, add_generation_prompt: bool) -> str:
        tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "") | named_tokens(self._settings)
        chat = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
        return sandbox.render(self.source, tokens | chat)
