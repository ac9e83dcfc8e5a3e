"""float8_e5m2: five exponent bits and two mantissa bits."""

import dataclasses

import jax

from nnjax.formats.float8 import Float8
from nnjax.formats.minifloat import E5M2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Float8E5M2(Float8):
    """Values up to 57,344 times their unit's scale, each the high byte of a float16."""

    names = ("float8_e5m2",)
    element = E5M2
    levels = E5M2.levels
