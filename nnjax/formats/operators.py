"""The operators other than FullyConnected that each runtime has, and how it computes each."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats import hybrid, requantize
from nnjax.formats.arithmetic import binary, conversions, curves, images, means, rectifiers, softmax
from nnjax.formats.exact import fused_multiply_add


class Kernel(NamedTuple):
    """One operator for one type.

    Attributes:
        rule: Its arithmetic, in the form that the operator's function expects. None for floats.
        scales: The kinds of scales that its weight may have.
        shares: Whether its inputs and output must have one scale and zero point.
        gains: The least and greatest factor from steps of its input to steps of its output.
        longest_row: How many entries a softmax can sum in its integers. More go through floats.
        input_scales: The least and greatest scale of a softmax's input.
    """

    rule: Any = None
    scales: tuple[str, ...] = ("per_tensor", "per_unit")
    shares: bool = False
    gains: tuple[float, float] = (0, 2**14)
    longest_row: float = math.inf
    input_scales: tuple[float, float] = (0, math.inf)


# An operator and the type of its codes; then its weight's format, or requantize's output type.
Table = dict[tuple[str, ...], Kernel]

_SHARES = {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)}
FIXED_OUTPUTS = {
    "softmax": _SHARES,
    "sigmoid": _SHARES,
    "tanh": {"int8": (2**-7, 0), "uint8": (2**-7, 128), "int16": (2**-15, 0)},
}


def _rows(operators: str, types: Iterable[str], rule: Any = None, **limits: Any) -> Table:
    kernel = Kernel(rule, **limits)
    return {(name, *type.split()): kernel for name in operators.split() for type in types}


_FLOAT, _INT8, _UINT8, _INT16 = ["float32"], ["int8"], ["uint8"], ["int16"]
_BYTES, _SIGNED, _CODES = _INT8 + _UINT8, _INT8 + _INT16, _INT8 + _UINT8 + _INT16
_CONVOLUTIONS, _SUMS = "convolution depthwise_convolution", "add subtract"
_POOLS, _CLAMPS = "average_pool max_pool", "relu relu6 relu_n1_to_1"
_PAIRS = [f"{source} {result}" for source in _CODES for result in _CODES]
_BELOW_1, _BELOW_256 = (0, 0.99999), (0, 255.999)
_PER_TENSOR, _PER_UNIT = ("per_tensor",), ("per_unit",)

_sigmoid, _tanh, _elu = map(curves.rounded_once, [jax.nn.sigmoid, jnp.tanh, jax.nn.elu])
_product_twice = partial(binary.product, rule=requantize.TWICE)
_sum_in_onert = partial(binary.sum_in_fixed_point, negates_first=True)
_product_in_onert = partial(binary.product, rule=requantize.TWICE_NARROWEST)
_fused_table = partial(curves.from_xnnpack_table, multiply_add=fused_multiply_add)

_FLOATS = (
    _rows(f"{_SUMS} multiply concatenate mean {_POOLS} softmax", _FLOAT)
    | _rows("relu relu6 leaky_relu sigmoid tanh elu", _FLOAT)
    | _rows(_CONVOLUTIONS, ["float32 float32"])
)
_MORE_FLOATS = _rows("relu_n1_to_1 gelu tanh_gelu", _FLOAT) | _rows(
    _CONVOLUTIONS, ["float32 float16"]
)

_INT16_CURVES = _rows("sigmoid", _INT16, curves.sigmoid_of_int16) | _rows(
    "tanh", _INT16, curves.tanh_of_int16
)


def _fixed_point_softmax(bytes: list[str], precision: type) -> Table:
    """Beyond these limits, the kernel aborts on 8 bits and overflows on 16."""
    from_tables = partial(softmax.from_int16_tables, precision=precision)
    return _rows(
        "softmax", bytes, softmax.in_fixed_point, longest_row=511, input_scales=(2**-25, math.inf)
    ) | _rows("softmax", _INT16, from_tables, longest_row=2**16 - 1, input_scales=(0, 4.999))


OWN = (
    _FLOATS
    | _MORE_FLOATS
    | _rows("quantize", _CODES, conversions.by_reciprocal)
    | _rows("dequantize", _CODES, conversions.to_values)
    | _rows("requantize", _PAIRS, conversions.in_float32)
    | _rows(_CONVOLUTIONS, ["int8 int8", "int8 int4", "uint8 uint8"], requantize.FLOAT32)
    | _rows(_CONVOLUTIONS, ["int16 int8", "int16 int4"], requantize.FLOAT32)
    | _rows(_CONVOLUTIONS, ["float32 hybrid_int8"], images.as_the_weight_asks)
    | _rows(_SUMS, _CODES, binary.sum_in_float32)
    | _rows("multiply", _CODES, partial(binary.product, rule=requantize.FLOAT32))
    | _rows("concatenate", _CODES, conversions.in_float32)
    | _rows("mean", _CODES, means.in_float32)
    | _rows(_POOLS, _CODES, requantize.FLOAT32, shares=True)
    | _rows("softmax", _CODES, softmax.in_float32)
    | _rows(_CLAMPS, _CODES, rectifiers.clamp_in_float32)
    | _rows("leaky_relu", _CODES, rectifiers.leaky_in_float32)
    | _rows("sigmoid", _CODES, partial(curves.in_float32, curve=jax.nn.sigmoid))
    | _rows("tanh", _CODES, partial(curves.in_float32, curve=jnp.tanh))
    | _rows("elu", _CODES, partial(curves.in_float32, curve=jax.nn.elu))
    | _rows(
        "gelu", _CODES, partial(curves.in_float32, curve=partial(jax.nn.gelu, approximate=False))
    )
    | _rows("tanh_gelu", _CODES, partial(curves.in_float32, curve=jax.nn.gelu))
)

TFLM = (
    _FLOATS
    | _rows("quantize", _SIGNED, conversions.by_quotient)
    | _rows("dequantize", _CODES, conversions.to_values)
    | _rows("requantize", [f"int8 {type}" for type in _CODES], conversions.in_fixed_point)
    | _rows("requantize", ["uint8 int8", "int16 int8", "int16 int16"], conversions.in_fixed_point)
    | _rows(_CONVOLUTIONS, ["int8 int8", "int8 int4"], requantize.TWICE)
    | _rows(_CONVOLUTIONS, ["int16 int8"], requantize.SHORT)
    | _rows(_SUMS, _SIGNED, binary.sum_in_fixed_point)
    | _rows("multiply", _INT8, _product_twice)
    | _rows("multiply", _INT16, _product_twice, gains=_BELOW_1)  # beyond, it can wrap around
    | _rows("concatenate", _SIGNED, conversions.copied, shares=True)
    | _rows("mean", _SIGNED, means.in_fixed_point)
    | _rows(_POOLS, _SIGNED, requantize.TWICE, shares=True)
    | _fixed_point_softmax(_INT8, np.float32)
    | _rows("relu", _SIGNED, rectifiers.clamp_in_fixed_point)
    | _rows("relu6", _SIGNED, rectifiers.clamp_in_fixed_point, shares=True)  # it never rescales
    | _rows("leaky_relu", _SIGNED, rectifiers.leaky_in_fixed_point)
    | _rows("sigmoid", _INT8, curves.sigmoid_in_fixed_point)
    | _rows("tanh", _INT8, curves.tanh_in_fixed_point)
    | _rows("elu", _INT8, partial(curves.from_table, curve=curves.elu_by_exp))
    | _INT16_CURVES
)

LITERT_REFERENCE = (
    _FLOATS
    | _MORE_FLOATS
    | _rows("quantize", _CODES, conversions.by_quotient)
    | _rows("dequantize", _CODES, conversions.to_values)
    | _rows("requantize", [p for p in _PAIRS if p != "int16 uint8"], conversions.in_fixed_point)
    | _rows(_CONVOLUTIONS, ["int8 int8", "int8 int4"], requantize.TWICE)
    | _rows(_CONVOLUTIONS, ["uint8 uint8"], requantize.TWICE, scales=_PER_TENSOR)
    | _rows(_CONVOLUTIONS, ["int16 int8"], requantize.SHORT)
    | _rows("convolution", ["int16 int4"], requantize.SHORT)  # the depthwise one is silently wrong
    | _rows("convolution", ["float32 hybrid_int8"], images.by_kind_of_scales)
    | _rows("depthwise_convolution", ["float32 hybrid_int8"], images.asymmetric, scales=_PER_UNIT)
    | _rows(_SUMS, _CODES, binary.sum_in_fixed_point)
    | _rows("multiply", _BYTES, _product_twice)
    | _rows("multiply", _INT16, _product_twice, gains=_BELOW_1)
    | _rows("concatenate", _SIGNED, conversions.copied, shares=True)
    | _rows("concatenate", _UINT8, conversions.for_concatenation)
    | _rows("mean", _CODES, means.in_fixed_point)
    | _rows(_POOLS, _CODES, requantize.TWICE, shares=True)
    | _fixed_point_softmax(_BYTES, np.float64)
    | _rows(_CLAMPS, _BYTES, rectifiers.clamp_in_fixed_point)
    | _rows("relu relu6", _INT16, rectifiers.clamp_in_fixed_point)
    | _rows("leaky_relu", _CODES, rectifiers.leaky_in_fixed_point)
    | _rows("sigmoid", _BYTES, partial(curves.from_table, curve=curves.sigmoid))
    | _rows("tanh", _BYTES, partial(curves.from_table, curve=_tanh))
    | _rows("elu", _INT8, partial(curves.from_table, curve=_elu))
    | _rows("gelu", _BYTES, partial(curves.from_table, curve=curves.gelu))
    | _rows("tanh_gelu", _BYTES, partial(curves.from_table, curve=curves.gelu_by_tanh))
    | _INT16_CURVES
)

# Where XNNPACK, or the optimised kernel for what it declines, departs from the reference.
LITERT = (
    LITERT_REFERENCE
    | _rows("quantize", _BYTES, conversions.by_reciprocal)
    | _rows("quantize", _INT16, conversions.by_eights)
    | _rows("requantize", ["int8 uint8", "uint8 int8"], conversions.in_sixteens)
    | _rows("requantize", ["int8 int8", "uint8 uint8"], conversions.in_xnnpack, gains=(2**-8, 128))
    | _rows(_CONVOLUTIONS, ["int8 int8"], requantize.FLOAT32, gains=_BELOW_256)
    | _rows("convolution", ["int8 int4"], requantize.TWICE_UPWARD)
    | _rows("depthwise_convolution", ["int8 int4"], requantize.TWICE_BY_EIGHTS)
    | _rows(
        _CONVOLUTIONS, ["uint8 uint8"], requantize.FLOAT32, scales=_PER_TENSOR, gains=_BELOW_256
    )
    | _rows("convolution", ["float32 hybrid_int8"], images.in_xnnpack)
    | _rows(_SUMS, _BYTES, binary.sum_in_litert, gains=(0, 127))  # beyond, it can wrap around
    | _rows("multiply", _BYTES, binary.product_in_litert, gains=_BELOW_256)
    | _rows("mean", _BYTES, means.in_float32)
    | _rows("max_pool", _BYTES, requantize.FLOAT32, shares=True)
    | _rows("softmax", _BYTES, softmax.from_float_table)
    | _rows("leaky_relu", _BYTES, rectifiers.leaky_in_litert)
    | _rows("leaky_relu", _INT16, partial(rectifiers.leaky_in_fixed_point, negates_first=True))
    | _rows("sigmoid", _BYTES, partial(curves.from_xnnpack_table, curve=_sigmoid))
    | _rows("tanh", _BYTES, partial(curves.from_xnnpack_table, curve=_tanh))
    | _rows("sigmoid", _INT16, curves.sigmoid_of_int16_in_litert)
    | _rows("tanh", _INT16, curves.tanh_of_int16_in_litert)
    | _rows("elu", _INT8, partial(curves.from_xnnpack_table, curve=_elu))
)

# Where the NEON kernels of LiteRT's aarch64 build depart from those for x86-64.
LITERT_ARM = (
    LITERT
    | _rows("convolution", ["int8 int4"], requantize.ONCE)
    # Its 3x3 kernel rounds in yet another way, if the multiplier is 1 or more.
    | _rows("depthwise_convolution", ["int8 int4"], requantize.TWICE_BY_EIGHTS, gains=_BELOW_1)
    | _rows(
        _CONVOLUTIONS,
        ["uint8 uint8"],
        requantize.ONCE_NARROWEST,
        scales=_PER_TENSOR,
        gains=_BELOW_256,
    )
    | _rows(
        "convolution",
        ["float32 hybrid_int8"],
        partial(images.in_xnnpack, rows=hybrid.asymmetric_kleidi),
    )
    | _rows(
        "multiply",
        _BYTES,
        partial(binary.product_in_litert, rule=requantize.ONCE_NARROWEST),
        gains=_BELOW_256,
    )
    | _rows("mean", _BYTES, partial(means.in_float32, multiply_add=fused_multiply_add))
    | _rows("softmax", _BYTES, softmax.from_uint16_table, longest_row=2**15)
    | _rows("sigmoid", _BYTES, partial(_fused_table, curve=_sigmoid))
    | _rows("tanh", _BYTES, partial(_fused_table, curve=_tanh))
    | _rows("elu", _INT8, partial(_fused_table, curve=_elu))
)

ONERT = (
    _FLOATS
    | _rows("gelu tanh_gelu", _FLOAT)
    | _rows("quantize", _UINT8, conversions.by_quotient)  # to int8, it clamps as for uint8
    | _rows("dequantize", _BYTES, conversions.to_values)
    | _rows("requantize", ["int8 uint8", "uint8 int8"], conversions.in_fixed_point)
    | _rows(_CONVOLUTIONS, ["int8 int8"], requantize.TWICE)
    | _rows(_CONVOLUTIONS, ["uint8 uint8"], requantize.TWICE_NARROW, scales=_PER_TENSOR)
    | _rows(_SUMS, _BYTES, _sum_in_onert)
    | _rows("multiply", _BYTES, _product_in_onert)
    | _rows("concatenate", _INT8, conversions.copied, shares=True)
    | _rows("concatenate", _UINT8, conversions.for_concatenation)
    | _rows("mean", _UINT8, means.in_onert)
    | _rows("average_pool", _BYTES, requantize.TWICE, shares=True)
    | _rows("max_pool", _UINT8, requantize.TWICE, shares=True)
    | _rows("softmax", _BYTES, softmax.from_float_table)
    | _rows("sigmoid", _UINT8, partial(curves.from_table, curve=curves.sigmoid))
    | _rows("tanh", _UINT8, partial(curves.from_table, curve=_tanh))
)

# onert has NEON kernels for these, and runs plain C++ on x86-64.
ONERT_ARM = (
    ONERT
    | _rows("quantize", _UINT8, conversions.by_eights_in_onert)
    | _rows("dequantize", _BYTES, conversions.to_values_by_eights)
    | _rows("requantize", ["int8 uint8", "uint8 int8"], conversions.in_sixteens)
    | _rows("depthwise_convolution", ["int8 int8"], requantize.TWICE_BY_EIGHTS)
    | _rows("mean", _UINT8, partial(means.in_onert, multiply_add=fused_multiply_add))
    | _rows(
        "concatenate",
        _UINT8,
        partial(conversions.for_concatenation, multiply_add=fused_multiply_add),
    )
    # These add the zero point in 16 bits, where a larger result wraps around.
    | _rows(_SUMS, _BYTES, binary.sum_in_onert_on_arm, gains=(0, 63))
    | _rows("multiply", _BYTES, _product_in_onert, gains=(0, 0.499))
)
