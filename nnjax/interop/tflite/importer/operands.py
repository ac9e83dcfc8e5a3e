"""What a file's tensor is while it is imported: the output of a layer, or a stored constant."""

import dataclasses
from typing import Literal, Self

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.graph import ir
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.interop.tflite.weights import require_scales, stored_values
from nnjax.nn.quantized.layer import QUANTIZED_DTYPES
from nnjax.ops.integer.validation import quant_from_pair
from nnjax.targets.quant_params import QuantParams

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Computed:
    """A tensor that depends on the file's inputs.

    Reshaping, padding, reversing and quantising it are only noted here, and left to the layer that
    reads it. That layer can often do them itself, so they need no layers of their own.

    Attributes:
        tensor: The layer's output, or the model's input, that holds its values.
        shape: Its shape in the file, with the file's batch size.
        quant: Its quantisation parameters in the file, or None for floats and plain integers.
        holds: What `tensor` holds: its `real` values, its `quantized` values, or `unrounded` floats
            that have yet to be quantised.
        padding: The cells to add before and after each axis, which `shape` leaves out.
        is_reversed: Whether its axis 1 runs the other way from that of `tensor`.
        is_private: Whether nothing else reads `tensor`, so that its layer may be changed.
        fill: The real value of the `padding`. It is minus infinity if no value is less.
    """

    tensor: ir.Tensor
    shape: Shape
    quant: QuantParams | None = None
    holds: Literal["real", "quantized", "unrounded"] = "real"
    padding: tuple[tuple[int, int], ...] = ()
    is_reversed: bool = False
    is_private: bool = True
    fill: float = 0.0

    @property
    def example_shape(self) -> Shape:
        """The shape of one example in `tensor`."""
        return self.tensor.shape[1:]

    @property
    def padded_shape(self) -> Shape:
        added = map(sum, self.padding) if self.padding else [0] * len(self.shape)
        return tuple(n + more for n, more in zip(self.shape, added, strict=True))

    def reshaped(self, shape: Shape) -> Self:
        return dataclasses.replace(self, shape=shape)


@dataclasses.dataclass(frozen=True)
class Stored:
    """A constant tensor. One that `is_dequantized` has passed DEQUANTIZE, and counts as float32."""

    tensor: TfliteTensor
    is_dequantized: bool = False

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def is_float(self) -> bool:
        return self.is_dequantized or "float" in self.tensor.type

    @property
    def quant(self) -> QuantParams | None:
        return None if self.is_float else quant_params_of(self.tensor)

    def floats(self) -> np.ndarray:
        """The values as float32, where the operator takes only floats."""
        if not self.is_float:
            raise malformed(f"{self.tensor.name!r} is {self.tensor.type}, where floats belong")
        return self.real_values()

    def real_values(self) -> np.ndarray:
        """The values as float32, dequantised if need be."""
        tensor = self.tensor
        values = stored_values(tensor).astype(np.float32)
        if is_plain_integer(tensor) and (values != stored_values(tensor)).any():
            raise unsupported(
                "integers that float32 cannot hold", "Compute them outside the model."
            )
        if "float" in tensor.type or (is_plain_integer(tensor) and not self.is_dequantized):
            return values
        along = [-1 if axis == tensor.quantized_axis else 1 for axis in range(values.ndim)]
        zeros = np.zeros(1) if tensor.zero_points is None else tensor.zero_points
        with np.errstate(over="ignore"):
            centred = values - zeros.astype(np.float32).reshape(along)
            return centred * require_scales(tensor).reshape(along)

    def integers(self) -> np.ndarray:
        """The values as int64, where the operator takes indices, sizes or a quantised bias."""
        tensor = self.tensor
        if tensor.type not in ("int32", "int64") or self.is_dequantized:
            raise malformed(f"{tensor.name!r} is {tensor.type}, where int32 or int64 belongs")
        return stored_values(tensor).astype(np.int64)


def is_plain_integer(tensor: TfliteTensor) -> bool:
    """Whether a tensor's integers stand for themselves, as indices and raw pixels do."""
    return tensor.type in (*QUANTIZED_DTYPES, "int32", "int64") and tensor.scales is None


def quant_params_of(tensor: TfliteTensor) -> QuantParams | None:
    """The quantisation parameters of an activation, or None if it holds real values."""
    if tensor.type in ("float32", "bool") or is_plain_integer(tensor):
        return None
    if tensor.type not in QUANTIZED_DTYPES:
        raise NnjaxError(
            f"{tensor.name!r} is {tensor.type}, and nnjax computes in float32, int8, uint8 or "
            "int16. Convert the model with activations of one of those."
        )
    scales = require_scales(tensor)
    if len(scales) > 1:
        raise NnjaxError(
            f"{tensor.name!r} has {len(scales)} scales. Only a weight may have several: "
            "convert the model again."
        )
    zero_point = 0 if tensor.zero_points is None else int(tensor.zero_points[0])
    quant_from_pair(repr(tensor.name), (float(scales[0]), zero_point), np.dtype(tensor.type))
    return QuantParams(tensor.type, float(scales[0]), zero_point)


def malformed(finding: str) -> NnjaxError:
    """The error for an operator that no converter would write."""
    return NnjaxError(f"{finding}. Copy or export the file again.")


def unsupported(what: str, advice: str) -> NnjaxError:
    """The error for a valid operator that no layer computes exactly."""
    return NnjaxError(f"nnjax cannot import {what}. {advice}")
