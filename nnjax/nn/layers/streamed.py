"""The layers that `nnjax.streaming` puts in place of attention and positional encoding."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import NnjaxError, any_batch, require_integer
from nnjax.limits import MAX_POSITIONS, require_max_size
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State
from nnjax.nn.layers.attention import Attention, in_heads
from nnjax.nn.traits import Traits
from nnjax.ops.integer import positions


@dataclasses.dataclass(frozen=True, kw_only=True)
class CachedAttention(Attention):
    """Attention over a window, whose keys and values start with those of earlier steps.

    The fourth input, (batch, keys, 1), is 2 at the keys that belong to the sequence, and 0 at
    those from before its start. Quantised, it has the scale 2.
    """

    def apply(self, params: Params, state: State, *inputs: Any, ctx: Context) -> OutputAndState:
        if len(inputs) != 4 or not self.window or inputs[3].shape[1:] != (inputs[1].shape[1], 1):
            raise NnjaxError("it needs a window, and a flag for each key. Use nnjax.streaming.")
        q, k, v = in_heads(self, inputs[:3])
        weights = self._weights(q, k, None, self.visible_in_cache(q, inputs[3] > 1))
        return self._output_from(weights, v, ctx), state

    def visible_in_cache(self, query: Any, is_real: jax.Array) -> Any:
        """Which keys each query sees. The last query and the last key are those of one step."""
        queries, keys = query.shape[1], is_real.shape[1]
        ages = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        return ((ages >= 0) & (ages < (self.window or 0)))[None, None] & is_real[
            :, None, None, :, 0
        ]


@dataclasses.dataclass(frozen=True)
class Counter(Layer):
    """Add `step` to int32 positions, which wrap around to zero at 2 ** 23."""

    step: int
    dtype: ClassVar[str] = "int32"

    def __post_init__(self) -> None:
        require_integer("step", self.step)
        require_max_size("the step", (self.step,), MAX_POSITIONS)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        return (x.astype(jnp.int32) + self.step) % positions.PERIOD, state

    def _traits(self) -> Traits:
        return Traits(converts_type=True)


@dataclasses.dataclass(frozen=True)
class Sinusoids(Layer):
    """What `PositionalEncoding` adds to `steps` steps, from the position of the first.

    It takes int32 (batch, 1) to (batch, steps, width).
    """

    steps: int
    width: int

    def __post_init__(self) -> None:
        require_integer("steps", self.steps)
        require_integer("width", self.width)
        rows = max(self.steps, positions.DIGITS * positions.RADIX)
        require_max_size("the table of positions", (rows, self.width), MAX_POSITIONS)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if x.shape[1:] != (1,):
            raise NnjaxError(f"the input has shape {any_batch(x.shape)}. Give one position each.")
        rows = positions.table_rows(x, self.steps)
        angles = jnp.take(positions.digit_angles(self.width), rows, axis=0)
        return jnp.sin(angles.sum(2)).astype(ctx.precision or jnp.float32), state

    def _traits(self) -> Traits:
        return Traits(takes_indices=True)
