"""Importing a whole program: its operators in order, and the metadata of nnjax's own files."""

import collections
import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from nnjax import nn
from nnjax.compress.integer_io import with_raw_dtypes
from nnjax.errors import NewerVersionError, NnjaxError, listing, located, require_version
from nnjax.interop.tflite.exporter.audio import LOG_MEL, fuse_log_mel
from nnjax.interop.tflite.importer import (
    arithmetic,
    audio,
    gathering,
    linear,
    loops,
    masking,
    matmul,
    recurrent,
    shaping,
    tables,
)
from nnjax.interop.tflite.importer.network import ImportedNetwork, OperatorCall, range_state
from nnjax.interop.tflite.importer.operands import (
    Computed,
    Stored,
    is_plain_integer,
    quant_params_of,
    unsupported,
)
from nnjax.interop.tflite.importer.streaming import over_calls
from nnjax.interop.tflite.interface import attachments_in, interface_in
from nnjax.interop.tflite.reading import damaged, read_program
from nnjax.interop.tflite.schema import (
    ABSENT,
    ACTIVATIONS,
    METADATA_KEY,
    Program,
    TfliteOperator,
    TfliteTensor,
)
from nnjax.interop.tflite.variables import without_variables
from nnjax.limits import require_plausible_unpacking
from nnjax.nn.layer import State
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import RAW_DTYPES
from nnjax.nn.task import FIELDS, Task, task_from
from nnjax.nn.traversal import map_layers
from nnjax.nn.weights import mark_pruned, named_weights, with_zeros
from nnjax.targets.runtimes import TARGETS

_METADATA_VERSION = 1  # also that of a file that states none
_UNREADABLE = AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError
_SEVERAL_OUTPUTS = ("SPLIT", "SPLIT_V", "UNPACK", "WHILE")
_LENGTH = "int32", (1,)
# The operators that may give plain integers. Arithmetic on narrower ones than int32 would wrap.
_ON_ANY_INTEGERS = (
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "CONCATENATION", "PACK", "SLICE"),
    *("STRIDED_SLICE", "PAD", "TILE", "BROADCAST_TO", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2"),
    *("CAST", "FILL", "ZEROS_LIKE", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN"),
    *("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "SELECT_V2", masking.MASK),
    *_SEVERAL_OUTPUTS,
)
_ON_WIDE_INTEGERS = (
    *(
        "ADD",
        "SUB",
        "MUL",
        "DIV",
        "FLOOR_DIV",
        "FLOOR_MOD",
        "NEG",
        "ABS",
        "SUM",
        "ARG_MAX",
        "ARG_MIN",
    ),
)

Translation = Callable[[OperatorCall], Computed | Stored]

_TRANSLATIONS: dict[str, Translation] = {
    "FULLY_CONNECTED": linear.fully_connected,
    "CONV_2D": linear.convolution,
    "DEPTHWISE_CONV_2D": linear.depthwise_convolution,
    "TRANSPOSE_CONV": linear.transposed_convolution,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.lstm,
    "WHILE": lambda call: loops.loop(to_model, call),
    LOG_MEL: audio.sound_layer,
    audio.WAVEFORM: audio.sound_layer,
    "REVERSE_V2": recurrent.reverse,
    "BATCH_MATMUL": matmul.batch_matmul,
    "GATHER": gathering.gather,
    "GATHER_ND": gathering.gather_nd,
    "EMBEDDING_LOOKUP": gathering.embedding_lookup,
    "PAD": shaping.pad,
    "PADV2": shaping.pad,
    "MIRROR_PAD": shaping.mirror_pad,
    "MAX_POOL_2D": partial(linear.pool, nn.MaxPool),
    "AVERAGE_POOL_2D": partial(linear.pool, nn.AveragePool),
    "L2_POOL_2D": linear.l2_pool,
    "RESIZE_BILINEAR": partial(linear.resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(linear.resize, "nearest"),
    "ADD": partial(arithmetic.binary, nn.Add),
    "SUB": partial(arithmetic.binary, nn.Subtract),
    "MUL": partial(arithmetic.binary, nn.Multiply),
    "DIV": arithmetic.divide,
    "MAXIMUM": partial(arithmetic.select, nn.Maximum),
    "MINIMUM": partial(arithmetic.select, nn.Minimum),
    "SQUARED_DIFFERENCE": arithmetic.squared_difference,
    "FLOOR_DIV": arithmetic.floor_divide,
    "FLOOR_MOD": arithmetic.floor_modulo,
    "POW": arithmetic.power,
    "ADD_N": arithmetic.add_n,
    "ARG_MAX": partial(arithmetic.arg_max, False),
    "ARG_MIN": partial(arithmetic.arg_max, True),
    "MEAN": partial(arithmetic.reduce, "mean"),
    "SUM": partial(arithmetic.reduce, "sum"),
    "REDUCE_MAX": partial(arithmetic.reduce, "max"),
    "REDUCE_MIN": partial(arithmetic.reduce, "min"),
    **{operator: partial(arithmetic.activation, name) for name, operator in ACTIVATIONS.items()},
    tables.LOOKUP_TABLE: arithmetic.lookup_table,
    "PRELU": arithmetic.prelu,
    "RELU_0_TO_1": arithmetic.relu_0_to_1,
    "CEIL": arithmetic.ceil,
    "CAST": arithmetic.cast,
    "LESS": masking.less,
    "SELECT_V2": masking.select,
    masking.MASK: masking.mask,
    masking.MEAN_OF_REAL: masking.mean_of_real,
    "GELU": arithmetic.gelu,
    "LEAKY_RELU": arithmetic.leaky_relu,
    "SOFTMAX": arithmetic.softmax,
    "QUANTIZE": arithmetic.quantize,
    "DEQUANTIZE": arithmetic.dequantize,
    "DENSIFY": arithmetic.densify,
    "RESHAPE": shaping.reshape,
    "SQUEEZE": shaping.squeeze,
    "EXPAND_DIMS": shaping.expand_dims,
    "TRANSPOSE": shaping.transpose,
    "CONCATENATION": shaping.concatenate,
    "SLICE": shaping.slice_by_size,
    "STRIDED_SLICE": shaping.strided_slice,
    "PACK": shaping.pack,
    "UNPACK": shaping.unpack,
    "SPLIT": shaping.split,
    "SPLIT_V": shaping.split_by_sizes,
    "TILE": shaping.tile,
    "BROADCAST_TO": shaping.broadcast_to,
    "DEPTH_TO_SPACE": shaping.depth_to_space,
    "SPACE_TO_DEPTH": shaping.space_to_depth,
    "SPACE_TO_BATCH_ND": shaping.space_to_batch,
    "BATCH_TO_SPACE_ND": shaping.batch_to_space,
    "FILL": shaping.fill,
    "ZEROS_LIKE": shaping.zeros_like,
}


def read_tflite(path: Path) -> Model:
    """Import a .tflite or .circle file."""
    program = read_program(content := path.read_bytes())
    # Each operator gets a copy of its weights, and a sparse one may become dense.
    sizes = {at: t.size for at, t in enumerate(program.tensors) if t.data is not None or t.sparsity}
    copied = sum(sizes.get(at, 0) for operator in program.operators for at in operator.inputs)
    require_plausible_unpacking(path, 4 * copied, "Convert the model with fewer shared weights.")
    model = to_model(program)
    interface = interface_in(program, len(model.example.arrays), attachments_in(content))
    return dataclasses.replace(model, interface=interface)


def to_model(program: Program) -> Model:
    """A model that computes what the program does, with its weights in their stored formats."""
    call, variables = without_variables(program)
    if not variables:
        return _translate_program(call)
    model, ends = _translate_program(call), (call.inputs[0], call.outputs[0])
    return over_calls(model, variables, [quant_params_of(call.tensors[at]) for at in ends])


def _translate_program(program: Program) -> Model:
    metadata = _Metadata.read(program)  # first, since a newer version explains unknown operators
    _require_known_operators(program)
    program = fuse_log_mel(program)
    program = loops.with_loops(recurrent.with_lstm_details(program), metadata.pruned)
    program = audio.with_waveforms(tables.fuse_tables(program))
    if not program.inputs or not program.outputs:
        raise damaged("it has no inputs, or no outputs")
    starts: Sequence[int] = program.inputs
    if metadata.takes_length:
        *starts, length = program.inputs
        if not starts or (program.tensors[length].type, program.tensors[length].shape) != _LENGTH:
            raise damaged("its last input is no length")
        program = masking.fuse_masking(program)
    network = ImportedNetwork(_batch_size(program))
    inputs = [_input(program.tensors[at], i, network) for i, at in enumerate(starts)]
    inputs = masking.with_length(network, inputs) if metadata.takes_length else inputs
    operators, uses = _live_operators(program)
    known: dict[int, Computed | Stored] = {}
    pruned = {*metadata.pruned, *(at for at, t in enumerate(program.tensors) if t.sparsity)}
    pruned_layers = set()

    def keep(index: int, made: Computed | Stored) -> None:
        if index in known:
            raise damaged(f"{program.tensors[index].name!r} is written twice")
        if isinstance(made, Computed) and uses[index] > 1:
            made = dataclasses.replace(made, is_private=False)
        known[index] = made

    def operand(index: int) -> Computed | Stored | None:
        if index == ABSENT or index in known:
            return known.get(index)
        return _constant(program.tensors[index], uses[index])

    for i, (index, x) in enumerate(zip(program.inputs, inputs, strict=True)):
        keep(index, metadata.standardized(i, x, network) if uses[index] else x)
    for number, operator in operators:
        with located(f"operator {number}, {operator.name}"):
            output = program.tensors[operator.outputs[0]]
            operands = list(map(operand, operator.inputs))
            made = _translate(
                operator.name, OperatorCall(operands, operator.options, output, network)
            )
            _require_shape(made, output)
            keep(operator.outputs[0], made)
        if not pruned.isdisjoint(operator.inputs):
            if isinstance(made, Computed):
                pruned_layers.add(made.tensor.source)
            else:  # the same weight, dequantised or made dense
                pruned.update(operator.outputs)
    with located("outputs"):
        # Read as one more operator, so that a PAD is done and a constant becomes a layer there too.
        last = OperatorCall(list(map(operand, program.outputs)), {}, TfliteTensor("", ()), network)
        outputs = [
            network.output(x, program.tensors[at])
            for x, at in zip(last.inputs(), program.outputs, strict=True)
        ]
    if network.unpaired:
        raise unsupported(
            "an LSTM that only runs backwards",
            "Join its output to that of a forward one of the same size, as a bidirectional layer "
            "does.",
        )
    if metadata.takes_length:  # masks may have replaced all that read the length
        network.builder.remove_unused(outputs)
    model = network.builder.model(outputs, task=metadata.task)
    model = _for_target(model, metadata.target) if metadata.target else model
    model = with_raw_dtypes(model, metadata.value_types) if metadata.value_types else model
    weights = named_weights(model).items()
    names = [name for name, w in weights if w.path in pruned_layers and w.output_axis is not None]
    return mark_pruned(model, with_zeros(model, names) | set(network.pruned))


def _for_target(model: Model, target: str) -> Model:
    """The model that computes as `target` does, and exports for it, unless told otherwise."""

    def own(_: Any, layer: nn.Layer) -> nn.Layer:
        is_quantized = isinstance(layer, nn.Quantized)
        return dataclasses.replace(layer, target=target) if is_quantized else layer  # type: ignore[call-arg]

    return dataclasses.replace(model, network=map_layers(model.network, own), export_target=target)


def _require_known_operators(program: Program) -> None:
    """Raise one error that names all operators that cannot be imported."""

    def is_known(operator: TfliteOperator) -> bool:
        gives_shapes = all(_is_wide_integer(program.tensors[at]) for at in operator.outputs)
        return operator.name in _TRANSLATIONS or (
            gives_shapes and operator.name in shaping.SHAPE_OPERATORS
        )

    if names := dict.fromkeys(op.name for op in program.operators if not is_known(op)):
        raise NnjaxError(
            f"nnjax cannot import these operators: {listing(names, most=200)}. Convert the model "
            "without them, and do their work outside it."
        )


def _translate(name: str, call: OperatorCall) -> Computed | Stored:
    """Import an operator. One that gives int32 or int64 from constants computes a shape."""
    is_wide = _is_wide_integer(call.output)
    is_static = name in ("SHAPE", "RANK") or not any(isinstance(x, Computed) for x in call.operands)
    if is_wide and is_static and name in shaping.SHAPE_OPERATORS:
        return shaping.shape_arithmetic(name, call)
    allowed = _ON_ANY_INTEGERS + _ON_WIDE_INTEGERS * is_wide
    if (is_wide or is_plain_integer(call.output)) and name not in allowed:
        raise unsupported(
            f"it on {call.output.type} that has no scale", "Convert it in floats, or quantised."
        )
    return _TRANSLATIONS[name](call)


def _is_wide_integer(tensor: TfliteTensor) -> bool:
    return tensor.type in ("int32", "int64")


def _require_shape(made: Computed | Stored, declared: TfliteTensor) -> None:
    if isinstance(made, Computed) and declared.shape:  # an empty shape may be an unknown one
        shape = made.padded_shape
        if len(shape) != len(declared.shape) or any(
            n != shape[axis]
            for axis, n in enumerate(declared.shape)
            if axis not in declared.open_axes
        ):
            raise damaged(f"its output has shape {list(shape)}, not {list(declared.shape)}")


def _live_operators(
    program: Program,
) -> tuple[list[tuple[int, TfliteOperator]], collections.Counter[int]]:
    """The operators that the outputs depend on, and how often they read each tensor's values.

    One with several outputs is listed once for each, with the options `part` and `parts`.
    """
    wanted, uses, needed = set(program.outputs), collections.Counter(program.outputs), []
    for number, operator in reversed(list(enumerate(program.operators))):
        count = len(operator.outputs)
        if count != 1 and operator.name not in _SEVERAL_OUTPUTS:
            raise damaged(f"operator {number}, {operator.name}, has {count} outputs")
        for part, output in reversed(list(enumerate(operator.outputs))):
            if output in wanted:
                options = {**operator.options, "part": part, "parts": count}
                one = dataclasses.replace(operator, outputs=(output,), options=options)
                needed.append((number, one))
                wanted.update(operator.inputs)
                uses.update(operator.inputs if operator.name != "SHAPE" else ())
    return needed[::-1], uses


def _batch_size(program: Program) -> int:
    """The size of the first axis that all inputs share, or 1 if they share none."""
    shapes = [program.tensors[index].shape for index in program.inputs]
    firsts = {shape[0] if len(shape) > 1 else 1 for shape in shapes}
    return max(firsts.pop(), 1) if len(firsts) == 1 else 1


def _input(tensor: TfliteTensor, number: int, network: ImportedNetwork) -> Computed:
    with located(f"input {number}"):
        if not tensor.size:
            raise damaged(f"it has shape {list(tensor.shape)}")
        if tensor.type == "int64":
            raise unsupported("an int64 input", "Convert the model with int32 inputs.")
        quant, shape = quant_params_of(tensor), (1, *network.example_shape(tensor.shape))
        name = f"input_{number}" if number else "input"
        x = network.builder.add_input(name, shape, tensor.type)
        return Computed(x, tensor.shape, quant, "quantized" if quant else "real")


def _constant(tensor: TfliteTensor, uses: int) -> Stored:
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
        return Stored(dataclasses.replace(tensor, type="variable"))  # only an LSTM takes one
    return Stored(tensor)


class _Metadata(NamedTuple):
    """What nnjax's exporter stores in a file's metadata. Other files have none of it.

    Attributes:
        standardizing: By input, the state of a `Standardize` that the caller of an integer file
            applies before quantising.
        value_types: For each input, the integer type of its raw data, or None.
        pruned: The indices of the weights whose zeros training must keep.
        takes_length: Whether the last input is the number of real steps in the others.
        target: The runtime that it was written for, if that is one.
    """

    task: Task
    standardizing: dict[int, State]
    value_types: list[str | None]
    pruned: frozenset[int]
    takes_length: bool
    target: str | None

    @classmethod
    def read(cls, program: Program) -> Self:
        try:
            content = json.loads(program.metadata.get(METADATA_KEY, b"{}"))
            require_version(content.get("version", 1), _METADATA_VERSION)
            listed = enumerate(content.get("standardize", ()))
            task, takes_length = _task(content.get("task", {})), bool(content.get("takes_length"))
            # An older file names the lengths that its model was trained with, but takes none.
            lengths = (task.lengths or "lengths") if takes_length else None
            return cls(
                dataclasses.replace(task, lengths=lengths),
                {i: _standardize_state(own) for i, own in listed if own},
                _value_types(content.get("value_types"), len(program.inputs) - takes_length),
                frozenset(map(int, content.get("pruned", ()))),
                takes_length,
                content.get("target") if content.get("target") in TARGETS else None,
            )
        except NewerVersionError:
            raise
        except _UNREADABLE as error:
            raise damaged(f"its metadata {METADATA_KEY!r} cannot be read ({error})") from None

    def standardized(self, number: int, x: Computed, network: ImportedNetwork) -> Computed:
        """An input after its `Standardize`, which quantises raw data and passes integers on."""
        if number not in self.standardizing or (quant := x.quant) is None:
            return x
        state, size = self.standardizing[number], math.prod(x.example_shape)
        features = len(state["mean"])
        if size % features:
            raise damaged(f"it standardises {features} features of an input with {size}")
        if x.example_shape[-1] != features:
            x = network.with_example_shape(x, (size // features, features))
        layer, state = nn.Standardize(), state | {"result": range_state(quant)}
        wrapper = nn.Quantized(layer, dtype=quant.dtype, ranges="fixed", takes_codes=True)
        y = network.builder.add(
            layer, [x.tensor], {}, state, shape=x.tensor.shape, quantized=wrapper
        )
        return dataclasses.replace(x, tensor=y, holds="real")


def _task(fields: dict[str, Any]) -> Task:
    """The task, without any fields of a later release. One that matters raises the version."""
    return task_from({name: value for name, value in fields.items() if name in FIELDS})


def _value_types(listed: Any, inputs: int) -> list[str | None]:
    if listed is not None and (len(listed) != inputs or not set(listed) <= {None, *RAW_DTYPES}):
        raise ValueError("the value types do not fit the inputs")
    return list(listed or ())


def _standardize_state(constants: dict[str, Any]) -> State:
    with np.errstate(over="ignore"):
        mean, scale = both = np.array([constants["mean"], constants["scale"]], np.float32)
    if both.ndim != 2 or not (mean.size and np.isfinite(both).all() and scale.all()):
        raise ValueError("a mean or a scale is unusable")
    return {"mean": mean, "scale": scale, "fitted": np.True_}
