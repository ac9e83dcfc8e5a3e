"""Choosing each weight's format and kind of scales, and each op's integer type."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnjax import nn
from nnjax.compress.calibration import Samples
from nnjax.errors import NnjaxError, located, require_choice
from nnjax.formats.encoded import FLOAT_TYPES, as_float32
from nnjax.formats.registry import FORMATS
from nnjax.graph.expand import primitive_ops
from nnjax.graph.ir import FlatGraph, Op, Tensor
from nnjax.graph.sound import sound_ops
from nnjax.nn.layers.requantize import Requantize
from nnjax.nn.model import Model
from nnjax.nn.quantized.operators import integer_operator
from nnjax.nn.scan import StepInputs, StepOutputs
from nnjax.nn.weights import NamedWeight
from nnjax.ops.integer.formulas import is_available
from nnjax.patterns import KeyPath, assign, matching, subtree, with_subtree
from nnjax.targets.runtimes import Target

Formats = str | Mapping[str, str]

# The type of the activations that goes with each weight format. `int16` has int8 weights.
ACTIVATION_DTYPES = {"int8": "int8", "int4": "int8", "uint8": "uint8", "int16": "int16"}

# The largest quantised weight of each format.
_MAX_WEIGHT = {"int8": 127, "int16": 127, "int4": 7}
# By what factor a per-tensor scale may enlarge a unit's quantisation step, or the outputs' error.
_HARMLESS_RATIO = {"int8": 8, "int16": 8, "int4": 4}
# A root mean square error, as a fraction of the outputs' standard deviation.
_HARMLESS_ERROR = 0.03


class FormatChoice(NamedTuple):
    """A weight's format, and whether a pattern named the weight, so that it must fit."""

    format: str
    is_named: bool


def format_table(formats: Formats) -> dict[str, str]:
    """The `format` argument of `quantize`, as a dict from pattern to format."""
    if not isinstance(formats, str | Mapping):
        formats = str(getattr(formats, "__name__", formats))
    table = {"*": formats} if isinstance(formats, str) else dict(formats)
    for format in table.values():
        require_choice("format", format, [*FORMATS, "int16"])
    return table


def choose_formats(formats: Formats, weights: Mapping[str, NamedWeight]) -> dict[str, FormatChoice]:
    """The format of each selected weight. Only float formats apply to biases and other vectors."""
    table = format_table(formats)
    with located("format"):
        selected: dict[str, FormatChoice] = assign(
            {pattern: FormatChoice(format, pattern != "*") for pattern, format in table.items()},
            weights,
        )
    choices = {
        name: choice
        for name, choice in selected.items()
        if choice.format in FLOAT_TYPES or weights[name].output_axis is not None
    }
    for pattern, format in table.items():
        needs_matrix = pattern != "*" and format not in FLOAT_TYPES
        if needs_matrix and not choices.keys() & matching(pattern, weights):
            raise NnjaxError(
                f"format: {pattern!r} selects no matrix or kernel, and only those can be {format}. "
                "Give it a float format, or leave it out."
            )
    return choices


def activation_dtypes(
    graph: FlatGraph,
    formats: Mapping[KeyPath, str],
    default: str | None,
    target: Target,
    expandable: Collection[KeyPath] = (),
    bypasses: bool = False,
) -> tuple[dict[KeyPath, str], list[str]]:
    """The integer type of each op that is to be quantised, and the names of those that cannot be.

    Args:
        formats: The weight format of each layer with a matrix. Other ops follow their inputs.
        default: The type for an op without a matrix whose inputs are floats, if there is one.
        expandable: The ops that count as quantisable if all the ops of their expansion are.
        bypasses: Whether the inputs stay in floats wherever they bypass the layers with weights.
    """
    dtypes: dict[KeyPath, str] = {}
    in_floats, wide, on_sound = [], wide_ops(graph), sound_ops(graph)
    kept = on_sound | _bypass_ops(graph) if bypasses else on_sound

    def dtype_of(tensor: Tensor) -> str | None:
        origin = graph.origin(tensor)
        if origin.quant:
            return origin.quant.dtype
        return None if origin.source is None else dtypes.get(origin.source)

    for op in filter(_needs_quantizing, graph):
        if op.layer.weight_roles():
            dtype = ACTIVATION_DTYPES.get(formats.get(op.owner, ""))
        elif type(op.layer) is Requantize:
            dtype = _dtype_of_nearest_weight(op.owner, formats)
        else:
            dtype = next(filter(None, map(dtype_of, op.inputs)), default)
        if dtype == "int8" and op.path in wide and formats.get(op.owner) != "int4":
            dtype = "int16" if target.runs("fully_connected", "int16", "int8") else dtype
        if dtype is None or op.path in kept:
            continue
        parts = (op.path in expandable and primitive_ops(op)) or [op]
        if all(_runs_on_integers(part, dtype, target) for part in filter(_needs_quantizing, parts)):
            dtypes[op.path] = dtype
        else:
            in_floats.append(op.name)
    return dtypes, in_floats


def wide_ops(graph: FlatGraph) -> set[KeyPath]:
    """The ops that compute in 16 bits in an int8 model, because a `Requantize` asks for that.

    So does the whole step of a loop that has none, such as an imported one.
    """
    wide = set[KeyPath]()
    for first in graph.loops:
        step = [op for op in graph if op.path[: len(first)] == (*first[:-1], "step")]
        if not any(type(op.layer) is Requantize for op in step):
            wide.update(op.path for op in step)
    for op in graph:
        beside = (x.source for x in op.inputs if x.source and x.source[:-1] == op.path[:-1])
        if op.layer.wide if type(op.layer) is Requantize else not wide.isdisjoint(beside):
            wide.add(op.path)
    return wide


def _bypass_ops(graph: FlatGraph) -> set[KeyPath]:
    """The outermost ops that an input reaches without passing through a layer with weights."""
    found: set[KeyPath] = set()
    for op in graph:
        is_reached = any(x.source is None or x.source in found for x in op.inputs)
        if is_reached and len(op.path) == 1 and not op.layer.weight_roles():
            found.add(op.path)
    return found


def _dtype_of_nearest_weight(path: KeyPath, formats: Mapping[KeyPath, str]) -> str | None:
    """The activations' type for the first weight in the innermost container that has any."""
    for depth in reversed(range(len(path))):
        for owner, format in formats.items():
            if owner[:depth] == path[:depth]:
                return ACTIVATION_DTYPES.get(format)
    return None


def may_run_on_boards(target: Target) -> bool:
    """Whether a model for this target may end up in tflite-micro.

    The copies of it on many boards give all units of a dense layer the first unit's scale.
    """
    return target.name in (None, "tflm")


def default_scales(operator: str, dtype: str, format: str, target: Target) -> str:
    """The kind of scales for an operator with `dtype` activations and weights in `format`."""
    is_integer_dense = operator == "fully_connected" and dtype != "float32"
    if format == "uint8" or (is_integer_dense and may_run_on_boards(target)):
        return "per_tensor"
    key = operator, dtype, format
    return "per_unit" if target.runs(*key, "per_unit") or not target.runs(*key) else "per_tensor"


def layers_needing_unit_scales(
    model: Model, formats: Mapping[KeyPath, str], samples: Samples
) -> list[KeyPath]:
    """The dense layers among `formats` in which a per-tensor scale would spoil the outputs.

    A batch norm folded into a unit that hardly varies, for example, makes its weights so large
    that the other units' weights round to a few values.
    """
    weights = {
        path: np.asarray(as_float32(subtree(model.params, path)["weight"]))
        for path in formats
        if formats[path] in _MAX_WEIGHT
    }
    uneven = {path: w for path, w in weights.items() if _has_uneven_units(w, formats[path])}
    if not uneven or samples.count == 1:
        return []

    def outputs(changed: Mapping[KeyPath, np.ndarray]) -> list[np.ndarray]:
        params = model.params
        # All of them are replaced each time, so that the runs share one compiled program.
        for path, weight in {**uneven, **changed}.items():
            params = with_subtree(params, path, subtree(params, path) | {"weight": weight})
        return samples.outputs(dataclasses.replace(model, params=params))

    def is_spoilt(path: KeyPath) -> bool:
        format = formats[path]
        shared, own = (outputs({path: _fake_quantize(uneven[path], format, a)}) for a in (None, 0))
        return is_much_worse(shared, own, exact, _HARMLESS_ERROR, _HARMLESS_RATIO[format])

    exact = outputs({})
    return list(filter(is_spoilt, uneven))


def is_much_worse(
    outputs: Sequence[np.ndarray],
    others: Sequence[np.ndarray],
    exact: Sequence[np.ndarray],
    harmless_error: float,
    ratio: float,
) -> bool:
    """Whether an output's error matters, and is over `ratio` times that of the one in `others`.

    `harmless_error` is a fraction of the exact output's standard deviation.
    """
    return any(
        _rms(a - y) > harmless_error * _rms(y - y.mean(0 if len(y) > 1 else None))
        and _rms(a - y) > ratio * _rms(b - y)
        for a, b, y in zip(outputs, others, exact, strict=True)
    )


def _needs_quantizing(op: Op) -> bool:
    return not (
        op.quantized
        or op.keeps_values
        or op.traits.stays_float32
        or op.traits.converts_type
        or type(op.layer) in (StepInputs, StepOutputs)
    )


def _runs_on_integers(op: Op, dtype: str, target: Target) -> bool:
    """Whether the target has the op's operators. A matmul's formats are checked when encoding."""
    if integer_operator(op.layer, len(op.inputs)) is None:
        return False
    wrapper = nn.Quantized(op.layer, dtype=dtype)
    needed = {wrapper.unfused_activation} - {"none"}
    if op.traits.takes_indices:
        return is_available("gather", dtype.replace("int16", "int8"), target)
    if not op.layer.weight_roles() and not isinstance(op.layer, nn.Activation):
        needed.add(wrapper.operator(len(op.inputs)).name)
    return all(is_available(name, dtype, target) for name in needed)


def _has_uneven_units(weight: np.ndarray, format: str) -> bool:
    peaks = np.abs(weight).max(0)
    return bool(((peaks > 0) & (peaks < peaks.max() / _HARMLESS_RATIO[format])).any())


def _fake_quantize(weight: np.ndarray, format: str, axis: int | None) -> np.ndarray:
    scale = np.maximum(np.abs(weight).max(axis) / _MAX_WEIGHT[format], np.finfo(np.float32).tiny)
    return np.round(weight / scale) * scale


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))
