"""Calling a kernel that loops over three axes, on arrays of any rank."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nnjax.interop.c.ir import Array, Buffer, Call, Code, ForLoop, Overlap, Step, Struct
from nnjax.interop.c.operation import Operand

Shape = Sequence[int]


class Strided(NamedTuple):
    """An array whose cell at an index is at `start` plus the dot product of that and `strides`."""

    array: Array
    strides: Shape
    start: int = 0


def strides_of(shape: Shape, unit: int = 1) -> list[int]:
    return [unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def broadcast(x: Operand, rank: int, kept: int = 0) -> Strided:
    """An operand as it repeats along `rank` axes. Each cell holds its last `kept` axes."""
    shape = (1,) * (rank + kept - len(x.shape)) + x.shape
    pairs = zip(shape[:rank], strides_of(shape), strict=False)
    return Strided(x.array, [0 if n == 1 else stride for n, stride in pairs])


def over_grid(
    kernel: str,
    params: Struct,
    shape: Shape,
    arrays: Mapping[str, Strided],
    output: Buffer | None = None,
    in_place: bool = False,
    multiply_adds: int = 0,
) -> Step:
    """Call `kernel(&params, *arrays, output)`, inside loops over any axes beyond three.

    Args:
        kernel: Its name.
        params: It gets the further fields `shape`, and the strides of each of `arrays`.
        shape: The cells to visit.
        arrays: By the names of their fields.
        output: A further array, which the kernel writes in order.
        in_place: Whether the kernel reads each cell before it writes that of `output`.
        multiply_adds: In all.
    """
    operands = list(arrays.values())
    if output:
        operands.append(Strided(output, strides_of(shape, output.size // math.prod(shape))))
    axes = _merged(shape, [x.strides for x in operands])
    outer, inner = axes[:-3], [(1, *[0] * len(operands))] * (3 - len(axes)) + axes[-3:]
    columns = zip(["shape", *arrays], zip(*inner, strict=True), strict=False)
    params = Struct(params.type, {**dict(columns), **params.fields}, params.role)
    pointers = [_pointer(x, [axis[at] for axis in outer]) for at, x in enumerate(operands, 1)]
    overlaps = [
        Overlap(output, x.array)
        for x in arrays.values()
        if output
        and in_place
        and not outer
        and x.array.size == output.size
        and x.array.itemsize >= output.itemsize
    ]
    repeats = math.prod(axis[0] for axis in outer)
    step: Step = Call(kernel, [params, *pointers], overlaps, multiply_adds // repeats)
    for depth, (count, *_) in reversed(list(enumerate(outer))):
        step = ForLoop(f"i{depth}", count, [step])
    return step


def _merged(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, ...]]:
    """The length and all strides of each axis, after merging those that run on into the next."""
    axes: list[tuple[int, ...]] = []
    for n, *own in zip(shape, *strides, strict=True):
        if n > 1 and axes and axes[-1][1:] == tuple(n * stride for stride in own):
            axes[-1] = (axes[-1][0] * n, *own)
        elif n > 1:
            axes.append((n, *own))
    return axes


def _pointer(x: Strided, outer_strides: Shape) -> Any:
    terms = [f"i{depth} * {stride}" for depth, stride in enumerate(outer_strides) if stride]
    if isinstance(x.array, Buffer):
        base: Array = x.array.part(x.start, x.array.size - x.start)
    else:
        base, terms = x.array, [str(x.start)] * bool(x.start) + terms
    return Code(" + ".join(["{}", *terms]), [base]) if terms else base
