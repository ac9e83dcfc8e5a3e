"""Decoding a WAV or FLAC file to mono float32 samples at a given rate."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from nnjax.data.media.cache import Decoder
from nnjax.errors import NnjaxError
from nnjax.limits import MAX_SAMPLE_RATE, require_plausible_unpacking

_BLOCK_VALUES = 2**20
_LARGEST = np.nextafter(np.float32(1), np.float32(0))
_MAX_OVERSHOOT = 16  # a float file may pass full scale, but hardly by 24 dB
# libsndfile reads what there is of a short WAV file, and only logs this line.
_SHORT_DATA = re.compile(r"(?m)^data : (\d+) \(should be (\d+)\)")
_UNKNOWN_LENGTH = 2**62  # libsndfile gives more than this for a FLAC that was written to a pipe
_OPEN_ENDED = 0x7FFF0000  # a program that writes to a pipe promises this many bytes or more


class _ForwardReader(soundfile.SoundFile):
    """A sound file without the seek after each read, which fails if the length is unknown."""

    def seekable(self) -> bool:
        return False


def header_decoder() -> Decoder:
    """The decoder that gives each file's rate and its number of samples."""
    return Decoder("checking sound", (), np.int64, _header)


def sample_decoder(rate: int) -> Decoder:
    """The decoder that gives each file's samples, in [-1, 1)."""
    settings = rate, soxr.__version__, soundfile.__libsndfile_version__
    return Decoder("decoding sound", settings, np.float32, functools.partial(_samples, rate=rate))


def _header(path: Path) -> list[np.ndarray]:
    with _opened(path) as file:
        short = _SHORT_DATA.search(file.extra_info)
        if short and int(short[2]) + 1 < int(short[1]) < _OPEN_ENDED:
            raise _damaged(f"it is cut short: {int(short[2]):,} of {int(short[1]):,} bytes")
        if file.samplerate > MAX_SAMPLE_RATE:
            raise _damaged(f"its rate of {file.samplerate:,} Hz is over {MAX_SAMPLE_RATE:,}")
        frames = (
            file.frames if file.frames < _UNKNOWN_LENGTH else sum(map(len, _blocks(path, file)))
        )
        if not frames:
            raise NnjaxError("it holds no samples. Record it again, or remove it.")
        require_plausible_unpacking(path, 4 * frames * file.channels, "Save it as WAV.")
        return [np.array([file.samplerate, frames])]


def _samples(path: Path, rate: int) -> Iterator[np.ndarray]:
    with _opened(path) as file:
        ratio = rate / file.samplerate
        resampler = ratio != 1 and soxr.ResampleStream(file.samplerate, rate, 1)
        for mono in _blocks(path, file, ratio):
            resampled = resampler.resample_chunk(mono, last=not len(mono)) if resampler else mono
            yield resampled.clip(-1, _LARGEST)


def _blocks(path: Path, file: soundfile.SoundFile, ratio: float = 1) -> Iterator[np.ndarray]:
    """Mono samples in blocks, since a recording may be larger than memory. The last one is empty.

    Resampling will multiply their number by `ratio`.
    """
    promised = file.frames if file.frames < _UNKNOWN_LENGTH else 0
    size, count = max(1, int(min(_BLOCK_VALUES / max(file.channels, ratio), file.frames))), 0
    advice = f"Its header gives a rate of {file.samplerate:,} Hz. Check that."
    while len(block := file.read(size, "float32", always_2d=True)):
        count += len(block)
        require_plausible_unpacking(path, int(4 * max(count, promised) * ratio), advice)
        if not (peak := np.abs(block).max()) <= _MAX_OVERSHOOT:
            raise NnjaxError(
                f"it has a sample of size {peak:g}, where full scale is 1. "
                "Scale it to that, or save it with integer samples."
            )
        yield functools.reduce(np.add, block.T) / file.channels  # `mean` is slow on a short axis
    if count < promised:
        raise _damaged(f"it is cut short: {promised - count:,} samples are missing")
    yield np.empty(0, np.float32)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        if not path.stat().st_size:
            raise NnjaxError("the file is empty. Record it again, or remove it.")
        with _ForwardReader(os.fsencode(path)) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise _damaged(error.error_string.rstrip(".") or "it is damaged") from None
    except OSError as error:
        raise _damaged(str(error)) from None


def _damaged(reason: str) -> NnjaxError:
    return NnjaxError(f"cannot read it as sound ({reason}). Save it again, or remove it.")
