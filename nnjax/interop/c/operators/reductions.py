"""Sums, means, extremes and their indices."""

import math
from collections.abc import Iterator
from typing import Any

from nnjax.interop.c.ir import Buffer, Call, Overlap, Step, Struct
from nnjax.interop.c.operation import Operand, Operation, quantize_multiplier
from nnjax.interop.c.operators.scaling import fixed_scaling, output_stage
from nnjax.interop.c.operators.shaping import transposed

NAMES = ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "ARG_MIN")


def reduce(op: Operation) -> Iterator[Step]:
    (x, given), y = op.inputs, op.output
    axes, source = sorted(given.data.tolist()), x.array
    count, inner = math.prod(x.shape[axis] for axis in axes), math.prod(x.shape[axes[-1] + 1 :])
    if count != math.prod(x.shape[axes[0] : axes[-1] + 1]):  # a kept axis lies between them
        order = sorted(range(len(x.shape)), key=lambda axis: axis in axes)
        source, inner = Buffer.new("transposed", x.dtype, x.size), 1
        yield transposed(x.array, x.shape, order, source)
    kernel, constants = f"{op.name.lower()}_{x.dtype}", list[Any]()
    if op.name.startswith("ARG"):
        kernel += f"_to_{y.dtype}"
    elif x.is_quantized and op.name in ("SUM", "MEAN"):
        by = _mean_scaling(x, y, count) if op.name == "MEAN" else x.scale / y.scale
        kernel, constants = f"scaled_sum_{x.dtype}", [x.zero_point, output_stage(by, y)]
    overlaps = [Overlap(y.buffer, source)] if x.dtype == y.dtype else []
    yield Call(kernel, [source, y.array, y.size // inner, count, inner, *constants], overlaps)


def _mean_scaling(x: Operand, y: Operand, count: int) -> Struct:
    """Divide the multiplier by the count, as `means.in_fixed_point` does."""
    multiplier, shift = map(int, quantize_multiplier(x.scale / y.scale))
    bits = min(count.bit_length() - 1, 31 + shift)
    return fixed_scaling((multiplier << bits) // count, shift - bits)
