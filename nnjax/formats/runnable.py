"""A weight in a format that a target runs, wherever that changes no value."""

from nnjax.formats.affine import scales_of
from nnjax.formats.encoded import Weight, format_of, uncarried, widened
from nnjax.formats.ggml import Ggml
from nnjax.formats.hybrid import Hybrid
from nnjax.formats.targets import Target


def runnable(weight: Weight, operator: str, target: Target) -> Weight:
    """For a float input. A format that also rounds the input has no stand-in, and is refused."""
    description = operator, "float32", format_of(weight), scales_of(weight)
    if target.name is None or target.runs(*description):
        return weight
    if isinstance(uncarried(weight), Hybrid | Ggml):
        target.kernel(*description)
    return widened(weight)
