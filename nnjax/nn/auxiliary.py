"""Auxiliary losses, which layers return inside their state so that no signature has to change.

A loss is one number, or one for each example. It passes through `vmap` and `jax.checkpoint` as any
state does, and the training step takes it out again.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.ops.masks import covers
from nnjax.ops.reductions import reduce

_KEY = "/loss"  # no layer can have this name


def with_auxiliary_loss(state: dict[str, Any], loss: jax.Array | None) -> dict[str, Any]:
    """Add `loss` to any that the state already carries."""
    if loss is None:
        return state
    return {**state, _KEY: state[_KEY] + loss if _KEY in state else loss}


def split_auxiliary_loss(state: Any) -> tuple[Any, jax.Array | None]:
    """Return a state without its auxiliary losses, and their sum if it has any."""
    losses = []

    def carries(node: Any) -> bool:
        return isinstance(node, dict) and _KEY in node

    def without_losses(node: Any) -> Any:
        if carries(node):
            losses.append(node[_KEY])
            node = {name: value for name, value in node.items() if name != _KEY}
        return jax.tree.map(lambda x: without_losses(x) if carries(x) else x, node, is_leaf=carries)

    rest = without_losses(state)
    return (rest, functools.reduce(jnp.add, losses)) if losses else (state, None)


def mean_by_example(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Average each example's values in float32, without its padded steps. A scalar stays one."""
    mask = mask if mask is not None and covers(mask, values) else None
    means = reduce(values, "mean", tuple(range(1, values.ndim)), mask)
    return means.reshape(values.shape[:1])
