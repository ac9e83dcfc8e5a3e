"""The matmul as layers call it: with any activation, and with partly trainable weights."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from nnjax.formats.adapted import LowRanked, Sliced
from nnjax.formats.encoded import Encoded, Weight, as_float32, is_float, without_proxy
from nnjax.kernels.xla import Bias
from nnjax.ops.activations import FUSED, Clamp, activate, clamped
from nnjax.ops.fully_connected import fully_connected
from nnjax.targets.runtimes import find_target, to_supported_format

Linear = Callable[[jax.Array, Weight, Bias], jax.Array]


def dense(
    x: jax.Array,
    weight: Weight,
    bias: Bias = None,
    activation: str = "none",
    target: str | None = None,
) -> jax.Array:
    """Compute `fully_connected` in the type of `x`, with any activation and any kind of weight."""
    if is_adapted(weight):
        linear = functools.partial(dense, target=target)
        return apply_adapted(linear, linear, x, weight, bias, activation, target)
    weight = to_supported_format(weight, "fully_connected", find_target(target))
    # A float32 matmul reads narrower weights as they are.
    if not isinstance(weight, Encoded) and x.dtype != jnp.float32:
        weight = weight.astype(x.dtype)
    return fully_connected(x, weight, bias, activation=activation, target=target)


def matmul_operator(x: ArrayLike, weight: Encoded) -> jax.Array:
    """Compute `x @ weight` in the float type of `x`, on the stored values if kernels read them."""
    x = jnp.asarray(x)
    x = x if is_float(x) else as_float32(x)
    if weight.ndim == 2 and getattr(without_proxy(weight), "output_axis", 1) == 1:
        return dense(x, weight)
    return (x @ weight.decode()).astype(x.dtype)


def is_adapted(weight: Weight) -> bool:
    """Tell whether `apply_adapted` takes a weight. It takes LoRA, or a slice of outputs."""
    if isinstance(weight, Sliced):
        return weight.axis % len(weight.shape) == len(weight.shape) - 1
    return isinstance(weight, LowRanked)


def apply_adapted(
    linear: Linear,
    pointwise: Linear,
    x: jax.Array,
    weight: Weight,
    bias: Bias,
    activation: str,
    target: str | None,
) -> jax.Array:
    """Apply a LoRA or sliced weight so that only its trainable part gets a gradient.

    `linear(x, weight, bias)` is the layer's own operation, and `pointwise` is its 1x1 form.
    """
    assert isinstance(weight, Sliced | LowRanked)
    z = linear(x, weight.base, bias)
    if isinstance(weight, Sliced):
        # The value of this call goes unused, so it is never computed.
        z += weight.placed(linear(lax.stop_gradient(x), weight.part, None), -1)
    elif weight.is_pruned:
        # With the pruned places cleared, the change is no longer of low rank.
        z += linear(x, weight.change(), None)
    else:
        z += pointwise(linear(x, weight.down, None), weight.up, None)
    clamp = FUSED.get(activation)
    return clamped(z, clamp) if isinstance(clamp, Clamp) else activate(z, activation, target=target)
