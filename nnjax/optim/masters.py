"""Master weights: the optimiser updates float32 copies, from which stored weights are rounded."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from nnjax.errors import NnjaxError
from nnjax.formats.encoded import Encoded, as_float32, is_encoded, is_float
from nnjax.ops.encoding import refill
from nnjax.optim.trees import (
    any_nonzero,
    arrays_of,
    find_state,
    find_states,
    is_differentiable,
    map_states,
    map_weights,
    where,
)
from nnjax.patterns import PyTree


class MasterState(NamedTuple):
    masters: PyTree
    inner: optax.OptState


def master_weights(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Run `optimizer` on float32 copies of the weights, and round the result into them.

    Steps too small to move a stored weight add up in its master. Each update is the rounded
    master minus the weight, in the weight's own type, so adding it keeps that type. A float32
    weight is its own master, and has None in the state's `masters`. Plain integer arrays never
    change.
    """
    return _around(optimizer, _step)


def masters_without_updates(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Do as `master_weights` does, but give no update for a float array that has a master.

    `apply_masters` rounds the master instead, which takes far fewer operations to compile and run.
    """

    def step(weight: Any, master: jax.Array, step: jax.Array) -> tuple[Any, jax.Array | None]:
        if is_encoded(weight):
            return _step_encoded(weight, master, step, _float32_difference)
        return (None, master + step) if is_low_precision(weight) else _step(weight, master, step)

    return _around(optimizer, step)


def apply_masters(params: PyTree, updates: PyTree, opt_state: PyTree) -> PyTree:
    """Apply updates as `optax.apply_updates` does. A weight without one is its rounded master."""

    def apply(weight: Any, update: Any, master: jax.Array) -> Any:
        return (
            master.astype(weight.dtype) if update is None else optax.apply_updates(weight, update)
        )

    return map_weights(apply, params, updates, find_states(opt_state, MasterState)[0].masters)


def _around(
    optimizer: optax.GradientTransformation, step_weight: Callable[..., tuple[Any, Any]]
) -> optax.GradientTransformationExtraArgs:
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> MasterState:
        params = arrays_of(params)
        masters = map_weights(
            lambda w: jnp.copy(as_float32(w)) if is_low_precision(w) else None, params
        )
        return MasterState(masters, inner.init(map_weights(as_float32, params)))

    def update(
        grads: PyTree, state: MasterState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, MasterState]:
        if params is None:
            raise NnjaxError("master weights need the params: call update(grads, state, params).")
        params = arrays_of(params)
        masters = masters_of(params, state)
        grads = jax.tree.map(as_float32, grads)
        steps, stepped = inner.update(grads, state.inner, masters, **extra)
        results = map_weights(step_weight, params, masters, steps)
        updates = map_weights(lambda _, pair: pair[0], params, results)
        masters = map_weights(lambda _, pair: pair[1], params, results)
        return updates, MasterState(masters, stepped)

    return optax.GradientTransformationExtraArgs(init, update)


def with_masters(values: PyTree, opt_state: PyTree) -> PyTree:
    """Set a fresh state's masters to the exact `values` that the weights were rounded from."""

    def exact(value: Any, master: jax.Array | None) -> jax.Array | None:
        return None if master is None else as_float32(value)

    def replace(state: MasterState) -> MasterState:
        return state._replace(masters=map_weights(exact, values, state.masters))

    return map_states(MasterState, replace, opt_state)


def masters_of(params: PyTree, opt_state: PyTree) -> PyTree:
    """Return the float32 values that the optimiser updates: the masters, or else the weights."""
    state = find_state(opt_state, MasterState)
    if state is None:
        return params
    return map_weights(lambda w, m: as_float32(w) if m is None else m, params, state.masters)


def rounded_like(params: PyTree, masters: PyTree, values: PyTree) -> PyTree:
    """Round float32 `values` to the formats of `params`, whose master weights are `masters`."""

    def rounded(weight: Any, master: jax.Array, value: jax.Array) -> Any:
        if is_encoded(weight):
            return _refilled(weight, value, any_nonzero(value != master))
        return value.astype(weight.dtype)

    return map_weights(rounded, params, masters, values)


def _refilled(weight: Encoded, values: jax.Array, has_moved: jax.Array) -> Encoded:
    """Encode `values` only if they have moved: encoding the same ones again may change bits."""
    return jax.tree.map(functools.partial(jnp.where, has_moved), refill(weight, values), weight)


def is_low_precision(weight: Any) -> bool:
    """Tell whether a weight is encoded, or a float array of fewer than 32 bits."""
    return is_encoded(weight) or (is_float(weight) and jnp.result_type(weight).itemsize < 4)


def own_difference(new: jax.Array, old: jax.Array) -> jax.Array:
    """Compute `new - old` in their own type. Integers wrap around, and wrap back when added."""
    if not is_float(old):
        return _float32_difference(new, old) if old.dtype == bool else new - old
    return _rounded(as_float32(new) - as_float32(old), old)


def _float32_difference(new: jax.Array, old: jax.Array) -> jax.Array:
    # float32 cannot hold every 32-bit integer.
    return new - old if old.dtype in (jnp.int32, jnp.uint32) else as_float32(new) - as_float32(old)


def _step(weight: Any, master: jax.Array, step: jax.Array) -> tuple[Any, jax.Array | None]:
    """Return one weight's update and its next master."""
    if not is_low_precision(weight):
        return step if is_differentiable(weight) else jnp.zeros_like(weight), None
    if isinstance(weight, Encoded):
        return _step_encoded(weight, master, step, own_difference)
    # A step as large as the weight itself may have no exact update in the weight's type. The master
    # then follows the weight, which costs it about one rounding of that step.
    master = master + step
    wanted = _rounded(master, weight)
    reached = _rounded(as_float32(weight) + as_float32(own_difference(wanted, weight)), weight)
    master = where((reached == wanted) | ~jnp.isfinite(reached), master, as_float32(reached))
    # Taken from the final master, the update lets XLA overwrite first one and then the other.
    return own_difference(_rounded(master, weight), weight), master


def _step_encoded(
    weight: Encoded, master: jax.Array, step: jax.Array, difference: Callable[..., jax.Array]
) -> tuple[Encoded, jax.Array]:
    master = master + step
    return jax.tree.map(difference, _refilled(weight, master, any_nonzero(step)), weight), master


def _rounded(master: jax.Array, weight: jax.Array) -> jax.Array:
    # XLA may drop a rounding that is upcast again at once, unless a barrier stands between.
    return lax.optimization_barrier(master.astype(weight.dtype))
