"""The [optimizer] section as an Optax transformation."""

from collections.abc import Callable, Collection
from typing import Any

import optax

from nnjax import optim
from nnjax.config.schema import Optimizer, Schedule
from nnjax.config.section import Section
from nnjax.errors import NnjaxError, listing, located, require_choice

# Each is the function of that name in Optax or nnjax.optim, with these of its arguments.
_OPTIMIZER_KEYS = {
    "sgd": ("momentum", "nesterov"),
    "adam": ("b1", "b2", "eps"),
    "adamw": ("b1", "b2", "eps", "weight_decay"),
    "adam_8bit": ("b1", "b2", "eps", "weight_decay"),
    "adagrad": ("eps",),
    "lion": ("b1", "b2", "weight_decay"),
    "rmsprop": ("decay", "eps", "momentum", "nesterov"),
}
_SCHEDULE_KEYS = {
    "constant": (),
    "cosine": ("steps", "final_rate"),
    "linear": ("steps", "final_rate"),
    "exponential": ("steps", "factor"),
    "step": ("boundaries", "factor"),
}


def build_optimizer(settings: Optimizer, total_steps: int | None) -> optax.GradientTransformation:
    with located("optimizer"):
        require_choice("type", settings.type, _OPTIMIZER_KEYS)
        options = _options(settings, _OPTIMIZER_KEYS[settings.type], ["learning_rate", "schedule"])
        if settings.nesterov and not settings.momentum:
            raise NnjaxError("nesterov needs a momentum. Add one, such as momentum = 0.9.")
    with located("optimizer.schedule"):
        rate = _learning_rate(settings.learning_rate, settings.schedule, total_steps)
    return getattr(optim if settings.type in optim.__all__ else optax, settings.type)(
        rate, **options
    )


def _options(section: Section, allowed: Collection[str], shared: Collection[str]) -> dict[str, Any]:
    options = section.model_dump(exclude_none=True, exclude=set(shared))
    kind = options.pop("type")
    for key in options:
        if key not in allowed:
            hint = " Use adamw, or set weight_decay under [train]." * (key == "weight_decay")
            raise NnjaxError(
                f"{kind} has no key {key!r}. It takes: {listing([*shared, *allowed])}.{hint}"
            )
    return options


def _learning_rate(
    peak: float, settings: Schedule, total_steps: int | None
) -> float | Callable[..., Any]:
    require_choice("type", settings.type, _SCHEDULE_KEYS)
    options = _options(settings, _SCHEDULE_KEYS[settings.type], ["warmup_steps"])
    warmup = settings.warmup_steps
    if settings.type == "constant" and not warmup:
        return peak
    if total_steps is not None:
        options.setdefault("steps", max(total_steps - warmup, 1))
    options.setdefault("final_rate", 0.0)
    for key in _SCHEDULE_KEYS[settings.type]:
        if key not in options:
            raise NnjaxError(f"{settings.type} needs the key `{key}` here. Add it.")
    match settings.type:
        case "cosine":
            schedule = optax.cosine_decay_schedule(
                peak, options["steps"], options["final_rate"] / (peak or 1)
            )
        case "linear":
            schedule = optax.linear_schedule(peak, options["final_rate"], options["steps"])
        case "exponential":
            schedule = optax.exponential_decay(peak, options["steps"], options["factor"])
        case "step":
            schedule = optax.piecewise_constant_schedule(
                peak, {step - warmup: options["factor"] for step in options["boundaries"]}
            )
        case _:
            schedule = optax.constant_schedule(peak)
    return (
        optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), schedule], [warmup])
        if warmup
        else schedule
    )
