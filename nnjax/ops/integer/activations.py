"""Activations as operators of their own."""

from typing import Any

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, require_choice, require_number
from nnjax.formats.arithmetic.grid import Grid
from nnjax.formats.arithmetic.softmax import through_floats
from nnjax.formats.encoded import is_concrete
from nnjax.formats.operators import Kernel
from nnjax.formats.targets import Target
from nnjax.ops.activations import CLAMPS
from nnjax.ops.integer.grids import Quant, bounds_of, grid_of, require_gain, require_shared, run

ACTIVATIONS = (*CLAMPS, "leaky_relu", "sigmoid", "tanh", "elu", "gelu", "tanh_gelu")


def activate(
    x: jax.Array,
    activation: str,
    input_quant: Quant,
    output_quant: Quant,
    target: Target,
    alpha: float = 0.2,
) -> jax.Array:
    """`alpha` is the slope of leaky_relu. `tanh_gelu` is the approximation of gelu."""
    require_choice("activation", activation, ACTIVATIONS)
    kernel = target.kernel(activation, x.dtype.name)
    grid = grid_of("input_quant", input_quant, x.dtype)
    output = grid_of("output_quant", output_quant, x.dtype)
    fixed, found = target.fixed_output(activation, x.dtype.name), (output.scale, output.zero_point)
    if fixed and is_concrete(*found) and found != fixed:
        raise NnjaxError(
            f"output_quant is ({found[0]:g}, {found[1]}), but {activation} of {x.dtype} has the "
            f"fixed output {fixed}. Give that, and requantize afterwards."
        )
    require_shared(activation, [grid, output], target)
    require_gain(activation, kernel, output.scale, grid.scale)
    settings: dict[str, Any] = {"bounds": bounds_of(activation)} if activation in CLAMPS else {}
    if activation == "leaky_relu":
        settings["alpha"] = float(alpha)
    return run(kernel.rule, x, grid, output, **settings)


def softmax(
    x: jax.Array, input_quant: Quant, target: Target, beta: float = 1.0, real: Any = None
) -> jax.Array:
    """Of `beta * x`, over the last axis. The result is on the grid of `target.fixed_output`.

    `real` broadcasts to `x`. A row then gives what its real values would alone.
    """
    require_number("beta", beta)
    kernel = target.kernel("softmax", x.dtype.name)
    fixed: Any = target.fixed_output("softmax", x.dtype.name)
    grids = grid_of("input_quant", input_quant, x.dtype), grid_of("output", fixed, x.dtype)
    is_masked, is_long = real is not None and real.shape[-1] > 1, x.shape[-1] > kernel.longest_row
    if is_long and not is_masked:
        return run(through_floats, x, *grids, beta=float(beta))
    scale, largest = grids[0].scale, kernel.input_scales[1]
    if is_concrete(scale) and scale * beta > largest:
        raise NnjaxError(
            f"one step of this int16 softmax's logits is {scale * beta:g}, but {target} overflows "
            f"on steps above {largest:g}. Standardise the model's inputs, or use int8."
        )
    if is_masked:
        return run(_masked_softmax, x, real, *grids, kernel=kernel, beta=float(beta))
    return run(kernel.rule, x, *grids, beta=float(beta))


def _masked_softmax(
    x: jax.Array, real: jax.Array, grid: Grid, output: Grid, kernel: Kernel, beta: float
) -> jax.Array:
    count = real.sum(-1, keepdims=True)
    x, counted = jnp.where(real, x, x.dtype.type(jnp.iinfo(x.dtype).min)), real | (count == 0)
    y = kernel.rule(x, grid, output, beta=beta, real=counted)
    if x.shape[-1] > kernel.longest_row:
        y = jnp.where(count > kernel.longest_row, through_floats(x, grid, output, beta, counted), y)
    return jnp.where(real, y, output.zero_point.astype(y.dtype))
