"""How a hybrid convolution quantises its input. A pointwise one is 1x1, with a stride of 1."""

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats import hybrid
from nnjax.formats.hybrid import Hybrid, RowQuantizer, Rows


def as_the_weight_asks(x: jax.Array, weight: Hybrid, is_pointwise: bool) -> Rows:
    return _by_image(hybrid.asymmetric if weight.asymmetric else hybrid.symmetric, x)


def asymmetric(x: jax.Array, weight: Hybrid, is_pointwise: bool) -> Rows:
    return _by_image(hybrid.asymmetric_litert, x)


def by_kind_of_scales(x: jax.Array, weight: Hybrid, is_pointwise: bool) -> Rows:
    """Symmetric, unless the units' scales differ."""
    is_uniform = (weight.scale == weight.scale[0]).all()
    both = _by_image(hybrid.symmetric_litert, x), _by_image(hybrid.asymmetric_litert, x)
    return jax.tree.map(lambda a, b: jnp.where(is_uniform, a, b), *both)


def in_xnnpack(
    x: jax.Array, weight: Hybrid, is_pointwise: bool, rows: RowQuantizer = hybrid.asymmetric
) -> Rows:
    """It runs a pointwise convolution as a dense layer, whose rows are pixels."""
    return rows(x) if is_pointwise else _by_image(hybrid.asymmetric, x)


def _by_image(quantize: RowQuantizer, x: jax.Array) -> Rows:
    codes, scale, zero_point = quantize(lax.collapse(x, 1))
    zero_point = jnp.zeros_like(scale, jnp.int32) if zero_point is None else zero_point
    each = (len(x),) + (1,) * (x.ndim - 1)
    return Rows(codes.reshape(x.shape), scale.reshape(each), zero_point.reshape(each))
