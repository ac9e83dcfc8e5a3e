"""Layers that resize the axes between batch and channels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from nnjax.errors import NnjaxError, any_batch, require_choice
from nnjax.limits import MAX_POSITIONS, require_max_size
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State
from nnjax.nn.layers.arguments import in_compute_type, set_fields, validate_sizes
from nnjax.nn.traits import Traits
from nnjax.ops import packing, windows
from nnjax.ops.resizing import METHODS, depth_to_space, resize, upsample, upsample_nearest
from nnjax.ops.windows import Sizes, per_axis
from nnjax.targets.arithmetic.resizing import COORDINATES


@dataclasses.dataclass(frozen=True)
class Upsample(Layer):
    """Stretch each axis between batch and channels.

    Attributes:
        factor: A whole number for one axis; (height, width) for images.
        method: `nearest` repeats each cell, and `linear` interpolates between their centres.
    """

    factor: Sizes
    _: dataclasses.KW_ONLY
    method: str = "nearest"

    coordinates: ClassVar[str] = "half_pixel"

    def __post_init__(self) -> None:
        set_fields(self, factor=validate_sizes("factor", self.factor))
        require_choice("method", self.method, METHODS)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        def stretch(x: jax.Array, mask: Any) -> jax.Array:
            return upsample(x, per_axis(self.factor, 1), self.method, mask)

        return self._over_real_steps(stretch, in_compute_type(x, ctx), ctx.mask), state

    def output_mask(self, mask: jax.Array) -> jax.Array:
        return upsample_nearest(mask, per_axis(self.factor, 1))

    def sizes_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n * f for n, f in zip(shape[1:-1], per_axis(self.factor, 1), strict=True))

    def _over_real_steps(self, stretch: Callable[..., Any], x: jax.Array, mask: Any) -> jax.Array:
        windows.require_rank(x.shape, window := windows.unpadded(self.factor))
        if mask is None or self.method == "nearest":
            return stretch(x, None)
        axes, resized = windows.masked_axes(mask, window), self.output_mask
        return packing.apply_packed(stretch, x, mask, axes, resized, resized(mask))

    def _traits(self) -> Traits:
        return Traits(keeps_range=True, acts_by_channel=True)


@dataclasses.dataclass(frozen=True)
class Resize(Layer):
    """Resize the axes between batch and channels to any size, without antialiasing.

    An axis with padded steps must keep its size. `Upsample` stretches such an axis.

    Attributes:
        size: A number for one axis; (height, width) for images.
        method: `linear`, which is bilinear for images, or `nearest`.
        coordinates: Where the output's cells lie. `half_pixel` aligns the outer edges of the first
            and last cells with the input's, as Keras, PyTorch and JAX do. `align_corners` aligns
            their centres. `asymmetric` puts cell `i` at `i * input size / size`.
    """

    size: Sizes
    _: dataclasses.KW_ONLY
    method: str = "linear"
    coordinates: str = "half_pixel"

    def __post_init__(self) -> None:
        set_fields(self, size=validate_sizes("size", self.size))
        require_max_size("an axis", [max(per_axis(self.size, 1))], MAX_POSITIONS)
        require_choice("method", self.method, METHODS)
        require_choice("coordinates", self.coordinates, COORDINATES)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        def stretch(x: jax.Array, _: None) -> jax.Array:
            return resize(x, self.sizes_for(x.shape), self.method, self.coordinates)

        return self._over_real_steps(stretch, in_compute_type(x, ctx), ctx.mask), state

    def sizes_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return per_axis(self.size, 1)

    def _over_real_steps(self, stretch: Callable[..., Any], x: jax.Array, mask: Any) -> jax.Array:
        windows.require_rank(x.shape, window := windows.unpadded(self.size))
        for axis in () if mask is None else windows.masked_axes(mask, window):
            if x.shape[axis] != window.size[axis - 1]:
                raise NnjaxError(
                    f"axis {axis} of {any_batch(x.shape)} has padded steps, which resizing would "
                    "mix with the real ones. Use Upsample, or resize each step in TimeDistributed."
                )
        return stretch(x, None)

    def _traits(self) -> Traits:
        return Traits(keeps_range=True, acts_by_channel=True)


@dataclasses.dataclass(frozen=True)
class DepthToSpace(Layer):
    """Spread each cell's channels over a block of cells. It is also called a pixel shuffle.

    With a block of (2, 2), it takes (batch, h, w, 4 * c) to (batch, 2 * h, 2 * w, c). The first
    `c` channels go to the block's first cell, as in TensorFlow.

    Attributes:
        block: A number for one axis; (height, width) for images.
    """

    block: Sizes

    def __post_init__(self) -> None:
        set_fields(self, block=validate_sizes("block", self.block))

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        windows.require_rank(x.shape, window := windows.unpadded(self.block))
        if x.shape[-1] % (cells := math.prod(window.size)):
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}, whose channels do not fill a block of "
                f"{list(window.size)}. Give it a multiple of {cells} channels."
            )
        return depth_to_space(x, window.size), state

    def output_mask(self, mask: jax.Array) -> jax.Array:
        return upsample_nearest(mask, per_axis(self.block, 1))

    def _traits(self) -> Traits:
        return Traits(moves_values=True, keeps_range=True)
