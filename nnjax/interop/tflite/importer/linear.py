"""Importing FULLY_CONNECTED, the convolutions, the pools and resizing."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import located, require_choice
from nnjax.formats.encoded import Weight, format_of
from nnjax.interop.tflite.importer.network import OperatorCall
from nnjax.interop.tflite.importer.operands import Computed, Shape, Stored, malformed, unsupported
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.interop.tflite.weights import to_weight
from nnjax.nn.layer import Layer, Params, State
from nnjax.nn.layers.arguments import validate_sizes
from nnjax.nn.quantized.layer import BIAS_LIMIT
from nnjax.ops import windows
from nnjax.ops.convolution import pad_transposed_window
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import find_target

# The shapes in a file do not bound a window with `same` padding, so a damaged one could be vast.
_MAX_PADDING = 256
# The operator of each weight layout, by its name in the targets' tables.
_OPERATORS = {
    "dense": "fully_connected",
    "convolution": "convolution",
    "depthwise": "depthwise_convolution",
}


def fully_connected(call: OperatorCall) -> Computed:
    x, order = call.input(), call.options["weights_format"]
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
        raise malformed(f"its input has shape {list(x.shape)}, but its weight takes {width}")
    is_one_row_each = rows == call.network.batch and not keeps_axes
    flattens = not is_last_axis or len(x.shape) < 2 or is_one_row_each
    layer = nn.FullyConnected(units, activation=call.activation, use_bias=call.has(2))
    y = _add_linear(call, layer, x.reshaped((rows, width)) if flattens else x, weight)
    return y.reshaped((*x.shape[:-1], units) if keeps_axes else (rows, units))


def convolution(call: OperatorCall) -> Computed:
    x = _padded_image(call)
    weight = _weight(call, x, "convolution")
    *size, channels, filters = weight.shape
    groups = _channel_ratio(x.shape[-1], channels)
    return _add_convolution(call, nn.Conv(filters, tuple(size), groups=groups), x, weight)


def depthwise_convolution(call: OperatorCall) -> Computed:
    x = _padded_image(call)
    weight = _weight(call, x, "depthwise")
    if weight.shape[2] != 1:
        raise malformed(f"its weight's first axis has size {weight.shape[2]}, not 1")
    multiplier = _channel_ratio(weight.shape[-1], x.shape[-1])
    layer = nn.DepthwiseConv(weight.shape[:2], multiplier=multiplier)
    return _add_convolution(call, layer, x, weight)


def transposed_convolution(call: OperatorCall) -> Computed:
    x = _require_image(call.input(2))
    if not (x.quant or call.constant(1, "weight").is_float):
        raise unsupported("a hybrid TRANSPOSE_CONV", "Leave its weight in floats.")
    weight = _weight(call, x, "convolution")
    lengths = call.integers(0, "output shape", 4)[1:3]
    layer = nn.ConvTranspose(
        weight.shape[-1],
        weight.shape[:2],
        stride=(call.options["stride_h"], call.options["stride_w"]),
        activation=call.activation,
        use_bias=call.has(3),
    )
    # The operator crops at the start what a forward convolution would pad, and the rest at the end.
    window, kind = layer.unpadded_window(), call.options["padding"]
    forward = windows.resolve((1, *lengths, 1), window.size, window.stride, 1, kind).padding
    axes = zip(x.shape[1:3], window.stride, window.size, lengths, forward, strict=True)
    cut = tuple((first, (n - 1) * s + k - first - out) for n, s, k, out, (first, _) in axes)
    names = {pad_transposed_window(window, name).padding: name for name in ("same", "valid")}
    layer = dataclasses.replace(layer, padding=names.get(cut, cut))
    return _add_linear(call, layer, x, weight, bias_index=3)


def pool(kind: type[nn.MaxPool | nn.AveragePool], call: OperatorCall) -> Computed:
    x = _require_image(call.moved_input(padded=True))
    size = call.options["filter_height"], call.options["filter_width"]
    if not (kind is nn.MaxPool and _is_pool_padding(call, x, size)):
        x = call.network.padded(x)
    y = call.network.add(kind(size, **_stride_and_padding(call, x, size)), [x], result=x.quant)
    if call.activation == "none":
        return y
    return call.network.add(nn.Activation(call.activation), [y], result=x.quant)


def l2_pool(call: OperatorCall) -> Computed:
    call.require_kernel("l2_pool")
    squares = call.network.add(nn.Activation("square"), [call.input()])
    options = {**call.options, "fused_activation_function": "none"}
    y = pool(nn.AveragePool, dataclasses.replace(call, operands=[squares], options=options))
    y = call.network.add(nn.Activation("sqrt"), [y])
    return y if call.activation == "none" else call.network.add(nn.Activation(call.activation), [y])


def resize(method: str, call: OperatorCall) -> Computed:
    call.require_kernel(f"resize_{method}")
    x, size = _require_image(call.moved_input()), tuple(call.integers(1, "size", 2))
    flags = {"align_corners": "align_corners", "half_pixel_centers": "half_pixel"}
    coordinates, *others = [name for flag, name in flags.items() if call.options[flag]] or [
        "asymmetric"
    ]
    if others:
        raise malformed("it sets both align_corners and half_pixel_centers")
    layer = nn.Resize(size, method=method, coordinates=coordinates)
    return x if size == x.shape[1:3] else call.network.add(layer, [x], result=x.quant)


def _is_pool_padding(call: OperatorCall, x: Computed, size: Shape) -> bool:
    """Whether the pending padding can be a max pool's own, which never wins either."""
    if x.fill != -math.inf or any(x.padding[0] + x.padding[3]):
        return False
    pairs = _stride_and_padding(call, x, size)["padding"]
    return all(max(pair) < n for pair, n in zip(pairs, size, strict=True))


def _require_image(x: Computed) -> Computed:
    if len(x.shape) != 4:
        raise malformed(f"its input has shape {list(x.shape)}, and not four axes")
    return x


def _padded_image(call: OperatorCall) -> Computed:
    """A convolution's input, with only such padding still pending as the convolution can do."""
    x = _require_image(call.input(padded=True))
    is_own = not x.padding or not (x.fill or any(x.padding[0] + x.padding[3]))
    return x if is_own else call.network.padded(x)


def _stride_and_padding(call: OperatorCall, x: Computed, size: Shape) -> dict[str, Any]:
    """A layer's stride and padding. The padding includes that of a PAD before it."""
    options, kind = call.options, call.options["padding"]
    require_choice("padding", kind, ["same", "valid"])
    stride = validate_sizes("stride", (options["stride_h"], options["stride_w"]))
    dilation = options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1)
    size, dilation = validate_sizes("size", size), validate_sizes("dilation", dilation)
    own = windows.resolve(x.padded_shape, size, stride, dilation, kind).padding
    if any(max(pair) > max(n, _MAX_PADDING) for pair, n in zip(own, x.shape[1:3], strict=True)):
        raise malformed(f"its window is far larger than its input, {list(x.shape)}")
    if not x.padding:
        return {"stride": stride, "padding": kind}
    pairs = zip(own, x.padding[1:3], strict=True)
    return {"stride": stride, "padding": tuple((a + c, b + d) for (a, b), (c, d) in pairs)}


def _channel_ratio(whole: int, part: int) -> int:
    if whole % part:
        raise malformed(f"its input and weight have {whole} and {part} channels")
    return whole // part


def _add_convolution(
    call: OperatorCall, layer: nn.Conv | nn.DepthwiseConv, x: Computed, weight: Weight
) -> Computed:
    settings: dict[str, Any] = _stride_and_padding(call, x, weight.shape[:2])
    dilation = call.options["dilation_h_factor"], call.options["dilation_w_factor"]
    layer = dataclasses.replace(
        layer, **settings, dilation=dilation, activation=call.activation, use_bias=call.has(2)
    )
    return _add_linear(call, layer, dataclasses.replace(x, padding=()), weight)


def _weight(call: OperatorCall, x: Computed, layout: str, **flags: bool) -> Weight:
    """The operator's weight, in the format in which the file stores it where nnjax has that."""
    constant = call.constant(1, "weight")
    tensor = constant.tensor
    with located(f"weight {tensor.name!r}"):
        is_hybrid = not x.quant and not constant.is_float and tensor.type not in ("q4_0", "q8_0")
        if is_hybrid and tensor.type != "int8":
            raise unsupported(f"hybrid {tensor.type} weights", "Convert the model with int8 ones.")
        if constant.is_dequantized and not _has_format(tensor):
            tensor = TfliteTensor(tensor.name, tensor.shape, data=constant.floats())
        # LiteRT gives a convolution's input a zero point if the weight has a scale for each unit.
        flags.setdefault("asymmetric", tensor.scales is not None and len(tensor.scales) > 1)
        weight = to_weight(tensor, layout, hybrid=is_hybrid, **flags)
        if x.quant:
            format = "float32" if constant.is_dequantized else format_of(weight)
            find_target(None).kernel(_OPERATORS[layout], x.quant.dtype, format)
        return weight


def _has_format(tensor: TfliteTensor) -> bool:
    """Whether one of nnjax's weight formats can hold a tensor that the file dequantises."""
    is_symmetric = tensor.zero_points is None or not tensor.zero_points.any()
    return tensor.type != "int16" and (is_symmetric or tensor.type == "uint8")


def _add_linear(
    call: OperatorCall, layer: Layer, x: Computed, weight: Any, bias_index: int = 2
) -> Computed:
    params: Params = {"weight": weight}
    state: State = {}
    bias = call.constant(bias_index, "bias") if call.has(bias_index) else None
    bias_type = bias.tensor.type if bias else call.options.get("quantized_bias_type")
    if x.quant and x.quant.dtype == "int16" and bias_type == "int32":
        raise unsupported("int16 activations with int32 sums", "Convert with int64 biases.")
    if bias:
        with located(f"bias {bias.tensor.name!r}"):
            if bias.tensor.size != weight.shape[-1]:
                raise malformed(f"it has {bias.tensor.size} values for {weight.shape[-1]} units")
            if x.quant:
                params["bias"], state["bias_remainder"] = _split_bias(bias, x.quant, weight.scale)
            else:
                params["bias"] = bias.floats().ravel()
    # nnjax names a weight after its layer. Converters' names are too long to be of use.
    own = re.fullmatch(r"([\w/-]{1,32})/weight", call.constant(1, "weight").tensor.name)
    layer = dataclasses.replace(layer, name=own and own[1].replace("/", "_"))
    return call.network.add(layer, [x], params, state, result=call.result)


def _split_bias(stored: Stored, quant: QuantParams, weight_scales: Any) -> tuple[np.ndarray, ...]:
    """Split an integer bias into a trainable float32 one, and the integers that float32 loses."""
    integers = stored.integers().ravel()
    if (integers != integers.astype(np.int32)).any():
        raise unsupported("a bias beyond int32", "Convert the model with a wider input range.")
    with np.errstate(all="ignore"):
        scale = np.float32(quant.scale) * np.asarray(weight_scales)
        bias = (integers * scale.astype(np.float64)).astype(np.float32)
        if not np.isfinite(bias).all():
            raise malformed("its scales put it beyond float32")
        # XLA takes a subnormal scale for zero.
        bias = np.where(scale >= np.finfo(np.float32).tiny, bias, np.float32(0))
        ratio = np.nan_to_num(bias / scale).astype(np.float64)
    rounded = np.clip(np.trunc(ratio + np.copysign(0.5, ratio)), -BIAS_LIMIT, BIAS_LIMIT)
    return bias, (integers - rounded).astype(np.int32)
