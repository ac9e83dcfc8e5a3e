"""Identifying a function by the operations and constants of its trace."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.extend.linear_util import WrappedFun

from nnjax.data.devices import is_key

# Python computes `-rate` before the trace sees it. Folding makes a JAX scalar trace alike.
_FOLDED: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "convert_element_type": np.asarray,
}
_LARGEST_TABLE = 64
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """What a function computes, in a form that is the same in every process.

    Attributes:
        digest: A hash of the operations and all constants. It depends on the versions of JAX and
            of the libraries that the function calls.
        numbers: The scalars and small tables among the constants, such as a learning rate.
        is_complete: False if the trace calls back into Python or closes over a traced value.
            The digest covers neither.
    """

    digest: str
    numbers: frozenset[str]
    is_complete: bool

    @classmethod
    def of(cls, function: Callable[..., Any], *shapes: Any) -> Self:
        # JAX caches traces by function, and a user's may read a global that has changed since.
        traced = jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes)
        reader, digest = _Reader(), hashlib.sha256()
        for line in reader.lines(traced.jaxpr, traced.consts):
            digest.update(line.encode() + b"\n")
        return cls(digest.hexdigest(), frozenset(reader.numbers), reader.is_complete)


def _dtype(atom: Any) -> Any:
    return atom.aval.dtype


class _Reader:
    """Spells out a jaxpr. Its own printed form leaves out the values of arrays."""

    def __init__(self) -> None:
        self.numbers: set[str] = set()
        self.is_complete = True

    def lines(self, jaxpr: Jaxpr, consts: Sequence[Any] = ()) -> Iterator[str]:
        # Each variable is a constant's value, or a name.
        values: dict[Any, Any] = dict(zip(jaxpr.constvars, map(self._value, consts), strict=False))
        inputs = [v for v in (*jaxpr.constvars, *jaxpr.invars) if v not in values]
        values |= {variable: f"input {i}" for i, variable in enumerate(inputs)}

        def read(atom: Any) -> Any:
            if not isinstance(atom, Literal):
                return values[atom]
            return self._value(atom.val, None if is_key(atom.val) else _dtype(atom))

        count = 0
        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, [read(atom) for atom in equation.invars]
            if name in _FOLDED and all(isinstance(x, np.ndarray) and not x.ndim for x in operands):
                (result,) = equation.outvars
                with np.errstate(all="ignore"):
                    values[result] = np.asarray(_FOLDED[name](*operands)).astype(_dtype(result))
                continue
            self.is_complete &= "callback" not in name
            yield " ".join([name, *map(self._text, operands)])
            for key, setting in sorted(equation.params.items()):
                yield key
                yield from self._setting(setting)
            count += 1
            values |= {result: f"{count}.{i}" for i, result in enumerate(equation.outvars)}
        yield " ".join(["return", *(self._text(read(atom)) for atom in jaxpr.outvars)])

    def _setting(self, setting: Any) -> Iterator[str]:
        if isinstance(setting, ClosedJaxpr):
            yield from self.lines(setting.jaxpr, setting.consts)
        elif isinstance(setting, Jaxpr):
            yield from self.lines(setting)
        elif isinstance(setting, tuple | list):
            for item in setting:
                yield from self._setting(item)
            yield "end"
        elif isinstance(setting, np.ndarray | jax.Array):
            yield self._text(self._value(setting))
        elif callable(setting) or isinstance(setting, WrappedFun):
            yield getattr(setting, "__name__", type(setting).__name__)
        else:
            yield _ADDRESS.sub("", repr(setting))

    def _value(self, constant: Any, dtype: Any = None) -> np.ndarray | str:
        if isinstance(constant, jax.core.Tracer):
            self.is_complete = False
            return "traced"
        with jax.ensure_compile_time_eval():
            return np.asarray(
                jax.random.key_data(constant) if is_key(constant) else constant, dtype
            )

    def _text(self, value: np.ndarray | str) -> str:
        if isinstance(value, str):
            return value
        if value.size <= _LARGEST_TABLE and value.dtype.kind in "if":
            self.numbers.update(map(str, value.flat))
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
