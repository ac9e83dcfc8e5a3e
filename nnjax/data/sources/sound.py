"""Sound files as data: whole clips, or windows of long recordings."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from nnjax.data.dataset import Spans, as_examples_mask
from nnjax.data.media.cache import CachedFiles
from nnjax.data.media.decoded import Decoded
from nnjax.data.sources.media import MediaSource, commonest
from nnjax.errors import NnjaxError, require_integer
from nnjax.limits import MAX_CLIP_SAMPLES, MAX_SAMPLE_RATE, MAX_WINDOWS

_MAX_PADDING = 10  # how many times the longest clip may exceed the length that 90% are within
_LOUDNESS_STEPS = 256  # in one clip's length


class SoundSource(MediaSource):
    """WAV and FLAC files, as mono float32 samples in [-1, 1) at one rate."""

    suffixes = (".wav", ".flac")
    unread_suffixes = (".aac", ".aif", ".aiff", ".m4a", ".mp3", ".ogg", ".opus", ".webm", ".wma")
    noun, options = "sound", ("window", "stride")

    def _read(self, files: CachedFiles) -> Any:
        from nnjax.data.media import sound

        selection, known = self._selection, self._remembered
        window = selection.window or known.window
        stride = selection.stride or (None if selection.window else known.stride)
        shape = self._shape(window)
        if stride and not window:
            raise NnjaxError("stride needs a window. Set window, in samples, or remove it.")
        rates, frames = files.headers(sound.header_decoder(), 2)
        rate = selection.sample_rate or known.sample_rate or commonest(rates.tolist())
        require_integer("sample_rate", rate, most=MAX_SAMPLE_RATE)
        self.task = dataclasses.replace(self.task, window=window, stride=stride, sample_rate=rate)
        expected = frames * (rate / rates)
        if shape is None:
            self._require_similar_lengths(expected)
        samples = files.decoded(sound.sample_decoder(rate), int(4 * expected.sum()))
        self._require_length(samples.lengths, window or 1)
        if shape and window:
            return self._windows(samples, shape, stride or window)
        is_masked = bool(known.lengths) if shape else bool(np.ptp(samples.lengths))
        return self._clips(samples, shape or (int(samples.lengths.max()),), is_masked)

    def _shape(self, window: int | None) -> tuple[int, ...] | None:
        """The shape of one input, unless the clips are to decide it."""
        built = self._model_shape()
        shape = built or self._selection.shape or (window and (window,))
        if not shape:
            return None
        if shape[1:] not in ((), (1,)):
            advice = "For sound, write [samples] or [samples, 1]."
            error = NnjaxError(f"data.shape is {list(shape)}. {advice}")
            raise self._unfit([shape]) if built else error
        if window and window != shape[0]:
            raise NnjaxError(
                f"the window is {window:,} samples, but the model's input is {shape[0]:,}. "
                "Make them equal."
            )
        require_integer("the number of samples in an example", shape[0], most=MAX_CLIP_SAMPLES)
        return shape

    def _windows(self, samples: Decoded, shape: tuple[int, ...], stride: int) -> Any:
        """Cut every whole window. What is left at the end of a recording is not used."""
        counts = (samples.lengths - shape[0]) // stride + 1
        if counts.sum() > MAX_WINDOWS:
            raise NnjaxError(
                f"a stride of {stride:,} samples gives {counts.sum():,} windows, and the limit is "
                f"{MAX_WINDOWS:,}. Use a longer stride."
            )
        self.file_of = np.repeat(self.file_of, counts)
        starts = stride * (np.arange(counts.sum()) - (counts.cumsum() - counts)[self.file_of])
        self.spans = Spans(self.file_of, starts, starts + shape[0])
        return samples.rows(shape, samples.starts[self.file_of] + starts)

    def _clips(self, samples: Decoded, shape: tuple[int, ...], is_masked: bool) -> Any:
        """Pad the shorter clips with silence, and keep the loudest stretch of the longer ones."""
        starts, size = samples.starts.copy(), shape[0]
        longer = np.flatnonzero(samples.lengths > size)
        for i in longer.tolist():
            starts[i] += _loudest_stretch(samples, i, size)
        if len(longer):
            self._count("cropped", len(longer))
            longest = int(samples.lengths.argmax())
            warnings.warn(
                f"{self.path}: {len(longer):,} of {len(starts):,} clips are longer than the "
                f"model's {self._duration(size)}, and only their loudest stretch is used. The "
                f"longest is {self._name(longest)}, with "
                f"{self._duration(samples.lengths[longest])}.",
                stacklevel=2,
            )
        lengths = np.minimum(samples.lengths, size)
        clips = samples.rows(shape, starts, lengths)
        if is_masked:
            self.mask = as_examples_mask(lengths.astype(np.int32), (clips,))
            self.task = dataclasses.replace(self.task, lengths="lengths")
        return clips

    def _require_length(self, lengths: np.ndarray, least: int) -> None:
        if len(short := np.flatnonzero(lengths < least)):
            others = f", as are {len(short) - 1:,} more files" * (len(short) > 1)
            advice = f", use a shorter window, or pad the clips with shape = [{least}] in its place"
            raise NnjaxError(
                f"{self._name(short[0])} has {self._duration(lengths[short[0]])}, and is shorter "
                f"than {f'the window of {self._duration(least)}' if least > 1 else 'one'}{others}. "
                f"Remove it{advice * (least > 1)}."
            )

    def _require_similar_lengths(self, lengths: np.ndarray) -> None:
        """Refuse to pad every clip to the length of one that is far longer."""
        usual, longest = np.quantile(lengths, 0.9, method="lower"), int(lengths.argmax())
        if lengths[longest] > min(_MAX_PADDING * usual, MAX_CLIP_SAMPLES):
            size = int(usual if usual <= MAX_CLIP_SAMPLES else self.task.sample_rate or 1)
            raise NnjaxError(
                f"{self._name(longest)} has {self._duration(lengths[longest])}, too long to pad "
                f"every clip to. Remove it; or under [data], set shape = [{size}] to keep the "
                f"loudest stretch of each clip, or window = {size} to cut them up."
            )

    def _name(self, index: int) -> str:
        return self.files.fields["file"][index]

    def _duration(self, samples: float) -> str:
        return f"{round(samples):,} samples ({samples / (self.task.sample_rate or 1):.3g} s)"


def _loudest_stretch(samples: Decoded, index: int, size: int) -> int:
    """Where in a clip the `size` samples with the most energy start, to within a small step."""
    start, length = int(samples.starts[index]), int(samples.lengths[index])
    step = max(1, size // _LOUDNESS_STEPS)
    block, energies = step * max(1, 2**20 // step), [np.zeros(1)]
    for offset in range(0, length, block):
        power = np.square(samples.read(start + offset, min(block, length - offset)), dtype=float)
        energies.append(np.add.reduceat(power, np.arange(0, len(power), step)))
    total, steps = np.concatenate(energies).cumsum(), size // step
    stretches = total[steps:] - total[:-steps]
    # Many stretches hold all of a short sound. The middle one of the first run centres it.
    is_loudest = np.append(stretches >= 0.999 * stretches.max(), False)
    first = int(is_loudest.argmax())
    return min(step * (first + (int(is_loudest[first:].argmin()) - 1) // 2), length - size)
