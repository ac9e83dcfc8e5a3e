"""Layers that only rearrange each example."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, require_choice
from nnjax.nn.layer import Context, Layer, Params, State
from nnjax.ops.flatten import ORDERS
from nnjax.ops.masks import Masks, covers, first_mask, is_rearranged, zero_padding
from nnjax.ops.rearranged import reshaped_mask, transposed_mask


@dataclasses.dataclass(frozen=True)
class Flatten(Layer):
    """Take (batch, ...) to (batch, n). Padded steps become zeros, and remain masked.

    Attributes:
        order: `hwc` is row-major, as in .tflite and .circle files. `chw` moves the last axis, the
            channels, to the front first, as PyTorch and Arm's Compute Library have it.
    """

    _: dataclasses.KW_ONLY
    order: str = "hwc"

    _only_moves_values: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_choice("order", self.order, ORDERS)

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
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


@dataclasses.dataclass(frozen=True)
class Reshape(Layer):
    """Give each example a new shape.

    Padded steps become zeros, and remain masked wherever they come to lie.

    Attributes:
        shape: Without the batch axis. One size may be -1, for whatever is left.
    """

    shape: tuple[int, ...]

    _only_moves_values: ClassVar[bool] = True

    def __post_init__(self) -> None:
        sizes = tuple(self.shape) if isinstance(self.shape, list | tuple) else (None,)
        valid = all(hasattr(n, "__index__") and (n == -1 or n > 0) for n in sizes)
        if not valid or sizes.count(-1) > 1:
            raise NnjaxError(
                f"shape must be a list of positive sizes, with at most one -1; got {self.shape!r}."
            )
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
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
