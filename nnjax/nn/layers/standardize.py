"""Standardising inputs, and giving outputs in the labels' units, as part of the model."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from nnjax import host
from nnjax.errors import NnjaxError, any_batch, require_flag
from nnjax.formats.encoded import as_float32
from nnjax.formats.exact import divide
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State
from nnjax.nn.traits import Traits


@dataclasses.dataclass(frozen=True)
class Standardize(Layer):
    """Standardise each feature of the last axis: `(x - mean) / scale`, always in float32.

    It comes first in a network, or after `LogMel`. The first `nnjax.fit` takes mean and scale from
    the real steps of its training part; later ones keep them. A constant feature keeps a scale of
    1, even if its last bits vary, and a table's categories stay 0 or 1. For a regression, that
    `fit` standardises the labels too: see `Destandardize`.
    """

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        mean, scale = host.full(x.shape[-1:], 0), host.full(x.shape[-1:], 1)
        return {}, {"mean": mean, "scale": scale, "fitted": host.full((), False, bool)}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if x.shape[-1:] != state["mean"].shape:
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}. Its last axis must hold the "
                f"{state['mean'].size} features that the model was built for."
            )
        mean, scale = (lax.broadcast_to_rank(state[name], x.ndim) for name in ("mean", "scale"))
        # A runtime divides, where XLA would multiply by a reciprocal.
        return (divide if ctx.target else jnp.divide)(as_float32(x) - mean, scale), state

    def _traits(self) -> Traits:
        return Traits(keeps_positions=True, acts_on_last_axis=True, stays_float32=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Destandardize(Layer):
    """Give a regression's outputs in its labels' units: `x * scale + mean`, always in float32.

    It comes last in a network. The first `nnjax.fit` takes mean and scale from the labels of its
    training part; later ones keep them. Training minimises the loss in units of that scale, and
    reports it in the labels' own. `fit` adds this layer itself when it fits a `Standardize`.

    Attributes:
        per_feature: Whether each feature of the last axis has a mean and a scale of its own.
        center: If false, the mean stays 0, so that outputs keep their sign.
    """

    per_feature: bool = True
    center: bool = True

    def __post_init__(self) -> None:
        require_flag("per_feature", self.per_feature)
        require_flag("center", self.center)

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        features = x.shape[-1] if self.per_feature and x.ndim > 1 else 1
        mean, scale = host.full((features,), 0), host.full((features,), 1)
        return {}, {"mean": mean, "scale": scale, "fitted": host.full((), False, bool)}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if state["mean"].shape not in (x.shape[-1:], (1,)):
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}. Its last axis must hold the "
                f"{state['mean'].size} outputs that the model was built for."
            )
        mean, scale = (lax.broadcast_to_rank(state[name], x.ndim) for name in ("mean", "scale"))
        # A runtime divides by the reciprocal, with the operator that `Standardize` already needs.
        scaled = divide(as_float32(x), reciprocal(scale)) if ctx.target else as_float32(x) * scale
        return scaled + mean, state

    def _traits(self) -> Traits:
        return Traits(
            keeps_positions=True, acts_by_channel=True, acts_on_last_axis=True, stays_float32=True
        )


def reciprocal(scale: jax.Array) -> jax.Array:
    return divide(jnp.float32(1), scale)
