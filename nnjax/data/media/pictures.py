"""Decoding a PNG, JPEG or BMP file to upright uint8 pixels of a given shape."""

import contextlib
import functools
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from nnjax.data.media.cache import Decoder
from nnjax.errors import NnjaxError
from nnjax.limits import MAX_PICTURE_PIXELS, MAX_PICTURE_SIDE

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels

# A download named .jpg is often one of the last two. Pillow's other readers stay unused.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP")
_UPRIGHT = {  # by EXIF orientation; from 5 on, height and width change places
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DAMAGE = (EOFError, IndexError, OSError, SyntaxError, TypeError, ValueError, struct.error)


def header_decoder() -> Decoder:
    """The decoder that gives each upright picture's height, width and channels, 1 or 3."""
    return Decoder("checking pictures", (), np.int64, _header)


def pixel_decoder(height: int, width: int, channels: int) -> Decoder:
    """The decoder that gives each picture's pixels, stretched to this shape."""
    decode = functools.partial(_pixels, size=(width, height), mode=MODES[channels])
    settings = height, width, channels, Image.__version__
    return Decoder("decoding pictures", settings, np.uint8, decode)


def _header(path: Path) -> list[np.ndarray]:
    with _opened(path) as picture:
        # To look for EXIF data after the pixels of a PNG, Pillow would decode them.
        is_sideways = "exif" in picture.info and _orientation(picture) >= 5
        is_grey = Image.getmodebase(picture.mode) == "L"
        return [np.array([*picture.size[:: 1 if is_sideways else -1], 1 if is_grey else 3])]


def _pixels(path: Path, size: tuple[int, int], mode: str) -> list[np.ndarray]:
    with _opened(path) as stored:
        stored.draft(None, (3 * max(size),) * 2)  # a JPEG decodes much faster to a smaller size
        stored.load()
        picture = _converted(stored, mode)
        if (orientation := _orientation(stored)) in _UPRIGHT:
            picture = picture.transpose(_UPRIGHT[orientation])
        return [np.asarray(picture.resize(size, Image.Resampling.BILINEAR))]


def _converted(picture: Image.Image, mode: str) -> Image.Image:
    """Convert to 8 bits in `mode`. If that has no alpha, what is transparent becomes white."""
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits at 255
        picture = Image.fromarray(((np.asarray(picture, np.uint32) + 128) // 257).astype(np.uint8))
    if picture.has_transparency_data and mode != "RGBA":
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == mode else picture.convert(mode)


def _orientation(picture: Image.Image) -> int:
    with contextlib.suppress(*_DAMAGE):  # viewers ignore damaged EXIF data too
        if (found := picture.getexif().get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(found)
    return 1


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            width, height = picture.size
            if width * height > MAX_PICTURE_PIXELS or max(width, height) > MAX_PICTURE_SIDE:
                raise _too_large(f"{width:,} by {height:,}")
            yield picture
    except NnjaxError:
        raise
    except Image.DecompressionBombError:
        raise _too_large("too many") from None
    except Image.UnidentifiedImageError:
        found = "it is not a PNG, JPEG or BMP" if path.stat().st_size else "the file is empty"
        raise _damaged(found) from None
    except _DAMAGE as error:
        raise _damaged(str(error)) from None


def _too_large(pixels: str) -> NnjaxError:
    return NnjaxError(
        f"it would unpack to {pixels} pixels. The limit is {MAX_PICTURE_PIXELS:,}, and "
        f"{MAX_PICTURE_SIDE:,} on a side. Save it smaller, or remove it."
    )


def _damaged(reason: str) -> NnjaxError:
    return NnjaxError(f"cannot read it as a picture ({reason}). Save it again, or remove it.")
