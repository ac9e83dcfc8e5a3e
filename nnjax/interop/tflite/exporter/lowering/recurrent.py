"""LSTM, in floats."""

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.formats.encoded import format_of, widened
from nnjax.interop.tflite.exporter.lowering.builder import Builder, Shape, Step, Value
from nnjax.interop.tflite.exporter.lowering.products import (
    as_floats,
    note_widening,
    refuse_rounding_inputs,
)
from nnjax.interop.tflite.exporter.lowering.shaping import joined, sliced
from nnjax.interop.tflite.program import ABSENT
from nnjax.nn.layer import Params

_GATES = 4


def lstm(builder: Builder, step: Step, x: Value, *state: Value) -> Value:
    layer = step.layer
    if state or layer.return_state:
        raise NnjaxError(
            "a device's LSTM keeps its state to itself. Give it no first state, and leave "
            "return_state off."
        )
    if (layer.activation, layer.gate_activation) != ("tanh", "sigmoid"):
        raise NnjaxError(
            f"it has the activations {layer.activation} and {layer.gate_activation}. A device's "
            "LSTM has tanh, and sigmoid for its gates."
        )
    steps = x.shape[1]

    def run(params: Params, x: Value) -> Value:
        y = _all_steps(builder, layer.units, layer.cell_clip or 0.0, params, x)
        if layer.return_sequences:
            return y
        return sliced(builder, y, 1, steps - 1, steps).reshape(-1, layer.units)

    y = run(step.params, x)
    if not layer.bidirectional:
        return y
    back = run(step.params["reverse"], _reversed(builder, x))
    back = _reversed(builder, back) if layer.return_sequences else back
    return joined(builder, [y, back], y.ndim - 1, None)


def _all_steps(builder: Builder, units: int, clip: float, params: Params, x: Value) -> Value:
    """The gates have the same order here as in the file."""
    weights = [
        place for role in ("weight", "recurrent_weight") for place in _gates(builder, role, params)
    ]
    biases = (np.float32(params[name]) for name in ("bias", "recurrent_bias") if name in params)
    bias = sum(biases, np.zeros(_GATES * units, np.float32))
    return builder.emit(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [
            x,
            *weights,
            *[ABSENT] * 3,  # peepholes
            *(builder.constant("bias", part) for part in np.split(bias, _GATES)),
            *[ABSENT] * 2,  # projection
            *(_first_state(builder, role, (x.shape[0], units)) for role in "hc"),
            *[ABSENT] * 4,  # layer norms
        ],
        (*x.shape[:2], units),
        fused_activation_function="tanh",
        cell_clip=clip,
    )


def _first_state(builder: Builder, role: str, shape: Shape) -> Value:
    if builder.limits.has_variables:
        return builder.value(shape, role=role, is_variable=True)
    return builder.constant(role, np.zeros(shape))


def _gates(builder: Builder, role: str, params: Params) -> list[int]:
    weight = params[role]
    refuse_rounding_inputs(weight)
    values = np.asarray(widened(weight))
    if format_of(weight) == "float16":
        values = values.astype(np.float16)
    note_widening(builder, weight, values.nbytes)
    return [as_floats(builder, gate, "dense", role) for gate in np.split(values, _GATES, 1)]  # type: ignore[arg-type]


def _reversed(builder: Builder, x: Value) -> Value:
    if builder.limits.has_reverse:
        return builder.emit("REVERSE_V2", [x, builder.constant("axes", 1, "int32")], x.shape)
    steps = builder.constant("steps", np.arange(x.shape[1])[::-1], "int32")
    return builder.emit("GATHER", [x, steps], x.shape, axis=1)
