"""Labels that the outputs themselves must reach: standardising them, and checking their size."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from nnjax import nn
from nnjax.data.dataset import Dataset, resized
from nnjax.data.mapped import pieces, take
from nnjax.data.ranges import FLOAT16_MOST
from nnjax.errors import NnjaxError
from nnjax.nn.dense import Product
from nnjax.nn.model import Model, forward, output_masks
from nnjax.nn.structure import Path, Place, placed, single_layers, subtree, trace, undistributed
from nnjax.nn.walk import layer_values
from nnjax.ops.masks import common_mask, covers
from nnjax.train.logits import ends_linearly
from nnjax.train.objective import KEEP_RANGE, Objective, Term

# New layers give about 1, and Adam moves a weight by about its learning rate at each step.
_FAR_FROM_OUTPUTS = 100
# A user's subclass may do more than run its members.
_EXTENSIBLE = (nn.Sequential, nn.Graph)
_LINEAR = (Product, nn.Add, nn.Subtract, nn.BatchNorm, nn.MultiHeadAttention)
_POSITIVE = ("relu", "softplus", "elu", "selu", "gelu", "tanh_gelu", "swish", "mish")


def with_destandardizing(model: Model, objective: Objective, dataset: Dataset) -> Model:
    """The model with an unfitted `Destandardize` after each output that regresses freely."""
    if type(model.network) not in _EXTENSIBLE:
        return model
    if not any(callable(term.loss) or term.loss in ("mse", "mae") for term in objective.terms):
        return model
    for term, outputs, labels, mask in _compared(objective, model, dataset.examples):
        if term.destandardized is not None or not _is_regression(term, outputs, labels):
            continue
        if (center := _may_center(model, term)) is None:
            continue
        steps = [x.shape[1] for x in jax.tree.leaves(dataset.examples.inputs) if x.ndim > 2]
        ends_in_time = (outputs.ndim == 2 and outputs.shape[1] in steps) or (
            mask is not None and mask.ndim == outputs.ndim
        )
        layer = nn.Destandardize(per_feature=not ends_in_time, center=center)
        model = _with_last_layer(model, layer, term.output, objective.outputs or 1, outputs)
    return model


def real_labels(objective: Objective, model: Model, dataset: Dataset, term: Term) -> Iterator[Any]:
    """A term's labels outside the padding, as rows with a column for each output if they fit."""
    examples = dataset.examples
    for _, (labels, mask) in pieces((examples.labels, examples.mask)):
        piece = examples._replace(labels=labels, mask=mask)
        compared = _compared(objective, model, piece, rows=slice(None))
        _, outputs, own, mask = compared[objective.terms.index(term)]
        own = np.asarray(jax.tree.leaves(own)[0])
        own = own.reshape(outputs.shape) if own.size == outputs.size else own[..., None]
        is_masked = mask is not None and covers(mask, own)
        own = own[np.asarray(mask)] if is_masked else own
        yield own.reshape(-1, own.shape[-1] if own.ndim > 1 else 1)


def require_reachable_labels(objective: Objective, model: Model, dataset: Dataset) -> None:
    """Check labels that are not standardised against float16 and against the model's outputs."""
    for term in objective.terms:
        if term.loss not in ("mse", "mae") or term.destandardized is not None:
            continue
        each = (np.abs(own) for own in real_labels(objective, model, dataset, term) if own.size)
        sizes = [(own.max(), np.median(own[:: 1 + len(own) // 1024])) for own in each] or [(0, 0)]
        largest, usual = float(np.max(sizes, 0)[0]), float(np.median(sizes, 0)[1])
        if usual < _FAR_FROM_OUTPUTS and largest <= FLOAT16_MOST:
            continue
        name = f"the label {model.task.label[0]!r}" if len(model.task.label) == 1 else "a label"
        advice = (
            "Standardise it, with standardize = true under [data] for new layers, or with "
            "nn.Destandardize() as the last layer"
        )
        reached = _largest_output(model, dataset, term)
        if model.precision == "float16" and max(reached, FLOAT16_MOST) < largest:
            raise NnjaxError(
                f"{dataset.name}: {name} reaches {largest:g}, which is beyond float16's range "
                f'({FLOAT16_MOST:g}). {advice}; or use precision "bfloat16" or "float32".'
            )
        if usual >= _FAR_FROM_OUTPUTS * max(reached / 10, 1):
            warnings.warn(
                f"{dataset.name}: {name} is usually about {usual:.3g} in size, and the model gives "
                f"at most {reached:.3g}, so training may never reach it. {advice}.",
                stacklevel=2,
            )


def _largest_output(model: Model, dataset: Dataset, term: Term) -> float:
    inputs, mask = take((dataset.examples.inputs, dataset.examples.mask), slice(32))
    outputs = model(*inputs, mask=mask)
    return float(np.abs(outputs if term.output is None else outputs[term.output]).max())


def _compared(
    objective: Objective, model: Model, examples: Any, rows: slice = slice(8)
) -> list[tuple[Term, Any, Any, Any]]:
    """Each term with the shape of its outputs, and its labels and mask, for some examples."""
    labels, mask = take((examples.labels, examples.mask), rows)
    inputs = resized(examples.inputs, len(jax.tree.leaves(labels)[0]))
    outputs = _outputs.eval_shape(objective.network, model.params, model.state, inputs)
    masks = output_masks(objective.network, inputs, mask)
    return [
        (*part[:3], common_mask(part[3])) for part in objective.compared(outputs, masks, labels)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _outputs(network: nn.Layer, params: Any, state: Any, inputs: Any) -> Any:
    return forward(network, params, state, inputs, nn.Context())[0]


def _is_regression(term: Term, outputs: Any, labels: Any) -> bool:
    """Whether the loss grows with the error and depends on nothing else, as Huber's does."""
    if not (hasattr(outputs, "shape") and hasattr(labels, "shape")) or outputs.size != labels.size:
        return False
    if not callable(function := term.loss):
        return term.loss in ("mse", "mae")

    def loss(label: int, error: int) -> float:
        given = jax.numpy.full(outputs.shape, label + error, np.float32)
        return float(function(given, jax.numpy.full(labels.shape, label, labels.dtype)).mean())

    at_one, at_five = ([loss(label, error) for error in (-1, 0, 1)] for label in (1, 5))
    return at_one[0] > at_one[1] < at_one[2] and np.allclose(at_one, at_five)


@dataclasses.dataclass(frozen=True)
class _Maker:
    home: Path
    layer: nn.Layer


def _may_center(model: Model, term: Term) -> bool | None:
    """True if an output takes any value, False if it is meant to be positive, and else None.

    An output that is bounded, or that its user has already scaled, stays as it is.
    """

    values = iter(jax.eval_shape(lambda model: layer_values(model, model.example.zeros()), model))

    def visit(place: Place, layer: nn.Layer, inputs: Any, _: Any) -> Any:
        layer, (_, outputs) = undistributed(layer), next(values)
        maker = inputs[0] if isinstance(layer, KEEP_RANGE) else _Maker(place.home, layer)
        return jax.tree.map(lambda _: maker, outputs)

    maker = trace(model.network, model.example.symbols(), visit)
    maker = maker[term.output or 0] if type(maker) is tuple else maker
    if not isinstance(maker, _Maker):
        return None
    params = subtree(model.params, maker.home)
    if isinstance(params, dict) and np.abs(np.asarray(params.get("bias", 0), float)).max() > 1:
        return None
    activation = maker.layer._without_activation()[1] or "none"
    if activation in _POSITIVE:
        return False
    if activation not in ("none", "leaky_relu"):
        return None
    if isinstance(maker.layer, _LINEAR):
        return True
    return True if jax.tree.leaves(params) and ends_linearly(model, term.output) else None


def _with_last_layer(
    model: Model, layer: nn.Layer, output: int | None, outputs: int, like: Any
) -> Model:
    network, state = _followed_by(model.network, layer, output, outputs), model.state
    (path,) = (
        path
        for path, own in single_layers(network)
        if isinstance(undistributed(own), nn.Destandardize) and not subtree(state, path)
    )
    state = placed(state, path, layer.init(jax.random.key(0), like)[1])
    return dataclasses.replace(model, network=network, state=state)


def _followed_by(network: nn.Layer, layer: nn.Layer, output: int | None, outputs: int) -> nn.Layer:
    """Layers keep their names, and other outputs their last activations."""
    if type(network) is nn.Graph:
        ends = list(network._outputs)
        if len(ends) < outputs:  # one member gives them all
            ends = [f"{ends[0]}/{i}" for i in range(outputs)]
        taken = {*network._chain(), *network.input_names}
        stems = (f"{layer.type_name}_{n}" if n else layer.type_name for n in range(len(taken) + 1))
        name = next(name for name in stems if name not in taken)
        node, ends[output or 0] = nn.Node(layer, ends[output or 0], name=name), name
        return nn.Graph(
            *network.layers, node, input_names=network.input_names, outputs=ends, name=network.name
        )
    assert isinstance(network, nn.Sequential)
    *before, last = network.layers
    if output is None:
        return network._with_layers([*before, last, layer])
    if type(last) in _EXTENSIBLE:
        return network._with_layers([*before, _followed_by(last, layer, output, outputs)])
    names = [f"output_{i}" for i in range(outputs)]
    ends = [layer.type_name if i == output else name for i, name in enumerate(names)]
    routing = nn.Graph(nn.Node(layer, names[output]), input_names=names, outputs=ends)
    return network._with_layers([*before, last, routing])
