"""Operators on two tensors of one type, which broadcast."""

from typing import Any

import jax
from jax import lax

from nnjax.formats.targets import Target
from nnjax.ops.integer.conversions import common_type
from nnjax.ops.integer.grids import Quant, bounds_of, grid_of, require_gain, run


def add(
    a: jax.Array,
    b: jax.Array,
    a_quant: Quant,
    b_quant: Quant,
    output_quant: Quant,
    target: Target,
    activation: str | None = None,
) -> jax.Array:
    return _binary("add", a, b, (a_quant, b_quant, output_quant), target, activation, sign=1)


def subtract(
    a: jax.Array,
    b: jax.Array,
    a_quant: Quant,
    b_quant: Quant,
    output_quant: Quant,
    target: Target,
    activation: str | None = None,
) -> jax.Array:
    return _binary("subtract", a, b, (a_quant, b_quant, output_quant), target, activation, sign=-1)


def multiply(
    a: jax.Array,
    b: jax.Array,
    a_quant: Quant,
    b_quant: Quant,
    output_quant: Quant,
    target: Target,
    activation: str | None = None,
) -> jax.Array:
    return _binary("multiply", a, b, (a_quant, b_quant, output_quant), target, activation)


def _binary(
    operator: str,
    a: jax.Array,
    b: jax.Array,
    quants: tuple[Quant, ...],
    target: Target,
    activation: str | None,
    **settings: Any,
) -> jax.Array:
    dtype = common_type(operator, [a, b])
    kernel, names = target.kernel(operator, dtype.name), ["a_quant", "b_quant", "output_quant"]
    grids = tuple(grid_of(name, quant, dtype) for name, quant in zip(names, quants, strict=True))
    first, second, output = (grid.scale for grid in grids)
    for factors in [(first, second)] if operator == "multiply" else [(first,), (second,)]:
        require_gain(operator, kernel, output, *factors)
    a, b = (lax.broadcast_to_rank(x, max(a.ndim, b.ndim)) for x in (a, b))
    return run(kernel.rule, a, b, grids, bounds=bounds_of(activation), **settings)
