"""NNTrainer's optimisers and schedules, as Optax transformations."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from nnjax.errors import NnjaxError, listing, located
from nnjax.interop.nntrainer.section import Section
from nnjax.interop.nntrainer.syntax import Sections

_TYPES = ("sgd", "adam", "adamw")
_SCHEDULER = "learningratescheduler"
_OLD_KEYS = ("learning_rate", "decay_rate", "decay_steps", "beta1", "beta2", "epsilon")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    kind: str
    rate: optax.Schedule
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 0.0
    torch_ref: bool = False
    weight_decay: float = 0.0

    @classmethod
    def of(cls, sections: Sections, model: Section) -> Self:
        """From [optimizer] or, in the old style, from [model]."""
        if "optimizer" in model and "optimizer" in sections:
            raise NnjaxError("[model] names an optimizer, and there is an [optimizer]. Keep one.")
        if _SCHEDULER in sections and "optimizer" not in sections:
            model.notes.append(f"[{_SCHEDULER}]: ignoring it: there is no [optimizer] section.")
        if "optimizer" in model:
            with located("[model]"):
                kind = model.choice("optimizer", _TYPES)
                if kind == "sgd":
                    model.ignore("beta1", "beta2", "epsilon", because="sgd has no moments")
                return cls._read(kind, model, _own_schedule(kind, model))
        model.ignore(*_OLD_KEYS, because="without `optimizer` here, such keys go in [optimizer]")
        model.accept("optimizer")
        rate = None
        if _SCHEDULER in sections and "optimizer" in sections:
            with Section(_SCHEDULER, sections[_SCHEDULER], model.notes).checked() as scheduler:
                rate = _schedule(scheduler)
        with Section("optimizer", sections.get("optimizer", {}), model.notes).checked() as section:
            kind = section.choice("type", _TYPES, "adam")
            if rate and ("decay_rate" in section or "decay_steps" in section):
                raise NnjaxError(f"it sets a decay, and there is a [{_SCHEDULER}] too. Keep one.")
            if rate:
                section.ignore("learning_rate", because=f"[{_SCHEDULER}] sets the rate")
            return cls._read(kind, section, rate or _own_schedule(kind, section))

    @classmethod
    def _read(cls, kind: str, section: Section, rate: optax.Schedule) -> Self:
        if kind == "sgd":
            return cls(kind, rate)
        betas = section.number("beta1", 0.9), section.number("beta2", 0.999)
        if max(betas) >= 1:
            raise NnjaxError(f"beta1 and beta2 are {listing(betas)}. Give numbers below 1.")
        if kind == "adam":
            return cls(
                kind, rate, *betas, section.number("epsilon", 1e-7), section.flag("torch_ref")
            )
        section.ignore("torch_ref", because="adamw has only one form")
        decay = section.number("weight_decay", 0.0)
        return cls(kind, rate, *betas, section.number("epsilon", 1e-8), weight_decay=decay)

    def transformation(self) -> optax.GradientTransformation:
        if self.kind == "sgd":
            return optax.sgd(self.rate)
        adam = optax.scale_by_adam if self.torch_ref else _scale_by_keras_adam
        return optax.chain(
            adam(self.beta1, self.beta2, self.epsilon),
            optax.add_decayed_weights(self.weight_decay) if self.weight_decay else optax.identity(),
            optax.scale_by_learning_rate(self.rate),
        )


def _scale_by_keras_adam(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """Adam with epsilon added before the second moment's bias is corrected, and not after."""

    def update(grads: Any, state: optax.ScaleByAdamState, _: Any = None) -> tuple[Any, Any]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, b1, 1)
        nu = optax.tree.update_moment(grads, state.nu, b2, 2)
        correction = jnp.sqrt(_one_minus_power(b2, count)) / _one_minus_power(b1, count)
        updates = jax.tree.map(lambda m, v: correction * m / (jnp.sqrt(v) + eps), mu, nu)
        return updates, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def _one_minus_power(base: float, exponent: jax.Array) -> jax.Array:
    """In float32, 1 - 0.999 ** t as written would keep only four digits."""
    return -jnp.expm1(exponent * jnp.log1p(base - 1))


def _own_schedule(kind: str, section: Section) -> optax.Schedule:
    rate = section.rounded("learning_rate", 1e-4 if kind == "sgd" else 1e-3)
    section.accept("decay_rate", "decay_steps")
    if "decay_rate" in section or "decay_steps" in section:
        return _exponential(rate, section)
    return optax.constant_schedule(rate)


def _exponential(rate: float, section: Section) -> optax.Schedule:
    factor, steps = section.number("decay_rate"), section.number("decay_steps", least=1)
    return lambda step: rate * factor ** (step / steps)


def _schedule(section: Section) -> optax.Schedule:
    kind = section.choice("type", ["constant", "exponential", "step", "cosine", "linear"])
    if kind == "constant":
        return optax.constant_schedule(section.number("learning_rate"))
    if kind == "exponential":
        return _exponential(section.number("learning_rate"), section)
    if kind == "step":
        return _stepwise(section.numbers("learning_rate"), section.integers("iteration", least=0))
    high, low = section.number("max_learning_rate"), section.number("min_learning_rate")
    steps = section.integer("decay_steps")
    if kind == "linear":
        return optax.linear_schedule(high, low, steps)
    falling = optax.cosine_decay_schedule(high - low, steps)
    return lambda step: low + falling(step % steps)


def _stepwise(rates: tuple[float, ...], boundaries: tuple[int, ...]) -> optax.Schedule:
    if len(rates) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
        raise NnjaxError(
            f"learning_rate has {len(rates)} values, and iteration is {listing(boundaries)}. "
            "Give rising iterations, and one more rate than those."
        )
    return lambda step: jnp.asarray(rates)[(jnp.asarray(boundaries) < step).sum()]
