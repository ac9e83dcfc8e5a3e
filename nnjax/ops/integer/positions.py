"""Sinusoidal position encodings from small tables, so that a file holds no row for each step.

A position is written in base `RADIX`, and each digit rotates the sines and cosines of the digits
below it by its own angle. A digit of zero changes no bit, so a position's encoding does not depend
on how many digits are in use.
"""

import math
from collections.abc import Sequence

import numpy as np

from nnjax.ops.attention import position_angles
from nnjax.ops.integer.formulas import Operand, Operators
from nnjax.targets.quant_params import QuantParams

RADIX = 16
_UNIT = QuantParams("int16", 2**-14, 0)
_BYTES = {"int8": QuantParams("int8", 1 / 127, 0)}


def digit_tables(digits: int, width: int, in_int16: bool) -> np.ndarray:
    """Sines and cosines, (digits, 2, RADIX, width). The first digit has the columns' phases."""
    angles = position_angles(np.outer(RADIX ** np.arange(digits), np.arange(RADIX)), width)
    angles[0] += np.pi / 2 * (np.arange(width) % 2)
    tables = np.stack([np.sin(angles), np.cos(angles)], 1)
    return np.round(tables / _UNIT.scale).astype(np.int16) if in_int16 else tables.astype("f4")


def table_quant(in_int16: bool) -> QuantParams | None:
    return _UNIT if in_int16 else None


def rotate(ops: Operators, digits: Sequence[Sequence[Operand]], axis: int | None = None) -> Operand:
    """The encodings, from the sine and cosine of each digit, starting with the lowest.

    With an `axis`, each digit's values lie along it, and every combination of them is made.
    """
    (sine, cosine), *higher = digits
    quant = sine.quant

    def combine(name: str, *pairs: tuple[Operand, Operand]) -> Operand:
        y = ops.binary(name, *(ops.binary("multiply", *pair, quant) for pair in pairs), quant)
        return y if axis is None else y.reshape(1, 1, -1, y.shape[-1])

    for sin, cos in higher:
        sine, cosine = (
            combine("add", (sine, cos), (cosine, sin)),
            combine("subtract", (cosine, cos), (sine, sin)),
        )
    return sine


def first_positions(ops: Operators, steps: int, width: int, in_int16: bool = True) -> Operand:
    """The encodings of at least `steps` positions from zero, as (1, 1, positions, width)."""
    digits = next(n for n in range(1, 9) if RADIX**n >= steps)
    tables = list(digit_tables(digits, width, in_int16))
    tables[-1] = tables[-1][:, : math.ceil(steps / RADIX ** (digits - 1))]
    arrays = [tables[0][:, None, None], *(table[:, None, :, None] for table in tables[1:])]
    quant = table_quant(in_int16)
    return rotate(ops, [[ops.constant(part, quant) for part in own] for own in arrays], axis=1)


def narrowed(ops: Operators, encodings: Operand, dtype: str) -> Operand:
    """The int16 encodings in the type of the values that they are added to."""
    return encodings if dtype == "int16" else ops.requantize(encodings, _BYTES[dtype])
