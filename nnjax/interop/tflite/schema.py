"""The part of the schema that nnjax reads and writes: operators, their options, and types."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tflite

IDENTIFIERS = {"tflite": b"TFL3", "circle": b"CIR0"}


class Options(NamedTuple):
    """The schema's table for an operator's options, if it has one, and the fields in use."""

    table: str | None = None
    fields: tuple[str, ...] = ()


def _options(table: str, *fields: str) -> Options:
    return Options(f"{table}Options", fields)


_FUSED = "fused_activation_function"
_SLIDING = ("padding", "stride_h", "stride_w", _FUSED)
_DILATION = ("dilation_h_factor", "dilation_w_factor")
_POOL = _options("Pool2D", *_SLIDING, "filter_height", "filter_width")
_REDUCER = _options("Reducer", "keep_dims")
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")

OPERATORS: dict[str, Options] = {
    "FULLY_CONNECTED": _options(
        "FullyConnected",
        _FUSED,
        "weights_format",
        "keep_num_dims",
        "asymmetric_quantize_inputs",
        "quantized_bias_type",
    ),
    "CONV_2D": _options("Conv2D", *_SLIDING, *_DILATION, "quantized_bias_type"),
    "DEPTHWISE_CONV_2D": _options("DepthwiseConv2D", *_SLIDING, *_DILATION, "depth_multiplier"),
    "TRANSPOSE_CONV": _options("TransposeConv", *_SLIDING),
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
    "ADD": _options("Add", _FUSED, "pot_scale_int16"),
    "SUB": _options("Sub", _FUSED, "pot_scale_int16"),
    "MUL": _options("Mul", _FUSED),
    "DIV": _options("Div", _FUSED),
    "CONCATENATION": _options("Concatenation", "axis", _FUSED),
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
    "REDUCE_PROD": _REDUCER,
    "PACK": _options("Pack", "values_count", "axis"),
    "SOFTMAX": _options("Softmax", "beta"),
    "LEAKY_RELU": _options("LeakyRelu", "alpha"),
    "GELU": _options("Gelu", "approximate"),
    **dict.fromkeys(["RELU", "RELU6", "RELU_N1_TO_1", "TANH", "LOGISTIC", "ELU"], Options()),
    **dict.fromkeys(["SIN", "COS", "SQRT", "NEG", "QUANTIZE", "DEQUANTIZE", "DENSIFY"], Options()),
    **dict.fromkeys(["ABS", "LOG"], Options()),
}

# Fields that hold a list of int32.
VECTORS = ("new_shape", "squeeze_dims")


def _codes(enum: Any) -> dict[str, int]:
    return {name: code for name, code in vars(enum).items() if name.isupper()}


def _words(enum: Any) -> dict[str, int]:
    return {name.lower(): code for name, code in _codes(enum).items()}


OPERATOR_CODES = _codes(tflite.BuiltinOperator)

# The GGML types and the 16x1 shuffle are in Circle's schema only.
TYPES = _words(tflite.TensorType) | {"q4_0": -2, "q8_0": -4}
CHOICES: dict[str, Mapping[str, int]] = {
    _FUSED: _words(tflite.ActivationFunctionType),
    "padding": _words(tflite.Padding),
    "weights_format": _words(tflite.FullyConnectedOptionsWeightsFormat) | {"shuffled_16x1": 127},
    "quantized_bias_type": TYPES,
    "out_type": TYPES,
}


def accessor(field: str) -> str:
    """A field's name in the generated classes."""
    return field.title().replace("_", "")
