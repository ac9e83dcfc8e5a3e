"""The [model] section as a model."""

from typing import Any

from nnjax.config.python import named_function
from nnjax.config.schema import Config, Network
from nnjax.errors import NnjaxError, located
from nnjax.files import load
from nnjax.nn import Layer, Sequential, Standardize
from nnjax.nn.adapters import as_layer
from nnjax.nn.model import Model
from nnjax.nn.settings import from_settings, is_wired
from nnjax.nn.structure import single_layers


def network_or_model(settings: Network) -> Layer | Model:
    if settings.weights is not None and settings.load is None:
        raise NnjaxError("weights goes with an .ini, or with a model in load. Remove it.")
    wiring = settings.model_dump(include={"input_names", "outputs"}, exclude_none=True)
    given = list(settings.model_dump(exclude_none=True, exclude={*wiring, "weights", "imports"}))
    if wiring and given != ["layers"]:
        raise NnjaxError(f"model.{next(iter(wiring))} wires model.layers. Give it only with those.")
    if len(given) != 1:
        raise NnjaxError(
            f"[model] has {' and '.join(given) or 'no keys'}. "
            "Give one of layers, load and function."
        )
    if settings.load is not None:
        return load(settings.load, weights=settings.weights)
    if settings.function is not None:
        built = named_function(settings.function)()
        with located(settings.function):
            return built if isinstance(built, Model) else as_layer(built)
    with located("model"):
        is_graph = wiring or any(map(is_wired, settings.layers or ()))
        kind = "nnjax.graph" if is_graph else "sequential"
        return from_settings({"type": kind, "layers": settings.layers, **wiring})


def model_for(start: Layer | Model, inputs: tuple[Any, ...], config: Config) -> Model:
    network = start.network if isinstance(start, Model) else start
    standardizes = any(isinstance(layer, Standardize) for _, layer in single_layers(network))
    if config.data.standardize and not standardizes:
        if isinstance(start, Model):
            raise NnjaxError(
                "data.standardize is true, but this model's weights were made for inputs as they "
                "are. Remove it."
            )
        if len(inputs) > 1:
            raise NnjaxError(
                f"data.standardize takes one input, but there are {len(inputs)}. "
                "Remove it, and give each input that needs one a standardize layer of its own."
            )
        network = Sequential(
            Standardize(), *(network.layers if isinstance(network, Sequential) else [network])
        )
    with located("model"):
        return (
            start if isinstance(start, Model) else Model.create(network, *inputs, seed=config.seed)
        )
