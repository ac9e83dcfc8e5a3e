"""Log-mel features of sound: a fast form for training, and an exact one for devices.

The exact form uses only float operations that every processor rounds alike, in one fixed order. It
is written once, against `FloatOperators`: JAX computes it, and the .tflite exporter emits it. The
C kernel, `interop/c/kernels/log_mel.c`, does the same operations on the same `Filterbank`.
"""

import functools
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats import exact
from nnjax.targets.quant_params import QuantParams

# A microphone's samples, as the quantised form of sound in [-1, 1).
PCM = QuantParams("int16", 2.0**-15, 0)
# The exact logarithm takes values from 2 to this power, up to 2**128 times as much.
LEAST_EXPONENT = -40

# A float32 tensor of the `FloatOperators` in use, with a `shape` and `reshape`; or a constant.
Operand = Any


class Filterbank(NamedTuple):
    """The constants of the features.

    Attributes:
        taper: The Hann window, padded with zeros to the size of the FFT.
        cosines: `cos(2 pi k / size)` for each bin `k`.
        starts: For each band, its first bin.
        counts: For each band, its number of bins.
        weights: (widest band, bands): the weights of those bins, and then zeros.
    """

    taper: np.ndarray
    cosines: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    weights: np.ndarray

    @property
    def size(self) -> int:
        return len(self.taper)

    @property
    def sines(self) -> np.ndarray:
        return self.cosines[abs(self.size // 4 - np.arange(len(self.cosines)))]

    @property
    def bins(self) -> np.ndarray:
        """The bin of each of `weights`."""
        return self.starts + np.minimum(np.arange(len(self.weights))[:, None], self.counts - 1)


def fft_size(window: int) -> int:
    return max(1 << (window - 1).bit_length(), 4)


def band_edges(rate: int, window: int, bands: int, low: float, high: float) -> np.ndarray:
    """The `bands + 2` corners of the triangles, in bins. They are evenly spaced in HTK's mels."""
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2)
    hertz = 700 * np.expm1(mels)
    hertz[[0, -1]] = low, high
    return hertz * fft_size(window) / rate


def bins_within(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each band, the first bin with a positive weight, and how many there are."""
    starts = np.floor(edges[:-2]).astype(np.int32) + 1
    return starts, np.ceil(edges[2:]).astype(np.int32) - starts


@functools.lru_cache(16)
def filterbank(rate: int, window: int, bands: int, low: float, high: float) -> Filterbank:
    size, edges = fft_size(window), band_edges(rate, window, bands, low, high)
    taper = np.pad(np.sin(np.pi * np.arange(window) / window) ** 2, (0, size - window))
    cosines = np.sin(2 * np.pi * (size // 4 - np.arange(size // 2 + 1)) / size)  # 0 exactly, too
    starts, counts = bins_within(edges)
    bins = starts + np.arange(counts.max())[:, None]
    rising, falling = (
        (bins - edges[:-2]) / np.diff(edges)[:-1],
        (edges[2:] - bins) / np.diff(edges)[1:],
    )
    weights = np.minimum(rising, falling).clip(0)
    taper, cosines, weights = (x.astype(np.float32) for x in (taper, cosines, weights))
    return Filterbank(taper, cosines, starts, counts, weights)


def frames_of(samples: jax.Array, window: int, hop: int) -> jax.Array:
    """Cut (batch, samples) into (batch, frames, window)."""
    starts = np.arange(0, samples.shape[1] - window + 1, hop, dtype=np.int32)
    return jax.vmap(lambda at: lax.dynamic_slice_in_dim(samples, at, window, 1), out_axes=1)(starts)


def log_mel(frames: jax.Array, bank: Filterbank, floor: float) -> jax.Array:
    """The features of (batch, frames, window) samples, by XLA's FFT and logarithm."""
    spectrum = jnp.fft.rfft(frames * bank.taper[None, None, : frames.shape[-1]], bank.size)
    matrix = np.zeros((len(bank.cosines), len(bank.starts)), np.float32)
    np.add.at(matrix, (bank.bins, np.arange(len(bank.starts))), bank.weights)
    power = jnp.square(spectrum.real) + jnp.square(spectrum.imag)
    return jnp.log(jnp.matmul(power, matrix, precision="highest") + floor)


def exact_log_mel(frames: jax.Array, bank: Filterbank, floor: float) -> jax.Array:
    """The same features, with the very bits that a device computes."""
    columns = frames.reshape(-1, frames.shape[-1]).T
    return log_mel_formula(_InJax(), columns, bank, floor).T.reshape(*frames.shape[:-1], -1)


class FloatOperators(Protocol):
    """The float operations of the exact form. Arithmetic broadcasts, and rounds correctly."""

    def add(self, a: Operand, b: Operand) -> Operand: ...

    def subtract(self, a: Operand, b: Operand) -> Operand: ...

    def multiply(self, a: Operand, b: Operand) -> Operand: ...

    def divide(self, a: Operand, b: Operand) -> Operand: ...

    def less(self, a: Operand, b: Operand) -> Operand: ...

    def where(self, condition: Operand, a: Operand, b: Operand) -> Operand: ...

    def take(self, x: Operand, indices: np.ndarray, axis: int) -> Operand: ...

    def slice(self, x: Operand, start: int, stop: int, axis: int) -> Operand: ...

    def concatenate(self, a: Operand, b: Operand, axis: int) -> Operand: ...


def log_mel_formula(
    ops: FloatOperators, frames: Operand, bank: Filterbank, floor: float
) -> Operand:
    """Turn (window, frames) samples into (bands, frames) features.

    Complex numbers have their real and imaginary parts along a first axis. A real FFT is done as a
    complex one of half the size, whose two parts are the even and the odd samples.
    """
    window, count = frames.shape
    order = np.arange(bank.size).reshape(-1, 2).T.ravel()
    pairs = ops.take(frames, order.clip(max=window - 1), 0)
    pairs = ops.multiply(pairs, bank.taper[order, None] / 2)
    spectrum = _real_spectrum(ops, _fft(ops, pairs.reshape(2, 1, -1, count), bank), bank)
    power = _sum(ops, ops.multiply(spectrum, spectrum))
    terms = ops.take(power, bank.bins.ravel(), 1).reshape(*bank.weights.shape, count)
    bands = _sum(ops, ops.multiply(terms, bank.weights[..., None]))
    return _log(ops, ops.add(bands, floor)).reshape(-1, count)


def _fft(ops: FloatOperators, x: Operand, bank: Filterbank) -> Operand:
    """Stockham's radix-2 FFT. `x` is (2, bins so far, interleaved sequences, frames)."""
    while half := x.shape[2] // 2:
        even, odd = ops.slice(x, 0, half, 2), ops.slice(x, half, 2 * half, 2)
        if x.shape[1] > 1:
            angles = np.arange(x.shape[1]) * 2 * half
            odd = _rotate(ops, odd, bank.cosines[angles], bank.sines[angles])
        x = ops.concatenate(ops.add(even, odd), ops.subtract(even, odd), 1)
    return x


def _real_spectrum(ops: FloatOperators, x: Operand, bank: Filterbank) -> Operand:
    """Separate the spectra of the even and the odd samples, and join them as a last butterfly."""
    bins, conjugate = np.arange(bank.bins.max() + 1), np.reshape([1, -1], (2, 1, 1, 1))
    own, mirrored = ops.slice(x, 0, len(bins), 1), ops.take(x, -bins % x.shape[1], 1)
    mirrored = ops.multiply(mirrored, conjugate)
    odd = _rotate(ops, ops.subtract(own, mirrored), -bank.sines[bins], bank.cosines[bins])
    return ops.add(ops.add(own, mirrored), odd)


def _rotate(ops: FloatOperators, x: Operand, cosines: np.ndarray, sines: np.ndarray) -> Operand:
    """Multiply each bin by `cosine - i sine`."""
    straight = ops.multiply(x, cosines[None, :, None, None])
    swapped = ops.take(x, np.array([1, 0]), 0)
    return ops.add(straight, ops.multiply(swapped, np.stack([sines, -sines])[..., None, None]))


def _sum(ops: FloatOperators, x: Operand) -> Operand:
    """Sum along the first axis, which stays, by adding what lies beyond each power of two."""
    while (count := x.shape[0]) > 1:
        half = 1 << (count - 1).bit_length() - 1
        sums = ops.add(ops.slice(x, 0, count - half, 0), ops.slice(x, half, count, 0))
        is_whole = count == 2 * half
        x = sums if is_whole else ops.concatenate(sums, ops.slice(x, count - half, half, 0), 0)
    return x


def _log(ops: FloatOperators, x: Operand) -> Operand:
    """The natural logarithm, which libraries round differently.

    A binary search takes out a power of two, and leaves a factor within sqrt(2) of `unit`. Its
    logarithm is `2 atanh(z)`, of which four terms reach float32's precision.
    """
    unit, exponent = 2.0**LEAST_EXPONENT, np.float32(LEAST_EXPONENT)
    for bits in (64, 32, 16, 8, 4, 2, 1):
        is_small = ops.less(x, unit * math.sqrt(0.5) * 2.0**bits)
        x = ops.where(is_small, x, ops.multiply(x, 2.0**-bits))
        exponent = ops.add(ops.where(is_small, 0, bits), exponent)
    z = ops.divide(ops.subtract(x, unit), ops.add(x, unit))
    square, series = ops.multiply(z, z), 2 / 7
    for coefficient in (2 / 5, 2 / 3, 2):
        series = ops.add(ops.multiply(square, series), coefficient)
    return ops.add(ops.multiply(exponent, math.log(2)), ops.multiply(z, series))


def _float32(x: Operand) -> Operand:
    return x if isinstance(x, jax.Array) else np.asarray(x, np.float32)


class _InJax:
    """The `FloatOperators` that compute."""

    def add(self, a: Operand, b: Operand) -> Operand:
        return a + _float32(b)

    def subtract(self, a: Operand, b: Operand) -> Operand:
        return a - _float32(b)

    def multiply(self, a: Operand, b: Operand) -> Operand:
        return exact.multiply(a, _float32(b))

    def divide(self, a: Operand, b: Operand) -> Operand:
        return exact.divide(a, b)

    def less(self, a: Operand, b: Operand) -> Operand:
        return a < _float32(b)

    def where(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return jnp.where(condition, _float32(a), _float32(b))

    def take(self, x: Operand, indices: np.ndarray, axis: int) -> Operand:
        return jnp.take(x, indices, axis, mode="clip")

    def slice(self, x: Operand, start: int, stop: int, axis: int) -> Operand:
        return lax.slice_in_dim(x, start, stop, axis=axis)

    def concatenate(self, a: Operand, b: Operand, axis: int) -> Operand:
        return jnp.concatenate([a, b], axis)
