"""The flat form of a model: ops in running order, joined by typed tensors.

`flatten` unwraps containers, TimeDistributed and Quantized once, so that a pass or a back end sees
only leaf layers. `replace` puts changed ops back into the model.

A `Scan` is a `StepInputs` op, the ops of its step with time as a further axis, and `StepOutputs`.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from nnjax.graph.masks import EachMask, LengthMask
from nnjax.nn.layer import Layer, Params, State, layer_name, traits
from nnjax.nn.layers.masking import Mask
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import Quantized
from nnjax.nn.scan import StepInputs, StepOutputs
from nnjax.nn.traits import Traits
from nnjax.nn.traversal import (
    Place,
    layer_shapes,
    map_layers,
    propagate,
    step_shape,
    time_axes,
    unwrap_time,
)
from nnjax.patterns import KeyPath, subtree, with_subtree
from nnjax.targets.quant_params import QuantParams


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """An input of the model or an output of an op. Each is equal only to itself.

    Attributes:
        shape: With a batch of one, and with any time axes.
        dtype: Its type in JAX. Between quantised layers, values travel dequantised, as float32.
        quant: The quantisation parameters that represent its values exactly, if any do.
        source: The path of the op that gives it, or None for an input of the model.
        index: Its position among that op's outputs, or among the model's inputs.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    quant: QuantParams | None = None
    source: KeyPath | None = None
    index: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One leaf layer, with its tensors and its weights.

    Attributes:
        path: The names of the containers around it, and its own.
        layer: The float layer, without TimeDistributed or Quantized.
        inputs: A `Constant` has none.
        owner: The path at which its params and state are stored. It differs if it shares them.
        time_axes: The axis of each TimeDistributed around it, from the outermost in.
        quantized: Its wrapper, if it computes on integers.
        masks: While it is lowered, the mask of each input, if that has padding.
        output_mask: Likewise for its first output.
    """

    path: KeyPath
    layer: Layer
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    params: Params
    state: State
    owner: KeyPath
    time_axes: tuple[int, ...] = ()
    quantized: Quantized | None = None
    masks: EachMask = ()
    output_mask: LengthMask | None = None

    @property
    def name(self) -> str:
        return layer_name(self.layer, self.path)

    @property
    def wrapped(self) -> Layer:
        """The layer as it runs on one time step."""
        if self.quantized is None:
            return self.layer
        return dataclasses.replace(self.quantized, layer=self.layer)

    @property
    def quant(self) -> QuantParams | None:
        """The quantisation parameters of its outputs, if they have any."""
        return self.outputs[0].quant

    @property
    def traits(self) -> Traits:
        return traits(self.wrapped)

    @property
    def step_inputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The inputs as the layer sees them, without the time axes."""
        return tuple(step_shape(x, self.time_axes) for x in self.inputs)

    @property
    def keeps_values(self) -> bool:
        """Whether the outputs hold only values of the op's one input, outside training."""
        return len(self.inputs) == 1 and (self.traits.moves_values or self.traits.is_identity)

    def weight_name(self, weight: str = "weight") -> str:
        return "/".join((*self.owner, weight))

    def but(self, **fields: Any) -> "Op":
        """A copy with these fields changed, to give to `replace`."""
        return dataclasses.replace(self, **fields)


@dataclasses.dataclass(frozen=True, eq=False)
class FlatGraph:
    """A model's ops by path, in running order. Iterating gives the ops."""

    ops: Mapping[KeyPath, Op]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def __iter__(self) -> Iterator[Op]:
        return iter(self.ops.values())

    def producer(self, tensor: Tensor) -> Op | None:
        """The op that gives a tensor, or None for an input of the model."""
        return None if tensor.source is None else self.ops[tensor.source]

    def consumers(self, op: Op) -> list[Op | None]:
        """The op of each use of its outputs. None stands for an output of the model."""
        return self._consumers[op.path]

    def origin(self, tensor: Tensor) -> Tensor:
        """The tensor in which its values were computed or given, before any op only moved them."""
        seen = set[Tensor]()  # a loop may hand a state round without computing it
        while tensor not in seen and (before := self._moved_from(tensor)):
            seen.add(tensor)
            tensor = before
        return tensor

    def before_identities(self, tensor: Tensor) -> Tensor:
        """The earliest tensor that equals this one outside training."""
        while (op := self.producer(tensor)) and op.keeps_values and op.traits.is_identity:
            tensor = op.inputs[0]
        return tensor

    @functools.cached_property
    def loops(self) -> Mapping[KeyPath, Op]:
        """The last op of each `Scan`, by the path of its first."""
        firsts = (op.path for op in self if type(op.layer) is StepInputs)
        return {path: self.ops[*path[:-1], "outputs"] for path in firsts}

    def _moved_from(self, tensor: Tensor) -> Tensor | None:
        if (op := self.producer(tensor)) is None:
            return None
        if op.path in self.loops:  # a state comes from the step before
            return (self.loops[op.path] if tensor.index else op).inputs[tensor.index]
        if type(op.layer) in (StepOutputs, Mask):
            return op.inputs[tensor.index]
        return op.inputs[0] if op.keeps_values else None

    def readers(self, op: Op) -> Iterator[Op | None]:
        """The ops that compute with an op's outputs, looking past those that only move values."""
        for consumer in self.consumers(op):
            yield from self.readers(consumer) if consumer and consumer.keeps_values else [consumer]

    def is_shared(self, op: Op) -> bool:
        """Whether another op has the same weights."""
        return self._owners[op.owner] > 1

    @functools.cached_property
    def _consumers(self) -> Mapping[KeyPath | None, list[Op | None]]:
        consumers = collections.defaultdict(list)
        for op in (*self, None):
            for tensor in op.inputs if op else self.outputs:
                consumers[tensor.source].append(op)
        return consumers

    @functools.cached_property
    def _owners(self) -> Mapping[KeyPath, int]:
        return collections.Counter(op.owner for op in self)


def flatten(model: Model) -> FlatGraph:
    """The model as a flat graph. Nothing is computed, so it also works under `jit`.

    It follows the containers' wiring. Call `require_plain_containers` first wherever it matters
    that a user's subclass of one may do more than that.

    >>> from nnjax import nn
    >>> network = nn.TimeDistributed(nn.Sequential(nn.FullyConnected(4), nn.Dropout(0.1)))
    >>> graph = flatten(Model.create(network, jax.numpy.ones((1, 7, 3))))
    >>> [(op.name, op.time_axes, op.outputs[0].shape) for op in graph]
    [('fully_connected', (1,), (1, 7, 4)), ('dropout', (1,), (1, 7, 4))]
    """
    shapes = layer_shapes(model.network, model.params, model.state, model.example, model.precision)
    ops = {}

    def visit(place: Place, outer: Layer, given: tuple[Any, ...], _: Any) -> Any:
        layer = unwrap_time(outer)
        quantized = layer if type(layer) is Quantized else None
        op = Op(
            place.path,
            quantized.layer if quantized else layer,
            () if traits(layer).is_constant else tuple(jax.tree.leaves(given)),
            (),
            subtree(model.params, place.owner),
            subtree(model.state, place.owner),
            place.owner,
            time_axes(outer),
            quantized,
        )
        arrays, structure = jax.tree.flatten(shapes[op.path][1])
        outputs = _tensors(arrays, _output_quant(op), op.path)
        if type(layer) is StepOutputs:
            pairs = zip(outputs, op.inputs, strict=True)
            outputs = tuple(dataclasses.replace(y, quant=x.quant) for y, x in pairs)
        ops[op.path] = op.but(outputs=outputs)
        return jax.tree.unflatten(structure, ops[op.path].outputs)

    inputs = _tensors(model.example.arrays)
    outputs = propagate(model.network, model.example.structure.unflatten(inputs), visit)
    return FlatGraph(ops, inputs, tuple(jax.tree.leaves(outputs)))


def replace(model: Model, ops: Iterable[Op]) -> Model:
    """The model with the layer, params and state of each op at its path. All names stay."""
    layers, params, state = {}, model.params, model.state
    for op in ops:
        layers[op.path] = op.wrapped
        params = with_subtree(params, op.owner, op.params)
        state = with_subtree(state, op.owner, op.state)
    network = map_layers(model.network, lambda place, layer: layers.get(place.path, layer))
    return dataclasses.replace(model, network=network, params=params, state=state)


def _tensors(
    arrays: Iterable[Any], quant: QuantParams | None = None, source: KeyPath | None = None
) -> tuple[Tensor, ...]:
    return tuple(Tensor(x.shape, x.dtype.name, quant, source, i) for i, x in enumerate(arrays))


def _output_quant(op: Op) -> QuantParams | None:
    if op.quantized:
        return op.quantized.quant(op.state, op.quantized.tensor_names(len(op.inputs))[-1])
    return op.inputs[0].quant if op.keeps_values else None
