"""Picture files as data."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnjax.data.mapped import Mapped
from nnjax.data.media.cache import CachedFiles
from nnjax.data.sources.media import MediaSource, commonest
from nnjax.errors import NnjaxError
from nnjax.limits import MAX_PICTURE_PIXELS

_CHANNELS = (1, 3, 4)
_MAX_DEFAULT_SIDE = 512


class PictureSource(MediaSource):
    """PNG, JPEG and BMP files, as uint8 pixels of one shape."""

    suffixes = (".png", ".jpg", ".jpeg", ".bmp")
    unread_suffixes = (".avif", ".gif", ".heic", ".heif", ".jfif", ".tif", ".tiff", ".webp")
    noun = "pictures"

    def _read(self, files: CachedFiles) -> Any:
        from nnjax.data.media import pictures

        built, asked = self._model_shape(), self._selection.shape or ()
        is_planar = (
            built and len(built) == 3 and built[0] in _CHANNELS and built[2] not in _CHANNELS
        )
        if built:
            asked = (*built[1:], built[0]) if is_planar else (*built, 1)[: max(3, len(built))]
        if (
            (built and len(asked) != 3)
            or len(asked) not in (0, 2, 3)
            or {*asked[2:]} - {*_CHANNELS}
        ):
            advice = "For pictures, write [height, width, channels], with 1, 3 or 4 channels."
            error = NnjaxError(f"data.shape is {list(asked)}. {advice}")
            raise self._unfit([built]) if built else error
        if math.prod(asked[:2]) > MAX_PICTURE_PIXELS:
            raise NnjaxError(
                f"the shape {list(asked)} is over the limit of {MAX_PICTURE_PIXELS:,} pixels. "
                "Choose a smaller one."
            )
        with _without_pillow_warnings():
            heights, widths, channels = files.headers(pictures.header_decoder(), 3)
            size = asked[:2] or self._usual_size(heights, widths)
            shape = (*size, *(asked[2:] or [commonest(channels.tolist())]))
            pixels = files.decoded(pictures.pixel_decoder(*shape), len(heights) * math.prod(shape))
        if not is_planar:
            return pixels.rows(built or shape, pixels.starts)
        rows = pixels.rows(shape, pixels.starts)
        return (
            rows.converted(_channels_first) if isinstance(rows, Mapped) else _channels_first(rows)
        )

    def _usual_size(self, heights: np.ndarray, widths: np.ndarray) -> tuple[int, ...]:
        """The commonest size, or the median one if none repeats, shrunk if it is a photograph's."""
        sizes = list(zip(heights.tolist(), widths.tolist(), strict=True))
        size = commonest(sizes)
        if sizes.count(size) == 1:
            size = int(np.median(heights)), int(np.median(widths))
        if max(size) <= _MAX_DEFAULT_SIDE:
            return size
        height, width = (max(1, round(side * _MAX_DEFAULT_SIDE / max(size))) for side in size)
        warnings.warn(
            f"{self.path}: pictures of {size[0]} by {size[1]} pixels are shrunk to {height} by "
            f"{width}. To choose the size, set shape under [data].",
            stacklevel=2,
        )
        return height, width


@contextlib.contextmanager
def _without_pillow_warnings() -> Iterator[None]:
    """Hide Pillow's remarks on sizes and EXIF data, which name no file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


def _channels_first(pictures: np.ndarray) -> np.ndarray:
    return np.moveaxis(pictures, -1, 1)
