"""Choosing between one scale for a weight and one for each of its units."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from nnjax.compress.calibration import Samples
from nnjax.data.mapped import take
from nnjax.formats.encoded import widened
from nnjax.formats.targets import Target
from nnjax.nn.model import Model
from nnjax.nn.structure import Path, placed, subtree

_EXAMPLES = 128
# For each format, its largest value, and how many times larger sharing a scale may make a unit's
# steps or the outputs' error.
_LARGEST = {"int8": 127, "int16": 127, "int4": 7}
_HARMLESS_RATIO = {"int8": 8, "int16": 8, "int4": 4}
# A root mean square, as a fraction of the outputs' standard deviation.
_HARMLESS_ERROR = 0.03


def is_for_boards(target: Target) -> bool:
    """Whether a model may end up in tflite-micro.

    The copies on many boards give all units of a dense layer the first unit's scale.
    """
    return target.name in (None, "tflm")


def default_scales(operation: tuple[str, str, str], target: Target) -> str:
    """The kind of scales for an operator, its type of activations and its weight's format."""
    operator, dtype, format = operation
    is_calibrated_dense = operator == "fully_connected" and dtype != "float32"
    if format == "uint8" or (is_calibrated_dense and is_for_boards(target)):
        return "per_tensor"
    is_run = target.runs(*operation, "per_unit") or not target.runs(*operation)
    return "per_unit" if is_run else "per_tensor"


def needing_unit_scales(model: Model, formats: Mapping[Path, str], samples: Samples) -> list[Path]:
    """Those of a float model's dense layers in which one scale would spoil its outputs.

    A batch norm folded into a unit that hardly varies, for example, makes its weights so large
    that the other units' round to a few values.
    """
    layers = [path for path in formats if formats[path] in _LARGEST]
    weights = {path: np.asarray(widened(subtree(model.params, path)["weight"])) for path in layers}
    uneven = {path: w for path, w in weights.items() if _is_uneven(w, formats[path])}
    count = len(jax.tree.leaves(samples.inputs)[0])
    if not uneven or count == 1:
        return []
    rows = np.linspace(0, count - 1, min(count, _EXAMPLES)).astype(int)
    inputs, mask = take((samples.inputs, samples.mask), rows)
    floats = model.params
    for path, weight in uneven.items():  # so that all runs share one compiled program
        floats = placed(floats, path, subtree(floats, path) | {"weight": weight})

    def outputs(path: Path, weight: np.ndarray) -> list[np.ndarray]:
        params = placed(floats, path, subtree(floats, path) | {"weight": weight})
        changed = dataclasses.replace(model, params=params, precision="float32")
        return [np.asarray(y, np.float64) for y in jax.tree.leaves(changed(*inputs, mask=mask))]

    def is_spoilt(path: Path, weight: np.ndarray) -> bool:
        format = formats[path]
        shared, own = (outputs(path, _rounded(weight, format, axis)) for axis in (None, 0))
        return any(
            _size(a - y) > _HARMLESS_ERROR * _size(y - y.mean(0))
            and _size(a - y) > _HARMLESS_RATIO[format] * _size(b - y)
            for y, a, b in zip(outputs(path, weight), shared, own, strict=True)
        )

    return [path for path, weight in uneven.items() if is_spoilt(path, weight)]


def _is_uneven(weight: np.ndarray, format: str) -> bool:
    peaks = np.abs(weight).max(0)
    return bool(((peaks > 0) & (peaks < peaks.max() / _HARMLESS_RATIO[format])).any())


def _rounded(weight: np.ndarray, format: str, axis: int | None) -> np.ndarray:
    scale = np.maximum(np.abs(weight).max(axis) / _LARGEST[format], np.finfo(np.float32).tiny)
    return np.round(weight / scale) * scale


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))
