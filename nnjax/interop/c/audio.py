"""Lowering `LogMel` to one operator, which also standardises and quantises each frame."""

import collections
import dataclasses

import numpy as np

from nnjax.graph.backend import View
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter.audio import LOG_MEL, as_samples, without_nan
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.schema import ABSENT, Program, TfliteOperator


def log_mel(builder: ProgramBuilder, op: Op, x: View) -> View:
    """Emit LOG_MEL. If it has the length of its sound, it skips the frames of the padding."""
    sound, mask = as_samples(builder, x), op.masks[0]
    is_input = mask and x.shape[0] == 1 and np.array_equal(mask.real.ravel(), range(x.shape[1]))
    length = builder.length if is_input else None
    inputs = [sound, length or ABSENT, ABSENT, ABSENT]
    y = builder.emit(LOG_MEL, inputs, op.outputs[0].shape, log_mel=op.layer)
    return y if length else without_nan(builder, op, sound, y)


def fuse_features(program: Program) -> Program:
    """Let each LOG_MEL do the standardising and quantising after it, so that no floats are kept."""
    readers = collections.defaultdict(list)
    for operator in program.operators:
        for index in operator.inputs:
            readers[index].append(operator)

    def following(first: TfliteOperator, names: list[str]) -> list[TfliteOperator]:
        """The next operators, if they have these names and a constant for each band."""
        chain, bands = [first], program.tensors[first.outputs[0]].shape[-1:]
        for name in names:
            (y,) = chain[-1].outputs
            if y in program.outputs or [op.name for op in readers[y]] != [name]:
                return []
            chain += readers[y]
            operands = [program.tensors[index] for index in chain[-1].inputs[1:]]
            is_plain = chain[-1].options.get("fused_activation_function", "none") == "none"
            if not is_plain or any(x.data is None or x.shape != bands for x in operands):
                return []
        return chain[1:]

    changed: dict[TfliteOperator, TfliteOperator | None] = {}
    for first in (op for op in program.operators if op.name == LOG_MEL):
        if chain := following(first, ["SUB", "DIV", "QUANTIZE"]) or following(first, ["QUANTIZE"]):
            statistics = tuple(op.inputs[1] for op in chain[:-1]) or first.inputs[2:]
            inputs, outputs = first.inputs[:2] + statistics, chain[-1].outputs
            changed |= dict.fromkeys(chain)
            changed[first] = dataclasses.replace(first, inputs=inputs, outputs=outputs)
    operators = filter(None, (changed.get(op, op) for op in program.operators))
    return dataclasses.replace(program, operators=tuple(operators))
