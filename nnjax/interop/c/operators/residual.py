"""Adding two arrays of one shape, which a convolution can do as its last stage."""

from collections.abc import Iterator
from typing import Any

from nnjax.interop.c.ir import Call, Overlap, Struct
from nnjax.interop.c.operation import Operand, Operation, quantize_multiplier
from nnjax.interop.tflite.schema import TfliteTensor

_FRACTION_BITS = {"int8": 20, "int16": 15}  # of the scale at which tflite-micro adds


def is_residual_add(a: TfliteTensor, b: TfliteTensor, y: TfliteTensor) -> bool:
    """Whether `add_residual` can compute an ADD: without broadcasting, and with sane scales."""
    if not a.size == b.size == y.size:
        return False
    if a.scales is None or b.scales is None or y.scales is None:
        return y.type == "float32"
    fine, coarse = sorted([a.scales[0], b.scales[0]])
    return bool(fine / coarse > 2**-20 and 2**-8 < coarse / y.scales[0] < 2**8)


def add(op: Operation) -> Iterator[Call]:
    (a, b), y = op.inputs, op.output
    arguments = [residual_add(a, b, y, op.bounds), a.array, b.array, y.array, y.size]
    yield Call(f"add_residual_{y.dtype}", arguments, [Overlap(y.buffer, x.array) for x in (a, b)])


def residual_add(a: Operand, b: Operand, y: Operand, bounds: tuple[Any, Any]) -> Struct:
    is_swapped, is_float = b.scale > a.scale, y.dtype == "float32"
    coarse, fine = (b, a) if is_swapped else (a, b)
    common = 2 * coarse.scale
    fine_multiplier, fine_shift = map(int, quantize_multiplier(fine.scale / common))
    if fine_shift == 0:  # a half, which the kernel takes as nearly 1 and a shift
        fine_multiplier, fine_shift = 2**31 - 1, -1
    bits = _FRACTION_BITS.get(y.dtype, 0)
    multiplier, shift = quantize_multiplier(common / (y.scale * 2**bits))
    fields = {
        "is_swapped": int(is_swapped),
        "coarse_zero_point": coarse.zero_point,
        "fine_zero_point": fine.zero_point,
        "fine_multiplier": fine_multiplier,
        "fine_shift": fine_shift,
        "multiplier": int(multiplier),
        "shift": int(shift),
        "zero_point": y.zero_point,
        **dict(zip(["low", "high"], (0, 0) if is_float else bounds, strict=True)),
        **dict(zip(["float_low", "float_high"], bounds if is_float else (0.0, 0.0), strict=True)),
    }
    return Struct("residual_add_t", fields, "add")
