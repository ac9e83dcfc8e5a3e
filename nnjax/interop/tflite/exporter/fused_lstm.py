"""Lowering the integer LSTM of an imported file to the operator that it came from."""

import numpy as np

from nnjax.errors import NnjaxError
from nnjax.graph.backend import View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.schema import ABSENT, TfliteTensor
from nnjax.interop.tflite.weights import to_tensor
from nnjax.nn.layers.fused_lstm import FusedLSTM
from nnjax.nn.quantized.lstm import integer_gates
from nnjax.targets.quant_params import QuantParams


def fused_lstm(builder: ProgramBuilder, op: Op, x: View) -> View:
    layer = op.layer
    assert isinstance(layer, FusedLSTM)
    if not (x.quant and op.quant):
        raise NnjaxError("FusedLSTM is exported only on integers. In floats, use an LSTM.")
    gates, shape = integer_gates(op.params, x.quant.scale), (x.shape[0], layer.units)
    weights = [
        builder.store(to_tensor(role, getattr(gate, role), "dense"))
        for role in ("weight", "recurrent_weight")
        for gate in gates
    ]
    scales = (x.quant.scale * np.asarray(gate.weight.scale) for gate in gates)
    biases = [
        builder.store(TfliteTensor("bias", shape[1:], "int32", np.asarray(gate.bias), scale))
        for gate, scale in zip(gates, scales, strict=True)
    ]
    # The operator keeps its state from the call before, unless that is overwritten.
    cell = QuantParams("int16", 2.0**layer.cell_exponent, 0)
    state = [builder.cleared_variable(shape, quant) for quant in (op.quant, cell)]
    peepholes, projection, norms = [ABSENT] * 3, [ABSENT] * 2, [ABSENT] * 4
    y = builder.emit(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [x, *weights, *peepholes, *biases, *projection, *state, *norms],
        (*x.shape[:2], layer.units),
        op.quant,
        fused_activation_function="tanh",
        cell_clip=layer.cell_clip or 0.0,
    )
    builder.add_intermediates([None] * 4 + [op.quant])  # the gates' inputs, and h
    return y
