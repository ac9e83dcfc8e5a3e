"""Layers that combine several inputs of one rank. Axes of size 1 are broadcast."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from nnjax.errors import NnjaxError, any_batch, listing
from nnjax.formats.encoded import widened
from nnjax.nn.arguments import compute_type
from nnjax.nn.elementwise import Activated, ones_in_padding
from nnjax.nn.layer import Context, Layer, Params, State, mask_of_each
from nnjax.ops.activations import activate
from nnjax.ops.masks import Masks, first_mask, zero_padding

Operation = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Combining(Activated):
    def _combined(
        self, operation: Operation, inputs: Sequence[jax.Array], ctx: Context
    ) -> jax.Array:
        if not _broadcast([x.shape for x in inputs]):
            raise _unfit(inputs, "Give them the same number of axes, each of the same size or 1")
        y = activate(functools.reduce(operation, map(widened, inputs)), self._activation)
        return y.astype(compute_type(inputs[0], ctx))


@dataclasses.dataclass(frozen=True)
class Add(_Combining):
    """The sum of two or more inputs of one rank, then `activation`. Axes of size 1 broadcast."""

    def apply(
        self,
        params: Params,
        state: State,
        a: jax.Array,
        b: jax.Array,
        *more: jax.Array,
        ctx: Context,
    ) -> tuple[jax.Array, State]:
        return self._combined(jnp.add, (a, b, *more), ctx), state


@dataclasses.dataclass(frozen=True)
class Multiply(_Combining):
    """The product of two or more inputs, value by value, then `activation`. Shapes as in `Add`."""

    def apply(
        self,
        params: Params,
        state: State,
        a: jax.Array,
        b: jax.Array,
        *more: jax.Array,
        ctx: Context,
    ) -> tuple[jax.Array, State]:
        return self._combined(jnp.multiply, (a, b, *more), ctx), state


@dataclasses.dataclass(frozen=True)
class Subtract(_Combining):
    """The first input minus the second, then `activation`. Shapes as in `Add`."""

    def apply(
        self, params: Params, state: State, a: jax.Array, b: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        return self._combined(jnp.subtract, (a, b), ctx), state


@dataclasses.dataclass(frozen=True)
class Divide(_Combining):
    """The first input over the second, then `activation`. Shapes as in `Add`."""

    def apply(
        self, params: Params, state: State, a: jax.Array, b: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        b = ones_in_padding(b, mask_of_each([a, b], ctx)[1])
        return self._combined(jnp.divide, (a, b), ctx), state


@dataclasses.dataclass(frozen=True)
class MatMul(Layer):
    """The matrix product of (batch, ..., n, k) and (batch, ..., k, m)."""

    def apply(
        self, params: Params, state: State, a: jax.Array, b: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        fit = a.ndim > 2 and _broadcast([a.shape[:-2], b.shape[:-2]])
        if not fit or a.shape[-1] != b.shape[-2]:
            raise _unfit((a, b), "Give (batch, ..., n, k) and (batch, ..., k, m)")
        a, b = zero_padding((a, b), mask_of_each([a, b], ctx))
        y = widened(a) @ widened(b)
        return y.astype(compute_type(a, ctx)), state

    def _output_masks(self, masks: Masks) -> Masks:
        return first_mask(masks)


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> bool:
    """Ranks must agree, or the batch axis of one would meet another axis of the other."""
    same_rank = len(set(map(len, shapes))) == 1
    return same_rank and all(len(set(sizes) - {1}) <= 1 for sizes in zip(*shapes, strict=True))


def _unfit(inputs: Sequence[jax.Array], advice: str) -> NnjaxError:
    shapes = listing(any_batch(x.shape) for x in inputs)
    return NnjaxError(f"the inputs have shapes {shapes}. {advice}.")
