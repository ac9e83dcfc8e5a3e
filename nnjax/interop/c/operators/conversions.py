"""Converting between types and scales."""

from collections.abc import Iterator

from nnjax.interop.c.ir import Call, Overlap
from nnjax.interop.c.operation import Operand, Operation
from nnjax.interop.c.operators.scaling import output_stage


def quantize(op: Operation) -> Iterator[Call]:
    (x,), y = op.inputs, op.output
    if x.is_quantized:
        yield requantized(x, y)
    else:
        yield elementwise(f"quantize_to_{y.dtype}", x, y, y.scale, y.zero_point)


def dequantize(op: Operation) -> Iterator[Call]:
    (x,) = op.inputs
    if x.dtype in ("float16", "bfloat16"):
        yield elementwise(f"upcast_{x.dtype}", x, op.output)
    else:
        yield elementwise(f"dequantize_{x.dtype}", x, op.output, x.scale, x.zero_point)


def cast(op: Operation) -> Iterator[Call]:
    (x,), y = op.inputs, op.output
    if y.dtype == "bool":
        yield elementwise(f"is_nonzero_{x.dtype}", x, y)
    elif x.dtype == "float32":
        yield elementwise(f"truncate_to_{y.dtype}", x, y)
    else:
        yield elementwise(f"cast_{x.dtype}_to_{y.dtype}", x, y)


def requantized(x: Operand, y: Operand, activation: str = "none") -> Call:
    stage = output_stage(x.scale / y.scale, y, activation)
    return elementwise(f"requantize_{x.dtype}_to_{y.dtype}", x, y, x.zero_point, stage)


def elementwise(kernel: str, x: Operand, y: Operand, *constants: object) -> Call:
    """A call `kernel(x, y, size, *constants)`, which reads each value before it writes it."""
    growth = y.size * max(y.array.itemsize - x.array.itemsize, 0)
    overlap = Overlap(y.buffer, x.array, before=growth)
    return Call(kernel, [x.array, y.array, y.size, *constants], [overlap])
