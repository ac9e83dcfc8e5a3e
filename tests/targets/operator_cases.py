"""Files of one operator, with its input."""

import dataclasses
from typing import Any

import numpy as np
import tflite

from tests.targets import flatbuffer
from tests.targets.flatbuffer import Operator, Tensor, constant

_CODES = {
    "convolution": "CONV_2D",
    "depthwise_convolution": "DEPTHWISE_CONV_2D",
    "subtract": "SUB",
    "multiply": "MUL",
    "matmul": "BATCH_MATMUL",
    "concatenate": "CONCATENATION",
    "average_pool": "AVERAGE_POOL_2D",
    "max_pool": "MAX_POOL_2D",
    "sigmoid": "LOGISTIC",
    "requantize": "QUANTIZE",
    "l2_normalize": "L2_NORMALIZATION",
    "resize_linear": "RESIZE_BILINEAR",
    "resize_nearest": "RESIZE_NEAREST_NEIGHBOR",
}
_OPTIONS = {"add": "AddOptions", "subtract": "SubOptions", "multiply": "MulOptions"}


@dataclasses.dataclass(frozen=True)
class Case:
    """`others` are the operator's further inputs, all constants."""

    operator: str
    x: np.ndarray
    input_quant: tuple
    output: Tensor
    others: tuple = ()
    options: Any = None

    @property
    def output_quant(self):
        return self.output.scale, self.output.zero_point

    def file(self, circle=False):
        x = Tensor(self.x.shape, self.x.dtype.name, None, *self.input_quant)
        code = getattr(tflite.BuiltinOperator, _CODES.get(self.operator, self.operator.upper()))
        operator = Operator((x, *self.others), self.output, code, options=self.options)
        return flatbuffer.model(x, [operator], circle=circle)


def unary(operator, x, input_quant, output_quant, type=None, **settings):
    output = Tensor(x.shape, type or x.dtype.name, None, *output_quant)
    tables = {"log_softmax": "LogSoftmaxOptions", "l2_normalize": "L2NormOptions"}
    options = (tables[operator], {}) if operator in tables else None
    if "alpha" in settings:
        options = "LeakyReluOptions", {"Alpha": settings["alpha"]}
    if "beta" in settings:
        options = "SoftmaxOptions", {"Beta": settings["beta"]}
    if "approximate" in settings:
        options = "GeluOptions", {"Approximate": settings["approximate"]}
    return Case(operator, x, input_quant, output, options=options)


def binary(operator, a, b, a_quant, b_quant, output_quant, activation="none"):
    output = Tensor(np.broadcast_shapes(a.shape, b.shape), a.dtype.name, None, *output_quant)
    fields = _fused(activation) | ({} if operator == "multiply" else {"PotScaleInt16": False})
    other = Tensor(b.shape, b.dtype.name, b, *b_quant)
    options = (_OPTIONS[operator], fields) if operator in _OPTIONS else None
    return Case(operator, a, a_quant, output, (other,), options)


def matmul(a, b, a_quant, b_quant, output_quant):
    output = Tensor((*a.shape[:-1], b.shape[-1]), a.dtype.name, None, *output_quant)
    other = Tensor(b.shape, b.dtype.name, b, *b_quant)
    return Case("matmul", a, a_quant, output, (other,), ("BatchMatMulOptions", {}))


def concatenation(parts, quants, output_quant, axis):
    output = Tensor(np.concatenate(parts, axis).shape, parts[0].dtype.name, None, *output_quant)
    others = [Tensor(x.shape, x.dtype.name, x, *q) for x, q in zip(parts, quants, strict=True)]
    options = "ConcatenationOptions", {"Axis": axis}
    return Case("concatenate", parts[0], quants[0], output, tuple(others[1:]), options)


def reduction(operator, x, input_quant, output_quant, axes, keepdims):
    output = Tensor(x.sum(axes, keepdims=keepdims).shape, x.dtype.name, None, *output_quant)
    options = "ReducerOptions", {"KeepDims": keepdims}
    return Case(operator, x, input_quant, output, (constant(np.int32(axes)),), options)


def resizing(operator, x, quant, size, coordinates):
    output = Tensor((len(x), *size, x.shape[3]), x.dtype.name, None, *quant)
    kind = (
        "ResizeBilinearOptions" if operator == "resize_linear" else "ResizeNearestNeighborOptions"
    )
    flags = {"AlignCorners": "align_corners", "HalfPixelCenters": "half_pixel"}
    fields = {flag: coordinates == name for flag, name in flags.items()}
    return Case(operator, x, quant, output, (constant(np.int32(size)),), (kind, fields))


def pooling(operator, x, quant, window, activation="none"):
    shape = len(x), *window.positions(x.shape[1:3]), x.shape[3]
    fields = _sliding(window, activation)
    fields |= {"FilterHeight": window.size[0], "FilterWidth": window.size[1]}
    output = Tensor(shape, x.dtype.name, None, *quant)
    return Case(operator, x, quant, output, options=("Pool2DOptions", fields))


def convolution(operator, x, weight, bias, input_quant, output_quant, window, activation="none"):
    """`weight` and `bias` are tensors, as the file has them."""
    fields = _sliding(window, activation)
    fields |= {"DilationHFactor": window.dilation[0], "DilationWFactor": window.dilation[1]}
    kind, units = "Conv2DOptions", weight.shape[0]
    if operator == "depthwise_convolution":
        kind, units = "DepthwiseConv2DOptions", weight.shape[3]
        fields["DepthMultiplier"] = units // x.shape[3]
    shape = len(x), *window.positions(x.shape[1:3]), units
    output = Tensor(shape, x.dtype.name, None, *output_quant)
    return Case(operator, x, input_quant, output, (weight, bias), (kind, fields))


def _fused(activation):
    return {"FusedActivationFunction": getattr(tflite.ActivationFunctionType, activation.upper())}


def _sliding(window, activation):
    padding = tflite.Padding.SAME if np.any(window.padding) else tflite.Padding.VALID
    strides = {"StrideH": window.stride[0], "StrideW": window.stride[1]}
    return {"Padding": padding, **strides, **_fused(activation)}
