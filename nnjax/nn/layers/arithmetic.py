"""Layers that combine several inputs of one rank. Axes of size 1 are broadcast."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nnjax import host
from nnjax.errors import NnjaxError, any_batch, listing, require_flag
from nnjax.formats.encoded import as_float32
from nnjax.formats.exact import divide
from nnjax.nn.graph import Graph, Node
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State, real_values_in
from nnjax.nn.layers.arguments import compute_type, normalize_axes, set_fields, validate_axes
from nnjax.nn.layers.elementwise import (
    Activated,
    Constant,
    Power,
    is_finite_number,
    ones_in_padding,
)
from nnjax.nn.traits import Traits
from nnjax.ops.activations import activate
from nnjax.ops.masks import Masks, any_rearranged, first_mask, leading_masks, mask_of, real_values
from nnjax.ops.windows import Sizes

Operation = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Combining(Activated):
    def _combine(self, operation: Operation, *inputs: jax.Array, ctx: Context) -> jax.Array:
        reals = [real for real in real_values_in(inputs, ctx) if real is not None]
        real = functools.reduce(jnp.logical_and, reals) if reals else None
        z = _reduce_inputs(operation, inputs)
        return activate(z, self._activation, real, ctx.target).astype(compute_type(inputs[0], ctx))

    def _in_pairs(self, count: int) -> Layer | None:
        """A chain of layers with two inputs each, since integer operators take no more."""
        if count <= 2:
            return None
        names, partial = [f"input_{i}" for i in range(count)], type(self)()
        results = [names[0], *(f"partial_{i}" for i in range(count - 2))]
        nodes = [
            Node(partial, tuple(pair), name=name)
            for name, *pair in zip(results[1:], results, names[1:], strict=False)
        ]
        last = Node(type(self)(activation=self.activation), (results[-1], names[-1]), name="output")
        return Graph(*nodes, last, input_names=names)

    def _traits(self) -> Traits:
        return Traits(
            ends_linearly=isinstance(self, Add | Subtract),
            fuses_activation=True,
            keeps_positions=True,
            acts_on_last_axis=True,
        )


@dataclasses.dataclass(frozen=True)
class Add(_Combining):
    """The sum of two or more inputs of one rank, then `activation`. Axes of size 1 broadcast."""

    def apply(
        self, params: Params, state: State, a: Any, b: Any, *more: Any, ctx: Context
    ) -> OutputAndState:
        return self._combine(jnp.add, a, b, *more, ctx=ctx), state

    def expand(self, *inputs: Any) -> Layer | None:
        return self._in_pairs(len(inputs))


@dataclasses.dataclass(frozen=True)
class Multiply(_Combining):
    """The elementwise product of two or more inputs, then `activation`. Shapes as in `Add`."""

    def apply(
        self, params: Params, state: State, a: Any, b: Any, *more: Any, ctx: Context
    ) -> OutputAndState:
        return self._combine(jnp.multiply, a, b, *more, ctx=ctx), state

    def expand(self, *inputs: Any) -> Layer | None:
        return self._in_pairs(len(inputs))


@dataclasses.dataclass(frozen=True)
class Subtract(_Combining):
    """The first input minus the second, then `activation`. Shapes as in `Add`."""

    def apply(
        self, params: Params, state: State, a: jax.Array, b: jax.Array, *, ctx: Context
    ) -> OutputAndState:
        return self._combine(jnp.subtract, a, b, ctx=ctx), state


@dataclasses.dataclass(frozen=True)
class Divide(_Combining):
    """The first input divided by the second, then `activation`. Shapes as in `Add`."""

    def apply(
        self, params: Params, state: State, a: jax.Array, b: jax.Array, *, ctx: Context
    ) -> OutputAndState:
        b = ones_in_padding(b, real_values_in([a, b], ctx)[1])
        # XLA may multiply by a reciprocal, which can leave a whole quotient just too small.
        return self._combine(
            divide if self.activation == "floor" else jnp.divide, a, b, ctx=ctx
        ), state

    def expand(self, a: Any, b: Any) -> Layer:
        """A product with the reciprocal, since runtimes fail where an integer divisor is zero."""
        return Graph(
            Node(Power(-1), "divisor", name="reciprocal"),
            Node(Multiply(activation=self.activation), ("dividend", "reciprocal"), name="output"),
            input_names=("dividend", "divisor"),
        )


class _Selecting(Layer):
    def _traits(self) -> Traits:
        return Traits(keeps_positions=True, acts_on_last_axis=True)


@dataclasses.dataclass(frozen=True)
class Maximum(_Selecting):
    """The elementwise maximum of two or more inputs. Shapes as in `Add`."""

    def apply(
        self, params: Params, state: State, a: Any, b: Any, *more: Any, ctx: Context
    ) -> OutputAndState:
        return _reduce_inputs(jnp.maximum, (a, b, *more)).astype(compute_type(a, ctx)), state


@dataclasses.dataclass(frozen=True)
class Minimum(_Selecting):
    """The elementwise minimum of two or more inputs. Shapes as in `Add`."""

    def apply(
        self, params: Params, state: State, a: Any, b: Any, *more: Any, ctx: Context
    ) -> OutputAndState:
        return _reduce_inputs(jnp.minimum, (a, b, *more)).astype(compute_type(a, ctx)), state


@dataclasses.dataclass(frozen=True)
class PReLU(Layer):
    """Multiply negative values by a learnt `slope`, and leave the others as they are.

    A second input, if there is one, is the slope, and the layer then has no weight.

    Attributes:
        slope: The value that the slope starts from.
        axes: Those along which the slope varies. None gives one slope for all values.
        trainable: If false, the layer has no weight: it is a leaky ReLU with this slope.
    """

    slope: float = 0.25
    _: dataclasses.KW_ONLY
    axes: Sizes | None = -1
    trainable: bool = True

    _type_name = "prelu"

    def __post_init__(self) -> None:
        if not is_finite_number(self.slope):
            raise NnjaxError(f"slope must be a number; got {self.slope!r}.")
        require_flag("trainable", self.trainable)
        set_fields(self, axes=None if self.axes is None else validate_axes("axes", self.axes))

    def init(self, key: jax.Array, x: jax.Array, slope: Any = None) -> tuple[Params, State]:
        has_weight = self.trainable and slope is None
        return {"slope": host.full(self._slope_shape(x), self.slope)} if has_weight else {}, {}

    def apply(
        self, params: Params, state: State, x: jax.Array, slope: Any = None, *, ctx: Context
    ) -> OutputAndState:
        if slope is None:
            own = params["slope"] if self.trainable else jnp.float32(self.slope)
            slope = jax.lax.broadcast_to_rank(as_float32(own), x.ndim)
        shapes = x.shape, slope.shape
        if not _can_broadcast(shapes) or jnp.broadcast_shapes(*shapes) != x.shape:
            raise _shape_error((x, slope), "Give each axis of the slope the input's size, or 1")
        z = as_float32(x)
        return jnp.where(z > 0, z, z * as_float32(slope)).astype(compute_type(x, ctx)), state

    def expand(self, x: Any, slope: Any = None) -> Layer | None:
        """The slope as a `Constant`, which is then quantised as an input."""
        if slope is not None or not self.trainable:
            return None
        return Graph(
            Constant(self.slope, self._slope_shape(x), trainable=True, name="slope"),
            Node(PReLU(trainable=False), ("input", "slope"), name="output"),
        )

    def _slope_shape(self, x: Any) -> tuple[int, ...]:
        axes = () if self.axes is None else normalize_axes(x, self.axes)
        return tuple(
            x.shape[i] if i in axes else 1 for i in range(min(axes, default=x.ndim), x.ndim)
        )

    def _traits(self) -> Traits:
        on_last_axis = not self.trainable or self.axes in (None, -1)
        return Traits(keeps_positions=True, acts_on_last_axis=on_last_axis)


@dataclasses.dataclass(frozen=True)
class MatMul(Layer):
    """The matrix multiplication of (batch, ..., n, k) and (batch, ..., k, m)."""

    def apply(
        self, params: Params, state: State, a: jax.Array, b: jax.Array, *, ctx: Context
    ) -> OutputAndState:
        fit = a.ndim > 2 and _can_broadcast([a.shape[:-2], b.shape[:-2]])
        if not fit or a.shape[-1] != b.shape[-2]:
            raise _shape_error((a, b), "Give (batch, ..., n, k) and (batch, ..., k, m)")
        a, b = (
            x if real is None else jnp.where(real, x, jnp.zeros((), x.dtype))
            for x, real in zip((a, b), real_values_in([a, b], ctx), strict=True)
        )
        y = as_float32(a) @ as_float32(b)
        return y.astype(compute_type(a, ctx)), state

    def _output_masks(self, masks: Masks) -> Masks:
        return first_mask(masks)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        leading = first_mask(leading_masks(masks))
        if not any_rearranged(masks):
            return leading
        each = masks if type(masks) is tuple else (masks, masks)
        rows_and_columns = [
            real.any(summed, keepdims=True)
            for real, summed in zip(map(real_values, inputs, each), (-1, -2), strict=True)
            if real is not None
        ]
        real = functools.reduce(jnp.logical_and, rows_and_columns)
        return mask_of(real, output.shape, leading=leading)


def _reduce_inputs(operation: Operation, inputs: Sequence[jax.Array]) -> jax.Array:
    if not _can_broadcast([x.shape for x in inputs]):
        raise _shape_error(inputs, "Give them the same number of axes, each of the same size or 1")
    return functools.reduce(operation, map(as_float32, inputs))


def _can_broadcast(shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether the shapes broadcast. Their ranks must agree, so that the batch axes line up."""
    same_rank = len(set(map(len, shapes))) == 1
    return same_rank and all(len(set(sizes) - {1}) <= 1 for sizes in zip(*shapes, strict=True))


def _shape_error(inputs: Sequence[jax.Array], advice: str) -> NnjaxError:
    shapes = listing(any_batch(x.shape) for x in inputs)
    return NnjaxError(f"the inputs have shapes {shapes}. {advice}.")
