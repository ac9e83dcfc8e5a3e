"""Adam with a byte for each moment."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnjax.formats.encoded import widened
from nnjax.patterns import PyTree

_BLOCK = 256
_GOLDEN = 0x9E3779B9


class Packed(NamedTuple):
    """Codes shaped like their weight, and the largest magnitude of each block of 256."""

    codes: jax.Array
    largest: jax.Array


class Adam8State(NamedTuple):
    step: jax.Array
    mu: PyTree
    nu: PyTree


def adam_8bit(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """`optax.adamw` in a quarter of the memory, with no decay unless it is asked for.

    Codes are spaced finely near zero, and relative to their block (Dettmers et al., 2022). They are
    rounded up or down in turn, so that changes smaller than a step still add up.

    >>> state = adam_8bit(1e-3).init(jnp.zeros(1024))
    >>> sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    2084
    """

    def init(params: PyTree) -> Adam8State:
        mu = jax.tree.map(lambda weight: _zeros(weight, jnp.int8), params)
        nu = jax.tree.map(lambda weight: _zeros(weight, jnp.uint8), params)
        return Adam8State(jnp.zeros((), jnp.int32), mu, nu)

    def update(
        grads: PyTree, state: Adam8State, params: PyTree = None
    ) -> tuple[PyTree, Adam8State]:
        mu = jax.tree.map(lambda _, own: _unpacked(own, 127, 3), grads, state.mu)
        roots = jax.tree.map(lambda _, own: _unpacked(own, 255, 4), grads, state.nu)
        wide = optax.ScaleByAdamState(state.step, mu, jax.tree.map(jnp.square, roots))
        # In float16, the square of an ordinary gradient would vanish.
        grads = jax.tree.map(widened, grads)
        updates, (count, mu, nu) = optax.scale_by_adam(b1, b2, eps).update(grads, wide)
        dither = (count.astype(jnp.uint32) * jnp.uint32(_GOLDEN) >> 8).astype(jnp.float32) / 2**24

        def first(values: jax.Array) -> Packed:
            shares, largest = _shares(values)
            codes = jnp.clip(jnp.floor(127 * jnp.cbrt(shares) + dither), -127, 127)
            return Packed(codes.astype(jnp.int8), largest)

        def second(values: jax.Array) -> Packed:
            shares, largest = _shares(jnp.sqrt(values))
            # Never zero, since it is a divisor.
            codes = jnp.clip(jnp.floor(255 * jnp.sqrt(jnp.sqrt(shares)) + dither), 1, 255)
            return Packed(codes.astype(jnp.uint8), largest)

        return updates, Adam8State(count, jax.tree.map(first, mu), jax.tree.map(second, nu))

    decay = optax.add_decayed_weights(weight_decay) if weight_decay else optax.identity()
    scaling = optax.GradientTransformation(init, update)
    return optax.chain(scaling, decay, optax.scale_by_learning_rate(learning_rate))


def _zeros(weight: jax.Array, dtype: Any) -> Packed:
    blocks = math.ceil(weight.size / _BLOCK)
    return Packed(jnp.zeros(weight.shape, dtype), jnp.zeros(blocks, jnp.float32))


def _in_blocks(values: jax.Array) -> jax.Array:
    return jnp.pad(values.ravel(), (0, -values.size % _BLOCK)).reshape(-1, _BLOCK)


def _like(blocks: jax.Array, values: jax.Array) -> jax.Array:
    return blocks.ravel()[: values.size].reshape(values.shape)


def _shares(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    blocks = _in_blocks(values.astype(jnp.float32))
    largest = jnp.abs(blocks).max(1)
    return _like(blocks / jnp.where(largest > 0, largest, 1)[:, None], values), largest


def _unpacked(packed: Packed, top: int, power: int) -> jax.Array:
    shares = (packed.codes.astype(jnp.float32) / top) ** power
    return _like(_in_blocks(shares) * packed.largest[:, None], shares)
