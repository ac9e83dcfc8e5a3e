"""Operator versions, by which an older LiteRT refuses what it would misread."""

from collections.abc import Mapping, Sequence
from typing import Any

from nnjax.interop.tflite.program import Tensor

# By the types of input and weight.
_PRODUCTS = {
    "FULLY_CONNECTED": {"int8 int8": 4, "int8 int4": 10, "int16 int8": 7, "float32 int8": 9},
    "CONV_2D": {"int8 int8": 3, "int8 int4": 7, "int16 int8": 4, "float32 int8": 5},
    "DEPTHWISE_CONV_2D": {"int8 int8": 3, "int8 int4": 7, "int16 int8": 5, "float32 int8": 6},
}
# For int16, of the operators whose int8 form is version 2.
_INT16 = {"ADD": 4, "MUL": 4, "SLICE": 4, "TRANSPOSE": 5, "LEAKY_RELU": 2} | dict.fromkeys(
    [
        *("SUB", "CONCATENATION", "MEAN", "PAD", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
        *("SOFTMAX", "LOGISTIC", "TANH", "RELU", "RELU6", "DEQUANTIZE"),
    ],
    3,
)


def version_of(name: str, inputs: Sequence[Any], output: Tensor, options: Mapping[str, Any]) -> int:
    x = inputs[0]
    if name in _PRODUCTS:
        weight = inputs[1]
        least = _PRODUCTS[name].get(f"{x.type} {weight.type}", 1)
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
    return {"int8": 2, "int16": _INT16[name]}.get(x.type, 1) if name in _INT16 else 1
