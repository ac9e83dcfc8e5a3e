"""A cell over a sequence, with a backward pass of its own.

Autodiff of a scan takes the recurrent weight's gradient step by step, and keeps every gate. Here
a step keeps its product and its state, and that gradient is one product over all steps.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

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


class _Run(NamedTuple):
    """The last state; and for each step its h, the state before it and that state's product."""

    last: Hidden
    outputs: jax.Array
    olds: Hidden
    products: jax.Array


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
    weight = runnable(weights.recurrent_weight, "fully_connected", find_target(target))
    weight, bias = weight if is_encoded(weight) else widened(weight), weights.recurrent_bias
    settings, first = _Settings(cell, reverse, target), _widened(state)
    if cell.products > 1:
        run = _scan(settings, (weight, bias), steps, first)
        outputs, state = run.outputs, run.last
    else:
        run, transposed = _held(settings, (weight, bias), steps, first)
        # Its value goes unused. Its gradient is that of the weight, for all steps at once.
        products = fully_connected(run.olds[0], weight, bias)
        outputs, state = _results(settings, run, transposed, steps, products, first)
    return outputs.swapaxes(0, 1), tuple(part.astype(x.dtype) for part in state)


def _widened(state: Hidden) -> Hidden:
    return tuple(map(widened, state))


def _step(cell: Cell, step: _Steps, state: Hidden, recurrent: Product) -> Hidden:
    h, *rest = cell(widened(step.x), state, recurrent)
    new = (h if step.kept is None else h * widened(step.kept), *rest)
    if step.real is None:
        return new
    return jax.tree.map(functools.partial(jnp.where, step.real[:, None]), new, state)


def _loop(body: Callable[..., Any], state: Hidden, steps: Any, reverse: bool) -> tuple[Hidden, Any]:
    """Carried apart, c is updated in place, and XLA's CPU backend does not vectorise that."""

    def stacked(state: jax.Array, step: Any) -> tuple[jax.Array, Any]:
        new, outputs = body(tuple(state), step)
        return jnp.stack(new), outputs

    last, outputs = lax.scan(stacked, jnp.stack(state), steps, reverse=reverse)
    return tuple(last), outputs


def _scan(settings: _Settings, recurrent: Any, steps: _Steps, first: Hidden) -> _Run:
    def product(h: jax.Array) -> jax.Array:
        return fully_connected(h, *recurrent, target=settings.target)

    def body(old: Hidden, step: _Steps) -> tuple[Hidden, Any]:
        of_h = product(old[0])
        state = _step(settings.cell, step, old, lambda h: of_h if h is old[0] else product(h))
        return state, jax.tree.map(lambda x: x.astype(step.x.dtype), (state[0], old, of_h))

    last, stacks = _loop(body, first, steps, settings.reverse)
    return _Run(last, *stacks)


def _for_backward(settings: _Settings, recurrent: Any, steps: _Steps, first: Hidden) -> Any:
    return _scan(settings, recurrent, steps, first), widened(recurrent[0]).T


_held = jax.custom_jvp(_for_backward, nondiff_argnums=(0,))


@functools.partial(_held.defjvp, symbolic_zeros=True)
def _held_jvp(settings: _Settings, primals: Any, _: Any) -> Any:
    """Unlike `stop_gradient`, this stops one derivative only, so that a second one is right."""
    held = _for_backward(settings, *primals)
    return held, zero_from_primal(held, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _results(
    settings: _Settings, run: _Run, transposed: Any, steps: Any, products: Any, first: Any
) -> Any:
    """Those of `run`, as a function of its steps, their recurrent products and its first state."""
    return run.outputs, run.last


def _forward(settings: _Settings, run: _Run, transposed: Any, steps: Any, *_: Any) -> Any:
    return (run.outputs, run.last), (transposed, steps, run.olds, run.products)


def _backward(settings: _Settings, saved: Any, cotangents: Any) -> Any:
    transposed, steps, olds, products = saved

    def body(d_state: Hidden, at: Any) -> tuple[Hidden, Any]:
        step, old, product, d_output = at

        def again(x: jax.Array, old: Hidden, product: jax.Array) -> Hidden:
            return _step(settings.cell, step._replace(x=x), old, lambda _: product)

        _, pull = jax.vjp(again, step.x, _widened(old), widened(product))
        d_x, (d_h, *rest), d_product = pull((d_state[0] + widened(d_output), *d_state[1:]))
        d_old = (d_h + fully_connected(d_product, transposed), *rest)
        return d_old, (d_x, d_product.astype(d_x.dtype))

    d_outputs, d_state = cotangents
    d_state, (d_x, d_products) = _loop(
        body, d_state, (steps, olds, products, d_outputs), not settings.reverse
    )
    return None, None, _Steps(d_x, None, None), d_products, d_state


_results.defvjp(_forward, _backward)
