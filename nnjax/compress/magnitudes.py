"""Which weights to keep: those in the blocks of greatest magnitude."""

from typing import Any

import jax
import jax.numpy as jnp

from nnjax.formats.prepared import Form

# Units by inputs. None is all of a unit's inputs.
BLOCKS: dict[str, tuple[int, int | None]] = {
    "weights": (1, 1),
    "16x1": (16, 1),
    "1x4": (1, 4),
    "units": (1, None),
}


def block_of(structure: str, form: Form) -> tuple[int, int]:
    height, width = BLOCKS[structure]
    form.require_multiples(height, width or 1)
    return height, width or form.width


def kept(values: jax.Array, form: Form, structure: str, sparsity: Any) -> jax.Array:
    """Booleans shaped like `values`. At least one block stays, and of equal ones the later."""
    height, width = block_of(structure, form)
    blocks = form.to_matrix(values).reshape(form.units // height, height, -1, width)
    sizes = jnp.abs(blocks).sum((1, 3), keepdims=True)
    dropped = jnp.minimum(jnp.round(sparsity * sizes.size), sizes.size - 1)
    order = jnp.argsort(sizes.ravel())
    stays = jnp.zeros(sizes.size, bool).at[order].set(jnp.arange(sizes.size) >= dropped)
    stays = jnp.broadcast_to(stays.reshape(sizes.shape), blocks.shape)
    return form.from_matrix(stays.reshape(form.units, form.width))
