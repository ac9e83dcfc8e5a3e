"""Finding out what a user's function does along the axes that have padding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
from jax.extend import core

# The function is traced with this many steps, a size that no other axis is likely to have.
_STEPS = 8191
_USE_ALL_STEPS = ("reduce_", "arg", "dot_general", "sort", "rev", "top_k")
_USE_POSITIONS = ("cum", "slice", "dynamic_slice", "gather", "pad", "iota", "conv_", "scan")

Mixing = Literal["none", "positions", "all", "softmax"]


def step_mixing(function: Callable[..., Any], inputs: Any, axes: Sequence[int]) -> Mixing:
    """Whether a result depends on its step's position or neighbours, or on all steps at once."""

    def probe(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            [_STEPS if i in axes else n for i, n in enumerate(x.shape)], x.dtype
        )

    try:
        jaxpr = jax.make_jaxpr(function)(*jax.tree.map(probe, inputs)).jaxpr
    except Exception:  # it takes one length only, and so has no result for a sequence alone
        return "none"
    equations = list(_equations(jaxpr))
    along = [equation.primitive.name for equation in equations if _acts_along_steps(equation)]
    if any(name.startswith(_USE_ALL_STEPS) for name in along):
        return "softmax" if any(own.primitive.name == "exp" for own in equations) else "all"
    return "positions" if any(name.startswith(_USE_POSITIONS) for name in along) else "none"


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from _equations(inner)


def _acts_along_steps(equation: Any) -> bool:
    name, settings = equation.primitive.name, equation.params
    given, made = (
        [getattr(value.aval, "shape", ()) for value in values]
        for values in (equation.invars, equation.outvars)
    )
    if name == "scan":
        return settings["length"] == _STEPS
    if name == "iota":
        return made[0][settings["dimension"]] == _STEPS
    if not given or not made or _STEPS not in given[0]:
        return False
    if name == "dot_general":
        listed = settings["dimension_numbers"][0][0]
    elif name in ("rev", "sort") or name.startswith("cum"):
        listed = jax.tree.leaves([settings.get(key) for key in ("axis", "dimension", "dimensions")])
    else:
        return name.startswith("conv_") or made[0].count(_STEPS) < given[0].count(_STEPS)
    return any(given[0][axis] == _STEPS for axis in listed)
