"""Finding the mistakes in a config that the schema cannot, without waiting for JAX's import.

`names.json` lists the built-in layers' keys, the activations, losses, metrics and formats.
`python -m docs.generate` writes it. Other values, and the names of users' own layers, are
checked later by the library.
"""

import json
import re
from collections.abc import Collection, Mapping
from importlib import resources
from typing import Any

from nnjax.config.schema import Config, ConfigSection, FileSection, ModelSection, OptimizerSection
from nnjax.config.user_code import names_function
from nnjax.errors import NnjaxError, listing, located, require_choice, require_keys

# Each type is a function in optax, optax.contrib or nnjax.optim, with the arguments to offer.
OPTIMIZER_KEYS = {
    "sgd": ("momentum", "nesterov"),
    "adam": ("b1", "b2", "eps"),
    "adamw": ("b1", "b2", "eps", "weight_decay"),
    "adam_8bit": ("b1", "b2", "eps", "weight_decay"),
    "adabelief": ("b1", "b2", "eps"),
    "adafactor": ("momentum",),
    "adagrad": ("eps",),
    "ademamix": ("b1", "b2", "b3", "alpha", "eps", "weight_decay"),
    "adopt": ("b1", "b2", "eps"),
    "lamb": ("b1", "b2", "eps", "weight_decay"),
    "lion": ("b1", "b2", "weight_decay"),
    "muon": ("beta", "ns_steps", "eps", "weight_decay", "consistent_rms", "adam_learning_rate"),
    "nadam": ("b1", "b2", "eps"),
    "nadamw": ("b1", "b2", "eps", "weight_decay"),
    "prodigy": ("b1", "b2", "eps", "weight_decay"),
    "radam": ("b1", "b2", "eps"),
    "rmsprop": ("decay", "eps", "momentum", "nesterov"),
    "schedule_free_adamw": ("b1", "b2", "eps", "weight_decay"),
    "schedule_free_sgd": ("b1", "weight_decay"),
}
SCHEDULE_KEYS = {
    "constant": (),
    "cosine": ("steps", "final_rate"),
    "linear": ("steps", "final_rate"),
    "exponential": ("steps", "factor"),
    "step": ("boundaries", "factor"),
}


def require_valid(config: Config) -> None:
    """Raise at the first mistake that shows without reading data or running the user's code."""
    names = json.loads((resources.files(__package__) / "names.json").read_bytes())
    if config.model.ini is None:
        _require_one_model(config.model)
    if not config.model.imports:
        with located("model"):
            _require_known_layers(config.model.layers, "layers", names)
    for loss in config.train.losses:
        if loss != "none" and not names_function(loss):
            require_choice("loss", loss, names["losses"])
    for metric in config.train.metrics or ():
        if not names_function(metric):
            require_choice("metric", re.sub(r"^output_\d+_", "", metric), names["metrics"])
    if config.data.split_seed is not None and not isinstance(config.data.validation, float):
        raise NnjaxError("data.split_seed needs data.validation to be a fraction. Remove it.")
    if config.data.hold_out and not config.data.group:
        raise NnjaxError("data.hold_out names values of data.group, which is missing. Set it.")
    if config.data.hold_out and isinstance(config.data.validation, FileSection):
        raise NnjaxError("data.hold_out and data.validation both name data. Give only one.")
    if (config.data.normal or config.data.anomaly_quantile) and not config.data.autoencoder:
        raise NnjaxError("data.normal and data.anomaly_quantile need autoencoder = true. Set it.")
    if config.data.autoencoder and not (config.data.validation or config.data.hold_out):
        raise NnjaxError(
            "data.autoencoder needs validation data, to fit its threshold to examples that it has "
            "not learnt. Set data.validation, to 0.2 for example."
        )
    if config.optimizer:
        require_optimizer_keys(config.optimizer)
    if isinstance(precision := config.train.precision, str) and precision not in names["formats"]:
        with located("precision"):
            require_choice("float type", precision, names["float_types"])


def _require_one_model(settings: ModelSection) -> None:
    is_by_name = str(settings.weights).lower().endswith((".safetensors", ".gguf"))
    if settings.weights is not None and settings.load is None and not is_by_name:
        raise NnjaxError("weights goes with an .ini, unless it is a .safetensors or a .gguf.")
    if settings.up_to is not None and settings.load is None:
        raise NnjaxError("model.up_to cuts the model in model.load. Give both, or remove it.")
    wiring = settings.model_dump(include={"input_names", "outputs"}, exclude_none=True)
    options = {*wiring, "up_to", "weights", "imports"}
    given = list(settings.model_dump(exclude_none=True, exclude=options))
    if wiring and "layers" not in given:
        raise NnjaxError(f"model.{next(iter(wiring))} needs model.layers. Give both, or remove it.")
    if len(given) != 1 and given != ["layers", "load"]:
        raise NnjaxError(
            f"[model] has {' and '.join(given) or 'no keys'}. "
            "Give one of layers, load and function, or layers to put after a load."
        )


def _require_known_layers(value: Any, place: str, names: Mapping[str, Any]) -> None:
    """Check the types, keys and activations of the layers that a value holds, however deep."""
    if isinstance(value, list):
        for i, item in enumerate(value):
            _require_known_layers(item, f"{place}[{i}]", names)
    elif isinstance(value, Mapping) and isinstance(kind := value.get("type"), str):
        with located(place):
            if "." not in kind:
                require_choice("layer type", kind, layers := names["layers"])
                known, required = layers[kind]["keys"], layers[kind]["required"]
                others = "type", *names["wiring"]
                given = [key for key in value if key not in others or key in known]
                require_keys(kind, given, known, required)
                if (activation := value.get("activation")) is not None:
                    require_choice("activation", activation, names["activations"])
            for key, inner in value.items():
                _require_known_layers(inner, key, names)


def require_optimizer_keys(settings: OptimizerSection) -> None:
    with located("optimizer"):
        _require_keys_of_type(settings, OPTIMIZER_KEYS, ["learning_rate", "schedule", "plateau"])
        if settings.plateau and not (settings.plateau.rtol or settings.plateau.atol):
            raise NnjaxError("plateau has rtol and atol of 0. Make one of them positive.")
        if settings.nesterov and not settings.momentum:
            raise NnjaxError("nesterov needs a momentum. Add one, such as momentum = 0.9.")
        if settings.type.startswith("schedule_free"):
            if settings.b1 == 0:
                raise NnjaxError(f"{settings.type} divides by b1. Give one above 0, such as 0.9.")
            if settings.plateau:  # it would scale the step of only one of the two sets of weights
                raise NnjaxError(f"{settings.type} averages in place of a decay. Remove plateau.")
    with located("optimizer.schedule"):
        _require_keys_of_type(settings.schedule, SCHEDULE_KEYS, ["warmup_steps"])


def _require_keys_of_type(
    section: ConfigSection, by_type: Mapping[str, Collection[str]], shared: Collection[str]
) -> None:
    given = section.model_dump(exclude_none=True, exclude=set(shared))
    require_choice("type", kind := given.pop("type"), by_type)
    for key in given:
        if key not in by_type[kind]:
            hint = " Use adamw, or set weight_decay under [train]." * (key == "weight_decay")
            takes = listing([*shared, *by_type[kind]])
            raise NnjaxError(f"{kind} has no key {key!r}. It takes: {takes}.{hint}")
