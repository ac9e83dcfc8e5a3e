"""Adding layers to the imported network, in terms of the file's shapes and types."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError, listing
from nnjax.graph import ir
from nnjax.graph.builder import Builder
from nnjax.interop.tflite.importer.operands import (
    Computed,
    Shape,
    Stored,
    is_plain_integer,
    malformed,
    quant_params_of,
    unsupported,
)
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.limits import MAX_POSITIONS, require_max_size
from nnjax.nn.layer import Layer, Params, State, traits
from nnjax.nn.quantized.ranges import range_state
from nnjax.ops.activations import CLAMPS
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import TARGETS


class ImportedNetwork:
    """The layers so far. It adds the reshapes and the wrappers that a file leaves implicit.

    A model's axis 0 is always the batch, but a file's first axis can be one of three things:

    - The file's `batch`.
    - That times a number of time steps. The layer is then `TimeDistributed`.
    - Anything else, which needs a batch of one. Each example of the model is then a `whole` tensor
      of the file, whose axis 0 is the layer's axis 1.

    Attributes:
        unpaired: The backward LSTMs that are not yet joined to their forward halves.
        pruned: The names of the pruned weights inside loops.
        sequence: If the file takes a length, the model's input whose mask gives it.
    """

    def __init__(self, batch: int) -> None:
        self.batch, self.builder = batch, Builder()
        self.unpaired: set[Any] = set()
        self.pruned: list[str] = []
        self.sequence: ir.Tensor | None = None
        self._reshapes: dict[tuple[ir.Tensor, Shape], ir.Tensor] = {}

    def add(
        self,
        layer: Layer,
        operands: Sequence[Computed],
        params: Params | None = None,
        state: State | None = None,
        *,
        result: QuantParams | None = None,
        whole: bool = False,
    ) -> Computed:
        """Add a float layer. It runs on integers if its `result` has quantisation parameters."""
        shapes = [x.shape for x in operands]
        whole = whole or len({shape[:1] for shape in shapes}) > 1 or len(shapes[0]) < 2
        operands = [self.materialized(x, whole) for x in operands]
        is_folded = not whole and shapes[0][0] != self.batch
        only_moves = traits(layer).moves_values and result is None
        is_plain = only_moves or traits(layer).converts_type
        wrapper, ranges = (None, {}) if is_plain else _on_integers(layer, operands, result)
        y = self.builder.add(
            layer,
            [x.tensor for x in operands],
            params,
            (state or {}) | ranges,
            name=layer.name or _default_name(layer),
            time_axes=(1,) * is_folded,
            quantized=wrapper,
        )
        if math.prod(y.shape) >= 2**31:
            raise malformed(f"its output would have shape {list(y.shape)}")
        shape = y.shape[1:] if whole else (shapes[0][0], *y.shape[1 + is_folded :])
        if only_moves:
            x = operands[0]
            return Computed(y, shape, x.quant, x.holds, is_private=x.is_private)
        return Computed(y, shape, result)

    def add_with_constant(
        self,
        layer: Layer,
        x: Computed,
        values: np.ndarray,
        *,
        quant: QuantParams | None = None,
        result: QuantParams | None = None,
        constant_first: bool = False,
        trainable_as: str | None = None,
    ) -> Computed:
        """Add an `nn.Constant`, and a layer that combines it with `x`. They broadcast as in NumPy.

        Args:
            values: The constant's real values, with no more axes than `x`.
            quant: The constant's quantisation parameters, if the layer runs on integers.
            trainable_as: A name for the constant, which makes it a weight.
        """
        whole = len(x.shape) < 2 or (values.ndim == len(x.shape) and len(values) != 1)
        x = self.materialized(x, whole)
        tensor = self.builder.add_constant(
            values, x.tensor, trainable=bool(trainable_as), name=trainable_as
        )
        # The constant broadcasts over any time steps, so the layer is never TimeDistributed.
        operands = [self._as_held(x), self._as_held(Computed(tensor, (), quant))]
        y = self.add(layer, operands[::-1] if constant_first else operands, result=result)
        return y.reshaped(np.broadcast_shapes(x.shape, values.shape))

    def add_embedding(self, table: Any, indices: Computed, result: QuantParams | None) -> Computed:
        """Look up rows of a table. They are quantised as `result`, and the indices are not."""
        layer, x = nn.Embedding(*table.shape), self._as_held(indices)
        wrapper = nn.Quantized(layer, dtype=result.dtype, ranges="fixed") if result else None
        state = {"result": range_state(result)} if result else {}
        y = self.builder.add(layer, [x.tensor], {"weight": table}, state, quantized=wrapper)
        return Computed(y, (*indices.shape, layer.units), result)

    def constant(
        self, values: np.ndarray, quant: QuantParams | None = None, trainable_as: str | None = None
    ) -> Computed:
        """Real values as the output of an `nn.Constant`, for a layer that takes only inputs."""
        self.example_shape(values.shape)
        rows = values.reshape(self.batch, -1)
        if not values.size or (rows != rows[:1]).any():
            raise unsupported(
                "a constant that is empty, or differs between the examples of a batch",
                "Convert the model with a batch of one.",
            )
        first = Computed(next(iter(self.builder.inputs.values())), ())
        like = self.with_example_shape(first, first.example_shape or (1,)).tensor
        tensor = self.builder.add_constant(
            rows[0], like, trainable=bool(trainable_as), name=trainable_as
        )
        return Computed(tensor, values.shape, quant, "unrounded" if quant else "real")

    def sliced(self, x: Computed, axis: int, part: range) -> Computed:
        """The positions `part` of `x` along an axis."""
        if part == range(x.shape[axis]):
            return x
        if not part:
            raise malformed(f"it takes nothing from axis {axis} of {list(x.shape)}")
        step = part.step if len(part) > 1 else 1
        stop = part[-1] + (1 if step > 0 else -1)
        layer = nn.Slice(part[0], stop if stop >= 0 else None, axis=max(axis, 1), step=step)
        return self.add(layer, [x], whole=axis == 0)

    def joined(self, parts: Sequence[Computed], axis: int, result: QuantParams | None) -> Computed:
        """`parts`, concatenated along an axis."""
        if len({(len(x.shape), x.shape[: min(axis, 1)]) for x in parts}) > 1:
            raise malformed("its inputs differ in shape")
        return self.add(nn.Concatenate(axis=max(axis, 1)), parts, result=result, whole=axis == 0)

    def permuted(self, x: Computed, order: Sequence[int]) -> Computed:
        if list(order) == list(range(len(order))):
            return x
        whole = order[0] != 0
        layer = nn.Permute(tuple(axis + 1 for axis in order) if whole else tuple(order[1:]))
        return self.add(layer, [x], whole=whole)

    def requantized(self, x: Computed, result: QuantParams | None) -> Computed:
        """`x` with another scale, zero point or type. With its own, no integer changes."""
        return self.add(nn.Activation("none"), [self._as_held(x)], result=result).reshaped(x.shape)

    def example_shape(self, shape: Shape, whole: bool = False) -> Shape:
        """The shape of one example of the model, for a tensor of this shape in the file."""
        if self.batch == 1 and (whole or not shape):
            return shape
        if whole or not shape or shape[0] % self.batch:
            raise NnjaxError(
                f"a tensor of shape {list(shape)} mixes the {self.batch} examples of the file's "
                "batch, and a model keeps them apart. Convert it with a batch of one."
            )
        return shape[1:] if shape[0] == self.batch else (shape[0] // self.batch, *shape[1:])

    def materialized(self, x: Computed, whole: bool = False) -> Computed:
        """`x` in a tensor that has its shape in the file, by a reshape if need be."""
        return self.with_example_shape(x, self.example_shape(x.shape, whole))

    def with_example_shape(self, x: Computed, shape: Shape) -> Computed:
        """`x` in a tensor whose examples have this shape. Each reshape is added only once."""
        if x.example_shape == shape:
            return x
        if (key := (x.tensor, shape)) not in self._reshapes:
            layer = nn.Flatten() if len(shape) == 1 else nn.Reshape(shape)
            self._reshapes[key] = self.builder.add(layer, [x.tensor], shape=(1, *shape))
        return dataclasses.replace(x, tensor=self._reshapes[key])

    def padded(self, x: Computed) -> Computed:
        """`x` with its pending padding done: by an `nn.Pad`, or by joining constants to it."""
        if not x.padding:
            return x
        if x.fill:
            return self._filled(x)
        whole = any(x.padding[0])
        layer = nn.Pad(x.padding if whole else x.padding[1:])
        return self.add(layer, [x], result=x.quant, whole=whole)

    def dequantized(self, x: Computed) -> Computed:
        """`x` in a tensor that holds the real values of its integers."""
        return x if x.holds == "real" else self.requantized(x, x.quant)

    def output(self, x: Computed, declared: TfliteTensor) -> ir.Tensor:
        """A layer's output that holds `x` in the file's shape and type."""
        op = self.builder.producer(x.tensor)
        while op and op.traits.moves_values and len(op.inputs) == 1:
            op = self.builder.producer(op.inputs[0])
        if is_plain_integer(declared):
            has_type = op and op.traits.converts_type and vars(op.layer)["dtype"] == declared.type
            y = x if has_type else self.add(nn.Cast(declared.type), [self._as_held(x)])
            return self.materialized(y.reshaped(x.shape)).tensor
        needs_integers = x.quant is not None and x.holds != "quantized"
        computes = op and op.quantized and not isinstance(op.layer, nn.Standardize)
        can_give_integers = x.holds == "real" and x.is_private and computes
        if x.tensor.source is None or (needs_integers and not can_give_integers):
            x = self.requantized(x, x.quant)
            op, needs_integers = self.builder.producer(x.tensor), x.quant is not None
        if op and op.quantized and needs_integers:
            wrapper = dataclasses.replace(op.quantized, gives_codes=True)
            self.builder.ops[op.name] = op.but(quantized=wrapper)
        return self.materialized(x).tensor

    def private_op(self, x: Computed) -> ir.Op | None:
        """The float op that gives `x` with the same last axis, if nothing else reads its output."""
        op = self.builder.producer(x.tensor)
        is_same = x.quant is None and x.example_shape[-1:] == x.shape[-1:]
        return op if op and not op.quantized and x.is_private and is_same else None

    def _filled(self, x: Computed) -> Computed:
        require_max_size("the padded tensor", x.padded_shape, MAX_POSITIONS)
        fill = max(np.float32(x.fill), np.finfo(np.float32).min)
        if x.quant and x.fill == -math.inf:
            fill = range_state(x.quant)["low"]
        y = dataclasses.replace(x, padding=(), fill=0.0)
        for axis, pair in enumerate(x.padding):
            before, after = (
                [self.constant(np.full((*y.shape[:axis], n, *y.shape[axis + 1 :]), fill), x.quant)]
                if n
                else []
                for n in pair
            )
            y = self.joined([*before, y, *after], axis, x.quant) if any(pair) else y
        return y

    def _as_held(self, x: Computed) -> Computed:
        """`x` with the shape of its tensor, so that a layer takes it with no reshape or wrapper."""
        return x.reshaped((self.batch, *x.example_shape))


@dataclasses.dataclass(frozen=True)
class OperatorCall:
    """One operator of the file with its operands, as the function that imports it sees it."""

    operands: Sequence[Computed | Stored | None]
    options: Mapping[str, Any]
    output: TfliteTensor
    network: ImportedNetwork

    def has(self, index: int) -> bool:
        return index < len(self.operands) and self.operands[index] is not None

    def operand(self, index: int) -> Computed | Stored:
        if (operand := self.operands[index] if self.has(index) else None) is None:
            raise malformed(f"input {index} is missing")
        return operand

    def input(self, index: int = 0, *, padded: bool = False, reversed: bool = False) -> Computed:
        """An operand as a layer's input. The flags say which pending steps the caller handles."""
        operand = self.operand(index)
        if isinstance(operand, Stored):
            quant = operand.quant  # first, since it refuses the types that have no real values
            return self.network.constant(operand.real_values(), quant)
        if operand.is_reversed and not reversed:
            backwards = range(operand.shape[1])[::-1]
            return self.network.sliced(
                dataclasses.replace(operand, is_reversed=False), 1, backwards
            )
        return operand if padded else self.network.padded(operand)

    def inputs(self) -> list[Computed]:
        return [self.input(index) for index in range(max(len(self.operands), 1))]

    def moved_input(self, **flags: bool) -> Computed:
        """The first input of an operator that cannot rescale, as one that only moves values."""
        self.require_same_quant(x := self.input(**flags))
        return x

    def constant(self, index: int, role: str) -> Stored:
        operand = self.operand(index)
        if isinstance(operand, Computed):
            raise NnjaxError(
                f"its {role} (input {index}) must be constant, but the file computes it or takes "
                "it as an input. Freeze it when converting the model."
            )
        return operand

    def integers(self, index: int, role: str, count: int | None = None) -> list[int]:
        """A constant operand that is a short list, such as a shape or some axes."""
        values = self.constant(index, role).integers().ravel()
        if len(values) > 16 or count not in (None, len(values)):
            raise malformed(f"its {role} has {len(values)} entries, which do not fit")
        return values.tolist()

    @property
    def input_shape(self) -> Shape:
        x = self.operand(0)
        return x.padded_shape if isinstance(x, Computed) else x.shape

    @property
    def result(self) -> QuantParams | None:
        """The quantisation parameters of the output, or None if it holds real values."""
        return quant_params_of(self.output)

    @property
    def activation(self) -> str:
        """The activation that the operator fuses."""
        fused = self.options["fused_activation_function"]
        if fused not in ("none", *CLAMPS):
            raise NnjaxError(
                f"it fuses the activation {fused}, which runtimes refuse or silently leave out. "
                "Make that an operator of its own."
            )
        return fused

    def require_kernel(self, operator: str) -> None:
        """Raise if the output is quantised, and nnjax knows no runtime's arithmetic for that."""
        dtype = self.output.type
        if self.result and not any(target.runs(operator, dtype) for target in TARGETS.values()):
            raise unsupported(
                f"it on {dtype}, since it has no exact form of that",
                "Convert the model with this operator in floats.",
            )

    def require_same_quant(self, x: Computed | Stored) -> None:
        """Raise unless the output has the type, scale and zero point of `x`."""
        if x.quant != self.result:
            raise NnjaxError(
                f"it takes {x.quant or 'float32'} to {self.result or 'float32'}, but cannot "
                "rescale. Convert the model again."
            )


def normalize_axis(axis: int, rank: int) -> int:
    """An axis counted from 0, where a file may count it from the end."""
    if not -rank <= axis < rank:
        raise malformed(f"it names axis {axis} of a tensor with {rank}")
    return axis % rank


def _default_name(layer: Layer) -> str:
    if not isinstance(layer, nn.Activation):
        return layer.type_name
    return "requantize" if layer.activation == "none" else layer.activation


def _on_integers(
    layer: Layer, operands: Sequence[Computed], result: QuantParams | None
) -> tuple[nn.Quantized | None, State]:
    """The wrapper that runs a layer with the file's scales, and its state; or None for floats."""
    quants = [*(x.quant for x in operands), result]
    types = [quant.dtype if quant else "float32" for quant in quants]
    requantizes = layer == nn.Activation("none") and "float32" not in types
    if len(set(types)) > 1 and not requantizes:
        raise NnjaxError(
            f"it takes {listing(types[:-1])} to {types[-1]}, and nnjax's layers keep one type. "
            "Convert the model with one type of activations."
        )
    if result is None:
        return None, {}
    takes_integers = any(x.holds == "quantized" for x in operands)
    wrapper = nn.Quantized(layer, dtype=result.dtype, ranges="fixed", takes_codes=takes_integers)
    if (source := quants[0]) and source.dtype != result.dtype:
        wrapper = dataclasses.replace(wrapper, source_dtypes=(source.dtype,))
        named = {"source_0": source, "input_0": result, "result": result}
        return wrapper, {name: range_state(quant) for name, quant in named.items()}
    if (fixed := wrapper.fixed_output) and fixed != (result.scale, result.zero_point):
        raise NnjaxError(
            f"its output is {result}, but runtimes give it the scale {fixed[0]} and the zero point "
            f"{fixed[1]}. Convert the model again."
        )
    pairs = zip(wrapper.tensor_names(len(operands)), quants, strict=False)
    return wrapper, {name: range_state(quant) for name, quant in pairs if quant}
