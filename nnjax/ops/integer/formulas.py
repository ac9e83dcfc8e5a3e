"""Integer operators that a runtime lacks, built from those that it has.

A formula is written once, against `Operators`. JAX computes it with `InJax`, and an exporter emits
it with operators of its own, so the two cannot differ. The scales of its intermediate tensors
follow from those of its inputs and output, so nothing more is calibrated.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.formats.exact import divide
from nnjax.ops.activations import ACTIVATIONS, ROW_ACTIVATIONS
from nnjax.ops.integer import elementwise, pooling, tables
from nnjax.ops.integer.matmul import batch_matmul
from nnjax.ops.integer.tables import SEGMENT, Pointwise
from nnjax.ops.integer.validation import validate_quant
from nnjax.targets.arithmetic import resizing
from nnjax.targets.operators import FIXED_OUTPUTS
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import Target, find_target

# A tensor of the `Operators` in use. It has a `quant`, a `shape`, a `dtype` and `reshape`.
Operand = Any


class Operators(Protocol):
    """The operators of which formulas are made. Each is one that `target` has."""

    @property
    def target(self) -> Target: ...

    def constant(self, values: np.ndarray, quant: QuantParams) -> Operand: ...

    def requantize(self, x: Operand, quant: QuantParams) -> Operand: ...

    def activate(self, function: Pointwise, x: Operand, quant: QuantParams) -> Operand: ...

    def binary(
        self, name: str, a: Operand, b: Operand, quant: QuantParams, fused: str = "none"
    ) -> Operand: ...

    def row_maxima(self, x: Operand) -> Operand:
        """The maximum along the last axis, which stays."""

    def row_sums(self, x: Operand, quant: QuantParams) -> Operand:
        """The sum along the last axis, which stays."""

    def matmul(
        self, a: Operand, b: Operand, quant: QuantParams, transposes: bool = False
    ) -> Operand:
        """Multiply matrices. `transposes` swaps the last two axes of `b` first."""

    def look_up(self, table: jax.Array, quant: QuantParams, *terms: Operand) -> Operand:
        """The table's entry at the sum of some 8-bit values, counted from the least such sum."""

    def as_table_of(self, function: Pointwise, y: Operand) -> Operand:
        """Note that `y` ends the operators of a lookup table, so that they can be imported."""

    def resize(
        self, image: Operand, size: tuple[int, ...], method: str, coordinates: str
    ) -> Operand:
        """Resize height and width. `nearest` is also there if the target has only GATHER."""

    def shift(self, image: Operand, by: int) -> Operand:
        """Replace each column by the one `by` further on, or by the last one in that direction."""


class QuantizedArray(NamedTuple):
    """The operand of `InJax`."""

    values: jax.Array
    quant: QuantParams

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> str:
        return self.quant.dtype

    def reshape(self, *shape: int) -> "QuantizedArray":
        return self._replace(values=self.values.reshape(shape))


class InJax(NamedTuple):
    """The `Operators` that compute."""

    target: Target

    def constant(self, values: np.ndarray, quant: QuantParams) -> Operand:
        return QuantizedArray(jnp.asarray(values, quant.dtype), quant)

    def requantize(self, x: Operand, quant: QuantParams) -> Operand:
        return QuantizedArray(elementwise.requantize(x.values, x.quant, quant, self.target), quant)

    def activate(self, function: Pointwise, x: Operand, quant: QuantParams) -> Operand:
        options = self.target, function.parameter
        y = elementwise.activate(x.values, function.name, x.quant, quant, *options)
        return QuantizedArray(y, quant)

    def binary(
        self, name: str, a: Operand, b: Operand, quant: QuantParams, fused: str = "none"
    ) -> Operand:
        operator, quants = getattr(elementwise, name), (a.quant, b.quant, quant)
        return QuantizedArray(operator(a.values, b.values, *quants, self.target, fused), quant)

    def row_maxima(self, x: Operand) -> Operand:
        return x._replace(values=x.values.max(-1, keepdims=True))

    def row_sums(self, x: Operand, quant: QuantParams) -> Operand:
        sums = pooling.total(x.values, [x.values.ndim - 1], x.quant, quant, self.target, True)
        return QuantizedArray(sums, quant)

    def matmul(
        self, a: Operand, b: Operand, quant: QuantParams, transposes: bool = False
    ) -> Operand:
        right = b.values.mT if transposes else b.values
        y = batch_matmul(a.values, right, a.quant, b.quant, quant, self.target)
        return QuantizedArray(y, quant)

    def look_up(self, table: jax.Array, quant: QuantParams, *terms: Operand) -> Operand:
        index = sum(x.values.astype(jnp.int32) - np.iinfo(x.dtype).min for x in terms)
        return QuantizedArray(jnp.take(table, index, mode="clip"), quant)

    def as_table_of(self, function: Pointwise, y: Operand) -> Operand:
        return y

    def resize(
        self, image: Operand, size: tuple[int, ...], method: str, coordinates: str
    ) -> Operand:
        has_own = self.target.runs(f"resize_{method}", image.dtype)
        target = self.target if has_own else find_target(None)
        return image._replace(
            values=pooling.resize(image.values, size, method, coordinates, target)
        )

    def shift(self, image: Operand, by: int) -> Operand:
        columns = np.arange(image.shape[2]) + by
        return image._replace(values=jnp.take(image.values, columns.clip(0), 2, mode="clip"))


def is_available(operator: str, dtype: str, target: Target) -> bool:
    """Whether a target has an operator, or all those from which it is built."""
    if target.runs(operator, dtype):
        return True
    if operator == "l2_normalize":
        return dtype == "int16" and target.runs(operator, "int8")
    if operator in _PARTS:
        return all(is_available(part, dtype, target) for part in _PARTS[operator].split())
    has_table = operator in (*ACTIVATIONS, "power") and operator not in ROW_ACTIVATIONS
    return has_table and target.runs("gather", "uint8" if dtype == "uint8" else "int8")


def require_available(operator: str, dtype: str, target: Target) -> None:
    if not is_available(operator, dtype, target):
        target.kernel(operator, dtype)


def uses_table(function: Pointwise, dtype: str, target: Target) -> bool:
    return not target.runs(function.name, dtype) and _formula(function, dtype) is None


def activate(ops: Operators, function: Pointwise, x: Operand, output: QuantParams) -> Operand:
    """Apply a function: by the target's own operator, by a formula, or by a lookup table."""
    if ops.target.runs(function.name, x.dtype):
        return ops.activate(function, x, output)
    require_available(function.name, x.dtype, ops.target)
    if formula := _formula(function, x.dtype):
        return formula(ops, x, output)
    return ops.as_table_of(function, by_table(ops, function, x, output))


def by_table(ops: Operators, function: Pointwise, x: Operand, output: QuantParams) -> Operand:
    quants = validate_quant("input_quant", x.quant), validate_quant("output_quant", output)
    if x.dtype == "int16":
        return _by_segments(ops, *tables.segment_tables(function, *quants), x, *quants)
    if not _in_litert(function, x.dtype):
        return ops.look_up(tables.byte_table(function, *quants), output, x)
    # A file for both runtimes has this table, so it must hold what LiteRT's own operator gives.
    every = QuantizedArray(jnp.asarray(tables.byte_values(x.dtype)), x.quant)
    table = InJax(find_target("litert")).activate(function, every, output).values
    return ops.look_up(table, output, x)


def prelu(ops: Operators, x: Operand, slope: Operand, output: QuantParams) -> Operand:
    if ops.target.runs("prelu", x.dtype):
        return ops.binary("prelu", x, slope, output)
    above, below = (ops.binary(name, x, _zero(ops, x), x.quant) for name in ("maximum", "minimum"))
    return ops.binary("add", above, ops.binary("multiply", below, slope, output), output)


def resize(
    ops: Operators, x: Operand, sizes: tuple[int, ...], method: str, coordinates: str
) -> Operand:
    """Resize the axes between batch and channels: two at a time, from the last, as images."""
    for stop in range(len(sizes) + 1, 1, -2):
        start = max(stop - 2, 1)
        before, own, after = x.shape[:start], sizes[start - 1 : stop - 1], x.shape[stop:]
        if own != x.shape[start:stop]:
            lengths, size = (1, *x.shape[start:stop])[-2:], (1, *own)[-2:]
            image = x.reshape(math.prod(before), *lengths, math.prod(after))
            if method == "nearest" or interpolates(ops.target, x.dtype, lengths, size, coordinates):
                image = ops.resize(image, size, method, coordinates)
            else:
                image = _interpolate(ops, image, size[1], coordinates)
                columns = image.reshape(image.shape[0], 1, lengths[0], -1)
                image = _interpolate(ops, columns, size[0], coordinates)
            x = image.reshape(*before, *own, *after)
    return x


def interpolates(
    target: Target, dtype: str, lengths: tuple[int, ...], size: tuple[int, ...], coordinates: str
) -> bool:
    """Whether the target has an operator for a linear resize that places each cell nearly right."""
    if not target.runs("resize_linear", dtype):
        return dtype == "float32"
    if target.kernel("resize_linear", dtype).rule is not resizing.linear_in_fixed_point:
        return True
    axes = zip(lengths, size, strict=True)
    return all(resizing.fixed_point_drift(*axis, coordinates) <= 0.5 for axis in axes)


def _interpolate(ops: Operators, image: Operand, size: int, coordinates: str) -> Operand:
    """Resize the width linearly, as a weighted sum of the nearest column and its neighbours."""
    batch, height, width, channels = image.shape
    if size == width:
        return image
    nearest = resizing.nearest_cells(width, size, coordinates)
    offsets = resizing.exact_positions(width, size, coordinates) - nearest
    one, zero = {"int16": (2**14, 0), "int8": (128, -128), "uint8": (128, 0)}[image.dtype]
    weights = np.round(np.maximum(1 - abs(offsets - np.c_[[-1, 0, 1]]), 0) * one)
    # Weights that repeat are stored once, so that a file does not grow with a sequence's length.
    periods = weights.reshape(3, math.gcd(width, size), -1)
    weights = periods[:, 0] if (periods == periods[:, :1]).all() else weights

    def term(by: int, weight: np.ndarray) -> Operand:
        shifted = ops.shift(image, by) if by and width > 1 else image
        cells = ops.resize(shifted, (height, size), "nearest", coordinates)
        quant = QuantParams(image.dtype, 1 / one, zero)
        factor = ops.constant(weight.reshape(1, 1, -1, 1) + zero, quant)
        cells = cells.reshape(batch, -1, len(weight), channels)
        return ops.binary("multiply", cells, factor, image.quant)

    terms = (term(by, own) for by, own in enumerate(weights, -1) if own.any())
    total = functools.reduce(lambda a, b: ops.binary("add", a, b, image.quant), terms)
    return total.reshape(batch, height, size, channels)


def _by_segments(
    ops: Operators,
    values: jax.Array,
    rises: jax.Array,
    x: Operand,
    quant: QuantParams,
    output: QuantParams,
) -> Operand:
    width = SEGMENT * quant.scale
    coarse, fine = (ops.requantize(x, QuantParams("int8", s, 0)) for s in (width, quant.scale))
    offset = ops.binary("subtract", x, ops.requantize(coarse, quant), quant)
    slope = ops.look_up(rises, QuantParams("int16", divide(output.scale, width), 0), coarse, fine)
    rise = ops.binary("multiply", slope, offset, output)
    return ops.binary("add", ops.look_up(values, output, coarse, fine), rise, output)


def _swish(ops: Operators, x: Operand, output: QuantParams) -> Operand:
    return ops.binary("multiply", x, _with_fixed_output(ops, "sigmoid", x), output)


def _log_softmax(ops: Operators, x: Operand, output: QuantParams) -> Operand:
    """Add the logarithm of only the largest probability, since small ones round to zero."""
    distances = ops.binary("subtract", x, ops.row_maxima(x), output)
    largest = ops.row_maxima(_with_fixed_output(ops, "softmax", x))
    return ops.binary("add", distances, activate(ops, Pointwise("log"), largest, output), output)


def _l2_normalize(ops: Operators, x: Operand, output: QuantParams) -> Operand:
    """Normalise int16 values in int8, the only type that both runtimes do it in."""
    coarse = ops.requantize(x, QuantParams("int8", 256 * x.quant.scale, 0))
    return ops.requantize(_with_fixed_output(ops, "l2_normalize", coarse), output)


def _with_fixed_output(ops: Operators, name: str, x: Operand) -> Operand:
    return ops.activate(Pointwise(name), x, QuantParams(x.dtype, *FIXED_OUTPUTS[name][x.dtype]))


def _zero(ops: Operators, like: Operand) -> Operand:
    """A constant zero. Its quantised value is the zero point, which may be traced."""
    zero_point = validate_quant("quant", like.quant).zero_point
    return ops.constant(zero_point.reshape((1,) * len(like.shape)), like.quant)


def _in_litert(function: Pointwise, dtype: str) -> bool:
    return find_target("litert").runs(function.name, dtype)


def _formula(function: Pointwise, dtype: str) -> Callable[..., Operand] | None:
    name = "square" if function == ("power", 2) else function.name
    return None if _in_litert(function, dtype) else _FORMULAS.get(name)


_FORMULAS: dict[str, Callable[[Operators, Operand, QuantParams], Operand]] = {
    "swish": _swish,
    "log_softmax": _log_softmax,
    "l2_normalize": _l2_normalize,
    "square": lambda ops, x, output: ops.binary("multiply", x, x, output),
    "negative": lambda ops, x, output: ops.binary("subtract", _zero(ops, x), x, output),
    "relu_n1_to_1": lambda ops, x, y: ops.binary("add", x, _zero(ops, x), y, "relu_n1_to_1"),
}
# The operators that each is built from, here or in an exporter. Other functions need a table.
_PARTS = {
    "swish": "sigmoid multiply",
    "log_softmax": "softmax reduce_max log",
    "square": "multiply",
    "negative": "subtract",
    "prelu": "maximum minimum multiply",
    "reduce_max": "max_pool",
    "reduce_min": "reduce_max subtract",
    "resize_nearest": "gather",
    "attention": "matmul exp",
    "positional_encoding": "matmul add",  # those with a matmul also have the int16 that it needs
    "resize_linear": "resize_nearest multiply",
}
