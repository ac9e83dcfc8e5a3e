"""Turning sound into features, as part of the model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, require_integer, require_number
from nnjax.formats.encoded import as_float32, is_float
from nnjax.limits import MAX_POSITIONS, require_max_size
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State
from nnjax.nn.layers.arguments import require_step_mask, set_fields
from nnjax.nn.traits import Traits
from nnjax.ops import audio, windows
from nnjax.ops.windows import Window

_WINDOW_SECONDS, _LEAST_DEFAULT_WINDOW = 0.032, 128
_MOST_WINDOW, _LEAST_FLOOR = 2**16, 1e-12


@dataclasses.dataclass(frozen=True)
class LogMel(Layer):
    """The log-mel spectrogram of sound: (batch, samples) to (batch, frames, bands), in float32.

    Samples are floats in [-1, 1), or int16 PCM, and may have a last axis of one channel. Each frame
    is multiplied by a periodic Hann window, and padded with zeros to a power of two. Its power
    spectrum is summed in triangular bands of height 1, evenly spaced on HTK's mel scale, and the
    result is `log(sum + floor)`. Frames are not centred, and one is real if all its samples are.

    Attributes:
        sample_rate: In hertz. Sound files are resampled to it.
        bands: The number of features in each frame.
        window: The samples in a frame. The default is 32 ms, and at least 128 samples.
        hop: The samples from one frame to the next. The default is half of `window`.
        min_frequency: Where the first band starts. The default is 20 Hz, or less below 8 kHz.
        max_frequency: Where the last band ends. The default is half of `sample_rate`.
        floor: The power that silence has. A higher one hides more of the background noise.

    >>> from nnjax import Model
    >>> second = jnp.zeros((1, 8000))
    >>> Model.create(LogMel(8000), second)(second).shape
    (1, 61, 32)
    """

    sample_rate: int = 16000
    _: dataclasses.KW_ONLY
    bands: int = 32
    window: int | None = None
    hop: int | None = None
    min_frequency: float | None = None
    max_frequency: float | None = None
    floor: float = 1e-6

    def __post_init__(self) -> None:
        def settle(field: str, default: float, check: Any, **limits: int) -> Any:
            value = default if (given := getattr(self, field)) is None else given
            check(field, value, **limits)
            set_fields(self, **{field: type(default)(value)})
            return getattr(self, field)

        rate = settle("sample_rate", 16000, require_integer)
        usual = min(max(round(rate * _WINDOW_SECONDS), _LEAST_DEFAULT_WINDOW), _MOST_WINDOW)
        window = settle("window", usual, require_integer, least=2, most=_MOST_WINDOW)
        settle("hop", window // 2, require_integer)
        bands = settle("bands", 32, require_integer, most=_MOST_WINDOW)
        low = settle("min_frequency", min(20.0, rate / 400), require_number)
        high = settle("max_frequency", rate / 2, require_number)
        if not low < high <= rate / 2:
            raise NnjaxError(
                f"the bands would run from {low:g} to {high:g} Hz. Keep min_frequency below "
                f"max_frequency, and that at most half of sample_rate: {rate / 2:g}."
            )
        if not _LEAST_FLOOR <= settle("floor", 1e-6, require_number) <= 1:
            raise NnjaxError(f"floor is {self.floor:g}. Give a power from {_LEAST_FLOOR:g} to 1.")
        size = audio.fft_size(window)
        _, counts = audio.bins_within(audio.band_edges(rate, window, bands, low, high))
        if empty := int((counts < 1).sum()):
            raise NnjaxError(
                f"{empty} of the {bands} mel bands would be empty, because a window of {window} "
                f"samples has frequencies only every {rate / size:g} Hz. Use fewer bands, a longer "
                "window, or a wider range of frequencies."
            )
        require_max_size("the mel filterbank", (size // 2, bands), MAX_POSITIONS)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        require_step_mask(ctx.mask)
        features = audio.exact_log_mel if ctx.target else audio.log_mel

        def slide(samples: jax.Array, window: Window, _: Any) -> jax.Array:
            frames = audio.frames_of(samples, *window.size, *window.stride)
            return features(frames, self.filterbank, self.floor)

        window, samples = self.window_for(x.shape), _as_samples(x).reshape(x.shape[:2])
        return windows.over_real_steps(slide, samples, window, "valid", ctx.mask), state

    def output_mask(self, mask: jax.Array) -> jax.Array:
        return windows.mask_after(mask, self._window, "valid")

    @property
    def filterbank(self) -> audio.Filterbank:
        frequencies = self.min_frequency, self.max_frequency
        return audio.filterbank(self.sample_rate, self.window, self.bands, *frequencies)

    def window_for(self, shape: tuple[int, ...]) -> Window:
        if len(shape) < 2 or shape[2:] not in ((), (1,)):
            raise NnjaxError(
                f"the input has shape {any_batch(shape)}, but LogMel needs one channel of sound: "
                "(batch, samples), or (batch, samples, 1). Average the channels, or choose one."
            )
        if shape[1] < self._window.size[0]:
            raise NnjaxError(
                f"the input has {shape[1]} samples, which is less than one window of "
                f"{self.window}. Pad it with zeros, or use a shorter window."
            )
        return self._window

    @property
    def _window(self) -> Window:
        assert self.window
        assert self.hop
        return windows.unpadded(self.window, self.hop)

    def _traits(self) -> Traits:
        return Traits(stays_float32=True, takes_sound=True)


@dataclasses.dataclass(frozen=True)
class Waveform(Layer):
    """Sound as `LogMel` reads it, in float32: (batch, samples, 1). A stream keeps it as state."""

    sample_rate: int

    def __post_init__(self) -> None:
        require_integer("sample_rate", self.sample_rate)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        return _as_samples(x).reshape(*x.shape[:2], 1), state

    def _traits(self) -> Traits:
        return Traits(stays_float32=True, takes_sound=True)


def _as_samples(x: jax.Array) -> jax.Array:
    if is_float(x):
        return as_float32(x)
    if x.dtype != audio.PCM.dtype:
        raise NnjaxError(
            f"the samples are {x.dtype}, whose full scale LogMel cannot know. Give floats from -1 "
            "to 1, or int16 PCM."
        )
    return x.astype(jnp.float32) * audio.PCM.scale
