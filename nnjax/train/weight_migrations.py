"""Reading the weights of a checkpoint that has no provenance, as the first release wrote it.

That release stored frozen weights and a calibrated model's floats in the compute type, with a
master for what trained of them. It held a schedule-free optimiser's training weights in the model
itself, and let LoRA fill in pruned weights.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjax.formats.encoded import FLOAT_TYPES
from nnjax.nn.layer import Layer
from nnjax.nn.low_rank import LowRank
from nnjax.nn.model import Model
from nnjax.nn.pruned import pruned_weights
from nnjax.nn.structure import Place, rewritten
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


def with_released_lora(model: Model, trainable: Trainable | None, seed: int) -> Model:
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
