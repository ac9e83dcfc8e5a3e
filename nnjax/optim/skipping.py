"""Skipping steps whose gradients are not finite."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnjax.errors import NonFiniteError
from nnjax.optim.guarding import guarded
from nnjax.optim.trees import all_true, find_states, finite_leaves, map_weights, no_change
from nnjax.patterns import PyTree, named_leaves

# A dynamic scale falls from its largest value to its smallest in 38 steps.
PATIENCE = 50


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
        finite = map_weights(lambda _: jnp.array(True), params)
        return SkipState(
            jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), finite, inner.init(params)
        )

    def update(
        grads: PyTree, state: SkipState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, SkipState]:
        finite = finite_leaves(grads)
        clean = all_true(finite)
        updates, stepped = guarded(
            lambda: inner.update(grads, state.inner, params, **extra), state.inner, clean
        )
        return jax.tree.map(lambda u: jnp.where(clean, u, no_change(u)), updates), SkipState(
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
        if state.skipped_in_a_row < PATIENCE:
            continue
        name = next(name for name, finite in named_leaves(state.finite).items() if not finite)
        raise NonFiniteError(
            f"the gradient of {name or 'the weight'} is not finite, and {state.skipped_in_a_row} "
            "steps in a row were skipped. Standardise the inputs, lower the learning rate, or use "
            "bfloat16."
        )
