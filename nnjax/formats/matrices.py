"""A convolution's kernel as a matrix."""

import dataclasses
import math
from typing import Any

from nnjax.formats.encoded import Carried, is_encoded
from nnjax.formats.prepared import Prepared


def as_matrix(weight: Any) -> Any:
    """A kernel as the (size * in, out) matrix that multiplies its patches, in its own format."""
    shape = (math.prod(weight.shape[:-1]), weight.shape[-1])
    if isinstance(weight, Carried):
        return Carried(as_matrix(weight.weight), weight.carrier.reshape(shape))
    if isinstance(weight, Prepared) and weight.output_axis == len(weight.shape) - 1:
        return dataclasses.replace(weight, form=weight.form._replace(dims=shape, output_axis=1))
    return (weight.decode() if is_encoded(weight) else weight).reshape(shape)
