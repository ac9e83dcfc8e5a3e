"""The range of a tensor's values, and the scale and zero point that cover it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax import host
from nnjax.formats.affine import short_scale
from nnjax.formats.exact import divide, round_away
from nnjax.targets.quant_params import QuantParams

# `low` and `high` are the extremes seen in calibration and in `steps` steps of training. `scale`
# and `zero_point` cover them, except for the outliers that calibration chose to clip.
Range = dict[str, jax.Array]
Ends = tuple[jax.Array, jax.Array]

_NARROWEST = 1e-6


@host.numpy_if_small
@functools.partial(jax.jit, static_argnums=2)
def quant_for_range(low: jax.Array, high: jax.Array, dtype: str) -> Range:
    """The scale and zero point that cover a range and hold zero exactly. int16 is symmetric."""
    xp = host.namespace(low, high)
    low, high, ends = xp.minimum(low, 0), xp.maximum(high, 0), jnp.iinfo(dtype)
    if dtype == "int16":
        scale = divide(_usable(xp.maximum(high, -low)), ends.max)
        return {"scale": short_scale(scale), "zero_point": xp.zeros(scale.shape, jnp.int32)}
    scale = divide(_usable(high - low), ends.max - ends.min)
    zero_point = xp.clip(ends.min - round_away(divide(low, scale)), ends.min, ends.max)
    return {"scale": short_scale(scale), "zero_point": zero_point.astype(jnp.int32)}


def _usable(span: jax.Array) -> jax.Array:
    """Widen a span that is zero or tiny, whose scale would make the sums before it overflow."""
    xp = host.namespace(span)
    return xp.where(span > 0, xp.maximum(span, _NARROWEST), 1)


def initial_range(dtype: str) -> Range:
    """The range of a tensor that has not been calibrated."""
    low, high = host.full((), -8), host.full((), 8)
    steps = host.full((), 0, jnp.int32)
    return {"low": low, "high": high, "steps": steps, **quant_for_range(low, high, dtype)}


def range_state(quant: QuantParams) -> dict[str, Any]:
    """A tensor's entry in the state of `nn.Quantized`, with the whole range of its type."""
    ends = np.iinfo(quant.dtype)
    with np.errstate(over="ignore"):
        low, high = (np.float32(quant.scale * (e - quant.zero_point)) for e in (ends.min, ends.max))
    params = {"scale": np.float32(quant.scale), "zero_point": np.int32(quant.zero_point)}
    return {"low": low, "high": high, "steps": np.int32(0), **params}


def observe(old: Range, x: jax.Array, mapped_axes: tuple[str, ...] = ()) -> Range:
    """Add the extremes of `x` to a range. Its scale and zero point are updated after the step."""
    x = lax.stop_gradient(x)
    seen = jnp.stack([lax.pmin(x.min(), mapped_axes), lax.pmax(x.max(), mapped_axes)])
    low, high = jnp.where(jnp.isfinite(seen), seen, 0)  # float16 may have overflowed
    ends = {"low": jnp.minimum(old["low"], low), "high": jnp.maximum(old["high"], high)}
    return old | ends | {"steps": old["steps"] + 1}


@functools.partial(jax.jit, static_argnums=3)  # so that all groups share a trace
def widen_quant(own: Range, old: Ends, new: Ends, dtype: str) -> Range:
    """The scale and zero point of `own`, widened in proportion as its extremes have widened.

    So those that covered the old extremes cover the new ones, and those that clipped outliers
    still clip them.
    """
    then, now = quant_for_range(*old, dtype), quant_for_range(*new, dtype)
    covered, ends = jnp.minimum(divide(own["scale"], then["scale"]), 1), jnp.iinfo(dtype)
    zero_point = own["zero_point"] + now["zero_point"] - then["zero_point"]
    wider = {
        "scale": short_scale(covered * now["scale"]),
        "zero_point": jnp.clip(zero_point, ends.min, ends.max),
    }
    has_grown = (new[0] < old[0]) | (new[1] > old[1])
    return {key: jnp.where(has_grown, value, own[key]) for key, value in wider.items()}
