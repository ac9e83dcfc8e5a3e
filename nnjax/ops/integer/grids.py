"""Checking scales and zero points, and running a target's rule on them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from nnjax.errors import NnjaxError, require_choice
from nnjax.formats.arithmetic.grid import Bounds, Grid
from nnjax.formats.encoded import is_concrete
from nnjax.formats.operators import Kernel
from nnjax.formats.targets import Target
from nnjax.ops.activations import CLAMPS, Clamp

Quant = tuple[ArrayLike, ArrayLike]


def run(rule: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """`settings` are hashable."""
    return _compiled(lax.stop_gradient(arguments), rule, tuple(settings.items()))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _compiled(arguments: Any, rule: Callable[..., Any], settings: Any) -> Any:
    with jax.enable_x64():
        return rule(*arguments, **dict(settings))


def grid_of(name: str, pair: Quant, dtype: DTypeLike) -> Grid:
    """Constants stay on the host, where they can still be checked."""
    scale, zero_point = checked_pair(name, pair, np.dtype(dtype))
    return Grid(_typed(scale, np.float32), _typed(zero_point, np.int32), np.dtype(dtype))


def clamp_of(activation: str | None) -> Clamp | None:
    require_choice("fused activation", activation or "none", ["none", *CLAMPS])
    return CLAMPS.get(activation or "none")


def bounds_of(activation: str | None) -> Bounds:
    clamp = clamp_of(activation)
    return (clamp.low, clamp.high) if clamp else (None, None)


def require_shared(operator: str, grids: Sequence[Grid], target: Target) -> None:
    if target.shares_quant(operator, grids[0].dtype.name):
        pairs = [(grid.scale, grid.zero_point) for grid in grids]
        found = dict.fromkeys(f"({s!s}, {z})" for s, z in pairs if is_concrete(s, z))
        if len(found) > 1:
            raise NnjaxError(
                f"{target} needs one scale and zero point for all inputs and the output of "
                f"{operator}, but they have {' and '.join(found)}. Requantize them to one."
            )


def require_gain(operator: str, kernel: Kernel, output: Any, *factors: Any) -> None:
    """The gain is the product of the scales in `factors`, over the output's scale."""
    if is_concrete(output, *factors):
        least, most = kernel.gains
        with np.errstate(over="ignore"):
            gains = np.ravel(math.prod(map(np.asarray, factors)) / np.asarray(output))
        for gain in gains[(gains < least) | (gains > most)]:
            raise NnjaxError(
                f"the scales of {operator} make one step of its input {gain:g} steps of its "
                f"output, but this target takes from {least:g} to {most:g}. Change the output's "
                "scale, or use another target."
            )


def _typed(number: Any, dtype: type) -> Any:
    return dtype(number) if is_concrete(number) else number.astype(dtype)


def checked_pair(name: str, pair: Any, dtype: np.dtype) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(map(_is_one_number, pair)):
        raise NnjaxError(
            f"{name} is {pair!r}. Integer arithmetic needs input_quant and output_quant, each "
            "two numbers: (scale, zero_point)."
        )
    scale, zero_point = (value if is_concrete(value) else value.reshape(()) for value in pair)
    if is_concrete(scale):
        scale = float(np.asarray(scale).item())
        if not float(np.finfo(np.float32).tiny) <= scale <= float(np.finfo(np.float32).max):
            raise NnjaxError(f"{name} has the scale {scale:g}. It must be a float32 above 0.")
    if is_concrete(zero_point):
        zero_point = float(np.asarray(zero_point).item())
        low, high = (0, 0) if dtype == jnp.int16 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not (low <= zero_point <= high and zero_point.is_integer()):
            allowed = f"a whole number from {low} to {high}" if high else "0"
            raise NnjaxError(
                f"{name} has the zero point {zero_point:g}. For {dtype} it must be {allowed}."
            )
    return scale, zero_point


def _is_one_number(value: Any) -> bool:
    return isinstance(value, int | float) or (hasattr(value, "dtype") and value.size == 1)
