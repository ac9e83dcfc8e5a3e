"""Storing in few bytes of flash the frozen weights that gradients pass through."""

from typing import NamedTuple

import numpy as np

from nnjax.formats.encoded import FLOAT_TYPES

_MOST_SPARSE_UNITS = 256  # so that a byte holds a unit's index


class FrozenUnits(NamedTuple):
    """The weights of consecutive units, as `filter_bank` in the kernels describes them."""

    units: range
    format: str
    values: np.ndarray
    row_starts: np.ndarray | None = None
    indices: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.values, self.row_starts, self.indices) if x is not None)


def frozen_units(matrix: np.ndarray, units: range, is_grouped: bool) -> list[FrozenUnits]:
    """Some units of an (inputs, units) matrix, without their zeros if that is smaller."""
    format = _narrowest_format(matrix)
    whole = FrozenUnits(units, format, _packed(matrix[:, units], format))
    if is_grouped:
        return [whole]
    parts = (units[i : i + _MOST_SPARSE_UNITS] for i in range(0, len(units), _MOST_SPARSE_UNITS))
    sparse = [
        _without_zeros(matrix[:, part], part, format) for part in parts if matrix[:, part].any()
    ]
    return sparse if 0 < sum(part.nbytes for part in sparse) < whole.nbytes else [whole]


def _without_zeros(matrix: np.ndarray, units: range, format: str) -> FrozenUnits:
    rows, indices = matrix.nonzero()
    starts = np.searchsorted(rows, np.arange(len(matrix) + 1)).astype(np.int32)
    values = _packed(matrix[rows, indices], format)
    return FrozenUnits(units, format, values, starts, indices.astype(np.uint8))


def _narrowest_format(matrix: np.ndarray) -> str:
    """The smallest format that holds every value exactly."""
    if matrix.dtype.kind == "i":
        return "int4" if matrix.min() >= -8 and matrix.max() < 8 else matrix.dtype.name
    with np.errstate(over="ignore"):
        return next(
            name
            for name in ("bfloat16", "float16", "float32")
            if name == "float32" or (matrix.astype(FLOAT_TYPES[name]) == matrix).all()
        )


def _packed(values: np.ndarray, format: str) -> np.ndarray:
    """The values in a row. Those of int4 lie two to a byte, the first in the low nibble."""
    if format != "int4":
        return values.ravel().astype(FLOAT_TYPES.get(format, format))
    low, high = np.pad(values.ravel(), (0, values.size % 2)).reshape(-1, 2).T
    return (low & 15 | high << 4).astype(np.int8)
