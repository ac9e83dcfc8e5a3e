"""Convolution layers, on (batch, *space, channels)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, require_integer
from nnjax.nn.layer import Context, OutputAndState, Params, State
from nnjax.nn.layers.arguments import in_compute_type, set_fields, validate_padding, validate_sizes
from nnjax.nn.layers.dense import Linear
from nnjax.nn.traits import Traits
from nnjax.ops import packing, windows
from nnjax.ops.convolution import (
    convolution,
    pad_transposed_window,
    transposed_convolution,
    transposed_convolution_mask,
)
from nnjax.ops.masks import expand_mask
from nnjax.ops.windows import Padding, Sizes, Window, per_axis

Convolve = Callable[[jax.Array, Window], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Filters(Linear):
    filters: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("filters", self.filters)


@dataclasses.dataclass(frozen=True)
class _Sliding(Linear):
    kernel_size: Sizes
    _: dataclasses.KW_ONLY
    stride: Sizes = 1
    dilation: Sizes = 1
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        super().__post_init__()
        rank = len(per_axis(validate_sizes("kernel_size", self.kernel_size), 1))
        set_fields(
            self,
            kernel_size=self.kernel_size,
            stride=validate_sizes("stride", self.stride, rank),
            dilation=validate_sizes("dilation", self.dilation, rank),
            padding=validate_padding(self.padding, rank),
        )

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        return self._initial(key, (*self.window_for(x.shape).size, *self._channels(x))), {}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        x, weight = in_compute_type(x, ctx), params["weight"]
        window = self.window_for(x.shape)
        width = self._inputs_of(weight.shape)
        if self._channels(x) != weight.shape[-2:] and x.shape[-1] != width:
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}, but the weights were made for {width} "
                "values along axis -1. Reshape the input to match."
            )
        options: dict[str, Any] = {"activation": self._activation, "target": ctx.target}
        convolve = functools.partial(
            self._convolve, weight=weight, bias=params.get("bias"), **options
        )
        return self._over_real_steps(convolve, x, window, ctx.mask), state

    def output_mask(self, mask: jax.Array) -> jax.Array:
        return windows.mask_after(mask, self.unpadded_window(), self.padding)

    def _convolve(self, x: jax.Array, window: Window, **options: Any) -> jax.Array:
        return convolution(x, window=window, **options)

    def _over_real_steps(
        self, convolve: Convolve, x: jax.Array, window: Window, mask: Any, fill: Any = 0
    ) -> jax.Array:
        def slide(x: jax.Array, window: Window, _: Any) -> jax.Array:
            return convolve(x, window)

        return windows.over_real_steps(slide, x, window, self.padding, mask, fill)

    def unpadded_window(self) -> Window:
        return windows.unpadded(self.kernel_size, self.stride, self.dilation)

    def window_for(self, shape: tuple[int, ...]) -> Window:
        return windows.resolve(shape, self.kernel_size, self.stride, self.dilation, self.padding)

    def _channels(self, x: jax.Array) -> tuple[int, int]:
        """The last two axes of the kernel for this input."""
        raise NotImplementedError

    def _inputs_of(self, kernel: tuple[int, ...]) -> int:
        return kernel[-2]


@dataclasses.dataclass(frozen=True)
class Conv(_Sliding, _Filters):
    """A convolution, taking `(batch, *space, in)` to `(batch, *space, filters)`.

    The kernel is not flipped. Its `weight` is `(*kernel_size, in / groups, filters)`.

    Attributes:
        filters: The number of output channels.
        kernel_size: A number for one axis, such as time; (height, width) for images.
        stride: A number, or one for each axis.
        dilation: The distance between the kernel's cells: a number, or one for each axis.
        padding: `valid`, `same`, `causal`; a number; or a number or (before, after) for each axis.
        groups: Each group of filters sees only its own group of channels.
    """

    groups: int = dataclasses.field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("groups", self.groups)

    def _channels(self, x: jax.Array) -> tuple[int, int]:
        if x.shape[-1] % self.groups or self.filters % self.groups:
            raise NnjaxError(
                f"groups is {self.groups}. It must divide both the {x.shape[-1]} channels of the "
                f"input and the {self.filters} filters."
            )
        return x.shape[-1] // self.groups, self.filters

    def _inputs_of(self, kernel: tuple[int, ...]) -> int:
        return kernel[-2] * self.groups


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(_Sliding):
    """A depthwise convolution, which filters each channel alone.

    Output channel `o` reads input channel `o // multiplier`.
    Its `weight` is `(*kernel_size, 1, in * multiplier)`.

    Attributes:
        multiplier: Output channels for each input channel.
    """

    multiplier: int = dataclasses.field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("multiplier", self.multiplier)

    def _channels(self, x: jax.Array) -> tuple[int, int]:
        return 1, x.shape[-1] * self.multiplier

    def _inputs_of(self, kernel: tuple[int, ...]) -> int:
        return kernel[-1] // self.multiplier

    def _traits(self) -> Traits:
        # A batch norm becomes such a layer, and must still pass on a mask that was rearranged.
        only_scales = {*per_axis(self.kernel_size, 1), self.stride, self.multiplier} == {1}
        return super()._traits()._replace(keeps_positions=only_scales and self.padding == "valid")


@dataclasses.dataclass(frozen=True)
class ConvTranspose(_Sliding, _Filters):
    """The transpose of `Conv`: each cell adds a scaled kernel to the output, `stride` apart.

    Padding is cut off the output. With `same` or `causal`, that is `stride` times as long as the
    input. Its `weight` is `(*kernel_size, in, filters)`.
    """

    def output_mask(self, mask: jax.Array) -> jax.Array:
        window = pad_transposed_window(self.unpadded_window(), self.padding)
        resize = functools.partial(transposed_convolution_mask, window=window)
        if set(window.stride) == {1} and resize(mask).shape == mask.shape:
            return mask
        return packing.resized_mask(mask, windows.masked_axes(mask, window), resize)

    def _convolve(self, x: jax.Array, window: Window, **options: Any) -> jax.Array:
        return transposed_convolution(x, window=window, **options)

    def _over_real_steps(
        self, convolve: Convolve, x: jax.Array, window: Window, mask: Any, fill: Any = 0
    ) -> jax.Array:
        def slide(x: jax.Array, mask: Any) -> jax.Array:
            return convolve(jnp.where(expand_mask(mask, x), x, jnp.asarray(fill, x.dtype)), window)

        if mask is None:
            return convolve(x, window)
        axes = windows.masked_axes(mask, window)
        resize = functools.partial(transposed_convolution_mask, window=window)
        return packing.apply_packed(slide, x, mask, axes, resize, self.output_mask(mask))

    def window_for(self, shape: tuple[int, ...]) -> Window:
        window = pad_transposed_window(self.unpadded_window(), self.padding)
        windows.require_rank(shape, window)
        axes = zip(shape[1:-1], window.stride, window.spans, window.padding, strict=True)
        if any((n - 1) * stride + span <= sum(cut) for n, stride, span, cut in axes):
            raise NnjaxError(
                f"padding {self.padding} cuts off all the output for an input of shape "
                f"{any_batch(shape)}. Make it smaller."
            )
        return window

    def _channels(self, x: jax.Array) -> tuple[int, int]:
        return x.shape[-1], self.filters
