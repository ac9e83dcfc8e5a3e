"""Each runtime's table of operators other than FullyConnected, and how it computes them."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.exact import fused_multiply_add
from nnjax.targets import dynamic_range, requantize
from nnjax.targets.arithmetic import (
    activations,
    binary,
    conversions,
    lstm,
    means,
    resizing,
    softmax,
)
from nnjax.targets.requantize import Rounding


class Kernel(NamedTuple):
    """A runtime's arithmetic and limits for one operator and type.

    Attributes:
        rule: Its arithmetic, in the form that `ops/integer/` expects for it. None for floats,
            and where values are only copied.
        scales: The kinds of scales that its weight may have.
        shares: Whether its inputs and output must have one scale and zero point.
        multipliers: The least and greatest requantisation multiplier that it takes.
        longest_row: How many entries a softmax or log_softmax can sum in its integers.
        input_scales: The least and greatest scale of a softmax's input.
        lanes: `rule` holds for whole vectors of this many values, so a file pads to those.
    """

    rule: Any = None
    scales: tuple[str, ...] = ("per_tensor", "per_unit")
    shares: bool = False
    multipliers: tuple[float, float] = (0, 2**14)
    longest_row: float = math.inf
    input_scales: tuple[float, float] = (0, math.inf)
    lanes: int = 1


# Keys are an operator and its activations' type; then its weight's format, or the output type of
# requantize.
Table = dict[tuple[str, ...], Kernel]

_PROBABILITIES = {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)}
FIXED_OUTPUTS = {
    "softmax": _PROBABILITIES,
    "sigmoid": _PROBABILITIES,
    "tanh": {"int8": (2**-7, 0), "uint8": (2**-7, 128), "int16": (2**-15, 0)},
    "log_softmax": {"int8": (2**-4, 127), "uint8": (2**-4, 255)},
    "l2_normalize": {"int8": (2**-7, 0), "uint8": (2**-7, 128)},
}


def _rows(operators: str, types: Iterable[str], rule: Any = None, **limits: Any) -> Table:
    """Make a table's rows for each of some space-separated operators and each of `types`."""
    kernel = Kernel(rule, **limits)
    return {(name, *type.split()): kernel for name in operators.split() for type in types}


def _smooth(types: list[str], rule: Callable[..., Any], **functions: Any) -> Table:
    """Make the rows of activations, each of which `rule` computes from its float function."""
    kernels = {name: Kernel(partial(rule, activation=f)) for name, f in functions.items()}
    return {(name, type): kernel for name, kernel in kernels.items() for type in types}


def _fused(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Return a rule as compilers build it for Arm, where `a * b + c` is rounded once."""
    return partial(rule, multiply_add=fused_multiply_add)


def _fixed_point_softmax(bytes: list[str], precision: type) -> Table:
    """Make the softmax rows, beyond whose limits 8 bits abort and 16 bits overflow."""
    from_tables = partial(softmax.from_int16_tables, precision=precision)
    return _rows(
        "softmax", bytes, softmax.in_fixed_point, longest_row=511, input_scales=(2**-25, math.inf)
    ) | _rows("softmax", _INT16, from_tables, longest_row=2**16 - 1, input_scales=(0, 4.999))


def _xnnpack_uint8_convolutions(rule: Rounding) -> Table:
    return _rows(_CONVOLUTIONS, ["uint8 uint8"], rule, scales=_PER_TENSOR, multipliers=_BELOW_256)


_FLOAT, _INT8, _UINT8, _INT16 = ["float32"], ["int8"], ["uint8"], ["int16"]
_BYTES, _SIGNED, _INTEGERS = _INT8 + _UINT8, _INT8 + _INT16, _INT8 + _UINT8 + _INT16
_HYBRID, _SAME_BYTES = ["float32 hybrid_int8"], ["int8 int8", "uint8 uint8"]
_CONVOLUTIONS, _ADDS = "convolution depthwise_convolution", "add subtract"
_POOLS, _CLAMPS = "average_pool max_pool", "relu relu6 relu_n1_to_1"
_EXTREMES = "maximum minimum"
_PAIRS = [f"{source} {result}" for source in _INTEGERS for result in _INTEGERS]
_BELOW_1, _BELOW_256, _ANY = (0, 0.99999), (0, 255.999), (0, math.inf)
_RSQRT_MULTIPLIERS = (2**-11, 2**29)  # beyond, its shifts leave 32 bits
_PER_TENSOR, _PER_UNIT = ("per_tensor",), ("per_unit",)

_sigmoid, _tanh, _elu = map(activations.rounded_once, [jax.nn.sigmoid, jnp.tanh, jax.nn.elu])
_exact_gelu = partial(jax.nn.gelu, approximate=False)
_rsqrt_in_float32 = partial(activations.in_float32, activation=activations.rsqrt)
_mul_reference = partial(binary.mul, rule=requantize.GEMMLOWP)
_mul_in_onert = partial(binary.mul, rule=requantize.GEMMLOWP_F32_MULTIPLIER)
_mul_on_arm = partial(binary.mul_in_litert, rule=requantize.XNNPACK_RNDNU)
_sum_in_float32 = partial(means.in_float32, averages=False)
_hard_swish_on_arm = partial(activations.hard_swish_in_fixed_point, in_neon=True)
_images_on_arm = partial(dynamic_range.images_xnnpack, rows=dynamic_range.asymmetric_kleidi)

_FLOATS = (
    _rows(f"{_ADDS} multiply concatenate mean {_POOLS} softmax", _FLOAT)
    | _rows("relu relu6 leaky_relu sigmoid tanh elu", _FLOAT)
    | _rows(_CONVOLUTIONS, ["float32 float32"])
)

_MATMULS = _rows("matmul", _INT8, requantize.GEMMLOWP) | _rows(
    "matmul", _INT16, requantize.REDUCED_MULTIPLIER, multipliers=(0, 127)
)

OWN = (
    _FLOATS
    | _rows("relu_n1_to_1 gelu tanh_gelu", _FLOAT)
    | _rows(_CONVOLUTIONS, ["float32 float16"])
    | _rows("quantize", _INTEGERS, conversions.quantize_by_reciprocal)
    | _rows("dequantize", _INTEGERS, conversions.dequantize)
    | _rows("requantize", _PAIRS, conversions.in_float32)
    | _rows(_CONVOLUTIONS, ["int8 int8", "int8 int4", "uint8 uint8"], requantize.FLOAT32)
    | _rows(_CONVOLUTIONS, ["int16 int8", "int16 int4"], requantize.FLOAT32)
    | _rows(_CONVOLUTIONS, _HYBRID, dynamic_range.images_as_configured)
    | _rows(_ADDS, _INTEGERS, binary.add_in_float32)
    | _rows("multiply", _INTEGERS, partial(binary.mul, rule=requantize.FLOAT32))
    | _rows("concatenate", _INTEGERS, conversions.in_float32)
    | _rows("pad", _INTEGERS, shares=True)
    | _rows("mean", _INTEGERS, means.in_float32)
    | _rows(_POOLS, _INTEGERS, requantize.FLOAT32, shares=True)
    | _rows("softmax", _INTEGERS, softmax.in_float32)
    | _rows(_CLAMPS, _INTEGERS, activations.clamp_in_float32)
    | _rows("leaky_relu", _INTEGERS, activations.leaky_in_float32)
    | _smooth(_INTEGERS, activations.in_float32, sigmoid=jax.nn.sigmoid, tanh=jnp.tanh)
    | _smooth(_INTEGERS, activations.in_float32, gelu=_exact_gelu, tanh_gelu=jax.nn.gelu)
    | _smooth(_INTEGERS, activations.in_float32, elu=jax.nn.elu)
    | _smooth(_SIGNED, activations.in_float32, abs=jnp.abs)
    | _rows("rsqrt", _SIGNED, _rsqrt_in_float32, multipliers=_ANY)
    | _rows("hard_swish prelu reduce_min resize_nearest", _FLOAT)
    | _rows(f"{_EXTREMES} reduce_max reduce_min", _INTEGERS, shares=True)
    | _rows("gather strided_slice depth_to_space", _INTEGERS)
    | _smooth(_BYTES, activations.in_float32, hard_swish=jax.nn.hard_swish)
    | _smooth(_INT8, activations.in_float32, exp=activations.exp, log=activations.log)
    | _rows("log_softmax", _BYTES, softmax.log_in_float32)
    | _rows("l2_normalize", _BYTES, activations.l2_normalize)
    | _rows("prelu", _BYTES, partial(binary.prelu, rule=requantize.FLOAT32))
    | _rows("lstm", _INT8, lstm.IN_TFLM)
    | _rows("squared_difference", _INT8, binary.squared_difference)
    | _rows("sum", _INTEGERS, _sum_in_float32)
    | _rows("matmul", _SIGNED, requantize.FLOAT32)
    | _rows("resize_nearest", _INTEGERS, resizing.nearest, shares=True)
    | _rows("resize_linear", _BYTES, resizing.linear_in_float32, shares=True)
)

TFLM = (
    _FLOATS
    | _MATMULS
    | _rows("quantize", _SIGNED, conversions.quantize_by_division)
    | _rows("dequantize", _INTEGERS, conversions.dequantize)
    | _rows("requantize", [f"int8 {type}" for type in _INTEGERS], conversions.in_fixed_point)
    | _rows("requantize", ["uint8 int8", "int16 int8", "int16 int16"], conversions.in_fixed_point)
    | _rows(_CONVOLUTIONS, ["int8 int8", "int8 int4"], requantize.GEMMLOWP)
    | _rows(_CONVOLUTIONS, ["int16 int8"], requantize.REDUCED_MULTIPLIER)
    | _rows(_ADDS, _SIGNED, binary.add_in_fixed_point)
    | _rows("multiply", _INT8, _mul_reference)
    | _rows("multiply", _INT16, _mul_reference, multipliers=_BELOW_1)  # beyond, it can wrap around
    | _rows("concatenate", _SIGNED, conversions.identity, shares=True)
    | _rows("pad", _SIGNED, shares=True)
    | _rows("mean", _SIGNED, means.in_fixed_point)
    | _rows(_POOLS, _SIGNED, requantize.GEMMLOWP, shares=True)
    | _fixed_point_softmax(_INT8, np.float32)
    | _rows("relu", _SIGNED, activations.clamp_in_fixed_point)
    | _rows("relu6", _SIGNED, activations.clamp_in_fixed_point, shares=True)  # it never rescales
    | _rows("leaky_relu", _SIGNED, activations.leaky_in_fixed_point)
    | _rows("sigmoid", _INT8, activations.sigmoid_in_fixed_point)
    | _rows("tanh", _INT8, activations.tanh_in_fixed_point)
    | _smooth(_INT8, activations.from_table, elu=activations.elu_by_exp)
    | _rows("abs", _SIGNED, activations.abs_in_fixed_point)
    | _rows("rsqrt", _SIGNED, activations.rsqrt_in_fixed_point, multipliers=_RSQRT_MULTIPLIERS)
    | _rows("sigmoid", _INT16, activations.sigmoid_of_int16)
    | _rows("tanh", _INT16, activations.tanh_of_int16)
    # Only its newest releases have REDUCE_MIN, which many boards lack.
    | _rows("hard_swish prelu resize_nearest", _FLOAT)
    | _rows(_EXTREMES, _SIGNED, shares=True)
    | _rows("reduce_max", _INT8, shares=True)
    | _rows("gather depth_to_space", _INT8)
    | _rows("strided_slice", _SIGNED)
    | _rows("hard_swish", _INT8, activations.hard_swish_in_fixed_point, multipliers=(0, 127))
    | _rows("log_softmax", _INT8, softmax.log_in_fixed_point, longest_row=4095)
    | _rows("l2_normalize", _INT8, activations.l2_normalize)
    | _rows("prelu", _INT8, partial(binary.prelu, rule=requantize.GEMMLOWP))
    | _rows("squared_difference", _INT8, binary.squared_difference)
    | _rows("lstm", _INT8, lstm.IN_TFLM)
    | _rows("sum", _SIGNED, means.sum_in_fixed_point)
    | _rows("resize_nearest", _SIGNED, resizing.nearest, shares=True)
    | _rows("resize_linear", _INT8, resizing.linear_in_fixed_point, shares=True)
)

LITERT_REFERENCE = (
    _FLOATS
    | _MATMULS
    | _rows("relu_n1_to_1 gelu tanh_gelu", _FLOAT)
    | _rows(_CONVOLUTIONS, ["float32 float16"])
    | _rows("quantize", _INTEGERS, conversions.quantize_by_division)
    | _rows("dequantize", _INTEGERS, conversions.dequantize)
    | _rows("requantize", [p for p in _PAIRS if p != "int16 uint8"], conversions.in_fixed_point)
    | _rows(_CONVOLUTIONS, ["int8 int8", "int8 int4"], requantize.GEMMLOWP)
    | _rows(_CONVOLUTIONS, ["uint8 uint8"], requantize.GEMMLOWP, scales=_PER_TENSOR)
    | _rows(_CONVOLUTIONS, ["int16 int8"], requantize.REDUCED_MULTIPLIER)
    # Its depthwise kernel for these types is silently wrong.
    | _rows("convolution", ["int16 int4"], requantize.REDUCED_MULTIPLIER)
    | _rows("convolution", _HYBRID, dynamic_range.images_by_scales)
    | _rows("depthwise_convolution", _HYBRID, dynamic_range.images_asymmetric, scales=_PER_UNIT)
    | _rows(_ADDS, _INTEGERS, binary.add_in_fixed_point)
    | _rows("multiply", _BYTES, _mul_reference)
    | _rows("multiply", _INT16, _mul_reference, multipliers=_BELOW_1)
    | _rows("concatenate", _SIGNED, conversions.identity, shares=True)
    | _rows("concatenate", _UINT8, conversions.for_concatenation)
    | _rows("pad", _INTEGERS, shares=True)
    | _rows("mean", _INTEGERS, means.in_fixed_point)
    | _rows(_POOLS, _INTEGERS, requantize.GEMMLOWP, shares=True)
    | _fixed_point_softmax(_BYTES, np.float64)
    | _rows(_CLAMPS, _BYTES, activations.clamp_in_fixed_point)
    | _rows("relu relu6", _INT16, activations.clamp_in_fixed_point)
    | _rows("leaky_relu", _INTEGERS, activations.leaky_in_fixed_point)
    | _smooth(_BYTES, activations.from_table, sigmoid=activations.sigmoid, tanh=_tanh)
    | _smooth(_BYTES, activations.from_table, gelu=activations.gelu)
    | _smooth(_BYTES, activations.from_table, tanh_gelu=activations.gelu_by_tanh)
    | _smooth(_INT8, activations.from_table, elu=_elu)
    | _rows("abs", _SIGNED, activations.abs_in_fixed_point)
    | _rows("rsqrt", _INT8, activations.rsqrt_in_fixed_point, multipliers=_RSQRT_MULTIPLIERS)
    | _rows("rsqrt", _INT16, activations.rsqrt_from_int16_table, multipliers=_ANY)
    | _rows("sigmoid", _INT16, activations.sigmoid_of_int16)
    | _rows("tanh", _INT16, activations.tanh_of_int16)
    # A file for both runtimes cannot use the int16 operators that tflite-micro lacks, such as EXP
    # and PRELU. They are left out, so that a model has the same integers with and without a target.
    | _rows("hard_swish prelu reduce_min resize_nearest", _FLOAT)
    | _rows(f"{_EXTREMES} reduce_max reduce_min", _INTEGERS, shares=True)
    | _rows("gather strided_slice", _INTEGERS)
    | _rows("depth_to_space", _BYTES)
    | _rows("hard_swish", _BYTES, activations.hard_swish_in_fixed_point, multipliers=(0, 127))
    | _smooth(_INT8, activations.from_table, exp=activations.exp, log=activations.log)
    | _rows("log_softmax", _BYTES, softmax.log_in_fixed_point, longest_row=4095)
    | _rows("l2_normalize", _BYTES, activations.l2_normalize)
    | _rows("prelu", _BYTES, partial(binary.prelu, rule=requantize.GEMMLOWP))
    | _rows("squared_difference", _INT8, binary.squared_difference)
    | _rows("lstm", _INT8, lstm.IN_LITERT)
    | _rows("sum", _INTEGERS, means.sum_in_fixed_point)
    | _rows("resize_nearest", _INTEGERS, resizing.nearest, shares=True)
    | _rows("resize_linear", _UINT8, resizing.linear_in_float32, shares=True)
    | _rows("resize_linear", _INT8, resizing.linear_in_fixed_point, shares=True)
)

# Where XNNPACK, or the optimised kernel for what it declines, departs from the reference.
LITERT = (
    LITERT_REFERENCE
    | _rows("quantize", _BYTES, conversions.quantize_by_reciprocal)
    | _rows("quantize", _INT16, conversions.quantize_by_eights)
    | _rows("requantize", ["int8 uint8", "uint8 int8"], conversions.in_sixteens)
    | _rows("requantize", _SAME_BYTES, conversions.in_xnnpack, multipliers=(2**-8, 128))
    | _rows(_CONVOLUTIONS, ["int8 int8"], requantize.FLOAT32, multipliers=_BELOW_256)
    | _rows("convolution", ["int8 int4"], requantize.RUY)
    | _rows("depthwise_convolution", ["int8 int4"], requantize.RUY_DEPTHWISE)
    | _xnnpack_uint8_convolutions(requantize.FLOAT32)
    | _rows("convolution", _HYBRID, dynamic_range.images_xnnpack)
    | _rows(_ADDS, _BYTES, binary.add_in_litert, multipliers=(0, 127))  # beyond, it can wrap around
    | _rows("multiply", _BYTES, binary.mul_in_litert, multipliers=_BELOW_256)
    | _rows("mean", _BYTES, means.in_float32)
    | _rows("max_pool", _BYTES, requantize.FLOAT32, shares=True)
    | _rows("softmax", _BYTES, softmax.from_float_table)
    | _rows("leaky_relu", _BYTES, activations.leaky_in_litert)
    | _rows("leaky_relu", _INT16, partial(activations.leaky_in_fixed_point, negates_first=True))
    | _smooth(_BYTES, activations.from_xnnpack_table, sigmoid=_sigmoid, tanh=_tanh)
    | _rows("sigmoid", _INT16, activations.sigmoid_of_int16_in_litert)
    | _rows("tanh", _INT16, activations.tanh_of_int16_in_litert)
    | _smooth(_INT8, activations.from_xnnpack_table, elu=_elu)
    | _rows("log_softmax", _BYTES, softmax.log_from_float_table)
    | _rows("sum", _BYTES, _sum_in_float32)
    | _rows("sum", _INT16, means.sum_of_int16)
    | _rows("resize_nearest", _UINT8, resizing.nearest_in_litert, shares=True)
    | _rows("resize_linear", _BYTES, resizing.linear_in_xnnpack, shares=True)
)

# Where the NEON kernels of LiteRT's aarch64 build depart from those for x86-64.
LITERT_ARM = (
    LITERT
    | _rows("convolution", ["int8 int4"], requantize.SINGLE_ROUNDING)
    # Its 3x3 kernel rounds in yet another way, if the multiplier is 1 or more.
    | _rows("depthwise_convolution", ["int8 int4"], requantize.RUY_DEPTHWISE, multipliers=_BELOW_1)
    | _xnnpack_uint8_convolutions(requantize.XNNPACK_RNDNU)
    | _rows("convolution", _HYBRID, _images_on_arm)
    | _rows("multiply", _BYTES, _mul_on_arm, multipliers=_BELOW_256)
    | _rows("mean", _BYTES, _fused(means.in_float32))
    | _rows("softmax", _BYTES, softmax.from_uint16_table, longest_row=2**15)
    | _smooth(_BYTES, _fused(activations.from_xnnpack_table), sigmoid=_sigmoid, tanh=_tanh)
    | _smooth(_INT8, _fused(activations.from_xnnpack_table), elu=_elu)
    | _rows("rsqrt", _INT16, _fused(activations.rsqrt_from_int16_table), multipliers=_ANY)
    | _rows("log_softmax", _BYTES, _fused(softmax.log_from_float_table))
    | _rows("hard_swish", _BYTES, _hard_swish_on_arm, multipliers=(0, 127), lanes=32)
    | _rows("sum", _BYTES, _fused(_sum_in_float32))
    | _rows("resize_linear", _BYTES, _fused(resizing.linear_in_xnnpack), shares=True)
)

ONERT = (
    _FLOATS
    | _rows("gelu tanh_gelu", _FLOAT)
    | _rows("quantize", _UINT8, conversions.quantize_by_division)  # to int8, it clamps as for uint8
    | _rows("dequantize", _BYTES, conversions.dequantize)
    | _rows("requantize", ["int8 uint8", "uint8 int8"], conversions.in_fixed_point)
    | _rows(_CONVOLUTIONS, ["int8 int8"], requantize.GEMMLOWP)
    | _rows(_CONVOLUTIONS, ["uint8 uint8"], requantize.GEMMLOWP_F32_PRODUCT, scales=_PER_TENSOR)
    | _rows(_ADDS, _BYTES, partial(binary.add_in_fixed_point, negates_first=True))
    | _rows("multiply", _BYTES, _mul_in_onert)
    | _rows("concatenate", _INT8, conversions.identity, shares=True)
    | _rows("concatenate", _UINT8, conversions.for_concatenation)
    | _rows("pad", _BYTES, shares=True)
    | _rows("mean", _UINT8, means.in_onert)
    | _rows("average_pool", _BYTES, requantize.GEMMLOWP, shares=True)
    | _rows("max_pool", _UINT8, requantize.GEMMLOWP, shares=True)
    | _rows("softmax", _BYTES, softmax.from_float_table)
    | _smooth(_UINT8, activations.from_table, sigmoid=activations.sigmoid, tanh=_tanh)
    | _rows(_EXTREMES, _UINT8, shares=True)
    | _rows("gather", _UINT8)
    | _rows("depth_to_space", _BYTES)
    | _rows("log_softmax", _UINT8, softmax.log_from_float_table)
    | _rows("l2_normalize", _UINT8, activations.l2_normalize)
    | _rows("resize_linear", _UINT8, resizing.linear_in_onert, shares=True)  # for int8 it is wrong
)

# onert has NEON kernels for these, and runs plain C++ on x86-64.
ONERT_ARM = (
    ONERT
    | _rows("quantize", _UINT8, conversions.quantize_by_eights_in_onert)
    | _rows("dequantize", _BYTES, conversions.dequantize_by_eights)
    | _rows("requantize", ["int8 uint8", "uint8 int8"], conversions.in_sixteens)
    | _rows("depthwise_convolution", ["int8 int8"], requantize.RUY_DEPTHWISE)
    | _rows("mean", _UINT8, _fused(means.in_onert))
    | _rows("concatenate", _UINT8, _fused(conversions.for_concatenation))
    | _rows("log_softmax", _UINT8, _fused(softmax.log_from_float_table))
    | _rows("resize_linear", _UINT8, _fused(resizing.linear_in_onert), shares=True)
    # These add the zero point in 16 bits, where a larger result wraps around.
    | _rows(_ADDS, _BYTES, binary.add_in_onert_on_arm, multipliers=(0, 63))
    | _rows("multiply", _BYTES, _mul_in_onert, multipliers=(0, 0.499))
)
