"""The layers in which an imported file handles padding: by selecting values, without masks."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import NnjaxError, any_batch, listing, require_integer
from nnjax.formats.encoded import as_float32
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State, mask_of_each
from nnjax.nn.layers.arguments import set_fields
from nnjax.nn.traits import Traits
from nnjax.ops import packing
from nnjax.ops.masks import Masks, mask_of


@dataclasses.dataclass(frozen=True)
class Lengths(Layer):
    """Count each sequence's real steps, taking (batch, time, ...) to int32 of shape (batch, 1)."""

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if ctx.mask is not None:
            return packing.lengths(ctx.mask), state
        return jnp.full_like(x, x.shape[1], jnp.int32).reshape(len(x), -1)[:, :1], state

    def output_mask(self, mask: jax.Array) -> None:
        return None

    def _traits(self) -> Traits:
        return Traits(is_constant=True, stays_float32=True)


@dataclasses.dataclass(frozen=True)
class Unmask(Layer):
    """Move each sequence's real steps to the front, and drop its mask."""

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        return x if ctx.mask is None else packing.packed(x, ctx.mask, 1)[0], state

    def output_mask(self, mask: jax.Array) -> None:
        return None

    def _traits(self) -> Traits:
        return Traits(moves_values=True, keeps_range=True)


@dataclasses.dataclass(frozen=True)
class Mask(Layer):
    """Give the first input a mask again, from the length of the second, which still has one.

    Attributes:
        thresholds: In row-major order. A value is real if the length exceeds its threshold.
        shape: That of the thresholds, without the batch. It broadcasts to the first input's.
    """

    thresholds: tuple[int, ...]
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        set_fields(self, thresholds=self.thresholds, shape=self.shape)
        for size in self.shape:
            require_integer("each size of shape", size)
        if np.shape(self.thresholds) != (math.prod(self.shape),) or not self.shape:
            raise NnjaxError(f"shape is {list(self.shape)}. Give a threshold for each position.")

    def apply(
        self, params: Params, state: State, x: jax.Array, sequence: jax.Array, *, ctx: Context
    ) -> OutputAndState:
        sizes = zip(self.shape, x.shape[1:], strict=False)
        if len(self.shape) != x.ndim - 1 or any(own not in (1, n) for own, n in sizes):
            raise NnjaxError(
                f"the thresholds have shape {list(self.shape)}, but the input has shape "
                f"{any_batch(x.shape)}. Pad it to the length that the model was built for."
            )
        mask = mask_of_each([x, sequence], ctx)[1]
        if mask is None or not self._is_over_time:
            return x, state
        after = packing.resized_mask(mask, [1], self._steps)
        return packing.unpacked(x, mask, [1], self._steps, after), state

    def output_mask(self, mask: jax.Array) -> jax.Array | None:
        return packing.resized_mask(mask, [1], self._steps) if self._is_over_time else None

    @property
    def _is_over_time(self) -> bool:
        is_rising = list(self.thresholds) == sorted(self.thresholds)
        return is_rising and self.shape[0] == len(self.thresholds)

    def _steps(self, mask: jax.Array) -> jax.Array:
        return packing.lengths(mask) > np.array([self.thresholds], np.int32)

    def _output_masks(self, masks: Masks) -> Masks:
        return self.output_mask(masks[1] if type(masks) is tuple else masks)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        if self._is_over_time:
            return self._output_masks(masks)
        real = self._steps(masks[1] if type(masks) is tuple else masks)
        return mask_of(real.reshape(-1, *self.shape), output.shape)

    def _traits(self) -> Traits:
        return Traits(stays_float32=True, keeps_range=True)


@dataclasses.dataclass(frozen=True)
class Less(Layer):
    """Give booleans that are true where the first input is less. Axes of size 1 broadcast."""

    def apply(
        self, params: Params, state: State, a: jax.Array, b: jax.Array, *, ctx: Context
    ) -> OutputAndState:
        _require_broadcast(a, b)
        return as_float32(a) < as_float32(b), state

    def _traits(self) -> Traits:
        return Traits(stays_float32=True, keeps_positions=True)


@dataclasses.dataclass(frozen=True)
class Where(Layer):
    """Take the second input where the first is true, and else the third. They broadcast."""

    def apply(
        self, params: Params, state: State, condition: Any, a: Any, b: Any, *, ctx: Context
    ) -> OutputAndState:
        _require_broadcast(condition, a, b)
        return jnp.where(condition.astype(bool), a, b.astype(a.dtype)), state

    def _traits(self) -> Traits:
        return Traits(stays_float32=True, keeps_range=True, keeps_positions=True)


def _require_broadcast(*inputs: jax.Array) -> None:
    shapes = [x.shape for x in inputs]
    sizes = zip(*shapes, strict=False)
    if len(set(map(len, shapes))) > 1 or any(len({1, *own}) > 2 for own in sizes):
        raise NnjaxError(
            f"the inputs have shapes {listing(map(any_batch, shapes))}. Give them the same number "
            "of axes, each of the same size or 1. A model from a file takes sequences that are "
            "padded to the file's length."
        )
