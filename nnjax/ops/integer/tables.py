"""Lookup tables, which compute any function of one value on any runtime that has GATHER.

An 8-bit table has an entry for each input. An int16 table has a straight line for each segment.
Segments are 256 steps wide, but one step wide near zero, where functions have corners and poles.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.exact import round_away
from nnjax.ops.activations import ACTIVATIONS, LEAKY_SLOPE
from nnjax.ops.integer.validation import run_rule
from nnjax.targets.fixed_point import as_float64
from nnjax.targets.quant_params import QuantParams

SEGMENT = 256


class Pointwise(NamedTuple):
    """An activation, or `power`. `parameter` is the exponent of that, or leaky_relu's slope."""

    name: str
    parameter: float = LEAKY_SLOPE

    def __call__(self, x: jax.Array) -> jax.Array:
        """The function of real values. Outside its domain, it has its value at zero."""
        match self.name:
            case "power" if self.parameter.is_integer():
                return x ** int(self.parameter)
            case "power":
                return jnp.maximum(x, 0) ** self.parameter
            case "sqrt" | "rsqrt" | "log":
                return ACTIVATIONS[self.name](jnp.maximum(x, 0))
            case "leaky_relu":
                return jnp.where(x < 0, self.parameter * x, x)
            case "gelu":  # JAX 0.12 cannot compile its own in float64 here
                return x * (1 + lax.erf(x * math.sqrt(0.5))) / 2
        return ACTIVATIONS[self.name](x)


def byte_values(dtype: str) -> np.ndarray:
    """All values of an 8-bit type, from the least, in the order of a table's entries."""
    return (np.arange(256) + np.iinfo(dtype).min).astype(dtype)


def byte_table(function: Pointwise, quant: QuantParams, output: QuantParams) -> jax.Array:
    return run_rule(_byte_table, quant, output, function=function)


def segment_tables(
    function: Pointwise, quant: QuantParams, output: QuantParams
) -> tuple[jax.Array, jax.Array]:
    """Each int16 segment's value at its centre, and its rise over `SEGMENT` steps.

    An input's segment is the sum of two int8 values, counted from the least sum: the input
    requantised to `SEGMENT` times its scale, which also gives the centre, and the input saturated.
    """
    return run_rule(_segment_tables, quant, output, function=function)


def _in_steps(
    function: Pointwise, quant: QuantParams, output: QuantParams
) -> Callable[[np.ndarray], jax.Array]:
    """The function from quantised inputs to unrounded outputs, in float64."""

    def evaluate(q: np.ndarray) -> jax.Array:
        x = (jnp.asarray(q, jnp.float64) - as_float64(quant.zero_point)) * as_float64(quant.scale)
        y = function(x) / as_float64(output.scale) + as_float64(output.zero_point)
        return jnp.clip(y, np.iinfo(output.dtype).min, np.iinfo(output.dtype).max)

    return evaluate


def _rounded(values: jax.Array, output: QuantParams) -> jax.Array:
    # By way of float32, a tie stays one however the compiler regroups the float64 arithmetic.
    return output.saturate(round_away(values.astype(jnp.float32)))


def _byte_table(quant: QuantParams, output: QuantParams, function: Pointwise) -> jax.Array:
    return _rounded(_in_steps(function, quant, output)(byte_values(quant.dtype)), output)


def _segment_tables(
    quant: QuantParams, output: QuantParams, function: Pointwise
) -> tuple[jax.Array, jax.Array]:
    first, last, centre = _segments()
    middle = (first + last) / 2
    start, halfway, end = _in_steps(function, quant, output)(np.stack([first, middle, last]))
    slope = (end - start) / np.maximum(last - first, 1.0)
    # The chord, moved halfway to the function's value in the middle, has half the error.
    value = (start + 2 * halfway + end) / 4 + slope * (centre - middle)
    return _rounded(value, output), _rounded(slope * SEGMENT, output)


@functools.cache
def _segments() -> tuple[np.ndarray, ...]:
    """The first and last input of each segment, and its centre."""
    inputs = np.arange(-(2**15), 2**15)
    halves = (inputs + 1) >> 1  # requantising rounds twice
    coarse = np.minimum(np.sign(halves) * ((np.abs(halves) + 64) >> 7), 127)
    segment, every = coarse + inputs.clip(-128, 127), np.arange(-256, 255)
    first, stop = (np.searchsorted(segment, every, side) for side in ("left", "right"))
    return inputs[first], inputs[stop - 1], SEGMENT * coarse[first]
