"""Integer operators with weights: FullyConnected and convolutions.

A convolution's weight has shape (*window, in, out), where a depthwise one has `in` = 1. One with
fewer inputs than there are channels works in groups.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax import host
from nnjax.errors import NnjaxError, any_batch
from nnjax.formats.affine import MAX_WIDTH, Affine, Hybrid, scales_of
from nnjax.formats.encoded import format_of, is_concrete, is_float
from nnjax.formats.exact import divide, multiply
from nnjax.formats.prepared import as_matrix, require_within
from nnjax.kernels import quantized, xla
from nnjax.kernels.cpu import convolution as cpu_convolution
from nnjax.kernels.cpu import matmul as cpu
from nnjax.kernels.gpu import matmul as gpu
from nnjax.kernels.xla import Bias
from nnjax.ops.activations import Clamp, Smooth
from nnjax.ops.depthwise import depthwise_convolution as depthwise_in_floats
from nnjax.ops.encoding import centered_values
from nnjax.ops.integer.validation import (
    clamp_of,
    quant_from_pair,
    require_multiplier,
    run_rule,
    validate_quant,
)
from nnjax.ops.rowwise import rowwise
from nnjax.ops.windows import Window, patches, require_rank, shifted, with_padding
from nnjax.targets.operators import Kernel
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.requantize import Rounding
from nnjax.targets.runtimes import Target

_MAX_GATHERED = 2**22  # the gather's indices are a constant, made as the model is traced


class Requantization(NamedTuple):
    """All that takes a layer's sums to its outputs of type `dtype`. `quant` is a `KernelQuant`."""

    bias: Bias
    weight_scale: jax.Array
    quant: jax.Array
    rule: Rounding
    dtype: str


def integer_fully_connected(
    x: jax.Array,
    weight: Any,
    bias: Any,
    activation: Clamp | Smooth | None,
    input_quant: Any,
    output_quant: Any,
    target: Target,
) -> jax.Array:
    """Run the public `fully_connected` on integers, with `(scale, zero_point)` pairs."""
    rule = target.rule(x.dtype.name, weight, has_bias=bias is not None)
    if isinstance(activation, Smooth):
        raise NnjaxError(
            "an integer matmul fuses only relu, relu6 and relu_n1_to_1. "
            "Apply tanh or sigmoid afterwards, to the real values."
        )
    source = quant_from_pair("input_quant", input_quant, x.dtype)
    output = quant_from_pair("output_quant", output_quant, x.dtype)
    bias, quant = _kernel_operands(weight, bias, activation, source, output, rule)
    return integer_matmul(x, weight, bias, quant, rule=rule)


def convolution(
    x: jax.Array,
    weight: Affine,
    bias: Any,
    window: Window,
    input_quant: QuantParams,
    output_quant: QuantParams,
    target: Target,
    activation: str | None = None,
    depthwise: bool = False,
) -> jax.Array:
    """Convolve quantised values, and requantise the result as the target does.

    `bias` has the input's scale times the weight's, and None is a bias of zeros. In a depthwise
    convolution with `m` units per channel, unit `u` reads channel `u // m`.
    """
    operator = "depthwise_convolution" if depthwise else "convolution"
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise NnjaxError(
            f"the input is {x.dtype}, but this {operator} takes integers. Quantise it."
        )
    kernel = _convolution_kernel(operator, x, weight, bias, window, target)
    source = validate_quant("input_quant", input_quant, x.dtype)
    output = validate_quant("output_quant", output_quant, x.dtype)
    require_multiplier(operator, kernel, output.scale, source.scale, weight.scale)
    bias, quant = _kernel_operands(weight, bias, clamp_of(activation), source, output, kernel.rule)
    quant = lax.stop_gradient(quant)
    if depthwise or _is_grouped(x, weight):
        return run_rule(_in_groups, x, weight, bias, quant, window=window, rounding=kernel.rule)
    return _convolve(x, weight, bias, quant, window, kernel.rule)


depthwise_convolution = functools.partial(convolution, depthwise=True)


def requantization(
    operator: str,
    weight: Affine,
    bias: Bias,
    activation: str,
    input_quant: QuantParams,
    output_quant: QuantParams,
    target: Target,
) -> Requantization:
    """Look up how a target requantises a dense layer or convolution, or raise if it has none."""
    dtype = input_quant.dtype
    if operator == "fully_connected":
        rule = target.rule(dtype, weight, has_bias=bias is not None)
    else:
        rule = target.kernel(operator, dtype, format_of(weight), scales_of(weight)).rule
    quants = (
        validate_quant("input_quant", input_quant),
        validate_quant("output_quant", output_quant),
    )
    bias, quant = _kernel_operands(weight, bias, clamp_of(activation), *quants, rule)
    return Requantization(bias, weight.scale, lax.stop_gradient(quant), rule, dtype)


def hybrid_convolution(
    x: jax.Array, weight: Hybrid, window: Window, target: Target, depthwise: bool
) -> jax.Array:
    """Convolve floats with int8 weights, quantising the input at run time as the target does."""
    operator = "depthwise_convolution" if depthwise else "convolution"
    x = jnp.asarray(x, jnp.float32)
    quantize = _convolution_kernel(operator, x, weight, None, window, target).rule
    return run_rule(_hybrid, x, weight, window=window, quantize=quantize, depthwise=depthwise)


def has_exact_float_sums(weight: Affine) -> bool:
    """Tell whether float32 holds every partial sum of this weight's products with 8-bit inputs."""
    largest = 2 ** (weight.bits - 1) if weight.zero_point is None else 255
    return weight.form.width * 255 * largest <= 2**24


def convolution_sums(
    x: jax.Array, weight: Affine, quant: jax.Array, window: Window, depthwise: bool = False
) -> jax.Array:
    """Convolve 8-bit values with a weight, both less their zero points, exactly.

    If the weight `has_exact_float_sums`, `x` may be `q - zero_point` in float32. The sums are then
    float32 too, and come from the float layers' kernels, which need no patches.
    """
    if is_float(x) and depthwise:
        return depthwise_in_floats(x, centered_values(weight), None, window)
    if is_float(x) and _is_grouped(x, weight):
        padded, window = _pad(x, window, 0)
        return _grouped_sums(padded, weight, window).astype(x.dtype)
    if is_float(x):
        return _float_sums(x, centered_values(weight), window=window)
    x, window = _pad(x, window, quantized.KernelQuant(*quant).input_zero)
    if depthwise or _is_grouped(x, weight):
        sums = functools.partial(_grouped_sums, window=window)
        return quantized.centered_sums(x, weight, quant, sums)
    return matmul_sums(_patches(x, window), as_matrix(weight), quant)


def _kernel_operands(
    weight: Affine,
    bias: Any,
    clamp: Clamp | None,
    input_quant: QuantParams,
    output_quant: QuantParams,
    rule: Rounding,
) -> tuple[jax.Array | None, jax.Array]:
    """Check a layer, and return its bias and its `KernelQuant` as the kernels take them."""
    max_width = MAX_WIDTH // 2 if input_quant.dtype == "uint8" else MAX_WIDTH
    if weight.form.width > max_width:
        raise NnjaxError(
            f"the weight has {weight.form.width} inputs, but sums over more than {max_width} can "
            "overflow int32. Split the layer, or give it a float input."
        )
    # With traced scales, compile-time evaluation would choose this host's kind of division.
    is_constant = is_concrete(input_quant, output_quant)
    with jax.ensure_compile_time_eval() if is_constant else contextlib.nullcontext():
        quant = _kernel_quant(input_quant, output_quant, clamp, rule)
        _require_finite_multiplier(quant, weight)
    return None if bias is None else _validate_bias(bias, input_quant.dtype == "int16"), quant


@host.numpy_if_small
@functools.partial(jax.jit, static_argnums=(2, 3))
def _kernel_quant(x: QuantParams, y: QuantParams, clamp: Clamp | None, rule: Rounding) -> jax.Array:
    """Pack the fields of a `KernelQuant` into one array."""
    xp = host.namespace(x, y)
    given = xp.array([x.scale, x.zero_point, y.scale, y.zero_point], jnp.float32)
    least, most = jnp.iinfo(y.dtype).min, jnp.iinfo(y.dtype).max

    bounds: list[Any] = [least, most]
    for end, bound in enumerate(dataclasses.astuple(clamp) if clamp else ()):
        if bound is not None:
            bounds[end] = xp.clip(rule.bound(divide(bound, given[2]), given[3]), least, most)
    return xp.concatenate([given, xp.array(bounds, jnp.float32)])


def _require_finite_multiplier(quant: jax.Array, weight: Affine) -> None:
    if is_concrete(quant, weight.scale):
        numbers = quantized.KernelQuant(*np.asarray(quant).tolist())
        largest = float(np.asarray(weight.scale).max(initial=0))
        multiplier = numbers.input_scale * largest / numbers.output_scale
        if multiplier >= 2**15 or not math.isfinite(multiplier):
            raise NnjaxError(
                f"input scale x weight scale / output scale is {multiplier:g}, so one step of a "
                "sum would cross the output's whole range. Give output_quant a larger scale."
            )


def _validate_bias(bias: Any, as_int64: bool) -> jax.Array:
    """Convert a bias to int32, or to the high and low words of an int64, which JAX may lack."""
    if not jnp.issubdtype(bias.dtype, jnp.signedinteger):
        raise NnjaxError(
            f"the bias is {bias.dtype}. An integer layer takes int32, in units of the input's "
            "scale times the weight's: round(bias / (input_scale * weight.scale))."
        )
    if as_int64:
        xp = np if isinstance(bias, np.ndarray) else jnp
        bias = bias.astype(np.promote_types(bias.dtype, np.int32))
        return jnp.asarray(xp.stack([bias >> 16 >> 16, bias]).astype(np.int32))
    if bias.dtype.itemsize > 4 and is_concrete(bias):
        require_within("the bias", bias, -(2**31), 2**31 - 1)
    return jnp.asarray(bias, jnp.int32)


def _with_kernels(
    kernels: Any, x: jax.Array, weight: Affine, bias: Bias, quant: jax.Array, rule: Rounding
) -> jax.Array:
    integer = kernels.integer if kernels.supports(x, weight) else quantized.integer
    return integer(x, weight, bias, quant, rule)


integer_matmul = rowwise(
    "integer_fully_connected",
    quantized.integer,
    on_cpu=functools.partial(_with_kernels, cpu),
    on_gpu=functools.partial(_with_kernels, gpu),
)


def _convolution_kernel(
    operator: str, x: jax.Array, weight: Affine, bias: Any, window: Window, target: Target
) -> Kernel:
    require_rank(x.shape, window)
    channels, units = x.shape[-1], weight.shape[-1]
    if operator == "convolution":
        groups, left = divmod(channels, weight.shape[-2])
        width = channels if left or units % groups else weight.shape[-2]
        wanted, fits = (*window.size, width, "units"), True
    else:
        wanted, fits = (*window.size, 1, f"a multiple of {channels}"), units % channels == 0
    has_units_last = getattr(weight, "output_axis", x.ndim - 1) == x.ndim - 1
    if weight.shape[:-1] != wanted[:-1] or not fits or not has_units_last:
        raise NnjaxError(
            f"the weight has shape {weight.shape}, but {operator} of {any_batch(x.shape)} needs "
            f"({', '.join(map(str, wanted))}), encoded with its output axis last."
        )
    if bias is not None and bias.shape != (units,):
        raise NnjaxError(
            f"the bias has shape {bias.shape}. Give one value for each of {units} units."
        )
    return target.kernel(operator, x.dtype.name, format_of(weight), scales_of(weight))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _convolve(
    x: jax.Array, weight: Affine, bias: Bias, quant: jax.Array, window: Window, rule: Rounding
) -> jax.Array:
    rows = _patches(*_pad(x, window, quantized.KernelQuant(*quant).input_zero))
    return integer_matmul(rows, as_matrix(weight), bias, quant, rule=rule)


def _in_groups(
    x: jax.Array, weight: Affine, bias: Bias, quant: jax.Array, window: Window, rounding: Rounding
) -> jax.Array:
    x, window = _pad(x, window, quantized.KernelQuant(*quant).input_zero)
    sums = functools.partial(_grouped_sums, window=window)
    return quantized.integer(x, weight, bias, quant, rounding, sums)


def _is_grouped(x: jax.Array, weight: Affine) -> bool:
    return weight.shape[-2] < x.shape[-1]


def _grouped_sums(q: jax.Array, weight: Affine, window: Window) -> jax.Array:
    """Multiply each group of channels by its own units. `q` may have several batch axes."""
    rank, width = len(window.size) + 1, weight.shape[-2]
    if width == 1:
        return _depthwise_sums(q, weight, window)
    groups, cells = q.shape[-1] // width, math.prod(window.size)
    rows = patches(q.reshape(-1, *q.shape[-rank:]), window).astype(jnp.int32)
    kernel = jnp.asarray(weight.centered_values(), jnp.int32).reshape(groups, -1, cells, width)
    total = jnp.einsum("nkgc,gukc->ngu", rows.reshape(-1, cells, groups, width), kernel)
    return total.reshape(*q.shape[:-rank], *rows.shape[1:-1], -1)


def _depthwise_sums(q: jax.Array, weight: Affine, window: Window) -> jax.Array:
    """Accumulate one product for each cell of the window. `q` may have several batch axes."""
    rank = len(window.size) + 1
    images = q.reshape(-1, *q.shape[-rank:])
    images = jnp.repeat(images, weight.form.units // q.shape[-1], -1)
    cells = zip(shifted(images, window), weight.centered_values().T, strict=True)
    terms = [view.astype(jnp.int32) * lax.broadcast_to_rank(w, view.ndim) for view, w in cells]
    total = functools.reduce(jnp.add, terms)
    return total.reshape(*q.shape[:-rank], *total.shape[1:])


def _hybrid(
    x: jax.Array, weight: Hybrid, window: Window, quantize: Callable[..., Any], depthwise: bool
) -> jax.Array:
    is_pointwise = {*window.size, *window.stride} == {1}
    # Zeros move no range, and become each image's own zero point.
    x, window = _pad(x, window, 0)
    q, scale, zero_point = quantize(x, weight, is_pointwise)
    if depthwise:
        total = _depthwise_sums(q, weight, window)
    else:
        total = _sums(_patches(q, window), as_matrix(weight))
    total -= zero_point * lax.broadcast_to_rank(weight.unit_sums(), x.ndim)
    step = multiply(scale, lax.broadcast_to_rank(weight.scale, x.ndim))
    return multiply(total.astype(jnp.float32), step)


def _pad(x: jax.Array, window: Window, fill: Any) -> tuple[jax.Array, Window]:
    return with_padding(x, window, fill), window._replace(padding=((0, 0),) * len(window.size))


def _patches(x: jax.Array, window: Window) -> jax.Array:
    """Compute `windows.patches` in one gather, which compiles far faster than a slice per cell."""
    lengths, rank = x.shape[1:-1], len(window.size)
    positions, cells = window.positions(lengths), math.prod(window.size)
    if cells == 1 or cells * math.prod(positions) > _MAX_GATHERED:
        return patches(x, window)
    index = np.indices((*positions, *window.size), sparse=True)
    axes = zip(index[:rank], window.stride, index[rank:], window.dilation, strict=True)
    pixels = np.ravel_multi_index([p * stride + k * gap for p, stride, k, gap in axes], lengths)

    def gathered(x: jax.Array) -> jax.Array:
        seen = jnp.take(lax.collapse(x, 1, rank + 1), pixels.astype(np.int32), 1, mode="clip")
        return lax.collapse(seen, rank + 1)

    # Only a branch keeps XLA's CPU backend from computing `x` anew for each cell that reads it.
    return lax.cond(lax.optimization_barrier(True), gathered, lambda x: 0 * gathered(x), x)


def _sums_on_cpu(q: jax.Array, weight: Affine) -> jax.Array:
    return (cpu.sums if cpu.supports(q, weight) else quantized.sums)(q, weight)


_sums = rowwise("integer_sums", quantized.sums, on_cpu=_sums_on_cpu)


def _centered_sums_on_cpu(x: jax.Array, weight: Affine, quant: jax.Array) -> jax.Array:
    return (cpu if cpu.supports(x, weight) else quantized).centered_sums(x, weight, quant)


matmul_sums = rowwise(
    "integer_sums_centered", quantized.centered_sums, on_cpu=_centered_sums_on_cpu
)


def _float_sums_in_xla(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """Multiply patches, since a library may convolve through transforms that round."""
    if x.ndim > kernel.ndim:
        return jax.vmap(lambda x: _float_sums_in_xla(x, kernel, window))(x)
    return xla.forward(_patches(*_pad(x, window, 0)), as_matrix(kernel), "highest")


def _float_sums_on_cpu(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    if not cpu_convolution.supports(window, x, kernel):
        return _float_sums_in_xla(x, kernel, window)
    return cpu_convolution.convolution(x, kernel, None, window)[0]


_float_sums = rowwise(
    "convolution_sums",
    _float_sums_in_xla,
    on_cpu=_float_sums_on_cpu,
    row_axes=lambda window: len(window.size) + 1,
)
