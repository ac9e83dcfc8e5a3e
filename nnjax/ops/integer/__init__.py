"""Operators on quantised values that equal a target's bit for bit.

Each takes `QuantParams`, which may be traced; those that are not are checked. None has a gradient.
Each is one operator of a runtime. `formulas` builds what a runtime lacks from those that it has.
"""

from nnjax.ops.integer.elementwise import (
    activate,
    add,
    concatenate,
    dequantize,
    maximum,
    minimum,
    multiply,
    prelu,
    quantize,
    requantize,
    softmax,
    squared_difference,
    subtract,
)
from nnjax.ops.integer.linear import convolution, depthwise_convolution
from nnjax.ops.integer.matmul import batch_matmul
from nnjax.ops.integer.pooling import average_pool, extreme, max_pool, mean, resize, total

__all__ = [
    "activate",
    "add",
    "average_pool",
    "batch_matmul",
    "concatenate",
    "convolution",
    "depthwise_convolution",
    "dequantize",
    "extreme",
    "max_pool",
    "maximum",
    "mean",
    "minimum",
    "multiply",
    "prelu",
    "quantize",
    "requantize",
    "resize",
    "softmax",
    "squared_difference",
    "subtract",
    "total",
]
