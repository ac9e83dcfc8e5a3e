"""An operator of a `Program` as the functions in `operators/` see it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjax.interop.c.ir import Array, Buffer, ConstantArray
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.ops.activations import CLAMPS
from nnjax.targets.quant_params import QuantParams


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """A tensor, and the buffer or constant that holds its values."""

    tensor: TfliteTensor
    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def size(self) -> int:
        return self.tensor.size

    @property
    def dtype(self) -> str:
        return self.tensor.type

    @property
    def buffer(self) -> Buffer:
        """Where an output lies."""
        assert isinstance(self.array, Buffer)
        return self.array

    @property
    def data(self) -> np.ndarray:
        """The values of a constant, in its shape unless they are packed or sparse."""
        assert isinstance(self.array, ConstantArray)
        values = self.array.values
        return values.reshape(self.shape) if values.size == self.size else values

    @property
    def is_constant(self) -> bool:
        return isinstance(self.array, ConstantArray)

    @property
    def is_quantized(self) -> bool:
        return self.tensor.scales is not None

    @property
    def scale(self) -> float:
        return 1.0 if self.tensor.scales is None else float(self.tensor.scales[0])

    @property
    def zero_point(self) -> int:
        return 0 if self.tensor.zero_points is None else int(self.tensor.zero_points[0])

    @property
    def quant(self) -> QuantParams:
        return QuantParams(self.dtype, self.scale, self.zero_point)


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """An operator with its operands. An input that is absent is None."""

    name: str
    inputs: tuple[Any, ...]
    outputs: tuple[Operand, ...]
    options: Mapping[str, Any]

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The least and greatest output, as stored, after the fused activation."""
        return activation_range(self.options.get("fused_activation_function", "none"), self.output)


def activation_range(activation: str, y: Operand) -> tuple[Any, Any]:
    """The least and greatest value of a tensor after an activation such as `relu6` or `none`."""
    clamp = CLAMPS.get(activation)
    low, high = (clamp.low, clamp.high) if clamp else (None, None)
    if y.dtype == "float32":
        return (-math.inf if low is None else float(low), math.inf if high is None else float(high))
    ends = np.iinfo(y.dtype)

    def quantize(bound: float | None, default: int) -> int:
        if bound is None:
            return default
        steps = float(np.float32(bound) / np.float32(y.scale))
        nearest = math.copysign(math.floor(min(abs(steps), 2**31) + 0.5), steps)
        return int(min(max(nearest + y.zero_point, ends.min), ends.max))

    return quantize(low, ends.min), quantize(high, ends.max)


def quantize_multiplier(real: Any) -> tuple[np.ndarray, np.ndarray]:
    """Split float64 numbers into `multiplier * 2 ** (shift - 31)`, as `fixed_point` does in JAX."""
    fraction, shift = np.frexp(np.abs(np.asarray(real, np.float64)))
    multiplier = np.floor(fraction * 2**31 + 0.5)
    carries = multiplier == 2**31
    multiplier, shift = np.where(carries, 2**30, multiplier) * np.sign(real), shift + carries
    multiplier, shift = (np.where(shift < -31, 0, part) for part in (multiplier, shift))
    return multiplier.astype(np.int32), shift.astype(np.int32)
