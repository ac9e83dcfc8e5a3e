"""The products of `kernels/sliding.py`, by the native kernel that gathers its rows."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.panels import PANEL
from nnjax.kernels.cpu import products
from nnjax.kernels.cpu.operands import Product, call
from nnjax.kernels.sliding import Sizes


def takes(x: jax.Array, other: jax.Array) -> bool:
    fits = 0 < x.size < 2**31 and other.size > 0 and x.dtype != jnp.float64
    return fits and products.is_native()


def forward(
    x: jax.Array,
    kernel: jax.Array,
    stride: Sizes,
    dilation: Sizes,
    bias: jax.Array,
    low: float | None = None,
    high: float | None = None,
) -> jax.Array:
    axes = zip(x.shape[1:-1], kernel.shape, stride, dilation, strict=False)
    positions = [(n - (k - 1) * gap - 1) // step + 1 for n, k, step, gap in axes]
    starts = _offsets(x, (len(x), *positions, 1), stride)
    cells = _offsets(x, (1, *kernel.shape[:-1]), dilation)
    return _gathered(x, starts, cells, kernel, bias, low, high).reshape(len(x), *positions, -1)


def kernel_gradient(
    x: jax.Array, g: jax.Array, size: Sizes, stride: Sizes, dilation: Sizes
) -> jax.Array:
    starts = _offsets(x, (*g.shape[:-1], 1), stride)
    cells = _offsets(x, (1, *size, x.shape[-1]), dilation)
    return _gathered(x, cells, starts, g, jnp.zeros(g.shape[-1])).reshape(*size, x.shape[-1], -1)


def _offsets(x: jax.Array, counts: Sequence[int], steps: Sizes) -> jax.Array:
    """The place in flat `x` of each point of a grid."""
    strides = [math.prod(x.shape[axis + 1 :]) * step for axis, step in enumerate((1, *steps, 1))]
    along = (lax.broadcasted_iota(np.int32, counts, axis) * n for axis, n in enumerate(strides))
    return sum(along, jnp.int32(0)).ravel()


def _gathered(
    x: jax.Array,
    rows: jax.Array,
    terms: jax.Array,
    values: jax.Array,
    bias: jax.Array,
    low: float | None = None,
    high: float | None = None,
) -> jax.Array:
    units = values.shape[-1]
    filler = (0, -units % PANEL)
    values = jnp.pad(values.reshape(-1, units).astype(jnp.float32), ((0, 0), filler))
    bias = jnp.pad(bias.astype(jnp.float32), filler)
    x, gather = x.astype(jnp.float32), (rows, terms)
    y = call(Product.GATHERED, x, values, bias=bias, low=low, high=high, gather=gather)
    return y[:, :units]
