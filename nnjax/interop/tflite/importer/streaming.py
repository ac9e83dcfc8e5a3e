"""Importing a file that keeps state in variables, as a model of a whole run of calls."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.builder import Builder
from nnjax.graph.ir import Tensor, flatten
from nnjax.interop.tflite.importer.operands import Stored
from nnjax.interop.tflite.variables import Variable
from nnjax.nn.layer import Layer
from nnjax.nn.model import Model
from nnjax.nn.quantized.ranges import range_state
from nnjax.nn.scan import Scan
from nnjax.nn.traversal import map_layers
from nnjax.targets.quant_params import QuantParams

_CALLS, _CALL = "calls", "call"


def over_calls(call: Model, variables: Sequence[Variable], quants: Sequence[Any]) -> Model:
    """A model that runs `call` on one piece of its input after another, passing the state on.

    The inputs of all calls are joined along axis 1, and their outputs stacked along a new axis 1.
    So it predicts and trains as any sequence model does.

    Args:
        call: Takes (x, *state) to (y, *state).
        quants: The quantisation parameters of x and of y, or None for floats.
    """
    graph = flatten(call)
    if len(graph.inputs) != 1 + len(variables) or len(graph.outputs) != len(graph.inputs):
        return _as_step(call, variables)
    (x, *states), y, builder = graph.inputs, graph.outputs[0], Builder()
    given = builder.add_input("input", x.shape, x.dtype)
    given = _converted(builder, given, quants[0], "read_input", takes_codes=True)
    inputs = [builder.add(nn.Reshape((-1, *x.shape[1:])), [given], name="pieces")]
    initial = [Stored(variable.initial).real_values().ravel() for variable in variables]
    if any(map(np.any, initial)):
        flat = builder.add(nn.Flatten(), [given])
        inputs += [builder.add_constant(values, flat) for values in initial]
    units = tuple(math.prod(state.shape) for state in states)
    outputs, *_ = builder.add_several(
        Scan(_with_flat_state(call.network, states), units),
        inputs,
        [(1, 1, *y.shape[1:]), *((1, width) for width in units)],
        name=_CALLS,
        params={"step": {_CALL: call.params}},
        state={"step": {_CALL: call.state}},
    )
    outputs = _converted(builder, outputs, quants[1], "output", gives_codes=True)
    return builder.model(
        [outputs],
        task=dataclasses.replace(call.task, variables=tuple(name for name, _ in variables)),
        pruned=tuple(f"{_CALLS}/step/{_CALL}/{name}" for name in call.pruned),
    )


def _as_step(call: Model, variables: Sequence[Variable]) -> Model:
    """A loop has one input and one output, so a file with more keeps its state explicit."""
    fills = [np.unique(np.asarray(variable.initial.data)) for variable in variables]
    if any(len(values) > 1 for values in fills):
        raise NnjaxError(
            "it has several inputs or outputs, and a variable that starts with several values. "
            "Convert the model with its state as inputs and outputs."
        )
    task = dataclasses.replace(
        call.task,
        initial_state=tuple(float(values[0]) for values in fills),
        delays=(0,) * (len(flatten(call).outputs) - len(variables)),
        variables=tuple(name for name, _ in variables),
    )
    return dataclasses.replace(call, task=task)


def _with_flat_state(network: Layer, states: Sequence[Tensor]) -> Layer:
    """The call as the step of a `Scan`, whose values are dequantised and whose state is flat."""

    def on_real_values(_: Any, layer: Layer) -> Layer:
        if not isinstance(layer, nn.Quantized):
            return layer
        return dataclasses.replace(layer, takes_codes=False, gives_codes=False)

    names = [f"state_{i}" for i in range(len(states))]
    shaped = [
        nn.Node(nn.Reshape(state.shape[1:]), name, name=f"old_{name}")
        for name, state in zip(names, states, strict=True)
    ]
    inputs = ("input", *(f"old_{name}" for name in names))
    call = nn.Node(map_layers(network, on_real_values), inputs, name=_CALL)
    flat = [
        nn.Node(nn.Flatten(), f"{_CALL}/{i}", name=f"new_{name}") for i, name in enumerate(names, 1)
    ]
    outputs = (f"{_CALL}/0", *(f"new_{name}" for name in names))
    return nn.Graph(*shaped, call, *flat, input_names=("input", *names), outputs=outputs)


def _converted(
    builder: Builder, x: Tensor, quant: QuantParams | None, name: str, **flags: Any
) -> Tensor:
    """A tensor after a layer that takes or gives the integers that stand for its values."""
    if quant is None:
        return x
    layer, state = nn.Activation("none"), dict.fromkeys(["input_0", "result"], range_state(quant))
    wrapper = nn.Quantized(layer, dtype=quant.dtype, ranges="fixed", **flags)
    return builder.add(layer, [x], {}, state, name=name, shape=x.shape, quantized=wrapper)
