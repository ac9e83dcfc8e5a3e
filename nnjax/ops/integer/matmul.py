"""BATCH_MATMUL: the matrix multiplication of two quantised tensors, neither of them a weight."""

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError
from nnjax.ops.integer.validation import common_type, require_multiplier, run_rule, validate_quant
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.requantize import Rounding
from nnjax.targets.runtimes import Target

_MAX_INT8_WIDTH = 2**31 // 255**2


def batch_matmul(
    a: jax.Array,
    b: jax.Array,
    a_quant: QuantParams,
    b_quant: QuantParams,
    output_quant: QuantParams,
    target: Target,
) -> jax.Array:
    """Multiply (..., n, k) by (..., k, m). The leading axes broadcast."""
    dtype = common_type("matmul", [a, b])
    kernel = target.kernel("matmul", dtype.name)
    if dtype.itemsize == 1 and a.shape[-1] > _MAX_INT8_WIDTH:
        raise NnjaxError(
            f"it sums {a.shape[-1]} products, but sums of more than {_MAX_INT8_WIDTH} can overflow "
            "int32. Use int16, whose sums are int64."
        )
    given = {"a_quant": a_quant, "b_quant": b_quant, "output_quant": output_quant}
    first, second, output = (validate_quant(name, quant, dtype) for name, quant in given.items())
    require_multiplier("matmul", kernel, output.scale, first.scale, second.scale)
    return run_rule(_matmul, a, b, first, second, output, rounding=kernel.rule)


def _matmul(
    a: jax.Array,
    b: jax.Array,
    first: QuantParams,
    second: QuantParams,
    output: QuantParams,
    rounding: Rounding,
) -> jax.Array:
    leading = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    # float64 holds every sum exactly, and XLA multiplies it much faster than integers.
    a, b = (
        jnp.broadcast_to(quant.subtract_zero_point(x).astype(jnp.float64), leading + x.shape[-2:])
        for x, quant in ((a, first), (b, second))
    )
    # `@` names the type of its result, which a later `vmap` would narrow to float32.
    sums = jax.lax.batch_matmul(a, b).astype(jnp.int64)
    steps = rounding.requantize(sums, first.scale, second.scale, output.scale)
    return output.add_zero_point(steps)
