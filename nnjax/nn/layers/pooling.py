"""Pooling and reductions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, require_choice, require_flag
from nnjax.formats.encoded import as_float32, is_float
from nnjax.nn.layer import (
    Context,
    Layer,
    OutputAndState,
    Params,
    State,
    exact_mask_in,
    real_values_in,
)
from nnjax.nn.layers.arguments import (
    in_compute_type,
    normalize_axes,
    require_mask_can_follow,
    require_one_axis,
    set_fields,
    validate_axes,
    validate_padding,
    validate_sizes,
)
from nnjax.nn.layers.elementwise import Activation
from nnjax.nn.traits import Traits
from nnjax.ops import windows
from nnjax.ops.masks import Masks, any_rearranged, first_mask, mask_of, real_values
from nnjax.ops.pooling import average_pool, global_mean, max_pool
from nnjax.ops.reductions import REDUCTIONS, reduce
from nnjax.ops.windows import Padding, Sizes, Window, per_axis


class _Resampling(Layer):
    """The base of layers that pool or reduce the values of each channel."""

    def _traits(self) -> Traits:
        return Traits(keeps_range=True, acts_by_channel=True)


@dataclasses.dataclass(frozen=True)
class _Pool(_Resampling):
    size: Sizes
    _: dataclasses.KW_ONLY
    stride: Sizes | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        rank = len(per_axis(validate_sizes("size", self.size), 1))
        stride = None if self.stride is None else validate_sizes("stride", self.stride, rank)
        padding = validate_padding(self.padding, rank)
        set_fields(self, size=self.size, stride=stride, padding=padding)

    def output_mask(self, mask: jax.Array) -> jax.Array:
        window = windows.unpadded(self.size, self.stride or self.size)
        return windows.mask_after(mask, window, self.padding)

    def _pooled(self, pool: Callable[..., jax.Array], x: jax.Array, mask: Any) -> jax.Array:
        return windows.over_real_steps(pool, x, self.window_for(x.shape), self.padding, mask)

    def window_for(self, shape: tuple[int, ...]) -> Window:
        window = windows.resolve(shape, self.size, self.stride or self.size, 1, self.padding)
        if any(max(pad) >= size for pad, size in zip(window.padding, window.size, strict=True)):
            raise NnjaxError(
                f"padding {self.padding} leaves windows of size {list(window.size)} with no cell "
                "of the input. Make it smaller than the window."
            )
        return window


@dataclasses.dataclass(frozen=True)
class MaxPool(_Pool):
    """The largest value of each window. The gradient of a tie goes to the first cell.

    Attributes:
        size: A number for one axis, such as time; (height, width) for images.
        stride: The default is `size`.
        padding: The padding, as in `Conv`. It takes no part in the result.
    """

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        return self._pooled(max_pool, in_compute_type(x, ctx), ctx.mask), state


@dataclasses.dataclass(frozen=True)
class AveragePool(_Pool):
    """The mean of each window. The settings are those of `MaxPool`."""

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        return self._pooled(average_pool, in_compute_type(x, ctx), ctx.mask), state


@dataclasses.dataclass(frozen=True)
class Reduce(_Resampling):
    """Take the mean, sum, maximum or minimum over some axes, leaving out padding.

    Attributes:
        operation: `mean`, `sum`, `max` or `min`.
        axes: One or several. The default is global pooling: all between batch and channels.
        keep_axes: Whether they stay, with size 1.
    """

    operation: str
    _: dataclasses.KW_ONLY
    axes: Sizes | None = None
    keep_axes: bool = False

    def __post_init__(self) -> None:
        require_choice("operation", self.operation, REDUCTIONS)
        require_flag("keep_axes", self.keep_axes)
        set_fields(self, axes=None if self.axes is None else validate_axes("axes", self.axes))

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        axes = self.reduced_axes(x)
        require_mask_can_follow(self.axes or (), x, ctx)
        mask, is_global = exact_mask_in(x, ctx), sorted(axes) == list(range(1, x.ndim - 1))
        if self.operation == "mean" and axes and is_global and mask is None and is_float(x):
            y = global_mean(x)
        else:
            y = reduce(x, self.operation, axes, mask)
        y = y if self.keep_axes else y.squeeze(axes)
        return y.astype(x.dtype) if is_float(x) else y, state

    def output_mask(self, mask: jax.Array) -> jax.Array | None:
        listed = range(mask.ndim) if self.axes is None else per_axis(self.axes, 1)
        axes = tuple(axis for axis in listed if 0 < axis < mask.ndim)
        return mask.any(axes, keepdims=self.keep_axes) if len(axes) < mask.ndim - 1 else None

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        (x,) = inputs
        if not any_rearranged(masks) or (real := real_values(x, first_mask(masks))) is None:
            return super()._masks_after(masks, inputs, output)
        return mask_of(real.any(self.reduced_axes(x), keepdims=self.keep_axes), output.shape)

    def reduced_axes(self, x: Any) -> tuple[int, ...]:
        if self.axes is None and x.ndim < 3:
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}, with no axis between batch and "
                "channels. Name the axes to reduce, or leave this layer out."
            )
        return normalize_axes(x, tuple(range(1, x.ndim - 1)) if self.axes is None else self.axes)


@dataclasses.dataclass(frozen=True)
class MeanOverTime(_Resampling):
    """Average the real steps, taking (batch, time, ...) to (batch, ...)."""

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if x.ndim < 3:
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}, but a mean over time needs "
                "(batch, time, features). Reshape the input, or leave this layer out."
            )
        return Reduce("mean", axes=1).apply(params, state, x, ctx=ctx)

    def output_mask(self, mask: jax.Array) -> jax.Array | None:
        return Reduce("mean", axes=1).output_mask(mask)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        return Reduce("mean", axes=1)._masks_after(masks, inputs, output)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArgMax(Layer):
    """Give the index of the largest value along an axis, which goes. Of equal ones, the first wins.

    Padding is left out, and is not counted. If it ends a network and takes the last axis,
    `cross_entropy` trains on its input.

    Attributes:
        axis: The axis to search.
        smallest: Whether to find the smallest value instead.
        dtype: `int32` or `int64`, as in `Cast`.
    """

    axis: int = -1
    smallest: bool = False
    dtype: str = "int32"

    def __post_init__(self) -> None:
        require_one_axis(self.axis)
        require_flag("smallest", self.smallest)
        require_choice("dtype", self.dtype, ["int32", "int64"])

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        (axis,), (real,) = normalize_axes(x, self.axis), real_values_in([x], ctx)
        require_mask_can_follow(self.axis, x, ctx)
        scores = -as_float32(x) if self.smallest else as_float32(x)
        if real is None or real.shape[axis] == 1:
            index = scores.argmax(axis)
        else:
            place = jnp.where(real, scores, -jnp.inf).argmax(axis, keepdims=True)
            index = (real & (jax.lax.broadcasted_iota(place.dtype, x.shape, axis) < place)).sum(
                axis
            )
        return index.astype(jax.dtypes.canonicalize_dtype(self.dtype)), state

    def output_mask(self, mask: jax.Array) -> jax.Array | None:
        return Reduce("max", axes=self.axis).output_mask(mask)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        return Reduce("max", axes=self.axis)._masks_after(masks, inputs, output)

    def _without_activation(self) -> tuple[Layer, str | None]:
        picks_class = self.axis == -1 and not self.smallest
        name = self.name or self.type_name
        return (Activation("none", name=name), "arg_max") if picks_class else (self, None)

    def _traits(self) -> Traits:
        return Traits(converts_type=True)
