"""Masks: booleans over the leading axes of an array, true where a step is real."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import NnjaxError

# None, one mask for all arrays, or a tuple or dict that has one of these for each.
Masks = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rearranged:
    """The mask of an array whose real values cannot be told by its leading axes alone.

    Attributes:
        real: Booleans of the array's rank, with size 1 along axes that make no difference.
        leading: The ordinary mask for layers that know no other, if there is one.
        shape: That of one example of the array.
        run: So many consecutive values, in row-major order, are all real or all padding.
    """

    real: jax.Array
    leading: jax.Array | None
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    run: int = dataclasses.field(default=1, metadata={"static": True})


def as_mask(mask: Any, shape: tuple[int, ...], *, time_axis: int = 1) -> Any:
    """Check booleans or lengths against an input of `shape`, and give booleans.

    Booleans cover the input's leading axes, at least as far as the time axis. Lengths give
    each example's number of real steps. NumPy in gives NumPy out.
    """
    mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    rank = max(time_axis + 1, 2)
    if len(shape) < rank:
        raise NnjaxError(
            f"a mask needs an input of shape (batch, time, ...), but the input has shape {shape} "
            f"and the mask {mask.shape}. Without a time axis, leave the mask out."
        )
    if mask.ndim == 1 and mask.dtype != bool:
        return _from_lengths(mask, shape, time_axis)
    if mask.ndim < rank or mask.shape != shape[: mask.ndim]:
        raise NnjaxError(
            f"the mask has shape {mask.shape}, but the input has shape {shape}. "
            f"Give booleans of shape {shape[:rank]}, or one length for each example."
        )
    if mask.dtype != bool and not isinstance(mask, jax.core.Tracer):
        odd = np.asarray(mask)[np.asarray((mask != 0) & (mask != 1))]
        if odd.size:
            raise NnjaxError(
                f"the mask holds {odd[0]}. A mask holds only true and false, or 1 and 0."
            )
    return mask.astype(bool)


def _from_lengths(lengths: Any, shape: tuple[int, ...], time_axis: int) -> Any:
    batch_axis = 1 if time_axis == 0 else 0
    examples, steps = shape[batch_axis], shape[time_axis]
    if lengths.shape != (examples,):
        raise NnjaxError(
            f"the lengths have shape {lengths.shape}, but the input has shape {shape}. "
            f"Give one length for each example: ({examples},)."
        )
    if not isinstance(lengths, jax.core.Tracer):
        known = np.asarray(lengths)
        wrong = np.flatnonzero(~np.isin(known, np.arange(steps + 1)))
        if wrong.size:
            raise NnjaxError(
                f"lengths[{wrong[0]}] is {known[wrong[0]]}, but the input of shape {shape} has "
                f"{steps} steps. Lengths must be whole numbers from 0 to {steps}."
            )
    xp = lengths.__array_namespace__()
    mask = xp.arange(steps)[None, :] < lengths.astype(xp.int32)[:, None]
    if time_axis == 0:
        return mask.T
    return xp.broadcast_to(xp.expand_dims(mask, tuple(range(1, time_axis))), shape[: time_axis + 1])


def covers(mask: Any, array: Any) -> bool:
    return tuple(array.shape[: mask.ndim]) == tuple(mask.shape)


def spread(mask: Any, array: Any) -> Any:
    """The mask with an axis of size 1 for each further axis of `array`."""
    return mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))


def are_several(masks: Masks) -> bool:
    return isinstance(masks, tuple | dict)


def is_rearranged(mask: Any) -> bool:
    return isinstance(mask, Rearranged)


def leading_masks(masks: Masks) -> Masks:
    """The masks as a layer sees them in `ctx.mask`."""
    return jax.tree.map(
        lambda mask: mask.leading if is_rearranged(mask) else mask, masks, is_leaf=is_rearranged
    )


def map_masks(function: Callable[..., Any], masks: Masks, *trees: Any) -> Any:
    return jax.tree.map(function, masks, *trees, is_leaf=lambda node: node is None)


def first_mask(masks: Masks) -> Masks:
    """That of the first input, for a layer whose output has that input's steps."""
    return masks[0] if are_several(masks) else masks


def common_mask(masks: Masks) -> Any:
    """Real where all are. A mask of another shape than the first has no say."""
    first, *rest = jax.tree.leaves(masks) or [None]
    alike = [mask for mask in rest if mask is not first and mask.shape == first.shape]
    return functools.reduce(operator.and_, alike, first)


def zero_padding(tree: Any, mask: Masks) -> Any:
    """Zero the padded steps of each array that the mask covers. NaN there goes too."""
    if (mask := leading_masks(mask)) is None:
        return tree
    if are_several(mask):
        return map_masks(lambda own, part: zero_padding(part, own), mask, tree)
    return jax.tree.map(
        lambda x: jnp.where(spread(mask, x), x, jnp.zeros((), x.dtype)) if covers(mask, x) else x,
        tree,
    )


def as_input_mask(mask: Any, inputs: Any) -> Any:
    """`as_mask` for a model's inputs, checked against each that `is_sequence`."""
    return [as_mask(mask, x.shape) for x in jax.tree.leaves(inputs) if is_sequence(x, inputs)].pop()


def is_sequence(x: Any, inputs: Any) -> bool:
    """Those with the most axes are, and so are indices of shape (batch, time).

    Floats of that shape are features of the whole example, unless no input has more axes.
    """
    lead = max(jax.tree.leaves(inputs), key=lambda leaf: (leaf.ndim, _are_indices(leaf)))
    if _are_indices(lead) or _are_indices(x):
        return x.shape == lead.shape[:2]
    return x.ndim == lead.ndim


def _are_indices(x: Any) -> bool:
    return x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.integer)


def input_masks(inputs: tuple[Any, ...], mask: Any) -> Masks:
    """Only sequences get the mask, even if another input is as wide as they are long."""
    if mask is None or all(is_sequence(x, inputs) for x in jax.tree.leaves(inputs)):
        return mask
    return jax.tree.map(lambda x: mask if is_sequence(x, inputs) else None, inputs)


def zero_input_padding(inputs: tuple[Any, ...], mask: jax.Array | None) -> Any:
    return zero_padding(inputs, input_masks(inputs, mask))
