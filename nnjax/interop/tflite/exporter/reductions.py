"""Lowering reductions, and the layers that resize."""

import dataclasses

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.backend import View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.operators import InFile, emit_binary, emit_reduction
from nnjax.interop.tflite.exporter.shaping import axis_of, within_rank
from nnjax.ops.integer import formulas
from nnjax.targets.arithmetic.conversions import POSITION_DEPENDENT


def reduce(builder: ProgramBuilder, op: Op, x: View) -> View:
    layer = op.layer if isinstance(op.layer, nn.Reduce) else nn.Reduce("mean", axes=1)
    y = emit_reduction(
        builder, layer.operation, x, layer.reduced_axes(x), op.quant, layer.keep_axes
    )
    return y.reshape(*op.outputs[0].shape)


def arg_max(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Lower an `ArgMax`. Quantised values are in the order of the real ones, so they stay."""
    layer = op.layer
    assert isinstance(layer, nn.ArgMax)
    if layer.dtype not in builder.limits.cast_types:
        raise NnjaxError(f"{builder.target} gives no {layer.dtype} indices. Set dtype to int32.")
    x, axis = within_rank(builder, x, axis_of(op, x))
    if not x.quant:
        x = builder.cast(x, "float32")
    elif x.dtype == "int16" and not builder.has_kernel("arg_max", x.dtype):
        # No runtime searches int16. In int8 the distances to the winner saturate, but not to 0.
        winner = emit_reduction(builder, "min" if layer.smallest else "max", x, [axis], x.quant)
        distances = emit_binary(builder, "SUB", x, winner, quant=x.quant)
        x = builder.convert(distances, dataclasses.replace(x.quant, dtype="int8"))
    elif builder.target.kernel("dequantize", x.dtype).rule in POSITION_DEPENDENT:
        x = x if x.stays_quantized else builder.convert(x, None)  # which breaks ties, as in JAX
    y = builder.emit(
        "ARG_MIN" if layer.smallest else "ARG_MAX",
        [x, builder.constant("axis", axis, "int32")],
        (*x.shape[:axis], *x.shape[axis + 1 :]),
        dtype=layer.dtype,
        output_type=layer.dtype,
    )
    return y.reshape(*op.outputs[0].shape)


def resize(builder: ProgramBuilder, op: Op, x: View) -> View:
    layer, sizes = op.layer, op.outputs[0].shape[1:-1]
    assert isinstance(layer, nn.Resize | nn.Upsample)
    axes = x.dtype, x.shape[1:-1], sizes, layer.coordinates
    forms = {formulas.interpolates(target, *axes) for target in builder.targets}
    if layer.method == "linear" and len(forms) > 1:
        builder.board_only.append(builder.layer)
    return formulas.resize(InFile(builder), x, sizes, layer.method, layer.coordinates)
