"""The integer LSTM operator of an imported file."""

import math
from collections.abc import Iterator

from nnjax.interop.c.ir import Buffer, Call, Struct
from nnjax.interop.c.operation import Operation
from nnjax.interop.c.operators.activations import sigmoid_table
from nnjax.interop.c.operators.scaling import output_stage, scaling
from nnjax.nn.layers.fused_lstm import GATES
from nnjax.targets.arithmetic.activations import TANH_EXPONENTS
from nnjax.targets.arithmetic.lstm import GATE_EXPONENT


def lstm(op: Operation) -> Iterator[Call]:
    x, y, cell = op.inputs[0], op.output, op.inputs[19]
    (batch, steps, width), units, step = x.shape, y.shape[-1], 2.0**GATE_EXPONENT

    def gate(position: int) -> Struct:
        weight, recurrent, bias = (op.inputs[first + position] for first in (1, 5, 12))
        fields = {"weight": weight.array, "recurrent_weight": recurrent.array, "bias": bias.array}
        scalings = {
            "scaling": scaling(x.scale * weight.scale / step),
            "recurrent_scaling": scaling(y.scale * recurrent.scale / step),
        }
        return Struct("lstm_gate_t", fields | scalings)

    clip = int(min(op.options["cell_clip"] / cell.scale, 2**15 - 1))
    fields = {
        **{"batch": batch, "steps": steps, "width": width, "units": units},
        "zero_point": x.zero_point,
        "cell_exponent": round(math.log2(cell.scale)),
        "cell_low": -clip or -(2**15),
        "cell_high": clip or 2**15 - 1,
        **{name: gate(position) for position, name in enumerate(GATES)},
        "of_gates": sigmoid_table(step, TANH_EXPONENTS),
        "of_cell": sigmoid_table(cell.scale, TANH_EXPONENTS),
        "h": output_stage(2.0**-30 / y.scale, y),
    }
    arguments = [Struct("lstm_params_t", fields), x.array, y.array, Buffer.new("c", "int16", units)]
    yield Call("lstm_int8", arguments, multiply_adds=4 * y.size * (width + units))
