"""`Requantize`, with which an expansion says where values change their integer type."""

import dataclasses

import jax

from nnjax.errors import require_flag
from nnjax.nn.layer import Context, Layer, OutputAndState, Params, State
from nnjax.nn.traits import Traits


@dataclasses.dataclass(frozen=True)
class Requantize(Layer):
    """Pass values on. Once quantised, they have the type that goes with the nearest weights.

    Attributes:
        wide: Whether they are int16 in place of int8. So are then the results of the layers in the
            same container that depend on them, up to the next `Requantize`.
    """

    wide: bool = False

    def __post_init__(self) -> None:
        require_flag("wide", self.wide)

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        return x, state

    def _traits(self) -> Traits:
        return Traits(keeps_range=True, keeps_positions=True, acts_on_last_axis=True)


def is_wide(layer: Layer) -> bool:
    return isinstance(layer, Requantize) and layer.wide
