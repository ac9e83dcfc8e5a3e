"""Counting the arithmetic in a function's products, from its trace."""

import math
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

_PRODUCTS = ("dot_general", "fully_connected", "convolution", "integer_fully", "integer_sums")


def operations(function: Any, *shapes: Any) -> int:
    """The multiplications and additions in those of a function's products whose result is used."""
    jaxpr = jax.make_jaxpr(function)(*shapes).jaxpr
    return _count(jaxpr, [True] * len(jaxpr.outvars))[0]


def _count(jaxpr: Any, wanted: list[bool]) -> tuple[int, list[bool]]:
    """The operations behind the `wanted` outputs, and which inputs those need."""

    def variables(atoms: Any, flags: Any) -> set[Any]:
        return {
            a for a, used in zip(atoms, flags, strict=True) if used and not isinstance(a, Literal)
        }

    total, live = 0, variables(jaxpr.outvars, wanted)
    for equation in reversed(jaxpr.eqns):
        used, needed = [v in live for v in equation.outvars], [True] * len(equation.invars)
        if not any(used):
            continue
        inner = list(jaxprs_in_params(equation.params))
        is_loop = equation.primitive.name in ("scan", "while")
        for body in inner:
            is_call = len(inner) == 1 and not is_loop and len(body.invars) == len(needed)
            count, takes = _count(body, used if is_call else [True] * len(body.outvars))
            total += count * (equation.params.get("length", 1) if is_loop else 1)
            needed = takes if is_call else needed
        total += 2 * _products(equation)
        live |= variables(equation.invars, needed)
    return total, [variable in live for variable in jaxpr.invars]


def _products(equation: Any) -> int:
    name = equation.primitive.name
    if not name.startswith(_PRODUCTS):
        return 0
    (x, other, *_), result = (v.aval for v in equation.invars), equation.outvars[0].aval
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return result.size * math.prod(x.shape[axis] for axis in contracted)
    if name in ("convolution_kernel_gradient", "fully_connected_weight_gradients"):
        return result.size * math.prod(other.shape[:-1])
    return result.size * (math.prod(other.shape[:-1]) if name.startswith("conv") else x.shape[-1])
