"""float8_e4m3fn: four exponent bits and three mantissa bits."""

import dataclasses

import jax

from nnjax.formats.float8 import Float8
from nnjax.formats.minifloat import E4M3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Float8E4M3(Float8):
    """Values up to 448 times their unit's scale. The more precise float8, and usual for weights."""

    names = ("float8_e4m3fn",)
    element = E4M3
    levels = E4M3.levels
