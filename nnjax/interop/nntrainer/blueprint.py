"""A network from an .ini, with all that is needed to read its .bin and .dat."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from nnjax import nn
from nnjax.interop.nntrainer.losses import SCORES
from nnjax.interop.nntrainer.section import Shape
from nnjax.interop.nntrainer.slots import Slot


class Port(NamedTuple):
    """An input or an output of the model. An output with a `loss` takes a label."""

    section: str
    shape: Shape
    loss: str | None = None


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A translated network.

    Attributes:
        inputs: In the order in which the model takes them, which is also a .dat's.
        outputs: In file order.
        label_order: The positions of the outputs whose labels a .dat holds, in its order.
        slots: The weights, in a .bin's order.
        compute: The type of the activations.
        storage: The type of the weights, unless a layer has its own.
    """

    network: nn.Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    label_order: tuple[int, ...]
    slots: tuple[Slot, ...]
    compute: str
    storage: str

    @property
    def loss(self) -> Any:
        """For `fit`. None if the .ini has no loss."""
        losses = tuple(port.loss and SCORES[port.loss] for port in self.outputs)
        return losses if len(losses) > 1 and any(losses) else losses[0]

    @property
    def loss_name(self) -> str | None:
        """The loss of nnjax that has the same value, if there is one."""
        (_, (channels, height, width), loss), *others = self.outputs
        names: Mapping[str | None, str | None] = {
            "mse": "mse",
            "cross_sigmoid": "binary_cross_entropy",
            "cross_softmax": "cross_entropy" if channels == height == 1 < width else None,
        }
        return None if others else names.get(loss)
