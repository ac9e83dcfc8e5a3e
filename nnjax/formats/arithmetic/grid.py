"""The real numbers that a tensor's codes stand for."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.exact import divide, multiply
from nnjax.formats.fixed_point import wide
from nnjax.formats.requantize import Rule

Bounds = tuple[float | None, float | None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """`value = scale * (code - zero_point)`. Steps are codes less the zero point."""

    scale: jax.Array
    zero_point: jax.Array
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @property
    def zero(self) -> jax.Array:
        return self.zero_point.astype(jnp.float32)

    def steps(self, codes: jax.Array) -> jax.Array:
        return codes.astype(jnp.int32) - self.zero_point

    def values(self, codes: jax.Array) -> jax.Array:
        return multiply(self.steps(codes).astype(jnp.float32), self.scale)

    def codes(self, steps: jax.Array) -> jax.Array:
        return self.saturated(steps.astype(jnp.float32) + self.zero)

    def saturated(self, codes: jax.Array) -> jax.Array:
        limits = np.iinfo(self.dtype)
        return jnp.clip(codes, limits.min, limits.max).astype(self.dtype)

    def clamped(self, codes: jax.Array, bounds: Bounds, rule: Rule) -> jax.Array:
        """Within real bounds, which `rule` rounds to codes."""
        low, high = (
            None if b is None else self.saturated(rule.bound(divide(b, self.scale), self.zero))
            for b in bounds
        )
        return jnp.clip(codes, low, high)

    def ratio(self, other: "Grid") -> jax.Array:
        """The size of one step in steps of `other`, in float32."""
        return divide(self.scale, other.scale)

    def wide_ratio(self, other: "Grid") -> jax.Array:
        return divide(wide(self.scale), wide(other.scale))
