"""Noticing that a user's own code gives probabilities to a loss that takes logits."""

from typing import Any

import jax
from jax.extend import core

from nnjax.errors import NnjaxError
from nnjax.nn.layer import Context
from nnjax.nn.model import Model, forward
from nnjax.train.objective import Objective, Term

_CALLS = ("jit", "checkpoint", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")
_PROBABILITIES = ("softmax", "logistic")
# Each passes on the values of its last operand.
_MOVES = (
    *("convert_element_type", "select_n"),
    *("broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"),
    *("reduce_max", "reduce_min"),
)


def require_logits(objective: Objective, model: Model) -> None:
    """Trace the network on the model's example, and look at the last step of each output."""

    if any(isinstance(term.loss, str) and term.built_in.activation for term in objective.terms):
        traced = jax.make_jaxpr(objective.example_outputs, return_shape=True)(model)
        require_traced_logits(objective, *traced)


def ends_linearly(model: Model, output: int | None) -> bool:
    """Whether the last operation of an output is that of a dense layer or a convolution."""

    def of(model: Model) -> Any:
        inputs = model.example.zeros()
        outputs, _ = forward(model.network, model.params, model.state, inputs, Context())
        return outputs if output is None else outputs[output]

    jaxpr = jax.make_jaxpr(of)(model).jaxpr
    return _last_step(jaxpr, jaxpr.outvars[0]) in ("add", "dot_general", "conv_general_dilated")


def require_traced_logits(objective: Objective, traced: Any, outputs: Any) -> None:
    """`outputs` has the structure of the first results of `traced`, a closed jaxpr."""
    arrays, structure = jax.tree.flatten(outputs)
    variables = jax.tree.unflatten(structure, traced.jaxpr.outvars[: len(arrays)])
    for term in objective.terms:
        if term.output is None:
            _require_logits(term, traced.jaxpr, variables)
        elif type(variables) is tuple and term.output < len(variables):
            _require_logits(term, traced.jaxpr, variables[term.output])


def _require_logits(term: Term, jaxpr: Any, output: Any) -> None:
    applied = isinstance(term.loss, str) and term.built_in.activation
    if applied and (last := _last_step(jaxpr, output)) in _PROBABILITIES:
        raise NnjaxError(
            f"{term.name} takes logits, but code of your own ends the network in probabilities "
            f"from {'sigmoid' if last == 'logistic' else last}. Remove that step. For a model that "
            f'gives probabilities, put nn.Activation("{applied}") last in an nn.Sequential.'
        )


def _last_step(jaxpr: Any, value: Any, through: tuple[str, ...] = ()) -> Any:
    """The name of the operation that computed it, or else the input that it is."""
    for equation in reversed(jaxpr.eqns):
        if not any(value is own for own in equation.outvars):
            continue
        name = equation.primitive.name
        if name in _MOVES + through:
            value = equation.invars[-1]
        elif name in _CALLS:
            body = next(core.jaxprs_in_params(equation.params))
            last = _last_step(body, body.outvars[equation.outvars.index(value)], through)
            if last not in body.invars:
                return last
            value = equation.invars[body.invars.index(last)]
        elif name == "div":
            return _quotient(jaxpr, *equation.invars)
        else:
            return name
    return value


def _quotient(jaxpr: Any, numerator: Any, divisor: Any) -> str:
    """A softmax or a sigmoid that is written out, a mean of either, or any other division."""
    above, below = _last_step(jaxpr, numerator), _last_step(jaxpr, divisor)
    if (above, below) == ("exp", "reduce_sum"):
        return "softmax"
    is_one = isinstance(numerator, core.Literal) and numerator.val == 1
    if is_one and below == "add" and _last_step(jaxpr, divisor, ("add",)) == "exp":
        return "logistic"
    summed = above == "reduce_sum" and _last_step(jaxpr, numerator, ("reduce_sum",))
    return summed if summed in _PROBABILITIES else "div"
