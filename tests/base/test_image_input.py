"""Images as people have them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps
from towers import base64_of, file_of, picture

from bitmill.base.image_input import ImageInput

PICTURE = picture(48, 30)


def decoded(content):
    image = ImageInput("it", content)
    assert image.decoded().mode == "RGB" and image.decoded().size == image.size
    return np.asarray(image.decoded()).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_each_format(kind):
    assert abs(decoded(file_of(PICTURE, kind, quality=100, subsampling=0, lossless=True)) - PICTURE).mean() < 9


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    PICTURE.save(tmp_path / "a", kind, exif=exif)
    with Image.open(tmp_path / "a") as opened:
        expected = ImageOps.exif_transpose(opened)
        assert np.array_equal(decoded((tmp_path / "a").read_bytes()), expected)
        assert np.array_equal(decoded(opened), expected)


def test_other_kinds_of_pixel():
    grey = np.arange(0, 65536, 4096, dtype=np.uint16).reshape(4, 4)
    assert np.array_equal(decoded(file_of(Image.fromarray(grey)))[..., 0], grey >> 8)
    assert abs(decoded(file_of(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")) - (0, 255, 255)).max() < 3
    for clear in (Image.new("RGBA", (1, 1)), Image.new("LA", (1, 1))):
        assert decoded(file_of(clear)).tolist() == [[[255, 255, 255]]]
    assert decoded(file_of(Image.new("P", (1, 1)), "GIF", transparency=0)).tolist() == [[[255, 255, 255]]]
    assert decoded(file_of(Image.new("RGBA", (1, 1), (0, 0, 0, 51)))).tolist() == [[[204, 204, 204]]]
    frames = [Image.new("RGB", (2, 2), colour) for colour in ("red", "blue")]
    assert decoded(file_of(frames[0], "GIF", save_all=True, append_images=frames[1:]))[0, 0].tolist() == [255, 0, 0]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(9000, 9000), (10_000, 10_000), (60_000, 60_000), (1, 70_000)])
def test_one_too_large_is_refused_from_its_header(size, monkeypatch):
    content = file_of(PICTURE)
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(ValueError, match="it must have from 1 to 80,000,000 pixels"):
        ImageInput("it", content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]).decoded()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_damage_is_refused_by_place_or_is_harmless(kind):
    whole, rng = file_of(PICTURE, kind), np.random.default_rng(0)
    for length in (0, 5, 30, len(whole) // 2):
        with pytest.raises(ValueError, match=r"^it is (a damaged image|not a PNG)"):
            decoded(whole[:length])
    for _ in range(40):
        content = bytearray(whole)
        content[rng.integers(len(whole))] = rng.integers(256)
        try:
            decoded(bytes(content))
        except ValueError as error:
            assert str(error).startswith("it ")


def test_other_formats_are_refused():
    with pytest.raises(ValueError, match="not a PNG, JPEG, WebP or GIF"):
        decoded(file_of(PICTURE, "TIFF"))


def test_base64_as_clients_write_it():
    content = file_of(PICTURE)
    text = base64_of(content)
    lines = "\r\n".join(text[at : at + 76] for at in range(0, len(text), 76))
    for given in (text, text.rstrip("="), lines, f"data:image/jpg;base64,{text}", text.replace("/", "_")):
        assert ImageInput.from_base64("it", given).content == content
