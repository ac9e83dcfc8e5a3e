"""Convolutions with integer weights of shape (*window, in, out). A depthwise one has `in` = 1."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.errors import NnjaxError, any_batch
from nnjax.formats.affine import Affine, scales_of
from nnjax.formats.encoded import format_of
from nnjax.formats.exact import multiply
from nnjax.formats.hybrid import Hybrid
from nnjax.formats.matrices import as_matrix
from nnjax.formats.operators import Kernel
from nnjax.formats.requantize import Rule
from nnjax.formats.targets import Target
from nnjax.kernels import quantized
from nnjax.kernels.cpu import products as cpu
from nnjax.ops.integer.grids import Quant, clamp_of, grid_of, require_gain, run
from nnjax.ops.integer.product import operands, product
from nnjax.ops.rowwise import rowwise
from nnjax.ops.windows import Window, patches, require_rank, shifted, with_padding

_MOST_GATHERED = 2**22  # the gather's indices are a constant, made as the model is traced


def convolution(
    x: jax.Array,
    weight: Affine,
    bias: Any,
    window: Window,
    input_quant: Quant,
    output_quant: Quant,
    target: Target,
    activation: str | None = None,
) -> jax.Array:
    """`bias` counts steps of the input's scale times the weight's. None is a bias of zeros."""
    quants = input_quant, output_quant
    rule, bias, quant = _prepared(
        "convolution", x, weight, bias, window, quants, target, activation
    )
    return _dense(x, weight, bias, quant, window, rule)


def depthwise_convolution(
    x: jax.Array,
    weight: Affine,
    bias: Any,
    window: Window,
    input_quant: Quant,
    output_quant: Quant,
    target: Target,
    activation: str | None = None,
) -> jax.Array:
    """With `m` units for each channel, unit `u` reads channel `u // m`."""
    operator, quants = "depthwise_convolution", (input_quant, output_quant)
    rule, bias, quant = _prepared(operator, x, weight, bias, window, quants, target, activation)
    return run(_depthwise, x, weight, bias, quant, window=window, rounding=rule)


def hybrid_convolution(
    x: jax.Array,
    weight: Hybrid,
    bias: jax.Array | None,
    window: Window,
    target: Target,
    activation: str | None = None,
    depthwise: bool = False,
) -> jax.Array:
    """Floats to float32, through codes that are chosen at run time as the target would."""
    operator = "depthwise_convolution" if depthwise else "convolution"
    x, clamp = jnp.asarray(x, jnp.float32), clamp_of(activation)
    quantize = _kernel(operator, x, weight, bias, window, target).rule
    y = run(_hybrid, x, weight, window=window, quantize=quantize, depthwise=depthwise)
    y = y if bias is None else y + lax.broadcast_to_rank(jnp.asarray(bias, y.dtype), y.ndim)
    return clamp(y) if clamp else y


def _prepared(
    operator: str,
    x: jax.Array,
    weight: Affine,
    bias: Any,
    window: Window,
    quants: tuple[Quant, Quant],
    target: Target,
    activation: str | None,
) -> tuple[Rule, jax.Array | None, jax.Array]:
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise NnjaxError(f"the input is {x.dtype}, but this {operator} takes codes. Quantize it.")
    kernel = _kernel(operator, x, weight, bias, window, target)
    grid, output = (
        grid_of("input_quant", quants[0], x.dtype),
        grid_of("output_quant", quants[1], x.dtype),
    )
    require_gain(operator, kernel, output.scale, grid.scale, weight.scale)
    bias, quant = operands(x.dtype, weight, bias, clamp_of(activation), *quants, kernel.rule)
    return kernel.rule, bias, lax.stop_gradient(quant)


def _kernel(
    operator: str, x: jax.Array, weight: Affine, bias: Any, window: Window, target: Target
) -> Kernel:
    require_rank(x.shape, window)
    channels, units = x.shape[-1], weight.shape[-1]
    if operator == "convolution":
        wanted, fits = (*window.size, channels, "units"), True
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
def _dense(
    x: jax.Array,
    weight: Affine,
    bias: jax.Array | None,
    quant: jax.Array,
    window: Window,
    rule: Rule,
) -> jax.Array:
    rows = _patches(*_padded(x, window, quantized.Quant(*quant).input_zero))
    return product(rows, as_matrix(weight), bias, quant, rule=rule)


def _depthwise(
    x: jax.Array,
    weight: Affine,
    bias: jax.Array | None,
    quant: jax.Array,
    window: Window,
    rounding: Rule,
) -> jax.Array:
    x, window = _padded(x, window, quantized.Quant(*quant).input_zero)
    sums = functools.partial(_depthwise_sums, window=window)
    return quantized.integer(x, weight, bias, quant, rounding, sums)


def _depthwise_sums(codes: jax.Array, weight: Affine, window: Window) -> jax.Array:
    """One product for each cell of the window. `codes` may have several batch axes."""
    rank = len(window.size) + 1
    images = codes.reshape(-1, *codes.shape[-rank:])
    images = jnp.repeat(images, weight.form.units // codes.shape[-1], -1)
    cells = zip(shifted(images, window), weight.centred_codes().T, strict=True)
    terms = [view.astype(jnp.int32) * lax.broadcast_to_rank(w, view.ndim) for view, w in cells]
    total = functools.reduce(jnp.add, terms)
    return total.reshape(*codes.shape[:-rank], *total.shape[1:])


def _hybrid(
    x: jax.Array, weight: Hybrid, window: Window, quantize: Callable[..., Any], depthwise: bool
) -> jax.Array:
    is_pointwise = {*window.size, *window.stride} == {1}
    # Zeros move no range, and become each image's own zero point.
    x, window = _padded(x, window, 0)
    codes, scale, zero_point = quantize(x, weight, is_pointwise)
    if depthwise:
        total = _depthwise_sums(codes, weight, window)
    else:
        total = _sums(_patches(codes, window), as_matrix(weight))
    total -= zero_point * lax.broadcast_to_rank(weight.unit_sums(), x.ndim)
    step = multiply(scale, lax.broadcast_to_rank(weight.scale, x.ndim))
    return multiply(total.astype(jnp.float32), step)


def _padded(x: jax.Array, window: Window, fill: Any) -> tuple[jax.Array, Window]:
    return with_padding(x, window, fill), window._replace(padding=((0, 0),) * len(window.size))


def _patches(x: jax.Array, window: Window) -> jax.Array:
    """As `windows.patches`, but in one gather, which compiles far faster than a slice a cell."""
    lengths, rank = x.shape[1:-1], len(window.size)
    positions, cells = window.positions(lengths), math.prod(window.size)
    if cells == 1 or cells * math.prod(positions) > _MOST_GATHERED:
        return patches(x, window)
    index = np.indices((*positions, *window.size), sparse=True)
    axes = zip(index[:rank], window.stride, index[rank:], window.dilation, strict=True)
    pixels = np.ravel_multi_index([p * stride + k * gap for p, stride, k, gap in axes], lengths)

    def gathered(x: jax.Array) -> jax.Array:
        seen = jnp.take(lax.collapse(x, 1, rank + 1), pixels.astype(np.int32), 1, mode="clip")
        return lax.collapse(seen, rank + 1)

    # Only a branch keeps XLA's CPU backend from computing `x` anew for each cell that reads it.
    return lax.cond(lax.optimization_barrier(True), gathered, lambda x: 0 * gathered(x), x)


def _sums_on_cpu(codes: jax.Array, weight: Affine) -> jax.Array:
    return (cpu.sums if cpu.takes(codes, weight) else quantized.sums)(codes, weight)


_sums = rowwise("integer_sums", quantized.sums, on_cpu=_sums_on_cpu)
