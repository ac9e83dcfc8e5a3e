"""Activations over rows that hold padding, as a formula. No runtime's operator takes a mask."""

import math
from collections.abc import Callable

import jax.numpy as jnp

from nnjax.ops.integer import formulas
from nnjax.ops.integer.formulas import Operand, Operators
from nnjax.ops.integer.tables import Pointwise
from nnjax.targets.quant_params import QuantParams

# This far below its row's maximum, a logit has no weight. The int16 kernel's table ends sooner.
_REACH, _INT16_REACH = 16, 10.1


def activate_real(
    ops: Operators,
    function: Pointwise,
    x: Operand,
    output: QuantParams,
    fill: Callable[[Operand, float], Operand],
) -> Operand:
    """Apply one of `ROW_ACTIVATIONS` to the real values. `fill` sets the others to a real value."""
    if function.name == "l2_normalize":
        return fill(formulas.activate(ops, function, fill(x, 0), output), 0)
    # The least value of the input's own range can be too close to its largest to be left out.
    if x.dtype == "int16":
        room = 2 if function.name == "log_softmax" else 1
        scale, zero_point = jnp.maximum(room * x.quant.scale, _INT16_REACH / 2**15), 0
    else:
        scale, zero_point = jnp.maximum(x.quant.scale, _REACH / 255), jnp.iinfo(x.dtype).max
    peaks = ops.row_maxima(fill(x, -math.inf))
    distances = ops.binary("subtract", x, peaks, QuantParams(x.dtype, scale, zero_point))
    return fill(formulas.activate(ops, function, fill(distances, -math.inf), output), 0)
