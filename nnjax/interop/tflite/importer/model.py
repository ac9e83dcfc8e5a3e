"""Walking a program's operators, and making a Model of what they become."""

import collections
import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax

from nnjax import nn
from nnjax.compress.boundary import with_value_types
from nnjax.errors import NnjaxError, listing, located
from nnjax.interop.tflite.importer import arithmetic, moves, products, recurrent, shapes, windows
from nnjax.interop.tflite.importer.call import Call, Operand
from nnjax.interop.tflite.importer.network import Network
from nnjax.interop.tflite.importer.notes import Notes
from nnjax.interop.tflite.importer.values import Constant, Grid, Value, example_of
from nnjax.interop.tflite.program import ABSENT, Operator, Program, Tensor
from nnjax.interop.tflite.reading import damaged, read_program
from nnjax.limits import require_plausible_unpacking
from nnjax.nn.model import Example, Model
from nnjax.nn.pruned import marked, with_zeros
from nnjax.nn.walk import named_weights
from nnjax.ops.activations import CLAMPS

_ACTIVATIONS = {"LOGISTIC": "sigmoid", "NEG": "negative"} | {
    name.upper(): name for name in [*CLAMPS, "tanh", "elu", "sin", "cos", "sqrt"]
}

Translation = Callable[[Call], Value | Constant]

TRANSLATIONS: dict[str, Translation] = {
    "FULLY_CONNECTED": products.fully_connected,
    "CONV_2D": products.convolution,
    "DEPTHWISE_CONV_2D": products.depthwise_convolution,
    "TRANSPOSE_CONV": products.transposed_convolution,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.lstm,
    "REVERSE_V2": recurrent.reverse,
    "GATHER": recurrent.gather,
    "PAD": windows.pad,
    "MAX_POOL_2D": partial(windows.pool, nn.MaxPool),
    "AVERAGE_POOL_2D": partial(windows.pool, nn.AveragePool),
    "ADD": partial(arithmetic.binary, nn.Add),
    "SUB": partial(arithmetic.binary, nn.Subtract),
    "MUL": partial(arithmetic.binary, nn.Multiply),
    "DIV": partial(arithmetic.binary, nn.Divide),
    "MEAN": partial(arithmetic.reduce, "mean"),
    "SUM": partial(arithmetic.reduce, "sum"),
    "REDUCE_MAX": partial(arithmetic.reduce, "max"),
    "REDUCE_MIN": partial(arithmetic.reduce, "min"),
    **{name: partial(arithmetic.activation, own) for name, own in _ACTIVATIONS.items()},
    "ABS": arithmetic.magnitude,
    "LOG": arithmetic.logarithm,
    "GELU": arithmetic.gelu,
    "LEAKY_RELU": arithmetic.leaky_relu,
    "SOFTMAX": arithmetic.softmax,
    "QUANTIZE": arithmetic.quantize,
    "DEQUANTIZE": arithmetic.dequantize,
    "DENSIFY": arithmetic.densify,
    "RESHAPE": moves.reshape,
    "SQUEEZE": moves.squeeze,
    "EXPAND_DIMS": moves.expand_dims,
    "TRANSPOSE": moves.transpose,
    "CONCATENATION": moves.concatenate,
    "SLICE": moves.slice_by_size,
    "STRIDED_SLICE": moves.strided_slice,
}


def read_tflite(path: Path) -> Model:
    program = read_program(path.read_bytes())
    # Each operator gets a copy of its weights, and a sparse one may become dense.
    sizes = {at: t.size for at, t in enumerate(program.tensors) if t.data is not None or t.sparsity}
    copied = sum(sizes.get(at, 0) for operator in program.operators for at in operator.inputs)
    require_plausible_unpacking(path, 4 * copied, "Convert the model with fewer shared weights.")
    return to_model(program)


def to_model(program: Program) -> Model:
    notes = Notes.of(program)  # first, since a newer version explains unknown operators
    _require_known(program)
    if not program.inputs or not program.outputs:
        raise damaged("it has no inputs, or no outputs")
    names = [f"input_{i}" if i else "input" for i in range(len(program.inputs))]
    network = Network(_batch(program), names)
    inputs = [_input(program.tensors[at], i, network) for i, at in enumerate(program.inputs)]
    operators, uses = _needed(program)
    known: dict[int, Value | Constant] = {}
    pruned = {*notes.pruned, *(at for at, t in enumerate(program.tensors) if t.sparsity)}
    pruned_layers = set()

    def keep(place: int, made: Value | Constant) -> None:
        if place in known:
            raise damaged(f"{program.tensors[place].name!r} is written twice")
        if isinstance(made, Value) and uses[place] > 1:
            made = dataclasses.replace(made, is_private=False)
        known[place] = made

    def operand(place: int) -> Operand:
        if place == ABSENT or place in known:
            return known.get(place)
        return _constant(program.tensors[place], uses[place])

    for i, (place, x) in enumerate(zip(program.inputs, inputs, strict=True)):
        keep(place, notes.standardized(i, x, network) if uses[place] else x)
    for number, operator in operators:
        with located(f"operator {number}, {operator.name}"):
            output = program.tensors[operator.outputs[0]]
            call = Call(list(map(operand, operator.inputs)), operator.options, output, network)
            keep(operator.outputs[0], _checked(_translation(operator, program)(call), output))
        if not pruned.isdisjoint(operator.inputs):
            if isinstance(made := known[operator.outputs[0]], Value):
                pruned_layers.add(made.source)
            else:  # the same weight, dequantised or made dense
                pruned.update(operator.outputs)
    with located("outputs"):
        # Read as one more operator, so that a constant or a PAD is refused there too.
        last = Call(list(map(operand, program.outputs)), {}, Tensor("", ()), network)
        outputs = [network.output(last.value(i)) for i in range(len(program.outputs))]
    params, state = (
        jax.device_put(
            {name: own for name, s in network.steps.items() if (own := getattr(s, part))}
        )
        for part in ("params", "state")
    )
    example = Example.of(tuple(map(example_of, inputs)))
    model = Model(network.wired(outputs), params, state, example, task=notes.task)
    model = with_value_types(model, notes.value_types) if notes.value_types else model
    weights = named_weights(model).items()
    names = [name for name, w in weights if w.layer in pruned_layers and w.output_axis is not None]
    return marked(model, with_zeros(model, names))


def _require_known(program: Program) -> None:
    names = dict.fromkeys(op.name for op in program.operators if not _is_known(op, program))
    if names:
        raise NnjaxError(
            f"nnjax cannot import these operators: {listing(names, most=200)}. Convert the model "
            "without them, and do their work outside it."
        )


def _is_known(operator: Operator, program: Program) -> bool:
    return operator.name in TRANSLATIONS or _is_on_shapes(operator, program)


def _is_on_shapes(operator: Operator, program: Program) -> bool:
    types = {program.tensors[place].type for place in operator.outputs}
    return operator.name in shapes.FORMULAS and types <= {"int32", "int64"}


def _translation(operator: Operator, program: Program) -> Translation:
    if _is_on_shapes(operator, program):
        return partial(shapes.computed, operator.name)
    return TRANSLATIONS[operator.name]


def _checked(made: Value | Constant, declared: Tensor) -> Value | Constant:
    if isinstance(made, Value) and declared.shape:  # an empty shape may be an unknown one
        shape = made.padded_shape
        if len(shape) != len(declared.shape) or any(
            n != shape[axis]
            for axis, n in enumerate(declared.shape)
            if axis not in declared.open_axes
        ):
            raise damaged(f"its output has shape {list(shape)}, not {list(declared.shape)}")
    return made


def _needed(program: Program) -> tuple[list[tuple[int, Operator]], collections.Counter[int]]:
    """The operators that the outputs depend on, and how often they take each tensor's values."""
    wanted, uses, needed = set(program.outputs), collections.Counter(program.outputs), []
    for number, operator in reversed(list(enumerate(program.operators))):
        if len(operator.outputs) != 1:
            raise damaged(
                f"operator {number}, {operator.name}, has {len(operator.outputs)} outputs"
            )
        if operator.outputs[0] in wanted:
            needed.append((number, operator))
            wanted.update(operator.inputs)
            uses.update(operator.inputs if operator.name != "SHAPE" else ())
    return needed[::-1], uses


def _batch(program: Program) -> int:
    """Inputs that share no first axis have none for the batch."""
    shapes = [program.tensors[place].shape for place in program.inputs]
    firsts = {shape[0] if len(shape) > 1 else 1 for shape in shapes}
    return max(firsts.pop(), 1) if len(firsts) == 1 else 1


def _input(tensor: Tensor, number: int, network: Network) -> Value:
    with located(f"input {number}"):
        if not tensor.size:
            raise damaged(f"it has shape {list(tensor.shape)}")
        name, grid = network.inputs[number], Grid.of(tensor)
        given = network.example_shape(tensor.shape)
        return Value(name, given, tensor.shape, grid, "codes" if grid else "values")


def _constant(tensor: Tensor, uses: int) -> Constant:
    if tensor.is_variable and uses > 1:
        raise NnjaxError(
            f"the variable {tensor.name!r} carries state from one operator to another, and nnjax "
            "starts each from zeros. Convert the model with a state for each."
        )
    if tensor.data is None and not tensor.sparsity and tensor.size:
        if not tensor.is_variable:
            raise NnjaxError(
                f"its input {tensor.name!r} is not constant, and nothing computes it. Freeze the "
                "weights when converting the model, or copy the file again."
            )
        return Constant(dataclasses.replace(tensor, type="variable"))  # only an LSTM takes one
    return Constant(tensor)
