"""Convolutions on (batch, *space, channels), with kernels of shape (*size, in, out).

Accumulation, bias and activation are float32. Only the ReLU family is fused: any other activation
may be given values that were rounded to the type of `x`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.affine import Hybrid
from nnjax.formats.encoded import Weight, as_float32, decoded, is_encoded, is_float, without_proxy
from nnjax.formats.exact import straight_through
from nnjax.formats.prepared import as_matrix
from nnjax.kernels import xla
from nnjax.kernels.xla import precision_for
from nnjax.ops.activations import CLAMPS, FUSED, activate
from nnjax.ops.dense import apply_adapted, dense, is_adapted
from nnjax.ops.depthwise import depthwise_convolution
from nnjax.ops.float_convolution import float_convolution
from nnjax.ops.integer.linear import hybrid_convolution
from nnjax.ops.windows import Padding, Window, masked_axes, padded, patches, shifted, spread_out
from nnjax.targets.runtimes import find_target, to_supported_format


def convolution(
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None,
    window: Window,
    activation: str = "none",
    target: str | None = None,
) -> jax.Array:
    """Cross-correlate. A kernel with fewer inputs than `x` has channels works in groups."""
    groups, runtime = x.shape[-1] // weight.shape[-2], find_target(target)
    is_depthwise = weight.shape[-2] == 1 and groups > 1
    if groups == 1 and is_adapted(weight):
        linear = functools.partial(convolution, window=window, target=target)
        return apply_adapted(linear, dense, x, weight, bias, activation, target)
    operator = "depthwise_convolution" if is_depthwise else "convolution"
    weight = to_supported_format(weight, operator, runtime)
    if isinstance(fixed := without_proxy(weight), Hybrid) and (groups == 1 or is_depthwise):
        # Devices quantise a whole example at a time, and not each patch.
        rounded = hybrid_convolution(x, fixed, window, runtime, is_depthwise)
        smooth = convolution(as_float32(x), as_float32(weight), None, window)
        sums = straight_through(rounded, smooth)
        return activate(xla.add_bias(sums, bias), activation, target=target).astype(x.dtype)
    if groups == 1 and (is_encoded(weight) or math.prod(window.size) == 1):
        return dense(patches(x, window), as_matrix(weight), bias, activation, target)
    kernel, clamp = jnp.asarray(decoded(weight)), CLAMPS.get(activation)
    kernel = kernel if is_float(kernel) else as_float32(kernel)
    if is_depthwise:
        return depthwise_convolution(x, kernel, bias, window, activation, target)
    biases = [None] * groups if bias is None else jnp.split(bias, groups)
    each = zip(jnp.split(x, groups, -1), jnp.split(kernel, groups, -1), biases, strict=True)
    with precision_for(target):
        y = jnp.concatenate([float_convolution(*own, window, clamp) for own in each], -1)
    return y if clamp else activate(y, activation, target=target)


def transposed_convolution(
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None,
    window: Window,
    activation: str = "none",
    target: str | None = None,
) -> jax.Array:
    """Compute `y[i * stride + k * dilation - before] += x[i] @ weight[k]`. Padding crops it."""
    if is_adapted(weight):
        linear = functools.partial(transposed_convolution, window=window, target=target)
        return apply_adapted(linear, dense, x, weight, bias, activation, target)
    x, plain = spread_out(x, window)
    if not is_encoded(weight):
        kernel = jnp.flip(jnp.asarray(weight), range(len(window.size)))
        fused = activation if activation in FUSED else "none"
        with precision_for(target):
            y = convolution(x, kernel, bias, plain, fused)
        return y if fused == activation else activate(y, activation, target=target)
    # An encoded kernel cannot be flipped, but the patches can.
    flipped = jnp.concatenate(shifted(x, plain)[::-1], -1)
    return dense(flipped, as_matrix(weight), bias, activation, target)


def pad_transposed_window(window: Window, padding: Padding) -> Window:
    """Set a transposed window's padding. `same` and `causal` multiply the length by `stride`."""
    totals = [span - stride for span, stride in zip(window.spans, window.stride, strict=True)]
    if padding not in ("same", "causal"):
        return padded(window, padding, totals)
    starts = [max(total, 0) // 2 for total in totals]
    starts[0] *= padding == "same"
    pairs = tuple((start, total - start) for start, total in zip(starts, totals, strict=True))
    return window._replace(padding=pairs)


def transposed_convolution_mask(mask: Any, window: Window) -> Any:
    """Return a transposed convolution's output mask, for sequences that start at step 0."""
    for axis in masked_axes(mask, window):
        stride = window.stride[axis - 1]
        tail = window.spans[axis - 1] - sum(window.padding[axis - 1])
        outputs = np.arange((mask.shape[axis] - 1) * stride + tail)
        mask = mask.take(np.maximum((outputs - tail) // stride + 1, 0), axis)
    return mask
