"""Layers that keep their input's shape and have no weights."""

import dataclasses
import math
import numbers
from typing import ClassVar

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, require_choice, require_share
from nnjax.formats.encoded import is_float, widened
from nnjax.nn.arguments import checked_activation, compute_type
from nnjax.nn.layer import Context, Layer, Params, State, real_values_in
from nnjax.ops.activations import ACTIVATIONS, activate, power


@dataclasses.dataclass(frozen=True, kw_only=True)
class Activated(Layer, abstract=True):
    """A layer whose last step is an activation. None stands for `none`.

    Attributes:
        activation: A name that `Activation` knows.
    """

    activation: str = "none"

    def __post_init__(self) -> None:
        checked_activation(self.activation)

    def _without_activation(self) -> tuple[Layer, str | None]:
        return dataclasses.replace(self, activation="none"), self.activation

    @property
    def _activation(self) -> str:
        return self.activation or "none"


@dataclasses.dataclass(frozen=True)
class Activation(Activated):
    """An activation on its own.

    Attributes:
        activation: `none`, `relu`, `relu6`, `relu_n1_to_1`, `leaky_relu` with slope 0.01, `elu`,
            `selu`, `gelu`, `tanh_gelu`, `sigmoid_gelu`, `swish`, `mish`, `softplus`, `tanh`,
            `sigmoid`, `softmax` over the last axis, `sin`, `cos`, `tan`, `sqrt` or `negative`.
    """

    activation: str = dataclasses.field()

    _keeps_positions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_choice("activation", self.activation, ACTIVATIONS)

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        return activate(x, self.activation, *real_values_in([x], ctx)), state


@dataclasses.dataclass(frozen=True)
class Power(Layer):
    """`x ** exponent`.

    Attributes:
        exponent: Any number. A root has slope 0 at zero.
    """

    exponent: float

    _keeps_positions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        is_number = isinstance(self.exponent, numbers.Real) and not isinstance(self.exponent, bool)
        if not is_number or not math.isfinite(self.exponent):
            raise NnjaxError(f"exponent must be a number; got {self.exponent!r}.")

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        dtype = compute_type(x, ctx)
        (real,) = real_values_in([x], ctx)
        y = power(ones_in_padding(widened(x), real), self.exponent)
        return (y if real is None else jnp.where(real, y, 0)).astype(dtype), state


@dataclasses.dataclass(frozen=True)
class Dropout(Layer):
    """In training, zero values at random, and divide the rest by `1 - rate`.

    Attributes:
        rate: The probability of a zero.
    """

    rate: float

    _keeps_positions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_share("rate", self.rate)

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        if not ctx.training or self.rate == 0:
            return x, state
        if ctx.key is None:
            raise NnjaxError(
                "dropout needs a key in training. Pass Context(key=..., training=True)."
            )
        keep = 1 - float(self.rate)
        y = jnp.where(jax.random.bernoulli(ctx.key, keep, x.shape), widened(x) / (keep or 1), 0)
        return y.astype(x.dtype) if is_float(x) else y, state


@dataclasses.dataclass(frozen=True)
class StopGradient(Layer):
    """Pass values on, and no gradient back. An exported file has no operator for it."""

    _only_moves_values: ClassVar[bool] = True
    _keeps_positions: ClassVar[bool] = True

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        return jax.lax.stop_gradient(x), state


def ones_in_padding(x: jax.Array, real: jax.Array | None) -> jax.Array:
    """For a divisor or a base, which must not be zero there."""
    return x if real is None else jnp.where(real, x, 1)
