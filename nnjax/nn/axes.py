"""Layers that join, cut or reorder axes. Axis 0 is the batch."""

import dataclasses
import functools
import itertools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, listing, require_integer
from nnjax.formats.encoded import is_float
from nnjax.limits import require_count
from nnjax.nn.arguments import axes_of, checked_sizes, require_one_axis, require_traceable, settle
from nnjax.nn.layer import Context, Layer, Params, State
from nnjax.ops import packing
from nnjax.ops.masks import Masks, first_mask, is_rearranged, zero_padding
from nnjax.ops.rearranged import transposed_mask

_MOST = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AlongAxis(Layer):
    axis: int = -1

    _only_moves_values: ClassVar[bool] = True
    _keeps_positions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_one_axis(self.axis)

    def _axis(self, x: jax.Array, ctx: Context) -> int:
        (axis,) = axes_of(x, self.axis)
        require_traceable(self.axis, x, ctx)
        return axis

    def _is_masked(self, mask: Any) -> bool:
        return mask is not None and 0 < self.axis < mask.ndim

    def _part(self, x: jax.Array, axis: int, part: slice, mask: Any) -> jax.Array:
        """Along a masked axis, `part` counts each sequence's real steps."""
        cut = functools.partial(_cut, axis=axis, part=part)
        if not self._is_masked(mask):
            return cut(x)
        after = self._mask_of_part(mask, part)
        return packing.on_packed(lambda x, _: cut(x), x, mask, [axis], cut, after)

    def _mask_of_part(self, mask: jax.Array, part: slice) -> jax.Array:
        cut = functools.partial(_cut, axis=self.axis, part=part)
        return packing.resized_mask(mask, [self.axis], cut)


def _cut(x: jax.Array, axis: int, part: slice) -> jax.Array:
    return x[(slice(None),) * axis + (part,)]


@dataclasses.dataclass(frozen=True)
class Concatenate(_AlongAxis):
    """Join inputs along an axis.

    Attributes:
        axis: It may not be a masked one.
    """

    def apply(
        self, params: Params, state: State, x: jax.Array, *more: jax.Array, ctx: Context
    ) -> tuple[jax.Array, State]:
        axis, inputs = self._axis(x, ctx), (x, *more)
        if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}) > 1:
            raise NnjaxError(
                f"the inputs have shapes {listing(any_batch(x.shape) for x in inputs)}. "
                f"They may differ only along axis {axis}."
            )
        if self._is_masked(ctx.mask):
            raise NnjaxError(
                f"joining along axis {axis} would leave padded steps between real ones. "
                "Join the features, or join the sequences before they are padded."
            )
        if len({x.dtype for x in inputs}) > 1:
            floats = [x.dtype for x in inputs if is_float(x)]
            dtype = (ctx.precision or jnp.float32) if floats else jnp.int32
            inputs = tuple(x.astype(dtype) for x in inputs)
        return jnp.concatenate(inputs, axis), state


@dataclasses.dataclass(frozen=True)
class Split(_AlongAxis):
    """Cut `axis` into a tuple of outputs.

    Attributes:
        axis: The one to cut. Axis 0 is the batch.
        parts: A number of equal parts, or the size of each.
    """

    parts: int | tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, parts=checked_sizes("parts", self.parts))
        require_count(len(self.parts) if isinstance(self.parts, tuple) else self.parts, "parts")

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[tuple[jax.Array, ...], State]:
        axis = self._axis(x, ctx)
        sizes = self._sizes(x, axis)
        if not self._is_masked(ctx.mask):
            return tuple(jax.lax.split(x, sizes, axis)), state
        return tuple(self._part(x, axis, part, ctx.mask) for part in _slices(sizes)), state

    def output_mask(self, mask: jax.Array) -> Masks:
        if not self._is_masked(mask):
            return mask
        parts = _slices(self._sizes(mask, self.axis))
        return tuple(self._mask_of_part(mask, part) for part in parts)

    def _sizes(self, x: jax.Array, axis: int) -> tuple[int, ...]:
        length, parts = x.shape[axis], self.parts
        if length % parts if isinstance(parts, int) else sum(parts) != length:
            raise NnjaxError(
                f"axis {axis} of {any_batch(x.shape)} cannot be cut into parts = {parts}. "
                f"Give a number that divides {length}, or sizes that add up to it."
            )
        return (length // parts,) * parts if isinstance(parts, int) else parts


def _slices(sizes: tuple[int, ...]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@dataclasses.dataclass(frozen=True)
class Slice(_AlongAxis):
    """`x[start:stop]` along `axis`. As in Python, negative positions count from the end.

    Attributes:
        start: The first position that is kept.
        stop: The first that is not. The default is the end.
    """

    start: int = 0
    stop: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("start", self.start, least=-_MOST)
        require_integer("stop", 0 if self.stop is None else self.stop, least=-_MOST)

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        axis = self._axis(x, ctx)
        if self._is_masked(ctx.mask) and min(self.start, self.stop or 0) < 0:
            raise NnjaxError(
                f"start {self.start} and stop {self.stop} count from the end of axis {axis}, where "
                "the padding is. Count from the front, or for the last real step use a recurrent "
                "layer without return_sequences."
            )
        part, size = slice(self.start, self.stop), x.shape[axis]
        if not range(size)[part] or max(abs(self.start), abs(self.stop or 0)) > size:
            raise NnjaxError(
                f"start {self.start} and stop {self.stop} select nothing, or reach beyond axis "
                f"{axis} of {any_batch(x.shape)}. Keep them within its {x.shape[axis]} entries."
            )
        return self._part(x, axis, part, ctx.mask), state

    def output_mask(self, mask: jax.Array) -> jax.Array:
        part = slice(self.start, self.stop)
        return self._mask_of_part(mask, part) if self._is_masked(mask) else mask


@dataclasses.dataclass(frozen=True)
class Permute(Layer):
    """Reorder axes: output axis i + 1 is input axis `order[i]`.

    Padded steps become zeros, and remain masked wherever they come to lie.

    Attributes:
        order: The axes from 1 on, in their new order.
    """

    order: tuple[int, ...]

    _only_moves_values: ClassVar[bool] = True

    def __post_init__(self) -> None:
        order = checked_sizes("order", self.order)
        if isinstance(order, int) or sorted(order) != list(range(1, len(order) + 1)):
            raise NnjaxError(f"order is {order!r}. List each axis from 1 on once, as in [2, 1].")
        settle(self, order=order)

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        if x.ndim != len(self.order) + 1:
            raise NnjaxError(
                f"order is {list(self.order)}, but the input has shape {any_batch(x.shape)}. "
                f"List its {x.ndim - 1} axes after the batch."
            )
        return zero_padding(x, ctx.mask).transpose(0, *self.order), state

    def output_mask(self, mask: jax.Array) -> jax.Array | None:
        return mask if self.order[: mask.ndim - 1] == tuple(range(1, mask.ndim)) else None

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        mask = first_mask(masks)
        if not is_rearranged(mask) and self.output_mask(mask) is not None:
            return mask
        return transposed_mask(inputs[0], mask, (0, *self.order))
