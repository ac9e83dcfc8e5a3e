"""Mixed precision as one Optax transformation, and gradient accumulation around it.

`mixed_precision` chains the parts in `loss_scale.py`, `skipping.py` and `masters.py`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from nnjax.errors import require_integer
from nnjax.formats.encoded import as_float32
from nnjax.optim.loss_scale import dynamic_loss_scale, fixed_loss_scale
from nnjax.optim.masters import master_weights
from nnjax.optim.skipping import skip_nonfinite
from nnjax.optim.trees import arrays_of, map_weights, no_change
from nnjax.patterns import PyTree


def mixed_precision(
    optimizer: optax.GradientTransformation,
    *,
    loss_scale: float | optax.GradientTransformation | None = None,
    micro_batches: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """Train weights of any storage type with `optimizer`, which sees only float32.

    Each step adapts the loss scale, is skipped if a gradient overflowed, moves the float32
    masters and rounds them into the weights.

    Args:
        optimizer: Any Optax transformation. Clipping and decay belong inside it.
        loss_scale: A fixed number, or a `dynamic_loss_scale(...)`, which is the default.
        micro_batches: How many calls of `update` make one step.

    >>> import jax.numpy as jnp
    >>> from nnjax.optim import scaled_value_and_grad
    >>> params = {"w": jnp.ones(2, jnp.float16)}
    >>> tx = mixed_precision(optax.sgd(0.25))
    >>> opt_state = tx.init(params)
    >>> loss_fn = lambda params: params["w"].astype(jnp.float32).mean()
    >>> loss, grads = scaled_value_and_grad(loss_fn, opt_state)(params)
    >>> updates, opt_state = tx.update(grads, opt_state, params)
    >>> optax.apply_updates(params, updates)
    {'w': Array([0.875, 0.875], dtype=float16)}
    """
    if loss_scale is None:
        loss_scale = dynamic_loss_scale()
    elif not isinstance(loss_scale, optax.GradientTransformation):
        loss_scale = fixed_loss_scale(loss_scale)
    step = optax.chain(loss_scale, skip_nonfinite(master_weights(optimizer)))
    return step if micro_batches == 1 else accumulate(step, micro_batches)


class AccumulationState(NamedTuple):
    micro_batch: jax.Array
    accumulated: PyTree
    accumulated_value: jax.Array
    inner: optax.OptState


def accumulate(
    optimizer: optax.GradientTransformation, micro_batches: int
) -> optax.GradientTransformationExtraArgs:
    """Sum gradients in float32, and give `optimizer` their mean on every `micro_batches`-th call.

    The other calls change nothing. A loss passed as `value=` is averaged too. Unlike in
    `optax.MultiSteps`, an infinite gradient spoils only its own step.
    """
    require_integer("micro_batches", micro_batches)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> AccumulationState:
        zeros = map_weights(lambda weight: jnp.zeros_like(as_float32(weight)), arrays_of(params))
        return AccumulationState(
            jnp.zeros((), jnp.int32), zeros, jnp.zeros((), jnp.float32), inner.init(params)
        )

    def update(
        grads: PyTree, state: AccumulationState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AccumulationState]:
        total = jax.tree.map(lambda t, g: t + as_float32(g), state.accumulated, grads)
        seen = state.micro_batch + 1
        value = state.accumulated_value + jnp.asarray(extra.get("value", 0), jnp.float32)
        if "value" in extra:
            extra["value"] = value / micro_batches

        def step() -> tuple[PyTree, AccumulationState]:
            mean = jax.tree.map(lambda t: t / micro_batches, total)
            updates, stepped = inner.update(mean, state.inner, params, **extra)
            empty = jax.tree.map(jnp.zeros_like, total)
            return updates, AccumulationState(
                jnp.zeros_like(seen), empty, jnp.zeros_like(value), stepped
            )

        def wait() -> tuple[PyTree, AccumulationState]:
            updates, stepped = jax.eval_shape(step)
            # Moments that began in a weight's type may be float32 after a step.
            kept = jax.tree.map(
                lambda old, new: jnp.asarray(old, new.dtype), state.inner, stepped.inner
            )
            return jax.tree.map(no_change, updates), AccumulationState(seen, total, value, kept)

        return lax.cond(seen == micro_batches, step, wait)

    return optax.GradientTransformationExtraArgs(init, update)
