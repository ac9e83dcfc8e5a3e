"""An Optax optimiser as a step uses it: what it must be given, and which weights to evaluate."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from nnjax.errors import NnjaxError, listing
from nnjax.optim.trees import find_state, find_states
from nnjax.patterns import PyTree, map_named, named_leaves
from nnjax.train.fingerprint import Fingerprint

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_SECOND_ORDER = contrib.SophiaState, contrib.HutchinsonState


class SlowWeightsState(NamedTuple):
    """Lookahead's slow weights, which Optax leaves to its caller."""

    slow: PyTree
    inner: optax.OptState


_TWO_SETS_OF_WEIGHTS = SlowWeightsState, contrib.ScheduleFreeState, contrib.SAMState


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An Optax transformation that equals any other with the same trace.

    Each call of `optax.adam(1e-3)` makes new closures, which `jax.jit` takes for a new program.

    Attributes:
        transformation: It takes and updates one tree of float32 weights.
        fingerprint: That of `init` and `update`.
        identity: The id of the user's object if the fingerprint is not complete, and else None.
        extra_args: The keywords that `update` is given.
        takes_whole_batch: Whether it runs the batch again, or needs each example's gradient.
        per_example: Whether its gradients have a leading axis of examples.
        averages: Whether it takes gradients at other weights than those to evaluate.
    """

    transformation: optax.GradientTransformationExtraArgs = dataclasses.field(compare=False)
    fingerprint: Fingerprint = dataclasses.field(repr=False)
    identity: int | None
    extra_args: tuple[str, ...]
    takes_whole_batch: bool
    per_example: bool
    averages: bool

    @classmethod
    def of(cls, optimizer: Any, weights: PyTree) -> Self:
        """`weights` are the shapes of the float32 weights that train."""
        require_optimizer(optimizer)
        if isinstance(optimizer, optax.MultiSteps):  # it hands on keywords, but does not say so
            transformation = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        else:
            transformation = optax.with_extra_args_support(optimizer)
        with _explaining("cannot start from these weights"), _without_lookaheads_warning():
            state = jax.eval_shape(lambda w: transformation.init(w), weights)
        if _holds(state, optax.LookaheadState):
            transformation = _with_slow_weights(transformation)
            state = SlowWeightsState(weights, state)

        sam = find_state(state, contrib.SAMState)
        extra_args: tuple[str, ...] = ("grad_fn",) if sam else ("value", "grad", "value_fn")
        extra_args += ("obj_fn",) * (_holds(state, _SECOND_ORDER) and not sam)
        per_example = _holds(state, contrib.DifferentiallyPrivateAggregateState)
        is_opaque_sam = bool(sam and sam.cache is None)

        def first_step(weights: PyTree, grads: PyTree, state: Any, value: jax.Array) -> Any:
            # The model's loss is no part of the optimiser, so any function can stand for it.
            extra = {"value": value, "grad": grads, "grad_fn": lambda weights, _: weights}
            extra |= dict.fromkeys(["value_fn", "obj_fn"], optax.tree.sum)
            given = {name: extra[name] for name in extra_args}
            updates, state = transformation.update(grads, state, weights, **given)
            stepped = evaluation_weights(state, optax.apply_updates(weights, updates))
            return transformation.init(weights), state, stepped

        grads = jax.tree.map(lambda w: w.update(shape=(2,) * per_example + w.shape), weights)
        with _explaining(f"cannot take a step, given the keywords {listing(extra_args)}"):
            loss = jax.ShapeDtypeStruct((), jnp.float32)
            fingerprint = Fingerprint.of(first_step, weights, grads, state, loss)
        return cls(
            transformation,
            fingerprint,
            None if fingerprint.is_complete else id(optimizer),
            extra_args,
            per_example or is_opaque_sam or _holds(state, _LINE_SEARCHES + _SECOND_ORDER),
            per_example,
            _holds(state, _TWO_SETS_OF_WEIGHTS) and not is_opaque_sam,
        )


def require_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise NnjaxError(
            f"optimizer is {optimizer!r}. Give an Optax one, such as optax.adam(1e-3)."
        )


def evaluation_weights(opt_state: optax.OptState, weights: PyTree) -> PyTree:
    """The weights to evaluate and ship, given the float32 ones at which gradients are taken.

    They are a schedule-free optimiser's average, lookahead's slow weights, or SAM's weights
    before its ascent. For any other optimiser they are `weights`.
    """
    own = named_leaves(weights)
    chosen = dict(own)
    states: list[Any] = find_states(opt_state, _TWO_SETS_OF_WEIGHTS)
    for state in states:
        match state:
            case SlowWeightsState():
                kept = named_leaves(state.slow)
            case contrib.ScheduleFreeState():
                kept = named_leaves(state.z)
            case _:
                kept = named_leaves(state.cache)
        if not kept.keys() <= own.keys():
            raise NnjaxError(
                "the optimizer keeps a second set of weights, for evaluation, in another tree than "
                "the model's. Use it without optax.flatten or a wrapper of that kind."
            )
        for name, other in kept.items():
            chosen[name] = _to_evaluate(state, own[name], other)
    return map_named(lambda name, _: chosen[name], weights)


def _to_evaluate(state: Any, weight: jax.Array, other: jax.Array) -> jax.Array:
    match state:
        case contrib.ScheduleFreeState():
            other = contrib.schedule_free_eval_params(state._replace(z=other), weight)
        case contrib.SAMState():
            other = jnp.where(state.steps_since_sync == 0, weight, other)
    # Pruning zeroes the weights from outside the optimiser, whose second set does not follow.
    return jnp.where(weight == 0, weight, other)


def twice_differentiable(loss: Callable[[PyTree], jax.Array]) -> Callable[[PyTree], jax.Array]:
    """`loss`, for which `jvp(grad(loss))` works even though forward mode through it does not.

    The Hessian is symmetric, so a second backward pass gives the same product.
    """
    value, gradient = jax.custom_jvp(loss), jax.custom_jvp(jax.grad(loss))

    @value.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        slope = optax.tree.vdot(gradient(*primals), *tangents)
        return loss(*jax.lax.stop_gradient(primals)), slope

    @gradient.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        grads, pull = jax.vjp(jax.grad(loss), *primals)
        return grads, pull(*tangents)[0]

    return value


def _holds(opt_state: optax.OptState, kinds: Any) -> bool:
    return bool(find_states(opt_state, kinds))


def _with_slow_weights(
    lookahead: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Lookahead as a transformation of the fast weights alone."""

    def init(params: PyTree) -> SlowWeightsState:
        with _without_lookaheads_warning():
            return SlowWeightsState(params, lookahead.init(params))

    def update(
        grads: PyTree, state: SlowWeightsState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, SlowWeightsState]:
        both = optax.LookaheadParams(params, state.slow)
        updates, inner = lookahead.update(grads, state.inner, both, **extra)
        return updates.fast, SlowWeightsState(optax.apply_updates(state.slow, updates.slow), inner)

    return optax.GradientTransformationExtraArgs(init, update)


@contextlib.contextmanager
def _without_lookaheads_warning() -> Iterator[None]:
    """Lookahead logs that it starts from one set of weights, which is as intended."""

    def is_news(record: logging.LogRecord) -> bool:
        return "no attribute `fast`" not in str(record.msg)

    logging.getLogger("absl").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_news)


@contextlib.contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except NnjaxError:
        raise
    except (TypeError, ValueError, AttributeError, IndexError, KeyError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise NnjaxError(
            f"the optimizer {failure}: {cause}. Check how its parts are nested, and that it "
            "allows None in place of a frozen weight."
        ) from error
