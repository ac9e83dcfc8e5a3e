"""An Optax optimiser as a step uses it: its identity, its arguments and the weights to evaluate.

An optimiser is identified by its trace, never by its closures. Compiled code is shared by traces
that differ only in their numbers. The checks on resuming and between hosts compare those too.
"""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from nnjax.errors import NnjaxError, filtering_logs, listing
from nnjax.optim.stochastic import RoundingState
from nnjax.optim.trees import find_state, find_states, map_weights
from nnjax.patterns import PyTree, map_named, named_leaves
from nnjax.train.step.fingerprint import Fingerprint
from nnjax.train.step.hoisting import Hoisted

_LOSS = jax.ShapeDtypeStruct((), jnp.float32)
_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_SECOND_ORDER = contrib.SophiaState, contrib.HutchinsonState


class SlowWeightsState(NamedTuple):
    """Lookahead's slow weights, which Optax leaves to its caller."""

    slow: PyTree
    inner: optax.OptState


class AverageState(NamedTuple):
    """An exponential moving average of the weights, over `steps` steps."""

    steps: jax.Array
    average: PyTree
    inner: optax.OptState


# The states that hold a second set of weights, and the field that it is in.
SECOND_WEIGHTS = {
    AverageState: "average",
    SlowWeightsState: "slow",
    contrib.ScheduleFreeState: "z",
    contrib.SAMState: "cache",
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _FixedTransformation:
    """A transformation whose settings are compiled in. It equals any other with the same trace.

    Attributes:
        identity: The user's own functions if the fingerprint is not complete, and else None.
    """

    init: Callable[..., Any] = dataclasses.field(compare=False)
    update: Callable[..., Any] = dataclasses.field(compare=False)
    fingerprint: Fingerprint = dataclasses.field(repr=False)
    identity: tuple[Callable[..., Any], ...] | None


class _HoistedTransformation(NamedTuple):
    """A transformation whose settings are the leaves of this pytree."""

    init: Hoisted
    step: Hoisted

    def update(self, grads: PyTree, state: Any, weights: PyTree, **extra: Any) -> Any:
        value = jnp.asarray(extra.get("value", 0), jnp.float32)
        return self.step(weights, grads, state, value, extra.get("grad", grads))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedOptimizer:
    """An Optax transformation as a pytree, whose structure is that of any with the same trace.

    Each call of `optax.adam(1e-3)` makes new closures, which `jax.jit` takes for a new program.

    Attributes:
        functions: They take and update one tree of float32 weights.
        extra_args: The keywords that `update` is given.
        takes_whole_batch: Whether it runs the batch again, or needs each example's gradient.
        per_example: Whether its gradients have a leading axis of examples.
        averages: Whether it takes gradients at other weights than those to evaluate.
        asks_for_stochastic_rounding: Whether it has `stochastic_rounding` in it, which sees only
            float32 here, and so leaves the rounding to the step.
    """

    functions: _FixedTransformation | _HoistedTransformation
    extra_args: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    takes_whole_batch: bool = dataclasses.field(metadata={"static": True})
    per_example: bool = dataclasses.field(metadata={"static": True})
    averages: bool = dataclasses.field(metadata={"static": True})
    asks_for_stochastic_rounding: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, optimizer: Any, weights: PyTree, *, hoists: bool = False, ema: float | None = None
    ) -> Self:
        """Trace an optimiser for `weights`, the shapes of the master weights that train.

        With `hoists`, its settings become leaves where they can. It then takes only those shapes.
        With `ema`, it also keeps a moving average of the weights, with that decay.
        """
        probe = _Probe.of(optimizer, weights, ema)
        state, sam = probe.state, find_state(probe.state, contrib.SAMState)
        is_opaque_sam = bool(sam and sam.cache is None)
        averages = bool(ema) or (_holds(state, tuple(SECOND_WEIGHTS)) and not is_opaque_sam)
        functions: Any = probe.hoisted() if hoists else None
        if functions is None:
            fingerprint = probe.fingerprint()
            identity = None if fingerprint.is_complete else (optimizer.init, optimizer.update)
            init, update = probe.transformation.init, probe.transformation.update
            functions = _FixedTransformation(init, update, fingerprint, identity)
        elif averages:
            jax.eval_shape(evaluation_weights, state, weights)  # which refuses what it cannot read
        return cls(
            functions,
            probe.extra_args,
            probe.per_example or is_opaque_sam or _holds(state, _LINE_SEARCHES + _SECOND_ORDER),
            probe.per_example,
            averages,
            _holds(state, RoundingState),
        )

    @property
    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.functions.init, self.functions.update)

    def keywords(self, **available: Any) -> dict[str, Any]:
        """Select the keyword arguments that `update` takes."""
        return {name: available[name] for name in self.extra_args if name in available}


def optimizer_fingerprint(optimizer: Any, weights: PyTree) -> Fingerprint:
    """The fingerprint of an optimiser with all its settings, for the weights that train."""
    shapes = map_weights(lambda weight: jax.ShapeDtypeStruct(weight.shape, jnp.float32), weights)
    return _Probe.of(optimizer, shapes).fingerprint()


def require_optimizer(optimizer: Any) -> None:
    """Raise unless the value has the `init` and `update` of an Optax transformation."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise NnjaxError(
            f"optimizer is {optimizer!r}. Give an Optax one, such as optax.adam(1e-3)."
        )


def evaluation_weights(opt_state: optax.OptState, weights: PyTree) -> PyTree:
    """The weights to evaluate and ship, given the float32 ones at which gradients are taken.

    They are the average of `ema` or of a schedule-free optimiser, lookahead's slow weights, or
    SAM's weights before its ascent. For any other optimiser they are `weights`.
    """
    own = named_leaves(weights)
    chosen = dict(own)
    states: list[Any] = find_states(opt_state, tuple(SECOND_WEIGHTS))
    for state in states:
        kept = named_leaves(getattr(state, SECOND_WEIGHTS[type(state)]))
        if not kept.keys() <= own.keys():
            raise NnjaxError(
                "the optimizer keeps a second set of weights, for evaluation, in another tree than "
                "the model's. Use it without optax.flatten or a wrapper of that kind."
            )
        for name, other in kept.items():
            chosen[name] = _to_evaluate(state, own[name], other)
    return map_named(lambda name, _: chosen[name], weights)


def twice_differentiable(loss: Callable[[PyTree], jax.Array]) -> Callable[[PyTree], jax.Array]:
    """Wrap `loss` so that `jvp(grad(loss))` works although forward mode through it does not.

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


@dataclasses.dataclass(frozen=True)
class _Probe:
    """Traces an optimiser apart from the model. `weights` and `state` are shapes."""

    transformation: optax.GradientTransformationExtraArgs
    init: Hoisted
    weights: PyTree
    state: optax.OptState

    @classmethod
    def of(cls, optimizer: Any, weights: PyTree, ema: float | None = None) -> Self:
        require_optimizer(optimizer)
        if isinstance(optimizer, optax.MultiSteps):  # it hands on keywords, but does not say so
            transformation = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        else:
            transformation = optax.with_extra_args_support(optimizer)
        with _explaining("cannot start from these weights"), filtering_logs(_is_news):
            init, state = Hoisted.of(transformation.init, weights)
        if _holds(state, optax.LookaheadState):
            transformation = _with_slow_weights(transformation)
            init, state = Hoisted.of(transformation.init, weights)
        if ema:
            transformation = _with_average(transformation, ema)
            init, state = Hoisted.of(transformation.init, weights)
        return cls(transformation, init, weights, state)

    @functools.cached_property
    def extra_args(self) -> tuple[str, ...]:
        if _holds(self.state, contrib.SAMState):
            return ("grad_fn",)
        return ("value", "grad", "value_fn", *["obj_fn"] * _holds(self.state, _SECOND_ORDER))

    @functools.cached_property
    def per_example(self) -> bool:
        return _holds(self.state, contrib.DifferentiallyPrivateAggregateState)

    def fingerprint(self) -> Fingerprint:
        """Digest `init` and the first step."""

        def first_step(weights: PyTree, grads: PyTree, state: Any, value: jax.Array) -> Any:
            # The model's loss is no part of the optimiser, so any function can stand for it.
            extra = {"value": value, "grad": grads, "grad_fn": lambda weights, _: weights}
            extra |= dict.fromkeys(["value_fn", "obj_fn"], optax.tree.sum)
            updates, state = self._update(grads, state, weights, extra)
            stepped = evaluation_weights(state, optax.apply_updates(weights, updates))
            return self.transformation.init(weights), state, stepped

        examples = (2,) * self.per_example
        grads = jax.tree.map(lambda w: w.update(shape=examples + w.shape), self.weights)
        with self._explaining_a_step():
            return Fingerprint.of(first_step, self.weights, grads, self.state, _LOSS)

    def hoisted(self) -> _HoistedTransformation | None:
        """Hoist the settings, unless one trace of `update` cannot stand for every step."""

        def run_the_model(*_: Any, **__: Any) -> NoReturn:
            raise _RunsTheModelError

        def step(weights: PyTree, grads: PyTree, state: Any, value: Any, grad: PyTree) -> Any:
            extra = dict.fromkeys(["value_fn", "obj_fn", "grad_fn"], run_the_model)
            return self._update(grads, state, weights, extra | {"value": value, "grad": grad})

        if self.per_example:
            return None
        weights = self.weights
        try:
            with self._explaining_a_step():
                update, (_, state) = Hoisted.of(step, weights, weights, self.state, _LOSS, weights)
        except _RunsTheModelError:
            return None
        is_complete = all(own.program.fingerprint.is_complete for own in (self.init, update))
        keeps_types = _types(state) == _types(self.state)
        return _HoistedTransformation(self.init, update) if is_complete and keeps_types else None

    def _update(self, grads: PyTree, state: Any, weights: PyTree, extra: dict[str, Any]) -> Any:
        given = {name: extra[name] for name in self.extra_args}
        return self.transformation.update(grads, state, weights, **given)

    def _explaining_a_step(self) -> contextlib.AbstractContextManager[None]:
        return _explaining(f"cannot take a step, given the keywords {listing(self.extra_args)}")


class _RunsTheModelError(Exception):
    """The optimiser evaluates the loss itself, so its trace depends on the model and the batch."""


def _types(tree: PyTree) -> Any:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _to_evaluate(state: Any, weight: jax.Array, other: jax.Array) -> jax.Array:
    match state:
        case contrib.ScheduleFreeState():
            other = contrib.schedule_free_eval_params(state._replace(z=other), weight)
        case contrib.SAMState():
            other = jnp.where(state.steps_since_sync == 0, weight, other)
    # Pruning zeroes the weights from outside the optimiser, whose second set does not follow.
    return jnp.where(weight == 0, weight, other)


def _holds(opt_state: optax.OptState, kinds: Any) -> bool:
    return bool(find_states(opt_state, kinds))


def _with_slow_weights(
    lookahead: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Lookahead as a transformation of the fast weights alone."""

    def init(params: PyTree) -> SlowWeightsState:
        with filtering_logs(_is_news):
            return SlowWeightsState(params, lookahead.init(params))

    def update(
        grads: PyTree, state: SlowWeightsState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, SlowWeightsState]:
        both = optax.LookaheadParams(params, state.slow)
        updates, inner = lookahead.update(grads, state.inner, both, **extra)
        return updates.fast, SlowWeightsState(optax.apply_updates(state.slow, updates.slow), inner)

    return optax.GradientTransformationExtraArgs(init, update)


def _with_average(
    optimizer: optax.GradientTransformationExtraArgs, decay: float
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that it also averages the weights that it would have evaluated."""

    def init(params: PyTree) -> AverageState:
        return AverageState(jnp.zeros((), jnp.int32), params, optimizer.init(params))

    def update(
        grads: PyTree, state: AverageState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AverageState]:
        updates, inner = optimizer.update(grads, state.inner, params, **extra)
        weights = evaluation_weights(inner, optax.apply_updates(params, updates))
        steps = optax.safe_increment(state.steps)
        # As in Adam's bias correction, the starting value gets no share of the average.
        rate = (1 - decay) / -jnp.expm1(steps.astype(jnp.float32) * math.log(decay))
        average = jax.tree.map(lambda old, new: old + rate * (new - old), state.average, weights)
        return updates, AverageState(steps, average, inner)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_news(record: logging.LogRecord) -> bool:
    """False for lookahead's warning that it starts from one set of weights, which is intended."""
    return (record.module, record.funcName) != ("lookahead", "init_fn")


@contextlib.contextmanager
def _explaining(failure: str) -> Iterator[None]:
    """Turn an error from tracing the user's optimiser into one that says what to check."""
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
