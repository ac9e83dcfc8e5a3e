"""Lowering an `Embedding` whose int4 table stays packed in flash."""

from typing import Any

import numpy as np

from nnjax.formats.encoded import format_of, without_proxy
from nnjax.graph.backend import View
from nnjax.graph.ir import Op
from nnjax.interop.c.operators.weight_layouts import packed_rows
from nnjax.interop.tflite.exporter import embedding as unpacked
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.nn.quantized.attention import quantize_rows, stored_rows_quant
from nnjax.targets.quant_params import QuantParams

_FRACTION_BITS = 20  # as in `scale_code_to_int8`
_NUDGES = sorted(range(-32, 33), key=abs)


def embedding(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Emit a GATHER of packed rows. Its third input has a factor for each row, or one for all."""
    weight: Any = without_proxy(op.params["weight"])
    if format_of(weight) != "int4" or weight.output_axis != 0:
        return unpacked.embedding(builder, op, x)
    codes, scales = np.asarray(weight.centered_values(), np.int8), np.ravel(weight.scale)
    quant = op.quant and stored_rows_quant(weight, op.quant).concrete()
    factors: np.ndarray | None = scales
    if quant:
        factors = _in_fixed_point(scales, codes, np.asarray(quantize_rows(weight, quant)), quant)
    table = packed_rows(codes)
    if factors is None or (quant and table.nbytes + factors.nbytes >= codes.size):
        return unpacked.embedding(builder, op, x)
    inputs = [
        builder.constant("weight", table, "int8"),
        builder.cast(x, "int32").reshape(1, -1),
        builder.constant("factors", factors, factors.dtype.name),
    ]
    y = builder.emit("GATHER", inputs, (1, x.size, codes.shape[1]), quant)
    return (y if quant == op.quant else builder.convert(y, op.quant)).reshape(*op.outputs[0].shape)


def _in_fixed_point(
    scales: np.ndarray, codes: np.ndarray, rows: np.ndarray, quant: QuantParams
) -> np.ndarray | None:
    """Factors that take the codes exactly to the quantised `rows`, if there are any.

    The model rounds those in float32, so a product near a tie may need its factor nudged.
    """
    ratios = np.minimum(scales.astype(np.float64) / quant.scale, 255)  # which saturates int8
    nearest = np.round(ratios * 2**_FRACTION_BITS).astype(np.int32)[:, None]
    codes, rows = codes.reshape(len(scales), -1), rows.reshape(len(scales), -1)
    factors, wrong = np.zeros_like(nearest), np.arange(len(scales))
    for nudge in _NUDGES:
        factors[wrong] = np.maximum(nearest[wrong] + nudge, 0)
        products = codes[wrong] * factors[wrong]
        steps = np.sign(products) * (abs(products) + 2 ** (_FRACTION_BITS - 1) >> _FRACTION_BITS)
        wrong = wrong[(np.clip(steps + quant.zero_point, -128, 127) != rows[wrong]).any(1)]
    return None if len(wrong) else factors.ravel()
