"""Embeddings of tokens and of positions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import Element, ElementError, NnjaxError, any_batch, require_integer
from nnjax.formats.encoded import as_float32, is_encoded
from nnjax.limits import MAX_POSITIONS, require_max_size
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State, WeightRole, key_for
from nnjax.nn.layers.arguments import in_compute_type
from nnjax.nn.layers.initializers import Initializer, initialize, require_initializer
from nnjax.nn.traits import Traits
from nnjax.ops.attention import embed, sinusoids
from nnjax.ops.masks import Masks, any_rearranged, first_mask, mask_of, real_values, zero_padding


@dataclasses.dataclass(frozen=True)
class Embedding(Layer):
    """Look up a row for each index, taking (batch, ...) to (batch, ..., units).

    Float indices are truncated. An index outside the vocabulary is refused where it can be seen
    before compiled code runs, and otherwise gives NaN.

    Attributes:
        vocabulary: The number of rows.
        units: The width of a row.
        weight_initializer: The initialiser of the rows, as in `FullyConnected`.
    """

    vocabulary: int
    units: int
    _: dataclasses.KW_ONLY
    weight_initializer: Initializer = "normal"

    def __post_init__(self) -> None:
        require_integer("vocabulary", self.vocabulary)
        require_integer("units", self.units)
        require_initializer("weight_initializer", self.weight_initializer)

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        shape = (self.vocabulary, self.units)
        return {"weight": initialize(self.weight_initializer, key_for(key, "weight"), shape)}, {}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        weight = params["weight"]
        rows = embed(zero_padding(x, ctx.mask), weight)
        own_type = jnp.float32 if is_encoded(weight) else weight.dtype
        return rows.astype(ctx.precision or own_type), state

    def weight_roles(self) -> Mapping[str, WeightRole]:
        return {"weight": WeightRole("weight", output_axis=0)}

    def _traits(self) -> Traits:
        return Traits(takes_indices=True)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        if not any_rearranged(masks) or (real := real_values(inputs[0], first_mask(masks))) is None:
            return super()._masks_after(masks, inputs, output)
        return mask_of(real[..., None], output.shape)

    def _require_values(self, x: np.ndarray) -> None:
        outside = np.argwhere(~((x > -1) & (x < self.vocabulary)))
        if len(outside):
            first = tuple(outside[0].tolist())
            raise ElementError(
                Element("its input", first, x[first]),
                f", but the vocabulary has {self.vocabulary} entries. "
                f"An index lies from 0 to {self.vocabulary - 1}.",
            )


@dataclasses.dataclass(frozen=True)
class PositionalEncoding(Layer):
    """Add the Transformer's sines and cosines to (batch, ..., time, features).

    Positions count each sequence's real steps.
    """

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if x.ndim < 3:
            raise NnjaxError(
                f"the input has shape {any_batch(x.shape)}, but positions need "
                "(batch, time, features). Put an embedding first, or reshape the input."
            )
        require_max_size("the table of positions", x.shape[-2:], MAX_POSITIONS)
        x = in_compute_type(x, ctx)
        added = at_real_steps(sinusoids(*x.shape[-2:]), x, ctx.mask)
        return (as_float32(x) + added).astype(x.dtype), state


def at_real_steps(table: Any, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The row of a (time, features) table for each step of `x`, counting only real steps."""
    rows = jax.lax.broadcast_to_rank(table, x.ndim)
    if mask is None or mask.ndim < x.ndim - 1:
        return rows
    real = mask if mask.ndim < x.ndim else mask.any(-1)
    steps = jnp.cumsum(real, -1, dtype=jnp.int32) - real.astype(jnp.int32)
    rows = jnp.zeros_like(x, rows.dtype) + rows  # sharded as `x` is
    return jnp.take_along_axis(rows, steps[..., None], -2, mode="clip")
