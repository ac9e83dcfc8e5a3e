"""Stochastic rounding, which trains low-precision weights without float32 master copies."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from nnjax.errors import NnjaxError
from nnjax.formats.adapted import Units
from nnjax.formats.encoded import Dense, as_float32, is_encoded
from nnjax.formats.minifloat import Minifloat
from nnjax.formats.prepared import Prepared
from nnjax.ops.keys import as_key
from nnjax.optim.masters import is_low_precision, own_difference
from nnjax.optim.trees import any_nonzero, arrays_of, is_differentiable
from nnjax.patterns import PyTree, map_named


class RoundingState(NamedTuple):
    key: jax.Array
    inner: optax.OptState


def stochastic_rounding(
    optimizer: optax.GradientTransformation, key: jax.Array | int = 0
) -> optax.GradientTransformationExtraArgs:
    """Run `optimizer` in float32, and round each new weight up or down at random.

    A value a fraction `p` of the way to the next one that its format holds goes there with
    probability `p`. So steps too small to move a weight add up on average, with no master copy.
    Use it in place of `master_weights`. float32 weights are updated as usual.

    Args:
        optimizer: Any Optax transformation. It sees float32 weights and gradients.
        key: A random key or a seed. The state keeps it, and advances it at each step.

    >>> weights = jnp.ones(10_000, jnp.bfloat16)
    >>> tx = stochastic_rounding(optax.sgd(1e-3))
    >>> updates, _ = tx.update(jnp.ones(10_000), tx.init(weights), weights)
    >>> stepped = optax.apply_updates(weights, updates)
    >>> jnp.unique(stepped).tolist(), round(stepped.astype(jnp.float32).mean().item(), 3)
    ([0.99609375, 1.0], 0.999)
    """
    if not hasattr(optimizer, "update"):
        raise NnjaxError(
            f"stochastic_rounding wraps an optimiser, but got {optimizer!r}. Write, for example, "
            "stochastic_rounding(optax.adam(1e-3), key)."
        )
    return stochastic_rounding_except((), optimizer, as_key(key, "key"))


def stochastic_rounding_except(
    names: Collection[str], optimizer: optax.GradientTransformation, key: jax.Array | int
) -> optax.GradientTransformationExtraArgs:
    """Do as `stochastic_rounding` does, but leave the named weights to `optimizer` as stored."""
    inner = optax.with_extra_args_support(optimizer)

    def upcast(name: str, weight: Any) -> Any:
        if name in names:
            return weight
        if not can_round_stochastically(weight):
            raise NnjaxError(
                f"{name or 'the weight'} is {weight.format}, whose encode function does its own "
                "rounding. Train it with master_weights."
            )
        return as_float32(weight)

    def rounded(name: str, weight: Any, values: Any, step: Any, seeds: jax.Array) -> Any:
        return step if name in names else _rounded_update(weight, values, step, seeds)

    def init(params: PyTree) -> RoundingState:
        values = map_named(upcast, arrays_of(params), is_leaf=is_encoded)
        # The copy has a buffer of its own, so that the state can be donated.
        return RoundingState(jnp.copy(as_key(key, "key")), inner.init(values))

    def update(
        grads: PyTree, state: RoundingState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, RoundingState]:
        if params is None:
            raise NnjaxError(
                "stochastic rounding needs the params: call update(grads, state, params)."
            )
        params = arrays_of(params)
        values = map_named(upcast, params, is_leaf=is_encoded)
        steps, stepped = inner.update(jax.tree.map(as_float32, grads), state.inner, values, **extra)
        next_key, own_key = jax.random.split(state.key)
        weights, structure = jax.tree.flatten(params, is_encoded)
        words = jax.random.bits(own_key, (len(weights), 2), jnp.uint32)
        seeds = jax.tree.unflatten(structure, words)
        updates = map_named(rounded, params, values, steps, seeds, is_leaf=is_encoded)
        return updates, RoundingState(next_key, stepped)

    return optax.GradientTransformationExtraArgs(init, update)


def can_round_stochastically(weight: Any) -> bool:
    """Tell whether nnjax knows the values that a weight can hold, as for all but users' formats."""
    whole = weight.whole if isinstance(weight, Units) else weight
    return not isinstance(whole, Prepared) or whole.takes_dither


def _rounded_update(weight: Any, values: jax.Array, step: jax.Array, seeds: jax.Array) -> Any:
    """Return the update that takes a weight to `values + step`, rounded stochastically."""
    if isinstance(weight, Dense):
        return Dense(_rounded_update(weight.values, values, step, seeds))
    if not is_low_precision(weight):
        return step if is_differentiable(weight) else jnp.zeros_like(weight)
    dither = _uniform(seeds, values.shape)
    if not is_encoded(weight):
        rounded = Minifloat.of(weight.dtype).round(values + step, dither)
        return (rounded - values).astype(weight.dtype)
    # Encoding the same values again may change bits.
    if_moved = functools.partial(jnp.where, any_nonzero(step))
    refilled = jax.tree.map(if_moved, weight.refilled(values + step, dither), weight)
    return jax.tree.map(own_difference, refilled, weight)


def _uniform(seeds: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draw float32 numbers in [0, 1) by hashing each position with two random words.

    XLA fuses this into the update, where `jax.random` would fill arrays larger than the weight.
    """
    positions = seeds[0]
    for axis, size in enumerate(shape):
        # The seed is in each term, or XLA would store all positions before a training loop.
        along = lax.broadcasted_iota(jnp.uint32, (1,) * axis + (size,), axis) + seeds[0]
        positions = positions[..., None] * size + along
    bits = _mix(_mix(positions) ^ seeds[1])
    return (bits >> 8).astype(jnp.float32) / 2**24


def _mix(bits: jax.Array) -> jax.Array:
    """Apply MurmurHash3's finaliser, in which each input bit affects all output bits."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
