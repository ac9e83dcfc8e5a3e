"""From terms to steps, by a rule for each operation."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.flax.converter import arithmetic, moves, selections, windows
from nnjax.interop.flax.converter.activations import as_activation
from nnjax.interop.flax.converter.steps import Step
from nnjax.interop.flax.converter.terms import MARK, Term

# A rule gives a step whose inputs are terms or further steps; or a term, for one that it equals.
_RULES: dict[str, Callable[[Term], Any]] = {
    MARK.name: lambda term: term.settings["rule"](*term.operands),
    "dot_general": arithmetic.product,
    "conv_general_dilated": windows.convolution,
    "reduce_window_max": windows.max_pool,
    "reduce_window_min": windows.min_pool,
    "reduce_window_sum": windows.window_sum,
    "pad": windows.pad,
    "stop_gradient": lambda term: Step(nn.StopGradient(), term.sources),
    "convert_element_type": moves.cast,
    "transpose": moves.transpose,
    "broadcast_in_dim": moves.broadcast,
    **dict.fromkeys(arithmetic.BINARY, arithmetic.binary),
    **dict.fromkeys(["max", "min"], arithmetic.extreme),
    **dict.fromkeys(arithmetic.EXPONENTS, arithmetic.power),
    **dict.fromkeys(["reduce_sum", "reduce_max", "reduce_min"], arithmetic.reduce),
    **dict.fromkeys(["reshape", "squeeze"], moves.reshape),
    **dict.fromkeys(["concatenate", "stack"], moves.concatenate),
    **dict.fromkeys(["slice", "dynamic_slice", "split", "rev", "gather"], selections.selection),
    **dict.fromkeys(["copy", "name", "sharding_constraint"], moves.unchanged),
}


def steps_for(
    terms: Sequence[Term], inputs: Mapping[Term, str], outputs: Sequence[Term], pins: bool
) -> tuple[list[Step], list[Any]]:
    """The steps that the outputs need, in running order, and the outputs among them.

    With `pins`, each input first passes a layer that refuses any other shape.
    """
    plans, steps = _plans(terms, outputs, batch=next(iter(inputs)).shape[0]), []
    placed: dict[Any, Any] = dict(inputs.items())

    def place(plan: Any, module: str) -> Any:
        if plan not in placed:
            plan.inputs, plan.module = [place(source, module) for source in plan.inputs], module
            steps.append(placed.setdefault(plan, plan))
        return placed[plan]

    for term in inputs:
        if pins and any(term in _terms_in(plan) for plan in plans.values()):
            placed[term] = place(Step(nn.Reshape(term.shape[1:]), [term]), "")
    for term in terms:
        if term in plans:
            placed[term] = place(plans[term], term.origin.module)
    if not steps:
        return steps, [place(Step(nn.Activation("none"), [term]), "") for term in outputs]
    return steps, [placed[term] for term in outputs]


def _plans(terms: Sequence[Term], outputs: Sequence[Term], batch: int) -> dict[Term, Any]:
    """From the outputs back, so that a rule can stand for several terms."""
    plans, needed, refused = {}, set(outputs), []
    for term in reversed(terms):
        if term not in needed:
            continue
        needs = term.sources
        # Where the batch axis is lost already, only the operation that lost it is to blame.
        if all(x.shape[:1] == (batch,) for x in needs):
            try:
                plans[term] = _plan(term)
                needs = list(_terms_in(plans[term]))
            except NnjaxError as error:
                refused.append((term, str(error)))
        needed.update(needs)
    if refused:
        raise NnjaxError(_refusal(refused[::-1]))
    return plans


def _plan(term: Term) -> Any:
    if step := as_activation(term):
        return step
    if term.operation not in _RULES:
        raise NnjaxError("")
    return _RULES[term.operation](term)


def _terms_in(plan: Any) -> Iterator[Term]:
    if isinstance(plan, Term):
        yield plan
    else:
        for source in plan.inputs:
            yield from _terms_in(source)


def _refusal(refused: Sequence[tuple[Term, str]]) -> str:
    modules: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for term, reason in refused:
        name = term.origin.function or term.operation
        said = f"{name} ({reason.rstrip('.')})" if reason else name
        modules[term.origin.module or "__call__"].setdefault(name, said)
    lines = "".join(f"  {path}: {', '.join(own.values())}\n" for path, own in modules.items())
    return (
        f"no layer of nnjax stands for these operations:\n{lines}"
        "Replace them, or do them outside the module. As it is, it can still be trained."
    )
