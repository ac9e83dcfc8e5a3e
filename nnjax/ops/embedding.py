"""The two ways to tell a network what and where a token is."""

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.encoded import Weight, widened


def embed(indices: jax.Array, table: Weight) -> jax.Array:
    """Rows of `table` in float32, in which their gradients add up. NaN for an index outside it."""
    signed = indices.astype(jnp.float32)
    inside = (signed > -1) & (signed < table.shape[0])
    rows = jnp.where(inside, indices.astype(jnp.int32), table.shape[0])
    return jnp.take(widened(table), rows, axis=0, mode="fill", fill_value=np.nan)


def sinusoids(steps: int, width: int) -> np.ndarray:
    """(steps, width): sines in the even columns, and their cosines in the odd ones."""
    j = np.arange(width)
    angles = np.arange(steps)[:, None] / 10000 ** (2 * (j // 2) / width)
    return np.where(j % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
