"""Operators on two arrays that broadcast: arithmetic, comparisons and matrix multiplication."""

import math
from collections.abc import Iterator
from typing import Any

from nnjax.interop.c.ir import Step, Struct
from nnjax.interop.c.operation import Operation
from nnjax.interop.c.operators.conversions import elementwise
from nnjax.interop.c.operators.grid import broadcast, over_grid
from nnjax.interop.c.operators.scaling import output_stage, scaling

NAMES = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "LESS", "PRELU", "SQUARED_DIFFERENCE")


def binary(op: Operation) -> Iterator[Step]:
    (a, b), y = op.inputs, op.output
    activation = op.options.get("fused_activation_function", "none")
    kernel, params = op.name.lower(), Struct("broadcast_t", {})
    if a.is_quantized and op.name in ("MUL", "PRELU"):
        kernel, params = _product(op, activation)
    elif a.is_quantized and op.name in ("ADD", "SUB", "SQUARED_DIFFERENCE"):
        kernel, params = _terms(op, activation)
    arrays = {"a": broadcast(a, len(y.shape)), "b": broadcast(b, len(y.shape))}
    yield over_grid(f"{kernel}_{a.dtype}", params, y.shape, arrays, y.buffer, in_place=True)
    if y.dtype == "float32" and activation != "none":
        yield elementwise("clip_float32", y, y, *op.bounds)


def batch_matmul(op: Operation) -> Iterator[Step]:
    (a, b), y = op.inputs, op.output
    (*batch, rows, columns), depth = y.shape, a.shape[-1]
    strides = (1, depth) if op.options["adj_y"] else (columns, 1)
    fields = {
        **{"rows": rows, "depth": depth, "columns": columns},
        **{"b_depth_stride": strides[0], "b_column_stride": strides[1]},
        **_zero_points(op),
        "output": output_stage(a.scale * b.scale / y.scale, y),
    }
    arrays = {"a": broadcast(a, len(batch), kept=2), "b": broadcast(b, len(batch), kept=2)}
    params, work = Struct("batch_matmul_params_t", fields), math.prod(y.shape) * depth
    yield over_grid(f"batch_matmul_{a.dtype}", params, batch, arrays, y.buffer, multiply_adds=work)


def _product(op: Operation, activation: str) -> tuple[str, Struct]:
    (a, b), y = op.inputs, op.output
    fields = _zero_points(op) | {"output": output_stage(a.scale * b.scale / y.scale, y, activation)}
    if op.name == "MUL":
        return "product", Struct("product_params_t", fields)
    fields["positive_output"] = output_stage(a.scale / y.scale, y)
    return "prelu", Struct("prelu_params_t", fields)


def _terms(op: Operation, activation: str) -> tuple[str, Struct]:
    (a, b), y = op.inputs, op.output
    common = 2 * max(a.scale, b.scale)
    if op.name == "SQUARED_DIFFERENCE":
        kernel, bits, factor = "square_terms", 7, common * common / (y.scale * 2**14)
    else:
        kernel, bits = "add_terms", 15 if y.dtype == "int16" else 20
        factor = common / (y.scale * 2**bits)
    fields = {
        **_zero_points(op),
        "left_shift": bits,
        "sign": 1 if op.name == "ADD" else -1,
        "a_scaling": scaling(a.scale / common),
        "b_scaling": scaling(b.scale / common),
        "output": output_stage(factor, y, activation),
    }
    return kernel, Struct("terms_params_t", fields)


def _zero_points(op: Operation) -> dict[str, Any]:
    return {"a_zero_point": op.inputs[0].zero_point, "b_zero_point": op.inputs[1].zero_point}
