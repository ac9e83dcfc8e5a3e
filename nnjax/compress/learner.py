"""The form of a model that learns on a board: frozen integers in front, and float32 behind."""

import dataclasses
import itertools
from collections.abc import Collection

from nnjax import nn
from nnjax.compress.lora import merge_lora
from nnjax.errors import NnjaxError
from nnjax.formats.affine import Affine, Hybrid
from nnjax.formats.encoded import Weight, as_float32, is_encoded
from nnjax.formats.ggml import Ggml
from nnjax.graph.ir import FlatGraph, Op, flatten, replace
from nnjax.nn.cutting import with_input_layer
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import QUANTIZED_DTYPES, with_float_ends, with_float_outputs
from nnjax.nn.traversal import require_plain_containers, unwrapped_layers
from nnjax.nn.weights import mark_pruned, named_weights, pruned_weights, with_only_pruned_zeros
from nnjax.patterns import KeyPath, map_named, named_leaves
from nnjax.train.options import Trainable
from nnjax.train.standardize import require_fitted
from nnjax.train.step.trainable import TrainableParts, select_trainable


def learner(model: Model, trainable: Trainable) -> Model:
    """The model that `export(model, "m.c", learn=trainable)` starts from and trains.

    The layers before the first trained one stay as they are, with fixed ranges and the rounding of
    `tflm`. The others compute in float32: a trained weight becomes float32, and a frozen one keeps
    its integers. Nothing is random, and batch norms use their moving statistics. So `fit`, with
    the same `trainable`, a `batch_size` of 1 and no `shuffle`, takes the steps that the board does.

    Args:
        model: A float or quantised model. It is not changed.
        trainable: The parts that learn, as `fit` takes them, but without LoRA.

    >>> import jax.numpy as jnp
    >>> from nnjax import quantize
    >>> x = jnp.linspace(-1, 1, 64).reshape(8, 8)
    >>> layers = nn.FullyConnected(4, name="body"), nn.FullyConnected(2, name="head")
    >>> small = quantize(Model.create(nn.Sequential(*layers), x), "int8", calibration=x)
    >>> start = learner(small, "last 1")
    >>> start.params["body"]["weight"].format, start.params["head"]["weight"].dtype.name
    ('int8', 'float32')
    """
    model = merge_lora(model)
    return learner_of_parts(model, select_parts(model, trainable))


def select_parts(model: Model, trainable: Trainable) -> TrainableParts:
    """The parts of a model without LoRA that `trainable` names."""
    adapted, parts = select_trainable(trainable, model)
    if named_weights(adapted).keys() != named_weights(model).keys():
        raise NnjaxError(
            'a board does not train LoRA. Let it learn the last layers, "biases", or a range of '
            'units, such as "units 0:8".'
        )
    return parts


def learner_of_parts(model: Model, parts: TrainableParts) -> Model:
    """The `learner` of a model without LoRA. That of a learner is the learner itself."""
    require_plain_containers(model.network)
    require_fitted(model)
    graph, pruned = flatten(model), pruned_weights(model)
    behind = learning_ops(graph, parts.names)
    starts = named_leaves(with_only_pruned_zeros(model), is_encoded)

    def in_floats(op: Op) -> Op:
        def stored(name: str, weight: Weight) -> Weight:
            name = op.weight_name(name)
            return as_float32(starts[name]) if name in parts.names else _for_float_inputs(weight)

        own = op.quantized.initial_state(op.params, len(op.inputs)) if op.quantized else ()
        state = {name: value for name, value in op.state.items() if name not in own}
        params = map_named(stored, op.params, is_leaf=is_encoded)
        return op.but(quantized=None, params=params, state=state)

    ops = [_deterministic(in_floats(op) if op.path in behind else op) for op in graph]
    result = replace(model, ops)
    network = with_float_outputs(result.network)
    result = dataclasses.replace(result, network=network, precision="float32")
    readers = {
        origin.index: (op, position)
        for op in graph
        if op.path in behind and op.quantized and op.quantized.takes_codes
        for position, origin in enumerate(map(graph.origin, op.inputs))
        if origin.source is None and origin.dtype in QUANTIZED_DTYPES
    }
    for index, reader in readers.items():
        if (dequantizing := _dequantizing(result, index, *reader)) is None:
            return mark_pruned(_with_real_inputs(result), pruned)
        result = dequantizing
    return mark_pruned(result, pruned)


def learning_ops(graph: FlatGraph, trained: Collection[str]) -> set[KeyPath]:
    """The paths of the ops that have trained weights, and of all that compute with their results.

    Ops that share weights go together, since those have one format.
    """
    owners = {
        op.owner
        for op in graph
        if any(op.weight_name(name) in trained for name in named_leaves(op.params, is_encoded))
    }
    paths = set[KeyPath]()
    while found := [
        op
        for op in graph
        if op.path not in paths
        and (op.owner in owners or any(x.source in paths for x in op.inputs))
    ]:
        paths.update(op.path for op in found)
        owners.update(op.owner for op in found)
    return paths


def _deterministic(op: Op) -> Op:
    """The op, computing in training what it does on a board."""
    layer, wrapper = op.layer, op.quantized
    if op.traits.is_random and op.traits.is_identity:
        layer = nn.Activation("none")
    elif op.traits.is_random and op.traits.is_built_in and hasattr(layer, "dropout"):
        layer = dataclasses.replace(layer, dropout=0.0)  # type: ignore[call-arg]
    elif isinstance(layer, nn.BatchNorm):
        layer = dataclasses.replace(layer, statistics="moving")
    wrapper = wrapper and dataclasses.replace(wrapper, ranges="fixed", target="tflm")
    return op.but(layer=layer, quantized=wrapper)


def _for_float_inputs(weight: Weight) -> Weight:
    """A frozen weight in a format that does not quantise its layer's input."""
    if isinstance(weight, Hybrid):
        arrays = weight.cells, weight.scale, weight.zero_point, weight.sums
        return Affine(weight.form._replace(name="int8"), *arrays)
    return as_float32(weight) if isinstance(weight, Ggml) else weight


def _dequantizing(model: Model, index: int, reader: Op, position: int) -> Model | None:
    """The model with a layer that takes an integer input as its `reader` used to, if one fits."""
    assert reader.quantized
    arrival, taken = reader.quantized.arrival(position), unwrapped_layers(model.network)
    names = (f"dequantize_{number}" for number in itertools.count())
    name = next(own for own in names if all(path[:1] != (own,) for path in taken))
    layer = nn.Quantized(
        nn.Activation("none"),
        dtype=reader.quantized.dtype_of(arrival),
        target="tflm",
        ranges="fixed",
        takes_codes=True,
        value_types=(reader.quantized.raw_dtype(position),),
        name=name,
    )
    network = with_input_layer(model.network, index, len(model.example.arrays), layer)
    state = model.state | {name: dict.fromkeys(["input_0", "result"], reader.state[arrival])}
    return None if network is None else dataclasses.replace(model, network=network, state=state)


def _with_real_inputs(model: Model) -> Model:
    arrays = tuple(
        x.update(dtype="float32") if x.dtype.name in QUANTIZED_DTYPES else x
        for x in model.example.arrays
    )
    example = dataclasses.replace(model.example, arrays=arrays)
    return dataclasses.replace(model, network=with_float_ends(model.network), example=example)
