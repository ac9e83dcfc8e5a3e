"""Building an Optax optimiser and its schedule from the [optimizer] section."""

from collections.abc import Callable
from typing import Any

import optax

from nnjax import optim
from nnjax.config.checks import SCHEDULE_KEYS
from nnjax.config.schema import OptimizerSection, ScheduleSection
from nnjax.errors import NnjaxError, located


def build_optimizer(
    settings: OptimizerSection, total_steps: int | None
) -> optax.GradientTransformation:
    """Build the optimiser. `total_steps`, if known, is the default length of a schedule."""
    with located("optimizer.schedule"):
        rate = _learning_rate(settings.learning_rate, settings.schedule, total_steps)
    shared = {"type", "learning_rate", "schedule", "plateau"}
    options = settings.model_dump(exclude_none=True, exclude=shared)
    if (adam_rate := settings.adam_learning_rate) is not None and callable(rate):
        ratio = adam_rate / (settings.learning_rate or 1)
        options["adam_learning_rate"] = lambda step: ratio * rate(step)
    if settings.type == "prodigy":
        options["betas"] = options.pop("b1", 0.9), options.pop("b2", 0.999)
    library = next(own for own in (optim, optax, optax.contrib) if hasattr(own, settings.type))
    optimizer = getattr(library, settings.type)(rate, **options)
    if settings.plateau is None:
        return optimizer
    return optax.chain(optimizer, optax.contrib.reduce_on_plateau(**settings.plateau.model_dump()))


def _learning_rate(
    peak: float, settings: ScheduleSection, total_steps: int | None
) -> float | Callable[..., Any]:
    options, warmup = settings.model_dump(exclude_none=True), settings.warmup_steps
    if settings.type == "constant" and not warmup:
        return peak
    if total_steps is not None:
        options.setdefault("steps", max(total_steps - warmup, 1))
    options.setdefault("final_rate", 0.0)
    for key in SCHEDULE_KEYS[settings.type]:
        if key not in options:
            raise NnjaxError(f"{settings.type} needs the key `{key}`. Add it.")
    steps, final_rate, factor = options.get("steps"), options["final_rate"], settings.factor
    match settings.type:
        case "cosine":
            schedule = optax.cosine_decay_schedule(peak, steps, final_rate / (peak or 1))
        case "linear":
            schedule = optax.linear_schedule(peak, final_rate, steps)
        case "exponential":
            schedule = optax.exponential_decay(peak, steps, factor)
        case "step":
            factors = {step - warmup: factor for step in options["boundaries"]}
            schedule = optax.piecewise_constant_schedule(peak, factors)
        case _:
            schedule = optax.constant_schedule(peak)
    if not warmup:
        return schedule
    return optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), schedule], [warmup])
