"""Whether a table's numbers suit the float types and the layers that they pass through."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from nnjax import nn
from nnjax.data.table import Table, leave_out
from nnjax.errors import NnjaxError, listing
from nnjax.nn.dense import Product
from nnjax.nn.layer import Layer, State
from nnjax.nn.model import Model
from nnjax.nn.structure import single_layers, subtree, undistributed

_FLOAT16_MOST = float(np.finfo(np.float16).max)

# Rounding errors, as shares of a column's standard deviation.
_NOTICEABLE, _RUINOUS = 0.01, 0.1
# New layers give about 1, and Adam moves a weight by about its learning rate at each step.
_FAR_FROM_NEW_OUTPUTS = 1000


def require_told_apart(table: Table, name: str, values: np.ndarray) -> None:
    """Standardising cannot bring back what float32 has lost of a timestamp or a long id."""
    known = ~np.isnan(values)
    values = values[known]
    error = np.abs(values - values.astype(np.float32)).max(initial=0)
    if not error or error <= _NOTICEABLE * (deviation := values.std()):
        return
    # 0.3 beside 0.30000000000000004 is a constant, but ids may differ where float64 sees none.
    if np.ptp(values) <= 1e-14 * abs(values[0]) and (
        abs(values[0]) < 1e14 or len(table.columns[name].filter(known).unique()) == 1
    ):
        return
    message = (
        f"column {name!r} runs from {values.min():.17g} to {values.max():.17g}, and float32 would "
        f"move such values by up to {error:.3g}, which blurs their differences. Subtract a "
        f"constant from it or, if it is an id or a time, {leave_out([name])}."
    )
    if error > _RUINOUS * deviation:
        raise NnjaxError(message)
    warnings.warn(message, stacklevel=2)


def require_float16_labels(names: Sequence[str], labels: np.ndarray) -> None:
    if (largest := np.abs(labels).max()) > _FLOAT16_MOST:
        raise NnjaxError(
            f"the label {listing(map(repr, names))} reaches {largest:g}, which is beyond float16's "
            f"range ({_FLOAT16_MOST:g}). Give it in larger units, or set "
            'precision = "bfloat16" or "float32" under [train].'
        )


def warn_of_large_labels(names: Sequence[str], labels: np.ndarray) -> None:
    if (usual := np.median(np.abs(labels))) >= _FAR_FROM_NEW_OUTPUTS:
        warnings.warn(
            f"the label {listing(map(repr, names))} is usually about {usual:.3g} in size, and new "
            "layers give about 1, so training may never reach it. Labels are not standardised: "
            f"divide it by {10 ** int(np.log10(usual)):,}.",
            stacklevel=2,
        )


def require_float16_inputs(model: Model, rows: np.ndarray, cell: Callable[[int, int], str]) -> None:
    """`cell` says where the value at a row and a feature came from."""
    layer, state = _first_to_compute(model)
    # Others, such as a norm or a user's own, may bring their input down in float32.
    if not isinstance(layer, nn.Standardize | Product | nn.RNN | nn.LSTM | nn.GRU):
        return
    mean, reach = np.zeros(()), np.array(_FLOAT16_MOST)
    advice = 'or train with standardize = true under [data], or with precision = "bfloat16"'
    if isinstance(layer, nn.Standardize):
        if not state["fitted"] or state["mean"].shape != rows.shape[1:]:
            return
        mean, reach = np.asarray(state["mean"], float), reach * np.asarray(state["scale"])
        advice = "since it lies that far out even when standardised"
    for row, feature in np.argwhere((rows < mean - reach) | (rows > mean + reach))[:1]:
        raise NnjaxError(
            f"{cell(int(row), int(feature))}, which is beyond float16's range "
            f"({_FLOAT16_MOST:g}). Mend it, {advice}."
        )


def _first_to_compute(model: Model) -> tuple[Layer | None, State]:
    for path, outer in single_layers(model.network):
        if not isinstance(layer := undistributed(outer), nn.Dropout | nn.Flatten | nn.Reshape):
            return layer, subtree(model.state, path)
    return None, {}
