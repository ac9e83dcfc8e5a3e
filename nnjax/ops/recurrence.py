"""A cell over a sequence, with a backward pass of its own.

Autodiff of a scan takes the recurrent weight's gradient step by step, and keeps every gate. Here
a step keeps its product and its state, and that gradient is one product over all steps.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.formats.encoded import Weight, is_encoded, widened
from nnjax.formats.runnable import runnable
from nnjax.formats.targets import find_target
from nnjax.ops.cells import Cell, Hidden, Product
from nnjax.ops.fully_connected import dense, fully_connected


class Weights(NamedTuple):
    """(in, gates * units), (units, gates * units), and a bias for either."""

    weight: Weight
    recurrent_weight: Weight
    bias: jax.Array | None = None
    recurrent_bias: jax.Array | None = None


class _Steps(NamedTuple):
    """What each step is given, time first: the input's product, the mask, and dropout's factors."""

    x: jax.Array
    real: jax.Array | None
    kept: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _Settings:
    cell: Cell
    reverse: bool
    target: str | None


def cell_step(
    cell: Cell, x: jax.Array, state: Hidden, weights: Weights, target: str | None = None
) -> Hidden:
    """The next state, in the type of `x`."""

    def recurrent(h: jax.Array) -> jax.Array:
        weight, bias = weights.recurrent_weight, weights.recurrent_bias
        return widened(dense(h.astype(x.dtype), weight, bias, target=target))

    product = widened(dense(x, weights.weight, weights.bias, target=target))
    return tuple(part.astype(x.dtype) for part in cell(product, _widened(state), recurrent))


def recurrence(
    cell: Cell,
    x: jax.Array,
    state: Hidden,
    weights: Weights,
    *,
    mask: jax.Array | None = None,
    kept: jax.Array | None = None,
    reverse: bool = False,
    target: str | None = None,
) -> tuple[jax.Array, Hidden]:
    """h at every step of (batch, time, in), and the last state. The state is carried in float32.

    Args:
        mask: (batch, time). A padded step leaves the state as it is.
        kept: (batch, time, units), to multiply each new h by.
    """
    steps = jax.tree.map(lambda array: array.swapaxes(0, 1), _Steps(x, mask, kept))
    steps = steps._replace(x=dense(steps.x, weights.weight, weights.bias, target=target))
    # Widened here, a half-precision weight's gradient is rounded after it has been summed.
    recurrent = jax.tree.map(
        lambda w: w if is_encoded(w) else widened(w),
        (weights.recurrent_weight, weights.recurrent_bias),
        is_leaf=is_encoded,
    )
    run = _differentiable if cell.products == 1 else _scan
    outputs, state = run(_Settings(cell, reverse, target), recurrent, steps, _widened(state))
    return outputs.swapaxes(0, 1), tuple(part.astype(x.dtype) for part in state)


def _widened(state: Hidden) -> Hidden:
    return tuple(map(widened, state))


def _step(cell: Cell, step: _Steps, state: Hidden, recurrent: Product) -> Hidden:
    h, *rest = cell(widened(step.x), state, recurrent)
    new = (h if step.kept is None else h * widened(step.kept), *rest)
    if step.real is None:
        return new
    return jax.tree.map(functools.partial(jnp.where, step.real[:, None]), new, state)


def _product(settings: _Settings, recurrent: Any, h: jax.Array) -> jax.Array:
    weight, bias = recurrent
    weight = runnable(weight, "fully_connected", find_target(settings.target))
    return fully_connected(h, weight, bias, target=settings.target)


def _scan(settings: _Settings, recurrent: Any, steps: _Steps, state: Hidden) -> Any:
    def body(state: Hidden, step: _Steps) -> tuple[Hidden, jax.Array]:
        state = _step(settings.cell, step, state, functools.partial(_product, settings, recurrent))
        return state, state[0].astype(step.x.dtype)

    state, outputs = lax.scan(body, state, steps, reverse=settings.reverse)
    return outputs, state


def _forward(settings: _Settings, recurrent: Any, steps: _Steps, state: Hidden) -> Any:
    def body(old: Hidden, step: _Steps) -> tuple[Hidden, Any]:
        product = _product(settings, recurrent, old[0])
        state = _step(settings.cell, step, old, lambda _: product)
        return state, jax.tree.map(lambda x: x.astype(step.x.dtype), (state[0], old, product))

    state, (outputs, olds, products) = lax.scan(body, state, steps, reverse=settings.reverse)
    return (outputs, state), (recurrent, steps, olds, products)


def _backward(settings: _Settings, saved: Any, cotangents: Any) -> Any:
    recurrent, steps, olds, products = saved
    transposed = widened(recurrent[0]).T

    def body(d_state: Hidden, at: Any) -> tuple[Hidden, Any]:
        step, old, product, d_output = at

        def again(x: jax.Array, old: Hidden, product: jax.Array) -> Hidden:
            return _step(settings.cell, step._replace(x=x), old, lambda _: product)

        _, pull = jax.vjp(again, step.x, _widened(old), widened(product))
        d_x, (d_h, *rest), d_product = pull((d_state[0] + widened(d_output), *d_state[1:]))
        d_old = (d_h + fully_connected(d_product, transposed), *rest)
        return d_old, (d_x, d_product.astype(d_x.dtype))

    d_outputs, d_state = cotangents
    d_state, (d_x, d_products) = lax.scan(
        body, d_state, (steps, olds, products, d_outputs), reverse=not settings.reverse
    )
    _, pull = jax.vjp(lambda recurrent: _product(settings, recurrent, olds[0]), recurrent)
    return *pull(d_products), _Steps(d_x, None, None), d_state


_differentiable = jax.custom_vjp(_scan, nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward)
