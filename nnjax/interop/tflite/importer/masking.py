"""Importing comparisons and selections, and the operators with which a file handles its length.

The imported network computes on padded tensors as the file does, and takes the length from the
mask of its input. Only a loop, a mean of real steps, and the outputs get a mask again.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.means import emit_mean_of_real
from nnjax.interop.tflite.importer.network import ImportedNetwork, OperatorCall
from nnjax.interop.tflite.importer.operands import Computed, Stored, malformed, quant_params_of
from nnjax.interop.tflite.reading import damaged, read_program
from nnjax.interop.tflite.schema import ABSENT, Program, TfliteOperator, TfliteTensor
from nnjax.interop.tflite.writing import write_program
from nnjax.limits import MAX_LOOP_STEPS, MAX_POSITIONS
from nnjax.nn.layers.masking import Lengths, Less, Mask, Unmask, Where
from nnjax.ops.masks import is_sequence

# In place of operators' names.
MASK, MEAN_OF_REAL = "mask", "mean of real steps"

_FOLDS: dict[str, Callable[..., np.ndarray]] = {
    "ADD": np.add,
    "CONCATENATION": lambda *parts: np.concatenate(parts),
    "RESHAPE": lambda x, shape: x.reshape(shape),
}


def less(call: OperatorCall) -> Computed:
    for index in (0, 1):
        if isinstance(constant := call.operand(index), Stored):
            x = _as_real(call, 1 - index)
            if len(constant.shape) <= len(x.shape):
                values, is_first = constant.real_values(), index == 0
                return call.network.add_with_constant(Less(), x, values, constant_first=is_first)
    return call.network.add(Less(), _in_one_rank([_as_real(call, index) for index in (0, 1)]))


def select(call: OperatorCall) -> Computed:
    for index in (1, 2):
        call.require_same_quant(call.operand(index))
    y = call.network.add(Where(), _in_one_rank([_as_real(call, index) for index in range(3)]))
    return dataclasses.replace(y, quant=call.result, is_private=False)


def mask(call: OperatorCall) -> Computed:
    y = masked(call.network, call.input(), call.options["thresholds"])
    return call.network.requantized(y, y.quant) if y.quant else y


def mean_of_real(call: OperatorCall) -> Computed:
    layer = nn.Reduce("mean", axes=1, keep_axes=True)
    x = masked(call.network, call.input(), call.options["thresholds"])
    return call.network.add(layer, [x], result=call.result)


def masked(network: ImportedNetwork, x: Computed, thresholds: np.ndarray) -> Computed:
    """`x` with the mask that the thresholds describe."""
    x = network.materialized(network.dequantized(x))
    if thresholds.ndim != len(x.shape) or x.shape[0] != 1 or network.sequence is None:
        raise malformed("its mask does not fit its input")
    layer = Mask(tuple(thresholds.ravel().tolist()), thresholds.shape[1:])
    y = network.builder.add(layer, [x.tensor, network.sequence], shape=x.tensor.shape)
    return Computed(y, x.shape, x.quant, is_private=False)


def unmasked(network: ImportedNetwork, x: Computed) -> Computed:
    y = network.builder.add(Unmask(), [x.tensor], shape=x.tensor.shape)
    return dataclasses.replace(x, tensor=y)


def with_length(network: ImportedNetwork, inputs: list[Computed]) -> list[Computed]:
    """A file's inputs without their masks, and then its length input, which counts real steps."""
    arrays = [np.empty((0, *x.example_shape), x.tensor.dtype) for x in inputs]
    are_masked = [is_sequence(x, arrays) for x in arrays]
    first = inputs[are_masked.index(True)].tensor
    if first.ndim < 2 or network.batch != 1:
        raise damaged("it takes a length, but no sequence")
    network.sequence = first
    inputs = [unmasked(network, x) if own else x for x, own in zip(inputs, are_masked, strict=True)]
    length = network.builder.add(Lengths(), [first], shape=(1, 1))
    return [*inputs, Computed(length, (1,), is_private=False)]


def fuse_masking(program: Program) -> Program:
    """Replace the operators that stand for masks, in a program whose last input is the length."""
    program = _with_constants_folded(program)
    graph = _Graph(program)
    forms = graph.as_mean, graph.as_zeros, graph.as_masked_loop
    fused = {op: new for op in program.operators for form in forms if (new := form(op))}
    fused |= dict(graph.output_masks())
    operators = tuple(fused.get(op, op) for op in program.operators)
    return dataclasses.replace(program, operators=operators)


class _Graph:
    """A program in which operators are looked up by their outputs."""

    def __init__(self, program: Program) -> None:
        self.program, self.tensors = program, program.tensors
        self.producers = {at: op for op in program.operators for at in op.outputs if op.inputs}

    def back_from(self, index: int) -> Iterator[TfliteOperator]:
        """The operator that gives a tensor, the one that gives its first input, and so on."""
        for _ in self.producers:
            if index not in self.producers:
                return
            yield (operator := self.producers[index])
            index = operator.inputs[0]

    def thresholds(self, condition: int) -> np.ndarray | None:
        """The constant that a condition compares the length with, if that is what it does."""
        less = self.producers.get(condition)
        if not less or less.name != "LESS" or len(less.inputs) != 2:
            return None
        reshapes = list(self.back_from(less.inputs[1]))
        start = reshapes[-1].inputs[0] if reshapes else less.inputs[1]
        is_length = start == self.program.inputs[-1] and all(o.name == "RESHAPE" for o in reshapes)
        values = self.tensors[less.inputs[0]]
        return values.data if is_length and values.type == "int32" else None

    def copy(self, x: int, outputs: tuple[int, ...]) -> TfliteOperator:
        return TfliteOperator("RESHAPE", (x,), outputs, {"new_shape": self.tensors[x].shape})

    def as_mean(self, last: TfliteOperator) -> TfliteOperator | None:
        """An integer mean, which is believed only if exporting one gives the same operators."""
        if last.name != "QUANTIZE" or len(last.outputs) != 1:
            return None
        chain = self.back_from(last.outputs[0])
        if next((op.name for op in chain if op.name != "QUANTIZE"), None) != "CAST":
            return None
        select = next((op for op in chain if op.name == "SELECT_V2"), None)
        if not select or len(select.inputs) != 3:
            return None
        start, (end,), thresholds = (
            select.inputs[1],
            last.outputs,
            self.thresholds(select.inputs[0]),
        )
        x, y = self.tensors[start], self.tensors[end]
        if thresholds is None or x.type != y.type or not thresholds.ndim == len(x.shape) == 3:
            return None
        builder = ProgramBuilder("tflite", "litert")
        try:
            thresholds = np.broadcast_to(thresholds, (1, x.shape[1], thresholds.shape[2]))
            view = builder.new_tensor(x.shape, quant_params_of(x))
            builder.length = builder.new_tensor((1,), dtype="int32")
            mean = emit_mean_of_real(builder, view, [1], thresholds, quant_params_of(y))
            own = builder.finish([view, builder.length], [mean])
        except (NnjaxError, ValueError):
            return None
        own = _with_constants_folded(read_program(write_program(own)))
        if _Graph(own).describe(own.outputs[0], own.inputs[0]) != self.describe(end, start):
            return None
        return TfliteOperator(MEAN_OF_REAL, (start,), (end,), {"thresholds": thresholds})

    def as_zeros(self, operator: TfliteOperator) -> TfliteOperator | None:
        """A copy, if an operator only zeroes the padding of an input, as the model itself does."""
        x, thresholds = self._cleared(operator)
        if thresholds is None or x not in self.program.inputs or self.tensors[x].scales is not None:
            return None
        is_own = np.array_equal(thresholds.ravel(), np.arange(self.tensors[x].shape[1]))
        is_zero = operator.name == "MUL" or not np.any(self.tensors[operator.inputs[2]].data)
        return self.copy(x, operator.outputs) if is_own and is_zero else None

    def as_masked_loop(self, operator: TfliteOperator) -> TfliteOperator | None:
        """A loop that skips padding by counting its real steps, as one that has a mask instead."""
        if operator.name != "WHILE":
            return None
        loop = operator.options["loop"]
        body = _Graph(loop.body)
        selects = [op for op in loop.body.operators if op.name == "SELECT_V2" and op.inputs[2:]]
        tests = {body.producers.get(op.inputs[0]) for op in selects}
        less = tests.pop() if len(tests) == 1 else None
        if not less or less.name != "LESS" or less.inputs[-1] not in loop.body.inputs:
            return None
        number = loop.body.inputs.index(less.inputs[-1])
        steps = max((shape[1] for shape in loop.shapes if len(shape) == 3), default=0)
        if (thresholds := self._counted(operator.inputs[number], steps)) is None:
            return None
        copies = {op: body.copy(op.inputs[1], op.outputs) for op in selects}
        operators = tuple(copies.get(op, op) for op in loop.body.operators)
        loop = dataclasses.replace(loop, body=dataclasses.replace(loop.body, operators=operators))
        inputs = (*operator.inputs[:number], ABSENT, *operator.inputs[number + 1 :])
        options = {"loop": loop, "thresholds": thresholds.reshape(1, -1, 1)}
        return dataclasses.replace(operator, inputs=inputs, options=options)

    def output_masks(self) -> Iterator[tuple[TfliteOperator, TfliteOperator]]:
        """Each operator that zeroes the padding of an output, and the mask that replaces it."""
        readers = [at for op in self.program.operators for at in op.inputs]
        for output in self.program.outputs:
            others = (o for o in self.back_from(output) if o.name not in ("RESHAPE", "DEQUANTIZE"))
            if (last := next(others, None)) is None:
                continue
            x, thresholds = self._cleared(last)
            is_only_use = readers.count(last.outputs[0]) == (last.outputs[0] != output)
            if thresholds is not None and thresholds.size > 1 and is_only_use:
                yield last, TfliteOperator(MASK, (x,), last.outputs, {"thresholds": thresholds})

    def describe(self, end: int, start: int) -> int:
        """A hash of all that computes the tensor `end` from `start` and the length."""
        hashes = {start: 0, self.program.inputs[-1]: 1, ABSENT: 2}

        def of(index: int) -> Hashable:
            own = self.tensors[index]
            arrays = (own.data, own.scales, own.zero_points)
            return own.type, own.shape, *(a is not None and a.tobytes() for a in arrays)

        for op in self.program.operators:
            given = tuple(hashes[at] if at in hashes else of(at) for at in op.inputs)
            for at in op.outputs:
                hashes.setdefault(at, hash((op.name, *op.options.items(), given, of(at))))
        return hashes[end]

    def _counted(self, index: int, steps: int) -> np.ndarray | None:
        """The thresholds of the steps that a tensor counts, up to a constant, in a batch of one."""
        if self.tensors[index].size != 1 or steps > MAX_LOOP_STEPS:
            return None
        chain = list(self.back_from(index))
        others = [op for op in chain if op.name not in ("RESHAPE", "ADD")]
        if chain and not others and chain[-1].inputs[0] == self.program.inputs[-1]:
            return np.arange(steps)
        if [op.name for op in others[:3]] == ["ARG_MIN", "PAD", "SELECT_V2"]:
            return self.thresholds(others[2].inputs[0])
        return None

    def _cleared(self, op: TfliteOperator) -> tuple[int, np.ndarray | None]:
        """The tensor whose padding an operator fills with a constant, and its thresholds."""
        if op.name == "SELECT_V2" and len(op.inputs) == 3:
            is_filled = self.tensors[op.inputs[2]].data is not None
            return op.inputs[1], self.thresholds(op.inputs[0]) if is_filled else None
        cast = self.producers.get(op.inputs[1]) if op.name == "MUL" and op.inputs[1:] else None
        if cast and cast.name == "CAST":
            return op.inputs[0], self.thresholds(cast.inputs[0])
        return ABSENT, None


def _with_constants_folded(program: Program) -> Program:
    """The program with the long lists of int32 that it computes from constants as constants."""
    tensors, operators = list(program.tensors), []
    for op in program.operators:
        given = [tensors[at] for at in op.inputs]
        is_constant = all(x.data is not None and x.type == "int32" for x in given)
        if not (given and is_constant and op.name in _FOLDS and len(op.outputs) == 1):
            operators.append(op)
            continue
        try:
            if op.name == "ADD":
                _require_small(np.broadcast_shapes(*(x.shape for x in given)))
            _require_small((sum(x.size for x in given),))
            values = _FOLDS[op.name](*(x.data for x in given))
        except (TypeError, ValueError) as error:
            raise malformed(f"the constants of {op.name} do not fit ({error})") from None
        tensors[op.outputs[0]] = TfliteTensor("thresholds", values.shape, "int32", values)
    return dataclasses.replace(program, tensors=tuple(tensors), operators=tuple(operators))


def _require_small(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_POSITIONS:
        raise ValueError(f"they would have shape {list(shape)}")


def _as_real(call: OperatorCall, index: int) -> Computed:
    """An operand as the real values that it stands for."""
    return dataclasses.replace(call.network.dequantized(call.input(index)), quant=None)


def _in_one_rank(operands: list[Computed]) -> list[Computed]:
    rank = max(len(x.shape) for x in operands)
    return [x.reshaped((1,) * (rank - len(x.shape)) + x.shape) for x in operands]
