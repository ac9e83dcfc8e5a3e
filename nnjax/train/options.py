"""The options of a training run, as one immutable value."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import optax

from nnjax.data.splitting import DATA_RULES
from nnjax.distributed.devices import DevicesLike
from nnjax.errors import (
    NnjaxError,
    require_choice,
    require_flag,
    require_function,
    require_integer,
    require_number,
)
from nnjax.ops.losses import Loss

OneLoss = str | Loss | Callable[[Any, Any], jax.Array]
LossLike = OneLoss | Sequence[OneLoss | None]
PrecisionLike = str | Mapping[str, Any] | None
Strength = float | Mapping[str, float] | None
Trainable = str | Mapping[str, str]
ClassWeight = str | Mapping[Any, float] | Sequence[float] | None
OneMetric = str | Callable[..., float] | Mapping[str, str | Callable[..., float]]
MetricsLike = OneMetric | Sequence[OneMetric] | None

_INTERNAL = ("config", "after_epoch", "data_rules")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FitOptions:
    """The keyword arguments of `fit`, which documents them, and three that only configs set.

    Attributes:
        config: The resolved config that describes the run. Checkpoints keep a copy.
        after_epoch: Called on the first host after each epoch, with the state and the history.
        data_rules: The version of `DATA_RULES` that the run began with.
    """

    loss: LossLike
    optimizer: optax.GradientTransformation
    loss_weights: Sequence[float] | None = None
    class_weight: ClassWeight = None
    classes: Sequence[str] | None = None
    metrics: MetricsLike = None
    precision: PrecisionLike = None
    epochs: int = 1
    batch_size: int = 32
    drop_last: bool = False
    validation: Any = None
    shuffle: bool = True
    seed: int = 0
    trainable: Trainable | None = None
    regularizer: Mapping[str, Strength] | None = None
    weight_decay: Strength = None
    bias_decay: Strength = None
    clip_norm: Strength = None
    ema: float | None = None
    micro_batches: int = 1
    budget: int | str | None = None
    devices: DevicesLike = None
    shard_optimizer: bool = False
    patience: int | None = None
    min_delta: float = 0.0
    keep_best: bool = False
    monitor: str = "val_loss"
    monitor_mode: str | None = None
    monitor_from: int = 0
    checkpoints: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None
    keep_checkpoints: int = 2
    resume: bool = False
    progress: bool | None = None
    on_progress: Callable[..., None] | None = None
    on_epoch: Callable[..., Any] | None = None
    tensorboard: str | os.PathLike[str] | None = None
    config: Mapping[str, Any] | None = None
    after_epoch: Callable[..., None] | None = None
    data_rules: int = DATA_RULES

    def __post_init__(self) -> None:
        require_integer("batch_size", self.batch_size)
        require_integer("micro_batches", self.micro_batches)
        require_integer("seed", self.seed, least=0, most=2**32 - 1)
        for flag in ("drop_last", "shuffle", "shard_optimizer"):
            require_flag(flag, getattr(self, flag))
        if self.ema is not None:
            require_number("ema", self.ema, below=1)
        if self.on_epoch is not None:
            require_function("on_epoch", self.on_epoch, "state", "history")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], /, **more: Any) -> Self:
        """Collect the options among a public function's `locals()`, and its `**more` keywords."""
        public = [field.name for field in dataclasses.fields(cls) if field.name not in _INTERNAL]
        for name in more:
            require_choice("argument", name, public)
        return cls(**{name: arguments[name] for name in public if name in arguments}, **more)

    @property
    def budget_bytes(self) -> int | None:
        return None if self.budget is None else parse_budget(self.budget)

    def but(self, **changes: Any) -> Self:
        """A copy with these options changed."""
        return dataclasses.replace(self, **changes)


def parse_budget(budget: Any) -> int:
    """The number of bytes in a budget such as 4096, "6.5MiB" or "2 GB"."""
    import pydantic  # training without a budget needs only JAX and Optax

    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    text = str(math.floor(budget) if is_number and math.isfinite(budget) else budget)
    text = text.replace("_", "").strip()
    # Pydantic ignores whatever follows a size, and would take "1,5MiB" for one byte.
    is_size = re.fullmatch(r"(?i)\d+(\.\d+)?\s*(b|[kmgt]i?b)?", text)
    if not is_size or not (size := pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text)):
        raise NnjaxError(
            f"budget is {budget!r}. Give a number of bytes, or a size like 512KiB, 6.5MiB or 2GB."
        )
    return int(size)
