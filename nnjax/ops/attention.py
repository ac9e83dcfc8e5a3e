"""Dot-product attention, and the token and position embeddings that feed it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.encoded import Weight, as_float32


def attention_weights(
    query: jax.Array,
    key: jax.Array,
    *,
    scale: float = 1.0,
    bias: jax.Array | None = None,
    key_mask: jax.Array | None = None,
    query_mask: jax.Array | None = None,
    causal: bool = False,
) -> jax.Array:
    """Score (..., steps, heads, units) twice, giving float32 (..., heads, queries, keys)."""
    visible = visible_keys(query, key, query_mask, key_mask, causal)
    return weights_of_visible(query, key, visible, scale, bias, may_see_none=key_mask is not None)


def weights_of_visible(
    query: jax.Array, key: jax.Array, visible: Any, scale: float, bias: Any, may_see_none: bool
) -> jax.Array:
    """The attention weights of the `visible` keys. A query that sees none has weights of zero."""
    scores = _scores(query, key, scale)
    scores = scores if bias is None else scores + bias.astype(scores.dtype)
    # A finite floor keeps a query that sees no key from giving NaN.
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))
    return jnp.where(visible, weights, 0) if may_see_none else weights


def attend(weights: jax.Array, value: jax.Array) -> jax.Array:
    """Sum the values by their attention weights, giving (..., queries, heads, units)."""
    sums = _einsum("...hqk,...khd->...qhd", weights.astype(value.dtype), value)
    return sums.astype(value.dtype)


def log_sum_exp(
    query: jax.Array,
    key: jax.Array,
    *,
    scale: float,
    key_mask: jax.Array | None,
    query_mask: jax.Array | None,
    causal: bool,
) -> jax.Array:
    """Return the logarithm of each softmax's divisor: (..., heads, queries)."""
    visible = visible_keys(query, key, query_mask, key_mask, causal)
    return jax.nn.logsumexp(jnp.where(visible, _scores(query, key, scale), -np.inf), -1)


def embed(indices: jax.Array, table: Weight) -> jax.Array:
    """Look up rows of `table`, in float32 so that gradients add up. A bad index gives NaN."""
    signed = indices.astype(jnp.float32)
    inside = (signed > -1) & (signed < table.shape[0])
    rows = jnp.where(inside, indices.astype(jnp.int32), table.shape[0])
    return jnp.take(as_float32(table), rows, axis=0, mode="fill", fill_value=np.nan)


def sinusoids(steps: int, width: int) -> np.ndarray:
    """Return position encodings, (steps, width): sines in even columns, cosines in odd ones."""
    angles = position_angles(np.arange(steps), width)
    return np.where(np.arange(width) % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


def position_angles(positions: np.ndarray, width: int) -> np.ndarray:
    """Return the angle of each position in each of `width` columns, in float64."""
    return positions[..., None] / 10000 ** (2 * (np.arange(width) // 2) / width)


def _scores(query: jax.Array, key: jax.Array, scale: float) -> jax.Array:
    return _einsum("...qhd,...khd->...hqk", query, key) * scale


def visible_keys(
    query: Any, key: Any, query_mask: Any, key_mask: Any, causal: bool, window: int | None = None
) -> Any:
    """Flag the keys that each query sees, in a shape that broadcasts to the scores."""
    seen: Any = np.ones((1,) * (query.ndim - 1), bool)
    if causal:
        ages = _steps(query, query_mask)[..., None] - _steps(key, key_mask)[..., None, :]
        seen = ages >= 0 if window is None else (ages >= 0) & (ages < window)
    return (seen if key_mask is None else seen & key_mask[..., None, :])[..., None, :, :]


def _steps(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Return the index that each step would have without padding: (..., steps)."""
    if mask is None:
        return lax.broadcast_to_rank(jnp.arange(x.shape[-3], dtype=jnp.int32), x.ndim - 2)
    return jnp.maximum(jnp.cumsum(mask, -1, dtype=jnp.int32) - 1, 0)


def _einsum(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    if jax.default_backend() == "cpu":  # which has no batched matmul in bfloat16
        a, b = as_float32(a), as_float32(b)
    return jnp.einsum(subscripts, a, b, preferred_element_type=as_float32(a).dtype)
