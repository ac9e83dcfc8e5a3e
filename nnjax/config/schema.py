"""The sections and keys of a config, as pydantic models.

A value that goes to the library unchanged is typed `Any` here, and the library checks it. The
manual's reference is generated from these docstrings. For a key that they leave out, it uses the
docstring of `fit`, `prune` or `quantize`.
"""

import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, model_validator

from nnjax.errors import NnjaxError, unknown


def _as_names(value: Any) -> Any:
    """Accept one name or a list. A column may be named 0, which YAML reads as a number."""
    names = value if isinstance(value, list) else [value]
    return [str(name) if type(name) is int else name for name in names]


def _short_for(key: str) -> BeforeValidator:
    """Accept a plain string in place of a table that has only this key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def _as_file_section(value: Any) -> Any:
    """Accept a path, or a list of them, in place of a table that has only `path`."""
    return {"path": value} if isinstance(value, str | list) else value


def _as_text(value: Any) -> Any:
    """Turn a number or a boolean from `--set` back into text, which is all that an .ini holds."""
    return str(value).lower() if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _with_text_keys(value: Any) -> Any:
    """Write a table's keys as TOML does. YAML reads a class index as a number."""
    return {str(key): own for key, own in value.items()} if isinstance(value, dict) else value


Text = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[list[str], BeforeValidator(_as_names)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Natural = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class ConfigSection(pydantic.BaseModel):
    """The base of all sections: immutable, strictly typed, and without unknown keys."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False
    )


class FileSection(ConfigSection):
    """Data files or a Python function, and what to read from it.

    A plain path is short for a table with only `path`.

    Attributes:
        path: A file, a folder, a glob, a path template or a list of these; or `file.py:function`.
        inputs: Like `inputs` under `[data]`, but for this file only.
        label: Like `label` under `[data]`, but for this file only.
        lengths: Like `lengths` under `[data]`, but for this file only.
        weights: Like `weights` under `[data]`, but for this file only. `""` means none.
        sheet: Like `sheet` under `[data]`, but for this file only.
    """

    path: str | Annotated[list[str], Field(min_length=1)]
    inputs: Names | None = None
    label: Names | None = None
    lengths: str | None = None
    weights: str | None = None
    sheet: Text | None = None


class DataSection(ConfigSection):
    """The training and validation data.

    Attributes:
        train: The training data: a file, a folder, a glob, a path template such as
            `clips/{label}_{speaker}.wav`, or a list of these; a Python function as
            `file.py:function`; or a table with the keys of `[data.train]`.
        validation: The fraction of the training data to hold out for validation, or separate data
            in any form that `train` takes.
        split_seed: Hold out the random fraction that this seed picks, whatever `seed` and `shuffle`
            are. A sweep of either sets it, so that its runs share one split.
        inputs: The names of the input arrays in an .npz. The default is `x`, or the only array.
        label: What to predict. In a table, one or more columns. In an .npz, one array for each
            loss, by default `y`. For a .npy or IDX file, the path of the file of labels. For
            many files, a field of their template or a column of a table that lists them, by default
            `label`.
        group: A column, a field of a path template, or an array. Examples that share its value
            stay on one side of the validation split. `file` keeps each file on one side.
        hold_out: One or more values of `group` to validate on, in place of a fraction.
        lengths: The array or file that holds the true lengths of padded sequences.
        weights: The column, array or file that holds the sample weights. A validation file is
            weighted too, if it has that column or array.
        columns: The input columns of a table. The default is all columns except the label, the
            weights, the group and time stamps.
        drop: Columns of a table to leave out.
        categories: Columns to treat as categorical even though they hold numbers. Columns of text
            are always categorical.
        header: Whether a table's first row names its columns. The default is to detect that.
            Without a header, the columns are `0`, `1` and so on.
        sheet: The sheet of an .xlsx workbook. It is needed only if several hold such a table.
        window: Cut a table into sequences of this many rows, or sound into this many samples.
            `"recording"` makes each recording in a table one example.
        stride: The distance between the starts of two windows. The default is `window`, or 1 for
            a forecast.
        horizon: Forecast the label this many rows past the end of each window.
        autoencoder: Train the model to give back its input, and fit a threshold for anomalies.
        normal: The labels of the examples that an autoencoder learns. The default is all examples.
        anomaly_quantile: The fraction of the validation examples whose scores are within an
            autoencoder's threshold. The default is 0.99.
        shape: The shape of one input, for a new model: `[height, width, channels]` to resize
            pictures to, `[samples]` to pad or cut clips to, `[steps, channels]` for a table's row
            that is itself a series, or that of a record in a .dat file.
        sample_rate: The rate to resample sound to, in hertz. The default is that of the model's
            `log_mel` layer, or else the commonest among the files.
        standardize: Scale the inputs to zero mean and unit variance, by adding a `Standardize`
            layer first. A regression's labels are scaled too, and a last `Destandardize` layer
            undoes that. With `horizon` and a new model of `layers`, the default is true.
        shuffle: Shuffle the examples in each epoch. If false, they keep their order, and the last
            ones are held out for validation (the last of each class, if they are sorted by class).
    """

    train: Annotated[FileSection, BeforeValidator(_as_file_section)]
    validation: Annotated[Fraction | FileSection | None, BeforeValidator(_as_file_section)] = None
    split_seed: Seed | None = None
    inputs: Names | None = None
    label: Names | None = None
    lengths: str | None = None
    weights: str | None = None
    group: Text | None = None
    hold_out: Annotated[list[Text], BeforeValidator(_as_list), Field(min_length=1)] | None = None
    columns: Names | None = None
    drop: Names | None = None
    categories: Names | None = None
    header: bool | None = None
    sheet: Text | None = None
    window: Count | Literal["recording"] | None = None
    stride: Count | None = None
    horizon: Count | None = None
    autoencoder: bool | None = None
    normal: Annotated[list[Text], BeforeValidator(_as_list), Field(min_length=1)] | None = None
    anomaly_quantile: Annotated[float, Field(gt=0, le=1)] | None = None
    shape: list[Count] | None = None
    sample_rate: Count | None = None
    standardize: bool = False
    shuffle: bool = True


class ModelSection(ConfigSection):
    """The model to train. Give one of `layers`, `load`, `function` and `ini`.

    With both `load` and `layers`, the layers follow the loaded model, which is named `base`.

    Attributes:
        layers: A list of layers, each a table such as `{ type = "fully_connected", units = 10 }`.
        input_names: The names of the model's inputs, if `layers` form a graph.
        outputs: The names of the layers whose results the model returns, if `layers` form a graph.
        load: A model file of any kind, or a run folder, to fine-tune.
        up_to: The name of the last layer to keep of the model in `load`.
        function: A Python function, as `file.py:function`, that returns a network or a `Model`.
        ini: The sections of an NNTrainer .ini, as tables. A run folder stores an .ini this way.
        weights: The weights to start from: a .safetensors or .gguf, loaded by name into the model
            in `load` if there is one, and otherwise into the whole model; or the .bin of an .ini.
        imports: Python files or modules to import, which register your own layers or formats.
    """

    layers: list[Any] | None = None
    input_names: Names | None = None
    outputs: Names | None = None
    load: str | None = None
    up_to: str | None = None
    function: str | None = None
    ini: dict[str, dict[str, Text]] | None = None
    weights: str | None = None
    imports: Names | None = None


class ScheduleSection(ConfigSection):
    """The learning rate schedule. A plain name is short for a table with only `type`.

    Attributes:
        type: What happens after the warm-up. `constant` keeps the learning rate. `cosine` and
            `linear` decay it to `final_rate` over `steps`. `exponential` decays it smoothly, by
            `factor` every `steps`. `step` multiplies it by `factor` at each of the `boundaries`.
        warmup_steps: The number of steps over which the learning rate first rises linearly from 0.
        steps: The number of decay steps. The default is the rest of the run.
        final_rate: The learning rate at the end of a `cosine` or `linear` decay. The default is 0.
        factor: The decay factor, which `exponential` and `step` require.
        boundaries: The steps at which a `step` schedule changes the learning rate.
    """

    type: str = "constant"
    warmup_steps: Natural = 0
    steps: Count | None = None
    final_rate: NonNegative | None = None
    factor: Annotated[float, Field(gt=0)] | None = None
    boundaries: list[Count] | None = None


class PlateauSection(ConfigSection):
    """Lowering the learning rate when `train.monitor` stops improving: `reduce_on_plateau`.

    Attributes:
        factor: What to multiply the learning rate by.
        patience: The number of epochs without an improvement before that happens.
        rtol: An improvement must be larger than this fraction of the best value so far.
        atol: An improvement must also exceed that by this much.
        cooldown: The number of epochs to wait after lowering the rate.
        min_scale: The smallest fraction of the learning rate to go down to.
    """

    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    patience: Count = 10
    rtol: Fraction = 1e-4
    atol: NonNegative = 0.0
    cooldown: Natural = 0
    min_scale: Fraction = 0.0


# The optimisers that would hardly move at the usual learning rate.
_OWN_RATES = {
    "adafactor": 0.01,
    "lamb": 0.01,
    "muon": 0.01,
    "prodigy": 1.0,
    "schedule_free_adamw": 0.0025,
    "schedule_free_sgd": 1.0,
}


class OptimizerSection(ConfigSection):
    """The optimiser. Its keys have the same meanings and defaults as in Optax.

    Attributes:
        type: `sgd`, `adam`, `adamw`, `adam_8bit`, `adabelief`, `adafactor`, `adagrad`,
            `ademamix`, `adopt`, `lamb`, `lion`, `muon`, `nadam`, `nadamw`, `prodigy`, `radam`,
            `rmsprop`, `schedule_free_adamw` or `schedule_free_sgd`.
        learning_rate: The learning rate, or its peak if there is a schedule. The default is 1 for
            `prodigy` and `schedule_free_sgd`, 0.0025 for `schedule_free_adamw`, and 0.01 for
            `adafactor`, `lamb` and `muon`.
        schedule: The name of a schedule, or a table with the keys of `[optimizer.schedule]`.
        plateau: A table with the keys of `[optimizer.plateau]`.
        b1: The decay rate of the first moment, for the Adam variants and `lion`. For the
            schedule-free types, how near the averaged weights the gradients are taken.
        b2: The decay rate of the second moment, for the Adam variants and `lion`.
        b3: The decay rate of the slow momentum, for `ademamix`.
        alpha: The weight of the slow momentum, for `ademamix`.
        eps: A small number that prevents division by zero, for the Adam variants, `adagrad`, `muon`
            and `rmsprop`.
        momentum: The momentum, for `sgd`, `rmsprop` and `adafactor`.
        nesterov: Use Nesterov momentum. It needs `momentum`.
        decay: The decay rate of the mean squared gradient, for `rmsprop`.
        weight_decay: Decoupled weight decay, for `adamw`, `adam_8bit`, `ademamix`, `lamb`,
            `lion`, `muon`, `nadamw`, `prodigy` and the schedule-free types.
        beta: The momentum of `muon`.
        ns_steps: The number of Newton-Schulz iterations in `muon`.
        consistent_rms: Scale the updates of `muon` to this root mean square. With 0.2, the learning
            rates that suit `adamw` carry over.
        adam_learning_rate: The rate at which `muon` trains all but 2-D weights, with Adam. It
            follows the schedule too. The default is `learning_rate`.
    """

    type: str = "adam"
    learning_rate: NonNegative = 1e-3
    schedule: Annotated[ScheduleSection, _short_for("type")] = ScheduleSection()
    plateau: PlateauSection | None = None
    b1: Fraction | None = None
    b2: Fraction | None = None
    b3: Fraction | None = None
    alpha: NonNegative | None = None
    eps: NonNegative | None = None
    momentum: Fraction | None = None
    nesterov: bool | None = None
    decay: Fraction | None = None
    weight_decay: NonNegative | None = None
    beta: Fraction | None = None
    ns_steps: Annotated[int, Field(ge=1, le=100)] | None = None
    consistent_rms: Annotated[float, Field(gt=0)] | None = None
    adam_learning_rate: NonNegative | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_default_rate(cls, keys: Any) -> Any:
        rate = _OWN_RATES.get(str(keys.get("type"))) if isinstance(keys, dict) else None
        return {"learning_rate": rate, **keys} if rate else keys


class TrainSection(ConfigSection):
    """The training settings, which are the arguments of `nnjax.fit`.

    Attributes:
        loss: `mse`, `mae`, `cross_entropy`, `binary_cross_entropy` or `file.py:function`. For
            several outputs give a list, with `"none"` for an output without a loss. The default is
            the loss that a loaded model was trained with.
        precision: `float32`, `float16`, `bfloat16`, or a table such as `{ compute = "float16",
            weights = "int8", loss_scale = 1024 }`. With `rounding = "stochastic"` in it, weights
            train without float32 master copies. The default is float32 for a new model, and a
            loaded model keeps its own.
        metrics: More metrics to compute on all of the data after each epoch: a list of `accuracy`,
            `precision`, `recall`, `f1`, `auc`, `mae`, `rmse`, `r2` and `file.py:function`.
        classes: The names of the classes, in the outputs' order. The labels may be these names or
            their indices. The default is the sorted names in the labels, if those are text.
        on_epoch: A `file.py:function` to call after each epoch, with the state and the history.
        devices: The number of accelerators on each host to split each batch across. The default is
            all of them.
        training_config: An onert-micro training config file, which says which layers of the model
            in `load` to train. It replaces `trainable`.
        regularizer: `{ l2 = k }` adds k/2 times the sum of the squared weights to the loss. Here,
            and in `weight_decay`, `bias_decay` and `clip_norm`, a table from name patterns to
            numbers can replace the number.
        tensorboard: Also write TensorBoard logs, to `tensorboard/` in the run folder. It needs the
            `tensorboard` extra.
    """

    loss: str | list[str] | None = None
    loss_weights: list[NonNegative] | None = None
    class_weight: Annotated[Any, BeforeValidator(_with_text_keys)] = None
    classes: Names | None = None
    metrics: Names | None = None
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
    ema: Fraction | None = None
    patience: Count | None = None
    min_delta: NonNegative = 0.0
    keep_best: bool = False
    monitor: str = "val_loss"
    monitor_mode: Literal["min", "max"] | None = None
    monitor_from: Natural = 0
    on_epoch: str | None = None
    checkpoint_every: Count | None = None
    keep_checkpoints: Count = 2
    tensorboard: bool = False

    @property
    def losses(self) -> list[str]:
        return [self.loss] if isinstance(self.loss, str) else self.loss or []


# Gradual pruning ends this far into the run, which leaves time for the model to recover.
PRUNING_FRACTION = 0.75


class PruneSection(ConfigSection):
    """The arguments of `nnjax.prune`. Without this section, nothing is pruned.

    Attributes:
        when: Prune gradually `during` training, or in one step `before` or `after` it.
        begin: The step at which gradual pruning starts.
        end: The step at which gradual pruning reaches the full sparsity. The default is three
            quarters of the way through the run.
    """

    sparsity: Any
    structure: str = "weights"
    when: Literal["before", "during", "after"] = "during"
    begin: Natural = 0
    end: Count | None = None


class QuantizeSection(ConfigSection):
    """The arguments of `nnjax.quantize`. Without this section, nothing is quantised.

    Attributes:
        when: `after` for post-training quantisation, or `before` for quantisation-aware training,
            which usually starts from a trained model in `load`.
        calibration: The number of training examples to calibrate activation ranges on. With 0, only
            the weights are quantised.
    """

    format: Any
    when: Literal["before", "after"] = "after"
    calibration: Natural = 1024
    method: str = "min_max"
    scales: str | None = None
    target: str | None = None
    io: str = "float"
    ranges: str = "moving"


class Config(ConfigSection):
    """The top-level keys, which come before any section.

    Attributes:
        extends: The path of a .toml or .yaml config to build on, or a list of them. Tables are
            merged key by key, and this file's values win.
        seed: The random seed for initial weights, shuffling, the validation split and dropout.
    """

    extends: Names | None = Field(None, exclude=True)  # a stored config stands alone
    seed: Seed = 0
    data: DataSection
    model: ModelSection
    optimizer: OptimizerSection | None = OptimizerSection()  # None: use the optimiser of model.ini
    train: TrainSection = TrainSection()
    prune: PruneSection | None = None
    quantize: QuantizeSection | None = None

    @model_validator(mode="before")
    @classmethod
    def _standardize_forecasts(cls, settings: Any) -> Any:
        """A new forecast standardises by default, or it would lose to repeating the last value."""
        match settings:
            case {"data": {"horizon": int()} as data, "model": {"layers": list()} as model}:
                if not (model.get("load") or model.get("weights")):
                    return {**settings, "data": {"standardize": True, **data}}
        return settings


# What a value should have been, by the type of pydantic's error.
_EXPECTED = {
    "bool_type": "true or false",
    "int_type": "a valid integer",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a table of keys",
    "model_type": "a table of keys",
    "literal_error": "{expected}",
    "greater_than": "greater than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
}


def validate_config(settings: Mapping[str, Any]) -> Config:
    """Check plain settings against the schema, and explain the most relevant mistake."""
    try:
        return Config.model_validate(settings)
    except pydantic.ValidationError as failure:
        raise _explain(min(failure.errors(), key=_rank)) from None


def is_turned_off(keys: Sequence[str], value: Any) -> bool:
    """Whether a value is `false` for a key that is optional and no flag. TOML has no null."""
    section: Any = Config
    field = None
    for key in keys:
        if not (field := section and section.model_fields.get(key)):
            return False
        section = _section_in(field.annotation)
    is_optional = field and field.default is None and bool not in typing.get_args(field.annotation)
    return value is False and bool(is_optional)


def _rank(error: Mapping[str, Any]) -> tuple[bool, int]:
    """Prefer an unknown key, which also causes a missing one, and then the deepest error."""
    return error["type"] != "extra_forbidden", -len(error["loc"])


def _explain(error: Mapping[str, Any]) -> NnjaxError:
    section, path = Config, []
    for key in error["loc"][:-1]:
        if key in section.model_fields:
            path.append(key)
            section = _section_in(section.model_fields[key].annotation) or section
    last = error["loc"][-1]
    if error["type"] == "extra_forbidden":
        return _unknown_key(".".join(path) or "the top level", last, section)
    place = ".".join([*path, last] if last in section.model_fields else path)
    if error["type"] == "missing":
        return NnjaxError(f"{place} is missing. Add it.")
    advice = error["msg"]
    if expected := _EXPECTED.get(error["type"]):
        advice = f"It should be {expected.format_map(error.get('ctx', {}))}"
    if place == "data.window":  # pydantic reports each member of a union apart
        advice = 'It should be a number of rows or samples, from 1 up, or "recording"'
    return NnjaxError(f"{place} is {error['input']!r}. {advice}.")


def _unknown_key(place: str, key: str, section: type[ConfigSection]) -> NnjaxError:
    homes = {f"[{name}]": _section_in(own.annotation) for name, own in Config.model_fields.items()}
    homes |= {"the top, before any section": Config}
    if found := [home for home, other in homes.items() if other and key in other.model_fields]:
        return NnjaxError(f"{place} has no key {key!r}. Move it under {' or '.join(found)}.")
    return NnjaxError(f"{place}: {unknown('key', key, section.model_fields)}")


def _section_in(annotation: Any) -> Any:
    """The section class that a field holds, perhaps as one member of a union."""
    options = (annotation, *typing.get_args(annotation))
    return next((o for o in options if isinstance(o, type) and issubclass(o, ConfigSection)), None)
