"""The keys of a config. Values that the library takes as they are, it also checks.

The manual is made from these docstrings, and for a key that they leave out, from its function's.
"""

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
    """The model: one of `layers`, `load`, `function` and `ini`.

    Attributes:
        layers: A list of layers, each as in `{ type = "fully_connected", units = 10 }`.
        input_names: The inputs of a graph.
        outputs: The outputs of a graph.
        load: A model file of any kind, or a run folder, to train further.
        function: `file.py:function`, which returns a network or a `Model`.
        ini: An .ini's sections as tables, which is how a run folder records one.
        weights: The .bin of an .ini, or a .gguf for the model in `load`.
        imports: Python files or modules that register layers or formats of your own.
    """

    layers: list[Any] | None = None
    input_names: Names | None = None
    outputs: Names | None = None
    load: str | None = None
    function: str | None = None
    ini: dict[str, dict[str, Text]] | None = None
    weights: str | None = None
    imports: Names | None = None


class Schedule(Section):
    """How the learning rate moves. A plain name stands for a table with that `type`.

    Attributes:
        type: After the warm-up, `constant` keeps the rate; `cosine` and `linear` take it to
            `final_rate` over `steps`; `exponential` multiplies it by `factor` over every `steps`,
            smoothly; and `step` multiplies it by `factor` at each of the `boundaries`.
        warmup_steps: The rate first rises from 0 over this many.
        steps: The default is the rest of the run.
        final_rate: The default is 0.
        factor: Required by `exponential` and `step`.
        boundaries: A list of steps, required by `step`.
    """

    type: str = "constant"
    warmup_steps: Whole = 0
    steps: Count | None = None
    final_rate: Rate | None = None
    factor: Annotated[float, Field(gt=0)] | None = None
    boundaries: list[Count] | None = None


class Optimizer(Section):
    """The optimiser. Its keys mean what they do in Optax, and those left out have its defaults.

    Attributes:
        type: `sgd`, `adam`, `adamw`, `adam_8bit`, `adagrad`, `lion` or `rmsprop`.
        learning_rate: The schedule's highest rate.
        schedule: The name of a schedule, or a table of the keys below.
        b1: The first moment's decay, for the three Adams and `lion`.
        b2: The second one's, for the same.
        eps: Keeps the divisor from zero, for the three Adams, `adagrad` and `rmsprop`.
        momentum: For `sgd` and `rmsprop`.
        nesterov: Whether that momentum is Nesterov's.
        decay: That of the mean square, for `rmsprop`.
        weight_decay: Decoupled decay, for `adamw`, `adam_8bit` and `lion`.
    """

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
    """The arguments of `nnjax.fit`.

    Attributes:
        loss: `mse`, `mae`, `cross_entropy`, `binary_cross_entropy` or `file.py:function`. For
            several outputs a list, with `"none"` for no loss. The default is a loaded model's.
        precision: `float32`, `float16`, `bfloat16`, or a table such as `{ compute = "float16",
            weights = "int8", loss_scale = 1024 }`. The default is the model's: float32 if new.
        devices: How many on each host share a batch. The default is all.
        training_config: In place of `trainable`, onert-micro's file for the model in `load`.
        regularizer: `{ l2 = 1e-4 }` adds half that times the weights' sum of squares to the loss.
            Here and in the next three, a number may also be a table of numbers by pattern.
        tensorboard: Also log to `tensorboard/` in the run folder. It needs the extra of that name.
    """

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
    trainable: Any = None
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
    tensorboard: bool = False

    @property
    def losses(self) -> list[str]:
        return [self.loss] if isinstance(self.loss, str) else self.loss or []


class Prune(Section):
    """The arguments of `nnjax.prune`. Without this section nothing is pruned.

    Attributes:
        when: Gradually `during` training, or at once `before` or `after` it.
        begin: The step at which gradual pruning starts.
        end: The step by which it is complete. The default is three quarters of the run.
    """

    sparsity: Any
    structure: str = "weights"
    when: Literal["before", "during", "after"] = "during"
    begin: Whole = 0
    end: Count | None = None


class Quantize(Section):
    """The arguments of `nnjax.quantize`. Without this section nothing is quantised.

    Attributes:
        when: `after` training; or `before`, for quantisation-aware training, usually of a model
            that `load` names.
        calibration: How many training examples to calibrate on. With 0, only weights change.
    """

    format: Any
    when: Literal["before", "after"] = "after"
    calibration: Whole = 1024
    method: str = "min_max"
    scales: str | None = None
    target: str | None = None
    io: str = "float"
    ranges: str = "moving"


class Config(Section):
    """These keys come before any section.

    Attributes:
        seed: For weights, order, the validation split and dropout.
    """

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
