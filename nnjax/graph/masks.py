"""The mask of each tensor as a function of one sequence's length, which an exported file takes.

With the real steps first, a longer sequence only adds real values. So each value has a threshold,
and is real if the length exceeds it. The thresholds come from running the layers' own mask rules
on every length, which covers users' layers too.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import NnjaxError, any_batch
from nnjax.nn.layer import Context, Layer, masks_after, traits, with_masks
from nnjax.nn.layers.audio import LogMel
from nnjax.nn.model import Model
from nnjax.nn.traversal import Place, propagate, propagate_with_masks
from nnjax.ops.masks import (
    Masks,
    are_several,
    as_input_mask,
    input_masks,
    is_sequence,
    leading_masks,
    real_values,
)
from nnjax.patterns import KeyPath, subtree

_LENGTHS_AT_ONCE, _VALUES_AT_ONCE = 256, 2**24


class LengthMask(NamedTuple):
    """The thresholds of a tensor's values, in int32 arrays of its rank that broadcast to it.

    Attributes:
        real: Those of its exact mask.
        leading: Those of its mask over leading axes, which `ctx.mask` holds, if it has one.
    """

    real: np.ndarray
    leading: np.ndarray | None

    @property
    def is_leading(self) -> bool:
        """Whether every layer knows its padding as such. Otherwise some take it for values."""
        return self.leading is not None and bool((self.leading == self.real).all())

    def exact(self, shape: tuple[int, ...]) -> np.ndarray:
        """The thresholds in the shape of the mask that `exact_masks` gives for such a tensor."""
        if self.real.shape[-1] == 1 and self.leading is not None:
            return self.leading
        return np.broadcast_to(self.real, shape)

    def in_steps(self, shape: tuple[int, ...], axis: int) -> "LengthMask | None":
        """The mask inside a TimeDistributed over `axis`, whose steps are folded into the batch."""
        if self.leading is None:
            return None
        moved = np.moveaxis(self.leading, axis, 1)
        if math.prod(moved.shape[2:]) == 1:
            return None
        steps = np.broadcast_to(moved, (shape[0], shape[axis], *moved.shape[2:]))
        folded = steps.reshape(-1, *moved.shape[2:])
        return LengthMask(folded, folded)


EachMask = tuple[LengthMask | None, ...]


class LengthMasks(NamedTuple):
    """The masks of a model's inputs and outputs, and by path those of each op's."""

    inputs: EachMask
    outputs: EachMask
    ops: dict[KeyPath, tuple[EachMask, EachMask]]


def longest_length(model: Model) -> int:
    """The number of time steps that the model was built for."""
    arrays = model.example.arrays
    sequence = next(x for x in arrays if is_sequence(x, arrays))
    if sequence.ndim < 2:
        raise NnjaxError(
            f"it takes lengths, but its input {any_batch(sequence.shape)} has no time."
        )
    return sequence.shape[1]


def length_masks(model: Model) -> LengthMasks:
    """Find all thresholds. It raises wherever the model would, if it were given lengths."""
    steps, size = longest_length(model), max(x.size for x in model.example.arrays)
    framing = _framing(model)
    # Sound has very many lengths, and only those that complete a frame change a later mask.
    ends = (range(layer.window, steps + 1, layer.hop) for layer in framing.values() if layer)
    tried = np.array(sorted({0}.union(*ends)) if framing else range(steps + 1), np.int32)
    rows = max(1, min(len(tried), _LENGTHS_AT_ONCE, _VALUES_AT_ONCE // size))
    count_padded, totals = jax.jit(_count_padded), None
    for start in range(0, len(tried), rows):
        ranks = np.arange(start, start + rows, dtype=np.int32)
        found = count_padded(model, tried.take(ranks, mode="clip"), ranks, len(tried))
        part = jax.tree.map(np.int64, jax.device_get(found))
        totals = part if totals is None else jax.tree.map(np.add, totals, part)
    limits = np.append(tried, steps + 1)
    masks = jax.tree.map(lambda own: (limits[_counts(own)] - 1).astype(np.int32), totals)
    return _by_sample(masks, framing) if framing else masks


def _framing(model: Model) -> dict[KeyPath, Any]:
    """Each `LogMel` that reads the inputs, and None for each identity before one.

    It is empty if anything else reads them.
    """
    found: dict[KeyPath, Any] = {}

    def visit(place: Place, layer: Layer, inputs: tuple[Any, ...], _: Any) -> Any:
        if not jax.tree.leaves(inputs):
            return None
        found[place.path] = None if traits(layer).is_identity else layer
        return inputs[0] if traits(layer).is_identity else None

    outputs = propagate(model.network, model.example.symbols(), visit)
    is_framed = all(layer is None or type(layer) is LogMel for layer in found.values())
    return found if is_framed and not jax.tree.leaves(outputs) else {}


def _by_sample(masks: LengthMasks, framing: dict[KeyPath, Any]) -> LengthMasks:
    """Give the sound itself its own thresholds, in place of those of its frames."""

    def counted(each: EachMask) -> EachMask:
        return jax.tree.map(lambda x: np.arange(x.size, dtype=np.int32).reshape(x.shape), each)

    ops = dict(masks.ops)
    for path, layer in framing.items():
        inputs, outputs = ops[path]
        ops[path] = counted(inputs), outputs if layer else counted(outputs)
    return LengthMasks(counted(masks.inputs), masks.outputs, ops)


def _count_padded(model: Model, lengths: jax.Array, ranks: jax.Array, count: int) -> LengthMasks:
    """For each value: at how many of these lengths it is padding, and the sum of their ranks."""
    ops = {}

    def counted(real: jax.Array | None) -> jax.Array | None:
        if real is None:
            return None
        own = ranks.reshape(-1, *[1] * (real.ndim - 1))
        is_padded = ~real & (own < count)
        return jnp.stack([(is_padded * n).sum(0, jnp.int32, keepdims=True) for n in (1, own)])

    def each(tree: Any, masks: Masks) -> tuple[Any, ...]:
        if are_several(masks) and are_several(tree):
            keys = sorted(tree) if isinstance(tree, dict) else range(len(tree))
            return tuple(own for key in keys for own in each(tree[key], masks[key]))
        found = (
            (counted(real_values(x, masks)), counted(real_values(x, leading_masks(masks))))
            for x in jax.tree.leaves(tree)
        )
        return tuple(None if pair[0] is None else LengthMask(*pair) for pair in found)  # type: ignore[arg-type]

    def visit(place: Place, layer: Layer, inputs: tuple[Any, ...], masks: Masks) -> Any:
        own = subtree(model.params, place.owner), subtree(model.state, place.owner)
        y, _ = layer.apply(*own, *inputs, ctx=with_masks(Context(_only_shapes=True), masks))
        ops[place.path] = each(inputs, masks), each(y, masks_after(layer, masks, inputs, y))
        return y

    inputs = jax.tree.map(lambda x: jnp.repeat(x, len(lengths), 0), model.example.zeros())
    masks = input_masks(inputs, as_input_mask(lengths, inputs))
    outputs = propagate_with_masks(model.network, inputs, visit, masks)
    return LengthMasks(each(inputs, masks), each(*outputs), ops)


def _counts(totals: np.ndarray) -> np.ndarray:
    count, total = totals
    if (total != count * (count - 1) // 2).any():
        raise NnjaxError(
            "a layer's output_mask makes a step padding in a longer sequence that is real in a "
            "shorter one, which a file cannot follow. Keep each sequence's real steps first."
        )
    return count
