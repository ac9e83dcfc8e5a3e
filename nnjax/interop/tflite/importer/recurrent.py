"""The LSTM. A bidirectional one is two operators in a file, the second on reversed time."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.tflite.importer.call import Call, axis_within, unsupported
from nnjax.interop.tflite.importer.network import Network
from nnjax.interop.tflite.importer.values import AGAIN, Constant, Value

_WEIGHTS, _BIASES = range(1, 9), range(12, 16)


def lstm(call: Call) -> Value:
    x = call.value(backwards=True)
    _require_plain(call, x)
    # The gates come in nnjax's order: input, forget, candidate, output.
    matrices, biases = ([call.constant(i, "weight") for i in own] for own in (_WEIGHTS, _BIASES))
    units = biases[0].tensor.size
    wanted = [(units, *x.shape[2:])] * 4 + [(units, units)] * 4 + [(units,)] * 4
    if len(x.shape) != 3 or [c.tensor.shape for c in matrices + biases] != wanted:
        raise NnjaxError(f"its weights do not fit an input of shape {list(x.shape)}. {AGAIN}")
    params = {
        "weight": _joined(matrices[:4]),
        "recurrent_weight": _joined(matrices[4:]),
        "bias": np.concatenate([bias.floats() for bias in biases]),
    }
    layer = nn.LSTM(units, return_sequences=True, cell_clip=call.options["cell_clip"] or None)
    y = call.network.add(layer, [x], params, result=call.result)
    if x.is_backwards:
        call.network.unpaired.add(y.source)
    return dataclasses.replace(y, is_backwards=x.is_backwards)


def reverse(call: Call) -> Value:
    x = call.value(backwards=True)
    call.require_same_grid(x)
    axes = [axis_within(axis, len(x.shape)) for axis in call.integers(1, "axes")]
    if axes != [1] or len(x.shape) != 3:
        raise unsupported("this REVERSE_V2", "It takes only those of a bidirectional LSTM.")
    return dataclasses.replace(x, is_backwards=not x.is_backwards)


def gather(call: Call) -> Value:
    """A GATHER that reverses time, as in a bidirectional LSTM for tflite-micro."""
    x = call.value(backwards=True)
    call.require_same_grid(x)
    is_on_time = len(x.shape) == 3 and (call.options["axis"], call.options["batch_dims"]) == (1, 0)
    if not is_on_time or list(call.integers(1, "indices")) != [*reversed(range(x.shape[1]))]:
        raise unsupported("this GATHER", "It takes only those of a bidirectional LSTM.")
    return dataclasses.replace(x, is_backwards=not x.is_backwards)


def last_step(network: Network, x: Value, index: Sequence[range]) -> Value | None:
    """If `index` takes just that of an LSTM's output, the layer can leave the others out."""
    layer = network.private_layer(x)
    if not (isinstance(layer, nn.LSTM) and layer.return_sequences and len(x.shape) == 3):
        return None
    batch, steps, units = x.shape
    is_as_given = x.given[-2:] == (steps, units) and not layer.bidirectional
    is_last = list(index) == [range(batch), range(steps - 1, steps), range(units)]
    if not (is_as_given and is_last and x.is_backwards == (x.source in network.unpaired)):
        return None
    network.change(x.source, return_sequences=False)
    return Value(x.source, (*x.given[:-2], units), (batch, 1, units))


def paired(network: Network, parts: Sequence[Value], axis: int) -> Value | None:
    """If these are the two directions of one LSTM, joined, the first layer takes both."""
    if len(parts) != 2 or axis != len(parts[0].shape) - 1:
        return None
    (x, back), layers = parts, list(map(network.private_layer, parts))
    if x.source in network.unpaired or back.source not in network.unpaired or None in layers:
        return None
    sources = {network.steps[part.source].inputs for part in parts}
    if layers[0] != layers[1] or len(sources) > 1 or x.shape != back.shape:
        return None
    network.unpaired.remove(back.source)
    network.change(x.source, {"reverse": network.steps.pop(back.source).params}, bidirectional=True)
    return Value(x.source, (*x.given[:-1], 2 * x.given[-1]), (*x.shape[:-1], 2 * x.shape[-1]))


def _require_plain(call: Call, x: Value) -> None:
    options = call.options
    weights = [call.constant(place, "weight") for place in _WEIGHTS if call.has(place)]
    extras = {
        "integer weights or activations": x.grid or not all(w.is_float for w in weights),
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
        raise unsupported(f"an LSTM with {' and '.join(found)}", "Convert a plain one, in floats.")


def _is_zero(operand: Value | Constant) -> bool:
    return isinstance(operand, Constant) and (
        operand.tensor.data is None or not operand.tensor.data.any()
    )


def _joined(gates: Sequence[Constant]) -> np.ndarray:
    dtype = np.float16 if all(gate.tensor.type == "float16" for gate in gates) else np.float32
    return np.concatenate([gate.floats() for gate in gates]).T.astype(dtype)
