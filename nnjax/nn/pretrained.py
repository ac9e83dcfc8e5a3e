"""A model as a layer of a new network, which starts from that model's weights."""

import dataclasses
from typing import Any

import jax

from nnjax.errors import NnjaxError, listing
from nnjax.formats.encoded import is_encoded
from nnjax.nn.layer import Context, Layer, Params, State, renamed, require_inputs, run_layer
from nnjax.nn.quantized.layer import with_float_outputs
from nnjax.nn.task import Task
from nnjax.nn.traversal import Place, map_layers
from nnjax.ops.masks import Masks
from nnjax.patterns import KeyPath, named_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class _Pretrained(Layer):
    """A layer whose `init` gives a model's weights. `Model.create` then unwraps it."""

    layer: Layer
    model: Any = dataclasses.field(repr=False)

    def init(self, key: jax.Array, *inputs: Any) -> tuple[Params, State]:
        require_inputs(self.layer, len(inputs))
        own = self.model.params, self.model.state
        found, wanted = named_leaves(own, is_encoded), self._shapes_for(key, inputs)
        if problems := [
            f"{name.partition('/')[2]} is {found[name].shape} and would have to be {like.shape}"
            for name, like in wanted.items()
            if name in found and found[name].shape != like.shape
        ]:
            shapes = [x.shape[1:] for x in self.model.example.arrays]
            raise NnjaxError(
                f"this model's weights are for examples of shape {listing(shapes)}, but it gets "
                f"{listing(x.shape[1:] for x in jax.tree.leaves(inputs))}: {listing(problems)}. "
                "Reshape the inputs, or put a layer before it that does."
            )
        return own

    def apply(self, params: Params, state: State, *inputs: Any, ctx: Context) -> tuple[Any, State]:
        return self._run(params, state, inputs, ctx)[:2]

    def _run(
        self, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
    ) -> tuple[Any, State, Masks]:
        return run_layer(self.layer, params, state, inputs, ctx)

    def _output_masks(self, masks: Masks) -> Masks:
        return self.layer._output_masks(masks)

    def _default_name(self) -> str:
        return "base"

    def _shapes_for(self, key: jax.Array, inputs: tuple[Any, ...]) -> dict[str, Any]:
        if [x.shape[1:] for x in jax.tree.leaves(inputs)] == [
            x.shape[1:] for x in self.model.example.arrays
        ]:
            return {}
        return named_leaves(jax.eval_shape(self.layer.init, key, *inputs), is_encoded)


def pretrained_layer(model: Any) -> Layer:
    """Wrap a `Model`. Its outputs are dequantised, since more layers will read them."""
    return _Pretrained(with_float_outputs(model.network), model)


def unwrap_pretrained(network: Layer) -> tuple[Layer, dict[KeyPath, Any]]:
    """Put each model's network in its place, and give the models by the path of their weights."""
    models = {}

    def unwrapped(place: Place, layer: Layer) -> Layer:
        if not isinstance(layer, _Pretrained):
            return layer
        models[place.owner] = layer.model
        return renamed(layer.layer, layer.name)

    return map_layers(network, unwrapped), models


def inherited_fields(models: dict[KeyPath, Any]) -> dict[str, Any]:
    """The fields that a new model takes from the models inside it."""
    pruned = ("/".join((*path, name)) for path, model in models.items() for name in model.pruned)
    fields: dict[str, Any] = {"pruned": tuple(sorted(pruned))}
    for name in ("precision", "export_target"):
        if len(values := {getattr(model, name) for model in models.values()}) == 1:
            fields[name] = values.pop()
    return fields


def without_labels(task: Task) -> Task:
    """The part of a task that says how inputs are read, which holds for any head."""
    names = "columns", "inputs", "lengths", "window", "categories", "fills", "holdout"
    layout = "stride", "whole_recordings", "row_shape", "group", "header"
    return Task(**{name: getattr(task, name) for name in (*names, *layout)})
