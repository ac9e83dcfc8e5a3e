"""The twins of Flax's norms. One that nnjax lacks is written out, in operations that have rules."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.interop.flax.converter.marks import refused, with_twin
from nnjax.nn.flax_layers import batch_norm_twin


def batch_norm(norm: Any, y: jax.Array, x: jax.Array, given: dict[str, Any]) -> jax.Array:
    if given.get("use_running_average") not in (None, True):
        return refused(y, x, "BatchNorm", "it also takes the batch's statistics outside training")
    return with_twin(y, *batch_norm_twin(norm), x)


def layer_norm(norm: Any, y: jax.Array, x: jax.Array, given: dict[str, Any]) -> jax.Array:
    axes, features = _axes(x, norm.reduction_axes), _axes(x, norm.feature_axes)
    if axes != features or len(axes) > 1 or 0 in axes or given.get("mask") is not None:
        return _written_out(norm, y, x, given, _normalized(x, axes, norm.epsilon), features)
    ones = jnp.ones(x.shape[axes[0]])
    params = {
        "scale": ones if norm.scale is None else norm.scale[...],
        "bias": 0 * ones if norm.bias is None else norm.bias[...],
    }
    return with_twin(y, nn.LayerNorm(axes=axes[0] - x.ndim, epsilon=norm.epsilon), params, {}, x)


def rms_norm(norm: Any, y: jax.Array, x: jax.Array, given: dict[str, Any]) -> jax.Array:
    normalized = _of_unit_power(x, _axes(x, norm.reduction_axes), norm.epsilon)
    return _written_out(norm, y, x, given, normalized, _axes(x, norm.feature_axes))


def instance_norm(norm: Any, y: jax.Array, x: jax.Array, given: dict[str, Any]) -> jax.Array:
    features = _axes(x, norm.feature_axes)
    axes = [axis for axis in range(1, x.ndim) if axis not in features]
    return _written_out(norm, y, x, given, _normalized(x, axes, norm.epsilon), features)


def group_norm(norm: Any, y: jax.Array, x: jax.Array, given: dict[str, Any]) -> jax.Array:
    if norm.reduction_axes is not None:
        return refused(y, x, "GroupNorm", "with reduction_axes")
    groups = x.reshape(len(x), -1, norm.num_groups, norm.group_size)
    normalized = _normalized(groups, (1, 3), norm.epsilon).reshape(x.shape)
    return _written_out(norm, y, x, given, normalized, [x.ndim - 1])


def _written_out(
    norm: Any,
    y: jax.Array,
    x: jax.Array,
    given: dict[str, Any],
    normalized: jax.Array,
    features: Sequence[int],
) -> jax.Array:
    if given.get("mask") is not None:
        return refused(y, x, type(norm).__name__, "with a mask")
    shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
    for name, operation in (("scale", jnp.multiply), ("bias", jnp.add)):
        if (weight := getattr(norm, name, None)) is not None:
            normalized = operation(normalized, weight[...].reshape(shape))
    return normalized


def _normalized(x: jax.Array, axes: Sequence[int], epsilon: float) -> jax.Array:
    return _of_unit_power(x - x.mean(axes, keepdims=True), axes, epsilon)


def _of_unit_power(x: jax.Array, axes: Sequence[int], epsilon: float) -> jax.Array:
    power = (x * x).mean(axes, keepdims=True)
    # Other constants become weights. An epsilon that trained could turn negative.
    ones = np.ones(power.shape[-1], np.float32)
    state = {"mean": -epsilon * ones, "scale": ones, "fitted": np.True_}
    return x / jnp.sqrt(with_twin(power + epsilon, nn.Standardize(), {}, state, power))


def _axes(x: jax.Array, axes: Any) -> list[int]:
    return sorted({axis % x.ndim for axis in jax.tree.leaves(axes)})
