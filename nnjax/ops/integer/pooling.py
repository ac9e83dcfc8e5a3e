"""Integer reductions, over whole axes or over windows, and resizing. Padding is left out."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.errors import NnjaxError
from nnjax.ops.integer.elementwise import quantize, requantize
from nnjax.ops.integer.validation import bounds_of, require_multiplier, run_rule, validate_quant
from nnjax.ops.masks import expand_mask, zero_padding
from nnjax.ops.reductions import count_real, reduce
from nnjax.ops.windows import Window, require_rank
from nnjax.targets.quant_params import Bounds, QuantParams
from nnjax.targets.requantize import Rounding
from nnjax.targets.runtimes import Target


def accumulate(
    operator: str,
    x: jax.Array,
    axes: Sequence[int],
    input_quant: QuantParams,
    output_quant: QuantParams,
    target: Target,
    keepdims: bool = False,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Take the `mean` or `sum` of the real values along `axes`. None at all give zero."""
    kernel = target.kernel(operator, x.dtype.name)
    quant = validate_quant("input_quant", input_quant, x.dtype)
    output = validate_quant("output_quant", output_quant, x.dtype)
    require_multiplier(operator, kernel, output.scale, quant.scale)
    count = math.prod(x.shape[axis] for axis in axes)
    _require_countable(count, x.dtype)
    real = None if mask is None else expand_mask(mask, x)
    x = x if real is None else jnp.where(real, x, quant.zero_point.astype(x.dtype))
    total = jnp.sum(x, tuple(axes), jnp.int32, keepdims=keepdims)
    if operator == "sum" or real is None or all(real.shape[axis] == 1 for axis in axes):
        return run_rule(kernel.rule, total, quant, output, count=count)
    counts = jnp.maximum(count_real(x, tuple(axes), mask).astype(jnp.int32), 1)
    counts = counts if keepdims else counts.squeeze(tuple(axes))
    total, counts = total - count * quant.zero_point, jnp.broadcast_to(counts, total.shape)
    if not divides_integers(target):
        return quantize(
            total.astype(jnp.float32) * quant.scale / counts.astype(jnp.float32), output, target
        )
    fraction = mean_fraction(x.dtype.name, count)
    total *= fraction
    steps = lax.div(total, counts)
    if x.dtype == jnp.int16:  # which has no finer steps, so it is rounded
        steps += lax.div(2 * (total - steps * counts), counts)
    fine = QuantParams("int16", quant.scale / fraction, 0)
    y = requantize(steps.astype(jnp.int16), fine, signed(output), target)
    return (y.astype(jnp.int32) + 128).astype(x.dtype) if x.dtype == jnp.uint8 else y


def divides_integers(target: Target) -> bool:
    """Whether a target can take a mean of real steps on integers. Others take it in floats."""
    return target.runs("sum", "int16")


def mean_fraction(dtype: str, count: int) -> int:
    """Into how many parts a mean of real steps divides each step of its input.

    No runtime's MEAN takes a mask. So that mean is an int32 division, whose int16 result is then
    requantised.
    """
    return 1 if dtype == "int16" else min(128, 2 ** (23 - (count - 1).bit_length()))


def signed(quant: QuantParams) -> QuantParams:
    """The same real values in a signed type."""
    if quant.dtype != "uint8":
        return quant
    return dataclasses.replace(quant, dtype="int8", zero_point=quant.zero_point - 128)


mean = functools.partial(accumulate, "mean")
total = functools.partial(accumulate, "sum")


def extreme(
    operation: str,
    x: jax.Array,
    axes: Sequence[int],
    quant: QuantParams,
    keepdims: bool = False,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Take the `max` or `min` of the real values along `axes`, which is alike on all targets."""
    steps = reduce(quant.subtract_zero_point(x), operation, tuple(axes), mask)
    return quant.add_zero_point(steps if keepdims else steps.squeeze(tuple(axes)))


def resize(
    x: jax.Array, size: tuple[int, ...], method: str, coordinates: str, target: Target
) -> jax.Array:
    """Resize the height and width of images. The result has the input's scale and zero point."""
    rule = target.kernel(f"resize_{method}", x.dtype.name).rule
    return run_rule(rule, x, size=size, coordinates=coordinates)


def pool(
    operator: str,
    x: jax.Array,
    window: Window,
    quant: QuantParams,
    target: Target,
    activation: str | None = None,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Take each window's average or maximum. The result has the input's scale and zero point."""
    if operator == "average_pool":
        _require_countable(math.prod(window.size), x.dtype)
    require_rank(x.shape, window)
    rounding = target.kernel(operator, x.dtype.name).rule
    quant, bounds = validate_quant("quant", quant, x.dtype), bounds_of(activation)
    function = _averages if operator == "average_pool" else _maxima
    return run_rule(function, x, mask, quant, window=window, bounds=bounds, rounding=rounding)


average_pool = functools.partial(pool, "average_pool")
max_pool = functools.partial(pool, "max_pool")


def _averages(
    x: jax.Array, mask: Any, quant: QuantParams, window: Window, bounds: Bounds, rounding: Rounding
) -> jax.Array:
    """Average the quantised values themselves, rounding ties away from 0, as all runtimes do."""
    inside = jnp.ones((1, *x.shape[1:-1], 1), jnp.int32)
    inside = inside if mask is None else jnp.where(expand_mask(mask, x), inside, 0)
    total = _reduce_window(zero_padding(x, mask).astype(jnp.int32), 0, lax.add, window)
    count = jnp.maximum(_reduce_window(inside, 0, lax.add, window), 1)
    q = jnp.sign(total) * ((jnp.abs(total) + count // 2) // count)
    return quant.clamp(q.astype(x.dtype), bounds, rounding)


def _maxima(
    x: jax.Array, mask: Any, quant: QuantParams, window: Window, bounds: Bounds, rounding: Rounding
) -> jax.Array:
    least = np.iinfo(x.dtype).min
    x = x if mask is None else jnp.where(expand_mask(mask, x), x, x.dtype.type(least))
    return quant.clamp(_reduce_window(x, least, lax.max, window), bounds, rounding)


def _reduce_window(x: jax.Array, start: int, combine: Any, window: Window) -> jax.Array:
    size, stride, dilation = ((1, *each, 1) for each in window[:3])
    padding = ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(x, x.dtype.type(start), combine, size, stride, padding, None, dilation)


def _require_countable(count: int, dtype: np.dtype) -> None:
    most = 2 ** (31 - 8 * dtype.itemsize)
    if not 0 < count <= most:
        raise NnjaxError(
            f"a mean or sum of {dtype} adds in int32, so it takes from 1 to {most} values; "
            f"this one has {count}. Pool in two steps."
        )
