"""An image as a caller gives it. Its size is read from its header, so that one too large is never decoded."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_SIDE = 1 << 16
MAX_FILE_BYTES = 64 << 20
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow has more, and starts other programs for some.
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ORIENTATION_TAG = 0x0112
# From EXIF's orientation to Pillow's `Transpose`. `ImageOps.exif_transpose` also writes the EXIF data again, which
# fails on some cameras' files.
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_ON_ITS_SIDE = (5, 6, 7, 8)


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class ImageInput:
    place: str  # Errors call it this: a file's name, or its place in a request.
    content: bytes | Image = field(repr=False)

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> ImageInput:
        file = Path(path).expanduser()
        if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on a long name)
            raise FileNotFoundError(f"There is no image file {os.fspath(path)!r:.200}.")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MB. Save the image smaller.")
        return ImageInput(os.fspath(path), file.read_bytes())

    @staticmethod
    def from_base64(place: str, text: str) -> ImageInput:
        """Takes a data URL too."""
        header = _DATA_URL.match(text)
        encoded = "".join(text[header.end() if header else 0 :].split())
        try:
            return ImageInput(place, base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True))
        except ValueError:
            raise ValueError(f"{place} must be an image in base64. bitmill fetches no URL and opens no path.") from None

    @staticmethod
    def from_url(place: str, url: str) -> ImageInput:
        if not _DATA_URL.match(url):
            raise ValueError(
                f"{place} must hold the image itself, as in data:image/png;base64,... "
                "bitmill fetches no URL and opens no path."
            )
        return ImageInput.from_base64(place, url)

    @cached_property
    def size(self) -> Size:
        """Its size when it is upright."""
        with self._opened() as image:
            width, height = image.size
            return Size(height, width) if _orientation(image) in _ON_ITS_SIDE else Size(width, height)

    @cached_property
    def digest(self) -> bytes:
        if isinstance(self.content, bytes):
            return hashlib.sha256(self.content).digest()
        return hashlib.sha256(ascii(self.size).encode() + self.decoded().tobytes()).digest()

    def as_data_url(self) -> str:
        assert isinstance(self.content, bytes)
        with self._opened() as image:
            kind = "jpeg" if image.format == "MPO" else str(image.format).lower()
        return f"data:image/{kind};base64,{base64.b64encode(self.content).decode()}"

    def decoded(self) -> Image:
        """Returns its first frame, upright, in 8-bit RGB, and on white where it is transparent."""
        from PIL import Image

        with self._opened() as image:
            transpose = _TRANSPOSES.get(_orientation(image))
            if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
                image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
            return image if transpose is None else image.transpose(Image.Transpose(transpose))

    @contextmanager
    def _opened(self) -> Iterator[Image]:
        from PIL import Image, UnidentifiedImageError

        content = self.content
        if isinstance(content, bytes) and len(content) > MAX_FILE_BYTES:
            raise ValueError(f"{self.place} is over {MAX_FILE_BYTES >> 20} MB. Save the image smaller.")
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content
            if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            yield image
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise ValueError(
                f"{self.place} must have from 1 to {MAX_PIXELS:,} pixels, and at most {MAX_SIDE:,} on a side. "
                "Scale the image down."
            ) from None
        except UnidentifiedImageError:
            raise ValueError(f"{self.place} is not a PNG, JPEG, WebP or GIF image. Save it as one of those.") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            raise ValueError(f"{self.place} is a damaged image ({error!s:.100}). Save or send it again.") from None


def _orientation(image: Image) -> int:
    from PIL import Image

    try:
        stated = Image.Image.getexif(image).get(_ORIENTATION_TAG)  # PNG's own method would decode the image.
    except Exception:  # Viewers show a picture whose EXIF data is damaged.
        return 1
    return stated if isinstance(stated, int) else 1
