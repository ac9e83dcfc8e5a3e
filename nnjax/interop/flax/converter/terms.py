"""A traced function as a graph of terms. All that does not depend on its inputs is worked out."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

# Gives its first operand. Its term has only the others, and a `rule` that makes a step of them.
MARK = core.Primitive("nnjax_mark")
MARK.def_abstract_eval(lambda y, *_, **__: y)
mlir.register_lowering(MARK, lambda _, y, *__, **___: [y])
# Under `vmap` the rule would not hold, and the operations speak for themselves.
batching.primitive_batchers[MARK] = lambda arrays, axes, **_: (arrays[0], axes[0])

# The parameter that holds the body of each kind of call.
_BODIES = {
    **dict.fromkeys(["jit", "checkpoint", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
}
_MOST_LAYERS = 256


class Origin(NamedTuple):
    """The path of the module that made a term, and the function of JAX's that it was calling."""

    module: str = ""
    function: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """One result of an operation. Its operands are terms or arrays; an input has no operation."""

    shape: tuple[int, ...]
    dtype: Any
    primitive: core.Primitive | None = None
    operands: tuple[Any, ...] = dataclasses.field(default=(), repr=False)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    position: int = 0
    origin: Origin = Origin()  # noqa: RUF009

    @property
    def operation(self) -> str:
        return self.primitive.name if self.primitive else "input"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def sources(self) -> list["Term"]:
        return [operand for operand in self.operands if isinstance(operand, Term)]


def is_made_by(operand: Any, *operations: str) -> bool:
    return isinstance(operand, Term) and operand.operation in operations


def within_module(path: str) -> Any:
    """A context in which what is traced has this module as its origin."""
    return jax.named_scope(f"<{path}>")


def terms_of(jaxpr: Any, arguments: Sequence[Any]) -> tuple[list[Term], list[Any]]:
    """Each term after its operands, and the outputs. An argument is a term or an array."""
    terms: list[Term] = []
    return terms, _run(terms, Origin(), jaxpr, arguments)


def _run(terms: list[Term], around: Origin, body: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(body, "jaxpr", body)
    values = dict(zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True))
    values |= zip(jaxpr.invars, arguments, strict=True)

    def read(name: Any) -> Any:
        is_literal = isinstance(name, core.Literal)
        return np.asarray(name.val, name.aval.dtype) if is_literal else values[name]

    for equation in jaxpr.eqns:
        operands = tuple(map(read, equation.invars))
        results = _results(terms, _origin(equation, around), equation, operands)
        values |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _results(terms: list[Term], origin: Origin, equation: Any, operands: Any) -> list[Any]:
    primitive, settings = equation.primitive, equation.params
    run = functools.partial(_run, terms, origin)
    if primitive.name in _BODIES:
        return run(settings[_BODIES[primitive.name]], operands)
    if primitive is MARK:
        y, *operands = operands
        if not isinstance(y, Term):
            return [y]
    elif not any(isinstance(operand, Term) for operand in operands):
        if primitive.name == "stop_gradient":  # noted, since its operand may be a weight
            terms.append(Term((), None, primitive, tuple(operands)))
        return jax.tree.leaves(primitive.bind(*operands, **settings))
    results = [
        Term(v.aval.shape, v.aval.dtype, primitive, tuple(operands), settings, i, origin)
        for i, v in enumerate(equation.outvars)
    ]
    carry = _unrolled(run, settings, operands, results) if primitive.name == "scan" else []
    terms += results[len(carry) :]
    return [*carry, *results[len(carry) :]]


def _unrolled(
    run: Callable[..., list[Any]], settings: Any, operands: Any, results: Sequence[Term]
) -> list[Any]:
    """The last carry of a scan over layers. One over steps of the input gives nothing.

    Versions of JAX count the operands differently, but all stack along one more axis.
    """
    body, length = settings["jaxpr"], settings["length"]
    whole = sum(x.ndim == v.ndim for x, v in zip(operands, body.in_avals, strict=True))
    carried = sum(y.ndim == v.ndim for y, v in zip(results, body.out_avals, strict=True))
    fixed, stacked = operands[: whole - carried], operands[whole:]
    carry = operands[whole - carried : whole]
    if length > _MOST_LAYERS or any(isinstance(x, Term) for x in stacked):
        return []
    for i in range(length)[:: -1 if settings["reverse"] else 1]:
        carry = run(body, [*fixed, *carry, *(x[i] for x in stacked)])[:carried]
    return list(carry)


def _origin(equation: Any, around: Origin) -> Origin:
    modules = re.findall(r"<(.*?)>", str(equation.source_info.name_stack))
    origin = Origin(modules[-1]) if modules else around
    if equation.primitive is MARK:
        return origin._replace(function=equation.params["name"])
    called = equation.params["name"].lstrip("_") if equation.primitive.name == "jit" else ""
    is_known = called in dir(jax.nn) or called in dir(jnp)
    return origin._replace(function=called) if is_known and not origin.function else origin
