"""Max and average pooling."""

from collections.abc import Iterator

import numpy as np

from nnjax.interop.c.ir import Call
from nnjax.interop.c.operation import Operation, activation_range
from nnjax.interop.c.operators.windows import Geometry

_KERNELS = {"MAX_POOL_2D": "max_pool", "AVERAGE_POOL_2D": "average_pool"}


def pool(op: Operation) -> Iterator[Call]:
    (x,), y = op.inputs, op.output
    geometry = Geometry.of(op, (op.options["filter_height"], op.options["filter_width"]))
    clamps = op.bounds != activation_range("none", y)
    low, high = np.array(op.bounds, y.dtype)
    arguments = [geometry.struct(), x.array, y.array, low, high, int(clamps)]
    yield Call(f"{_KERNELS[op.name]}_{x.dtype}", arguments, [geometry.overlap(x, y)])
