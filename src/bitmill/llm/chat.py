"""Messages to token ids, through the model's own template, which runs in a sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bitmill.llm.settings import Settings
from bitmill.llm.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, str]]

# Put inside a special token's spelling in a message, so that it is not taken for the token.
_BREAK = "\U0010fffe"


class _Refusal(Exception):
    pass


def named_token(settings: Settings, key: str) -> str | None:
    token = settings.get(key, (str, dict))
    return str(token.get("content")) if isinstance(token, dict) else token


class ChatTemplate:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        source = settings.get("chat_template", (str, list), "")
        if isinstance(source, list):
            source = next((t.get("template") for t in source if isinstance(t, dict) and t.get("name") == "default"), "")
        # These two tags only mark text for training.
        self.source = re.sub(r"(\{%-?)\s*(end)?generation\s*(-?%\})", r"\1 set _ = 0 \3", str(source))

    def encode(self, messages: Messages) -> list[int]:
        tokenizer = self._tokenizer
        text = self._render([{key: self._defuse(value) for key, value in message.items()} for message in messages])
        if _BREAK not in text:
            return tokenizer.encode(text, add_start=False)
        ids: list[int] = []
        for index, part in enumerate(tokenizer.special_pattern.split(text)):
            plain = part.replace(_BREAK, "")
            ids += (
                [tokenizer.specials[part]]
                if index % 2
                else tokenizer.encode(plain, add_start=False, parse_specials=False)
            )
        return ids

    def _defuse(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return self._tokenizer.special_pattern.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)

    def _render(self, messages: Messages) -> str:
        tokens = {
            key: named_token(self._settings, key) or "" for key in ("bos_token", "eos_token", "pad_token", "unk_token")
        }
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **tokens
            )
        except _Refusal as refusal:
            raise ValueError(f"The model's chat template refuses these messages: {refusal}") from None
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, RecursionError) as error:
            raise self._settings.refuse(f"the chat template failed: {error}") from None

    @functools.cached_property
    def _template(self) -> Template:
        def refuse(message: str) -> NoReturn:
            raise _Refusal(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, indent=None, **_: json.dumps(value, ensure_ascii=False, indent=indent)
        sandbox.globals |= {
            "raise_exception": refuse,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }
        return sandbox.from_string(self.source)
