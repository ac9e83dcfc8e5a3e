"""A layer's weights as numbers, and the parameters that take its sums to its outputs."""

from typing import Any, NamedTuple, Self

import numpy as np

from nnjax.interop.c.ir import ConstantArray, Struct
from nnjax.interop.c.operation import Operand, Operation, activation_range, quantize_multiplier
from nnjax.interop.tflite.weights import stored_values


class LayerWeights(NamedTuple):
    """What a dense layer or convolution has learnt, with its units on the first axis.

    Attributes:
        format: In which the values are stored. Those of `int4` are held as int8 here.
        scales: One for all units or one for each, if the values are quantised.
    """

    values: np.ndarray
    format: str
    scales: np.ndarray | None
    biases: np.ndarray

    @classmethod
    def of(cls, weight: Operand, bias: Operand | None, units_axis: int = 0) -> Self:
        tensor = weight.tensor
        values, format = np.moveaxis(stored_values(tensor), units_axis, 0), tensor.type
        if format == "uint8":  # without their zero points, they need nine bits
            zero_points = np.asarray(tensor.zero_points).reshape(-1, *[1] * (values.ndim - 1))
            values, format = (values.astype(np.int32) - zero_points).astype(np.float16), "float16"
        values = values.astype(np.int8) if format == "int4" else values
        biases = np.zeros(len(values), np.int32) if bias is None else bias.data.ravel()
        return cls(values, format, tensor.scales, biases)

    @property
    def matrix(self) -> np.ndarray:
        return self.values.reshape(len(self.values), -1)


def _own_result(op: Operation) -> tuple[Operand, tuple[Any, Any]]:
    """A layer's result before any fused table or ADD, and its least and greatest value."""
    if not (before := op.options.get("before_table") or op.options.get("before_add")):
        return op.output, op.bounds
    tensor, activation = before
    result = Operand(tensor, op.output.array)
    return result, activation_range(activation, result)


def finishing(
    op: Operation, x: Operand, weights: LayerWeights, input_offset: int, tile_pixels: int = 1
) -> dict[str, Any]:
    """The fields `finish` and `finish_parameters`, for sums of `(x + input_offset) * weights`."""
    y, (low, high) = _own_result(op)
    if y.dtype == "float32":
        kernel, struct = "finish_float32", _for_floats(weights, low, high)
        return {"finish": kernel, "finish_parameters": struct}

    assert weights.scales is not None
    matrix, scales = weights.matrix.astype(np.int64), weights.scales.astype(np.float64)
    scales = scales[:1] if (scales == scales[0]).all() else scales
    multipliers, shifts = quantize_multiplier(x.scale * scales / y.scale)
    biases = weights.biases - (x.zero_point + input_offset) * matrix.sum(1)
    kernel, table = f"finish_{y.dtype}", op.options.get("table")
    if y.dtype == "int8":
        biases = biases.astype(np.int32)
        # The short forms add the zero point to a value that is twice too great, in 32 bits.
        has_room = np.abs(weights.biases.astype(np.int64)) + 255 * np.abs(matrix).sum(1) < 2**30
        if (low, high) == (-128, 127) and (shifts < has_room - 1).all():
            kernel += "_tile" if tile_pixels > 1 else "_pixel"
            kernel += "" if table is None else "_by_table"
    fields = {
        "biases": ConstantArray("bias", biases),
        "multipliers": ConstantArray("multipliers", multipliers),
        "shifts": ConstantArray("shifts", shifts.astype(np.int8)),
        "step": int(len(scales) > 1),
        "units": len(matrix),
        "tile_pixels": tile_pixels,
        "zero_point": y.zero_point,
        "low": low,
        "high": high,
        "table": None if table is None else ConstantArray("table", table),
    }
    return {"finish": kernel, "finish_parameters": Struct("requantization_t", fields, "finish")}


def _for_floats(weights: LayerWeights, low: float, high: float) -> Struct:
    biases, scales = weights.biases.astype(np.float32), weights.scales
    fields = {
        "biases": ConstantArray("bias", biases) if biases.any() else None,
        "scales": None if scales is None else ConstantArray("scales", scales.astype(np.float32)),
        "step": int(scales is not None and len(scales) > 1),
        "low": low,
        "high": high,
    }
    return Struct("float_finish_t", fields, "finish")
