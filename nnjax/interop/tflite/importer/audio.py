"""Importing the loop of a `LogMel`, which the exporter's `fuse_log_mel` has recognised."""

import dataclasses

from nnjax.interop.tflite.importer.network import OperatorCall
from nnjax.interop.tflite.importer.operands import Computed
from nnjax.ops.audio import PCM


def log_mel(call: OperatorCall) -> Computed:
    x = call.input()
    x = x if x.quant == PCM and x.holds == "quantized" else call.network.dequantized(x)
    return call.network.add(call.options["layer"], [dataclasses.replace(x, quant=None)])
