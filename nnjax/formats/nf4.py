"""nf4: QLoRA's 4-bit NormalFloat (Dettmers et al., 2023), 4.5 bits a weight."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import host
from nnjax.formats import panels
from nnjax.formats.exact import divide
from nnjax.formats.prepared import Dither, Form, read_array, require_names
from nnjax.formats.scaled import Scaled, largest_magnitudes, pack

# Quantiles of the normal distribution, scaled to [-1, 1], with an exact zero.
_NEGATIVE = [-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036]
_POSITIVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Nf4(Scaled):
    """Blocks of 64 inputs, each scaled by its largest magnitude, in float32.

    A file holds them as bitsandbytes does: unit by unit, the earlier value in a byte's high bits.
    """

    names = ("nf4",)
    levels = np.array([*_NEGATIVE, 0.0, *_POSITIVE], np.float32)
    block = 64

    @classmethod
    def quantize(cls, blocks: jax.Array, dither: Dither) -> tuple[jax.Array, jax.Array]:
        xp, scales = host.namespace(blocks), largest_magnitudes(blocks)
        values = divide(blocks, xp.where(scales > 0, scales, 1))
        indices = xp.zeros_like(values, np.uint8)
        for below, above in itertools.pairwise(cls.levels):
            if dither is None:
                is_past = values > (below + above) / 2
            else:
                is_past = values - below > dither * (above - below)
            indices += is_past.astype(np.uint8)
        return indices, scales

    @classmethod
    def from_arrays(cls, form: Form, arrays: Mapping[str, Any]) -> Self:
        require_names(arrays, "codes", "scales")
        units, count = form.units, cls.count_blocks(form.width)
        codes = read_array(arrays, "codes", jnp.uint8, ((units * form.width + 1) // 2,))
        scales = read_array(arrays, "scales", jnp.float32, (units * count,))
        return pack(cls, form, *_by_unit(form, codes, scales))

    def file_arrays(self) -> dict[str, jax.Array]:
        indices, scales = self.unpack()
        return {"codes": _swap_nibbles(panels.pack_nibbles(indices)), "scales": scales.ravel()}


@host.numpy_if_small
def _by_unit(form: Form, codes: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    units, width = form.units, form.width
    indices = panels.unpack_nibbles(_swap_nibbles(codes), units * width)
    return indices.reshape(units, width), scales.reshape(units, Nf4.count_blocks(width))


def _swap_nibbles(packed: jax.Array) -> jax.Array:
    return (packed << 4) | (packed >> 4)
