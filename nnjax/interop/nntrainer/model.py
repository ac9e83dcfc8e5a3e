"""An .ini with its .bin as a Model, and a Model's weights as a .bin."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.compress.merging import merge_lora
from nnjax.errors import NnjaxError, listing, located
from nnjax.formats.encoded import decoded, format_of, is_encoded
from nnjax.interop.nntrainer.blueprint import Blueprint
from nnjax.interop.nntrainer.data_sections import data_paths
from nnjax.interop.nntrainer.layers import NntrainerIni
from nnjax.interop.nntrainer.recipe import Recipe
from nnjax.interop.nntrainer.section import warning_of_notes
from nnjax.interop.nntrainer.slots import Slot
from nnjax.interop.nntrainer.syntax import Sections, read_sections
from nnjax.interop.nntrainer.translation import translated
from nnjax.interop.nntrainer.weights_file import WeightsFile
from nnjax.limits import require_modest
from nnjax.nn.model import Model, Task, require_model
from nnjax.nn.structure import single_layers
from nnjax.patterns import map_named, named_leaves


@dataclasses.dataclass(frozen=True)
class Ini:
    """All that an .ini says: the network, and how to train it."""

    blueprint: Blueprint
    recipe: Recipe

    @classmethod
    def of(cls, sections: Sections) -> Self:
        with warning_of_notes() as notes:
            data_paths(sections, notes)  # a mistake there is refused even where no data is needed
            blueprint = translated(sections, notes)
            return cls(blueprint, Recipe.of(sections, blueprint, notes))

    def read_weights(self, path: Path) -> WeightsFile:
        with located(path):
            return WeightsFile.read(path, self.blueprint.slots)

    def model(self, saved: WeightsFile | None = None, seed: int = 0) -> Model:
        """With these weights, or with NNTrainer's initialisers."""
        blueprint = self.blueprint
        require_modest("the weights in all", (sum(slot.size for slot in blueprint.slots),))
        template = jax.eval_shape(
            lambda: Model.create(
                blueprint.network, *(jnp.zeros((1, *port.shape)) for port in blueprint.inputs)
            )
        )
        slots = {slot.path: slot for slot in blueprint.slots}

        def filled(path: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            slot = slots[path]
            stored = saved.weights[slot.name] if saved else slot.initial(seed)
            native = slot.to_native(stored, like.shape)
            return jax.device_put(native.astype(like.dtype) if slot.is_state else native)

        return dataclasses.replace(
            template,
            params=map_named(filled, template.params),
            state=map_named(filled, template.state),
            precision=blueprint.compute,
            task=Task(loss=blueprint.loss_name),
        )


def read_ini(path: Path, weights: Path | None = None) -> Model:
    ini = Ini.of(read_sections(path))
    return ini.model(ini.read_weights(weights) if weights else None)


def blueprint_of(model: Model) -> Blueprint | None:
    """That of the .ini which a model was made from, if it was, and is not part of a larger one."""
    for path, layer in single_layers(model.network):
        if isinstance(layer, NntrainerIni) and len(path) == 1:
            return translated({name: dict(keys) for name, keys in layer.sections}, [])
    return None


def loss_of(model: Model) -> Any:
    """The loss that a model remembers. That of its .ini comes before nnjax's of the same value."""
    blueprint = blueprint_of(model)
    if blueprint and model.task.loss in (None, blueprint.loss_name):
        return blueprint.loss
    return model.task.loss


def remembering(model: Model, loss: Any) -> Model:
    """A model keeps a loss only by name, so that of an .ini goes by the name of its equal."""
    blueprint = blueprint_of(model)
    if not blueprint or loss != blueprint.loss:
        return model
    return dataclasses.replace(
        model, task=dataclasses.replace(model.task, loss=blueprint.loss_name)
    )


def to_bin(model: Model) -> bytes:
    require_model(model)
    blueprint = blueprint_of(model)
    if blueprint is None:
        raise NnjaxError(
            "a .bin can only be read with its .ini, and this model was not made from one. "
            "Export it as .safetensors."
        )
    # Only a file saved for inference has narrow batch norms, and such a one is written back so.
    params = named_leaves(model.params, is_encoded)
    norms = [params[s.path] for s in blueprint.slots if s.wide_in_training and s.path in params]
    training = not any(format_of(weight) == "float16" for weight in norms)
    return WeightsFile(stored_weights(model, blueprint.slots, training=training)).to_bytes()


def stored_weights(model: Model, slots: Sequence[Slot], *, training: bool) -> dict[str, np.ndarray]:
    """A model's weights and state in the order, shapes and types of a .bin."""
    arrays = named_leaves(merge_lora(model).params, is_encoded) | named_leaves(model.state)
    _require_same_weights(arrays, slots)

    def stored(slot: Slot) -> np.ndarray:
        values = slot.to_stored(np.asarray(decoded(arrays[slot.path])))
        with np.errstate(over="ignore"):
            narrowed = values.astype(slot.stored_type(training=training), copy=False)
        if narrowed is not values and (np.isinf(narrowed) & np.isfinite(values)).any():
            raise NnjaxError(
                f"{slot.path} holds values too large for FP16, in which the .ini stores it. "
                "Set model_tensor_type = FP32-FP32, and train again."
            )
        return narrowed

    return {slot.name: stored(slot) for slot in slots}


def _require_same_weights(arrays: Mapping[str, Any], slots: Sequence[Slot]) -> None:
    sizes = {path: int(np.prod(array.shape)) for path, array in arrays.items()}
    if changed := sizes.items() ^ {(slot.path, slot.size) for slot in slots}:
        raise NnjaxError(
            f"the model no longer has the weights of its .ini: {listing(sorted(dict(changed)))}. "
            "Export it as .safetensors."
        )
