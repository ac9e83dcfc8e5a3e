"""Running a recurrent cell over a sequence, with a hand-written backward pass.

Autodiff of a scan computes the recurrent weight's gradient step by step, and saves every gate. Here
a step saves its sums and its state, and each weight's gradient is one matmul over all steps.

Each pass is a primitive, which compiles to a native kernel or to the scan that defines it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, zero_from_primal
from jax.sharding import PartitionSpec

from nnjax.formats.affine import Hybrid
from nnjax.formats.encoded import Weight, as_float32, decoded, is_encoded, without_proxy
from nnjax.formats.ggml import Ggml
from nnjax.kernels import xla
from nnjax.kernels.cpu import recurrent as cpu
from nnjax.ops.activations import CLAMPS
from nnjax.ops.cells import Arrays, Cell, Elman, Gru, GruResetBefore, Hidden, Lstm, Weights
from nnjax.ops.dense import dense
from nnjax.ops.fully_connected import fully_connected
from nnjax.ops.masks import zero_padding
from nnjax.ops.rowwise import rowwise
from nnjax.targets.runtimes import find_target, to_supported_format


def recurrence(
    cell: Cell,
    x: jax.Array,
    state: Hidden,
    weights: Weights,
    *,
    mask: jax.Array | None = None,
    kept: jax.Array | None = None,
    reverse: bool = False,
    sequences: bool = True,
    target: str | None = None,
) -> tuple[jax.Array | None, Hidden]:
    """Return h at every step of (batch, time, in), and the last state, carried in float32.

    Args:
        mask: (batch, time). A padded step leaves the state as it is, and gives zeros.
        kept: (batch, time, units), to multiply each new h by.
        sequences: If false, None takes the place of every step's h.
    """
    weight = to_supported_format(weights.recurrent_weight, "fully_connected", find_target(target))
    weights = weights._replace(recurrent_weight=weight)
    mask = None if mask is None else jnp.broadcast_to(mask, x.shape[:2]).astype(bool)
    settings = _Settings(cell, reverse, sequences, target)
    first = tuple(sharded_like_batch(as_float32(part), x) for part in state)
    run = _Run.of(_recurrence(x, first, mask, kept, weights, settings=settings), settings)
    return run.outputs, run.last


def sharded_like_batch(state: jax.Array, x: jax.Array) -> jax.Array:
    """A scan's state must begin with the explicit sharding that each step gives it."""
    sharding = jax.typeof(x).sharding
    return xla.placed(state, sharding.update(spec=PartitionSpec(sharding.spec[0])))


@dataclasses.dataclass(frozen=True)
class _Settings:
    cell: Cell
    reverse: bool
    sequences: bool
    target: str | None
    precision: xla.Precision = dataclasses.field(default_factory=xla.default_precision)


class _Run(NamedTuple):
    """A forward pass: its results, and then what it saves, which has time as its first axis.

    Attributes:
        olds: The state before each step.
        operands: Those of each step's recurrent matmuls, after the first, which is the old h.
    """

    last: Hidden
    outputs: jax.Array | None
    sums: jax.Array | None = None
    olds: Hidden = ()
    operands: Arrays = ()

    @classmethod
    def of(cls, leaves: Sequence[jax.Array], settings: _Settings) -> Self:
        """Put a run together from its leaves, which are what a primitive can return."""
        rest, states = iter(leaves), settings.cell.states
        last = tuple(itertools.islice(rest, states))
        outputs, sums = next(rest) if settings.sequences else None, next(rest, None)
        return cls(last, outputs, sums, tuple(itertools.islice(rest, states)), tuple(rest))


# The definitions, in XLA.


def _forward(
    x: jax.Array,
    first: Hidden,
    mask: jax.Array | None,
    kept: jax.Array | None,
    weights: Weights,
    settings: _Settings,
    saves: bool = False,
) -> list[jax.Array]:
    cell, weight = settings.cell, weights.recurrent_weight
    # Upcast here, a half-precision weight's second derivative is rounded after it has been summed.
    weight = weight if is_encoded(weight) else as_float32(weight)

    def recurrent(h: jax.Array) -> jax.Array:
        return fully_connected(h, weight, weights.recurrent_bias, target=settings.target)

    def step(old: Hidden, at: Any) -> tuple[Hidden, Any]:
        products, real, kept = at
        sums = cell.sums(as_float32(products), old[0], recurrent)
        h, *c = cell.update(sums, old[-1])
        h = h if kept is None else h * as_float32(kept)
        output = zero_padding(h, real) if settings.sequences else None
        saved = (sums, old, cell.operands(sums, old[0])[1:]) if saves else ()
        return _select(real, (h, *c), old), _rounded((output, saved), x.dtype)

    with jax.default_matmul_precision(settings.precision):
        steps = _products(x, mask, weights, settings), *_swap_time_and_batch((mask, kept))
        last, (outputs, saved) = _loop(step, first, steps, settings.reverse)
    return jax.tree.leaves(_Run(_rounded(last, x.dtype), _swap_time_and_batch(outputs), *saved))


def _backward(
    sums: jax.Array,
    olds: jax.Array,
    mask: jax.Array | None,
    kept: jax.Array | None,
    d_last: Sequence[jax.Array | None],
    d_outputs: jax.Array | None,
    weight: Weight,
    settings: _Settings,
    matmuls: bool,
) -> list[jax.Array]:
    """Return the gradients of the first state, the products and, if asked, recurrent `matmuls`."""
    cell, dtype = settings.cell, sums.dtype
    columns = cell.split_columns(as_float32(weight))
    transposed = [functools.partial(fully_connected, weight=part.T) for part in columns]

    def step(d_new: Hidden, at: Any) -> tuple[Hidden, Any]:
        sums, old, real, kept, d_output = at
        sums, old, (d_h, *d_c) = as_float32(sums), as_float32(old), d_new
        d_h = d_h if d_output is None else d_h + as_float32(d_output)
        d_h = d_h if kept is None else d_h * as_float32(kept)
        d_sums, d_old = jax.vjp(cell.update, sums, old)[1](zero_padding((d_h, *d_c), real))
        d_h, d_sums = cell.sums_backward(d_sums, sums, old, transposed)
        d_before = (d_h, d_old) if d_c else (d_h + d_old,)
        return _select(real, d_before, d_new), d_sums.astype(dtype)

    d_state = tuple(as_float32(jnp.zeros_like(olds.sum(0)) if d is None else d) for d in d_last)
    steps = sums, olds, *_swap_time_and_batch((mask, kept, d_outputs))
    with jax.default_matmul_precision(settings.precision):
        d_first, d_sums = _loop(step, d_state, steps, not settings.reverse)
    return [*d_first, *cell.split_gradient(d_sums)[: None if matmuls else 1]]


def _products(x: jax.Array, mask: Any, weights: Weights, settings: _Settings) -> jax.Array:
    """Compute the input's matmul, as (time, batch, gates * units)."""
    x = _swap_time_and_batch(zero_padding(x, mask))
    return dense(x, weights.weight, weights.bias, target=settings.target)


def _loop(step: Callable[..., Any], state: Hidden, steps: Any, reverse: bool) -> tuple[Hidden, Any]:
    """Scan with the state stacked: XLA's CPU backend would not vectorise a separate c."""

    def stacked(state: jax.Array, at: Any) -> tuple[jax.Array, Any]:
        new, outputs = step(tuple(state), at)
        return jnp.stack(new), outputs

    last, outputs = lax.scan(stacked, jnp.stack(state), steps, reverse=reverse)
    return tuple(last), outputs


def _select(real: jax.Array | None, new: Hidden, old: Hidden) -> Hidden:
    if real is None:
        return new
    return jax.tree.map(functools.partial(jnp.where, real[:, None]), new, old)


def _swap_time_and_batch(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.swapaxes(0, 1), arrays)


def _rounded(arrays: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype), arrays)


# The same on one CPU, where the native kernels can take over.

_KINDS = {
    Elman: cpu.Kind.ELMAN,
    Lstm: cpu.Kind.LSTM,
    Gru: cpu.Kind.GRU,
    GruResetBefore: cpu.Kind.GRU_RESET_BEFORE,
}
# Outside training, a larger compressed weight is never expanded to float32.
_MOST_DECODED_WEIGHTS = 2**18


def _forward_on_cpu(
    x: jax.Array,
    first: Hidden,
    mask: jax.Array | None,
    kept: jax.Array | None,
    weights: Any,
    settings: _Settings,
    saves: bool = False,
) -> Sequence[jax.Array]:
    native = _native_settings(settings, x, weights.recurrent_weight, first, kept, weights)
    weight, recurrent_weight, bias, recurrent_bias = weights
    if native is None or not _may_decode(recurrent_weight, saves):
        return _forward(x, first, mask, kept, weights, settings, saves)
    if is_encoded(weight) or not cpu.fuses_input(x, weight):
        x, weight, bias = dense(x, weight, bias, target=settings.target), None, None
    run = functools.partial(cpu.forward, settings=native, sequences=settings.sequences, saves=saves)
    arrays = weight, decoded(recurrent_weight), bias, recurrent_bias
    return _one_call_under_vmap(run)(x, first, mask, kept, arrays)


def _backward_on_cpu(*arguments: Any, settings: _Settings, matmuls: bool) -> Sequence[jax.Array]:
    sums, olds, mask, kept, d_last, d_outputs, weight = arguments
    native = _native_settings(settings, sums, weight, kept)
    if native is None:
        return _backward(sums, olds, mask, kept, d_last, d_outputs, weight, settings, matmuls)
    kernel = _one_call_under_vmap(functools.partial(cpu.backward, settings=native, matmuls=matmuls))
    return kernel(sums, olds, mask, kept, d_last, d_outputs, decoded(weight))


def _native_settings(
    settings: _Settings, steps: jax.Array, weight: Weight, *others: Any
) -> cpu.Settings | None:
    """Describe a layer to the native kernels, or return None if they should not run it."""
    cell, leaves = settings.cell, jax.tree.leaves((weight, others), is_encoded)
    has_sigmoids = getattr(cell, "gate_activation", "sigmoid") == "sigmoid"
    arrays = itertools.filterfalse(is_encoded, leaves)
    if not (has_sigmoids and cpu.supports(steps, math.prod(weight.shape), *arrays)):
        return None
    clip = getattr(cell, "cell_clip", None) or 0.0
    native = cpu.Settings(_KINDS[type(cell)], settings.reverse, cell_clip=clip)
    if clamp := CLAMPS.get(cell.activation):
        return native._replace(tanh=False, low=clamp.low, high=clamp.high or native.high)
    return native if cell.activation == "tanh" else None


def _may_decode(weight: Weight, is_training: bool) -> bool:
    """Tell whether a forward pass may multiply by a float32 copy of the recurrent weight."""
    if isinstance(without_proxy(weight), Hybrid | Ggml):  # these quantise h too
        return False
    return is_training or not is_encoded(weight) or math.prod(weight.shape) <= _MOST_DECODED_WEIGHTS


def _one_call_under_vmap(kernel: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Give a kernel the axis of a `vmap` as more examples, unless its last argument is mapped."""
    merged = custom_vmap(lambda *arguments: kernel(*arguments))

    @merged.def_vmap
    def rule(size: int, is_mapped: Any, *arguments: Any) -> Any:
        def with_axis(array: jax.Array, has_it: bool) -> jax.Array:
            return array if has_it else lax.broadcast(array, (size,))

        *examples, weights = arguments
        if any(jax.tree.leaves(is_mapped[-1])):
            results = jax.vmap(kernel)(*jax.tree.map(with_axis, list(arguments), is_mapped))
        else:
            results = merged(*jax.tree.map(with_axis, examples, is_mapped[:-1]), weights)
        return results, (True,) * len(results)

    return merged


# The gradient.


def _differentiable(
    x: jax.Array,
    first: Hidden,
    mask: jax.Array | None,
    kept: jax.Array | None,
    weights: Weights,
    settings: _Settings,
) -> list[jax.Array]:
    run = _Run.of(_detached(settings, x, first, mask, kept, weights), settings)
    # The values of these matmuls go unused. Their gradients are those of x and of the weights.
    with jax.default_matmul_precision(settings.precision):
        matmuls = _products(x, mask, weights, settings), *_recurrent_matmuls(run, weights, settings)
    saved = run.sums, run.olds[-1], mask, kept, weights.recurrent_weight
    results = _attach_gradient(settings, (run.last, run.outputs), saved, first, matmuls)
    return jax.tree.leaves(results)


def _recurrent_matmuls(run: _Run, weights: Weights, settings: _Settings) -> Arrays:
    """Compute each recurrent matmul for all steps at once."""
    weight, bias = weights.recurrent_weight, weights.recurrent_bias
    if not run.operands:
        return (fully_connected(run.olds[0], weight, bias),)
    split = settings.cell.split_columns
    biases = itertools.repeat(None) if bias is None else split(bias)
    return tuple(map(fully_connected, (run.olds[0], *run.operands), split(decoded(weight)), biases))


def _forward_for_backward(settings: _Settings, *arguments: Any) -> list[jax.Array]:
    return list(_saving_forward(*arguments, settings=settings, saves=True))


_detached = jax.custom_jvp(_forward_for_backward, nondiff_argnums=(0,))


@functools.partial(_detached.defjvp, symbolic_zeros=True)
def _detached_jvp(settings: _Settings, primals: Any, _: Any) -> Any:
    """Stop one derivative only, unlike `stop_gradient`, so that a second one is right."""
    held = _forward_for_backward(settings, *primals)
    return held, zero_from_primal(held, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attach_gradient(
    settings: _Settings, results: Any, saved: Any, first: Hidden, matmuls: Arrays
) -> Any:
    """Return `results`, differentiable in the first state and in the matmuls of all steps."""
    return results


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _RecurrentResiduals:
    saved: Any
    wanted: tuple[bool, ...] = dataclasses.field(metadata={"static": True})  # each recurrent matmul


def _attach_forward(settings: _Settings, results: Any, saved: Any, _: Any, matmuls: Any) -> Any:
    results, saved = custom_vjp_primal_tree_values((results, saved))
    return results, _RecurrentResiduals(saved, tuple(matmul.perturbed for matmul in matmuls[1:]))


def _attach_backward(settings: _Settings, residuals: _RecurrentResiduals, cotangents: Any) -> Any:
    (*saved, weight), recurrent, states = residuals.saved, residuals.wanted, settings.cell.states
    given = jax.tree.map(lambda d: None if isinstance(d, SymbolicZero) else d, cotangents)
    results = _gradient(*saved, *given, weight, settings=settings, matmuls=any(recurrent))
    d_first, (d_products, *d_matmuls) = results[:states], results[states:]
    if any(recurrent):
        return None, None, tuple(d_first), (d_products, *(d_matmuls or [d_products]))
    return None, None, tuple(d_first), (d_products, *[None] * len(recurrent))


_attach_gradient.defvjp(_attach_forward, _attach_backward, symbolic_zeros=True)

_primitive = functools.partial(rowwise, row_axes=None, several_results=True)
_recurrence = _primitive("recurrence", _forward, _differentiable, on_cpu=_forward_on_cpu)
_saving_forward = _primitive("recurrence_value", _forward, on_cpu=_forward_on_cpu)
_gradient = _primitive("recurrence_gradient", _backward, on_cpu=_backward_on_cpu)
