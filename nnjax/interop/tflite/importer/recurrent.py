"""Importing LSTMs. A bidirectional one is two operators in a file, one of them on reversed time."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.interop.tflite.importer.network import ImportedNetwork, OperatorCall, normalize_axis
from nnjax.interop.tflite.importer.operands import (
    Computed,
    Stored,
    malformed,
    quant_params_of,
    unsupported,
)
from nnjax.interop.tflite.schema import Program, TfliteOperator
from nnjax.interop.tflite.weights import to_weight
from nnjax.nn.layers.fused_lstm import CELL_EXPONENTS, GATES, FusedLSTM
from nnjax.targets.quant_params import QuantParams

_WEIGHTS, _BIASES = range(1, 9), range(12, 16)


def with_lstm_details(program: Program) -> Program:
    """Give each LSTM its last intermediate as the option `hidden`, and drop what clears its state.

    nnjax's own files pad a zero into each variable, which is where an imported LSTM starts anyway.
    """

    def clears(operator: TfliteOperator) -> bool:
        if (operator.name, len(operator.inputs), len(operator.outputs)) != ("PAD", 2, 1):
            return False
        x, y = (program.tensors[at] for at in (operator.inputs[0], operator.outputs[0]))
        return y.is_variable and x.data is not None and not Stored(x).real_values().any()

    def detailed(operator: TfliteOperator) -> TfliteOperator:
        if operator.name != "UNIDIRECTIONAL_SEQUENCE_LSTM" or not operator.intermediates:
            return operator
        hidden = program.tensors[operator.intermediates[-1]]
        return dataclasses.replace(operator, options={**operator.options, "hidden": hidden})

    operators = tuple(detailed(op) for op in program.operators if not clears(op))
    return dataclasses.replace(program, operators=operators)


def lstm(call: OperatorCall) -> Computed:
    x = call.input(reversed=call.result is None)
    _require_plain(call, x)
    # The gates come in nnjax's order: input, forget, candidate, output.
    matrices, biases = ([call.constant(i, "weight") for i in own] for own in (_WEIGHTS, _BIASES))
    units = biases[0].tensor.size
    wanted = [(units, *x.shape[2:])] * 4 + [(units, units)] * 4 + [(units,)] * 4
    if len(x.shape) != 3 or [c.shape for c in matrices + biases] != wanted:
        raise malformed(f"its weights do not fit an input of shape {list(x.shape)}")
    if x.quant:
        return _integer_lstm(call, x, x.quant, matrices, biases)
    params = {
        "weight": _joined(matrices[:4]),
        "recurrent_weight": _joined(matrices[4:]),
        "bias": np.concatenate([bias.floats() for bias in biases]),
    }
    layer = nn.LSTM(units, return_sequences=True, cell_clip=call.options["cell_clip"] or None)
    y = call.network.add(layer, [x], params, result=call.result)
    if x.is_reversed:
        call.network.unpaired.add(y.tensor.source)
    return dataclasses.replace(y, is_reversed=x.is_reversed)


def _integer_lstm(
    call: OperatorCall,
    x: Computed,
    quant: QuantParams,
    matrices: Sequence[Stored],
    biases: Sequence[Stored],
) -> Computed:
    h, c = (call.constant(index, "state").tensor for index in (18, 19))
    h, c = (dataclasses.replace(t, type=type) for t, type in [(h, "int8"), (c, "int16")])
    hidden, cell = call.options.get("hidden", h), quant_params_of(c)
    exponent = math.log2(cell.scale) if cell else 0
    if {quant_params_of(h), quant_params_of(hidden)} != {call.result} or (
        exponent not in CELL_EXPONENTS
    ):
        raise malformed("the scales of its state do not fit its output, or are no power of two")
    weights: list[Any] = [to_weight(matrix.tensor, "dense") for matrix in matrices]
    params = {
        gate: {
            "weight": weight,
            "recurrent_weight": recurrent,
            "bias": np.float32(
                bias.integers() * (np.float32(quant.scale) * np.asarray(weight.scale))
            ),
        }
        for gate, weight, recurrent, bias in zip(GATES, weights, weights[4:], biases, strict=False)
    }
    clip = call.options["cell_clip"] or None
    layer = FusedLSTM(
        biases[0].tensor.size, cell_clip=clip, cell_exponent=int(exponent), name="lstm"
    )
    return call.network.add(layer, [x], params, result=call.result)


def reverse(call: OperatorCall) -> Computed:
    x = call.moved_input(reversed=True)
    axes = [normalize_axis(axis, len(x.shape)) for axis in call.integers(1, "axes")]
    if axes != [1] or len(x.shape) != 3:
        x = call.input()
        for axis in axes:
            x = call.network.sliced(x, axis, range(x.shape[axis])[::-1])
        return x
    return dataclasses.replace(x, is_reversed=not x.is_reversed)


def last_step(network: ImportedNetwork, x: Computed, index: Sequence[range]) -> Computed | None:
    """If `index` selects the last step of an LSTM's output, make the layer return only that."""
    op = network.private_op(x)
    layer = op and op.layer
    if not (isinstance(layer, nn.LSTM) and layer.return_sequences and len(x.shape) == 3):
        return None
    batch, steps, units = x.shape
    is_unchanged = x.example_shape[-2:] == (steps, units) and not layer.bidirectional
    is_last = list(index) == [range(batch), range(steps - 1, steps), range(units)]
    if not (is_unchanged and is_last and x.is_reversed == (x.tensor.source in network.unpaired)):
        return None
    y = network.builder.update(
        x.tensor, shape=(*x.tensor.shape[:-2], units), return_sequences=False
    )
    return Computed(y, (batch, 1, units))


def bidirectional(
    network: ImportedNetwork, parts: Sequence[Computed], axis: int
) -> Computed | None:
    """If a CONCATENATION joins the two directions of an LSTM, make the forward layer do both."""
    if len(parts) != 2 or axis != len(parts[0].shape) - 1:
        return None
    x, (forward, backward) = parts[0], map(network.private_op, parts)
    if not (forward and backward) or x.shape != parts[1].shape:
        return None
    if forward.path in network.unpaired or backward.path not in network.unpaired:
        return None
    if len({(op.layer, op.inputs, op.time_axes) for op in (forward, backward)}) > 1:
        return None
    network.unpaired.remove(backward.path)
    del network.builder.ops[backward.name]
    shape = (*x.tensor.shape[:-1], 2 * x.shape[-1])
    y = network.builder.update(
        x.tensor, {"reverse": backward.params}, shape=shape, bidirectional=True
    )
    return Computed(y, (*x.shape[:-1], shape[-1]))


def _require_plain(call: OperatorCall, x: Computed) -> None:
    options = call.options
    weights = [call.constant(index, "weight") for index in _WEIGHTS if call.has(index)]
    extras = {
        "integer weights on floats": not x.quant and not all(w.is_float for w in weights),
        "other integers than int8, with one scale each": x.quant
        and not all(map(_is_int8, [x.quant, *(w.quant for w in weights)])),
        "coupled input and forget gates": not call.has(1),
        "peepholes": any(map(call.has, range(9, 12))),
        "a projection": call.has(16) or call.has(17),
        "layer normalisation": any(map(call.has, range(20, 24))),
        "time as its first axis": options["time_major"],
        "diagonal recurrent weights": options["diagonal_recurrent_tensors"],
        "an activation other than tanh": options["fused_activation_function"] != "tanh",
        "a first state other than zero": not all(_is_zero(call.operand(i)) for i in (18, 19)),
    }
    if found := [what for what, is_there in extras.items() if is_there]:
        raise unsupported(f"an LSTM with {' and '.join(found)}", "Convert a plain one.")


def _is_int8(quant: QuantParams | None) -> bool:
    return quant is not None and quant.dtype == "int8"


def _is_zero(operand: Computed | Stored) -> bool:
    return isinstance(operand, Stored) and (
        operand.tensor.data is None or not operand.tensor.data.any()
    )


def _joined(gates: Sequence[Stored]) -> np.ndarray:
    dtype = np.float16 if all(gate.tensor.type == "float16" for gate in gates) else np.float32
    return np.concatenate([gate.floats() for gate in gates]).T.astype(dtype)
