"""Activations, and the backward rules of those that fuse into a matmul."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.errors import NnjaxError, require_choice
from nnjax.formats.encoded import as_float32, is_float
from nnjax.formats.prepared import gather_last_axis
from nnjax.kernels.cpu import activations as cpu
from nnjax.kernels.xla import placed
from nnjax.ops.rowwise import Operation, is_unpartitioned, rowwise_without_weights

LEAKY_SLOPE = 0.01

Function = Callable[[jax.Array], jax.Array]
Activation = str | Function


@dataclasses.dataclass(frozen=True)
class Clamp:
    """The ReLU family. Its slope is 0 or 1, so the backward pass saves one bit per element."""

    low: float
    high: float | None = None

    def __call__(self, z: jax.Array) -> jax.Array:
        # Unlike `clip`, this has slope 0 at the corners, as the backward rule does.
        y = jnp.where(z <= self.low, self.low, z)
        return y if self.high is None else jnp.where(z >= self.high, self.high, y)

    def is_flat_at(self, z: jax.Array) -> jax.Array:
        return z <= self.low if self.high is None else (z <= self.low) | (z >= self.high)

    def residual(self, y: jax.Array) -> jax.Array:
        return pack_bits(self.is_flat_at(y))

    def backward(self, residual: jax.Array, g: jax.Array) -> jax.Array:
        return zero_flagged(g, residual)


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
        return (as_float32(g) * self.slope(as_float32(residual))).astype(g.dtype)


CLAMPS = {"relu": Clamp(0.0), "relu6": Clamp(0.0, 6.0), "relu_n1_to_1": Clamp(-1.0, 1.0)}

FUSED: dict[str, Clamp | Smooth] = {
    **CLAMPS,
    "tanh": Smooth("tanh", jnp.tanh, lambda y: (1 - y) * (1 + y)),
    "sigmoid": Smooth("sigmoid", jax.nn.sigmoid, lambda y: y * (1 - y)),
}


class _Activations(dict[str, Function]):
    """The activations by name. A user's function stands for itself."""

    def __missing__(self, function: Any) -> Function:
        if not callable(function):
            raise KeyError(function)
        return function


ACTIVATIONS = _Activations(
    {
        "none": lambda z: z,
        **FUSED,
        "softmax": functools.partial(jax.nn.softmax, axis=-1),
        "log_softmax": functools.partial(jax.nn.log_softmax, axis=-1),
        "l2_normalize": lambda z: z * lax.rsqrt(jnp.maximum((z * z).sum(-1, keepdims=True), 1e-12)),
        "leaky_relu": lambda z: jnp.where(z > 0, z, LEAKY_SLOPE * z),
        "elu": jax.nn.elu,
        "selu": jax.nn.selu,
        "softplus": jax.nn.softplus,
        "swish": jax.nn.silu,
        "hard_swish": jax.nn.hard_swish,
        "hard_sigmoid": jax.nn.hard_sigmoid,
        "mish": jax.nn.mish,
        "gelu": functools.partial(jax.nn.gelu, approximate=False),
        "tanh_gelu": functools.partial(jax.nn.gelu, approximate=True),
        "sigmoid_gelu": lambda z: z * jax.nn.sigmoid(1.702 * z),
        "sin": jnp.sin,
        "cos": jnp.cos,
        "tan": jnp.tan,
        "square": jnp.square,
        "sqrt": lambda z: power(z, 0.5),
        "rsqrt": jax.lax.rsqrt,
        "exp": jnp.exp,
        "log": jnp.log,
        "abs": jnp.abs,
        "negative": jnp.negative,
        "floor": jnp.floor,
        "round": jnp.rint,
    }
)
# These combine the values along the last axis. All others act on each value alone.
ROW_ACTIVATIONS = ("softmax", "log_softmax", "l2_normalize")
ALIASES = {"silu": "swish"}
# JAX's and Flax's own functions get their names, and so are fused, saved, quantised and exported.
_NAMES: dict[Any, str] = {function: name for name, function in ACTIVATIONS.items()} | {
    **{getattr(jax.nn, name): name for name in ("relu", "relu6", "leaky_relu", "sigmoid")},
    **{getattr(jax.nn, name): name for name in ("softmax", "log_softmax")},
    jax.nn.gelu: "tanh_gelu",
    jax.nn.hard_tanh: "relu_n1_to_1",
    jax.nn.identity: "none",
    jnp.tanh: "tanh",
    jnp.sqrt: "sqrt",
}


def resolve_activation(activation: Any, setting: str = "activation") -> Any:
    """Give the name in `ACTIVATIONS` of a name or function, or else the user's own function."""
    if not callable(activation):
        name = "none" if activation is None else activation
        require_choice(setting, name, [*ACTIVATIONS, *ALIASES])
        return ALIASES.get(name, name)
    if isinstance(activation, functools.partial) and activation.func is jax.nn.gelu:
        return "tanh_gelu" if activation.keywords.get("approximate", True) else "gelu"
    if type(activation).__hash__ is None or not _is_elementwise(activation):
        raise NnjaxError(
            f"{setting} is {activation!r}, which is not a function of each value alone, without "
            "weights. Make it a layer of its own."
        )
    return _NAMES.get(activation, activation)


@functools.lru_cache(64)
def _is_elementwise(function: Function) -> bool:
    """Whether a function is known, or gives the same for two values together as for each alone."""
    if function in _NAMES:
        return True
    x = np.array([[0.3, -1.2, 2.1], [-0.4, 0.9, 1.6]], np.float32)

    def both_ways(x: jax.Array) -> Any:
        return function(x), jax.vmap(function)(x.reshape(-1, 1, 1)).reshape(x.shape)

    try:
        with jax.ensure_compile_time_eval():
            together, alone = map(np.asarray, jax.jit(both_ways)(x))
    except (TypeError, ValueError):
        return False
    return together.shape == x.shape and np.allclose(together, alone, 1e-4, equal_nan=True)


def clamp_bounds(clamp: Clamp | None) -> dict[str, Any]:
    """Return the `low` and `high` that a kernel takes, or nothing if there is no clamp."""
    return dataclasses.asdict(clamp) if clamp else {}


def activate(
    x: jax.Array, activation: str, real: jax.Array | None = None, target: str | None = None
) -> jax.Array:
    """Apply an activation in float32, and round once to the type of `x`.

    `real` broadcasts to `x`, and is false for padding, which `ROW_ACTIVATIONS` leave out. A named
    `target` gets the plain definition, whose last bits do not depend on the kernels in use.
    """
    if activation == "none":
        return x
    if activation in cpu.NAMES and not target and cpu.supports(x) and is_unpartitioned(x):
        return _value(x, activation=activation, in_place=True)
    z = as_float32(x)
    if activation in ROW_ACTIVATIONS and real is not None and real.shape[-1] > 1:
        neutral = 0 if activation == "l2_normalize" else jnp.finfo(z.dtype).min
        y = jnp.where(real, ACTIVATIONS[activation](jnp.where(real, z, neutral)), 0)
    elif activation in ("sqrt", "rsqrt", "exp", "log") and real is not None:
        # NaN or an infinity in the padding would reach the gradients.
        y = jnp.where(real, ACTIVATIONS[activation](jnp.where(real, z, 1)), 0)
    else:
        y = ACTIVATIONS[activation](z)
    return y.astype(x.dtype) if is_float(x) else y


def _definition(x: jax.Array, activation: str, **_: Any) -> jax.Array:
    return ACTIVATIONS[activation](as_float32(x)).astype(x.dtype)


def _value_on_cpu(x: jax.Array, activation: str, in_place: bool) -> jax.Array:
    return cpu.forward(x, activation, in_place) if cpu.supports(x) else _definition(x, activation)


def _gradient_definition(x: jax.Array, g: jax.Array, activation: str) -> jax.Array:
    return jax.vjp(functools.partial(_definition, activation=activation), x)[1](g)[0]


def _gradient_on_cpu(x: jax.Array, g: jax.Array, activation: str) -> jax.Array:
    return (cpu.gradient if cpu.supports(x) else _gradient_definition)(x, g, activation)


def _jvp(primals: Any, tangents: Any, activation: str, **_: Any) -> tuple[jax.Array, jax.Array]:
    """The backward pass saves only the input, so the output must not overwrite it."""
    y = _value(*primals, activation=activation, in_place=False)
    return y, _times_slope(*primals, *tangents, activation=activation)


_elementwise = functools.partial(
    rowwise_without_weights,
    row_axes=0,
    result_types=lambda x, *_, **__: x.update(weak_type=False),
)
_value = _elementwise("activation", _definition, on_cpu=_value_on_cpu, jvp_rule=_jvp)
# Multiplying by the slope is its own transpose, so it serves forward and reverse mode.
_times_slope: Operation = _elementwise(
    "activation_gradient",
    _gradient_definition,
    on_cpu=_gradient_on_cpu,
    transposed=lambda g, x, _, activation: _times_slope(x, g, activation=activation),
)


def power(x: jax.Array, exponent: float) -> jax.Array:
    """Compute `x ** exponent`. A root gets slope 0 at zero, so that gradients stay finite."""
    if float(exponent).is_integer():
        return x ** int(exponent)
    if not 0 < exponent < 1:
        return x**exponent
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** exponent)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def clamped(x: jax.Array, clamp: Clamp) -> jax.Array:
    """Apply a clamp that is not fused into a matmul, also saving one bit per element."""
    return clamp(x)


clamped.defvjp(
    lambda x, clamp: (clamp(x), clamp.residual(x)),
    lambda clamp, bits, g: (clamp.backward(bits, g),),
)


def pack_bits(flags: jax.Array) -> jax.Array:
    """Pack booleans at one bit each, to save them for the backward pass.

    Eight rows share a row of bytes, row i in bit i, so that both directions are vector operations.
    (With `jnp.packbits`, XLA keeps the 32-bit sums that it packs through.) The native kernels use
    the same order. With under eight rows, or sharded ones, eight slabs of a row take their place.
    """
    slabs = _by_rows(flags) if _packs_by_rows(flags) else _by_slabs(flags)
    bits = jnp.where(slabs, _bit_of_slab(slabs.ndim), jnp.uint8(0))
    # Without the barrier XLA may keep the floats and derive the bits from them later.
    return lax.optimization_barrier(lax.reduce_sum(bits, (slabs.ndim - 2,)))


def zero_flagged(values: jax.Array, packed: jax.Array | None) -> jax.Array:
    """Zero `values` wherever a bit from `pack_bits` is set. None flags nothing."""
    if packed is None:
        return values
    slabs = (packed[..., None, :] & _bit_of_slab(packed.ndim + 1)) != 0
    *leading, size = values.shape
    if _packs_by_rows(values):
        flags = slabs.reshape(8 * len(packed), size)[: math.prod(leading)].reshape(values.shape)
    else:
        flags = slabs.reshape(*leading, 8 * packed.shape[-1])[..., :size]
    return jnp.where(placed(flags, jax.typeof(values).sharding), 0, values)


def _packs_by_rows(array: jax.Array) -> bool:
    return math.prod(array.shape[:-1]) >= 8 and not any(jax.typeof(array).sharding.spec)


def _by_rows(flags: jax.Array) -> jax.Array:
    rows, size = math.prod(flags.shape[:-1]), flags.shape[-1]
    padded = jnp.pad(flags.reshape(rows, size), [(0, -rows % 8), (0, 0)])
    return padded.reshape(len(padded) // 8, 8, size)


def _by_slabs(flags: jax.Array) -> jax.Array:
    *leading, size = flags.shape
    flags = gather_last_axis(flags)  # slabs cross its shards
    padded = jnp.pad(flags, [(0, 0)] * len(leading) + [(0, -size % 8)])
    return padded.reshape(*leading, 8, padded.shape[-1] // 8)


def _bit_of_slab(ndim: int) -> jax.Array:
    return lax.broadcast_to_rank(1 << lax.broadcasted_iota(jnp.uint8, (8, 1), 0), ndim)
