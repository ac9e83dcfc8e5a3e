"""The layer with which a streaming model keeps a mean or a sum of quantised values."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.errors import NnjaxError, require_choice, require_integer, require_number
from nnjax.nn.layer import Context, Layer, Params, State
from nnjax.nn.layers.arguments import set_fields, validate_sizes
from nnjax.nn.traits import Traits
from nnjax.ops.windows import per_axis
from nnjax.targets.quant_params import QuantParams

LARGEST_TOTAL = 2**30


@dataclasses.dataclass(frozen=True)
class RunningTotal(Layer):
    """Add quantised values to an int32 total, and spread that evenly over a whole sequence.

    It takes (x, real, total, count), where `real` is 1 for the positions that count and x is 0 at
    the others. It gives (spread, total, count). Each runtime rounds a reduction in its own way,
    which depends on the number of values. So the model's own operator reduces `spread`, which has
    the sum or the mean of the stream so far, and the shape that the operator was made for.

    Attributes:
        operation: `mean` or `sum`.
        axes: The axes to reduce.
        sizes: Their sizes in the whole sequence.
        dtype: The type of the quantised values.
        scale: Their scale.
        zero_point: Their zero point.
        fraction: If it is not 0, the layer gives the mean itself in place of `spread`, as a mean
            under a mask computes it: in int16, with this many steps for each of the input's.
    """

    operation: str
    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: str
    scale: float
    zero_point: int
    fraction: int = 0

    def __post_init__(self) -> None:
        require_choice("operation", self.operation, ["mean", "sum"])
        require_choice("quantised type", self.dtype, ["int8", "uint8", "int16"])
        require_number("scale", self.scale)
        require_integer("zero_point", self.zero_point, least=-128, most=255)
        require_integer("fraction", self.fraction, least=0, most=128)
        for name in ("axes", "sizes"):
            set_fields(self, **{name: per_axis(validate_sizes(name, getattr(self, name)), 1)})
        if self.cells >= self.longest:
            raise NnjaxError(
                f"it cannot stream, because a running total of {self.cells} values of "
                f"{self.dtype} could overflow int32. Pool them before it."
            )

    @property
    def quant(self) -> QuantParams:
        return QuantParams(self.dtype, self.scale, self.zero_point)

    @property
    def output_quant(self) -> QuantParams:
        return QuantParams("int16", self.scale / self.fraction, 0) if self.fraction else self.quant

    @property
    def cells(self) -> int:
        return math.prod(self.sizes)

    @property
    def longest(self) -> int:
        """The count at which a mean halves its total and its count, so that neither overflows."""
        steps = 2 ** np.iinfo(self.dtype).bits
        return LARGEST_TOTAL // (steps * self.fraction or max(steps, self.cells))

    def positions(self, rank: int) -> np.ndarray:
        """A number for each value that is reduced, in an array that broadcasts to the spread."""
        sizes = dict(zip(self.axes, self.sizes, strict=True))
        return np.arange(self.cells, dtype=np.int32).reshape([sizes.get(i, 1) for i in range(rank)])

    def apply(
        self,
        params: Params,
        state: State,
        x: Any,
        real: Any,
        total: Any,
        count: Any,
        *,
        ctx: Context,
    ) -> tuple[tuple[jax.Array, ...], State]:
        divisor: Any
        ends = np.iinfo(self.dtype)
        offset = self.zero_point - ends.min  # which makes all values positive, for division

        def summed(values: jax.Array) -> jax.Array:
            return jnp.round(values).astype(jnp.int32).sum(self.axes, jnp.int32, keepdims=True)

        total, count = total.astype(jnp.int32) + summed(x / self.scale), count.astype(jnp.int32)
        if self.operation == "sum":
            total, divisor = total.clip(-LARGEST_TOTAL, LARGEST_TOTAL), self.cells
        else:
            count += summed(real) * (math.prod(x.shape[i] for i in self.axes) // real[0].size)
            halving = count // self.longest + 1
            total, count = _quotient(total, halving), count // halving
            divisor = jnp.maximum(count, 1)
        if self.fraction:
            steps = _quotient(total * self.fraction, divisor)
            if self.dtype == "int16":  # which has no finer steps, so it is rounded
                steps += _quotient(2 * (total - steps * divisor), divisor)
            return (steps.astype(jnp.float32) * self.output_quant.scale, total, count), state
        positive = (total + offset * divisor).clip(0, (ends.max - ends.min) * divisor)
        mean = positive // divisor
        larger = (positive - mean * divisor) * self.cells // divisor
        steps = mean - offset + (self.positions(x.ndim) < larger)
        return (steps.astype(jnp.float32) * self.scale, total, count), state

    def _traits(self) -> Traits:
        return Traits(converts_type=True)


def _quotient(a: jax.Array, b: Any) -> jax.Array:
    """Divide integers as the runtimes do, rounding towards zero."""
    return jax.lax.div(*jnp.broadcast_arrays(a, b))
