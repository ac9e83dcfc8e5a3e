"""One step of TFLite's integer LSTM: int8 inputs, weights and h, and int16 gates and c."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nnjax.targets import requantize
from nnjax.targets.arithmetic import activations
from nnjax.targets.fixed_point import Q15, multiply_by_quantized_multiplier, rounding_divide_by_pot
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.requantize import Rounding

GATE_EXPONENT = -12  # the scale of a gate's input is 2 to this power


class LstmRules(NamedTuple):
    """A runtime's arithmetic. `exponent` is that of the input's scale, and results are Q0.15.

    Attributes:
        rounding: That of the matmuls.
        clamps_recurrent: Whether the recurrent matmul saturates before it is added.
        shift: Divides a product by a power of two.
    """

    rounding: Rounding
    clamps_recurrent: bool
    sigmoid: Callable[[jax.Array], jax.Array]
    tanh: Callable[[jax.Array, int], jax.Array]
    shift: Callable[[jax.Array, int], jax.Array]

    def gate_input(self, products: jax.Array, recurrent: jax.Array) -> jax.Array:
        recurrent = _int16(recurrent) if self.clamps_recurrent else recurrent
        return _int16(_int16(products) + recurrent)

    def update(
        self, sums: Sequence[jax.Array], c: jax.Array, exponent: int, clip: int, h: QuantParams
    ) -> tuple[jax.Array, jax.Array]:
        """The new h and c, from the four gates' inputs and the old c."""
        i, f, o = self.sigmoid(jnp.stack([sums[0], sums[1], sums[3]])).astype(jnp.int32)
        g = self.tanh(sums[2], GATE_EXPONENT).astype(jnp.int32)
        c = _int16(_int16(self.shift(f * c, 15)) + _int16(self.shift(i * g, 30 + exponent)))
        c = c.clip(-clip, clip) if clip else c
        unit = jnp.float32(2**-15)
        steps = self.rounding.requantize(o * self.tanh(c, exponent), unit, unit, h.scale)
        return h.add_zero_point(steps), c


def _int16(values: jax.Array) -> jax.Array:
    return values.clip(-(2**15), 2**15 - 1).astype(jnp.int32)


def _from_table(function: Callable[..., jax.Array], x: jax.Array, exponent: int) -> jax.Array:
    quants = (QuantParams("int16", jnp.float32(2.0**e), jnp.int32(0)) for e in (exponent, -15))
    return function(x.astype(jnp.int16), *quants).astype(jnp.int32)


IN_TFLM = LstmRules(
    requantize.GEMMLOWP,
    clamps_recurrent=True,
    sigmoid=lambda x: _from_table(activations.sigmoid_of_int16, x, GATE_EXPONENT),
    tanh=lambda x, exponent: _from_table(activations.tanh_of_int16, x, exponent),
    shift=lambda x, bits: multiply_by_quantized_multiplier(x, jnp.float64(2.0**-bits)),
)
IN_LITERT = LstmRules(
    requantize.GEMMLOWP_F32_MULTIPLIER,
    clamps_recurrent=False,
    sigmoid=lambda x: Q15.sigmoid(x, 3),
    tanh=lambda x, exponent: Q15.tanh(x, 15 + exponent),
    shift=rounding_divide_by_pot,
)
