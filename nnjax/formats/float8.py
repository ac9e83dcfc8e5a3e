"""What the float8 formats share: 8-bit floats with a float32 scale for each unit."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import host
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import is_concrete
from nnjax.formats.minifloat import MAX_EXPONENT, MIN_EXPONENT, Minifloat, power_of_two
from nnjax.formats.prepared import Dither, Form, read_array, require_names
from nnjax.formats.scaled import Scaled, largest_magnitudes, pack


@dataclasses.dataclass(frozen=True, repr=False)
class Float8(Scaled):
    """8-bit floats. `encode` gives each unit the smallest power of two at which nothing clips.

    Such a scale changes only exponents, so a value is rounded as a plain cast would round it, but
    small weights do not underflow. It also leaves the other values as they are when it changes.
    """

    element: ClassVar[Minifloat]
    block = None

    @classmethod
    def quantize(cls, blocks: jax.Array, dither: Dither) -> tuple[jax.Array, jax.Array]:
        xp, largest = host.namespace(blocks), largest_magnitudes(blocks)
        highest = MAX_EXPONENT - cls.element.max_exponent
        exponent = xp.clip(cls.element.fitting_exponent(largest), MIN_EXPONENT, highest)
        scales = xp.where(xp.isfinite(largest), power_of_two(exponent), np.nan)
        return cls.element.encode(blocks * power_of_two(-exponent), dither), scales

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        require_names(arrays, "codes", "scale")
        scale = read_array(arrays, "scale", jnp.float32, (form.units,), (1,), ())
        if is_concrete(scale) and (np.asarray(scale) < 0).any():
            raise NnjaxError(f"scale holds {np.min(scale):g}. No scale may be negative.")
        indices = cls.read_float8(form, arrays, form.name)
        return pack(cls, form, indices, _for_each_unit(scale, form.units))

    def file_arrays(self) -> dict[str, jax.Array]:
        indices, scales = self.unpack()
        return {"codes": self.form.from_matrix(indices), "scale": scales[:, 0]}


@host.numpy_if_small
def _for_each_unit(scale: jax.Array, units: int) -> jax.Array:
    return host.namespace(scale).broadcast_to(scale, (units,))[:, None]
