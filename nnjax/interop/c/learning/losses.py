"""The built-in losses on a `Tape`: the labels that each takes, and its gradient."""

import math
from typing import Any, NamedTuple

import numpy as np

from nnjax.errors import NnjaxError, any_batch, listing
from nnjax.graph.backend import Shape, View
from nnjax.graph.ir import flatten
from nnjax.graph.masks import LengthMask
from nnjax.interop.c.ir import Buffer
from nnjax.interop.c.learning.elementwise import times
from nnjax.interop.c.learning.tape import Product, Tape
from nnjax.nn.layer import final_activation
from nnjax.nn.model import Model
from nnjax.ops.losses import LOSSES
from nnjax.patterns import subtree
from nnjax.train.step.objective import LossTerm, Objective


class Label(NamedTuple):
    """An argument of `NAME_learn`, and the loss that compares an output with it.

    Attributes:
        output: The position of that output.
        weight: What the loss of each feature is multiplied by.
    """

    name: str
    shape: Shape
    loss: str
    output: int
    weight: np.ndarray

    @property
    def dtype(self) -> str:
        return "int32" if self.loss == "cross_entropy" else "float32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parameter(self) -> str:
        """Its declaration. One number is passed as it is, and several by their address."""
        return (
            f"$_{self.name}_t {self.name}"
            if self.size == 1
            else (f"const $_{self.name}_t *{self.name}")
        )

    @property
    def buffer(self) -> Buffer:
        return Buffer.new("&" * (self.size == 1) + self.name, self.dtype, self.size, "argument")


def loss_for(model: Model, given: Any) -> Any:
    """The loss that is given, or else that of the model's training or of its last activation."""
    loss = model.task.loss if given is None else given
    if loss is None:
        by_activation = {own.activation: name for name, own in LOSSES.items() if own.activation}
        loss = by_activation.get(final_activation(model.network) or "")
    names = loss if isinstance(loss, list | tuple) else [loss]
    if loss is None or not all(isinstance(name, str | None) for name in names):
        raise NnjaxError(
            f"learning needs a built-in loss. Name one, with loss= or --loss: {listing(LOSSES)}."
        )
    return loss


def labels_of(model: Model, objective: Objective) -> tuple[Label, ...]:
    outputs = flatten(model).outputs
    if len(outputs) != (objective.outputs or 1):
        raise NnjaxError(
            f"the model has {len(outputs)} outputs. Give a loss for each, with none for those that "
            "have no labels."
        )

    def label(number: int, term: LossTerm) -> Label:
        shape, weight = outputs[term.output or 0].shape, (objective.weights or [1] * len(outputs))
        if term.loss == "cross_entropy" and (len(shape) < 2 or shape[-1] < 2):
            raise NnjaxError(
                f"cross_entropy needs one output for each class, but the outputs have shape "
                f"{any_batch(shape)}. For a single yes-or-no output, use binary_cross_entropy."
            )
        return Label(
            "label" + f"_{number}" * (len(objective.terms) > 1),
            shape[:-1] if term.loss == "cross_entropy" else shape,
            str(term.loss),
            term.output or 0,
            weight[number] / _unit(model, term),
        )

    return tuple(label(number, term) for number, term in enumerate(objective.terms))


def loss_gradient(tape: Tape, label: Label, y: View, mask: LengthMask | None) -> View:
    """The gradient of an output, before any activation that its loss applies itself."""
    real, is_by_row = None, label.loss == "cross_entropy"
    if mask and is_by_row and mask.real.shape[-1] > 1:
        raise NnjaxError("on a board, the classes of cross_entropy cannot be padded time steps.")
    if mask:
        items = (*label.shape, 1) if is_by_row else label.shape
        real = tape.buffer(tape.sum(items, Product(tape.real(mask.real))))
    if is_by_row:
        kernel, sizes = "cross_entropy_gradient", [label.size, y.shape[-1]]
    elif label.loss == "binary_cross_entropy":
        kernel, sizes = "binary_cross_entropy_gradient", [y.size]
    else:
        kernel, sizes = "regression_gradient", [y.size, int(label.loss == "mse")]
    values, gradient = tape.floats(y), tape.new_tensor(y.shape)
    tape.call(kernel, values, label.buffer, real, *sizes, tape.buffer(gradient), error="bad_label")
    return (
        gradient if (label.weight == 1).all() else times(tape, gradient, tape.embed(label.weight))
    )


def _unit(model: Model, term: LossTerm) -> np.ndarray:
    """The loss for an error of one standard deviation, if labels are standardised, as in `fit`."""
    if term.destandardized is None:
        return np.ones(())
    mean, scale = (
        np.asarray(subtree(model.state, term.destandardized)[n]) for n in ("mean", "scale")
    )
    errors = np.abs([mean + scale - mean, mean - scale - mean])
    unit = (errors ** (2 if term.loss == "mse" else 1)).mean(0)
    return np.where(np.isfinite(unit) & (unit > 0), unit, 1)
