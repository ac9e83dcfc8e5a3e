"""Reading the weights of a checkpoint that has no provenance, as the first release wrote it.

That release stored frozen weights and a calibrated model's floats in the compute type, with a
master for what trained of them. It held a schedule-free optimiser's training weights in the model
itself, and let LoRA fill in pruned weights. It also chose other scales for integer weights.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjax.formats.affine import Affine
from nnjax.formats.encoded import FLOAT_TYPES, Weight
from nnjax.formats.registry import encode
from nnjax.nn.layer import Layer
from nnjax.nn.low_rank import LowRank
from nnjax.nn.model import Model, require_model
from nnjax.nn.pruned import pruned_weights
from nnjax.nn.quantized import Quantized
from nnjax.nn.structure import Place, placed, rewritten, subtree
from nnjax.train.trainable import Trainable, select

Arrays = Mapping[str, np.ndarray]

_TRAINING_WEIGHTS = "/training_weights/"


def as_stored(arrays: Arrays, account: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Stand-ins for this run's arrays, with the names and types that they had in that release."""
    stored = {name: x for name, x in arrays.items() if _TRAINING_WEIGHTS not in name}
    for name, array in arrays.items():
        weight = name.partition("/params/")[2]
        then = account["layout"].get(name, "").partition("[")[0]
        if not weight or then == array.dtype.name or {then, array.dtype.name} - set(FLOAT_TYPES):
            continue
        master, units = _master_of(weight, account), _units_of(weight, account)
        if units or master not in arrays:
            stored[name] = np.empty(array.shape, FLOAT_TYPES[then])
        if master and (units or master not in arrays):
            stored[master] = np.empty(array[units].shape, np.float32)
    return stored


def upgraded(stored: Arrays, arrays: Arrays, account: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """What was read in the form of `as_stored`, with the names and types of `arrays`."""
    current = {}
    for name, array in arrays.items():
        _, is_copy, weight = name.partition(_TRAINING_WEIGHTS)
        source = f"model/params/{weight}" if is_copy else name
        current[name] = stored[source].astype(array.dtype)
        weight = source.removeprefix("model/params/")
        if (master := _master_of(weight, account)) and master not in arrays:
            current[name][_units_of(weight, account)] = stored[master]
    return current


def as_released(
    model: Model, layout: Mapping[str, str], trainable: Trainable | None, seed: int
) -> Model:
    """A run's starting model in the form that the same program gave it in that release.

    Only its layers and shapes matter: the checkpoint, which has `layout`, holds every value.
    """
    require_model(model)
    params, state = model.params, model.state

    def released(place: Place, layer: Layer) -> Layer:
        nonlocal params, state
        if not isinstance(layer, Quantized):
            return _unstacked(layer)
        home, own = "".join(f"{name}/" for name in place.home), subtree(params, place.home)
        if isinstance(own.get("weight"), Affine):
            weight = _released_weight(own["weight"], f"model/params/{home}weight", layout)
            params = placed(params, place.home, own | {"weight": weight})
        if layer.pruned and f"model/state/{home}kept" not in layout:  # pruned, in a dense format
            rest = {k: v for k, v in subtree(state, place.home).items() if k != "kept"}
            layer, state = dataclasses.replace(layer, pruned=False), placed(state, place.home, rest)
        return dataclasses.replace(layer, value_types=())

    network = rewritten(model.network, released)
    model = dataclasses.replace(model, network=network, params=params, state=state)
    return _with_released_lora(model, trainable, seed)


def _released_weight(weight: Affine, name: str, layout: Mapping[str, str]) -> Weight:
    """Dense layers had a scale for each unit, and int4 depthwise weights stayed packed."""
    packed = f"uint8[{(math.prod(weight.shape) + 1) // 2}]"
    was_packed = weight.format == "int8" and layout.get(f"{name}/codes") == packed
    was_per_unit = layout.get(f"{name}/scale") == f"float32[{weight.form.units}]"
    if not was_packed and not (was_per_unit and weight.per_tensor):
        return weight
    return encode(
        weight,
        "int4" if was_packed else weight.format,
        output_axis=weight.output_axis,
        scales="per_unit" if was_per_unit else "per_tensor",
    )


def _unstacked(layer: Any) -> Layer:
    """The stacked layers of a Flax module shared their scales."""
    if not layer._stacked_axes():
        return layer
    if isinstance(layer, LowRank):
        return dataclasses.replace(layer, layer=_unstacked(layer.layer))
    return dataclasses.replace(layer, stacked=())


def _with_released_lora(model: Model, trainable: Trainable | None, seed: int) -> Model:
    """The model with the LoRA that `trainable` asks for, which adapts its pruned places too."""
    if trainable == "auto" or not pruned_weights(model):
        return model

    def dense(_: Place, layer: Layer) -> Layer:
        return dataclasses.replace(layer, pruned=()) if isinstance(layer, LowRank) else layer

    adapted, _ = select(trainable, model, seed)
    return dataclasses.replace(adapted, network=rewritten(adapted.network, dense))


def _master_of(weight: str, account: Mapping[str, Any]) -> str | None:
    name = f"opt_state/1/inner/masters/{weight}"
    return name if name in account["layout"] else None


def _units_of(weight: str, account: Mapping[str, Any]) -> tuple[slice, ...]:
    """The index of those that train, which is empty unless they are a range."""
    if not (units := account["signature"].get(f"the units of {weight} that train")):
        return ()
    start, stop, axis = units
    return (*[slice(None)] * axis, slice(start, stop))
