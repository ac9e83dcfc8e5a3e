"""Importing the loop of a `LogMel`, which the exporter's `fuse_log_mel` has recognised."""

import dataclasses
from collections.abc import Collection

from nnjax.interop.tflite.exporter.audio import LOG_MEL
from nnjax.interop.tflite.importer.network import OperatorCall
from nnjax.interop.tflite.importer.operands import Computed
from nnjax.interop.tflite.schema import Program, TfliteOperator
from nnjax.nn.layers.audio import Waveform
from nnjax.ops.audio import PCM

WAVEFORM = "WAVEFORM"  # like `LOG_MEL`, in place of an operator's name


def sound_layer(call: OperatorCall) -> Computed:
    """LOG_MEL and WAVEFORM, whose layers take PCM as it is."""
    x = call.input()
    x = x if x.quant == PCM and x.holds == "quantized" else call.network.dequantized(x)
    return call.network.add(call.options["layer"], [dataclasses.replace(x, quant=None)])


def with_waveforms(program: Program) -> Program:
    """Mark a stream's new samples as sound, by a WAVEFORM before they join the kept ones."""
    producers = {index: op for op in program.operators for index in op.outputs}

    def origin(index: int, through: Collection[str]) -> int:
        for _ in through:  # not `while`, since a damaged file may have a cycle
            if (op := producers.get(index)) and op.name in through and op.inputs:
                index = op.inputs[0]
        return index

    operators, tensors = list(program.operators), list(program.tensors)
    for features in (op for op in program.operators if op.name == LOG_MEL):
        join = producers.get(origin(features.inputs[0], ("RESHAPE", "SLICE")))
        if not (join and join.name == "CONCATENATION" and len(join.inputs) == 2):
            continue
        kept, new = join.inputs
        given, shape = origin(new, ("RESHAPE", "DEQUANTIZE")), tensors[new].shape
        is_stream = {kept, given} <= {*program.inputs} and join in operators
        if is_stream and (*tensors[given].shape[:2], 1) == shape:
            layer, at = Waveform(features.options["layer"].sample_rate), operators.index(join)
            operators[at : at + 1] = [
                TfliteOperator(WAVEFORM, (given,), (len(tensors),), {"layer": layer}),
                dataclasses.replace(join, inputs=(kept, len(tensors))),
            ]
            tensors.append(tensors[new])
    return dataclasses.replace(program, operators=tuple(operators), tensors=tuple(tensors))
