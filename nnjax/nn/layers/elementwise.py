"""Layers that act on each value alone, and constants to combine values with."""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from nnjax import host
from nnjax.errors import NnjaxError, any_batch, require_choice, require_flag, require_fraction
from nnjax.formats.encoded import as_float32, is_float
from nnjax.limits import require_max_size
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State, WeightRole, real_values_in
from nnjax.nn.layers.arguments import compute_type, set_activations, set_fields, validate_sizes
from nnjax.nn.layers.initializers import Initializer, initialize, require_initializer
from nnjax.nn.traits import IDENTITY, Traits
from nnjax.ops.activations import ROW_ACTIVATIONS, activate, power, resolve_activation
from nnjax.ops.windows import per_axis


@dataclasses.dataclass(frozen=True, kw_only=True)
class Activated(Layer, abstract=True):
    """A layer whose last step is an activation. None stands for `none`.

    Attributes:
        activation: A name or function that `Activation` takes.
    """

    activation: str = "none"

    def __post_init__(self) -> None:
        set_activations(self, "activation")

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
            `selu`, `gelu`, `tanh_gelu`, `sigmoid_gelu`, `swish`, `hard_swish`, `mish`, `softplus`,
            `tanh`, `sigmoid`, `hard_sigmoid`, which is `relu6(x + 3) / 6`, `sin`, `cos`, `tan`,
            `square`, `sqrt`, `rsqrt`, `exp`, `log`, `abs`, `negative`, `floor` or `round`; or,
            over the last axis, `softmax`, `log_softmax` or `l2_normalize`. `silu` is `swish`. A
            function of `jax.nn` stands for its name, and `jax.nn.gelu` for `tanh_gelu`. Any other
            function of each value alone trains, but cannot be saved or exported.
    """

    activation: str = dataclasses.field()

    def __post_init__(self) -> None:
        set_fields(self, activation=resolve_activation(self.activation or ""))

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        (real,) = real_values_in([x], ctx)
        return activate(x, self.activation, real, ctx.target), state

    def _traits(self) -> Traits:
        return Traits(
            is_identity=self.activation == "none",
            keeps_positions=True,
            acts_by_channel=self.activation not in ROW_ACTIVATIONS,
            acts_on_last_axis=True,
        )


@dataclasses.dataclass(frozen=True)
class Power(Layer):
    """Raise each value to a power: `x ** exponent`.

    Attributes:
        exponent: Any number. A root has slope 0 at zero.
    """

    exponent: float

    def __post_init__(self) -> None:
        if not is_finite_number(self.exponent):
            raise NnjaxError(f"exponent must be a number; got {self.exponent!r}.")

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        dtype = compute_type(x, ctx)
        (real,) = real_values_in([x], ctx)
        y = power(ones_in_padding(as_float32(x), real), self.exponent)
        return (y if real is None else jnp.where(real, y, 0)).astype(dtype), state

    def _traits(self) -> Traits:
        return Traits(keeps_positions=True, acts_on_last_axis=True)


@dataclasses.dataclass(frozen=True)
class Cast(Layer):
    """Convert values to another type. Floats become integers by dropping their fractions.

    As a network's first layer, it makes an exported file take the integer type of the model's
    example input.

    Attributes:
        dtype: `float32`, `int8`, `uint8`, `int16`, `int32` or `int64`. Unless JAX has 64-bit types
            enabled, only an exported file gives int64, and the layer gives int32.
    """

    dtype: str

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, ["float32", "int8", "uint8", "int16", "int32", "int64"])

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        return jnp.asarray(x).astype(jax.dtypes.canonicalize_dtype(self.dtype)), state

    def _traits(self) -> Traits:
        return Traits(
            keeps_positions=True,
            acts_on_last_axis=True,
            stays_float32=self.dtype == "float32",
            converts_type=True,
        )


@dataclasses.dataclass(frozen=True)
class Dropout(Layer):
    """Set values to zero at random during training, and divide the rest by `1 - rate`.

    Attributes:
        rate: The probability of a zero.
    """

    rate: float

    def __post_init__(self) -> None:
        require_fraction("rate", self.rate)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if not ctx.training or self.rate == 0:
            return x, state
        if ctx.key is None:
            raise NnjaxError(
                "dropout needs a key in training. Pass key= to the model, or to the Context."
            )
        keep = 1 - float(self.rate)
        y = jnp.where(jax.random.bernoulli(ctx.key, keep, x.shape), as_float32(x) / (keep or 1), 0)
        return y.astype(x.dtype) if is_float(x) else y, state

    def _traits(self) -> Traits:
        return IDENTITY._replace(is_random=self.rate > 0)


@dataclasses.dataclass(frozen=True)
class StopGradient(Layer):
    """Pass values on, and no gradient back. An exported file has no operator for it."""

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        return jax.lax.stop_gradient(x), state

    def _traits(self) -> Traits:
        return IDENTITY._replace(moves_values=True)


def ones_in_padding(x: jax.Array, real: jax.Array | None) -> jax.Array:
    """Replace padding by ones, for a divisor or a base that must not be zero."""
    return x if real is None else jnp.where(real, x, 1)


@dataclasses.dataclass(frozen=True)
class Constant(Layer):
    """A stored float32 array, for `Add`, `Multiply` and other layers to take as an input.

    Its input only gives it the batch size and the number of axes. For an input of
    (batch, time, features) and the `shape` (features,), the output is (batch, 1, features).
    The array is the `value` in its state, or in its params if it is trainable.

    Attributes:
        value: The number that fills the array, or an initialiser as in `FullyConnected`.
        shape: The sizes of the array's axes, which are the output's last. The default is a scalar.
        trainable: Whether training changes it.
    """

    value: float | Initializer = 0.0
    shape: tuple[int, ...] = ()
    trainable: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not is_finite_number(self.value):
            require_initializer("value", self.value)  # type: ignore[arg-type]
        shape = () if self.shape in ((), []) else validate_sizes("shape", self.shape)
        set_fields(self, shape=per_axis(shape, 1))
        require_max_size("the constant", self.shape)
        require_flag("trainable", self.trainable)

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        if isinstance(self.value, str) or callable(self.value):
            array = initialize(self.value, key, self.shape or (1,)).reshape(self.shape)
        else:
            array = host.full(self.shape, self.value)
        return ({"value": array}, {}) if self.trainable else ({}, {"value": array})

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if len(self.shape) >= x.ndim:
            raise NnjaxError(
                f"the constant has shape {list(self.shape)}, but the input has shape "
                f"{any_batch(x.shape)}. Give it at most one size for each axis after the batch."
            )
        array = as_float32((params if self.trainable else state)["value"])
        leading = (len(x), *[1] * (x.ndim - 1 - array.ndim))
        return jnp.broadcast_to(array, leading + array.shape), state

    def output_mask(self, mask: jax.Array) -> None:
        return None

    def weight_roles(self) -> Mapping[str, WeightRole]:
        # A weight named `bias` stays a bias when its layer is expanded, and it becomes this layer.
        # Importers also name one `bias_1` or `norm.bias`.
        is_bias = re.fullmatch(r"(.*\.)?bias(_\d+)?", self.name or "")
        return {"value": WeightRole("bias")} if is_bias else {}

    def _traits(self) -> Traits:
        return Traits(is_constant=True, stays_float32=True)


def is_finite_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
