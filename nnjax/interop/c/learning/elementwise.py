"""Activations and reductions on a `Tape`. Those over rows are built from those of single values."""

import math
from collections.abc import Sequence

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.graph.backend import View
from nnjax.interop.c import library
from nnjax.interop.c.ir import Buffer, Code
from nnjax.interop.c.learning.tape import Factor, Product, Tape, exactly_over, positions
from nnjax.ops.activations import CLAMPS, Clamp

Thresholds = np.ndarray | None  # of a mask, as in `graph/masks.py`

_FAR = 1e30  # no real value loses to one that is this far below zero
_HAVE_POLES = ("sqrt", "rsqrt", "exp", "log")


def times(tape: Tape, a: View, b: View | float) -> View:
    shape = np.broadcast_shapes(a.shape, b.shape) if isinstance(b, View) else a.shape
    return tape.sum(shape, Product(a, b))


def zero_padding(tape: Tape, x: View, thresholds: Thresholds) -> View:
    return x if thresholds is None else times(tape, x, tape.real(thresholds))


def activate(tape: Tape, x: View, name: str, real: Thresholds = None) -> View:
    """Apply an activation, leaving out padding as `ops.activations.activate` does."""
    last, by_row = [x.ndim - 1], real if real is not None and real.shape[-1] > 1 else None
    if name == "none":
        return x
    if name in CLAMPS:
        return clamp(tape, x, CLAMPS[name])
    if name in ("square", "negative"):
        return times(tape, x, x if name == "square" else -1.0)
    if name == "l2_normalize":
        x = zero_padding(tape, x, by_row)
        squares = clamp(tape, total(tape, times(tape, x, x), last), Clamp(1e-12))
        return times(tape, x, apply(tape, squares, "rsqrt"))
    if name in ("softmax", "log_softmax"):
        x = _with_padding(tape, x, by_row, -_FAR)
        largest = maximum(tape, tape.stop_gradient(x), last)
        x = tape.sum(x.shape, Product(x), Product(largest, -1.0))
        powers = apply(tape, x, "exp")
        if name == "softmax":
            y = times(tape, powers, apply(tape, total(tape, powers, last), "reciprocal"))
        else:
            logarithm = apply(tape, total(tape, powers, last), "log")
            y = tape.sum(x.shape, Product(x), Product(logarithm, -1.0))
        return zero_padding(tape, y, by_row)
    real = real if name in _HAVE_POLES else None
    return zero_padding(tape, apply(tape, _with_padding(tape, x, real, 1.0), name), real)


def clamp(tape: Tape, x: View, bounds: Clamp) -> View:
    """One of the ReLUs, which saves a bit for each value."""
    values, y, passes = tape.floats(x), tape.new_tensor(x.shape), _saved_bits(tape, x)
    ends = float(bounds.low), math.inf if bounds.high is None else float(bounds.high)
    arguments = values, x.size, *ends, tape.buffer(y), passes
    tape.call("clamp_with_slopes", *arguments, overlaps=exactly_over(tape.buffer(y), values))

    def pullback(dy: View) -> View:
        given, dx = tape.floats(dy), tape.new_tensor(x.shape)
        overlaps = exactly_over(tape.buffer(dx), given)
        tape.call("clamp_gradient", given, x.size, passes, tape.buffer(dx), overlaps=overlaps)
        return dx

    tape.record(y, x, pullback)
    return y


def apply(tape: Tape, x: View, name: str) -> View:
    """A smooth function of each value. It saves its slopes, unless they follow from its output."""
    if not library.find(function := f"{name}_with_slope"):
        raise NnjaxError(f"the activation {name} has no backward pass in C. Use another.")
    values, y = tape.floats(x), tape.new_tensor(x.shape)
    saves = tape.learns(x) and name not in ("exp", "tanh", "sigmoid")
    saved = tape.new_tensor(x.shape) if saves else None
    arguments = Code(function), values, x.size, tape.buffer(y), saved and tape.buffer(saved)
    tape.call("apply_with_slopes", *arguments, overlaps=exactly_over(tape.buffer(y), values))

    def slopes() -> View:
        if saved or name == "exp":
            return saved or y
        below_one = tape.sum(y.shape, Product(y, -1.0), Product(tape.embed(1.0)))
        if name == "sigmoid":
            return times(tape, below_one, y)
        return tape.sum(y.shape, Product(below_one, y), Product(below_one))

    tape.record(y, x, lambda dy: times(tape, dy, slopes()))
    return y


def total(tape: Tape, x: View, axes: Sequence[int], factor: View | float = 1.0) -> View:
    """The sum of `x * factor` over some axes, which stay with size 1."""
    return tape.sum(_kept(x, axes), Product(x, factor))


def mean(tape: Tape, x: View, axes: Sequence[int], thresholds: Thresholds) -> View:
    if thresholds is None:
        return total(tape, x, axes, 1 / math.prod(x.shape[axis] for axis in axes))
    real = tape.real(thresholds)
    repeats = math.prod(x.shape[axis] // real.shape[axis] for axis in axes)
    count = clamp(tape, total(tape, real, axes, float(repeats)), Clamp(1.0))
    return total(tape, x, axes, times(tape, real, apply(tape, count, "reciprocal")))


def maximum(tape: Tape, x: View, axes: Sequence[int], thresholds: Thresholds = None) -> View:
    """The maximum over some axes, which stay with size 1. It saves a bit for each value."""
    if thresholds is not None:
        y = maximum(tape, _with_padding(tape, x, thresholds, -_FAR), axes)
        return zero_padding(tape, y, thresholds.min(tuple(axes), keepdims=True))
    kept, first, count = _kept(x, axes), min(axes), len(axes)
    if max(axes) - first >= count:
        order = np.moveaxis(positions(x.shape), sorted(axes), range(first, first + count))
        x = tape.sum(order.shape, Product(Factor(x, order)))
    sizes = [math.prod(part) for part in np.split(np.array(x.shape), [first, first + count])]
    sizes = list(map(int, sizes))
    values, y, ties = tape.floats(x), tape.new_tensor(kept), _saved_bits(tape, x)
    tape.call("maxima_with_ties", values, *sizes, tape.buffer(y), ties)

    def pullback(dy: View) -> View:
        dx = tape.new_tensor(x.shape)
        tape.call("maxima_gradient", tape.floats(dy), *sizes, ties, tape.buffer(dx))
        return dx

    tape.record(y, x, pullback)
    return y


def _with_padding(tape: Tape, x: View, thresholds: Thresholds, fill: float) -> View:
    if thresholds is None:
        return x
    real = tape.real(thresholds)
    filling = tape.sum(real.shape, Product(real, -fill), Product(tape.embed(fill)))
    return tape.sum(x.shape, Product(x, real), Product(filling))


def _saved_bits(tape: Tape, x: View) -> Buffer | None:
    return Buffer.new(tape.layer, "uint8", -(-x.size // 8)) if tape.learns(x) else None


def _kept(x: View, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
