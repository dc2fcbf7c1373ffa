"""Images in requests. Each must come in the request itself, and an error names its place there."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from bitmill.base.image_input import ImageInput
from bitmill.server.errors import ApiError, Json

Content = str | list[Json]  # Of a message, in the form that the engine takes.


class ImagePart(Struct):
    """Each API has a kind of its own."""

    def image(self, place: str) -> ImageInput:
        raise NotImplementedError


def content_of(content: str | Sequence[Any] | None, place: str) -> Content:
    """Takes a string, or a list of images and of parts that have a `text`. Any other parts are left out."""
    if isinstance(content, str):
        return content
    parts = [
        _part_of(part, f"{place}[{index}]") if isinstance(part, ImagePart) else {"type": "text", "text": part.text}
        for index, part in enumerate(content or ())
        if isinstance(part, ImagePart) or hasattr(part, "text")
    ]
    return parts if any(part["type"] == "image" for part in parts) else "\n".join(part["text"] for part in parts)


def joined(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return "\n".join(filter(None, [first, second]))
    return [*_as_parts(first), *_as_parts(second)]


def with_listed_images(text: str, images: Sequence[str] | None, place: str) -> Content:
    """Ollama lists a message's images beside its text, in base64. They go before it."""
    if not images:
        return text
    return joined(content_of(list(map(_Listed, images)), place), text)


class _Listed(ImagePart):
    data: str

    def image(self, place: str) -> ImageInput:
        return ImageInput.from_base64(place, self.data)


def _as_parts(content: Content) -> list[Json]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def _part_of(part: ImagePart, place: str) -> Json:
    try:
        return {"type": "image", "image": part.image(place)}
    except ValueError as error:
        raise ApiError(400, str(error), param=place) from None
