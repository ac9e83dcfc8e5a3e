"""What a .tflite or .circle file holds, as plain values, and the part of its schema that is used.

A `Program` is a file's content. The tables list the operators that nnjax reads and writes, with
their options and versions, and the numbers that stand for types and choices.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tflite

from nnjax.nn.interface import Signature

IDENTIFIERS = {"tflite": b"TFL3", "circle": b"CIR0"}
METADATA_KEY = "nnjax"  # the entry with nnjax's own JSON: the task, input encodings and pruning

ABSENT = -1  # in place of an optional input

# Types that pack several values into a block: its number of values, and of bytes.
PACKED = {"int4": (2, 1), "q4_0": (32, 18), "q8_0": (32, 34)}


class SparseAxis(NamedTuple):
    """A sparse axis: entry `i` of the level above owns `indices[segments[i]:segments[i + 1]]`."""

    segments: np.ndarray
    indices: np.ndarray


class Sparsity(NamedTuple):
    """How a tensor's stored values are nested.

    Attributes:
        order: The axis of each level. Axes beyond the tensor's rank lie within a block.
        block_axes: For each axis within a block, the tensor's axis that it subdivides.
        levels: A dense level's size, or a sparse one's indices.
    """

    order: tuple[int, ...]
    block_axes: tuple[int, ...]
    levels: tuple[int | SparseAxis, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class TfliteTensor:
    """A tensor of a file: a constant if it has `data`, and otherwise an input or an activation.

    Attributes:
        type: NumPy's name for it, or one of `PACKED`.
        data: In the tensor's shape; flat if it is sparse, and flat bytes if it is packed.
        scales: One, or one for each position along `quantized_axis`.
        zero_points: One for each scale. None stands for zeros.
        open_axes: The dynamic axes, whose size in `shape` is only a placeholder. onert runs no file
            that has any.
    """

    name: str
    shape: tuple[int, ...]
    type: str = "float32"
    data: np.ndarray | None = None
    scales: np.ndarray | None = None
    zero_points: np.ndarray | None = None
    quantized_axis: int = 0
    sparsity: Sparsity | None = None
    is_variable: bool = False
    open_axes: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class TfliteOperator:
    """An operator of a file. Inputs and outputs are indices of tensors, or `ABSENT`.

    Attributes:
        name: As in the schema, such as `CONV_2D`.
        options: By the names in `OPERATORS`. Choices are words, such as `relu` or `same`.
            Those left out have the schema's defaults.
        intermediates: Empty tensors, which state the scales of values inside the operator.
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    version: int = 1
    intermediates: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A file's main subgraph, with its operators in the order in which they run.

    Attributes:
        subgraphs: The others, such as the bodies of loops. An operator's options number them
            from 1, since this one is 0.
    """

    tensors: tuple[TfliteTensor, ...]
    operators: tuple[TfliteOperator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    metadata: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    signature: Signature | None = dataclasses.field(default=None, kw_only=True)
    subgraphs: tuple["Program", ...] = dataclasses.field(default=(), kw_only=True)

    @property
    def graphs(self) -> tuple["Program", ...]:
        """All subgraphs of the file, by their numbers."""
        return self, *self.subgraphs


class OptionsTable(NamedTuple):
    """The schema's table for an operator's options, if it has one, and the fields in use."""

    table: str | None = None
    fields: tuple[str, ...] = ()


def _options(table: str, *fields: str) -> OptionsTable:
    return OptionsTable(f"{table}Options", fields)


_FUSED = "fused_activation_function"
_WINDOW = ("padding", "stride_h", "stride_w", _FUSED)
_DILATION = ("dilation_h_factor", "dilation_w_factor")
_POOL = _options("Pool2D", *_WINDOW, "filter_height", "filter_width")
_REDUCER = _options("Reducer", "keep_dims")
_COORDINATES = ("align_corners", "half_pixel_centers")
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_WITHOUT_OPTIONS = (
    *("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "PRELU", "TANH", "LOGISTIC", "ELU"),
    *("HARD_SWISH", "SIN", "COS", "SQUARE", "SQRT", "RSQRT", "EXP", "LOG", "ABS", "NEG"),
    *("FLOOR", "CEIL", "ROUND", "FLOOR_DIV", "FLOOR_MOD", "POW", "ADD_N"),
    *("PADV2", "TILE", "BROADCAST_TO", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
    *("FILL", "ZEROS_LIKE", "QUANTIZE", "DEQUANTIZE", "DENSIFY"),
)

OPERATORS: dict[str, OptionsTable] = {
    "FULLY_CONNECTED": _options(
        "FullyConnected",
        _FUSED,
        "weights_format",
        "keep_num_dims",
        "asymmetric_quantize_inputs",
        "quantized_bias_type",
    ),
    "BATCH_MATMUL": _options("BatchMatMul", "adj_x", "adj_y", "asymmetric_quantize_inputs"),
    "CONV_2D": _options("Conv2D", *_WINDOW, *_DILATION, "quantized_bias_type"),
    "DEPTHWISE_CONV_2D": _options("DepthwiseConv2D", *_WINDOW, *_DILATION, "depth_multiplier"),
    "TRANSPOSE_CONV": _options("TransposeConv", *_WINDOW),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _options(
        "UnidirectionalSequenceLSTM",
        _FUSED,
        "cell_clip",
        "proj_clip",
        "time_major",
        "diagonal_recurrent_tensors",
    ),
    "AVERAGE_POOL_2D": _POOL,
    "MAX_POOL_2D": _POOL,
    "L2_POOL_2D": _POOL,
    "ADD": _options("Add", _FUSED, "pot_scale_int16"),
    "SUB": _options("Sub", _FUSED, "pot_scale_int16"),
    "MUL": _options("Mul", _FUSED),
    "DIV": _options("Div", _FUSED),
    "MAXIMUM": _options("MaximumMinimum"),
    "MINIMUM": _options("MaximumMinimum"),
    "SQUARED_DIFFERENCE": _options("SquaredDifference"),
    "CONCATENATION": _options("Concatenation", "axis", _FUSED),
    "ARG_MAX": _options("ArgMax", "output_type"),
    "ARG_MIN": _options("ArgMin", "output_type"),
    "RESIZE_BILINEAR": _options("ResizeBilinear", *_COORDINATES),
    "RESIZE_NEAREST_NEIGHBOR": _options("ResizeNearestNeighbor", *_COORDINATES),
    "DEPTH_TO_SPACE": _options("DepthToSpace", "block_size"),
    "SPACE_TO_DEPTH": _options("SpaceToDepth", "block_size"),
    "MIRROR_PAD": _options("MirrorPad", "mode"),
    "SPLIT": _options("Split", "num_splits"),
    "SPLIT_V": _options("SplitV", "num_splits"),
    "UNPACK": _options("Unpack", "num", "axis"),
    "CAST": _options("Cast"),
    "LOG_SOFTMAX": _options("LogSoftmax"),
    "L2_NORMALIZATION": _options("L2Norm", _FUSED),
    "MEAN": _REDUCER,
    "SUM": _REDUCER,
    "REDUCE_MAX": _REDUCER,
    "REDUCE_MIN": _REDUCER,
    "RESHAPE": _options("Reshape", "new_shape"),
    "SQUEEZE": _options("Squeeze", "squeeze_dims"),
    "EXPAND_DIMS": _options("ExpandDims"),
    "TRANSPOSE": _options("Transpose"),
    "PAD": _options("Pad"),
    "SLICE": _options("Slice"),
    "REVERSE_V2": _options("ReverseV2"),
    "STRIDED_SLICE": _options("StridedSlice", *_MASKS, "offset"),
    "SHAPE": _options("Shape", "out_type"),
    "RANK": _options("Rank"),
    "GATHER": _options("Gather", "axis", "batch_dims"),
    "GATHER_ND": _options("GatherNd"),
    "EMBEDDING_LOOKUP": OptionsTable(),
    "REDUCE_PROD": _REDUCER,
    "PACK": _options("Pack", "values_count", "axis"),
    "LESS": _options("Less"),
    "SELECT_V2": _options("SelectV2"),
    "DYNAMIC_UPDATE_SLICE": _options("DynamicUpdateSlice"),
    "LOGICAL_AND": _options("LogicalAnd"),
    "WHILE": _options("While", "cond_subgraph_index", "body_subgraph_index"),
    "CALL_ONCE": _options("CallOnce", "init_subgraph_index"),
    "VAR_HANDLE": _options("VarHandle", "container", "shared_name"),
    "READ_VARIABLE": _options("ReadVariable"),
    "ASSIGN_VARIABLE": _options("AssignVariable"),
    "SOFTMAX": _options("Softmax", "beta"),
    "LEAKY_RELU": _options("LeakyRelu", "alpha"),
    "GELU": _options("Gelu", "approximate"),
    **dict.fromkeys(_WITHOUT_OPTIONS, OptionsTable()),
}

# The operator of each of nnjax's activations that has one.
ACTIVATIONS = {
    name: name.upper()
    for name in [
        *("relu", "relu6", "relu_n1_to_1", "leaky_relu", "elu", "gelu", "hard_swish", "tanh"),
        *("sin", "cos", "square", "sqrt", "rsqrt", "exp", "log", "abs", "floor", "round"),
        *("softmax", "log_softmax"),
    ]
} | {
    "sigmoid": "LOGISTIC",
    "negative": "NEG",
    "l2_normalize": "L2_NORMALIZATION",
    "tanh_gelu": "GELU",
}

# Fields that hold a list of int32.
VECTORS = ("new_shape", "squeeze_dims")
# Fields that hold text.
TEXTS = ("container", "shared_name")


def _by_name(enum: Any) -> dict[str, int]:
    return {name: code for name, code in vars(enum).items() if name.isupper()}


def _by_lowercase_name(enum: Any) -> dict[str, int]:
    return {name.lower(): code for name, code in _by_name(enum).items()}


OPERATOR_CODES = _by_name(tflite.BuiltinOperator)

# The GGML types and the 16x1 shuffle are in Circle's schema only.
TYPES = _by_lowercase_name(tflite.TensorType) | {"q4_0": -2, "q8_0": -4}
CHOICES: dict[str, Mapping[str, int]] = {
    _FUSED: _by_lowercase_name(tflite.ActivationFunctionType),
    "padding": _by_lowercase_name(tflite.Padding),
    "weights_format": _by_lowercase_name(tflite.FullyConnectedOptionsWeightsFormat)
    | {"shuffled_16x1": 127},
    "quantized_bias_type": TYPES,
    "out_type": TYPES,
    "output_type": TYPES,
    "mode": _by_lowercase_name(tflite.MirrorPadMode),
}


def accessor(field: str) -> str:
    """A field's name in the generated classes."""
    return field.title().replace("_", "")


# The version of each operator with weights, by the types of its input and weight.
_WEIGHTED_VERSIONS = {
    "FULLY_CONNECTED": {"int8 int8": 4, "int8 int4": 10, "int16 int8": 7, "float32 int8": 9},
    "CONV_2D": {"int8 int8": 3, "int8 int4": 7, "int16 int8": 4, "float32 int8": 5},
    "DEPTHWISE_CONV_2D": {"int8 int8": 3, "int8 int4": 7, "int16 int8": 5, "float32 int8": 6},
}
# The version for int16 of each operator whose int8 form is version 2.
_INT16_VERSIONS = {
    name: version
    for version, names in [
        (2, "LEAKY_RELU SUM ARG_MAX ARG_MIN LOG_SOFTMAX L2_NORMALIZATION EXP LOG"),
        (2, "STRIDED_SLICE DEPTH_TO_SPACE SQUARED_DIFFERENCE"),
        (3, "SUB CONCATENATION MEAN REDUCE_MAX REDUCE_MIN PAD AVERAGE_POOL_2D MAX_POOL_2D"),
        (3, "SOFTMAX LOGISTIC TANH RELU RELU6 DEQUANTIZE ABS RSQRT BATCH_MATMUL"),
        (4, "ADD MUL MAXIMUM MINIMUM SLICE GATHER RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"),
        (5, "TRANSPOSE"),
    ]
    for name in names.split()
}


def version_of(
    name: str, inputs: Sequence[Any], output: TfliteTensor, options: Mapping[str, Any]
) -> int:
    """The version of an operator, by which an older LiteRT refuses what it would misread."""
    x = inputs[0]
    if name in _WEIGHTED_VERSIONS:
        weight = inputs[1]
        least = _WEIGHTED_VERSIONS[name].get(f"{x.type} {weight.type}", 1)
        if name == "FULLY_CONNECTED":
            is_hybrid_per_unit = least == 9 and len(weight.scales) > 1
            keeps_axes, is_sparse = bool(options.get("keep_num_dims")), bool(weight.sparsity)
            return max(least, 5 * keeps_axes, 8 * is_sparse, 12 * is_hybrid_per_unit)
        if name == "CONV_2D":
            return max(least, 6 * (x.shape[-1] != weight.shape[-1]))
        return max(least, 2 * (options["dilation_h_factor"] * options["dilation_w_factor"] > 1))
    if name == "DEQUANTIZE" and x.data is not None:
        is_per_unit = x.scales is not None and len(x.scales) > 1
        return max({"int8": 2, "float16": 3, "int4": 6}.get(x.type, 1), 5 * is_per_unit)
    if name == "QUANTIZE":
        return 2 if output.type == "int16" else 1
    if name == "TRANSPOSE_CONV":
        return 3 if len(inputs) > 3 else 1  # with a bias
    if name in _INT16_VERSIONS:
        least = 3 if any(map(options.get, _COORDINATES)) else 1
        return max(least, {"int8": 2, "int16": _INT16_VERSIONS[name]}.get(x.type, 1))
    return 1
