"""The TFLite back end: from a model to a `Program` that gives its numbers on a target."""

import dataclasses
import functools
import json
import warnings

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError, listing
from nnjax.graph.backend import Lowerings, Padding, exported_name, input_encodings, lower, simplify
from nnjax.graph.ir import FlatGraph, flatten
from nnjax.graph.masks import length_masks
from nnjax.graph.passes import fold_destandardize
from nnjax.interop.tflite.exporter import (
    attention,
    audio,
    dense,
    elementwise,
    embedding,
    loops,
    masked,
    reductions,
    selection,
    shaping,
    windows,
)
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.fused_lstm import fused_lstm
from nnjax.interop.tflite.exporter.lengths import zero_padding
from nnjax.interop.tflite.exporter.running import running_total
from nnjax.interop.tflite.interface import interface_for, with_interface
from nnjax.interop.tflite.schema import ABSENT, METADATA_KEY, Program, TfliteOperator, TfliteTensor
from nnjax.nn.layers.audio import Waveform
from nnjax.nn.layers.fused_lstm import FusedLSTM
from nnjax.nn.layers.masking import Lengths, Less, Mask, Unmask, Where
from nnjax.nn.layers.requantize import Requantize
from nnjax.nn.layers.running import RunningTotal
from nnjax.nn.layers.streamed import CachedAttention, Counter, Sinusoids
from nnjax.nn.model import Model
from nnjax.nn.scan import Scan
from nnjax.nn.task import task_fields
from nnjax.nn.weights import named_weights, pruned_weights

# Any other layer is exported through its `expand`. A subclass has no entry, since it may compute
# something else. Constants and layers that do nothing outside training need none.
LOWERINGS: Lowerings = {
    nn.FullyConnected: dense.fully_connected,
    Scan: loops.scan,
    FusedLSTM: fused_lstm,
    Requantize: lambda builder, op, x: x,
    nn.Conv: windows.convolution,
    nn.DepthwiseConv: windows.convolution,
    nn.ConvTranspose: windows.transposed_convolution,
    **dict.fromkeys(windows.POOLS, windows.pool),
    **dict.fromkeys(elementwise.ARITHMETIC, elementwise.arithmetic),
    nn.MatMul: attention.matmul,
    nn.Attention: attention.attention,
    CachedAttention: attention.attention,
    Counter: embedding.counter,
    Sinusoids: embedding.sinusoids,
    nn.Embedding: embedding.embedding,
    nn.PositionalEncoding: embedding.positional_encoding,
    nn.Activation: elementwise.activation,
    nn.Power: elementwise.power,
    nn.PReLU: elementwise.prelu,
    nn.Cast: elementwise.cast,
    nn.Reduce: reductions.reduce,
    nn.MeanOverTime: reductions.reduce,
    nn.ArgMax: reductions.arg_max,
    nn.Upsample: reductions.resize,
    nn.Resize: reductions.resize,
    nn.DepthToSpace: shaping.depth_to_space,
    nn.LogMel: audio.log_mel,
    Waveform: audio.waveform,
    nn.Standardize: elementwise.standardize,
    nn.Destandardize: elementwise.destandardize,
    nn.BatchNorm: elementwise.batch_norm,
    nn.Concatenate: shaping.concatenate,
    nn.Reshape: shaping.reshape,
    nn.Flatten: shaping.flatten,
    nn.Permute: shaping.permute,
    nn.Slice: shaping.slice_,
    nn.Split: shaping.split,
    nn.Pad: shaping.pad,
    RunningTotal: running_total,
    Lengths: selection.lengths,
    Unmask: selection.first_input,
    Mask: selection.first_input,
    Less: selection.less,
    Where: selection.where,
}

# tflite-micro has never had this operator, and LiteRT computes it once, from a shape.
_LITERT_ONLY_MARK = "RANK"


def to_program(model: Model, target: str | None, kind: str = "tflite") -> Program:
    """Lower a model to the operators of a .tflite or .circle file, for a batch of one.

    With no target, the program is right in both LiteRT and tflite-micro. If no program can be,
    it is written for LiteRT, and tflite-micro refuses to load it.
    """
    interface = interface_for(model)  # before layers expand into graphs with names of their own
    model = simplify(model, LOWERINGS)
    if kind == "circle":  # onert-micro cannot train through the operators that scale an output
        model = fold_destandardize(model)
    padding = Padding(length_masks(model), zero_padding) if model.task.lengths else None
    build = functools.partial(_build, model, flatten(model), padding)
    builder = ProgramBuilder(kind, *[target] if target else ["tflm", "litert"])
    try:
        program = build(builder, target)
    except NnjaxError:
        if target:
            raise
        program = None
    if program and builder.board_only and not target:
        warnings.warn(
            f"{listing(builder.board_only)}: boards need these layers in a form that LiteRT "
            "rounds differently, so the file is for LiteRT, and tflite-micro will not load "
            "it. For a board, name the target tflm.",
            stacklevel=4,
        )
        program = None
    if program is None:
        builder = ProgramBuilder(kind, "litert")
        program = _marked_litert_only(build(builder, "litert"))
    elif str(target).startswith("litert") and any(
        map(_has_compressed_float_weights, program.graphs)
    ):
        program = _marked_litert_only(program)
    for message, layers in builder.warnings.items():
        warnings.warn(f"{listing(dict.fromkeys(layers))}: {message}.", stacklevel=4)
    program = with_interface(program, interface)
    return program if kind == "tflite" else dataclasses.replace(program, signature=None)


def is_litert_only(program: Program) -> bool:
    """Whether a program is marked so that tflite-micro refuses to load it."""
    return any(operator.name == _LITERT_ONLY_MARK for operator in program.operators)


def _build(
    model: Model,
    graph: FlatGraph,
    padding: Padding | None,
    builder: ProgramBuilder,
    target: str | None,
) -> Program:
    """Lower the graph, and add the metadata that nnjax reads back, unless all of it is empty."""
    program = builder.finish(*lower(graph, builder, masked.with_masks(LOWERINGS), padding))
    inputs = input_encodings(graph)
    # For each input, what the caller standardises it by, and the type of the data it quantises.
    standardize = [_as_json(x.standardization) if x.is_quantized else None for x in inputs]
    value_types = [None if x.is_raw else x.raw_dtype for x in inputs]
    entries = {
        "task": {field: value for field, value in task_fields(model.task).items() if value},
        "standardize": any(standardize) and standardize,
        "value_types": any(value_types) and value_types,
        "takes_length": padding is not None,
        "target": builder.kind == "tflite" and target,
        "pruned": _pruned_tensors(model, graph, program),
    }
    content = {name: entry for name, entry in entries.items() if entry}
    text = json.dumps(content, separators=(",", ":")).encode()
    return dataclasses.replace(program, metadata={METADATA_KEY: text} if content else {})


def _as_json(arrays: dict[str, np.ndarray] | None) -> dict[str, list[float]] | None:
    """Arrays as lists, with the fewest digits that still give each float32 back."""
    flat = {name: array.astype(np.float32).ravel() for name, array in (arrays or {}).items()}
    return {name: [float(str(value)) for value in array] for name, array in flat.items()} or None


def _pruned_tensors(model: Model, graph: FlatGraph, program: Program) -> list[int]:
    """The dense tensors that hold pruned weights, counted on through all subgraphs."""
    weights = named_weights(model)
    owners = {weights[name].layer for name in pruned_weights(model)}
    layers = {exported_name(op) for op in graph if "/".join(op.owner) in owners}

    def is_pruned(tensor: TfliteTensor) -> bool:
        layer, _, role = tensor.name.rpartition("/")
        return layer in layers and "weight" in role and not tensor.sparsity

    tensors = (tensor for own in program.graphs for tensor in own.tensors)
    return [index for index, tensor in enumerate(tensors) if is_pruned(tensor)]


def _marked_litert_only(program: Program) -> Program:
    """Add an unused operator, because of which tflite-micro refuses to load the program.

    Some of its versions check neither a weight's type nor its sparsity, and give wrong numbers.
    """
    mark = TfliteOperator(_LITERT_ONLY_MARK, program.inputs[:1], (len(program.tensors),))
    tensors = (*program.tensors, TfliteTensor("not_for_tflite_micro", (), "int32"))
    return dataclasses.replace(program, tensors=tensors, operators=(mark, *program.operators))


def _has_compressed_float_weights(program: Program) -> bool:
    """Whether a float operator has sparse or integer weights, which tflite-micro can misread."""
    floats = (op for op in program.operators if program.tensors[op.outputs[0]].type == "float32")
    given = (program.tensors[index] for op in floats for index in op.inputs if index != ABSENT)
    return any(t.data is not None and (t.sparsity or t.scales is not None) for t in given)
