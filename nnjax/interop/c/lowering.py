"""The C back end: from a model to a `Program` that gives its numbers for the target tflm.

It takes the TFLite back end's lowerings, in which those numbers are defined, without the limits
that only tflite-micro has. Every operator has the name of its `layer` among its options.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from nnjax import nn
from nnjax.errors import NnjaxError, listing
from nnjax.graph.backend import Lowerings, Padding, Shape, View, lower, simplify
from nnjax.graph.ir import FlatGraph, flatten
from nnjax.graph.loops import LoopPlan
from nnjax.graph.masks import LengthMasks, length_masks
from nnjax.interop.c import audio
from nnjax.interop.c.embedding import embedding
from nnjax.interop.c.fusion import fuse
from nnjax.interop.tflite.exporter import loops, masked
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.exporter.lengths import (
    emit_less,
    emit_on_integers,
    emit_select,
    zero_padding,
)
from nnjax.interop.tflite.exporter.lowering import LOWERINGS as TFLITE_LOWERINGS
from nnjax.interop.tflite.exporter.shaping import emit_transpose
from nnjax.interop.tflite.schema import ABSENT, Program, TfliteOperator
from nnjax.nn.model import Model
from nnjax.nn.scan import Scan
from nnjax.ops.activations import ACTIVATIONS
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import Limits

_LIMITS = Limits(
    max_rank=32,
    max_reduced_axes=32,
    max_concatenated=2**31,
    decoded_as_read=("float16", "bfloat16", "int8", "int4", "uint8"),
)
# The kernels that take more types than tflite-micro's, or that it lacks.
_FOR_ANY_TYPE = {
    *("arg_max", "reduce_max", "reduce_min", "sum"),
    *("gather", "select", "look_up", "long_softmax"),
}


class CBuilder(ProgramBuilder):
    """A program under construction, for nnjax's own kernels."""

    def __init__(self, kind: str = "c", *_: str) -> None:
        super().__init__(kind, "tflm")
        self.limits = _LIMITS

    def has_kernel(self, operator: str, dtype: str) -> bool:
        is_float_activation = dtype == "float32" and operator in ACTIVATIONS
        return is_float_activation or operator in _FOR_ANY_TYPE or self.target.runs(operator, dtype)

    def cleared_variable(self, shape: Shape, quant: QuantParams) -> View:
        """Memory for a kernel's own state, which that kernel clears."""
        return self.new_tensor(shape, quant, "state")

    def emit_scan(
        self,
        operands: Sequence[View | None],
        body: tuple["CBuilder", Sequence[View]],
        reverse: bool,
    ) -> list[View]:
        """Add a SCAN of (x, length, *state), along the first axis of x.

        The body takes a step of x and the state. It gives the state, and then any output, which
        the loop gives for all steps. Steps beyond a length are skipped, and their outputs are 0.
        """
        (inner, ends), (x, _, *start) = body, operands
        assert x is not None
        self._subgraphs.append(inner.finish(inner.variables or [], ends))
        inputs = tuple(self._in_its_shape(own) if own else ABSENT for own in operands)
        results = [
            self.new_tensor(x.shape[: at >= len(start)] + y.shape, y.quant, dtype=y.dtype)
            for at, y in enumerate(ends)
        ]
        layer = self.layer.removesuffix("/inputs")
        options = {"body": len(self._subgraphs), "reverse": reverse, "layer": layer}
        outputs = tuple(y.tensor for y in results)
        self._operators.append(TfliteOperator("SCAN", inputs, outputs, options))
        return results

    def _add_operator(self, name: str, inputs: Sequence[int], like: View, options: Any) -> int:
        return super()._add_operator(name, inputs, like, {**options, "layer": self.layer})


def scan(builder: CBuilder, loop: LoopPlan, x: View, *start: View) -> list[View]:
    """Emit the loop, and return its outputs at all steps and its last state."""
    batch, steps, *features = x.shape
    if steps == 1 and loop.thresholds is None:
        return loops.scan(builder, loop, x, *start)
    start = start or tuple(loops.stored_zeros(builder, *state) for state in loop.states)
    (_, *y_shape), y_quant = loop.output
    length, counters = None, []
    if loop.thresholds is not None:
        length = loops.real_steps(builder, loop.thresholds, x)
    if length and batch > 1:  # each row counts its own real steps from the current one on
        counters = [loops.plus(builder, length, (1 - steps) * loop.reverse)]
        length = None
    elif length and builder.most_steps > steps:  # the loop has only the first steps of the input
        length = emit_on_integers(builder, "MINIMUM", length, steps)
    x = emit_transpose(builder, x.reshape(batch, steps, -1), (1, 0, 2))

    step = dataclasses.replace(x, shape=(batch, *features), data=None)
    body, (step, *old) = builder.subgraph([step, *start, *counters])
    y, *new = loop.step(body, step, *old[: len(start)])
    if counters:
        is_real = emit_less(body, body.constant("zero", [[0]], "int32"), old[-1])
        pairs = zip(
            [y.reshape(batch, -1), *new],
            [loops.stored_zeros(body, (1, 1), y.quant), *old],
            strict=False,
        )
        y, *new = (emit_select(body, is_real, *pair) for pair in pairs)
        new.append(loops.plus(body, old[-1], 1 if loop.reverse else -1))
    ends = [*new, y.reshape(batch, -1)] if loop.gives_sequence else new
    results = builder.emit_scan([x, length, *start, *counters], (body, ends), loop.reverse)

    whole = batch, steps, *y_shape
    if not loop.gives_sequence:
        return [builder.new_tensor(whole, y_quant), *results[: len(start)]]
    return [emit_transpose(builder, results[-1], (1, 0, 2)).reshape(*whole), *results[: len(start)]]


_OWN: Lowerings = {
    Scan: scan,
    nn.Embedding: embedding,
    nn.LogMel: audio.log_mel,
}
LOWERINGS: Lowerings = {**TFLITE_LOWERINGS, **_OWN}


def to_program(model: Model) -> Program:
    """Lower a model to operators, for a batch of one. Any length is its last input."""
    model = simplify(model, LOWERINGS)
    return program_of(flatten(model), length_masks(model) if model.task.lengths else None)


def program_of(graph: FlatGraph, masks: LengthMasks | None, dequantizes: bool = True) -> Program:
    """Lower a graph of primitive layers, as `lower` does."""
    builder, padding = CBuilder(), masks and Padding(masks, zero_padding)
    try:
        ends = lower(graph, builder, masked.with_masks(LOWERINGS), padding, dequantizes)
    except NnjaxError as error:
        if "target" not in str(error):
            raise
        raise NnjaxError(
            f"{error}\nPlain C computes as tflm does, and has no other target. Quantise the float "
            "model for tflm, to int8, int4 or int16."
        ) from None
    program = builder.finish(*ends)
    program = fuse(audio.fuse_features(program))
    for message, layers in builder.warnings.items():
        warnings.warn(f"{listing(dict.fromkeys(layers))}: {message}.", stacklevel=5)
    return program
