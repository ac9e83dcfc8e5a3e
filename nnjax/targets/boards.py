"""What tflite-micro's builds for boards need, and get wrong, that its desktop wheel does not show.

Boards often run old releases, with optimised kernels from CMSIS-NN or ESP-NN. The sizes of those
kernels' scratch buffers are in bytes, and are upper bounds over each library's releases since 2024,
from `arm_*_get_buffer_size*` and `esp_nn_get_*_scratch_size*`.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.affine import Affine
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import TARGETS

_KIB = 1024
_ESP_MARGIN = 96  # ESP-NN aligns the parts of a buffer, and its assembly reads past their ends
_HELIUM_CHANNELS = 124  # Helium's depthwise kernel takes this many at a time, however few there are


class KernelCall(NamedTuple):
    """The facts about an operator on which the size of its scratch buffers depends.

    Attributes:
        operator: Its name in TFLite, such as `CONV_2D`.
        dtype: The type of its output.
        weight_shape: The shape of its second input, as a file stores it. Empty if it has none.
        stride: Along height and width, as is `dilation`.
    """

    operator: str
    dtype: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    weight_dtype: str | None
    stride: tuple[int, ...]
    dilation: tuple[int, ...]


ScratchSizes = Callable[[KernelCall], list[int]]


def is_misread_on_boards(weight: Affine, x: QuantParams, result: QuantParams) -> bool:
    """Whether some board would give other outputs for an integer dense layer than the model does.

    Releases from before June 2024 use the first unit's scale for all units, and report no error.
    """
    return not weight.per_tensor or _depends_on_precision(weight, x, result)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _depends_on_precision(weight: Affine, x: QuantParams, result: QuantParams) -> bool:
    """Whether an output changes if the input's and weight's scales are multiplied in float32.

    Builds from source do that. `nnjax.quantize` chooses scales whose product is exact, but an
    imported model has others.
    """
    scale = np.asarray(weight.scale).item()
    product, rounded = x.scale * scale, float(np.float32(x.scale * scale))
    if product == rounded:
        return False
    # Only a sum that lies next to the boundary between two outputs can cross it.
    ends = np.iinfo(result.dtype)
    boundaries = (np.arange(ends.min, ends.max) + 0.5 - result.zero_point) * result.scale / product
    sums = np.round(boundaries)[:, None] + np.arange(-2, 3)
    sums = sums.clip(-(2**31), 2**31 - 1).astype(np.int32)
    requantize = jax.jit(TARGETS["tflm"].rule(x.dtype, weight, has_bias=True).requantize)
    with jax.enable_x64():
        exact, narrow = (
            np.asarray(requantize(sums, *jnp.array([*scales, result.scale], jnp.float32)))
            for scales in [(x.scale, scale), (rounded, 1)]
        )
    return bool((exact != narrow).any())


class _ConvAxis(NamedTuple):
    """The sizes of a convolution along its height or its width."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    dilation: int

    @property
    def padding(self) -> int:
        """The padding before the input. The padding after it may be one more."""
        span = (self.kernel - 1) * self.dilation + 1
        return max((self.outputs - 1) * self.stride + span - self.inputs, 0) // 2

    @property
    def padded(self) -> int:
        return self.inputs + 2 * self.padding

    @property
    def extended(self) -> int:
        """The input's length after ESP-NN extends it to a whole number of strides and a kernel."""
        return max(self.outputs * self.stride + self.kernel - 1, self.inputs)


class _ConvSizes:
    """The sizes of a CONV_2D or DEPTHWISE_CONV_2D, for one image."""

    def __init__(self, call: KernelCall) -> None:
        x, weight, y = call.input_shape, call.weight_shape, call.output_shape
        axes = zip(x[1:3], y[1:3], weight[1:3], call.stride, call.dilation, strict=True)
        self.height, self.width = self.axes = tuple(itertools.starmap(_ConvAxis, axes))
        self.channels, self.units = x[3], y[3]
        self.groups = self.channels // weight[3] or 1
        self.pixels, self.positions = math.prod(x[1:3]), math.prod(y[1:3])
        self.padded_pixels = self.height.padded * self.width.padded
        self.extended_pixels = self.height.extended * self.width.extended
        self.taps = self.height.kernel * self.width.kernel
        self.window = self.taps * self.channels
        self.is_pointwise = self.taps == self.height.stride == self.width.stride == 1
        self.is_3x3 = self.height.kernel == self.width.kernel == 3


def _reference(call: KernelCall) -> list[int]:
    y = call.output_shape
    if call.operator in ("MEAN", "SUM"):  # int32 sums, and two lists of axes
        return [4 * math.prod(y)] * (call.dtype != "float32") + [32, 32]
    if call.operator == "REDUCE_MAX":
        return [32, 32]
    if call.operator == "TRANSPOSE_CONV" and call.dtype != "float32":  # a sum for each output
        return [(8 if call.dtype == "int16" else 4) * math.prod(y)]
    if call.operator == "UNIDIRECTIONAL_SEQUENCE_LSTM":  # one step of each gate
        return [4 * y[0] * y[-1]] * 4
    return [math.prod(call.weight_shape)] if call.weight_dtype == "int4" else []  # unpacked to int8


def _cmsis_nn(call: KernelCall) -> list[int]:
    """The larger of CMSIS-NN's needs with DSP and with Helium. Older releases also unpack int4."""
    y, sizes = call.output_shape, _reference(call)
    match call.operator, call.dtype:
        case "CONV_2D", "int8" | "int16":
            sizes.append(_cmsis_im2col(_ConvSizes(call), call.dtype))
        case "DEPTHWISE_CONV_2D", "int8" | "int16":
            sizes.append(_cmsis_depthwise(_ConvSizes(call), call.dtype))
        case "TRANSPOSE_CONV", "int8":
            sizes += _cmsis_transposed(call)
        case "AVERAGE_POOL_2D", "int8" | "int16":
            sizes.append(4 * y[-1])
        case "FULLY_CONNECTED", "int8" if len(y) > 2:  # it runs as a pointwise convolution
            sizes.append(4 * call.weight_shape[-1])
    return sizes


def _cmsis_im2col(conv: _ConvSizes, type: str) -> int:
    """Four windows in whole Helium vectors, which is also room for two upcast to int16."""
    return 8 * round_up(conv.window, 8) if type == "int16" else 4 * round_up(conv.window, 16)


def _cmsis_transposed(call: KernelCall) -> list[int]:
    """Its rows of sums, or else windows for a convolution; and a flipped kernel for that."""
    units, height, width, channels = call.weight_shape
    columns = (call.input_shape[2] - 1) * call.stride[1] + max(width, *call.stride)
    sums = 4 * max(height, call.stride[0]) * columns * units
    # Earlier releases hold every pixel's products with the whole kernel.
    products = 4 * math.prod(call.input_shape[1:3]) * height * width * units
    windows = 4 * round_up(height * width * channels, 16)
    return [max(sums, products, windows), math.prod(call.weight_shape)]


def _cmsis_depthwise(conv: _ConvSizes, type: str) -> int:
    if type == "int8" and conv.channels == 1 < conv.units:  # Helium runs it as a CONV_2D
        return _cmsis_im2col(conv, type) + conv.taps * conv.units
    if conv.units > conv.channels or any(axis.dilation > 1 for axis in conv.axes):
        return 0
    if type == "int16":
        return 8 * conv.window + 8
    return max(4 * _HELIUM_CHANNELS * conv.taps, 2 * conv.window)


def _esp_nn(
    convolution: Callable[[_ConvSizes], int], depthwise: Callable[[_ConvSizes], int]
) -> ScratchSizes:
    """ESP-NN's needs on one chip. Its kernels are for int8, but also ask with int4 weights."""

    def scratch(call: KernelCall) -> list[int]:
        y, sizes = call.output_shape, _reference(call)
        match call.operator, call.dtype:
            case "CONV_2D", "int8":
                conv = _ConvSizes(call)
                one_group = conv.pixels * conv.channels + conv.positions * conv.units
                repacked = one_group // conv.groups + _ESP_MARGIN if conv.groups > 1 else 0
                sizes.append(convolution(conv) + repacked + _ESP_MARGIN)
            case "DEPTHWISE_CONV_2D", "int8":
                sizes.append(depthwise(_ConvSizes(call)) + _ESP_MARGIN)
            case "SOFTMAX", "int8":  # one or two tables of 256 exponentials, and a row of them
                row = max(y[-1], *y[1:2])
                sizes.append(_KIB + 4 * max(row, 256) + _ESP_MARGIN)
        return sizes

    return scratch


def _aligned_operands(conv: _ConvSizes) -> int:
    """Copies of the kernel and of the padded input, in whole vectors, and a sum for each unit."""
    if conv.is_pointwise:
        channels = round_up(conv.channels, 8)
        return channels * (conv.units + 16 + conv.pixels * (channels > conv.channels))
    padded = conv.padded_pixels * conv.channels if conv.padded_pixels > conv.pixels else 0
    return conv.taps * round_up(conv.channels, 16) * conv.units + padded + 4 * conv.units


def _s3_convolution(conv: _ConvSizes) -> int:
    copies = _aligned_operands(conv)
    if conv.is_pointwise:
        has_panels = conv.channels * conv.units > 24 * _KIB
        return max(copies, 24 * conv.channels + max(8 * conv.units, 16 * _KIB * has_panels))
    row = conv.width.kernel * conv.channels
    if row < 16 <= conv.window:  # im2col, one window at a time
        return copies + round_up(conv.window, 16)
    # Some releases reserve a second copy of each, in another layout.
    copies += round_up(row, 16) * conv.height.kernel * conv.units
    copies += conv.extended_pixels * conv.channels * (conv.extended_pixels > conv.pixels)
    if conv.is_3x3 and conv.channels % 16 == 0 and conv.units >= 16 and conv.positions >= 16:
        return max(copies, 40 * conv.window + 16 * _KIB)  # sixteen windows, and a panel's work area
    return copies


def _s3_depthwise(conv: _ConvSizes) -> int:
    upcast = 2 * (conv.taps * conv.units + conv.pixels * conv.channels)
    if conv.units > conv.channels:
        return upcast if conv.units % (4 * conv.channels) == 0 else 0
    if conv.is_3x3 and conv.channels % 16 == 0:
        return (conv.taps + conv.extended_pixels) * conv.channels
    # With channels added to fill a vector, it also copies the output and three int32 for each unit.
    outputs = conv.positions + 12
    if conv.channels % 8:
        copies = 2 * (conv.taps + conv.pixels) + outputs
        return copies * round_up(conv.channels, 8) if conv.channels > 3 else 0
    if conv.is_3x3 and conv.channels > 8:
        pixels = math.prod(axis.extended + 2 * axis.padding for axis in conv.axes)
        return max(upcast, (conv.taps + pixels + outputs) * round_up(conv.channels, 16))
    return upcast + 4 * conv.channels


def _p4_convolution(conv: _ConvSizes) -> int:
    if conv.is_pointwise:
        other = 16 * conv.units
    elif conv.window < 16:  # each pixel's channels are padded to a whole vector
        other = 16 * (conv.taps * conv.units + conv.height.extended * conv.width.padded)
    else:
        other = 17 * conv.window
    return max(_aligned_operands(conv), other + 4 * conv.units)


def _p4_depthwise(conv: _ConvSizes) -> int:
    if conv.units > conv.channels or conv.channels < 8:
        return 0
    panel = max(_KIB, conv.height.kernel * conv.width.extended)  # pixels, each of 16 channels
    tables = 18 * round_up(conv.channels, 16) + 2 * _KIB
    return tables + 16 * (min(conv.extended_pixels, panel) + conv.taps)


def _esp32_convolution(conv: _ConvSizes) -> int:
    """The scratch bytes for as many int16 windows, each with a sum, as fit the kernel's budget."""
    return min((conv.positions + 1) * (2 * round_up(conv.window, 4) + 4), 16 * _KIB)


def _esp32_depthwise(conv: _ConvSizes) -> int:
    """Sixteen int16 rows of as many channels as fit its budget, and their sums."""
    rows = 32 * conv.channels * conv.width.extended + 64 * conv.width.outputs
    return min(rows, 16 * _KIB) if conv.is_3x3 else 0


# The sizes of an operator's scratch buffers with each library, by its name in the firmware header.
# Espressif's other chips run ESP-NN's portable kernels, which need no more than the ESP32's.
KERNEL_LIBRARIES: dict[str, ScratchSizes] = {
    "reference": _reference,
    "cmsis_nn": _cmsis_nn,
    "esp32_s3": _esp_nn(_s3_convolution, _s3_depthwise),
    "esp32_p4": _esp_nn(_p4_convolution, _p4_depthwise),
    "esp32": _esp_nn(_esp32_convolution, _esp32_depthwise),
}
