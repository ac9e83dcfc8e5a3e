"""Activations: of floats, of int16 values, and of rows. Those of one int8 value are tables."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnjax.interop.c.ir import Call, ConstantArray, Overlap, Struct
from nnjax.interop.c.operation import Operand, Operation, activation_range, quantize_multiplier
from nnjax.interop.c.operators.conversions import elementwise, requantized
from nnjax.interop.c.operators.scaling import fixed_scaling, scaling
from nnjax.interop.tflite.schema import ACTIVATIONS as TFLITE_NAMES
from nnjax.ops.activations import ACTIVATIONS, CLAMPS, ROW_ACTIVATIONS
from nnjax.ops.integer.validation import run_rule, validate_quant
from nnjax.targets.arithmetic import activations, softmax
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import find_target

ROW_NAMES = tuple(TFLITE_NAMES[name] for name in ROW_ACTIVATIONS)
NAMES = {TFLITE_NAMES.get(name, name.upper()) for name in ACTIVATIONS} - {"NONE", *ROW_NAMES}


def pointwise(op: Operation) -> Iterator[Call]:
    (x,), y = op.inputs, op.output
    name = "tanh_gelu" if op.options.get("approximate") else op.name.lower()
    if name in CLAMPS and x.is_quantized:
        yield requantized(x, y, name)
    elif name in CLAMPS:
        yield elementwise("clip_float32", x, y, *activation_range(name, y))
    elif x.is_quantized:
        yield elementwise(f"{name}_{x.dtype}", x, y, *_int16_constants(op))
    else:
        slope = [float(op.options["alpha"])] if name == "leaky_relu" else []
        yield elementwise(f"{name}_float32", x, y, *slope)


def look_up(op: Operation) -> Iterator[Call]:
    """A table's entry at an int8 value, or at the sum of two."""
    (table, *terms), y = op.inputs, op.output
    entries = ConstantArray("table", table.data)
    if len(terms) == 1:
        yield elementwise(f"look_up_{y.dtype}", terms[0], y, entries)
    else:
        yield Call(f"look_up_sum_{y.dtype}", [*(x.array for x in terms), y.array, y.size, entries])


def of_rows(op: Operation) -> Iterator[Call]:
    (x,), y = op.inputs, op.output
    name, size = op.name.lower(), x.shape[-1]
    constants: list[Any] = []
    if name == "l2_normalization" and x.is_quantized:
        constants = [x.zero_point]
    elif x.is_quantized and size > find_target("tflm").kernel(name, x.dtype).longest_row:
        octave = ConstantArray("octave", np.exp2(np.arange(32) / 32))
        name, constants = "long_softmax", [x.scale, x.zero_point, y.scale, y.zero_point, octave]
    elif x.dtype == "int16":
        tables = softmax.int16_tables(np.float32)
        constants = [scaling(x.scale / (10 / 65535))]
        constants += map(
            ConstantArray, ("exponentials", "inverses"), (own.astype("i2") for own in tables)
        )
    elif x.is_quantized:
        constants = _int8_softmax_constants(x)[: 1 if name == "softmax" else None]
    arguments = [x.array, y.array, x.size // size, size, *constants]
    yield Call(f"{name}_{x.dtype}", arguments, [Overlap(y.buffer, x.array)])


def sigmoid_table(scale: float, exponents: tuple[int, ...]) -> Struct:
    """What the sigmoid and tanh of int16 values need. `exponents` are as in their rules."""
    quant = validate_quant("quant", QuantParams("int16", scale, 0))
    multiplier, shift = map(int, run_rule(activations.table_scaling, quant, exponents=exponents))
    knots = ConstantArray("sigmoid_knots", activations.sigmoid_knots().astype(np.uint16))
    # Any greater multiplier takes all inputs but 0 beyond the table too.
    fields = {"knots": knots, "multiplier": min(multiplier, 2**30), "shift": shift}
    return Struct("sigmoid_table_t", fields, "table")


def _int16_constants(op: Operation) -> list[Any]:
    (x,), y = op.inputs, op.output
    match op.name:
        case "LOGISTIC":
            return [sigmoid_table(x.scale, activations.SIGMOID_EXPONENTS)]
        case "TANH":
            return [sigmoid_table(x.scale, activations.TANH_EXPONENTS)]
        case "LEAKY_RELU":
            slope = float(np.float32(op.options["alpha"]))
            negative = scaling(x.scale * abs(slope) / y.scale, "slope")
            return [scaling(x.scale / y.scale), negative, -1 if slope < 0 else 1]
        case "RSQRT":
            multiplier, shift = quantize_multiplier(1 / (math.sqrt(x.scale) * y.scale))
            return [fixed_scaling(int(multiplier), int(shift) - 20)]
    return [scaling(x.scale / y.scale)]  # ABS


def _int8_softmax_constants(x: Operand) -> list[Any]:
    """The exponential and the scaling of distances to the maximum, and how many are in reach."""
    descending = np.arange(127, -129, -1, dtype=np.int8)
    quant = validate_quant("quant", x.quant)
    _, fits, powers, _ = run_rule(softmax.fixed_point_terms, descending, quant, beta=1.0)
    # Smaller ones add nothing to a sum or to an output.
    exponentials = np.asarray(powers, np.int32)
    exponentials = exponentials[: np.flatnonzero(exponentials >= 2**11)[-1] + 1]
    fields = {
        "exponentials": ConstantArray("exponentials", exponentials),
        "count": len(exponentials),
    }
    to_q5_26 = scaling(min(x.scale * 2**26, 2**31 - 1))
    return [Struct("exp_table_t", fields, "table"), to_q5_26, int(np.sum(np.asarray(fits)))]
