"""The range of a tensor's values, and the grid of codes that covers it."""

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.affine import short_scale
from nnjax.formats.exact import divide, round_away

Range = dict[str, jax.Array]  # low, high and steps; scale and zero_point

# A range is the mean of all batches' so far, until it follows the last hundred or so.
_SLOWEST = 0.01
_NARROWEST = 1e-6


def grid_for(low: jax.Array, high: jax.Array, dtype: str) -> Range:
    """Zero always has a code. int16 is symmetric about it."""
    low, high, ends = jnp.minimum(low, 0), jnp.maximum(high, 0), jnp.iinfo(dtype)
    if dtype == "int16":
        scale = divide(_usable(jnp.maximum(high, -low)), ends.max)
        return {"scale": short_scale(scale), "zero_point": jnp.zeros(scale.shape, jnp.int32)}
    scale = divide(_usable(high - low), ends.max - ends.min)
    zero_point = jnp.clip(ends.min - round_away(divide(low, scale)), ends.min, ends.max)
    return {"scale": short_scale(scale), "zero_point": zero_point.astype(jnp.int32)}


def _usable(span: jax.Array) -> jax.Array:
    """Any grid holds a tensor of zeros, but a tiny one makes the sums before it overflow."""
    return jnp.where(span > 0, jnp.maximum(span, _NARROWEST), 1)


def first_range(dtype: str) -> Range:
    low, high = jnp.float32(-8), jnp.float32(8)
    return {"low": low, "high": high, "steps": jnp.int32(0), **grid_for(low, high, dtype)}


def followed(old: Range, x: jax.Array, mapped_axes: tuple[str, ...] = ()) -> Range:
    """The range after one more batch. Its grid stays for now."""
    x, steps = lax.stop_gradient(x), old["steps"] + 1
    seen = {"low": lax.pmin(x.min(), mapped_axes), "high": lax.pmax(x.max(), mapped_axes)}
    rate = jnp.maximum(1 / steps.astype(jnp.float32), _SLOWEST)
    moved = {end: (1 - rate) * old[end] + rate * value for end, value in seen.items()}
    return old | moved | {"steps": steps}
