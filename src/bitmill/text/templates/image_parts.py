"""Images in messages. Each leaves a mark in its message's text, and the template's own marker later takes its place."""

import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bitmill.base.image_input import ImageInput
from bitmill.text.templates.messages import Message, text_of

MAX_IMAGES = 100  # In one prompt.
_MARK = f"image{uuid.uuid4().hex}"  # No user can guess it, and no filter changes it.
_ROLES = ("user", "tool")


class ImageTexts(NamedTuple):
    """How the images of one prompt are written."""

    marker: str  # What a template writes for an image.
    in_text: str  # The marker and what goes around it, for a template that knows no images.
    replacements: list[str]  # For each marker in turn.


def without_images(messages: Any, *, may_open_files: bool = False) -> tuple[Any, list[ImageInput]]:
    """Returns the messages with a mark for each image, and the images. All else is left for `plain_messages`."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes):
        return messages, []
    images: list[ImageInput] = []
    marked = []
    for index, message in enumerate(messages):
        parts = _parts(f"messages[{index}]", message) if isinstance(message, Mapping) else {}
        if own := [place for place, part in parts.items() if _is_image(part)]:
            if message.get("role") not in _ROLES:
                raise ValueError(f"{own[0]} is an image, which only a user's message or a tool's result may hold.")
            if len(images) + len(own) > MAX_IMAGES:
                raise ValueError(f"A prompt may hold {MAX_IMAGES} images. Leave some out.")
            images += [_image_of(place, parts[place], may_open_files) for place in own]
            others = {key: value for key, value in message.items() if key != "images"}
            message = others | {"content": _marked_text(list(parts.values()))}
        marked.append(message)
    return marked, images


def as_parts(messages: list[Message], *, even_without_images: bool = False) -> list[Message]:
    """Returns the messages as transformers hands those with images to a template."""

    def parts_of(content: str) -> list[dict[str, str]]:
        texts = [[{"type": "text", "text": text}] if text else [] for text in content.split(_MARK)]
        parts = [part for text in texts for part in ({"type": "image"}, *text)][1:]
        return parts or [{"type": "text", "text": ""}]

    def changes(content: object) -> bool:
        return isinstance(content, str) and (even_without_images or _MARK in content)

    return [
        each | {"content": parts_of(each["content"])} if changes(each.get("content")) else each for each in messages
    ]


def as_text(messages: list[Message], in_text: str) -> list[Message]:
    return [each | {"content": each["content"].replace(_MARK, in_text)} for each in messages]


def _parts(place: str, message: Mapping[str, Any]) -> dict[str, Any]:
    """By their places. Ollama's form lists images beside the text, and they go before it."""
    content = message.get("content")
    listed = message.get("images") or []
    if not isinstance(listed, list | tuple):
        raise TypeError(f"{place}.images must be a list.")
    parts = {f"{place}.images[{index}]": {"type": "image", "image": each} for index, each in enumerate(listed)}
    if isinstance(content, list | tuple):
        return parts | {f"{place}.content[{index}]": part for index, part in enumerate(content)}
    return parts | ({place: {"type": "text", "text": content}} if content else {})


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _marked_text(parts: list[Any]) -> str:
    """Texts in a row are lines, as in a message with no image."""
    runs: list[list[str]] = [[]]
    for part in parts:
        if _is_image(part):
            runs.append([])
        else:
            runs[-1].append(text_of(part))
    return _MARK.join(map("\n".join, runs))


def _image_of(place: str, part: Mapping[str, Any], may_open_files: bool) -> ImageInput:
    given = part.get("image_url", part.get("url"))
    if url := given.get("url") if isinstance(given, Mapping) else given:
        return ImageInput.from_url(place, str(url))
    given = part.get("image", part.get("path"))
    if isinstance(given, ImageInput):
        return given
    if isinstance(given, str) and (not may_open_files or given.startswith(("data:", "http://", "https://"))):
        return ImageInput.from_url(place, given)
    if isinstance(given, str | os.PathLike):
        return ImageInput.from_file(given)
    if isinstance(given, bytes | bytearray | memoryview):
        return ImageInput(place, bytes(given))
    if hasattr(given, "getexif"):
        return ImageInput(place, given)
    raise TypeError(f"{place} must have an image: a path, a file's bytes, a Pillow image, or a data: URL.")
