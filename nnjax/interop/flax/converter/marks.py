"""Marking a traced result with the rule that converts it, whatever computed it."""

from collections.abc import Callable
from typing import Any

import jax

from nnjax.errors import NnjaxError
from nnjax.interop.flax.converter.steps import Step
from nnjax.interop.flax.converter.terms import MARK, Term
from nnjax.nn.layer import Layer, Params, State, renamed


def marked(y: Any, name: str, rule: Callable[..., Step], *arguments: Any) -> Any:
    """`rule(*arguments)` is called later, with a term or a constant for each array."""
    arrays, structure = jax.tree.flatten(arguments)

    def with_operands(*operands: Any) -> Step:
        return rule(*jax.tree.unflatten(structure, operands))

    return jax.tree.map(lambda y: MARK.bind(y, *arrays, name=name, rule=with_operands), y)


def with_twin(y: jax.Array, layer: Layer, params: Params, state: State, *inputs: Any) -> jax.Array:
    def rule(*arguments: Any) -> Step:
        return twin_step(layer, *arguments)

    return marked(y, type(layer).__name__, rule, params, state, *inputs)


def refused(y: Any, inputs: Any, name: str, reason: str) -> Any:
    """It is an error only if an output needs `y`."""

    def rule(_: Any) -> Step:
        raise NnjaxError(reason)

    return marked(y, name, rule, inputs)


def twin_step(layer: Layer, params: Params, state: State, *inputs: Any) -> Step:
    if any(isinstance(weight, Term) for weight in jax.tree.leaves((params, state))):
        raise NnjaxError("its weights depend on the input")
    if not all(isinstance(x, Term) for x in inputs):
        raise NnjaxError("one of its inputs is a constant")
    return Step(renamed(layer, None), list(inputs), params, state)
