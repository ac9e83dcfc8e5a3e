"""The integer form of `FusedLSTM`, and the integer weights that it and a file share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.adapted import base_of
from nnjax.formats.affine import Affine
from nnjax.formats.encoded import as_float32, format_of, without_proxy
from nnjax.formats.exact import divide, multiply, round_away
from nnjax.formats.registry import encode
from nnjax.nn.layer import Params
from nnjax.nn.layers.fused_lstm import GATES, FusedLSTM
from nnjax.ops.integer.validation import run_rule, validate_quant
from nnjax.targets.arithmetic.lstm import GATE_EXPONENT, LstmRules
from nnjax.targets.quant_params import QuantParams

_BIAS_LIMIT = 2.0**30  # which leaves the sums room in int32


class Gate(NamedTuple):
    """A gate's int8 weights, each with one scale, and its int32 bias."""

    weight: Affine
    recurrent_weight: Affine
    bias: jax.Array


def integer_gates(params: Params, input_scale: Any) -> list[Gate]:
    def in_int8(weight: Any) -> Any:
        weight = without_proxy(base_of(weight))
        if format_of(weight) == "int8" and weight.per_tensor:
            return weight
        return encode(as_float32(weight), "int8", scales="per_tensor")

    def gate(own: Params) -> Gate:
        weight, recurrent = in_int8(own["weight"]), in_int8(own["recurrent_weight"])
        step = multiply(jnp.float32(input_scale), weight.scale)
        bias = round_away(divide(as_float32(own["bias"]), step)).clip(-_BIAS_LIMIT, _BIAS_LIMIT)
        return Gate(weight, recurrent, bias.astype(jnp.int32))

    return [gate(params[name]) for name in GATES]


def fused_lstm(layer: FusedLSTM, o: Any) -> jax.Array:
    """Compute h at every step from the layer's `Operands`."""
    (x,), mask = o.inputs, o.ctx.mask
    rules: LstmRules = o.target.kernel("lstm", x.dtype.name).rule
    quants = validate_quant("input_quant", o.quants[0]), validate_quant("output_quant", o.result)
    gates = integer_gates(lax.stop_gradient(o.params), quants[0].scale)
    clip = int(min((layer.cell_clip or 0) / 2.0**layer.cell_exponent, 2**15 - 1))

    def next_state(x: Any, h: Any, c: Any, gates: Any, given: Any, own: Any) -> Any:
        def product(q: jax.Array, quant: QuantParams, weight: Affine, bias: Any = 0) -> jax.Array:
            values = weight.centered_values().astype(jnp.int32)
            sums = quant.subtract_zero_point(q) @ values.T + bias
            scales = quant.scale, weight.scale, jnp.float32(2.0**GATE_EXPONENT)
            return rules.rounding.requantize(sums, *scales)

        sums = [
            rules.gate_input(product(x, given, weight, bias), product(h, own, recurrent))
            for weight, recurrent, bias in gates
        ]
        return rules.update(sums, c, layer.cell_exponent, clip, own)

    def step(old: Any, at: Any) -> Any:
        new = run_rule(next_state, at[0], *old, gates, *quants)
        if at[1] is not None:
            new = jax.tree.map(lambda a, b: jnp.where(at[1][:, None], a, b), new, old)
        return new, new[0]

    c = jnp.zeros_like(x, jnp.int32, (len(x), layer.units))
    first = (c + quants[1].zero_point).astype(x.dtype), c
    steps = x.swapaxes(0, 1), None if mask is None else mask.T
    return lax.scan(step, first, steps)[1].swapaxes(0, 1)
