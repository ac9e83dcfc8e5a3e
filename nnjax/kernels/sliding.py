"""A convolution of padded (batch, *space, in) and its kernel's gradient, in plain XLA.

Both give float32 sums.
"""

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.encoded import widened
from nnjax.kernels.xla import Precision

Sizes = tuple[int, ...]


def forward(
    x: jax.Array, kernel: jax.Array, stride: Sizes, dilation: Sizes, precision: Precision = None
) -> jax.Array:
    # An accelerator sums half-precision products in float32 by itself.
    x = widened(x) if jax.default_backend() == "cpu" else x
    last = x.ndim - 1
    data, taps = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    numbers = lax.ConvDimensionNumbers(data, taps, data)
    sums = lax.conv_general_dilated(
        x, kernel.astype(x.dtype), stride, "VALID", None, dilation, numbers, precision=precision
    )
    return widened(sums)


def kernel_gradient(
    x: jax.Array, g: jax.Array, size: Sizes, stride: Sizes, dilation: Sizes
) -> jax.Array:
    """The convolution of x's channels with `g`, in which the batch takes the channels' place."""
    sums = forward(widened(x).swapaxes(0, -1), jnp.moveaxis(g, 0, -2), dilation, stride)
    return jnp.moveaxis(sums[:, *map(slice, size)], 0, -2)
