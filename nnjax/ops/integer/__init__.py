"""Operators on integer codes that equal a target's bit for bit.

Each takes `(scale, zero_point)` pairs, which may be traced; those that are not are checked.
None has a gradient.
"""

from nnjax.ops.integer.activations import activate, softmax
from nnjax.ops.integer.binary import add, multiply, subtract
from nnjax.ops.integer.conversions import concatenate, dequantize, quantize, requantize
from nnjax.ops.integer.convolution import convolution, depthwise_convolution, hybrid_convolution
from nnjax.ops.integer.pooling import average_pool, max_pool, mean

__all__ = [
    "activate",
    "add",
    "average_pool",
    "concatenate",
    "convolution",
    "depthwise_convolution",
    "dequantize",
    "hybrid_convolution",
    "max_pool",
    "mean",
    "multiply",
    "quantize",
    "requantize",
    "softmax",
    "subtract",
]
