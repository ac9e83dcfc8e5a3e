"""Recognising an activation by its values, however it is written."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.flax.converter.steps import Step, affine
from nnjax.interop.flax.converter.terms import Term
from nnjax.ops.activations import ACTIVATIONS

_VALUE_BY_VALUE = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "sin", "cos", "tan"),
    *("integer_pow", "pow", "square", "sqrt", "rsqrt", "lt", "le", "gt", "ge", "eq", "ne"),
    *("and", "or", "not", "convert_element_type", "copy"),
}
_LONGEST_FORMULA = 16
_MAGNITUDES = np.concatenate([np.linspace(0, 16, 1025), np.geomspace(1e-12, 1e12, 241)])
_PROBE = np.concatenate([[-1], -_MAGNITUDES, _MAGNITUDES]).astype(np.float32)


def as_activation(term: Term) -> Step | None:
    """The longest formula that ends in `term` and is an activation of one earlier term."""
    for x in reversed(_arguments(term, _LONGEST_FORMULA, {})):
        if not x.dtype == term.dtype == np.float32:
            continue
        y = np.asarray(_evaluated(term, {x: _PROBE}))
        if name := _matching(y):
            return Step(nn.Activation(name), [x])
        slope = -y[0]
        is_slope = np.isfinite(slope) and slope != 1
        if is_slope and _agree(y, np.where(_PROBE > 0, _PROBE, slope * _PROBE)):
            return _leaky(x, slope)
    return None


def name_of(function: Callable[..., Any]) -> str:
    if name := _matching(np.asarray(function(jnp.asarray(_PROBE)))):
        return name
    raise NnjaxError(f"nnjax lacks its activation {getattr(function, '__name__', function)}")


def _matching(y: np.ndarray) -> str | None:
    return next((name for name, values in _known().items() if _agree(y, values)), None)


def _arguments(term: Term, depth: int, seen: dict[Term, list[Term]]) -> list[Term]:
    """The terms of each of which alone this one is a function, value by value. Nearest first."""
    is_formula = term.operation in _VALUE_BY_VALUE and all(
        x.shape == term.shape if isinstance(x, Term) else _is_number(x, term) for x in term.operands
    )
    if not is_formula or not depth:
        return []
    if term not in seen:
        first, *others = ([x, *_arguments(x, depth - 1, seen)] for x in term.sources)
        seen[term] = [x for x in first if all(x in other for other in others)]
    return seen[term]


def _is_number(constant: Any, term: Term) -> bool:
    """A bias that is still all zeros, or a scale of ones, is a weight nonetheless."""
    values = np.asarray(constant)
    may_be_weight = values.ndim > 0 and term.operation in ("add", "mul")
    return not may_be_weight and bool((values == values.flat[0]).all())


def _evaluated(operand: Any, values: dict[Term, Any]) -> Any:
    if not isinstance(operand, Term):
        return np.full(_PROBE.shape, np.asarray(operand).flat[0])
    if operand not in values and operand.primitive:
        operands = (_evaluated(x, values) for x in operand.operands)
        values[operand] = operand.primitive.bind(*operands, **operand.settings)
    return values[operand]


@functools.cache
def _known() -> dict[str, np.ndarray]:
    names = [name for name in ACTIVATIONS if name not in ("none", "softmax")]
    values = jax.jit(lambda x: [ACTIVATIONS[name](x) for name in names])(_PROBE)
    return dict(zip(names, map(np.asarray, values), strict=True))


def _agree(found: np.ndarray, known: np.ndarray) -> bool:
    """Nothing is forgiven at zero, where an epsilon would be lost."""
    rounding = 1e-6 * np.minimum(np.abs(_PROBE), 16)
    with np.errstate(all="ignore"):
        return bool(np.isclose(found, known, rtol=1e-5, atol=rounding, equal_nan=True).all())


def _leaky(x: Term, slope: np.float32) -> Step:
    """nnjax's own has one slope."""
    zeros, rectified = np.zeros(x.shape[-1], np.float32), Step(nn.Activation("relu"), [x])
    return Step(
        nn.Add(), [affine(x, zeros + slope, zeros), affine(rectified, zeros + 1 - slope, zeros)]
    )
