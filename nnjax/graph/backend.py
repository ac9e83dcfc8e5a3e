"""The part of exporting that all back ends share.

A back end is a `Backend`, which collects its output, and a table from primitive layer types to
the functions that emit their operators. `simplify` rewrites a model into those primitives.
`lower` then calls the table for each op, having dealt with everything around the layer: it folds
time into the batch, places the quantise and dequantise steps, quantises constants, and checks
that the target can compute each integer operator.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import as_float32, format_of
from nnjax.graph.expand import expand
from nnjax.graph.ir import FlatGraph, Op, Tensor, flatten
from nnjax.graph.loops import LoopPlan, Typed, step_graph, with_whole_loops
from nnjax.graph.masks import LengthMask, LengthMasks
from nnjax.graph.passes import fold_batch_norm
from nnjax.graph.sound import sound_inputs
from nnjax.limits import MAX_POSITIONS
from nnjax.nn.layer import Layer, traits
from nnjax.nn.layers.masking import Less, Mask, Where
from nnjax.nn.model import Model
from nnjax.nn.quantized.operands import Operands
from nnjax.nn.quantized.operators import activate
from nnjax.nn.scan import Scan, StepInputs
from nnjax.nn.traversal import leaf_layers, require_plain_containers
from nnjax.ops import integer
from nnjax.ops.audio import PCM
from nnjax.patterns import KeyPath, subtree
from nnjax.targets.arithmetic.conversions import POSITION_DEPENDENT
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import Target, find_target

Shape = tuple[int, ...]

# Each function takes the back end, the op and a view of each input, and returns a view of each
# output. The op has no time axes and no wrapper. If `op.quant` is set, it computes on integers,
# and its params are the integer weight and bias.
Lowerings = Mapping[type[Layer], Callable[..., Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """An array of the model, as a view of the back end's tensor that holds its values in order.

    Attributes:
        tensor: The back end's number for that tensor.
        shape: The array's shape. The tensor is reshaped only when an operator needs that.
        quant: The tensor's quantisation parameters, or None if it holds real values.
        stays_quantized: Whether the model too has integers here, as with `io="integer"`. Otherwise
            it has their dequantised values.
        data: The values, if they come from a `Constant` layer. Axes along which the layer only
            repeats them, such as time, have a stride of 0.
        real_dtype: Its type if it has no `quant`: float32, or an integer type such as an index's.
    """

    tensor: int
    shape: Shape
    quant: QuantParams | None = None
    stays_quantized: bool = False
    data: np.ndarray | None = None
    real_dtype: str = "float32"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        return self.quant.dtype if self.quant else self.real_dtype

    def reshape(self, *shape: int) -> Self:
        rest = self.size // abs(math.prod(shape))
        shape = tuple(rest if n == -1 else n for n in shape)
        data = None if self.data is None else self.data.reshape(shape)
        return dataclasses.replace(self, shape=shape, data=data)


class Backend(abc.ABC):
    """The exported program under construction.

    Attributes:
        target: The runtime that it is written for.
        targets: All runtimes that must give the model's numbers for it, starting with `target`.
        layer: The name of the layer that is being lowered.
        length: The int32 input that counts a sequence's real steps, if the program takes one.
        most_steps: The greatest such length.
    """

    def __init__(self, *targets: str) -> None:
        self.targets = [find_target(name) for name in targets]
        self.target, self.layer = self.targets[0], ""
        self.length: View | None = None
        self.most_steps = 0

    @abc.abstractmethod
    def new_tensor(
        self, shape: Shape, quant: QuantParams | None = None, role: str = "", dtype: str = "float32"
    ) -> View:
        """Add a tensor that no operator computes, such as an input."""

    @abc.abstractmethod
    def embed(self, data: np.ndarray, quant: QuantParams | None = None) -> View:
        """Store the values of a `Constant` layer. The view has them as its `data`."""

    @abc.abstractmethod
    def convert(self, x: View, quant: QuantParams | None) -> View:
        """Quantise or requantise a tensor, or dequantise it if `quant` is None."""

    @abc.abstractmethod
    def cast(self, x: View, dtype: str) -> View:
        """Convert the numbers that a tensor stores to another type, whatever they stand for."""


class Padding(NamedTuple):
    """What a program that takes a length needs.

    Attributes:
        zero: Zeroes the padding of a tensor, given the back end, a view and its thresholds.
    """

    masks: LengthMasks
    zero: Callable[[Any, View, np.ndarray], View]


class InputEncoding(NamedTuple):
    """How the values of one of a model's inputs are standardised and quantised, and by whom.

    Attributes:
        quant: The parameters with which it is first quantised, after any standardising.
        is_quantized: Whether the caller standardises and quantises it, and not the model.
        standardization: The `mean` and `scale` of each feature, if it is standardised.
        raw_dtype: If it `is_quantized`, the integer type of the original data, such as pixels.
        real_dtype: The type that the program takes, unless it `is_quantized`. It is the model's own
            integer type if a `Cast` reads the input, and int32 for an `Embedding`'s indices.
        vocabulary: If indices come from it, how many rows all the embeddings that they reach have.
        sample_rate: Its rate, if it is sound that only `LogMel` reads. As int16, it is `PCM`.
    """

    shape: Shape
    quant: QuantParams | None = None
    is_quantized: bool = False
    standardization: dict[str, np.ndarray] | None = None
    raw_dtype: str | None = None
    real_dtype: str = "float32"
    vocabulary: int | None = None
    sample_rate: int | None = None

    @property
    def is_raw(self) -> bool:
        """Whether the program takes the original data's integers, as a tensor of scale 1."""
        return self.quant is not None and self.raw_dtype == self.quant.dtype


def simplify(
    model: Model, primitives: Collection[type[Layer]], untouched: Collection[KeyPath] = ()
) -> Model:
    """Expand each layer whose type is not among `primitives`, and fold batch norms into weights.

    The layers at the `untouched` paths keep their form and their weights.
    """
    require_plain_containers(model.network)
    model = expand(model, lambda op: type(op.layer) not in primitives and op.path not in untouched)
    # Folding into a weight of any other format would change that format.
    linear = (path for path, layer in leaf_layers(model.network) if traits(layer).is_linear)
    weights = {path: subtree(model.params, path).get("weight") for path in linear}
    in_float32 = [p for p, w in weights.items() if w is not None and format_of(w) == "float32"]
    if untouched:
        graph = flatten(model)
        read = {x.source for path in untouched for x in graph.ops[path].inputs}
        in_float32 = [path for path in in_float32 if path not in read and path not in untouched]
    return fold_batch_norm(model, in_float32)


def lower(
    graph: FlatGraph,
    backend: Backend,
    lowerings: Lowerings,
    padding: Padding | None = None,
    dequantizes: bool = True,
) -> tuple[list[View], list[View]]:
    """Emit the operators of a graph, for a batch of one, and return its inputs and outputs.

    With `padding`, the length is the last input, and padded outputs are zero. Unless it
    `dequantizes`, an output that is computed on integers stays so.

    Raises:
        NnjaxError: Naming all layers that cannot be exported, each with its reason.
    """

    def zeroed(x: View, mask: LengthMask | None) -> View:
        return padding.zero(backend, x, mask.real) if padding and mask else x

    encodings = input_encodings(graph)
    inputs = given = [_input(backend, encoding) for encoding in encodings]
    if padding:
        backend.length = backend.new_tensor((1,), role="length", dtype="int32")
        backend.most_steps = max(own.real.size for own in padding.masks.inputs if own)
        # Quantising turns NaN into some number, which is as good as any other in the padding.
        # Of sound, the few frames are zeroed in place of the many samples.
        given = [
            x if own.quant or own.sample_rate else zeroed(x, mask)
            for x, own, mask in zip(inputs, encodings, padding.masks.inputs, strict=True)
        ]
        inputs, graph = [*inputs, backend.length], _with_masks(graph, padding.masks)
    outputs, refusals = _lower_ops(graph, backend, lowerings, given)
    if refusals:
        raise NnjaxError(
            f"these layers cannot be exported for {backend.target}:\n  " + "\n  ".join(refusals)
        )
    backend.layer = "output"
    outputs = list(map(zeroed, outputs, padding.masks.outputs)) if padding else outputs
    return inputs, [
        dequantized(backend, y) if dequantizes and y.quant and not y.stays_quantized else y
        for y in outputs
    ]


def _with_masks(graph: FlatGraph, masks: LengthMasks) -> FlatGraph:
    ops = {
        path: graph.ops[path].but(masks=inputs, output_mask=outputs[0])
        for path, (inputs, outputs) in masks.ops.items()
    }
    return dataclasses.replace(graph, ops={path: ops[path] for path in graph.ops})


def _lower_ops(
    graph: FlatGraph,
    backend: Backend,
    lowerings: Lowerings,
    inputs: Sequence[View],
    scope: str = "",
) -> tuple[list[View], list[str]]:
    """The views of a graph's outputs, and the reason for each op that cannot be exported."""
    views = dict(zip(graph.inputs, inputs, strict=True))
    lowering, refusals = _OpLowering(backend, lowerings), []
    read = {*graph.outputs, *(x for op in graph for x in op.inputs)}
    for op in with_whole_loops(graph):
        backend.layer = scope + exported_name(op)
        op = op.but(masks=op.masks or (None,) * len(op.inputs))
        try:
            given = [views[x] for x in op.inputs]
            if op.keeps_values and not given[0].quant and given[0].data is None:
                given = [_quantized_early(backend, graph, op, *given)]
            outputs = lowering._replace(is_read=op.outputs[0] in read).run(op, given)
        except NnjaxError as error:
            refusals.append(f"{backend.layer}: {error}")
            outputs = [backend.new_tensor(y.shape) for y in op.outputs]
        views.update(zip(op.outputs, outputs, strict=True))
    return [views[y] for y in graph.outputs], refusals


def exported_name(op: Op) -> str:
    """An op's name in an exported file. A network of one layer has the name of its outer type."""
    return nn.TimeDistributed.type_name if op.time_axes and not op.path else op.name


def input_encodings(graph: FlatGraph) -> list[InputEncoding]:
    """Find how each input is encoded, from the first ops that compute with it."""
    vocabularies = _vocabularies(graph)
    found = {x: InputEncoding(x.shape, vocabulary=vocabularies.get(x)) for x in graph.inputs}
    for op in graph:
        for position, tensor in enumerate(op.inputs):
            x = _before_standardizing(graph, tensor)
            if x not in found or found[x].quant:
                continue
            if isinstance(op.layer, nn.Standardize) and graph.before_identities(tensor) is x:
                constants = {name: np.asarray(op.state[name]) for name in ("mean", "scale")}
                found[x] = found[x]._replace(standardization=constants)
            reads_type = type(op.layer) is nn.Cast or op.traits.takes_sound
            if reads_type and graph.origin(tensor) is x and "int" in x.dtype:
                found[x] = found[x]._replace(real_dtype=x.dtype)
            if op.traits.takes_indices and graph.origin(tensor) is x and "int" in x.dtype:
                found[x] = found[x]._replace(real_dtype="int32")
            if not op.quantized or op.traits.takes_indices:
                continue
            quant = _arrival_quants(op)[position]
            is_quantized = op.quantized.takes_codes and x.dtype == quant.dtype
            found[x] = found[x]._replace(
                quant=quant,
                is_quantized=is_quantized,
                raw_dtype=op.quantized.raw_dtype(position) if is_quantized else None,
            )
            # Nothing could tell raw data from quantised values of the same type, so they are made
            # the same, and the program itself standardises and requantises them.
            if found[x].is_raw:
                unit = QuantParams(x.dtype, 1.0, 0)
                found[x] = found[x]._replace(quant=unit, standardization=None)
    for x, rate in sound_inputs(graph).items():
        found[x] = InputEncoding(x.shape, sample_rate=rate)
        if x.dtype == PCM.dtype:
            found[x] = found[x]._replace(quant=PCM, is_quantized=True, raw_dtype=PCM.dtype)
    return list(found.values())


class _OpLowering(NamedTuple):
    """Takes the wrappers off an op, from the outside in, until only primitives are left."""

    backend: Backend
    lowerings: Lowerings
    is_read: bool = True  # whether anything takes the op's first output

    def run(self, op: Op, inputs: Sequence[View]) -> list[View]:
        if op.quantized and op.quantized.quantizes_inputs:
            pairs = zip(inputs, _arrival_quants(op), strict=True)
            inputs = [self._quantized_if_constant(x, quant, op.time_axes) for x, quant in pairs]
        return self._over_time(op, inputs)

    def _over_time(self, op: Op, inputs: Sequence[View]) -> list[View]:
        """Fold the outermost time axis into the batch, unless the layer can leave it in place."""
        if not op.time_axes or _ignores_time(op, inputs):
            op = op.but(time_axes=())
            return [self._on_integers(op, inputs)] if op.quantized else self._unwrapped(op, inputs)
        axis = op.time_axes[0]
        moved = [self._move_axis(op, x, axis, 1) for x in inputs]
        places = [max(1, min(axis, y.ndim - 1)) for y in op.outputs]
        steps = [(y.shape[0], y.shape[at]) for y, at in zip(op.outputs, places, strict=True)]
        folded = tuple(map(_with_time_in_batch, op.outputs, places))
        masks = tuple(
            mask and mask.in_steps(x.shape, axis) for mask, x in zip(op.masks, inputs, strict=False)
        )
        after = op.output_mask and op.output_mask.in_steps(op.outputs[0].shape, places[0])
        outputs = self._over_time(
            op.but(time_axes=op.time_axes[1:], outputs=folded, masks=masks, output_mask=after),
            [x.reshape(-1, *x.shape[2:]) for x in moved],
        )
        return [
            self._move_axis(op, y.reshape(*leading, *y.shape[1:]), 1, at)
            for y, leading, at in zip(outputs, steps, places, strict=True)
        ]

    def _unwrapped(self, op: Op, inputs: Sequence[View]) -> list[View]:
        if type(op.layer) is nn.Constant:
            value = np.asarray(as_float32((op.params or op.state)["value"]))
            return [self.backend.embed(np.broadcast_to(value, op.outputs[0].shape))]
        if op.traits.is_identity:
            return list(inputs)
        if type(op.layer) is StepInputs:
            return self._loop(op, op.layer.scan, *inputs)
        if type(op.layer) not in self.lowerings:
            raise NnjaxError(
                f"{type(op.layer).__name__} has no operator, and no `expand` method that builds it "
                "from other layers. Replace it, or run it outside the model."
            )
        if (
            op.traits.converts_type
            or op.traits.takes_sound
            or type(op.layer) in (Less, Mask, Where)
        ):
            return self._emit(op, inputs)
        if op.traits.takes_indices:
            real = [dequantized(self.backend, x) if x.quant else x for x in inputs]
            return self._emit(op, real, op.quant)
        if not op.keeps_values:
            outputs = self._emit(op, [dequantized(self.backend, x) for x in inputs])
            if all(x.real_dtype == "float32" for x in inputs):
                return outputs
            # The few layers that keep integers, such as a concatenation of indices, do so here too.
            pairs = zip(outputs, op.outputs, strict=True)
            return [
                self.backend.cast(y, own.dtype) if "int" in own.dtype else y for y, own in pairs
            ]
        (x,) = inputs
        outputs = self._emit(op, inputs, x.quant)
        return [dataclasses.replace(y, stays_quantized=x.stays_quantized) for y in outputs]

    def _loop(self, op: Op, scan: Scan, x: View, *start: View) -> list[View]:
        """Lower a `Scan`. The loop carries each part of the state as its step computes it."""
        graph, scope = step_graph(op, x.shape), self.backend.layer.removesuffix("inputs") + "step/"
        output, *states = ((y.shape, y.quant and y.quant.concrete()) for y in graph.outputs)

        def typed(own: _OpLowering, views: Sequence[View], types: Sequence[Typed]) -> list[View]:
            return [
                own._quantized(x, quant, False) if quant else dequantized(own.backend, x)
                for x, (_, quant) in zip(views, types, strict=False)
            ]

        def step(backend: Backend, *inputs: View) -> list[View]:
            outputs, refusals = _lower_ops(graph, backend, self.lowerings, inputs, scope)
            if refusals:
                raise NnjaxError("\n  ".join(["its step cannot be exported.", *refusals]))
            backend.layer = scope + "outputs"
            return typed(self._replace(backend=backend), outputs, [output, *states])

        mask = op.masks[0] if op.masks else None
        loop = LoopPlan(step, scan.reverse, output, states, self.is_read, mask and mask.leading)
        x = x if x.quant else dequantized(self.backend, x)
        return self.lowerings[Scan](self.backend, loop, x, *typed(self, start, states))

    def _on_integers(self, op: Op, inputs: Sequence[View]) -> View:
        wrapper, quants = op.quantized, _quant_params(op)
        assert wrapper is not None
        if op.traits.takes_indices:
            output = dataclasses.replace(op.outputs[0], quant=quants["result"])
            (y,) = self._unwrapped(op.but(quantized=None, outputs=(output,)), inputs)
            return dataclasses.replace(y, stays_quantized=wrapper.gives_codes)
        arrivals = _arrival_quants(op)
        op, standardizes = op.but(quantized=None), type(op.layer) is nn.Standardize
        if standardizes and not (wrapper.takes_codes and inputs[0].stays_quantized):
            inputs = self._unwrapped(op, inputs)
        inputs = [
            self._requantized(self._quantized(x, arrival, wrapper.takes_codes), quant)
            for x, arrival, quant in zip(inputs, arrivals, quants.values(), strict=False)
        ]
        y = inputs[0]
        if "result" in quants and not standardizes:
            y = self._integer_operator(op, wrapper, inputs, quants["result"])
        if "activated" in quants:
            y = self._integer_activation(op, y, wrapper.unfused_activation, quants["activated"])
        return dataclasses.replace(y, stays_quantized=wrapper.gives_codes)

    def _integer_operator(
        self, op: Op, wrapper: nn.Quantized, inputs: Sequence[View], quant: QuantParams
    ) -> View:
        core, (weight, bias) = wrapper.core, wrapper.integer_weights(op.params, op.state)
        quants = [x.quant for x in inputs if x.quant]
        fused = getattr(core, "activation", None) or "none"
        compute, params = wrapper.operator(len(inputs)).compute, op.params

        def in_jax(target: Target, *values: jax.Array) -> jax.Array:
            operands = Operands(values, quants, quant, target, fused, weight, bias, params=params)
            return compute(core, operands)

        self._require_supported(in_jax, inputs)
        if weight is not None:
            _require_no_overflow(weight, bias, quants[0], quant)
        op = op.but(layer=core, params=params | {"weight": weight, "bias": bias}, state={})
        return self._emit(op, inputs, quant)[0]

    def _integer_activation(self, op: Op, x: View, name: str, quant: QuantParams) -> View:
        if self.backend.target.shares_quant(name, x.dtype) and x.quant != quant:
            # This target's relu6 cannot change the scale, so a relu does that first.
            x = self._integer_activation(op, x, "relu", quant)
        before = x.quant
        assert before is not None
        self._require_supported(lambda target, x: activate(x, name, before, quant, target), [x])
        return self._emit(op.but(layer=nn.Activation(name), params={}, state={}), [x], quant)[0]

    def _quantized(self, x: View, quant: QuantParams, takes_codes: bool) -> View:
        target = self.backend.target
        if x.quant == quant and (takes_codes or not x.stays_quantized):
            return x
        if not target.runs("quantize", quant.dtype):
            raise NnjaxError(
                f"{target} cannot quantise floats to {quant.dtype}. Quantise the model for this "
                'target, to a type that it supports; or, at the input, use io="integer".'
            )
        return self.backend.convert(dequantized(self.backend, x), quant)

    def _requantized(self, x: View, quant: QuantParams) -> View:
        before = x.quant
        assert before is not None
        if before == quant:
            return x
        if not self.backend.target.runs("requantize", before.dtype, quant.dtype):
            return self._quantized(dataclasses.replace(x, stays_quantized=False), quant, False)
        self._require_supported(lambda target, x: integer.requantize(x, before, quant, target), [x])
        return self.backend.convert(x, quant)

    def _quantized_if_constant(self, x: View, quant: QuantParams, time_axes: Shape) -> View:
        """Quantise a constant now, unless the targets would round it differently."""
        if x.data is None or x.quant:
            return x
        # Rounding can depend on a value's position, and the model counts positions time first.
        others = list(range(1, x.ndim))
        order = [0, *(others.pop(max(axis - 1, 0)) for axis in time_axes), *others]
        floats, rounded = jax.device_put(x.data.transpose(order)), []
        for target in self.backend.targets:
            rules = target if target.runs("quantize", quant.dtype) else find_target(None)
            values = np.asarray(integer.quantize(floats, quant, rules))
            rounded.append(values.transpose(np.argsort(order)))
        data = rounded[0]
        if any((other != data).any() for other in rounded[1:]):
            return x
        once = data[tuple(slice(None if stride else 1) for stride in x.data.strides)]
        data = np.broadcast_to(once, x.shape) if (once == data).all() else data
        return self.backend.embed(data, quant)

    def _move_axis(self, op: Op, x: View, source: int, destination: int) -> View:
        if max(source, destination) <= 1:
            return x
        order = [axis for axis in range(x.ndim) if axis != source]
        order.insert(destination, source)
        if x.data is not None:
            return self.backend.embed(x.data.transpose(order), x.quant)
        tensors = (Tensor(x.shape),), (Tensor(tuple(x.shape[axis] for axis in order)),)
        permute = Op(op.path, nn.Permute(tuple(order[1:])), *tensors, {}, {}, op.owner)
        return self._unwrapped(permute, [x])[0]

    def _emit(self, op: Op, inputs: Sequence[View], quant: QuantParams | None = None) -> list[View]:
        op = op.but(outputs=tuple(dataclasses.replace(y, quant=quant) for y in op.outputs))
        return jax.tree.leaves(self.lowerings[type(op.layer)](self.backend, op, *inputs))

    def _require_supported(self, in_jax: Callable[..., Any], inputs: Sequence[View]) -> None:
        """Trace the model's own operator, which refuses types and scales that a target lacks."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        for target in self.backend.targets:
            jax.eval_shape(functools.partial(in_jax, target), *shapes)


def _input(backend: Backend, encoding: InputEncoding) -> View:
    quant = encoding.quant if encoding.is_quantized else None
    x = backend.new_tensor(encoding.shape, quant, "input", encoding.real_dtype)
    return dataclasses.replace(x, stays_quantized=encoding.is_quantized and not encoding.is_raw)


def dequantized(backend: Backend, x: View) -> View:
    if x.stays_quantized:
        raise NnjaxError(
            "it gets quantised integers, and would take them for real values. Let the layer "
            "before it give floats."
        )
    if x.quant is None:
        return backend.cast(x, "float32")
    backend.target.kernel("dequantize", x.dtype)
    return backend.convert(x, None)


def _quantized_early(backend: Backend, graph: FlatGraph, op: Op, x: View) -> View:
    """Quantise floats before an op moves them, if all that read them would do the same later."""
    origin, quants = graph.origin(op.inputs[0]), set[QuantParams]()
    for reader in graph.readers(op):
        if not (reader and reader.quantized and reader.quantized.quantizes_inputs):
            return x
        pairs = zip(reader.inputs, _arrival_quants(reader), strict=True)
        quants.update(quant for tensor, quant in pairs if graph.origin(tensor) is origin)
    if len(quants) != 1 or x.dtype != "float32":
        return x
    (quant,) = quants
    for target in backend.targets:
        key = "quantize", quant.dtype
        if not target.runs(*key) or target.kernel(*key).rule in POSITION_DEPENDENT:
            return x
    return backend.convert(x, quant)


def _vocabularies(graph: FlatGraph) -> dict[Tensor, int]:
    """For each tensor that indices come from, the fewest rows of a table that they look up."""
    found: dict[Tensor, int] = {}
    for op in reversed(list(graph)):
        if op.traits.takes_indices:
            limits = [getattr(op.layer, "vocabulary", MAX_POSITIONS)]
        else:
            limits = [found[y] for y in op.outputs if y in found and not op.params]
        for x in op.inputs if limits else ():
            if op.traits.takes_indices or op.keeps_values or "int" in x.dtype or x.source:
                found[x] = min(*limits, found.get(x, limits[0]))
    return found


def _before_standardizing(graph: FlatGraph, tensor: Tensor) -> Tensor:
    """Follow a tensor back through the ops that only move or standardise its values."""
    tensor = graph.origin(tensor)
    op = graph.producer(tensor)
    standardizes = op is not None and type(op.wrapped) is nn.Standardize
    return _before_standardizing(graph, op.inputs[0]) if op and standardizes else tensor


def _quant_params(op: Op) -> dict[str, QuantParams]:
    """The parameters of each tensor of a quantised op, starting with those of its inputs."""
    assert op.quantized is not None
    names = op.quantized.tensor_names(len(op.inputs))
    return {name: op.quantized.quant(op.state, name).concrete() for name in names}


def _arrival_quants(op: Op) -> list[QuantParams]:
    """The parameters with which each input of a quantised op arrives."""
    assert op.quantized is not None
    names = map(op.quantized.arrival, range(len(op.inputs)))
    return [op.quantized.quant(op.state, name).concrete() for name in names]


def _ignores_time(op: Op, inputs: Sequence[View]) -> bool:
    """Whether the layer treats all axes but the last alike, and time is not the last."""
    return op.traits.acts_on_last_axis and all(
        axis < x.ndim - 1 - depth for x in inputs for depth, axis in enumerate(op.time_axes)
    )


def _with_time_in_batch(tensor: Tensor, axis: int) -> Tensor:
    shape = tensor.shape
    folded = (shape[0] * shape[axis], *shape[1:axis], *shape[axis + 1 :])
    return dataclasses.replace(tensor, shape=folded)


def _require_no_overflow(weight: Any, bias: Any, quant: QuantParams, result: QuantParams) -> None:
    """Refuse a layer whose sums could wrap around in int32, which runtimes do before they clamp."""
    limits = np.iinfo(quant.dtype)
    if quant.dtype != "int16" and _largest_sum(weight, bias, quant) >= 2**31:
        raise NnjaxError(
            f"its sums over {weight.form.width} inputs, with its bias, can overflow int32. Split "
            "the layer, or use int16, whose sums are int64."
        )
    sums = weight.form.width * 2.0**weight.bits * (limits.max - limits.min)
    sums += 0 if bias is None else np.abs(np.asarray(bias, np.float64))
    if np.max(sums * np.asarray(weight.scale)) * quant.scale / result.scale >= 2**31:
        raise NnjaxError(
            f"its output has the scale {result.scale:g}, so small that the runtime's sums could "
            "overflow. Calibrate on data for which its outputs are not all close to zero."
        )


def _largest_sum(weight: Any, bias: Any, quant: QuantParams) -> int:
    """The greatest magnitude that any unit's accumulator reaches for any input."""
    values, limits = np.asarray(weight.centered_values()), np.iinfo(quant.dtype)
    positive, negative = (np.sum(values, 1, np.int64, where=w) for w in (values > 0, values < 0))
    ends = np.array([[limits.min], [limits.max]]) - quant.zero_point
    sums = ends * positive + ends[::-1] * negative
    return int(np.abs(sums if bias is None else sums + np.asarray(bias)).max())
