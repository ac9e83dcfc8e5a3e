"""Layers that change examples at random in training, and do nothing anywhere else."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, require_fraction, require_integer, require_number
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State, exact_mask_in
from nnjax.nn.layers.arguments import normalize_axes, set_fields, validate_axes
from nnjax.nn.traits import IDENTITY, Traits
from nnjax.ops import augmentation
from nnjax.ops.masks import covers, expand_mask

_MAX_DECIBELS, _MAX_SPANS = 100, 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation(Layer, abstract=True):
    """A random change in training, which keeps its input's shape, type and padding."""

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        self._axes(x)
        return {}, {}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if not ctx.training:
            return x, state
        if ctx.key is None:
            raise NnjaxError(
                f"{self.type_name} needs a key in training. Pass key= to the model, or to the "
                "Context."
            )
        x, mask = jnp.asarray(x), exact_mask_in(x, ctx)
        if mask is None or not covers(mask, x):
            return self._augment(ctx.key, x, None), state
        mask = jnp.asarray(mask)
        return jnp.where(expand_mask(mask, x), self._augment(ctx.key, x, mask), x), state

    def _augment(self, key: jax.Array, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        raise NotImplementedError

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        """The axes that it acts along. It raises if the input lacks them."""
        return ()

    def _traits(self) -> Traits:
        return IDENTITY._replace(is_random=True)


@dataclasses.dataclass(frozen=True)
class RandomGain(Augmentation):
    """In training, multiply each example by a random factor: its loudness, or its brightness.

    Attributes:
        decibels: The greatest change, up or down. 6 dB is a factor of 2, and 1 dB is 12%.
    """

    decibels: float = 6.0

    def __post_init__(self) -> None:
        require_number("decibels", self.decibels, below=_MAX_DECIBELS)

    def _augment(self, key: jax.Array, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        return augmentation.random_gain(key, x, float(self.decibels))


@dataclasses.dataclass(frozen=True)
class RandomNoise(Augmentation):
    """In training, add Gaussian noise to each value.

    Attributes:
        stddev: The noise's standard deviation, in the units of the layer's input.
    """

    stddev: float

    def __post_init__(self) -> None:
        require_number("stddev", self.stddev)

    def _augment(self, key: jax.Array, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        return augmentation.random_noise(key, x, float(self.stddev))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Displacement(Augmentation, abstract=True):
    """An augmentation that moves values along some axes.

    Attributes:
        axes: One axis or several. The default is time, or a picture's height and width.
    """

    axes: int | tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.axes is not None:
            set_fields(self, axes=validate_axes("axes", self.axes))

    def moved_axes(self, x: Any) -> tuple[int, ...]:
        """The axes along which it moves the values of an input that is shaped like `x`."""
        return self._axes(x)

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        spatial = tuple(range(1, max(x.ndim - 1, 2)))
        return normalize_axes(x, spatial if self.axes is None else self.axes)


@dataclasses.dataclass(frozen=True)
class RandomShift(Displacement):
    """In training, move each example by a random number of steps or pixels.

    What passes an edge is lost, and the value at the other edge repeats to fill the gap.

    Attributes:
        fraction: The greatest shift either way, as a fraction of the example's length.
    """

    fraction: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction("fraction", self.fraction)

    def _augment(self, key: jax.Array, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        return augmentation.random_shift(key, x, mask, self._axes(x), float(self.fraction))


@dataclasses.dataclass(frozen=True)
class RandomCrop(Displacement):
    """In training, cut a random part out of each example, and stretch it to the full size.

    A picture keeps its aspect ratio, and a sequence plays more slowly.

    Attributes:
        fraction: The most that is cut off each axis, as a fraction of its length.
    """

    fraction: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("fraction", self.fraction, below=1)

    def _augment(self, key: jax.Array, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        return augmentation.random_crop(key, x, mask, self._axes(x), float(self.fraction))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomFlip(Displacement):
    """In training, reverse a random half of the examples along each of the axes.

    Attributes:
        axes: One axis or several. The default is a picture's width, or else time.
    """

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        return super()._axes(x)[-1:] if self.axes is None else super()._axes(x)

    def _augment(self, key: jax.Array, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        return augmentation.random_flip(key, x, mask, self._axes(x))


@dataclasses.dataclass(frozen=True)
class SpanMask(Augmentation, abstract=True):
    """An augmentation that hides spans of one axis.

    Attributes:
        fraction: The greatest width of a span, as a fraction of the axis's length.
        count: The number of spans in each example. They may overlap.
    """

    fraction: float = 0.1
    count: int = dataclasses.field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        require_fraction("fraction", self.fraction)
        require_integer("count", self.count, most=_MAX_SPANS)

    def _augment(self, key: jax.Array, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        (axis,) = self._axes(x)
        return augmentation.random_mask(key, x, mask, axis, float(self.fraction), self.count)


@dataclasses.dataclass(frozen=True)
class TimeMask(SpanMask):
    """In training, replace random spans of time by the example's mean over time."""

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        return normalize_axes(x, 1)


@dataclasses.dataclass(frozen=True)
class FrequencyMask(SpanMask):
    """In training, replace random spans of bands by each frame's mean over all bands.

    It takes (batch, time, bands), as `LogMel` gives it, or that with an axis of channels.
    """

    def _axes(self, x: jax.Array) -> tuple[int, ...]:
        if x.ndim < 3:
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}, but this layer needs "
                "(batch, time, bands). Put it after LogMel."
            )
        return (2,)
