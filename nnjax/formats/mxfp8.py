"""mxfp8: the microscaling format with E4M3 elements, 8.25 bits a weight."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnjax.formats.microscaling import Microscaled
from nnjax.formats.minifloat import E4M3
from nnjax.formats.prepared import Form, read_array, require_names
from nnjax.formats.scaled import pack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Mxfp8(Microscaled):
    """A file holds the elements in the weight's shape, and the scales as (units, blocks)."""

    names = ("mxfp8",)
    element = E4M3
    levels = E4M3.levels

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        require_names(arrays, "codes", "scales")
        scales = read_array(arrays, "scales", jnp.uint8, (form.units, cls.count_blocks(form.width)))
        cls.require_finite_scales(scales)
        return pack(cls, form, cls.read_float8(form, arrays, jnp.float8_e4m3fn), scales)

    def file_arrays(self) -> dict[str, jax.Array]:
        indices, scales = self.unpack()
        return {"codes": self.form.from_matrix(indices), "scales": scales}
