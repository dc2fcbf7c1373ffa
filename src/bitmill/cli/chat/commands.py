"""A chat, and the commands that may be typed in it."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitmill.base import atomic, memory, text_input
from bitmill.cli import options, terminal
from bitmill.cli.chat.conversation import Conversation, image_part, with_images
from bitmill.cli.chat.editor import typed_messages
from bitmill.engine.load_options import LoadOptions
from bitmill.text.limits import MAX_CHARACTERS
from bitmill.text.sampling_params import NUMBERS, SamplingParams
from bitmill.text.templates.image_parts import without_images
from bitmill.text.templates.messages import Message, plain_messages

_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)  # Not a path, or a comment in code.
_SETTABLE = ("max_tokens", *NUMBERS, "think")
_HELP = """\
/system [TEXT]   Show or set the system message. /system none removes it.
/set [NAME VALUE]   Show the settings, or change one, or set it to default.
/read FILE   Put a text file before your next message.
/image FILE   Put an image before your next message.
/model [NAME]   Show the model, or go on with another.
/clear   Forget the messages so far.
/retry   Answer the last message again.
/save FILE   Save the chat, as JSON in OpenAI's form.
/load FILE   Go on with a saved chat.
/bye   End the chat, as Ctrl-D does.
Ctrl-C   Stop an answer.
Alt-Enter   Start a new line."""


class Chat:
    def __init__(self, conversation: Conversation, load_options: LoadOptions, images: list[Message]) -> None:
        self._conversation = conversation
        self._load_options = load_options
        self._files: list[str] = []  # For the next message,
        self._images = images  # and so are these.
        self._own_files: dict[Path, bytes] = {}  # They hold this chat, so it may be saved over them while they are so.
        self._attempt = 0  # At the last answer.
        self._with_argument: dict[str, Callable[[str], None]] = {
            "/system": self._system,
            "/set": self._set,
            "/read": self._read,
            "/image": self._image,
            "/model": self._model,
            "/save": self._save,
            "/load": self._load,
        }
        self._bare = {"/clear": self._clear, "/retry": self._retry, "/help": _help, "/?": _help}

    def run(self, *, keeps_history: bool) -> None:
        self._conversation.request(with_images(self._images, "Hello"))  # Refuses now what would fail later.
        terminal.note("Type a message, or /help. Ctrl-D ends the chat.")
        words = [*self._with_argument, *self._bare, "/bye", *(f"/set {name}" for name in _SETTABLE)]
        for text in typed_messages(words, keeps_history=keeps_history):
            if text in ("/bye", "/exit", "/quit"):
                return
            try:
                self._obey(text)
            except KeyboardInterrupt:
                terminal.note("Stopped.", "yellow")
            except (ValueError, TypeError, MemoryError, OSError) as error:
                if isinstance(error, BrokenPipeError):
                    raise
                terminal.note(str(error), "yellow")  # The chat so far is kept.

    def _obey(self, text: str) -> None:
        if not (command := _COMMAND.fullmatch(text)):
            self._attempt = 0
            files, self._files = self._files, []
            images, self._images = self._images, []
            typed = text.lstrip(" ") if text.lstrip(" ").startswith("/") else text
            self._conversation.answer(with_images(images, "".join(files) + typed))
        elif command[1] in self._with_argument:
            self._with_argument[command[1]](command[2] or "")
        elif command[1] in self._bare and not command[2]:
            self._bare[command[1]]()
        else:
            raise ValueError(f"That is no command: see /help. To send {command[1]} to the model, put a space first.")

    def _change(self, changed: Conversation) -> None:
        changed.check()
        self._conversation = changed

    def _system(self, text: str) -> None:
        if text:
            self._change(replace(self._conversation, system=None if text == "none" else text))
        system = self._conversation.system
        terminal.note("There is no system message." if system is None else f"The system message is: {system}")

    def _set(self, text: str) -> None:
        name, _, word = text.replace("=", " ").partition(" ")
        name = name.replace("-", "_")
        if text:
            if name not in _SETTABLE or not word.strip():
                raise ValueError(
                    f"Give a name and a value, as in /set temperature 0.7. The names: {', '.join(_SETTABLE)}."
                )
            params = _with_setting(self._conversation.params, name, _value_of(name, word.strip()))
            self._change(replace(self._conversation, params=params))
        for each in [name] if text else _SETTABLE:
            terminal.note(f"{each}: {self._shown_setting(each)}")

    def _shown_setting(self, name: str) -> str:
        params = self._conversation.params
        generation = self._conversation.model.loaded.processor.generation
        given = (params.template_args or {}).get("enable_thinking") if name == "think" else getattr(params, name)
        if given is not None:
            return json.dumps(given)
        if name in generation.default_sampling and params.temperature is None:
            return f"{generation.default_sampling[name]:g}, the default"
        return f"{generation.sampling[name]:g}, the model's own" if name in generation.sampling else "default"

    def _read(self, text: str) -> None:
        content = text_input.read(path := _path_of(text))
        files = [*self._files, f"The file {path.name}:\n\n{content.rstrip()}\n\n"]
        tokens = self._conversation.request("".join(files)).prompt_length  # Refuses what the context cannot hold.
        self._files = files
        terminal.note(f"{path.name} goes with your next message, which has {terminal.counted(tokens, 'token')} so far.")

    def _image(self, text: str) -> None:
        images = [*self._images, image_part(path := _path_of(text))]
        tokens = self._conversation.request(with_images(images, "".join(self._files))).prompt_length
        self._images = images
        terminal.note(f"{path.name} goes with your next message, which has {terminal.counted(tokens, 'token')} so far.")

    def _model(self, text: str) -> None:
        """An adapter, a draft model and an mmproj suit only the first model. If the new one fails, the old stays."""
        if text:
            draft = "auto" if self._load_options.draft else None
            own = replace(self._load_options, adapter=None, draft=draft, mmproj=None)
            model = options.load_model(options.in_full(text), own)
            self._change(replace(self._conversation, model=model, name=text, dropped=0))
            memory.give_back()
        terminal.note(f"The model is {self._conversation.name}.")

    def _clear(self) -> None:
        self._files.clear()
        self._images.clear()
        self._conversation = replace(self._conversation, turns=[], dropped=0)
        self._own_files.clear()
        terminal.note("The messages so far are forgotten.")

    def _retry(self) -> None:
        turns = self._conversation.turns
        if len(turns) < 2 or turns[-2]["role"] != "user" or "content" not in turns[-2]:
            raise ValueError("There is no answer to try again.")
        again = replace(self._conversation, turns=turns[:-2], dropped=min(self._conversation.dropped, len(turns) - 2))
        self._attempt += 1
        again.answer(turns[-2]["content"], self._attempt)
        self._conversation = again if again.turns != turns[:-2] else self._conversation

    def _save(self, text: str) -> None:
        path = _path_of(text)
        if path.exists() and path not in self._own_files:
            raise FileExistsError(f"{path} exists. Choose another name.")
        if path.exists() and path.read_bytes() != self._own_files[path]:
            raise FileExistsError(
                f"{path} has been changed elsewhere, and saving would lose that. Choose another name."
            )
        messages = self._conversation.messages
        content = json.dumps(messages, indent=1, ensure_ascii=False).encode(errors="backslashreplace")
        atomic.require_replaceable(path)
        atomic.write_bytes(path, content)
        self._own_files[path] = content
        terminal.note(f"Saved {terminal.counted(len(messages), 'message')} in {path}.")

    def _load(self, text: str) -> None:
        conversation = self._conversation
        content = text_input.read(path := _path_of(text))
        try:
            messages = json.loads(content)
            if not isinstance(messages, list):
                raise TypeError
            for message in messages:
                plain_messages(without_images([message])[0], MAX_CHARACTERS)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} must hold a JSON list of messages, and is not valid JSON: {error}") from None
        except (TypeError, RecursionError):
            raise ValueError(f'{path} must hold a JSON list of {{"role": ..., "content": ...}} messages.') from None
        if not conversation.is_chat:
            raise ValueError("Each text is continued by itself here, with no chat template, so no chat can be loaded.")
        first = messages[0].get("content") if messages else None
        has_system = isinstance(first, str) and messages[0] == {"role": "system", "content": first}
        self._change(
            replace(conversation, system=first if has_system else None, turns=messages[has_system:], dropped=0)
        )
        self._own_files = {path: path.read_bytes()}
        terminal.note(f"Loaded {terminal.counted(len(messages), 'message')}.")


def _help() -> None:
    for line in _HELP.splitlines():
        terminal.note("{:<19}{}".format(*line.split("   ")), "none")


def _with_setting(params: SamplingParams, name: str, value: Any) -> SamplingParams:
    if name != "think":
        return replace(params, **{name: value})
    arguments = {key: each for key, each in (params.template_args or {}).items() if key != "enable_thinking"}
    return replace(params, template_args=arguments | ({} if value is None else {"enable_thinking": value}) or None)


def _value_of(name: str, word: str) -> bool | float | None:
    if word == "default":
        return None
    try:
        if name == "think":
            return {"on": True, "true": True, "off": False, "false": False}[word.lower()]
        return float(word) if name in NUMBERS and NUMBERS[name].kind is float else int(word)
    except (ValueError, KeyError):
        wanted = "on or off" if name == "think" else "a number"
        raise ValueError(f"{name} takes {wanted}, or default, and not {word!r}.") from None


def _path_of(text: str) -> Path:
    if not text:
        raise ValueError("Name a file, as in /save chat.json.")
    return Path(text.strip("\"'")).expanduser().resolve()
