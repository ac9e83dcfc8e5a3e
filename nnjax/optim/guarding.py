"""A step that may be called off, arranged so that XLA still takes it in place.

A branch would copy the optimiser's state. So would choosing between old and new state afterwards:
the updates then read an old moment while the choice overwrites it. Here each part of the state is
chosen as soon as it is computed, and what follows reads the choice.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from nnjax.patterns import PyTree


def guarded(
    step: Callable[[], tuple[PyTree, PyTree]], old: PyTree, goes_ahead: jax.Array
) -> tuple[PyTree, PyTree]:
    """`step()` gives (updates, state). Called off, the state is `old` and the updates are void."""
    if not isinstance(goes_ahead, jax.core.Tracer):
        updates, new = step()
        return updates, jax.tree.map(lambda a, b: jnp.where(goes_ahead, a, b), new, old)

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
            chosen[slot] = jnp.where(goes_ahead, read(slots[slot][0]), slots[slot][1])
        return chosen[slot]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.primitive.get_bind_params(equation.params)
        with equation.ctx.manager:
            results = primitive.bind(*map(read, equation.invars), **params)
        results = results if primitive.multiple_results else [results]
        for variable, result in zip(equation.outvars, results, strict=True):
            values[variable] = result
            # An old state of a wider type would change what the later equations were traced for.
            if variable in slot_of and choose(slot_of[variable]).dtype == result.dtype:
                values[variable] = choose(slot_of[variable])
    leaves = [*map(read, jaxpr.outvars[:first]), *map(choose, range(len(slots)))]
    return jax.tree.unflatten(jax.tree.structure((updates, new)), leaves)
