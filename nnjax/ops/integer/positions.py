"""Sinusoidal position encodings from small tables, so that a file holds no row for each step.

A position is written in base `RADIX`, and each digit rotates the sines and cosines of the digits
below it by its own angle. A digit of zero changes no bit, so a position's encoding does not depend
on how many digits are in use.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax.ops.attention import position_angles
from nnjax.ops.integer.formulas import Operand, Operators
from nnjax.targets.quant_params import QuantParams

RADIX, DIGITS = 16, 6
# The last digit has half the values, so that a stream's positions are exact in float32 too.
DIGIT_VALUES = np.array([RADIX] * (DIGITS - 1) + [RADIX // 2], np.int32)
PERIOD = int(DIGIT_VALUES.prod())
# The quantisation parameters of the encodings, for each type of activations.
QUANTS = {"int16": QuantParams("int16", 2**-14, 0), "int8": QuantParams("int8", 1 / 127, 0)}


def digit_angles(width: int) -> np.ndarray:
    """The angle of each value of each digit, (DIGITS * RADIX, width). Their sums give sines."""
    angles = position_angles(np.outer(RADIX ** np.arange(DIGITS), np.arange(RADIX)), width)
    angles[0] += np.pi / 2 * (np.arange(width) % 2)
    return ((angles.reshape(-1, width) + np.pi) % (2 * np.pi) - np.pi).astype(np.float32)


def digit_tables(width: int) -> np.ndarray:
    """The int16 sines and cosines of `digit_angles`, (DIGITS * RADIX, 2, width)."""
    angles = digit_angles(width).astype(np.float64)
    tables = np.stack([np.sin(angles), np.cos(angles)], 1)
    return np.round(tables / QUANTS["int16"].scale).astype(np.int16)


def table_rows(start: Any, steps: int) -> Any:
    """The row of each digit of the positions from (batch, 1) on: (batch, steps, DIGITS)."""
    positions = start.astype(np.int32)[..., None] + np.arange(steps, dtype=np.int32)[None, :, None]
    digits = np.arange(DIGITS, dtype=np.int32)[None, None]
    return positions // RADIX**digits % DIGIT_VALUES[None, None] + RADIX * digits


def rotate(ops: Operators, digits: Sequence[Sequence[Operand]], combines: bool = False) -> Operand:
    """The encodings, from the sine and cosine of each digit, starting with the lowest.

    With `combines`, the higher digits vary along axis 1, and every combination is made.
    """
    (sine, cosine), *higher = digits
    quant = QUANTS["int16"]

    def combine(name: str, first: Sequence[Operand], second: Sequence[Operand]) -> Operand:
        a, b = (ops.binary("multiply", pair[0], pair[1], quant) for pair in (first, second))
        y = ops.binary(name, a, b, quant)
        return y.reshape(1, 1, -1, y.shape[-1]) if combines else y

    for sin, cos in higher:
        sine, cosine = (
            combine("add", (sine, cos), (cosine, sin)),
            combine("subtract", (cosine, cos), (sine, sin)),
        )
    return sine


def values_of_digits(steps: int) -> list[int]:
    """How many values each digit takes in the first positions, starting with the lowest.

    There are at least three digits, so that a file has one size for most lengths.
    """
    counts = [min(math.ceil(steps / RADIX**digit), RADIX) for digit in range(DIGITS)]
    return [n for digit, n in enumerate(counts) if digit < 3 or n > 1]


def narrowed(ops: Operators, encodings: Operand, dtype: str) -> Operand:
    """The int16 encodings in the type of the values that they are added to."""
    return encodings if dtype == "int16" else ops.requantize(encodings, QUANTS[dtype])
