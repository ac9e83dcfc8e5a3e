"""Activations, and the backward rules of those that fuse into a product."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nnjax.formats.encoded import is_float, widened
from nnjax.ops.bits import cleared, pack_bits

LEAKY_SLOPE = 0.01


@dataclasses.dataclass(frozen=True)
class Clamp:
    """The ReLU family. Its slope is 0 or 1, so the backward pass keeps one bit an element."""

    low: float
    high: float | None = None

    def __call__(self, z: jax.Array) -> jax.Array:
        # Unlike `clip`, this has slope 0 at the corners, as the backward rule does.
        y = jnp.where(z <= self.low, self.low, z)
        return y if self.high is None else jnp.where(z >= self.high, self.high, y)

    def residual(self, y: jax.Array) -> jax.Array:
        return pack_bits(y <= self.low if self.high is None else (y <= self.low) | (y >= self.high))

    def backward(self, residual: jax.Array, g: jax.Array) -> jax.Array:
        return cleared(g, residual)


@dataclasses.dataclass(frozen=True)
class Smooth:
    """An activation whose slope follows from its output."""

    name: str
    function: Callable[[jax.Array], jax.Array]
    slope: Callable[[jax.Array], jax.Array]

    def __call__(self, z: jax.Array) -> jax.Array:
        return self.function(z)

    def residual(self, y: jax.Array) -> jax.Array:
        return y

    def backward(self, residual: jax.Array, g: jax.Array) -> jax.Array:
        return (widened(g) * self.slope(widened(residual))).astype(g.dtype)


CLAMPS = {"relu": Clamp(0.0), "relu6": Clamp(0.0, 6.0), "relu_n1_to_1": Clamp(-1.0, 1.0)}

FUSED: dict[str, Clamp | Smooth] = {
    **CLAMPS,
    "tanh": Smooth("tanh", jnp.tanh, lambda y: (1 - y) * (1 + y)),
    "sigmoid": Smooth("sigmoid", jax.nn.sigmoid, lambda y: y * (1 - y)),
}

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "none": lambda z: z,
    **FUSED,
    "softmax": functools.partial(jax.nn.softmax, axis=-1),
    "leaky_relu": lambda z: jnp.where(z > 0, z, LEAKY_SLOPE * z),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "softplus": jax.nn.softplus,
    "swish": jax.nn.silu,
    "mish": jax.nn.mish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "tanh_gelu": functools.partial(jax.nn.gelu, approximate=True),
    "sigmoid_gelu": lambda z: z * jax.nn.sigmoid(1.702 * z),
    "sin": jnp.sin,
    "cos": jnp.cos,
    "tan": jnp.tan,
    "sqrt": lambda z: power(z, 0.5),
    "negative": jnp.negative,
}


def power(x: jax.Array, exponent: float) -> jax.Array:
    """A root has slope 0 at zero, where its true one would turn a zero gradient into NaN."""
    if float(exponent).is_integer():
        return x ** int(exponent)
    if not 0 < exponent < 1:
        return x**exponent
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** exponent)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def clamped(x: jax.Array, clamp: Clamp) -> jax.Array:
    """A clamp outside a product, which also keeps one bit an element."""
    return clamp(x)


clamped.defvjp(
    lambda x, clamp: (clamp(x), clamp.residual(x)),
    lambda clamp, bits, g: (clamp.backward(bits, g),),
)


def activate(x: jax.Array, activation: str, real: jax.Array | None = None) -> jax.Array:
    """Apply an activation in float32, and round once to the type of `x`.

    `real` broadcasts to `x`, and is false for padding, which a softmax leaves out.
    """
    if activation == "none":
        return x
    z = widened(x)
    if activation == "softmax" and real is not None and real.shape[-1] > 1:
        y = jnp.where(real, jax.nn.softmax(jnp.where(real, z, jnp.finfo(z.dtype).min)), 0)
    elif activation == "sqrt" and real is not None:  # NaN in the padding would reach gradients
        y = power(jnp.where(real, z, 0), 0.5)
    else:
        y = ACTIVATIONS[activation](z)
    return y.astype(x.dtype) if is_float(x) else y
