"""Lowering `LogMel` to a loop of float operators, and finding that loop in a program again.

The loop takes one frame at a time, so that the arena holds one FFT and not all of them. Its output
is named after the layer's settings.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.backend import View, dequantized
from nnjax.graph.ir import Op
from nnjax.interop.tflite.exporter import shaping
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.lengths import (
    emit_less,
    emit_on_integers,
    emit_select,
    fill_padding,
)
from nnjax.interop.tflite.exporter.loops import shifted_in
from nnjax.interop.tflite.exporter.operators import emit_binary
from nnjax.interop.tflite.schema import ABSENT, Program, TfliteOperator
from nnjax.ops.audio import PCM, Operand, log_mel_formula

LOG_MEL = "LOG_MEL"  # in place of an operator's name. Its one option is the `layer`.

_WHOLE = "sample_rate", "bands", "window", "hop"
_REAL = "min_frequency", "max_frequency", "floor"
_ROLE = re.compile(r"log_mel\(([^()]*)\)(?::\d+)?$")


def waveform(builder: ProgramBuilder, op: Op, x: View) -> View:
    return _as_floats(builder, x).reshape(*op.outputs[0].shape)


def log_mel(builder: ProgramBuilder, op: Op, x: View) -> View:
    assert isinstance(op.layer, nn.LogMel)
    sound = as_samples(builder, x)
    return without_nan(builder, op, sound, _emit_loop(builder, op.layer, sound))


def without_nan(builder: ProgramBuilder, op: Op, sound: View, features: View) -> View:
    """Zero the padded frames of float sound, whose own padding is left to hold anything."""
    mask = None if sound.quant else op.output_mask
    return fill_padding(builder, features, mask.real if mask else None)


def as_samples(builder: ProgramBuilder, x: View) -> View:
    """Sound as (batch, samples), in floats, or in PCM that is converted frame by frame."""
    is_pcm = x.quant == PCM and not x.stays_quantized
    return (x if is_pcm else _as_floats(builder, x)).reshape(*x.shape[:2])


def _as_floats(builder: ProgramBuilder, x: View) -> View:
    y = dequantized(builder, x)
    return _InFile(builder).multiply(y, PCM.scale) if x.real_dtype == PCM.dtype else y


def _emit_loop(builder: ProgramBuilder, layer: nn.LogMel, x: View) -> View:
    """The loop's variables are the frame's first sample, the sound, and the features so far."""
    window, batch = layer.window_for(x.shape), x.shape[0]
    (size,), (hop,), (frames,) = window.size, window.stride, window.positions(x.shape[1:])
    zero = builder.embed(np.zeros((1, 1, 1), np.float32))
    empty = shaping.emit_pad(builder, zero, [(0, n - 1) for n in (batch, frames, layer.bands)])
    given = [builder.constant("first_sample", 0, "int32"), x, empty]

    condition, (start, *_) = builder.subgraph(given)
    goes_on = emit_less(condition, start, condition.constant("end", frames * hop, "int32"))

    body, (start, sound, features) = builder.subgraph(given)
    corner = [body.constant("zero", 0, "int32"), start]
    begin = body.emit("CONCATENATION", corner, (2,), dtype="int32", axis=0)
    shape = body.constant("size", (batch, size), "int32")
    frame = dequantized(body, body.emit("SLICE", [sound, begin, shape], (batch, size), x.quant))
    frame = shaping.emit_transpose(body, frame, (1, 0))
    y = log_mel_formula(_InFile(body), frame, layer.filterbank, layer.floor)
    y = shaping.emit_transpose(body, y, (1, 0)).reshape(batch, 1, -1)
    after = [emit_on_integers(body, "ADD", start, hop), sound, shifted_in(body, y, features)]

    *_, result = builder.emit_while(given, (condition, [goes_on]), (body, after))
    settings = ", ".join(repr(getattr(layer, name)) for name in (*_WHOLE, *_REAL))
    builder.mark(result, f"log_mel({settings})")
    return result


def fuse_log_mel(program: Program) -> Program:
    """The program with a `LOG_MEL` for each such loop, whose subgraphs are left without operators.

    A name is believed only if exporting that layer gives the very same loop.
    """
    operators, graphs = list(program.operators), list(program.graphs)
    for index, loop in enumerate(program.operators):
        if loop.name == "WHILE" and (layer := _layer_of(program, loop)):
            ends = loop.inputs[1:2], loop.outputs[2:]
            operators[index] = TfliteOperator(LOG_MEL, *ends, {"layer": layer})
            for number in _subgraphs_of(loop):
                graphs[number] = dataclasses.replace(graphs[number], operators=())
    return dataclasses.replace(program, operators=tuple(operators), subgraphs=tuple(graphs[1:]))


def _layer_of(program: Program, loop: TfliteOperator) -> nn.LogMel | None:
    if not len(loop.inputs) == len(loop.outputs) == 3 or ABSENT in loop.inputs + loop.outputs:
        return None
    start, x, _ = (program.tensors[index] for index in loop.inputs)
    found = _ROLE.search(program.tensors[loop.outputs[2]].name)
    if not found or len(x.shape) != 2 or not np.array_equal(start.data, [0]):  # type: ignore[arg-type]
        return None
    builder = ProgramBuilder("tflite", "litert")
    try:
        texts = zip((*_WHOLE, *_REAL), found[1].split(","), strict=True)
        settings: Any = {name: (int if name in _WHOLE else float)(text) for name, text in texts}
        layer = nn.LogMel(**settings)
        sound = builder.new_tensor(x.shape, PCM if x.type == PCM.dtype else None)
        own = builder.finish([sound], [_emit_loop(builder, layer, sound)])
        pairs = zip((program.graphs[i] for i in _subgraphs_of(loop)), own.subgraphs, strict=True)
        return layer if all(_is_same(*pair) for pair in pairs) else None
    except (NnjaxError, ValueError, IndexError):
        return None


def _subgraphs_of(loop: TfliteOperator) -> Iterator[int]:
    return (loop.options[f"{part}_subgraph_index"] for part in ("cond", "body"))


def _is_same(found: Program, own: Program) -> bool:
    """Whether a subgraph computes as `own` does. A file states options that `own` leaves out."""

    def outline(graph: Program) -> Any:
        operators = [(op.name, op.inputs, op.outputs) for op in graph.operators]
        return graph.inputs, graph.outputs, operators, [(t.type, t.shape) for t in graph.tensors]

    return (
        outline(found) == outline(own)
        and all(
            np.array_equal(getattr(a, field), getattr(b, field))
            for a, b in zip(found.tensors, own.tensors, strict=True)
            for field in ("data", "scales")
        )
        and all(
            a.options.get(name) == value
            for a, b in zip(found.operators, own.operators, strict=True)
            for name, value in b.options.items()
        )
    )


@dataclasses.dataclass(frozen=True)
class _InFile:
    """The `FloatOperators` of `ops/audio.py` that emit."""

    builder: ProgramBuilder

    def _view(self, x: Operand) -> View:
        return x if isinstance(x, View) else self.builder.constant("", x)

    def _binary(self, name: str, a: Operand, b: Operand) -> View:
        return emit_binary(self.builder, name, self._view(a), self._view(b))

    add = functools.partialmethod(_binary, "ADD")
    subtract = functools.partialmethod(_binary, "SUB")
    multiply = functools.partialmethod(_binary, "MUL")
    divide = functools.partialmethod(_binary, "DIV")

    def less(self, a: Operand, b: Operand) -> View:
        return emit_less(self.builder, a, self._view(b))

    def where(self, condition: Operand, a: Operand, b: Operand) -> View:
        return emit_select(self.builder, condition, self._view(a), self._view(b))

    def take(self, x: Operand, indices: np.ndarray, axis: int) -> View:
        return shaping.emit_gather(self.builder, x, axis, indices)

    def slice(self, x: Operand, start: int, stop: int, axis: int) -> View:
        return shaping.emit_slice(self.builder, x, axis, start, stop)

    def concatenate(self, a: Operand, b: Operand, axis: int) -> View:
        return shaping.emit_concatenation(self.builder, [a, b], axis, None)
