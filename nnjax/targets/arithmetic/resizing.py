"""RESIZE_NEAREST_NEIGHBOR and RESIZE_BILINEAR of images, (batch, height, width, channels).

An axis goes from `length` cells to `size`. `coordinates` says where an output cell lies among the
input's. Those positions depend on no value, so NumPy computes them.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.exact import MultiplyAdd, multiply, multiply_add, round_away
from nnjax.targets.fixed_point import rounding_divide_by_pot, rounding_right_shift

COORDINATES = ("half_pixel", "align_corners", "asymmetric")

Size = tuple[int, ...]


class Taps(NamedTuple):
    """For each output cell: the two input cells around it, and the weight of the second."""

    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray


def exact_positions(length: int, size: int, coordinates: str) -> np.ndarray:
    """Each output cell's position in float64. At the edges it can lie outside the input."""
    (inputs, outputs), half = _spans(length, size, coordinates), _half(coordinates)
    return (np.arange(size) + half) * inputs / outputs - half


def nearest_cells(length: int, size: int, coordinates: str) -> np.ndarray:
    """The input cell that each output cell repeats, by the runtimes' float32 arithmetic."""
    at = (_cells(size) + _half(coordinates)) * _scale(length, size, coordinates)
    cells = round_away(at) if coordinates == "align_corners" else np.floor(at)
    return np.minimum(cells.astype(np.int32), length - 1)


def float_taps(length: int, size: int, coordinates: str, is_fused: bool = False) -> Taps:
    """The reference kernel's taps. With `is_fused`, a position is rounded only once."""
    half, scale = _half(coordinates), _scale(length, size, coordinates)
    at = _multiply_add(_cells(size) + half, scale, -half, is_fused)
    low, high = np.maximum(np.floor(at), 0), np.minimum(np.ceil(at), length - 1)
    return Taps(np.minimum(low, length - 1).astype(np.int32), high.astype(np.int32), at - low)


def fixed_point_taps(length: int, size: int, coordinates: str) -> Taps:
    """The taps of the reference kernel for int8, whose weights have a 10-bit fraction."""
    at = _fixed_point_positions(length, size, coordinates)
    low = np.clip(at >> 10, 0, length - 1)
    return Taps(low, np.clip((at + 1023) >> 10, 0, length - 1), at - (low << 10))


def fixed_point_drift(length: int, size: int, coordinates: str) -> float:
    """By how many cells `linear_in_fixed_point` misplaces the last output."""
    last = _fixed_point_positions(length, size, coordinates)[-1] / 1024
    return abs(last - exact_positions(length, size, coordinates)[-1])


def nearest(
    x: jax.Array, size: Size, coordinates: str, cells: Callable[..., np.ndarray] = nearest_cells
) -> jax.Array:
    for axis, n in enumerate(size, 1):
        x = jnp.take(x, cells(x.shape[axis], n, coordinates), axis, mode="clip")
    return x


def nearest_in_litert(x: jax.Array, size: Size, coordinates: str) -> jax.Array:
    """Find the cells as LiteRT's uint8 kernel does: for `asymmetric`, with a 16-bit fraction."""

    def cells(length: int, size: int, _: str) -> np.ndarray:
        return np.arange(size) * ((length << 16) // size + 1) >> 16

    return nearest(x, size, coordinates, cells if coordinates == "asymmetric" else nearest_cells)


def linear_in_float32(x: jax.Array, size: Size, coordinates: str) -> jax.Array:
    """Weigh each corner by its row and then by its column, and round ties upward."""
    corners = _corners(x.astype(jnp.float32), _taps(x, size, coordinates, float_taps), 1)
    a, b, c, d = (multiply(multiply(values, row), column) for values, row, column in corners)
    return jnp.floor(a + c + b + d + 0.5).astype(x.dtype)


def linear_in_onert(
    x: jax.Array, size: Size, coordinates: str, multiply_add: MultiplyAdd = multiply_add
) -> jax.Array:
    """Weigh each corner by one float32 number, and round down."""
    taps = functools.partial(float_taps, is_fused=_is_fused(multiply_add))
    corners = _corners(x.astype(jnp.float32), _taps(x, size, coordinates, taps), 1)
    a, b, c, d = ((values, jnp.asarray(row * column)) for values, row, column in corners)
    return multiply_add(*d, multiply_add(*c, multiply_add(*a, multiply(*b)))).astype(x.dtype)


def linear_in_fixed_point(x: jax.Array, size: Size, coordinates: str) -> jax.Array:
    """Interpolate as the reference kernel for int8 does, whose positions have a 10-bit fraction."""
    total = _integer_sums(x, _taps(x, size, coordinates, fixed_point_taps), 2**10)
    return rounding_divide_by_pot(total, 20).astype(x.dtype)


def linear_in_xnnpack(
    x: jax.Array, size: Size, coordinates: str, multiply_add: MultiplyAdd = multiply_add
) -> jax.Array:
    """Interpolate with float32 positions, and weights of 11 bits."""

    def taps(length: int, size: int, coordinates: str) -> Taps:
        half, scale = _half(coordinates), _scale(length, size, coordinates)
        at = _multiply_add(_cells(size), scale, half * scale - half, _is_fused(multiply_add))
        at = at.clip(0, length - 1)
        low = at.astype(np.int32)
        return Taps(low, np.minimum(low + 1, length - 1), np.rint((at - low) * 2**11).astype(int))

    total = _integer_sums(x, _taps(x, size, coordinates, taps), 2**11)
    return rounding_right_shift(total, 22).astype(x.dtype)


def _spans(length: int, size: int, coordinates: str) -> tuple[int, int]:
    """The distances that correspond: between the end cells' centres, or their outer edges."""
    less = int(coordinates == "align_corners" and size > 1)
    return length - less, size - less


def _scale(length: int, size: int, coordinates: str) -> np.float32:
    inputs, outputs = _spans(length, size, coordinates)
    return np.float32(inputs) / np.float32(outputs)


def _half(coordinates: str) -> np.float32:
    return np.float32(0.5 * (coordinates == "half_pixel"))


def _cells(size: int) -> np.ndarray:
    return np.arange(size, dtype=np.float32)


def _is_fused(function: MultiplyAdd) -> bool:
    return function is not multiply_add


def _multiply_add(a: np.ndarray, b: np.float32, c: np.float32, is_fused: bool) -> np.ndarray:
    return (a.astype(np.float64) * b + c if is_fused else a * b + c).astype(np.float32)


def _fixed_point_positions(length: int, size: int, coordinates: str) -> np.ndarray:
    inputs, outputs = _spans(length, size, coordinates)
    scale = (1024 * inputs + outputs // 2) // outputs
    return np.arange(size) * scale + (scale // 2 - 512) * (coordinates == "half_pixel")


def _taps(x: jax.Array, size: Size, coordinates: str, taps: Callable[..., Taps]) -> list[Taps]:
    return [taps(length, n, coordinates) for length, n in zip(x.shape[1:3], size, strict=True)]


def _corners(
    x: jax.Array, taps: list[Taps], one: int
) -> list[tuple[jax.Array, np.ndarray, np.ndarray]]:
    """The four cells around each output, row by row, with the weights of their row and column."""
    rows, columns = ([(own.low, one - own.weight), (own.high, own.weight)] for own in taps)
    return [
        (x[:, i][:, :, j], row.reshape(1, -1, 1, 1), column.reshape(1, 1, -1, 1))
        for (i, row), (j, column) in itertools.product(rows, columns)
    ]


def _integer_sums(x: jax.Array, taps: list[Taps], one: int) -> jax.Array:
    terms = (
        values.astype(jnp.int32) * row.astype(np.int32) * column.astype(np.int32)
        for values, row, column in _corners(x, taps, one)
    )
    return functools.reduce(jnp.add, terms)
