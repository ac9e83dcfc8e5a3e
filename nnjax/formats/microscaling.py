"""What the OCP microscaling (MX) formats share: blocks of 32 small floats with an E8M0 scale."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from nnjax import host
from nnjax.formats.encoded import is_concrete
from nnjax.formats.exact import multiply
from nnjax.formats.minifloat import MAX_EXPONENT, Minifloat, exponent_of, power_of_two
from nnjax.formats.prepared import Dither, require_within
from nnjax.formats.scaled import Scaled, largest_magnitudes

_BIAS, _NAN = 127, 255  # of E8M0, a byte that holds only an exponent


@dataclasses.dataclass(frozen=True, repr=False)
class Microscaled(Scaled):
    """A block's scale gives its largest value the element type's top exponent, where it may clip.

    Stochastic rounding takes the next scale instead, or the largest weight could never grow.
    """

    element: ClassVar[Minifloat]
    block = 32

    @classmethod
    def quantize(cls, blocks: jax.Array, dither: Dither) -> tuple[jax.Array, jax.Array]:
        xp, largest, element = host.namespace(blocks), largest_magnitudes(blocks), cls.element
        if dither is None:
            exponent = exponent_of(largest) - element.max_exponent
        else:
            exponent = element.fitting_exponent(largest)
        exponent = xp.clip(exponent, -_BIAS, MAX_EXPONENT - element.max_exponent)
        scales = xp.where(xp.isfinite(largest), exponent + _BIAS, _NAN).astype(np.uint8)
        return element.encode(blocks * power_of_two(-exponent), dither), scales

    @classmethod
    def dequantize(cls, levels: jax.Array, scales: jax.Array) -> jax.Array:
        # The smallest scale is subnormal in float32, but twice that is not.
        doubled = power_of_two(scales.astype(np.int32) - _BIAS + 1)
        doubled = host.namespace(scales).where(scales == _NAN, np.nan, doubled)
        return multiply(multiply(levels, 0.5), doubled)

    @classmethod
    def require_finite_scales(cls, scales: Any) -> None:
        """Raise for a scale that is NaN, or so large that its block could overflow float32."""
        if is_concrete(scales):
            highest = _BIAS + MAX_EXPONENT - cls.element.max_exponent
            require_within("a block's scale", scales, 0, highest)
