"""What a file's tensor stands for while it is imported: a layer's output, or a constant."""

import dataclasses
from typing import Literal, NamedTuple, Self

import jax
import numpy as np

from nnjax.errors import NnjaxError
from nnjax.interop.tflite.program import Tensor
from nnjax.interop.tflite.weights import require_scales, stored_values
from nnjax.nn.layer import State
from nnjax.nn.quantized import CODE_TYPES
from nnjax.ops.integer.grids import checked_pair

Shape = tuple[int, ...]


class Grid(NamedTuple):
    dtype: str
    scale: float
    zero_point: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self | None:
        """None for floats."""
        if tensor.type == "float32":
            return None
        if tensor.type not in CODE_TYPES:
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
        checked_pair(repr(tensor.name), (float(scales[0]), zero_point), np.dtype(tensor.type))
        return cls(tensor.type, float(scales[0]), zero_point)

    def state(self) -> State:
        """As `nn.Quantized` keeps it. The range is all that the codes cover."""
        ends = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            low, high = (
                np.float32(self.scale * (e - self.zero_point)) for e in (ends.min, ends.max)
            )
        grid = {"scale": np.float32(self.scale), "zero_point": np.int32(self.zero_point)}
        return {"low": low, "high": high, "steps": np.int32(0), **grid}

    def __str__(self) -> str:
        return f"{self.dtype} with scale {self.scale:.8g} and zero point {self.zero_point}"


@dataclasses.dataclass(frozen=True)
class Value:
    """A computed tensor. Reshaping, padding and rounding wait for the layer that takes it.

    Attributes:
        source: The name of the layer or input that gives its numbers.
        given: The shape of one example, as that gives it.
        shape: Its shape in the file, with the file's batch.
        grid: None for floats.
        form: The source gives `values` as they are, the `codes` themselves, or floats that are
            still `unrounded`.
        padding: Zeros before and after each axis, which `shape` leaves out.
        is_backwards: Whether its axis 1 runs against the source's.
        is_private: Whether nothing else takes the source's output, so that it may be changed.
    """

    source: str
    given: Shape
    shape: Shape
    grid: Grid | None = None
    form: Literal["values", "codes", "unrounded"] = "values"
    padding: tuple[tuple[int, int], ...] = ()
    is_backwards: bool = False
    is_private: bool = True

    @property
    def padded_shape(self) -> Shape:
        added = map(sum, self.padding) if self.padding else [0] * len(self.shape)
        return tuple(n + more for n, more in zip(self.shape, added, strict=True))

    def reshaped(self, shape: Shape) -> Self:
        return dataclasses.replace(self, shape=shape)


@dataclasses.dataclass(frozen=True)
class Constant:
    """A stored tensor. One that `is_widened` has passed DEQUANTIZE, and counts as float32."""

    tensor: Tensor
    is_widened: bool = False

    @classmethod
    def of_integers(cls, values: np.ndarray) -> Self:
        return cls(Tensor("a computed shape", np.shape(values), "int64", np.asarray(values)))

    @property
    def is_float(self) -> bool:
        return self.is_widened or "float" in self.tensor.type

    def floats(self) -> np.ndarray:
        tensor = self.tensor
        if not self.is_float:
            raise NnjaxError(f"{tensor.name!r} is {tensor.type}, where floats belong. {AGAIN}")
        values = stored_values(tensor).astype(np.float32)
        if "float" in tensor.type:
            return values
        along = [-1 if axis == tensor.quantized_axis else 1 for axis in range(values.ndim)]
        zeros = np.zeros(1) if tensor.zero_points is None else tensor.zero_points
        with np.errstate(over="ignore"):
            steps = values - zeros.astype(np.float32).reshape(along)
            return steps * require_scales(tensor).reshape(along)

    def integers(self) -> np.ndarray:
        if self.tensor.type not in ("int32", "int64") or self.is_widened:
            raise NnjaxError(
                f"{self.tensor.name!r} is {self.tensor.type}, where int32 or int64 belongs. {AGAIN}"
            )
        return stored_values(self.tensor).astype(np.int64)


def example_of(value: Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *value.given), value.grid.dtype if value.grid else "float32")


AGAIN = "Copy or export the file again."
