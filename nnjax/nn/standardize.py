"""Standardising, as part of the model."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.errors import NnjaxError, any_batch
from nnjax.formats.encoded import widened
from nnjax.formats.exact import divide
from nnjax.nn.layer import Context, Layer, Params, State


@dataclasses.dataclass(frozen=True)
class Standardize(Layer):
    """`(x - mean) / scale` for each feature of the last axis, always in float32.

    It comes first in a network. The first `nnjax.fit` takes mean and scale from the real steps of
    its training part; later ones keep them. A constant feature keeps a scale of 1, even if its
    last bits vary, and a table's categories stay 0 or 1. For a regression, that `fit` standardises
    the labels too: see `Destandardize`.
    """

    _keeps_positions: ClassVar[bool] = True

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        mean, scale = jnp.zeros(x.shape[-1], jnp.float32), jnp.ones(x.shape[-1], jnp.float32)
        return {}, {"mean": mean, "scale": scale, "fitted": jnp.array(False)}

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        if x.shape[-1:] != state["mean"].shape:
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}. Its last axis must hold the "
                f"{state['mean'].size} features that the model was built for."
            )
        mean, scale = (lax.broadcast_to_rank(state[name], x.ndim) for name in ("mean", "scale"))
        # A device divides, where XLA would multiply by a reciprocal.
        return (divide if ctx.target else jnp.divide)(widened(x) - mean, scale), state
