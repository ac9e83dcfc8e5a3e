"""A model seen layer by layer, in the order in which they run."""

from typing import Any, NamedTuple

from nnjax.formats.encoded import Weight, is_encoded
from nnjax.nn.layer import Context, Layer, WeightRole, with_masks
from nnjax.nn.model import Model
from nnjax.nn.structure import Place, single_layers, subtree, trace
from nnjax.ops.masks import Masks, input_masks, zero_padding
from nnjax.patterns import named_leaves


class NamedWeight(NamedTuple):
    value: Weight
    layer: str
    role: str
    output_axis: int | None


def named_weights(model: Model) -> dict[str, NamedWeight]:
    """Every weight by its full name, such as `head/bias`."""
    weights = {}
    for path, layer in single_layers(model.network):
        roles = layer.weight_roles()
        for name, value in named_leaves(subtree(model.params, path), is_encoded).items():
            default = WeightRole("bias" if name.split("/")[-1] == "bias" else "weight")
            full_name = "/".join(filter(None, (*path, name)))
            weights[full_name] = NamedWeight(value, "/".join(path), *roles.get(name, default))
    return weights


def layer_values(model: Model, inputs: tuple[Any, ...], mask: Any = None) -> list[Any]:
    """The inputs and the output of each of `single_layers`, outside training."""
    ctx, outputs = Context(precision=model.precision), []

    def visit(place: Place, layer: Layer, inputs: tuple[Any, ...], masks: Masks) -> Any:
        params, state = subtree(model.params, place.home), subtree(model.state, place.home)
        outputs.append((inputs, layer.apply(params, state, *inputs, ctx=with_masks(ctx, masks))[0]))
        return outputs[-1][1]

    masks = input_masks(inputs, mask)
    trace(model.network, zero_padding(inputs, masks), visit, masks)
    return outputs
