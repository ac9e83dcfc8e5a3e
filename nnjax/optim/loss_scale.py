"""Loss scaling, which keeps small gradients from vanishing in float16."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnjax.errors import NnjaxError, require_integer
from nnjax.formats.encoded import Encoded, ProxiedWeight, as_float32
from nnjax.optim.trees import Finiteness, arrays_of, find_states, is_differentiable, map_weights
from nnjax.patterns import PyTree

INITIAL_LOSS_SCALE = 2.0**15
MIN_LOSS_SCALE = 2.0**-14
MAX_LOSS_SCALE = 2.0**24


class LossScaleState(NamedTuple):
    loss_scale: jax.Array
    steps_at_scale: jax.Array


def dynamic_loss_scale(
    initial: float = INITIAL_LOSS_SCALE, *, growth_interval: int = 200
) -> optax.GradientTransformationExtraArgs:
    """Keep a loss scale that halves on overflow and doubles after `growth_interval` clean steps.

    Gradients pass through as they are; `scaled_value_and_grad` is what applies the scale. It
    stays within 2^-14 and 2^24. If `update` is given the loss as `value=`, a step whose loss is
    itself not finite leaves the scale alone, since no scale would have saved it.
    """
    require_integer("growth_interval", growth_interval)

    def update(
        grads: PyTree, state: LossScaleState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, LossScaleState]:
        finite = (extra.get("finiteness") or Finiteness.of(grads)).all
        value = extra.get("value", 0.0)
        steps = state.steps_at_scale + 1
        grow, shrink = finite & (steps >= growth_interval), ~finite & jnp.isfinite(value)
        factor = jnp.where(grow, 2.0, jnp.where(shrink, 0.5, 1.0))
        scale = jnp.clip(state.loss_scale * factor, MIN_LOSS_SCALE, MAX_LOSS_SCALE)
        return grads, LossScaleState(scale, jnp.where(grow | shrink, 0, steps))

    return optax.GradientTransformationExtraArgs(_starting_at(initial), update)


def fixed_loss_scale(scale: float) -> optax.GradientTransformationExtraArgs:
    """Keep a loss scale that never changes, for `scaled_value_and_grad` to apply."""

    def update(grads: PyTree, state: LossScaleState, params: PyTree = None, **_: Any) -> Any:
        return grads, state

    return optax.GradientTransformationExtraArgs(_starting_at(scale), update)


def scaled_value_and_grad(
    loss_fn: Callable[..., Any], opt_state: PyTree, *, has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """Compute `jax.value_and_grad`, with the backward pass at the loss scale in `opt_state`.

    Loss and gradients come back unscaled and in float32, the gradients shaped like the masters:
    one array for each weight, encoded or not. Without a scale in `opt_state`, it is 1. Of several,
    as when groups of weights have their own optimisers, it is the smallest.

    Args:
        loss_fn: `loss_fn(params, *args)` gives a scalar, or (scalar, aux) with `has_aux`. Compute
            that scalar in float32: a float16 one overflows at scales above 2^15.
        opt_state: The state of any Optax transformation.
        has_aux: As in `jax.value_and_grad`.
    """
    if isinstance(opt_state, optax.GradientTransformation):
        raise NnjaxError("opt_state is the transformation itself. Pass its state: tx.init(params).")
    scales = [state.loss_scale for state in find_states(opt_state, LossScaleState)]
    scale = functools.reduce(jnp.minimum, scales) if scales else None

    def value_and_grad(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        def scaled(proxies: PyTree) -> tuple[jax.Array, Any]:
            result = loss_fn(map_weights(with_proxy, params, proxies), *args, **kwargs)
            if isinstance(result, tuple) != has_aux:
                raise NnjaxError("has_aux must be true just when loss_fn returns (loss, aux).")
            loss = as_float32(result[0] if has_aux else result)
            reported = (loss, result[1]) if has_aux else loss
            return loss if scale is None else loss * scale, reported

        # XLA would keep a quotient in memory, where it fuses a multiplication into its readers.
        factor = None if scale is None else 1 / scale

        def unscaled(grad: jax.Array) -> jax.Array:
            return as_float32(grad) if factor is None else as_float32(grad) * factor

        proxies = map_weights(gradient_proxy, arrays_of(params))
        grads, reported = jax.grad(scaled, has_aux=True)(proxies)
        return reported, jax.tree.map(unscaled, grads)

    return value_and_grad


def gradient_proxy(weight: Any) -> jax.Array:
    """Return the float array that is differentiated in a weight's place.

    That is the weight itself if it is a float array, and otherwise float32 zeros.
    """
    is_plain = not isinstance(weight, Encoded) and is_differentiable(weight)
    return weight if is_plain else jnp.zeros_like(as_float32(weight))


def with_proxy(weight: Any, proxy: jax.Array | None) -> Any:
    """Return a weight that computes as before, and passes its gradient straight to `proxy`."""
    if proxy is None:
        return weight
    if isinstance(weight, Encoded):
        return ProxiedWeight(weight, proxy)
    return proxy if is_differentiable(weight) else weight


def require_loss_scale(scale: Any) -> None:
    is_number = hasattr(scale, "__float__") and not isinstance(scale, bool)
    if not is_number or not MIN_LOSS_SCALE <= float(scale) <= MAX_LOSS_SCALE:
        raise NnjaxError(f"the loss scale must be a number from 2^-14 to 2^24; got {scale!r}.")


def _starting_at(scale: Any) -> Callable[[PyTree], LossScaleState]:
    require_loss_scale(scale)
    return lambda _: LossScaleState(jnp.array(float(scale), jnp.float32), jnp.zeros((), jnp.int32))
