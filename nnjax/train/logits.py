"""Noticing that a user's own code gives probabilities to a loss that takes logits."""

from typing import Any

from jax.extend import core

from nnjax.errors import NnjaxError
from nnjax.train.objective import Term

_CALLS = ("jit", "checkpoint", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")
# Each passes on the values of its last operand.
_MOVES = (
    *("convert_element_type", "select_n"),
    *("broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"),
)


def require_logits(term: Term, jaxpr: Any, output: Any) -> None:
    """`output` is the variable of `jaxpr` that the term scores."""
    applied = isinstance(term.loss, str) and term.built_in.activation
    if applied and (last := _last_step(jaxpr, output)) in ("softmax", "logistic"):
        raise NnjaxError(
            f"{term.name} takes logits, but code of your own ends the network in probabilities "
            f"from {'sigmoid' if last == 'logistic' else last}. Remove that step. For a model that "
            f'gives probabilities, put nn.Activation("{applied}") last in an nn.Sequential.'
        )


def _last_step(jaxpr: Any, value: Any) -> Any:
    """The name of the operation that computed it, or else the input that it is."""
    for equation in reversed(jaxpr.eqns):
        if not any(value is own for own in equation.outvars):
            continue
        name = equation.primitive.name
        if name in _MOVES:
            value = equation.invars[-1]
        elif name in _CALLS:
            body = next(core.jaxprs_in_params(equation.params))
            last = _last_step(body, body.outvars[equation.outvars.index(value)])
            if last not in body.invars:
                return last
            value = equation.invars[body.invars.index(last)]
        elif name == "div":
            parts = [_last_step(jaxpr, operand) for operand in equation.invars]
            return "softmax" if parts == ["exp", "reduce_sum"] else name
        else:
            return name
    return value
