"""Random keys from what users give as a seed or a key."""

from typing import Any

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, require_integer


def as_key(seed: Any, name: str) -> jax.Array:
    """A typed random key, from a key of either style or a whole number."""
    if hasattr(seed, "dtype") and hasattr(seed, "shape"):
        if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.shape:
            return seed
        if (seed.dtype, seed.shape) == (jnp.uint32, (2,)):
            return jax.random.wrap_key_data(seed)
        if seed.shape or not jnp.issubdtype(seed.dtype, jnp.integer):
            raise NnjaxError(
                f"{name} is {seed.dtype} of shape {seed.shape}. Give one whole number or one "
                "random key; for several, use jax.vmap."
            )
        if isinstance(seed, jax.core.Tracer):
            return jax.random.key(seed)
        seed = int(seed)
    require_integer(name, seed, least=0, most=2**32 - 1)
    return jax.random.key(seed)
