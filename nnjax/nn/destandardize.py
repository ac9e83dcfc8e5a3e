"""Giving outputs in the labels' units, while the layers before learn standardised ones."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.errors import NnjaxError, any_batch, require_flag
from nnjax.formats.encoded import widened
from nnjax.formats.exact import divide
from nnjax.nn.layer import Context, Layer, Params, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class Destandardize(Layer):
    """`x * scale + mean`, always in float32, to give a regression's outputs in its labels' units.

    It comes last in a network. The first `nnjax.fit` takes mean and scale from the labels of its
    training part; later ones keep them. Training minimises the loss in units of that scale, and
    reports it in the labels' own. `fit` adds this layer itself when it fits a `Standardize`.

    Attributes:
        per_feature: Whether each feature of the last axis has a mean and a scale of its own.
        center: If false, the mean stays 0, so that outputs keep their sign.
    """

    per_feature: bool = True
    center: bool = True

    _keeps_positions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_flag("per_feature", self.per_feature)
        require_flag("center", self.center)

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        features = x.shape[-1] if self.per_feature and x.ndim > 1 else 1
        mean, scale = jnp.zeros(features, jnp.float32), jnp.ones(features, jnp.float32)
        return {}, {"mean": mean, "scale": scale, "fitted": jnp.array(False)}

    def apply(
        self, params: Params, state: State, x: jax.Array, *, ctx: Context
    ) -> tuple[jax.Array, State]:
        if state["mean"].shape not in (x.shape[-1:], (1,)):
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}. Its last axis must hold the "
                f"{state['mean'].size} outputs that the model was built for."
            )
        mean, scale = (lax.broadcast_to_rank(state[name], x.ndim) for name in ("mean", "scale"))
        # A device divides by the reciprocal, with the operator that `Standardize` already needs.
        scaled = divide(widened(x), reciprocal(scale)) if ctx.target else widened(x) * scale
        return scaled + mean, state


def reciprocal(scale: jax.Array) -> jax.Array:
    return divide(jnp.float32(1), scale)
