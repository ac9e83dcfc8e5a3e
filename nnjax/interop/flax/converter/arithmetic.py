"""Products, reductions, and arithmetic between terms or with a constant."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import is_float
from nnjax.interop.flax.converter.moves import (
    only_source,
    permuted,
    require_within_example,
    reshaped,
)
from nnjax.interop.flax.converter.steps import Step, affine
from nnjax.interop.flax.converter.terms import Term, is_made_by
from nnjax.interop.flax.converter.windows import average_pool

BINARY = {"add": nn.Add, "sub": nn.Subtract, "mul": nn.Multiply, "div": nn.Divide}
EXPONENTS = {"square": 2, "rsqrt": -0.5, "integer_pow": None, "pow": None}


def product(term: Term) -> Any:
    (a, b), ((a_inner, b_inner), (a_batch, b_batch)) = (
        term.operands,
        term.settings["dimension_numbers"],
    )
    require_within_example(isinstance(a, Term))
    a_free, b_free = _others(a, *a_inner, *a_batch), _others(b, *b_inner, *b_batch)
    if isinstance(b, Term):
        require_within_example(bool(a_batch))
        each = [[axis] for axis in a_batch], [[axis] for axis in b_batch]
        left, shape = _grouped(a, *each[0], a_free, a_inner)
        right, (*_, columns) = _grouped(b, *each[1], b_inner, b_free)
        return reshaped(Step(nn.MatMul(), [left, right]), (*shape[:-1], columns), term.shape)
    if a_batch or not a_free:
        raise NnjaxError("its weight differs along an axis of the input")
    x, shape = _grouped(a, *([axis] for axis in a_free), a_inner)
    weight = np.asarray(b).transpose(*b_inner, *b_free).reshape(shape[-1], -1)
    step = Step(nn.FullyConnected(weight.shape[1], use_bias=False), [x], {"weight": weight})
    return reshaped(step, (*shape[:-1], weight.shape[1]), term.shape)


def binary(term: Term) -> Any:
    a, b = term.operands
    if not is_float(term.dtype):
        raise NnjaxError("layers do no arithmetic on integers")
    if term.operation == "div" and (whole := _quotient(a, b)):
        return whole
    if isinstance(a, Term) and isinstance(b, Term):
        return Step(BINARY[term.operation](), [a, b])
    x, constant = (a, np.asarray(b)) if isinstance(a, Term) else (b, np.asarray(a))
    if x.shape != term.shape:
        raise NnjaxError("its constant has longer axes than the input")
    match term.operation:
        case "add":
            return _with_constants(x, x.shape, 1, constant)
        case "mul":
            return _with_constants(x, x.shape, constant, 0)
        case "sub":
            return _with_constants(x, x.shape, *((1, -constant) if x is a else (-1, constant)))
    if x is b:
        return _with_constants(Step(nn.Power(-1), [x]), x.shape, constant, 0)
    with np.errstate(divide="ignore"):
        return _with_constants(x, x.shape, 1 / constant, 0)


def extreme(term: Term) -> Step:
    """`max(x, other)` is `x + relu(other - x)`, and `min(x, other)` is `x - relu(x - other)`."""
    x, other = sorted(term.operands, key=lambda operand: not isinstance(operand, Term))
    if x.shape != term.shape or not is_float(term.dtype):
        raise NnjaxError("of integers, or with an operand that has longer axes")
    sign = 1 if term.operation == "max" else -1
    if isinstance(other, Term):
        gap = Step(nn.Subtract(), [other, x][::sign])
    else:
        gap = _with_constants(x, x.shape, -sign, sign * np.asarray(other))
    return Step(nn.Add() if sign > 0 else nn.Subtract(), [x, Step(nn.Activation("relu"), [gap])])


def power(term: Term) -> Step:
    x, exponent = only_source(term), EXPONENTS[term.operation] or term.settings.get("y")
    exponents = np.unique(term.operands[1] if exponent is None else exponent)
    if len(exponents) > 1:
        raise NnjaxError("it has several exponents")
    return Step(nn.Power(exponents.item()), [x])


def reduce(term: Term) -> Any:
    return _reduced(term.operation.removeprefix("reduce_"), term, keeps=False)


def _reduced(operation: str, term: Term, keeps: bool) -> Any:
    (x,), axes = term.operands, tuple(term.settings["axes"])
    require_within_example(0 not in axes)
    return Step(nn.Reduce(operation, axes=axes, keep_axes=keeps), [x]) if axes else x


def _quotient(a: Any, b: Any) -> Any:
    """The mean, average pool or softmax that a division completes, if any."""
    if isinstance(b, Term):
        sums = _kept_sum(b)
        if is_made_by(a, "exp") and sums and sums.operands[0] is a:
            return _softmax(a.operands[0], tuple(sums.settings["axes"]))
        return None
    if is_made_by(a, "reduce_window_sum"):
        return average_pool(a, np.asarray(b))
    sums = a if is_made_by(a, "reduce_sum") else _kept_sum(a)
    if sums and np.all(np.asarray(b) == math.prod(sums.operands[0].shape) / math.prod(sums.shape)):
        return _reduced("mean", sums, keeps=sums is not a)
    return None


def _kept_sum(term: Term) -> Term | None:
    """The sum whose axes `term` puts back, with size 1."""
    if not is_made_by(term, "broadcast_in_dim", "reshape"):
        return None
    if not is_made_by(sums := term.operands[0], "reduce_sum"):
        return None
    sizes = enumerate(sums.operands[0].shape)
    kept = tuple(1 if axis in sums.settings["axes"] else n for axis, n in sizes)
    return sums if term.shape == kept else None


def _softmax(x: Term, axes: tuple[int, ...]) -> Any:
    if len(axes) > 1:
        return None
    if is_made_by(x, "sub") and isinstance(logits := x.operands[0], Term):
        # What is the same all along the axis, such as the maximum, cancels out.
        shift = x.operands[1].shape
        x = logits if logits.shape == x.shape and shift[axes[0] : axes[0] + 1] == (1,) else x
    order = [*_others(x, *axes), *axes]
    step = Step(nn.Activation("softmax"), [permuted(x, order)])
    return permuted(step, np.argsort(order).tolist())


def _with_constants(x: Any, shape: tuple[int, ...], scale: Any, bias: Any) -> Any:
    """`x * scale + bias`. The axes that either varies along are joined, as features."""
    both = [np.broadcast_to(np.asarray(c, np.float32), shape) for c in (scale, bias)]
    first = 0
    while first < max(len(shape) - 1, 1) and all(map(_has_equal_rows, both)):
        both, first = [c[0] for c in both], first + 1
    if not first:
        raise NnjaxError("its constant differs between the rows of a batch, as noise does")
    joined = (*shape[:first], both[0].size)
    step = affine(reshaped(x, shape, joined), *(c.flatten() for c in both))
    return reshaped(step, joined, shape)


def _has_equal_rows(values: np.ndarray) -> bool:
    return np.array_equal(values, np.broadcast_to(values[:1], values.shape), equal_nan=True)


def _grouped(x: Term, *groups: Sequence[int]) -> tuple[Any, list[int]]:
    """`x` with each group of its axes joined into one, and its shape then."""
    order = [axis for group in groups for axis in group]
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return reshaped(permuted(x, order), [x.shape[axis] for axis in order], shape), shape


def _others(x: Any, *axes: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]
