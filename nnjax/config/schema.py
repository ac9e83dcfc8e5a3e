"""The keys of a config. Values that the library takes as they are, it also checks."""

import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from nnjax.config.data_section import Data
from nnjax.config.section import Count, Names, Rate, Section, Share, Text, Whole, or_table
from nnjax.errors import NnjaxError, unknown


class Network(Section):
    layers: list[Any] | None = None
    input_names: Names | None = None
    outputs: Names | None = None
    load: str | None = None
    function: str | None = None
    ini: dict[str, dict[str, Text]] | None = None
    weights: str | None = None


class Schedule(Section):
    type: str = "constant"
    warmup_steps: Whole = 0
    steps: Count | None = None
    final_rate: Rate | None = None
    factor: Annotated[float, Field(gt=0)] | None = None
    boundaries: list[Count] | None = None


class Optimizer(Section):
    type: str = "adam"
    learning_rate: Rate = 1e-3
    schedule: Annotated[Schedule, or_table("type")] = Schedule()
    b1: Share | None = None
    b2: Share | None = None
    eps: Rate | None = None
    momentum: Share | None = None
    nesterov: bool | None = None
    decay: Share | None = None
    weight_decay: Rate | None = None


class Train(Section):
    loss: str | list[str] | None = None
    loss_weights: list[Rate] | None = None
    precision: Any = None
    epochs: Count = 1
    batch_size: Count = 32
    drop_last: bool = False
    micro_batches: Count = 1
    budget: Any = None
    devices: Count | None = None
    shard_optimizer: bool = False
    trainable: Any = "all"
    training_config: str | None = None
    regularizer: Any = None
    weight_decay: Any = None
    bias_decay: Any = None
    clip_norm: Any = None
    patience: Count | None = None
    min_delta: Rate = 0.0
    keep_best: bool = False
    monitor: str = "val_loss"
    monitor_from: Whole = 0
    checkpoint_every: Count | None = None
    keep_checkpoints: Count = 2

    @property
    def losses(self) -> list[str]:
        return [self.loss] if isinstance(self.loss, str) else self.loss or []


class Prune(Section):
    sparsity: Any
    structure: str = "weights"
    when: Literal["before", "during", "after"] = "during"
    begin: Whole = 0
    end: Count | None = None


class Quantize(Section):
    format: Any
    when: Literal["before", "after"] = "after"
    calibration: Whole = 1024
    method: str = "min_max"
    scales: str | None = None
    target: str | None = None
    io: str = "float"
    ranges: str = "moving"


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    data: Data
    model: Network
    optimizer: Optimizer | None = Optimizer()  # None leaves it to model.ini
    train: Train = Train()
    prune: Prune | None = None
    quantize: Quantize | None = None


def validated(settings: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except pydantic.ValidationError as failure:
        raise _explained(min(failure.errors(), key=_rank)) from None


def _rank(error: Mapping[str, Any]) -> tuple[bool, int]:
    """A misspelt key also shows as a missing one. Of a union's errors, the deepest says most."""
    return error["type"] != "extra_forbidden", -len(error["loc"])


def _explained(error: Mapping[str, Any]) -> NnjaxError:
    section, path = Config, []
    for key in error["loc"][:-1]:
        if key in section.model_fields:
            path.append(key)
            section = _section_in(section.model_fields[key].annotation) or section
    last = error["loc"][-1]
    if error["type"] == "extra_forbidden":
        return _unknown_key(".".join(path), last, section)
    place = ".".join([*path, last] if last in section.model_fields else path)
    if error["type"] == "missing":
        return NnjaxError(f"{place} is missing. Add it.")
    wanted = "Input should be a table of keys" if error["type"] == "model_type" else error["msg"]
    return NnjaxError(f"{place} is {error['input']!r}. {wanted.replace('Input', 'It')}.")


def _unknown_key(place: str, key: str, section: type[Section]) -> NnjaxError:
    sections = {
        f"[{name}]": _section_in(field.annotation) for name, field in Config.model_fields.items()
    }
    homes = [
        name
        for name, other in (sections | {"the top, before any section": Config}).items()
        if other and key in other.model_fields
    ]
    if homes:
        return NnjaxError(
            f"{place or 'the top level'} has no key {key!r}. Move it under {homes[0]}."
        )
    return NnjaxError(f"{place or 'the top level'}: {unknown('key', key, section.model_fields)}")


def _section_in(annotation: Any) -> Any:
    options = (
        typing.get_args(annotation)
        if typing.get_origin(annotation) in (typing.Union, types.UnionType)
        else [annotation]
    )
    return next((o for o in options if isinstance(o, type) and issubclass(o, Section)), None)
