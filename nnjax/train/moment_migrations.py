"""Reading the moments of `adam_8bit` from a checkpoint that the first release wrote."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnjax.optim.moments import Adam8State, Logarithms, Ratios, in_blocks, shaped_like
from nnjax.optim.trees import map_states
from nnjax.patterns import PyTree


class _PowerCoded(NamedTuple):
    """One of `adam_8bit`'s moments, each value a power of its fraction of its block's largest."""

    codes: jax.Array
    largest: jax.Array

    def decode(self, top: int, power: int) -> jax.Array:
        fractions = (in_blocks(self.codes).astype(jnp.float32) / top) ** power
        return shaped_like(fractions * self.largest[:, None], self.codes)


def as_stored(opt_state: PyTree) -> PyTree:
    """A stand-in for a state, with the names, shapes and types that it had in that release."""

    def earlier(moment: Any) -> _PowerCoded:
        return _PowerCoded(*moment[:2])

    return map_states(Logarithms | Ratios, earlier, opt_state)


def upgraded(opt_state: PyTree) -> PyTree:
    """What was read in the form of `as_stored`, with the same moments in the current encoding."""

    def current(state: Adam8State) -> Adam8State:
        mu = map_states(_PowerCoded, lambda moment: moment.decode(127, 3), state.mu)
        nu = map_states(_PowerCoded, lambda root: root.decode(255, 4) ** 2, state.nu)
        return Adam8State.of(jnp.asarray(state.step), mu, nu)

    return map_states(Adam8State, current, opt_state)
