"""Recognising an activation by its values at many points, however its formula is written."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.builder import Builder
from nnjax.graph.ir import Tensor
from nnjax.interop.flax.shaping import as_tensor
from nnjax.interop.flax.tracing import Traced, TrainableArray
from nnjax.ops.activations import ACTIVATIONS, ROW_ACTIVATIONS

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "sin", "cos", "tan"),
    *("integer_pow", "pow", "square", "sqrt", "rsqrt", "lt", "le", "gt", "ge", "eq", "ne"),
    *("and", "or", "not", "convert_element_type", "copy"),
}
_LONGEST_FORMULA = 16
_MAGNITUDES = np.concatenate([np.linspace(0, 16, 1025), np.geomspace(1e-12, 1e12, 241)])
_PROBE = np.concatenate([[-1], -_MAGNITUDES, _MAGNITUDES]).astype(np.float32)
# The value of every weight while a formula is probed. A PReLU is a leaky ReLU with this slope.
_PROBE_WEIGHT = np.float32(0.37)


def convert_activation(builder: Builder, value: Traced) -> Tensor | None:
    """Add the longest formula that ends in `value` and is an activation, if there is one."""
    for x in reversed(_arguments(value, _LONGEST_FORMULA, {})):
        if not x.dtype == value.dtype == "float32":
            continue
        weights: list[TrainableArray] = []
        y = np.asarray(_evaluate(value, {x: _PROBE}, weights))
        if not weights and (name := _matching(y)):
            return builder.add(nn.Activation(name), [x], shape=x.shape)
        slope = _PROBE_WEIGHT if weights else -y[0]
        is_slope = len(weights) <= 1 and np.isfinite(slope) and slope != 1
        if is_slope and _agree(y, np.where(_PROBE > 0, _PROBE, slope * _PROBE)):
            return _leaky_relu(builder, x, weights[0] if weights else slope)
    return None


def activation_name(function: Callable[..., Any]) -> str:
    """nnjax's name for an activation function."""
    if name := _matching(np.asarray(function(jnp.asarray(_PROBE)))):
        return name
    raise NnjaxError(f"nnjax lacks its activation {getattr(function, '__name__', function)}")


def _matching(y: np.ndarray) -> str | None:
    return next((name for name, values in _known().items() if _agree(y, values)), None)


def _arguments(value: Traced, depth: int, seen: dict[Traced, list[Traced]]) -> list[Traced]:
    """Each earlier value of which alone `value` is an elementwise function, nearest first."""
    is_formula = value.operation in _ELEMENTWISE and all(
        x.shape == value.shape if isinstance(x, Traced) else _is_coefficient(x)
        for x in value.operands
    )
    if not is_formula or not depth:
        return []
    if value not in seen:
        first, *others = ([x, *_arguments(x, depth - 1, seen)] for x in value.inputs)
        seen[value] = [x for x in first if all(x in other for other in others)]
    return seen[value]


def _is_coefficient(constant: Any) -> bool:
    """Whether a constant can be part of an activation: it is a weight, or one number."""
    values = np.asarray(constant)
    return isinstance(constant, TrainableArray) or bool((values == values.flat[0]).all())


def _evaluate(operand: Any, known: dict[Traced, Any], weights: list[TrainableArray]) -> Any:
    """An operand's values, given the `known` ones. The weights that it uses are added to a list."""
    if isinstance(operand, TrainableArray):
        weights.append(operand)
        return np.full(_PROBE.shape, _PROBE_WEIGHT, operand.dtype)
    if not isinstance(operand, Traced):
        return np.full(_PROBE.shape, np.asarray(operand).flat[0])
    if operand not in known and operand.primitive:
        operands = (_evaluate(x, known, weights) for x in operand.operands)
        known[operand] = operand.primitive.bind(*operands, **operand.settings)
    return known[operand]


@functools.cache
def _known() -> dict[str, np.ndarray]:
    # A square is converted as the product or the power that it was written as.
    names = [name for name in ACTIVATIONS if name not in ("none", "square", *ROW_ACTIVATIONS)]
    values = jax.jit(lambda x: [ACTIVATIONS[name](x) for name in names])(_PROBE)
    return dict(zip(names, map(np.asarray, values), strict=True))


def _agree(found: np.ndarray, known: np.ndarray) -> bool:
    """Compare up to rounding. At zero there is no tolerance, or an epsilon would be lost."""
    rounding = 1e-6 * np.minimum(np.abs(_PROBE), 16)
    with np.errstate(all="ignore"):
        return bool(np.isclose(found, known, rtol=1e-5, atol=rounding, equal_nan=True).all())


def _leaky_relu(builder: Builder, x: Traced, slope: Any) -> Tensor:
    """Add `relu(x) + slope * (x - relu(x))`, since nnjax's own leaky ReLU has one fixed slope."""
    above = builder.add(nn.Activation("relu"), [x])
    below = builder.add(nn.Subtract(), [x, above])
    scaled = builder.add(nn.Multiply(), [below, as_tensor(builder, slope, below)])
    return builder.add(nn.Add(), [above, scaled])
