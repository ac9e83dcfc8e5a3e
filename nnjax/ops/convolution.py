"""Convolutions on (batch, *space, channels), with kernels of shape (*size, in, out).

Sums, bias and activation are float32. An activation that the product does not fuse, which is any
but the ReLU family, may be given sums that were rounded to the type of `x`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.encoded import Weight, is_encoded, uncarried, widened
from nnjax.formats.exact import straight_through
from nnjax.formats.hybrid import Hybrid
from nnjax.formats.matrices import as_matrix
from nnjax.formats.runnable import runnable
from nnjax.formats.targets import find_target
from nnjax.kernels.xla import precision_for
from nnjax.ops.activations import CLAMPS, activate
from nnjax.ops.adapted import adapted_product, is_adapted
from nnjax.ops.fully_connected import dense
from nnjax.ops.integer import hybrid_convolution
from nnjax.ops.sliding_product import Settings, sliding_product
from nnjax.ops.windows import Padding, Window, masked_axes, padded, patches, shifted


def convolution(
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None,
    window: Window,
    activation: str = "none",
    target: str | None = None,
) -> jax.Array:
    """Cross-correlation. A kernel with fewer inputs than `x` has channels works in groups."""
    groups, runtime = x.shape[-1] // weight.shape[-2], find_target(target)
    is_depthwise = weight.shape[-2] == 1 and groups > 1
    if groups == 1 and is_adapted(weight):
        product = functools.partial(convolution, window=window, target=target)
        return adapted_product(product, dense, x, weight, bias, activation)
    operator = "depthwise_convolution" if is_depthwise else "convolution"
    weight = runnable(weight, operator, runtime)
    if isinstance(fixed := uncarried(weight), Hybrid) and (groups == 1 or is_depthwise):
        # Devices quantise a whole example at a time, and not each patch.
        rounded = hybrid_convolution(x, fixed, None, window, runtime, depthwise=is_depthwise)
        smooth = convolution(widened(x), widened(weight), None, window)
        return _finished(straight_through(rounded, smooth), bias, activation, x.dtype)
    if groups == 1 and (is_encoded(weight) or math.prod(window.size) == 1):
        return dense(patches(x, window), as_matrix(weight), bias, activation, target)
    if is_depthwise:
        return _finished(_depthwise(x, widened(weight), window), bias, activation, x.dtype)
    kernel, clamp = widened(weight).astype(widened(x).dtype), CLAMPS.get(activation)
    bias = jnp.zeros(kernel.shape[-1], kernel.dtype) if bias is None else bias.astype(kernel.dtype)
    each = zip(*(jnp.split(array, groups, -1) for array in (x, kernel, bias)), strict=True)
    with precision_for(target):
        settings = Settings(window, clamp)
    y = jnp.concatenate([sliding_product(*own, settings=settings) for own in each], -1)
    return y if clamp else activate(y, activation)


def transposed_convolution(
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None,
    window: Window,
    activation: str = "none",
    target: str | None = None,
) -> jax.Array:
    """`y[i * stride + k * dilation - before] += x[i] @ weight[k]`: padding is cut off the ends."""
    if is_adapted(weight):
        product = functools.partial(transposed_convolution, window=window, target=target)
        return adapted_product(product, dense, x, weight, bias, activation)
    axes = zip(window.spans, window.padding, window.stride, strict=True)
    edges = [
        (span - 1 - before, span - 1 - after, step - 1) for span, (before, after), step in axes
    ]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    rank = len(window.size)
    plain = window._replace(stride=(1,) * rank, padding=((0, 0),) * rank)
    if not is_encoded(weight):
        kernel = jnp.flip(jnp.asarray(weight), range(rank))
        with precision_for(target):
            return convolution(x, kernel, bias, plain, activation)
    # An encoded kernel cannot be flipped, but the patches can.
    flipped = jnp.concatenate(shifted(x, plain)[::-1], -1)
    return dense(flipped, as_matrix(weight), bias, activation, target)


def cropping(window: Window, padding: Padding) -> Window:
    """For a transposed convolution, `same` and `causal` give `stride` steps for each one."""
    totals = [span - stride for span, stride in zip(window.spans, window.stride, strict=True)]
    if padding not in ("same", "causal"):
        return padded(window, padding, totals)
    starts = [max(total, 0) // 2 for total in totals]
    starts[0] *= padding == "same"
    pairs = tuple((start, total - start) for start, total in zip(starts, totals, strict=True))
    return window._replace(padding=pairs)


def transposed_mask(mask: Any, window: Window) -> Any:
    """The positions that a transposed convolution gives sequences that start at step 0."""
    for axis in masked_axes(mask, window):
        stride = window.stride[axis - 1]
        tail = window.spans[axis - 1] - sum(window.padding[axis - 1])
        outputs = np.arange((mask.shape[axis] - 1) * stride + tail)
        mask = mask.take(np.maximum((outputs - tail) // stride + 1, 0), axis)
    return mask


def _depthwise(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """XLA's grouped convolution takes some twenty times as long on the CPU."""
    x = jnp.repeat(widened(x), kernel.shape[-1] // x.shape[-1], axis=-1)
    cells = kernel.reshape(-1, *[1] * (x.ndim - 1), kernel.shape[-1]).astype(x.dtype)
    first, *rest = (view * cell for view, cell in zip(shifted(x, window), cells, strict=True))
    return sum(rest, first)


def _finished(sums: jax.Array, bias: jax.Array | None, activation: str, dtype: Any) -> jax.Array:
    if bias is not None:
        sums += lax.broadcast_to_rank(bias.astype(sums.dtype), sums.ndim)
    return activate(sums, activation).astype(dtype)
