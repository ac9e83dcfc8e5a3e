"""Reading the weights of a checkpoint that has no provenance, as the first release wrote it.

That release stored frozen weights in the compute type, and kept a master for a range of units in
such a weight. It also held a schedule-free optimiser's training weights in the model itself.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjax.formats.encoded import FLOAT_TYPES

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
        if units or not master:
            stored[name] = np.empty(array.shape, FLOAT_TYPES[then])
        if units and master:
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


def _master_of(weight: str, account: Mapping[str, Any]) -> str | None:
    name = f"opt_state/1/inner/masters/{weight}"
    return name if name in account["layout"] else None


def _units_of(weight: str, account: Mapping[str, Any]) -> tuple[slice, ...]:
    """The index of those that train, which is empty unless they are a range."""
    if not (units := account["signature"].get(f"the units of {weight} that train")):
        return ()
    start, stop, axis = units
    return (*[slice(None)] * axis, slice(start, stop))
