"""The public functions of a model that learns: their steps, and their part of the header."""

from collections.abc import Iterator, Sequence

import numpy as np

from nnjax.formats.encoded import as_float32
from nnjax.graph.backend import Padding, View, lower
from nnjax.interop.c.ir import (
    Buffer,
    Call,
    ConstantArray,
    Function,
    Step,
    Struct,
)
from nnjax.interop.c.learning.elementwise import zero_padding
from nnjax.interop.c.learning.halves import Half
from nnjax.interop.c.learning.layers import LOWERINGS
from nnjax.interop.c.learning.losses import loss_gradient
from nnjax.interop.c.learning.plan import Learning
from nnjax.interop.c.learning.tape import LearntWeight, Product, Tape, TensorData, as_integers
from nnjax.interop.c.library import C_TYPES
from nnjax.interop.c.operators.shaping import copy
from nnjax.interop.c.schedule import schedule
from nnjax.interop.tflite.exporter.c_text import CNames
from nnjax.interop.tflite.schema import Program
from nnjax.nn.weights import named_weights, pruned_weights

_LABELS = {
    "cross_entropy": "The index of a class, from 0.",
    "binary_cross_entropy": "0 for no, 1 for yes, or a probability between them.",
    **dict.fromkeys(["mse", "mae"], "The output that is wanted, in the same units."),
}


class LearningSteps:
    """Makes the steps of each function, given the `program` of the frozen front.

    The arena's state is the trained values, each moment of the optimiser for all of them, and two
    counters.
    """

    def __init__(
        self, plan: Learning, program: Program, inputs: Sequence[Buffer], length: Buffer | None
    ) -> None:
        self.plan, self.program, self.inputs, self.length = plan, program, inputs, length
        floats = plan.values * (1 + plan.optimizer.moments)
        self.state = Buffer.new("learnt", "float32", floats, "state")
        self.counters = Buffer.new("counters", "uint32", 2, "state")
        self.learnt = {
            name: LearntWeight(self.state.part(slot.start, slot.size), slot.shape, slot.units)
            for name, slot in plan.slots.items()
        }
        header = ConstantArray("saved_header", plan.header)
        fields = {"header": header, "header_size": header.size, "values": plan.values}
        self.layout = Struct("saved_layout", fields, "saved_layout")
        self.check = Call("has_been_reset", [self.layout, self.counters], error="not_reset")

    def run(self, outputs: Sequence[Buffer]) -> list[Step]:
        tape, results = self._forward(self.plan.rest, trains=False)
        for y, destination in zip(results, outputs, strict=True):
            tape.sum(y.shape, Product(y), into=destination)
        return [self.check, *tape.steps]

    def learn(self) -> list[Step]:
        """The forward and backward passes, a trial of every weight's update, and the updates."""
        plan, masks = self.plan, self.plan.scored.masks
        tape, outputs = self._forward(plan.scored, trains=True)
        tape.layer, seeds = "loss", []
        for label in plan.labels:
            y, mask = outputs[label.output], masks and masks.outputs[label.output]
            seeds.append((y, loss_gradient(tape, label, y, mask)))
        gradients = {name: tape.floats(own) for name, own in tape.backward(seeds).items()}
        pruned, counters = pruned_weights(plan.model), self.counters
        updates = [
            plan.optimizer.update(
                own.buffer, gradients[name], plan.values, counters, name in pruned, commits
            )
            for commits in (False, True)
            for name, own in self.learnt.items()
        ]
        count = Call("count_learning_step", [counters], layer="optimizer")
        return [self.check, *self._input_checks(), *tape.steps, *updates, count]

    def others(self) -> list[Function]:
        """`NAME_reset`, `NAME_save` and `NAME_restore`."""
        own, given = [self.counters, self.state], [self.layout, "bytes"]
        return [
            Function(
                "reset",
                [],
                list(self._reset()),
                "Sets the weights that learn to those of the exported model, and starts the "
                "optimiser afresh. Call this, or restore, before any other function.",
                "void",
            ),
            Function(
                "save",
                ["uint8_t *bytes", "size_t offset", "size_t size"],
                [
                    self.check,
                    Call("save_learnt_bytes", [self.layout, *own, "bytes", "offset", "size"]),
                ],
                "Writes size of the SAVED_SIZE bytes that hold all that has been learnt, from "
                "offset on: all at once, or a page at a time. Bytes past their end are 0xFF.",
            ),
            Function(
                "restore",
                ["const uint8_t *bytes", "size_t size"],
                [
                    Call("saved_bytes_are_whole", [*given, "size"], error="damaged"),
                    Call("saved_bytes_belong", given, error="other_model"),
                    Call("restore_learnt_bytes", [*given, *own]),
                ],
                "Goes on from saved bytes, which may lie in flash and be followed by others. An "
                "error changes nothing.",
            ),
        ]

    def _forward(self, rest: Half, trains: bool) -> tuple[Tape, list[View]]:
        program, length = self.program, [self.length] if self.length else []
        steps, arrays = schedule(program, [*self.inputs, *length], [None] * len(program.outputs))
        features = [
            TensorData(array, float(tensor.zero_points[0]), float(tensor.scales[0]))
            if tensor.scales is not None and tensor.zero_points is not None
            else TensorData(array)
            for array, tensor in zip(
                arrays, (program.tensors[i] for i in program.outputs), strict=True
            )
        ]
        tape = Tape(features, self.length, self.learnt, self.plan.originals, trains)
        tape.steps += steps

        def zero(tape: Tape, x: View, thresholds: np.ndarray) -> View:
            """Only `NAME_run`'s outputs need this. The front has dealt with the inputs."""
            is_result = tape.layer == "output" and not trains
            return zero_padding(tape, x, thresholds) if is_result else x

        return tape, lower(rest.graph, tape, LOWERINGS, rest.masks and Padding(rest.masks, zero))[1]

    def _input_checks(self) -> Iterator[Step]:
        """Quantising would hide a NaN from the check of the gradients."""
        graph, masks = self.plan.front
        for i, x in enumerate(self.inputs):
            is_padded = masks is not None and masks.inputs[i] is not None
            size = x.size // graph.inputs[i].shape[1] if is_padded else x.size
            if x.dtype == "float32":
                length = self.length if is_padded else None
                yield Call("input_is_finite", [x, size, length], error="not_finite")

    def _reset(self) -> Iterator[Step]:
        """Weights that were integers stay so in flash, and are multiplied by their scales."""
        plan, tape = self.plan, Tape([], None, {}, {}, trains=False)
        weights = named_weights(plan.model)
        yield Call("clear_floats", [self.state, self.state.size])
        for name, slot in plan.slots.items():
            start = np.asarray(as_float32(weights[name].value))[slot.columns]
            original, tape.layer, buffer = plan.originals[name], name, self.learnt[name].buffer
            values, scales = (own[slot.columns] for own in as_integers(original))
            if values.dtype.kind == "i" and np.array_equal(
                (values * scales).ravel(), start.ravel()
            ):
                x = tape.view(
                    TensorData(ConstantArray("start", np.ascontiguousarray(values))), values.shape
                )
                tape.sum(x.shape, Product(x, tape.embed(scales, role="scale")), into=buffer)
            elif start.any():
                tape.steps.append(copy(ConstantArray("start", start), buffer))
        yield from tape.steps
        yield Call("start_counters", [self.layout, 0, self.counters])


def describe_learning(c: CNames, plan: Learning) -> Iterator[list[str]]:
    """The header's paragraphs on labels, and on the saved bytes."""
    for label in plan.labels:
        unlabelled = " -1 is no label." * (label.size > 1 and label.loss not in ("mse", "mae"))
        yield [
            f"/* For the loss {label.loss}. {_LABELS[label.loss]}{unlabelled} */",
            f"typedef {C_TYPES[label.dtype]} {c.prefix}_{label.name}_t;",
            c.macro(f"{label.name}_size", label.size),
        ]
    yield [
        f"/* {plan.values} values learn, with {plan.optimizer}. */",
        c.macro("saved_size", plan.saved_bytes),
    ]
