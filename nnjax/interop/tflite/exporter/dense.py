"""Lowering dense layers and LSTMs, and storing the weights and biases of any layer."""

from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.formats.affine import Hybrid
from nnjax.formats.encoded import Weight, as_float32, bytes_of, format_of, without_proxy
from nnjax.formats.ggml import Ggml
from nnjax.formats.sparse import Sparse
from nnjax.graph.backend import Shape, View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.elementwise import emit_activation, split_fusable
from nnjax.interop.tflite.exporter.operators import emit_binary
from nnjax.interop.tflite.exporter.shaping import emit_concatenation, emit_slice
from nnjax.interop.tflite.schema import ABSENT, TfliteTensor
from nnjax.interop.tflite.weights import to_sparse_tensor, to_tensor
from nnjax.nn.layer import Params
from nnjax.targets.boards import is_misread_on_boards
from nnjax.targets.runtimes import needs_int64_bias, to_supported_format

_LSTM_GATES = 4


def fully_connected(builder: ProgramBuilder, op: Op, x: View) -> View:
    weight: Any = without_proxy(op.params["weight"])
    rows, units = _as_rows(builder, x), weight.shape[1]
    # XNNPACK takes the layer if its width is even.
    if x.size == x.shape[-1] and x.size % 2 and needs_second_row(builder, op):
        twice = emit_concatenation(builder, [x.reshape(1, 1, -1)] * 2, 1, x.quant)
        y = emit_slice(builder, fully_connected(builder, op, twice), 1, 0, 1)
        return y.reshape(*x.shape[:-1], units)
    if x.quant and op.quant and builder.limits.on_boards:
        if is_misread_on_boards(weight, x.quant, op.quant):
            return _as_convolution(builder, op, x)
        rows = x.reshape(-1, x.shape[-1])  # CMSIS-NN can abort on more axes
    if op.quant:
        stored = builder.store(to_tensor("weight", weight, "dense"))
    else:
        weight, stored = _weight_for_float_input(builder, weight, rows.size // x.shape[-1])
    unfusable = builder.limits.unfusable.get(format_of(weight), ())
    fused, unfused = split_fusable(op, unfusable)
    options: dict[str, Any] = {"fused_activation_function": fused}
    if rows.ndim > 2:
        options["keep_num_dims"] = True
    if isinstance(weight, Hybrid):
        options["asymmetric_quantize_inputs"] = weight.asymmetric
    if format_of(weight) == "shuffled_16x1":
        options["weights_format"] = "shuffled_16x1"
    bias = op.params.get("bias")
    may_train = builder.kind == "circle" and format_of(weight) == "float32"  # in onert-micro
    has_bias = bias is not None and bool(op.quant or may_train or np.asarray(bias).any())
    has_bias |= needs_int64_bias(x.dtype, weight)
    fused_bias = store_bias(builder, op, x) if has_bias and "bias" not in unfusable else ABSENT
    shape = (*rows.shape[:-1], units)
    y = builder.emit("FULLY_CONNECTED", [rows, stored, fused_bias], shape, op.quant, **options)
    if has_bias and fused_bias == ABSENT:
        fused, unfused = split_fusable(op)
        y = emit_binary(builder, "ADD", y, builder.constant("bias", bias), fused)
    return emit_activation(builder, y.reshape(*x.shape[:-1], units), unfused)


def lstm(builder: ProgramBuilder, op: Op, x: View, *state: View) -> View:
    """Lower an LSTM, in floats. A bidirectional one takes an operator for each direction."""
    layer, steps = op.layer, x.shape[1]
    assert isinstance(layer, nn.LSTM)
    if state or layer.return_state:
        raise NnjaxError(
            "TFLite's LSTM keeps its state inside the operator. Give it no initial state, and "
            "leave return_state off."
        )
    if (layer.activation, layer.gate_activation) != ("tanh", "sigmoid"):
        raise NnjaxError(
            f"it has the activations {layer.activation} and {layer.gate_activation}. TFLite's "
            "LSTM has tanh, and sigmoid for its gates."
        )

    def run(params: Params, x: View) -> View:
        y = _sequence_lstm(builder, layer, params, x)
        if layer.return_sequences:
            return y
        return emit_slice(builder, y, 1, steps - 1, steps).reshape(-1, layer.units)

    y = run(op.params, x)
    if not layer.bidirectional:
        return y
    back = run(op.params["reverse"], _reverse_time(builder, x))
    back = _reverse_time(builder, back) if layer.return_sequences else back
    return emit_concatenation(builder, [y, back], y.ndim - 1, None)


def needs_second_row(builder: ProgramBuilder, op: Op) -> bool:
    """Whether a matmul of one row must get a dummy second row, to round as the model does."""
    is_int4 = op.quant is not None and format_of(op.params["weight"]) == "int4"
    return is_int4 and builder.limits.has_int4_gemv


def store_bias(builder: ProgramBuilder, op: Op, x: View) -> int:
    """Store a layer's bias, or zeros if it has none, in the type that suits its input."""
    weight, bias = op.params["weight"], op.params.get("bias")
    bias = np.zeros(weight.shape[-1]) if bias is None else np.asarray(bias)
    if x.quant is None:
        return builder.constant("bias", bias).tensor
    dtype = "int64" if x.dtype == "int16" else "int32"
    # XNNPACK takes no subnormal scale, which that of a unit of zeros could become.
    scales = np.maximum(x.quant.scale * np.asarray(weight.scale), np.finfo(np.float32).tiny)
    return builder.store(TfliteTensor("bias", bias.shape, dtype, bias.astype(dtype), scales))


def float32_weight(builder: ProgramBuilder, weight: Any, layout: str, role: str = "weight") -> int:
    """A float32 tensor of a weight's values. They stay compressed if the target can decode them."""
    weight = without_proxy(weight)
    is_sparse = isinstance(weight, Sparse)
    is_decoded = format_of(weight) in builder.limits.decoded_at_load
    if is_decoded and (not is_sparse or np.asarray(as_float32(weight)).any()):
        tensor = (to_sparse_tensor if is_sparse else to_tensor)(role, weight, layout)
        operator = "DENSIFY" if is_sparse else "DEQUANTIZE"
        return builder.emit(operator, [builder.store(tensor)], tensor.shape).tensor
    values = as_float32(weight)
    warn_if_larger(builder, weight, values.nbytes)
    return builder.store(to_tensor(role, values, layout))


def warn_if_larger(builder: ProgramBuilder, weight: Weight, size: int) -> None:
    """Warn if `size` bytes in the file are more than a weight takes in the model."""
    if size <= bytes_of(weight):
        return
    format = format_of(weight)
    is_smaller_in_litert = any(format in t.limits.decoded_at_load for t in builder.targets[1:])
    builder.warn(
        f"{builder.target} does not run these {format} weights, so the file holds them in "
        "float32. Its numbers are the same, but it is larger"
        + (". If only LiteRT will run it, name the target litert" if is_smaller_in_litert else "")
    )


def refuse_dynamic_quantization(weight: Weight) -> None:
    """Refuse a weight that quantises its layer's input, for an operator that would not."""
    if isinstance(without_proxy(weight), Hybrid | Ggml):
        raise NnjaxError(
            f"no runtime computes this layer with {format_of(weight)} weights as nnjax does. Leave "
            "it in float32 or float16."
        )


def _as_convolution(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Emit an integer dense layer as a 1x1 CONV_2D, which tflite-micro rounds in the same way."""
    weight, (fused, _) = op.params["weight"], split_fusable(op)
    if (x.dtype, format_of(weight)) != ("int8", "int8"):
        builder.board_only.append(builder.layer)
    image, units = x.reshape(1, 1, -1, x.shape[-1]), weight.shape[1]
    kernel = builder.store(to_tensor("weight", weight, "convolution"))
    y = builder.emit(
        "CONV_2D",
        [image, kernel, store_bias(builder, op, x)],
        (*image.shape[:-1], units),
        op.quant,
        image.dtype,
        padding="valid",
        fused_activation_function=fused,
        **dict.fromkeys(["stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"], 1),
    )
    return y.reshape(*x.shape[:-1], units)


def _as_rows(builder: ProgramBuilder, x: View) -> View:
    """The input in a shape that FULLY_CONNECTED takes, and if possible in that of its tensor."""
    width, stored = x.shape[-1], builder.as_stored(x)
    if not builder.limits.has_keep_num_dims:
        return x.reshape(-1, width)
    rows = stored if stored.shape[-1] == width else x
    return rows if rows.ndim <= builder.limits.max_rank else rows.reshape(1, -1, width)


def _weight_for_float_input(builder: ProgramBuilder, weight: Any, rows: int) -> tuple[Weight, int]:
    """The weight in the format in which FULLY_CONNECTED gets it, and the index of its tensor."""
    format, limits = format_of(weight), builder.limits
    is_direct = (
        to_supported_format(weight, "fully_connected", builder.target) is weight
        and format != "float16"
        and (rows == 1 or format not in limits.single_row_only)
        and (not isinstance(weight, Sparse) or 0 < len(weight.indices) <= limits.max_sparse_blocks)
        and (format != "shuffled_16x1" or builder.kind == "circle")
    )
    if not is_direct:
        return as_float32(weight), float32_weight(builder, weight, "dense")
    if isinstance(weight, Ggml) and builder.kind != "circle":
        raise NnjaxError(f"only a .circle file can hold {format} weights. Export to one.")
    if format in limits.arm_only:
        builder.warn(f"only the Arm builds of {builder.target} run {format} weights")
    return weight, builder.store(to_tensor("weight", weight, "dense"))


def _sequence_lstm(builder: ProgramBuilder, layer: nn.LSTM, params: Params, x: View) -> View:
    """Emit one direction's outputs at all steps. nnjax orders the gates as the file does."""
    roles = "weight", "recurrent_weight"
    weights = [index for role in roles for index in _gate_weights(builder, role, params[role])]
    biases = (np.float32(params[name]) for name in ("bias", "recurrent_bias") if name in params)
    bias = sum(biases, np.zeros(_LSTM_GATES * layer.units, np.float32))
    return builder.emit(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [
            x,
            *weights,
            *[ABSENT] * 3,  # peepholes
            *(builder.constant("bias", part) for part in np.split(bias, _LSTM_GATES)),
            *[ABSENT] * 2,  # projection
            *(_initial_state(builder, role, (x.shape[0], layer.units)) for role in "hc"),
            *[ABSENT] * 4,  # layer norms
        ],
        (*x.shape[:2], layer.units),
        fused_activation_function="tanh",
        cell_clip=layer.cell_clip or 0.0,
    )


def _initial_state(builder: ProgramBuilder, role: str, shape: Shape) -> View:
    if builder.limits.has_variables:
        return builder.new_tensor(shape, role=role, is_variable=True)
    return builder.constant(role, np.zeros(shape))


def _gate_weights(builder: ProgramBuilder, role: str, weight: Weight) -> list[int]:
    refuse_dynamic_quantization(weight)
    values = np.asarray(as_float32(weight))
    if format_of(weight) == "float16":
        values = values.astype(np.float16)
    warn_if_larger(builder, weight, values.nbytes)
    gates = np.split(values, _LSTM_GATES, 1)
    return [float32_weight(builder, gate, "dense", role) for gate in gates]


def _reverse_time(builder: ProgramBuilder, x: View) -> View:
    if builder.limits.has_reverse:
        return builder.emit("REVERSE_V2", [x, builder.constant("axes", 1, "int32")], x.shape)
    steps = builder.constant("steps", np.arange(x.shape[1])[::-1], "int32")
    return builder.emit("GATHER", [x, steps], x.shape, axis=1)
