"""Dot-product attention."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.encoded import widened
from nnjax.ops.packing import positions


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
    """From (batch, steps, heads, units) twice to float32 (batch, heads, queries, keys)."""
    scores = _product("bqhd,bkhd->bhqk", query, key) * scale
    scores = scores if bias is None else scores + bias.astype(scores.dtype)
    seen: Any = np.ones((1, 1, 1), bool)
    if causal:
        seen = _steps(key, key_mask)[:, None, :] <= _steps(query, query_mask)[:, :, None]
    visible = seen[:, None] if key_mask is None else seen[:, None] & key_mask[:, None, None]
    # A finite floor keeps a query that sees no key from giving NaN.
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))
    return weights if key_mask is None else jnp.where(visible, weights, 0)


def attend(weights: jax.Array, value: jax.Array) -> jax.Array:
    """The weighted values, (batch, queries, heads, units)."""
    return _product("bhqk,bkhd->bqhd", weights.astype(value.dtype), value).astype(value.dtype)


def _steps(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    return jnp.arange(x.shape[1], dtype=jnp.int32)[None] if mask is None else positions(mask)


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    if jax.default_backend() == "cpu":  # which has no batched product in bfloat16
        a, b = widened(a), widened(b)
    return jnp.einsum(subscripts, a, b, preferred_element_type=widened(a).dtype)
