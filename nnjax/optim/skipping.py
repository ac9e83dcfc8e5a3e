"""Skipping steps whose gradients are not finite."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnjax.errors import NonFiniteError
from nnjax.jax_internals import Literal, eval_equation
from nnjax.optim.trees import Finiteness, arrays_of, find_states, map_weights, no_change, where
from nnjax.patterns import PyTree, named_leaves

# A dynamic scale falls from its largest value to its smallest in 38 steps.
MAX_SKIPPED_STEPS = 50


class SkipState(NamedTuple):
    skipped_steps: jax.Array
    skipped_in_a_row: jax.Array
    finite: PyTree
    inner: optax.OptState


def skip_nonfinite(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Leave weights and `optimizer`'s state as they are when a gradient holds inf or NaN.

    Unlike `optax.apply_if_finite`, it never gives in and applies such a step. The state counts
    them in `skipped_steps`; `raise_if_stuck` stops a run that does nothing else.
    """
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> SkipState:
        finite = map_weights(lambda _: jnp.array(True), arrays_of(params))
        return SkipState(
            jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), finite, inner.init(params)
        )

    def update(
        grads: PyTree, state: SkipState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, SkipState]:
        finite, clean = extra.pop("finiteness", None) or Finiteness.of(grads)
        updates, stepped = _step_if(
            lambda: inner.update(grads, state.inner, params, **extra), state.inner, clean
        )
        return jax.tree.map(lambda u: where(clean, u, no_change(u)), updates), SkipState(
            skipped_steps=state.skipped_steps + (~clean).astype(jnp.int32),
            skipped_in_a_row=jnp.where(clean, 0, state.skipped_in_a_row + 1),
            finite=finite,
            inner=stepped,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def raise_if_stuck(opt_state: PyTree) -> None:
    """Raise `NonFiniteError`, naming a gradient, once 50 steps in a row have been skipped.

    Compiled code cannot raise, so call this from your loop now and then. It waits for the device.
    """
    for state in find_states(opt_state, SkipState):
        if state.skipped_in_a_row < MAX_SKIPPED_STEPS:
            continue
        name = next(name for name, finite in named_leaves(state.finite).items() if not finite)
        raise NonFiniteError(
            f"the gradient of {name or 'the weight'} is not finite, and {state.skipped_in_a_row} "
            "steps in a row were skipped. Standardise the inputs, lower the learning rate, or use "
            "bfloat16."
        )


def _step_if(
    step: Callable[[], tuple[PyTree, PyTree]], old: PyTree, condition: jax.Array
) -> tuple[PyTree, PyTree]:
    """Return the (updates, state) of `step()`, but keep the `old` state unless `condition`.

    The caller must discard the updates of a skipped step. `lax.cond` would copy the optimiser's
    state. So would choosing between old and new state afterwards, since the updates then read an
    old moment while the choice overwrites it. Here each part of the state is chosen as soon as it
    is computed, and what follows reads the choice, so XLA still updates in place.
    """
    if not isinstance(condition, jax.core.Tracer):
        updates, new = step()
        return updates, jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)

    traced, (updates, new) = jax.make_jaxpr(step, return_shape=True)()
    jaxpr, first = traced.jaxpr, len(jax.tree.leaves(updates))
    olds = jax.tree.leaves(jax.tree.map(lambda _, leaf: leaf, new, old))
    slots = list(zip(jaxpr.outvars[first:], olds, strict=True))
    values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    slot_of = {atom: i for i, (atom, _) in enumerate(slots) if not isinstance(atom, Literal)}
    chosen = {}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def choose(slot: int) -> jax.Array:
        if slot not in chosen:
            chosen[slot] = where(condition, read(slots[slot][0]), slots[slot][1])
        return chosen[slot]

    for equation in jaxpr.eqns:
        results = eval_equation(equation, [read(atom) for atom in equation.invars])
        for variable, result in zip(equation.outvars, results, strict=True):
            values[variable] = result
            # An old state of a wider type would change what the later equations were traced for.
            if variable in slot_of and choose(slot_of[variable]).dtype == result.dtype:
                values[variable] = choose(slot_of[variable])
    leaves = [*map(read, jaxpr.outvars[:first]), *map(choose, range(len(slots)))]
    return jax.tree.unflatten(jax.tree.structure((updates, new)), leaves)
