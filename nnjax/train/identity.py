"""Comparing optimisers by what they are made of.

Each call of `optax.adam(1e-3)` makes new closures, which `jax.jit` takes for a new program.
"""

import dataclasses
import functools
import types
from typing import Any, Self

import jax
import numpy as np
import optax

from nnjax.errors import NnjaxError

# Their functions depend on their closures alone. A user's may read a global that has changed.
_PURE_PACKAGES = ("optax", "nnjax")
_DEEPEST = 50


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Equal to another that is the same Optax code over equal settings."""

    transformation: optax.GradientTransformation = dataclasses.field(compare=False)
    parts: object = dataclasses.field(repr=False)

    @classmethod
    def of(cls, optimizer: Any) -> Self:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise NnjaxError(
                f"optimizer is {optimizer!r}. Give an Optax one, such as optax.adam(1e-3)."
            )
        return cls(optimizer, _parts(optimizer, ()))

    @property
    def numbers(self) -> list[str]:
        """Its plain settings, such as the learning rate, which another process can compare."""
        return sorted(part for part in jax.tree.leaves(self.parts) if isinstance(part, str))


@dataclasses.dataclass(frozen=True)
class _Itself:
    """Equal only for the very same object, which it keeps alive so that its id stays its own."""

    value: Any = dataclasses.field(compare=False)
    identity: int


def _parts(value: Any, within: tuple[int, ...]) -> object:
    def of_each(*items: Any) -> object:
        return type(value), tuple(_parts(item, (*within, id(value))) for item in items)

    if id(value) in within or len(within) > _DEEPEST:
        return _Itself(value, id(value))
    match value:
        case None | int() | float() | str():
            return type(value), repr(value)
        case np.ndarray() | np.generic() | jax.Array() if np.ndim(value) == 0 and _is_number(value):
            return type(value), jax.typeof(value), np.asarray(value).tobytes()
        case tuple() | list():
            return of_each(*value)
        case dict():
            return of_each(*value.items())
        case functools.partial():
            return of_each(value.func, value.args, value.keywords)
        case types.FunctionType() if _is_pure(value):
            return value.__code__, of_each(
                value.__defaults__, value.__kwdefaults__, *_closure(value)
            )
    return _Itself(value, id(value))


def _is_pure(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] in _PURE_PACKAGES


def _is_number(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, np.number) and not isinstance(array, jax.core.Tracer)


def _closure(function: types.FunctionType) -> list[Any]:
    unset = types.CellType()
    return [None if cell == unset else cell.cell_contents for cell in function.__closure__ or ()]
