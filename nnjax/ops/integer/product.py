"""FullyConnected on integers: checking its numbers, and choosing its rounding rule."""

import contextlib
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import NnjaxError
from nnjax.formats.affine import WIDEST, Affine
from nnjax.formats.encoded import is_concrete
from nnjax.formats.exact import divide
from nnjax.formats.prepared import require_within
from nnjax.formats.requantize import Rule
from nnjax.formats.targets import Target
from nnjax.kernels import quantized
from nnjax.kernels.cpu import products as cpu
from nnjax.kernels.gpu import products as gpu
from nnjax.ops.activations import Clamp, Smooth
from nnjax.ops.integer.grids import checked_pair
from nnjax.ops.rowwise import rowwise


def integer_product(
    x: jax.Array,
    weight: Any,
    bias: Any,
    activation: Clamp | Smooth | None,
    input_quant: Any,
    output_quant: Any,
    target: Target,
) -> jax.Array:
    rule = target.rule(x.dtype.name, weight, has_bias=bias is not None)
    if isinstance(activation, Smooth):
        raise NnjaxError(
            "an integer product fuses only relu, relu6 and relu_n1_to_1. "
            "Apply tanh or sigmoid afterwards, to the real values."
        )
    bias, quant = operands(x.dtype, weight, bias, activation, input_quant, output_quant, rule)
    return product(x, weight, bias, quant, rule=rule)


def operands(
    dtype: np.dtype,
    weight: Affine,
    bias: Any,
    clamp: Clamp | None,
    input_quant: Any,
    output_quant: Any,
    rule: Rule,
) -> tuple[jax.Array | None, jax.Array]:
    """The bias and the `Quant` as the kernels take them, checked."""
    widest = WIDEST // 2 if dtype == jnp.uint8 else WIDEST
    if weight.form.width > widest:
        raise NnjaxError(
            f"the weight has {weight.form.width} inputs, but sums over more than {widest} can "
            "overflow int32. Split the layer, or give it a float input."
        )
    pairs = (
        checked_pair("input_quant", input_quant, dtype),
        checked_pair("output_quant", output_quant, dtype),
    )
    # Around traced scales, that block would also choose the division of this host's platform.
    is_constant = is_concrete(*pairs[0], *pairs[1])
    with jax.ensure_compile_time_eval() if is_constant else contextlib.nullcontext():
        quant = _numbers(*pairs, clamp, rule, dtype)
        _require_finite_multiplier(quant, weight)
    return None if bias is None else _checked_bias(bias, wide=dtype == jnp.int16), quant


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _numbers(
    inputs: Any, outputs: Any, clamp: Clamp | None, rule: Rule, dtype: np.dtype
) -> jax.Array:
    """A `Quant`, as one array."""
    given = jnp.array([*inputs, *outputs], jnp.float32)
    least, most = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max

    def code(bound: float | None, otherwise: int) -> Any:
        if bound is None:
            return otherwise
        return jnp.clip(rule.bound(divide(bound, given[2]), given[3]), least, most)

    bounds = [code(clamp.low, least), code(clamp.high, most)] if clamp else [least, most]
    return jnp.concatenate([given, jnp.array(bounds, jnp.float32)])


def _require_finite_multiplier(quant: jax.Array, weight: Affine) -> None:
    if is_concrete(quant, weight.scale):
        numbers = quantized.Quant(*np.asarray(quant).tolist())
        largest = float(np.asarray(weight.scale).max(initial=0))
        multiplier = numbers.input_scale * largest / numbers.output_scale
        if multiplier >= 2**15 or not math.isfinite(multiplier):
            raise NnjaxError(
                f"input scale x weight scale / output scale is {multiplier:g}, so one step of a "
                "sum would cross the output's whole range. Give output_quant a larger scale."
            )


def _checked_bias(bias: Any, wide: bool) -> jax.Array:
    """int32; or for int16 inputs, the high and low words of an int64, which JAX may lack."""
    if not jnp.issubdtype(bias.dtype, jnp.signedinteger):
        raise NnjaxError(
            f"the bias is {bias.dtype}. An integer product takes int32, in steps of the input's "
            "scale times the weight's: round(bias / (input_scale * weight.scale))."
        )
    if wide:
        xp = np if isinstance(bias, np.ndarray) else jnp
        bias = bias.astype(np.promote_types(bias.dtype, np.int32))
        return jnp.asarray(xp.stack([bias >> 16 >> 16, bias]).astype(np.int32))
    if bias.dtype.itemsize > 4 and is_concrete(bias):
        require_within("the bias", bias, -(2**31), 2**31 - 1)
    return jnp.asarray(bias, jnp.int32)


def _with_kernels(
    kernels: Any, x: jax.Array, weight: Affine, bias: jax.Array | None, quant: jax.Array, rule: Rule
) -> jax.Array:
    integer = kernels.integer if kernels.takes(x, weight) else quantized.integer
    return integer(x, weight, bias, quant, rule)


product = rowwise(
    "integer_fully_connected",
    quantized.integer,
    on_cpu=functools.partial(_with_kernels, cpu),
    on_gpu=functools.partial(_with_kernels, gpu),
)
