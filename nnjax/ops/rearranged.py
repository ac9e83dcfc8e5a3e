"""Following padded steps through reshapes and transposes, after which they lie on other axes."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.ops.masks import Masks, Rearranged, covers, is_rearranged, leading_masks, spread


def mask_of(real: jax.Array, shape: Sequence[int], run: int = 1, leading: Any = None) -> Masks:
    """The simplest mask for an array of `shape` that is real where `real` is."""
    if all(size == 1 for size in real.shape[1:]):
        return None
    axes = len(shape)
    while axes > 2 and (real.shape[axes - 1] == 1 or run % math.prod(shape[axes - 1 :]) == 0):
        axes -= 1
    if axes < len(shape):
        steps = real[..., *[0] * (len(shape) - axes)]
        if steps.shape == tuple(shape[:axes]):
            return steps
        leading = jnp.broadcast_to(steps, shape[:axes])
    return Rearranged(real, leading, tuple(shape[1:]), run)


def any_rearranged(masks: Masks) -> bool:
    return any(map(is_rearranged, jax.tree.leaves(masks, is_rearranged)))


def exact_masks(masks: Masks) -> Masks:
    """The masks as plain booleans, over all of an array's axes where that is needed."""

    def exact(mask: Any) -> jax.Array:
        if not is_rearranged(mask):
            return mask
        if mask.real.shape[-1] == 1 and mask.leading is not None:
            return mask.leading
        return jnp.broadcast_to(mask.real, (len(mask.real), *mask.shape))

    return jax.tree.map(exact, masks, is_leaf=is_rearranged)


def real_values(x: Any, mask: Any) -> jax.Array | None:
    """Booleans that broadcast to `x`, or None if the mask does not belong to it."""
    if is_rearranged(mask) and mask.shape == x.shape[1:]:
        return mask.real
    mask = leading_masks(mask)
    return spread(mask, x) if hasattr(mask, "ndim") and covers(mask, x) else None


def reshaped_mask(x: Any, mask: Any, shape: Sequence[int]) -> Masks:
    if (real := real_values(x, mask)) is None:
        return None
    varying = max((axis for axis, size in enumerate(real.shape) if size > 1), default=0)
    run = max(math.prod(x.shape[varying + 1 :]), mask.run if is_rearranged(mask) else 1)
    return mask_of(jnp.broadcast_to(real, x.shape).reshape(shape), shape, run)


def transposed_mask(x: Any, mask: Any, order: Sequence[int]) -> Masks:
    real = real_values(x, mask)
    return None if real is None else mask_of(real.transpose(order), [x.shape[i] for i in order])


def joint_mask(y: Any, inputs: Sequence[Any], masks: Sequence[Any], leading: Any) -> Masks:
    """The mask of `y`, whose values are real where those at the same place in all inputs are."""
    reals = [real for real in map(real_values, inputs, masks) if real is not None]
    if not reals or not all(_broadcasts(real.shape, y.shape) for real in reals):
        return leading
    is_alike = len(reals) == 1 and all(x.shape == y.shape for x in inputs)
    run = max(getattr(mask, "run", 1) for mask in masks) if is_alike else 1
    return mask_of(functools.reduce(operator.and_, reals), y.shape, run, leading)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) == len(to) and all(n in (1, m) for n, m in zip(shape, to, strict=True))
