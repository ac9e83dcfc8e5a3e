"""Moving numbers onto, off and between grids."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnjax.errors import NnjaxError, listing
from nnjax.formats.targets import Target
from nnjax.ops.integer.grids import Quant, grid_of, require_gain, require_shared, run


def quantize(x: jax.Array, quant: Quant, dtype: DTypeLike, target: Target) -> jax.Array:
    """Floats to the nearest codes."""
    kernel = target.kernel("quantize", jnp.dtype(dtype).name)
    return run(kernel.rule, jnp.asarray(x, jnp.float32), grid_of("quant", quant, dtype))


def dequantize(x: jax.Array, quant: Quant, target: Target) -> jax.Array:
    """Codes to float32."""
    return run(target.kernel("dequantize", x.dtype.name).rule, x, grid_of("quant", quant, x.dtype))


def requantize(
    x: jax.Array, input_quant: Quant, output_quant: Quant, dtype: DTypeLike, target: Target
) -> jax.Array:
    """Codes to those of another scale, zero point or type."""
    kernel = target.kernel("requantize", x.dtype.name, jnp.dtype(dtype).name)
    grid = grid_of("input_quant", input_quant, x.dtype)
    output = grid_of("output_quant", output_quant, dtype)
    require_gain("requantize", kernel, output.scale, grid.scale)
    return run(kernel.rule, x, grid, output)


def concatenate(
    parts: Sequence[jax.Array],
    input_quants: Sequence[Quant],
    output_quant: Quant,
    target: Target,
    axis: int = -1,
) -> jax.Array:
    dtype = common_type("concatenate", parts)
    kernel = target.kernel("concatenate", dtype.name)
    grids = [grid_of("input_quants", quant, dtype) for quant in input_quants]
    output = grid_of("output_quant", output_quant, dtype)
    require_shared("concatenate", [*grids, output], target)
    moved = [run(kernel.rule, x, grid, output) for x, grid in zip(parts, grids, strict=True)]
    return jnp.concatenate(moved, axis)


def common_type(operator: str, parts: Sequence[jax.Array]) -> jnp.dtype:
    types = list(dict.fromkeys(x.dtype for x in parts))
    if len(types) != 1:
        raise NnjaxError(f"the inputs of {operator} are {listing(types)}. Give them one type.")
    return types[0]
