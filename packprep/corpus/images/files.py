"""An image's bytes: its size from the header, and its pixels. Each fault is a `BadImage`."""

import binascii
import io
import os
import stat
from typing import Any

import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 2**27
MAX_BYTES = 2**29

# Pillow hands some other formats to outside programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000"
_ORIENTATION = 0x0112
_QUARTER_TURNS = 5, 6, 7, 8


class BadImage(Exception):
    """Its message follows the image's name."""


def read_file(path: str, offset: int = 0, size: int | None = None) -> bytes:
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):  # a pipe would never end
            raise BadImage("is not a file")
        if (size or found.st_size) > MAX_BYTES:
            raise BadImage(f"has {found.st_size:,} bytes, and the limit is {MAX_BYTES:,}")
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)
    except FileNotFoundError:
        raise BadImage("is missing") from None
    except (OSError, ValueError) as error:
        raise BadImage(f"cannot be read ({error})") from None


def from_base64(text: bytes) -> bytes:
    """It passes over the backslashes with which JSON may write a slash."""
    try:
        return binascii.a2b_base64(text + b"==")
    except binascii.Error:
        raise BadImage("is not valid base64") from None


def checksum_of(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)


def upright_size(data: bytes) -> tuple[int, int]:
    """The width and the height, once it is turned as its EXIF says. No pixel is decoded."""
    image = _open(data)
    try:
        # A PNG's own method decodes it all, to see whether any EXIF follows the pixels.
        exif = image.getexif() if b"eXIf" in data else Image.Image.getexif(image)
    except Exception as error:
        raise BadImage(f"has EXIF that cannot be read ({error})") from None
    is_turned = exif.get(_ORIENTATION) in _QUARTER_TURNS and image.format != "TIFF"
    return image.size[::-1] if is_turned else image.size  # Pillow has turned a TIFF's already


def decode(data: bytes) -> Any:
    """Upright, and in its own mode: processors differ in what they do with transparency."""
    image = _open(data)
    try:
        image.load()
        return ImageOps.exif_transpose(image)
    except Exception as error:  # decoders raise all kinds
        raise BadImage(f"cannot be decoded ({error})") from None


def _open(data: bytes) -> Any:
    too_large = f"over the limit of {MAX_PIXELS:,} pixels"
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
    except UnidentifiedImageError:
        raise BadImage(f"is not an image in any of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise BadImage(f"is {too_large}") from None
    except Exception as error:
        raise BadImage(f"has a header that cannot be read ({error})") from None
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(f"is {image.width:,} by {image.height:,}, which is {too_large}")
    return image
