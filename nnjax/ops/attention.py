"""Dot-product attention, and the two ways to tell it what and where a token is."""

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.encoded import Weight, widened


def attention_weights(
    query: jax.Array,
    key: jax.Array,
    *,
    scale: float = 1.0,
    bias: jax.Array | None = None,
    key_mask: jax.Array | None = None,
    causal: bool = False,
) -> jax.Array:
    """From (batch, steps, heads, units) twice to float32 (batch, heads, queries, keys)."""
    scores = _product("bqhd,bkhd->bhqk", query, key) * scale
    scores = scores if bias is None else scores + bias.astype(scores.dtype)
    seen = jnp.tri(query.shape[1], key.shape[1], dtype=bool) if causal else np.ones((1, 1), bool)
    visible = seen[None, None] if key_mask is None else seen[None, None] & key_mask[:, None, None]
    # A finite floor keeps a query that sees no key from giving NaN.
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))
    return weights if key_mask is None else jnp.where(visible, weights, 0)


def attend(weights: jax.Array, value: jax.Array) -> jax.Array:
    """The weighted values, (batch, queries, heads, units)."""
    return _product("bhqk,bkhd->bqhd", weights.astype(value.dtype), value).astype(value.dtype)


def embed(indices: jax.Array, table: Weight) -> jax.Array:
    """Rows of `table` in float32, in which their gradients add up. NaN for an index outside it."""
    inside = (indices > -1) & (indices.astype(jnp.float32) < table.shape[0])
    rows = jnp.where(inside, indices.astype(jnp.int32), table.shape[0])
    return jnp.take(widened(table), rows, axis=0, mode="fill", fill_value=np.nan)


def sinusoids(steps: int, width: int) -> np.ndarray:
    """(steps, width): sines in the even columns, and their cosines in the odd ones."""
    j = np.arange(width)
    angles = np.arange(steps)[:, None] / 10000 ** (2 * (j // 2) / width)
    return np.where(j % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    if jax.default_backend() == "cpu":  # which has no batched product in bfloat16
        a, b = widened(a), widened(b)
    return jnp.einsum(subscripts, a, b, preferred_element_type=widened(a).dtype)
