"""Operators with weights: FULLY_CONNECTED and the convolutions."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError, located
from nnjax.formats.encoded import Weight, format_of
from nnjax.formats.targets import find_target
from nnjax.interop.tflite.importer.call import Call, unsupported
from nnjax.interop.tflite.importer.values import AGAIN, Grid, Value
from nnjax.interop.tflite.importer.windows import require_image, sliding
from nnjax.interop.tflite.program import Tensor
from nnjax.interop.tflite.weights import to_weight
from nnjax.nn.layer import Layer, Params, State
from nnjax.nn.quantized import BIAS_LIMIT
from nnjax.ops import windows
from nnjax.ops.convolution import cropping

_OPERATORS = {
    "dense": "fully_connected",
    "convolution": "convolution",
    "depthwise": "depthwise_convolution",
}


def fully_connected(call: Call) -> Value:
    x, order = call.value(), call.options["weights_format"]
    if order not in ("default", "shuffled_16x1"):
        raise unsupported(f"weights in the order {order}", "Convert the model without shuffling.")
    weight = _weight(
        call,
        x,
        "dense",
        asymmetric=call.options["asymmetric_quantize_inputs"],
        shuffled=order == "shuffled_16x1",
    )
    (width, units), keeps_axes = weight.shape, call.options["keep_num_dims"]
    rows, left = divmod(math.prod(x.shape), width)
    is_last_axis = x.shape[-1:] == (width,)
    if left or (keeps_axes and not is_last_axis):
        raise NnjaxError(
            f"its input has shape {list(x.shape)}, but its weight takes {width}. {AGAIN}"
        )
    if not is_last_axis or len(x.shape) < 2 or (rows == call.network.batch and not keeps_axes):
        rows_of_x = x.reshaped((rows, width))
    else:
        rows_of_x = x
    layer = nn.FullyConnected(units, activation=call.activation, use_bias=call.has(2))
    y = _product(call, layer, rows_of_x, weight)
    return y.reshaped((*x.shape[:-1], units) if keeps_axes else (rows, units))


def convolution(call: Call) -> Value:
    x = require_image(call.value(padded=True))
    weight = _weight(call, x, "convolution")
    *size, channels, filters = weight.shape
    groups = _share(x.shape[-1], channels)
    return _slid(call, nn.Conv(filters, tuple(size), groups=groups), x, weight)


def depthwise_convolution(call: Call) -> Value:
    x = require_image(call.value(padded=True))
    weight = _weight(call, x, "depthwise")
    if weight.shape[2] != 1:
        raise NnjaxError(f"its weight's first axis has size {weight.shape[2]}, not 1. {AGAIN}")
    multiplier = _share(weight.shape[-1], x.shape[-1])
    return _slid(call, nn.DepthwiseConv(weight.shape[:2], multiplier=multiplier), x, weight)


def transposed_convolution(call: Call) -> Value:
    x = require_image(call.value(2))
    if x.grid or not call.constant(1, "weight").is_float:
        raise unsupported("TRANSPOSE_CONV on integers", "Leave that layer in floats.")
    weight = _weight(call, x, "convolution")
    lengths = call.integers(0, "output shape", 4)[1:3]
    layer = nn.ConvTranspose(
        weight.shape[-1],
        weight.shape[:2],
        stride=(call.options["stride_h"], call.options["stride_w"]),
        activation=call.activation,
        use_bias=call.has(3),
    )
    # It cuts off in front what the forward convolution would pad, and behind whatever is left.
    window, kind = layer._unpadded(), call.options["padding"]
    forward = windows.resolve((1, *lengths, 1), window.size, window.stride, 1, kind).padding
    axes = zip(x.shape[1:3], window.stride, window.size, lengths, forward, strict=True)
    cut = tuple((first, (n - 1) * s + k - first - out) for n, s, k, out, (first, _) in axes)
    named = (name for name in ("valid", "same") if cropping(window, name).padding == cut)
    layer = dataclasses.replace(layer, padding=next(named, cut))
    return _product(call, layer, x, weight, bias_at=3)


def _share(whole: int, part: int) -> int:
    if whole % part:
        raise NnjaxError(f"its input and weight have {whole} and {part} channels. {AGAIN}")
    return whole // part


def _slid(call: Call, layer: nn.Conv | nn.DepthwiseConv, x: Value, weight: Weight) -> Value:
    settings: dict[str, Any] = sliding(call, x, weight.shape[:2])
    dilation = call.options["dilation_h_factor"], call.options["dilation_w_factor"]
    layer = dataclasses.replace(
        layer, **settings, dilation=dilation, activation=call.activation, use_bias=call.has(2)
    )
    return _product(call, layer, dataclasses.replace(x, padding=()), weight)


def _weight(call: Call, x: Value, layout: str, **flags: bool) -> Weight:
    constant = call.constant(1, "weight")
    tensor = constant.tensor
    with located(f"weight {tensor.name!r}"):
        is_hybrid = not x.grid and not constant.is_float and tensor.type not in ("q4_0", "q8_0")
        if is_hybrid and tensor.type != "int8":
            raise unsupported(f"hybrid {tensor.type} weights", "Convert the model with int8 ones.")
        if constant.is_widened and not _has_format(tensor):
            tensor = Tensor(tensor.name, tensor.shape, data=constant.floats())
        # LiteRT gives a convolution's input a zero point if the weight has a scale for each unit.
        flags.setdefault("asymmetric", tensor.scales is not None and len(tensor.scales) > 1)
        weight = to_weight(tensor, layout, hybrid=is_hybrid, **flags)
        if x.grid:
            format = "float32" if constant.is_widened else format_of(weight)
            find_target(None).kernel(_OPERATORS[layout], x.grid.dtype, format)
        return weight


def _has_format(tensor: Tensor) -> bool:
    is_symmetric = tensor.zero_points is None or not tensor.zero_points.any()
    return tensor.type != "int16" and (is_symmetric or tensor.type == "uint8")


def _product(call: Call, layer: Layer, x: Value, weight: Any, bias_at: int = 2) -> Value:
    params: Params = {"weight": weight}
    state: State = {}
    bias = call.constant(bias_at, "bias") if call.has(bias_at) else None
    bias_type = bias.tensor.type if bias else call.options.get("quantized_bias_type")
    if x.grid and x.grid.dtype == "int16" and bias_type == "int32":
        raise unsupported("int16 activations with int32 sums", "Convert with int64 biases.")
    if bias:
        with located(f"bias {bias.tensor.name!r}"):
            if bias.tensor.size != weight.shape[-1]:
                raise NnjaxError(
                    f"it has {bias.tensor.size} values for {weight.shape[-1]} units. {AGAIN}"
                )
            if x.grid:
                steps = bias.integers().ravel()
                params["bias"], state["bias_remainder"] = _split(steps, x.grid, weight.scale)
            else:
                params["bias"] = bias.floats().ravel()
    # nnjax names a weight after its layer. Converters' names are too long to be of use.
    own = re.fullmatch(r"([\w/-]{1,32})/weight", call.constant(1, "weight").tensor.name)
    layer = dataclasses.replace(layer, name=own and own[1].replace("/", "_"))
    return call.network.add(layer, [x], params, state, result=call.result)


def _split(steps: np.ndarray, grid: Grid, scales: Any) -> tuple[np.ndarray, np.ndarray]:
    """A float32 bias that can train, and the steps that `nn.Quantized` must add to its rounding."""
    if (steps != steps.astype(np.int32)).any():
        raise unsupported("a bias beyond int32", "Convert the model with a wider input range.")
    with np.errstate(all="ignore"):
        step = np.float32(grid.scale) * np.asarray(scales)
        bias = (steps * step.astype(np.float64)).astype(np.float32)
        if not np.isfinite(bias).all():
            raise NnjaxError(f"its scales put it beyond float32. {AGAIN}")
        # XLA takes a subnormal step for zero.
        bias = np.where(step >= np.finfo(np.float32).tiny, bias, np.float32(0))
        ratio = np.nan_to_num(bias / step).astype(np.float64)
    rounded = np.clip(np.trunc(ratio + np.copysign(0.5, ratio)), -BIAS_LIMIT, BIAS_LIMIT)
    return bias, (steps - rounded).astype(np.int32)
