"""Activations as operators of their own."""

from typing import Any

import jax

from nnjax.errors import NnjaxError, require_choice, require_number
from nnjax.formats.arithmetic.softmax import through_floats
from nnjax.formats.encoded import is_concrete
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


def softmax(x: jax.Array, input_quant: Quant, target: Target, beta: float = 1.0) -> jax.Array:
    """Of `beta * x`, over the last axis. The result is on the grid of `target.fixed_output`."""
    require_number("beta", beta)
    kernel = target.kernel("softmax", x.dtype.name)
    fixed: Any = target.fixed_output("softmax", x.dtype.name)
    grids = grid_of("input_quant", input_quant, x.dtype), grid_of("output", fixed, x.dtype)
    if x.shape[-1] > kernel.longest_row:
        return run(through_floats, x, *grids, beta=float(beta))
    scale, largest = grids[0].scale, kernel.input_scales[1]
    if is_concrete(scale) and scale * beta > largest:
        raise NnjaxError(
            f"one step of this int16 softmax's logits is {scale * beta:g}, but {target} overflows "
            f"on steps above {largest:g}. Standardise the model's inputs, or use int8."
        )
    return run(kernel.rule, x, *grids, beta=float(beta))
