"""Integer operators without weights or windows: conversions, arithmetic and activations."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.errors import NnjaxError, require_choice, require_number
from nnjax.formats.encoded import is_concrete
from nnjax.ops.activations import ACTIVATIONS, CLAMPS, ROW_ACTIVATIONS
from nnjax.ops.integer.validation import (
    bounds_of,
    common_type,
    require_multiplier,
    require_shared,
    run_rule,
    validate_quant,
)
from nnjax.targets.arithmetic.softmax import through_floats
from nnjax.targets.operators import Kernel
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import Target


def quantize(x: jax.Array, quant: QuantParams, target: Target) -> jax.Array:
    """Round floats to the nearest quantised values."""
    kernel = target.kernel("quantize", quant.dtype)
    return run_rule(kernel.rule, jnp.asarray(x, jnp.float32), validate_quant("quant", quant))


def dequantize(x: jax.Array, quant: QuantParams, target: Target) -> jax.Array:
    """Convert quantised values to float32."""
    kernel = target.kernel("dequantize", x.dtype.name)
    return run_rule(kernel.rule, x, validate_quant("quant", quant, x.dtype))


def requantize(
    x: jax.Array, input_quant: QuantParams, output_quant: QuantParams, target: Target
) -> jax.Array:
    """Convert quantised values to another scale, zero point or type."""
    kernel = target.kernel("requantize", x.dtype.name, output_quant.dtype)
    quant = validate_quant("input_quant", input_quant, x.dtype)
    output = validate_quant("output_quant", output_quant)
    require_multiplier("requantize", kernel, output.scale, quant.scale)
    return run_rule(kernel.rule, x, quant, output)


def concatenate(
    parts: Sequence[jax.Array],
    input_quants: Sequence[QuantParams],
    output_quant: QuantParams,
    target: Target,
    axis: int = -1,
) -> jax.Array:
    """Concatenate tensors of one type, requantising them if the target can."""
    dtype = common_type("concatenate", parts)
    kernel = target.kernel("concatenate", dtype.name)
    quants = [validate_quant("input_quants", quant, dtype) for quant in input_quants]
    output = validate_quant("output_quant", output_quant, dtype)
    require_shared("concatenate", [*quants, output], target)
    pairs = zip(parts, quants, strict=True)
    return jnp.concatenate([run_rule(kernel.rule, x, quant, output) for x, quant in pairs], axis)


def binary(
    operator: str,
    a: jax.Array,
    b: jax.Array,
    a_quant: QuantParams,
    b_quant: QuantParams,
    output_quant: QuantParams,
    target: Target,
    activation: str | None = None,
    **settings: Any,
) -> jax.Array:
    """Combine two tensors of one type, which broadcast."""
    dtype = common_type(operator, [a, b])
    kernel = target.kernel(operator, dtype.name)
    given = {"a_quant": a_quant, "b_quant": b_quant, "output_quant": output_quant}
    quants = tuple(validate_quant(name, quant, dtype) for name, quant in given.items())
    first, second, output = (quant.scale for quant in quants)
    for factors in [(first, second)] if operator == "multiply" else [(first,), (second,)]:
        require_multiplier(operator, kernel, output, *factors)
    a, b = (lax.broadcast_to_rank(x, max(a.ndim, b.ndim)) for x in (a, b))
    return run_rule(kernel.rule, a, b, quants, bounds=bounds_of(activation), **settings)


add = functools.partial(binary, "add", sign=1)
subtract = functools.partial(binary, "subtract", sign=-1)
multiply = functools.partial(binary, "multiply")
prelu = functools.partial(binary, "prelu")
squared_difference = functools.partial(binary, "squared_difference")


def select(
    operator: str,
    a: jax.Array,
    b: jax.Array,
    a_quant: QuantParams,
    b_quant: QuantParams,
    output_quant: QuantParams,
    target: Target,
    activation: str = "none",
) -> jax.Array:
    """Take the `maximum` or `minimum` of two tensors with one scale. It fuses no activation."""
    require_choice("fused activation", activation, ["none"])
    dtype = common_type(operator, [a, b])
    target.kernel(operator, dtype.name)
    quants = [validate_quant("quant", quant, dtype) for quant in (a_quant, b_quant, output_quant)]
    require_shared(operator, quants, target)
    a, b = (lax.broadcast_to_rank(x, max(a.ndim, b.ndim)) for x in (a, b))
    return getattr(jnp, operator)(a, b)


maximum = functools.partial(select, "maximum")
minimum = functools.partial(select, "minimum")


def activate(
    x: jax.Array,
    activation: str,
    input_quant: QuantParams,
    output_quant: QuantParams,
    target: Target,
    alpha: float = 0.2,
) -> jax.Array:
    """Apply an activation. `alpha` is leaky_relu's slope."""
    require_choice("activation", activation, ACTIVATIONS)
    if activation == "softmax":
        return softmax(x, input_quant, target)
    kernel = target.kernel(activation, x.dtype.name)
    quant = validate_quant("input_quant", input_quant, x.dtype)
    output = validate_quant("output_quant", output_quant, x.dtype)
    fixed, found = target.fixed_output(activation, x.dtype.name), (output.scale, output.zero_point)
    if fixed and is_concrete(*found) and found != fixed:
        raise NnjaxError(
            f"output_quant is ({found[0]:g}, {found[1]}), but {activation} of {x.dtype} has the "
            f"fixed output {fixed}. Give that, and requantise afterwards."
        )
    require_shared(activation, [quant, output], target)
    if activation in ROW_ACTIVATIONS:
        return _activate_rows(x, activation, quant, output, kernel)
    input_step = quant.scale**-0.5 if activation == "rsqrt" else quant.scale
    require_multiplier(activation, kernel, output.scale, input_step)
    settings: dict[str, Any] = {"bounds": bounds_of(activation)} if activation in CLAMPS else {}
    if activation == "leaky_relu":
        settings["alpha"] = float(alpha)
    return run_rule(kernel.rule, x, quant, output, **settings)


def softmax(x: jax.Array, input_quant: QuantParams, target: Target, beta: float = 1.0) -> jax.Array:
    """Compute the softmax of `beta * x` over the last axis, quantised as `target.fixed_output`."""
    require_number("beta", beta)
    kernel = target.kernel("softmax", x.dtype.name)
    fixed: Any = target.fixed_output("softmax", x.dtype.name)
    output = validate_quant("output", QuantParams(x.dtype.name, *fixed))
    quants = validate_quant("input_quant", input_quant, x.dtype), output
    if x.shape[-1] > kernel.longest_row:
        return run_rule(through_floats, x, *quants, beta=float(beta))
    scale, largest = quants[0].scale, kernel.input_scales[1]
    if is_concrete(scale) and scale * beta > largest:
        raise NnjaxError(
            f"one step of this int16 softmax's logits is {scale * beta:g}, but {target} overflows "
            f"on steps above {largest:g}. Standardise the model's inputs, or use int8."
        )
    return run_rule(kernel.rule, x, *quants, beta=float(beta))


def _activate_rows(
    x: jax.Array, name: str, quant: QuantParams, output: QuantParams, kernel: Kernel
) -> jax.Array:
    if x.shape[-1] > kernel.longest_row:
        raise NnjaxError(
            f"this target's {name} of {x.dtype} overflows on more than {kernel.longest_row} "
            f"entries, and this one has {x.shape[-1]}. Use int16, or the target litert."
        )
    return run_rule(kernel.rule, x, quant, output)
