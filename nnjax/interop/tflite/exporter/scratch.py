"""The scratch memory that tflite-micro's kernels ask for while an operator runs.

Each function gives the sizes of an operator's scratch buffers, in bytes. They are upper bounds over
the library's releases since 2024, from `arm_*_get_buffer_size*` and `esp_nn_get_*_scratch_size*`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from nnjax.interop.tflite.program import Operator, Program, Tensor

Scratch = Callable[[Program, Operator], list[int]]

_KIB = 1024
_ESP_MARGIN = 96  # ESP-NN aligns the parts of a buffer, and its assembly reads past their ends
_HELIUM_CHANNELS = 124  # Helium's depthwise kernel takes this many at a time, however few there are


class _Axis(NamedTuple):
    """The height or the width of a convolution."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    dilation: int

    @property
    def padding(self) -> int:
        """The padding in front. That behind may be one more."""
        span = (self.kernel - 1) * self.dilation + 1
        return max((self.outputs - 1) * self.stride + span - self.inputs, 0) // 2

    @property
    def padded(self) -> int:
        return self.inputs + 2 * self.padding

    @property
    def extended(self) -> int:
        """ESP-NN extends the input to a whole number of strides, and a kernel."""
        return max(self.outputs * self.stride + self.kernel - 1, self.inputs)


class _Convolution:
    """The sizes of a CONV_2D or DEPTHWISE_CONV_2D, for one image."""

    def __init__(self, program: Program, operator: Operator) -> None:
        x, weight, y = _operands(program, operator)
        self.height, self.width = self.axes = tuple(
            _Axis(
                x.shape[axis],
                y.shape[axis],
                weight.shape[axis],
                operator.options.get(f"stride_{name}", 1),
                operator.options.get(f"dilation_{name}_factor", 1),
            )
            for axis, name in [(1, "h"), (2, "w")]
        )
        self.channels, self.units = x.shape[3], y.shape[3]
        self.groups = self.channels // weight.shape[3] or 1
        self.pixels, self.positions = math.prod(x.shape[1:3]), math.prod(y.shape[1:3])
        self.padded_pixels = self.height.padded * self.width.padded
        self.extended_pixels = self.height.extended * self.width.extended
        self.taps = self.height.kernel * self.width.kernel
        self.window = self.taps * self.channels
        self.is_pointwise = self.taps == self.height.stride == self.width.stride == 1
        self.is_3x3 = self.height.kernel == self.width.kernel == 3


def reference(program: Program, operator: Operator) -> list[int]:
    y = program.tensors[operator.outputs[0]]
    if operator.name == "MEAN":  # int32 sums, and two lists of axes
        return [4 * y.size] * (y.type != "float32") + [32, 32]
    if operator.name == "UNIDIRECTIONAL_SEQUENCE_LSTM":  # one step of each gate
        return [4 * y.shape[0] * y.shape[-1]] * 4
    weights = (program.tensors[place] for place in operator.inputs[1:2])
    return [weight.size for weight in weights if weight.type == "int4"]  # unpacked to int8


def cmsis_nn(program: Program, operator: Operator) -> list[int]:
    """With the DSP extension or with Helium, whichever takes more. Older releases unpack int4."""
    y, sizes = program.tensors[operator.outputs[0]], reference(program, operator)
    match operator.name, y.type:
        case "CONV_2D", "int8" | "int16":
            sizes.append(_cmsis_im2col(_Convolution(program, operator), y.type))
        case "DEPTHWISE_CONV_2D", "int8" | "int16":
            sizes.append(_cmsis_depthwise(_Convolution(program, operator), y.type))
        case "AVERAGE_POOL_2D", "int8" | "int16":
            sizes.append(4 * y.shape[-1])
        case "FULLY_CONNECTED", "int8" if len(y.shape) > 2:  # it runs as a pointwise convolution
            sizes.append(4 * _operands(program, operator)[1].shape[-1])
    return sizes


def _cmsis_im2col(conv: _Convolution, type: str) -> int:
    """Four windows in whole Helium vectors, which is also room for two upcast to int16."""
    return 8 * round_up(conv.window, 8) if type == "int16" else 4 * round_up(conv.window, 16)


def _cmsis_depthwise(conv: _Convolution, type: str) -> int:
    if type == "int8" and conv.channels == 1 < conv.units:  # Helium runs it as a CONV_2D
        return _cmsis_im2col(conv, type) + conv.taps * conv.units
    if conv.units > conv.channels or any(axis.dilation > 1 for axis in conv.axes):
        return 0
    if type == "int16":
        return 8 * conv.window + 8
    return max(4 * _HELIUM_CHANNELS * conv.taps, 2 * conv.window)


def _esp_nn(
    convolution: Callable[[_Convolution], int], depthwise: Callable[[_Convolution], int]
) -> Scratch:
    """ESP-NN has int8 kernels only, and asks for their memory with int4 weights too."""

    def scratch(program: Program, operator: Operator) -> list[int]:
        y, sizes = program.tensors[operator.outputs[0]], reference(program, operator)
        match operator.name, y.type:
            case "CONV_2D", "int8":
                conv = _Convolution(program, operator)
                one_group = conv.pixels * conv.channels + conv.positions * conv.units
                repacked = one_group // conv.groups + _ESP_MARGIN if conv.groups > 1 else 0
                sizes.append(convolution(conv) + repacked + _ESP_MARGIN)
            case "DEPTHWISE_CONV_2D", "int8":
                sizes.append(depthwise(_Convolution(program, operator)) + _ESP_MARGIN)
            case "SOFTMAX", "int8":  # one or two tables of 256 exponentials, and a row of them
                row = max(y.shape[-1], *y.shape[1:2])
                sizes.append(_KIB + 4 * max(row, 256) + _ESP_MARGIN)
        return sizes

    return scratch


def _aligned_operands(conv: _Convolution) -> int:
    """Copies of the kernel and of the padded input, in whole vectors, and a sum for each unit."""
    if conv.is_pointwise:
        channels = round_up(conv.channels, 8)
        return channels * (conv.units + 16 + conv.pixels * (channels > conv.channels))
    padded = conv.padded_pixels * conv.channels if conv.padded_pixels > conv.pixels else 0
    return conv.taps * round_up(conv.channels, 16) * conv.units + padded + 4 * conv.units


def _s3_convolution(conv: _Convolution) -> int:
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


def _s3_depthwise(conv: _Convolution) -> int:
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


def _p4_convolution(conv: _Convolution) -> int:
    if conv.is_pointwise:
        other = 16 * conv.units
    elif conv.window < 16:  # each pixel's channels are padded to a whole vector
        other = 16 * (conv.taps * conv.units + conv.height.extended * conv.width.padded)
    else:
        other = 17 * conv.window
    return max(_aligned_operands(conv), other + 4 * conv.units)


def _p4_depthwise(conv: _Convolution) -> int:
    if conv.units > conv.channels or conv.channels < 8:
        return 0
    band = max(_KIB, conv.height.kernel * conv.width.extended)  # pixels, each of 16 channels
    tables = 18 * round_up(conv.channels, 16) + 2 * _KIB
    return tables + 16 * (min(conv.extended_pixels, band) + conv.taps)


def _esp32_convolution(conv: _Convolution) -> int:
    """As many int16 windows, each with a sum, as fit its budget."""
    return min((conv.positions + 1) * (2 * round_up(conv.window, 4) + 4), 16 * _KIB)


def _esp32_depthwise(conv: _Convolution) -> int:
    """Sixteen int16 rows of as many channels as fit its budget, and their sums."""
    rows = 32 * conv.channels * conv.width.extended + 64 * conv.width.outputs
    return min(rows, 16 * _KIB) if conv.is_3x3 else 0


def _operands(program: Program, operator: Operator) -> tuple[Tensor, ...]:
    """The input, the weight and the output."""
    return tuple(program.tensors[place] for place in (*operator.inputs[:2], operator.outputs[0]))


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


# By their names in the header.
# Espressif's other chips run ESP-NN's portable kernels, which need no more than the ESP32's.
KERNELS: dict[str, Scratch] = {
    "reference": reference,
    "cmsis_nn": cmsis_nn,
    "esp32_s3": _esp_nn(_s3_convolution, _s3_depthwise),
    "esp32_p4": _esp_nn(_p4_convolution, _p4_depthwise),
    "esp32": _esp_nn(_esp32_convolution, _esp32_depthwise),
}
