"""For each operator of a `Program`, the function that gives its calls."""

from collections.abc import Callable, Iterable

from nnjax.interop.c.ir import Step
from nnjax.interop.c.operation import Operation
from nnjax.interop.c.operators import (
    activations,
    arithmetic,
    audio,
    conversions,
    convolution,
    lstm,
    pooling,
    reductions,
    residual,
    shaping,
)

OPERATORS: dict[str, Callable[[Operation], Iterable[Step]]] = {
    **dict.fromkeys(activations.NAMES, activations.pointwise),
    **dict.fromkeys(activations.ROW_NAMES, activations.of_rows),
    **dict.fromkeys(arithmetic.NAMES, arithmetic.binary),
    **dict.fromkeys(reductions.NAMES, reductions.reduce),
    **dict.fromkeys(["SLICE", "STRIDED_SLICE"], shaping.slice_),
    **dict.fromkeys(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], shaping.resize),
    "LOOK_UP": activations.look_up,
    "BATCH_MATMUL": arithmetic.batch_matmul,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm.lstm,
    "TRANSPOSE": shaping.transpose,
    "DEPTH_TO_SPACE": shaping.depth_to_space,
    "PAD": shaping.pad,
    "CONCATENATION": shaping.concatenation,
    "GATHER": shaping.gather,
    "SELECT_V2": shaping.select,
    "FULLY_CONNECTED": convolution.fully_connected,
    "CONV_2D": convolution.convolution,
    "DEPTHWISE_CONV_2D": convolution.depthwise_convolution,
    "TRANSPOSE_CONV": convolution.transposed_convolution,
    "MAX_POOL_2D": pooling.pool,
    "AVERAGE_POOL_2D": pooling.pool,
    "RESIDUAL_ADD": residual.add,
    "QUANTIZE": conversions.quantize,
    "DEQUANTIZE": conversions.dequantize,
    "CAST": conversions.cast,
    "LOG_MEL": audio.log_mel,
}
