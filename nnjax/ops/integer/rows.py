"""Activations over rows that hold padding, as a formula. No runtime's operator takes a mask."""

import math
from collections.abc import Callable

import jax.numpy as jnp

from nnjax.ops.integer import formulas
from nnjax.ops.integer.attention import softmax_of_real
from nnjax.ops.integer.formulas import Operand, Operators
from nnjax.ops.integer.tables import Pointwise
from nnjax.targets.quant_params import QuantParams

_REACH = 16  # this far below its row's maximum, a logit has no weight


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

    def hide(x: Operand) -> Operand:
        return fill(x, -math.inf)

    peaks = ops.row_maxima(hide(x))
    if x.dtype != "int16":
        # The least value of the input's own range can be too close to its largest to be left out.
        wide = QuantParams(
            x.dtype, jnp.maximum(x.quant.scale, _REACH / 255), jnp.iinfo(x.dtype).max
        )
        distances = hide(ops.binary("subtract", x, peaks, wide))
        return fill(formulas.activate(ops, function, distances, output), 0)
    # The int16 SOFTMAX gives any logit some weight.
    y = softmax_of_real(ops, x, peaks, hide)
    if function.name == "log_softmax":
        largest = formulas.activate(ops, Pointwise("log"), ops.row_maxima(y), output)
        y = ops.binary("add", ops.binary("subtract", x, peaks, output), largest, output)
    return fill(y, 0)
