"""Layers that reshape, reorder, join, cut or pad. Axis 0 is the batch."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, listing, require_choice, require_integer
from nnjax.formats.encoded import is_float
from nnjax.limits import require_count
from nnjax.nn.layer import ADDED_LATER, Context, Layer, OutputAndState, Params, State
from nnjax.nn.layers.arguments import (
    normalize_axes,
    require_mask_can_follow,
    require_one_axis,
    set_fields,
    validate_padding,
    validate_sizes,
)
from nnjax.nn.traits import Traits
from nnjax.ops import packing, windows
from nnjax.ops.flatten import ORDERS
from nnjax.ops.masks import (
    Masks,
    covers,
    first_mask,
    is_rearranged,
    reshaped_mask,
    transposed_mask,
    zero_padding,
)

_MAX_INDEX = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Flatten(Layer):
    """Take (batch, ...) to (batch, n). Padded steps become zeros, and remain masked.

    Attributes:
        order: `hwc` is row-major, as in .tflite and .circle files. `chw` moves the last axis, the
            channels, to the front first, as PyTorch and Arm's Compute Library have it.
    """

    _: dataclasses.KW_ONLY
    order: str = "hwc"

    def __post_init__(self) -> None:
        require_choice("order", self.order, ORDERS)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        x = jnp.transpose(zero_padding(x, ctx.mask), self._axes(x))
        return x.reshape(x.shape[0], math.prod(x.shape[1:])), state

    def output_mask(self, mask: jax.Array) -> None:
        return None

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        (x,), mask = inputs, first_mask(masks)
        if self.order == "chw":
            x, mask = jnp.transpose(x, self._axes(x)), transposed_mask(x, mask, self._axes(x))
        return reshaped_mask(x, mask, output.shape)

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        """The input's axes in the order in which they are flattened."""
        moves = self.order == "chw" and x.ndim > 2
        return (0, x.ndim - 1, *range(1, x.ndim - 1)) if moves else tuple(range(x.ndim))

    def _traits(self) -> Traits:
        return Traits(is_reshape=True, moves_values=True, keeps_range=True, acts_by_channel=True)


@dataclasses.dataclass(frozen=True)
class Reshape(Layer):
    """Give each example a new shape.

    Padded steps become zeros, and remain masked wherever they come to lie.

    Attributes:
        shape: Without the batch axis. One size may be -1, for whatever is left.
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        sizes = tuple(self.shape) if isinstance(self.shape, list | tuple) else (None,)
        valid = all(hasattr(n, "__index__") and (n == -1 or n > 0) for n in sizes)
        if not valid or sizes.count(-1) > 1:
            raise NnjaxError(
                f"shape must be a list of positive sizes, with at most one -1; got {self.shape!r}."
            )
        set_fields(self, shape=tuple(map(int, self.shape)))

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        size, known = math.prod(x.shape[1:]), abs(math.prod(self.shape))
        shape = (x.shape[0], *(size // known if n == -1 else n for n in self.shape))
        if math.prod(shape[1:]) != size:
            raise NnjaxError(
                f"cannot reshape {any_batch(x.shape)} to {list(self.shape)}: each example holds "
                f"{size} values. Give sizes whose product is {size}, without the batch axis."
            )
        y = zero_padding(x, ctx.mask).reshape(shape)
        follows_time = ctx.mask is not None and self.output_mask(ctx.mask) is not None
        if follows_time and is_rearranged(self._masks_after(ctx.mask, (x,), y)):
            raise NnjaxError(
                f"reshaping {any_batch(x.shape)} to {any_batch(shape)} mixes real and padded "
                "steps. Keep the time axis, or write the new shape without -1."
            )
        return y, state

    def output_mask(self, mask: jax.Array) -> jax.Array | None:
        masked = mask.shape[1:]
        follows_time = self.shape[:1] == (-1,) and len(self.shape) > len(masked)
        start = (masked[0], *self.shape[1:]) if follows_time else self.shape
        return mask if start[: len(masked)] == masked else None

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        mask = first_mask(masks)
        stays = not is_rearranged(mask) and self.output_mask(mask) is not None
        if stays and covers(mask, output):
            return mask
        return reshaped_mask(inputs[0], mask, output.shape)

    def _traits(self) -> Traits:
        return Traits(is_reshape=True, moves_values=True, keeps_range=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AlongAxis(Layer):
    axis: int = -1

    def __post_init__(self) -> None:
        require_one_axis(self.axis)

    def _axis(self, x: jax.Array, ctx: Context) -> int:
        (axis,) = normalize_axes(x, self.axis)
        require_mask_can_follow(self.axis, x, ctx)
        return axis

    def _is_masked(self, mask: Any) -> bool:
        return mask is not None and 0 < self.axis < mask.ndim

    def _part(self, x: jax.Array, axis: int, part: slice, mask: Any) -> jax.Array:
        """Slice an axis. Along a masked axis, `part` counts each sequence's real steps."""
        cut = functools.partial(_cut, axis=axis, part=part)
        if not self._is_masked(mask):
            return cut(x)
        after = self._mask_of_part(mask, part)
        return packing.apply_packed(lambda x, _: cut(x), x, mask, [axis], cut, after)

    def _mask_of_part(self, mask: jax.Array, part: slice) -> jax.Array:
        cut = functools.partial(_cut, axis=self.axis, part=part)
        return packing.resized_mask(mask, [self.axis], cut)

    def _traits(self) -> Traits:
        return Traits(
            moves_values=True, keeps_range=not isinstance(self, Concatenate), keeps_positions=True
        )


def _cut(x: jax.Array, axis: int, part: slice) -> jax.Array:
    return x[(slice(None),) * axis + (part,)]


@dataclasses.dataclass(frozen=True)
class Concatenate(_AlongAxis):
    """Join inputs along an axis.

    Attributes:
        axis: The axis to join. It cannot be one with padded steps.
    """

    def apply(
        self, params: Params, state: State, x: jax.Array, *more: jax.Array, ctx: Context
    ) -> OutputAndState:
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
        axis: The axis to cut. Axis 0 is the batch.
        parts: A number of equal parts, or the size of each.
    """

    parts: int | tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, parts=validate_sizes("parts", self.parts))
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
    """Take `x[start:stop:step]` along `axis`. As in Python, negative positions count from the end.

    Attributes:
        start: The first position that is kept.
        stop: The first position that is not kept. The default is the end.
        step: The distance between the kept positions. `Slice(-1, step=-1)` reverses an axis.
    """

    start: int = 0
    stop: int | None = None
    step: int = dataclasses.field(default=1, kw_only=True, metadata={ADDED_LATER: True})

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("start", self.start, least=-_MAX_INDEX)
        require_integer("stop", 0 if self.stop is None else self.stop, least=-_MAX_INDEX)
        require_integer("step", self.step, least=-_MAX_INDEX)
        if not self.step:
            raise NnjaxError("step is 0. Give 1 to keep every position, or -1 to go backwards.")

    @property
    def part(self) -> slice:
        return slice(self.start, self.stop, self.step)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        axis = self._axis(x, ctx)
        if self._is_masked(ctx.mask) and min(self.start, self.stop or 0, self.step) < 0:
            raise NnjaxError(
                f"start {self.start} and stop {self.stop} count from the end of axis {axis}, where "
                "the padding is. Count from the front, or for the last real step use a recurrent "
                "layer without return_sequences."
            )
        part, size = self.part, x.shape[axis]
        if not range(size)[part] or max(abs(self.start), abs(self.stop or 0)) > size:
            raise NnjaxError(
                f"start {self.start} and stop {self.stop} select nothing, or reach beyond axis "
                f"{axis} of {any_batch(x.shape)}. Keep them within its {x.shape[axis]} entries."
            )
        return self._part(x, axis, part, ctx.mask), state

    def output_mask(self, mask: jax.Array) -> jax.Array:
        return self._mask_of_part(mask, self.part) if self._is_masked(mask) else mask

    def _traits(self) -> Traits:
        return super()._traits()._replace(keeps_positions=self.step > 0)


@dataclasses.dataclass(frozen=True)
class Permute(Layer):
    """Reorder axes: output axis i + 1 is input axis `order[i]`.

    Padded steps become zeros, and remain masked wherever they come to lie.

    Attributes:
        order: The axes from 1 on, in their new order.
    """

    order: tuple[int, ...]

    def __post_init__(self) -> None:
        order = validate_sizes("order", self.order)
        if isinstance(order, int) or sorted(order) != list(range(1, len(order) + 1)):
            raise NnjaxError(f"order is {order!r}. List each axis from 1 on once, as in [2, 1].")
        set_fields(self, order=order)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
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

    def _traits(self) -> Traits:
        return Traits(moves_values=True, keeps_range=True)


@dataclasses.dataclass(frozen=True)
class Pad(Layer):
    """Add zeros before and after axes. The zeros count as real steps, unlike a mask's padding.

    Attributes:
        padding: For each axis from 1 on, a number for both sides or (before, after). Further axes
            stay as they are.
    """

    padding: tuple[int | tuple[int, int], ...]

    def __post_init__(self) -> None:
        if not isinstance(self.padding, list | tuple) or not self.padding:
            raise NnjaxError(
                f"padding is {self.padding!r}. Give an entry for each axis after the batch, as in "
                "[[1, 0]] for one step before a sequence, or [1, 1] around an image."
            )
        set_fields(self, padding=validate_padding(self.padding, len(self.padding)))

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        return self.padded(x, ctx.mask), state

    def output_mask(self, mask: jax.Array) -> jax.Array:
        return windows.mask_after(mask, self._window(len(self.padding)), self.padding)

    def widths(self, x: Any) -> tuple[tuple[int, int], ...]:
        """The padding as (before, after) for each axis of `x`, the batch included."""
        if len(self.padding) >= x.ndim:
            raise NnjaxError(
                f"padding has {len(self.padding)} entries, but the input has shape "
                f"{any_batch(x.shape)}. Give at most one for each axis after the batch."
            )
        return (0, 0), *self._window(x.ndim - 1).padding

    def padded(self, x: jax.Array, mask: jax.Array | None, fill: Any = 0) -> jax.Array:
        """Pad each sequence as if it were alone: a window of one cell slides over all axes."""
        widths = self.widths(x)[1:]

        def pad(x: jax.Array, window: windows.Window, _: Any) -> jax.Array:
            return windows.with_padding(x, window, fill)

        window = self._window(len(widths))
        return windows.over_real_steps(pad, x[..., None], window, widths, mask, fill)[..., 0]

    def _window(self, rank: int) -> windows.Window:
        entries = (*self.padding, *[0] * (rank - len(self.padding)))
        return windows.padded(windows.unpadded((1,) * rank), entries, [0] * rank)

    def _traits(self) -> Traits:
        return Traits(keeps_positions=True)
