"""What layers share that change how another layer runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from nnjax.nn.layer import Layer, WeightRole
from nnjax.ops.masks import Masks


@dataclasses.dataclass(frozen=True)
class Wrapper(Layer, abstract=True):
    """It stands in for `layer`: its name, its masks and the roles of its weights are that one's."""

    layer: Layer

    def output_mask(self, mask: jax.Array) -> Masks:
        return self.layer.output_mask(mask)

    def weight_roles(self) -> Mapping[str, WeightRole]:
        return self.layer.weight_roles()

    def _stacked_axes(self) -> Mapping[str, int]:
        return self.layer._stacked_axes()

    def _output_masks(self, masks: Masks) -> Masks:
        return self.layer._output_masks(masks)

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        return self.layer._masks_after(masks, inputs, output)

    def _default_name(self) -> str:
        return self.layer._default_name()

    def _given_name(self) -> str | None:
        return self.layer._given_name() if self.name is None else self.name

    def _without_activation(self) -> tuple[Layer, str | None]:
        layer, activation = self.layer._without_activation()
        return dataclasses.replace(self, layer=layer), activation
