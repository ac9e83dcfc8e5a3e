"""The products of a float layer as primitives, each taking the fastest kernel once it is compiled.

A `mask` is a clamp's, from `ops/bits.py`. Passing it along lets a kernel clear the gradient as it
reads it.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from nnjax.formats.dense import Dense
from nnjax.formats.encoded import FLOAT_TYPES, Weight, uncarried, widened
from nnjax.formats.targets import Target
from nnjax.kernels import quantized, xla
from nnjax.kernels.cpu import bands
from nnjax.kernels.cpu import products as cpu
from nnjax.kernels.gpu import products as gpu
from nnjax.ops.activations import Clamp, Smooth
from nnjax.ops.bits import cleared
from nnjax.ops.rowwise import rowwise


@dataclasses.dataclass(frozen=True)
class Settings:
    activation: Clamp | Smooth | None
    precision: xla.Precision
    target: Target


def definition(
    x: jax.Array, weight: Weight, bias: jax.Array | None, settings: Settings
) -> jax.Array:
    """In plain XLA, for any backend."""
    z = quantized.forward(x, weight, settings.precision, settings.target)
    if bias is not None:
        sharding = jax.typeof(z).sharding
        bias = xla.placed(bias, sharding.update(spec=PartitionSpec(sharding.spec[-1])))
        z += lax.broadcast_to_rank(bias.astype(z.dtype), z.ndim)
    return (settings.activation(z) if settings.activation else z).astype(x.dtype)


def _value_with(
    kernels: Any, x: jax.Array, weight: Weight, bias: jax.Array | None, settings: Settings
) -> jax.Array:
    if not kernels.takes(x, weight):
        return definition(x, weight, bias, settings)
    activation = settings.activation
    if isinstance(activation, Clamp):
        y = kernels.forward(x, weight, bias, settings.target, activation.low, activation.high)
    else:
        y = kernels.forward(x, weight, bias, settings.target)
    return (activation(y) if isinstance(activation, Smooth) else y).astype(x.dtype)


def value_on_cpu(x: jax.Array, weight: Any, bias: Any, settings: Settings) -> jax.Array:
    weight = _plain(weight)
    if bands.takes_forward(x, weight):
        return bands.forward(x, weight, bias, **_fused(settings.activation))[0]
    return _value_with(cpu, x, weight, bias, settings)


def _plain(weight: Weight) -> Weight:
    """An encoded weight of a float format as its array."""
    inner = uncarried(weight)
    return inner.values if isinstance(inner, Dense) else weight


def _fused(activation: Clamp | Smooth | None) -> dict[str, Any]:
    if isinstance(activation, Smooth):
        return {"curve": activation.name}
    return dataclasses.asdict(activation) if activation else {}


value_on_gpu = functools.partial(_value_with, gpu)
value = rowwise("fully_connected_value", definition, on_cpu=value_on_cpu, on_gpu=value_on_gpu)


def _value_and_mask(x: jax.Array, weight: Any, bias: Any, settings: Any) -> Any:
    y = value(x, weight, bias, settings=settings)
    return y, settings.activation.residual(y)


def _value_and_mask_on_cpu(x: jax.Array, weight: Any, bias: Any, settings: Settings) -> Any:
    weight = _plain(weight)
    if bands.takes_forward(x, weight):
        return bands.forward(x, weight, bias, keeps_mask=True, **_fused(settings.activation))
    return _value_and_mask(x, weight, bias, settings)


value_and_mask = rowwise(
    "fully_connected_value_and_mask",
    _value_and_mask,
    on_cpu=_value_and_mask_on_cpu,
    row_axes=None,
    several_results=True,
)


def _input_gradient(
    g: jax.Array, weight: Weight, mask: jax.Array | None, precision: xla.Precision
) -> jax.Array:
    dx = xla.input_gradient(cleared(g, mask), weight, jax.typeof(g).sharding, precision)
    return dx.astype(g.dtype)


def _input_gradient_with(
    kernels: Any, g: jax.Array, weight: Weight, mask: jax.Array | None, precision: xla.Precision
) -> jax.Array:
    if kernels.takes(g, weight, transposed=True):
        return kernels.input_gradient(cleared(g, mask), weight).astype(g.dtype)
    return _input_gradient(g, weight, mask, precision)


def _input_gradient_on_cpu(g: jax.Array, weight: Any, mask: Any, precision: Any) -> jax.Array:
    weight = _plain(weight)
    if bands.takes(g, weight):
        return bands.input_gradient(g, weight, mask)
    return _input_gradient_with(cpu, g, weight, mask, precision)


_routes: dict[str, Any] = {
    "on_cpu": _input_gradient_on_cpu,
    "on_gpu": functools.partial(_input_gradient_with, gpu),
}
_unmasked = rowwise("fully_connected_transposed", _input_gradient, **_routes)
# Rows share the bytes of a mask, so `vmap` cannot simply add more of them.
_masked = rowwise("fully_connected_transposed_masked", _input_gradient, row_axes=None, **_routes)


def input_gradient(
    g: jax.Array, weight: Weight, mask: jax.Array | None, precision: xla.Precision
) -> jax.Array:
    """In the type of `g`."""
    return (_unmasked if mask is None else _masked)(g, weight, mask, precision=precision)


def bias_gradient(g: jax.Array, mask: jax.Array | None) -> jax.Array:
    return widened(cleared(g, mask)).sum(tuple(range(g.ndim - 1)))


def _weight_gradients(
    x: jax.Array, g: jax.Array, mask: jax.Array | None, dtype: Any, precision: xla.Precision
) -> tuple[jax.Array, jax.Array]:
    dweight = xla.weight_gradient(x, cleared(g, mask), jax.typeof(g).sharding, precision)
    return dweight.astype(dtype), bias_gradient(g, mask)


def _weight_gradients_on_cpu(
    x: jax.Array, g: jax.Array, mask: jax.Array | None, dtype: Any, precision: xla.Precision
) -> tuple[jax.Array, jax.Array]:
    if bands.takes(x, g) and dtype.name in FLOAT_TYPES:
        return bands.weight_gradients(x, g, mask, dtype)
    return _weight_gradients(x, g, mask, dtype, precision)


# The weight's gradient in `dtype`, and the bias's sums.
weight_gradients = rowwise(
    "fully_connected_weight_gradients",
    _weight_gradients,
    on_cpu=_weight_gradients_on_cpu,
    row_axes=None,
    several_results=True,
)
