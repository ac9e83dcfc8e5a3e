"""Layers one after another."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nnjax.errors import NnjaxError, located
from nnjax.nn.adapters import as_layer
from nnjax.nn.container import Container, as_input_masks, as_inputs, by_name
from nnjax.nn.layer import Call, Layer
from nnjax.nn.reshaping import Flatten, Reshape
from nnjax.ops.masks import Masks
from nnjax.ops.packing import lined_up


@dataclasses.dataclass(frozen=True, init=False)
class Sequential(Container):
    """Feed each layer's output to the next. A tuple arrives as several inputs.

    Params and state are dicts by layer name.

    Attributes:
        layers: In order. A plain function of arrays counts as one, but cannot be saved.
    """

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Any, name: str | None = None) -> None:
        if not layers:
            raise NnjaxError("there are no layers. Give at least one.")
        object.__setattr__(self, "layers", tuple(map(as_layer, layers)))
        object.__setattr__(self, "name", name)
        self._chain()  # refuses bad names now, where the traceback shows the caller

    def _chain(self) -> Mapping[str, Layer]:
        return by_name(self.layers)

    def _flow(self, inputs: Any, masks: Masks, call: Call) -> tuple[Any, Masks]:
        for name in self._chain():
            with located(name):
                output, masks = call(name, *lined_up(inputs, as_input_masks(masks)))
            inputs = as_inputs(output)
        return output, masks

    def _with_members(self, members: Mapping[str, Layer]) -> Layer:
        return self._with_layers(members.values())

    def _without_activation(self) -> tuple[Layer, str | None]:
        layers = list(self.layers)
        computing = [
            i for i, layer in enumerate(layers) if not isinstance(layer, Flatten | Reshape)
        ]
        if not computing:
            return self, None
        layers[computing[-1]], activation = layers[computing[-1]]._without_activation()
        # Rearranging leaves a sigmoid's meaning alone, but may move a softmax off its axis.
        if activation == "softmax" and computing[-1] < len(layers) - 1:
            return self, None
        return self._with_layers(layers), activation

    def _without_activation_at(self, output: int) -> tuple[Layer, str | None]:
        last, activation = self.layers[-1]._without_activation_at(output)
        return self._with_layers([*self.layers[:-1], last]), activation
