"""Pytree helpers for weights, gradients and optimiser states."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax.formats.encoded import FLOAT_TYPES, is_encoded
from nnjax.patterns import PyTree

State = TypeVar("State")

_FUSED_REDUCTION = 32  # the longest that XLA computes in one loop on a CPU
_INFINITY, _NEGATIVE_INFINITY = np.int32(0x7F80_0000), np.uint32(0xFF80_0000)  # in float32's bits


def map_weights(fn: Callable[..., Any], params: PyTree, *rest: PyTree) -> PyTree:
    """Apply `jax.tree.map` with each encoded weight as one leaf."""
    return jax.tree.map(fn, params, *rest, is_leaf=is_encoded)


def arrays_of(params: PyTree) -> PyTree:
    """Put None in place of the functions and Python numbers that Equinox modules hold as leaves."""
    if (equinox := sys.modules.get("equinox")) is None:
        return params

    def is_module(node: Any) -> bool:
        return isinstance(node, equinox.Module)

    def arrays(node: Any) -> Any:
        return equinox.filter(node, lambda x: hasattr(x, "dtype")) if is_module(node) else node

    return jax.tree.map(arrays, params, is_leaf=is_module)


def is_differentiable(array: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.inexact)


def map_states(kind: Any, function: Callable[[Any], Any], opt_state: PyTree) -> PyTree:
    """Apply `function` to the outermost states of this kind, and leave all else as it is."""
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, kind) else node,
        opt_state,
        is_leaf=lambda node: isinstance(node, kind),
    )


def find_states(opt_state: PyTree, kind: type[State] | tuple[type, ...]) -> list[State]:
    """Return the outermost states of this kind, however the transformations were combined."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return cast(list[State], [node for node in nodes if isinstance(node, kind)])


def find_state(opt_state: PyTree, kind: type[State]) -> State | None:
    return next(iter(find_states(opt_state, kind)), None)


class Finiteness(NamedTuple):
    """Whether `each` gradient is finite, and `all` are.

    Given to `update` as `finiteness=`, it saves a loss scale and a skip from both working it out.
    """

    each: PyTree
    all: jax.Array

    @classmethod
    def of(cls, grads: PyTree) -> Self:
        each = finite_leaves(grads)
        return cls(each, all_true(each))


def finite_leaves(tree: PyTree) -> PyTree:
    """Return a tree that tells, for each leaf, whether all its values are finite."""
    return jax.tree.map(_is_finite, tree)


def all_true(flags: PyTree) -> jax.Array:
    """Combine a tree of boolean scalars in one reduction, which XLA computes once.

    XLA would copy a chain of `&` into every loop that reads the result, so that programs grew with
    the square of the number of weights. The barrier keeps it from making this such a chain.
    """
    return lax.optimization_barrier(jnp.array(jax.tree.leaves(flags), bool)).all()


def where(condition: jax.Array, new: Any, old: Any) -> jax.Array:
    """Choose as `jnp.where` does, which costs a call that XLA must inline for each weight."""
    is_alike = jax.typeof(new) == jax.typeof(old)
    return lax.select(condition, new, old) if is_alike else jnp.where(condition, new, old)


@functools.partial(jax.jit, inline=True)  # so that arrays of one shape share a trace
def any_nonzero(array: jax.Array) -> jax.Array:
    """Compute `array.any()`, in a single loop on a CPU."""
    if not _is_faster_as_pair(array):
        return array.any()
    flags = array.astype(bool).ravel()
    first, second = lax.reduce(
        (flags, flags), (np.False_, np.False_), lambda a, b: (a[0] | b[0], a[1] | b[1]), (0,)
    )
    return first | second


def no_change(update: Any) -> jax.Array:
    """Return the update that changes no bit: -0.0, since adding +0.0 turns -0.0 into +0.0."""
    return jnp.full_like(update, -0.0)


@functools.partial(jax.jit, inline=True)  # so that arrays of one shape share a trace
def _is_finite(array: jax.Array) -> jax.Array:
    if array.dtype not in FLOAT_TYPES.values() or not _is_faster_as_pair(array):
        return jnp.isfinite(array).all()
    # As integers, infinity and NaN are the largest floats of either sign.
    values = array.astype(jnp.float32).ravel()
    positive, negative = lax.reduce(
        (values.view(jnp.int32), values.view(jnp.uint32)),
        (np.int32(0), np.uint32(0)),
        lambda a, b: (lax.max(a[0], b[0]), lax.max(a[1], b[1])),
        (0,),
    )
    return (positive < _INFINITY) & (negative < _NEGATIVE_INFINITY)


def _is_faster_as_pair(array: jax.Array) -> bool:
    """Tell whether to reduce an array with a `lax.reduce` of two operands.

    On a CPU, XLA writes out the operand of a long reduction and reduces it in several loops, but
    makes one loop of a pair.
    """
    is_sharded = any(jax.typeof(array).sharding.spec)
    return array.size > _FUSED_REDUCTION and jax.default_backend() == "cpu" and not is_sharded
