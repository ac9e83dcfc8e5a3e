"""Verifying that generated C learns as `fit` does, and saves and restores what it learnt."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from nnjax.interop.c import boards
from nnjax.interop.c.export import CModel
from nnjax.interop.c.harness import Verb, run_commands
from nnjax.interop.c.learning.losses import Label
from nnjax.interop.c.learning.plan import Learning
from nnjax.interop.c.learning.saved import with_learnt_values
from nnjax.interop.tflite.exporter.verification import (
    ROUNDED_TOLERANCE,
    MismatchError,
    tolerance_of,
)
from nnjax.nn.model import Model
from nnjax.nn.weights import named_weights
from nnjax.train.make_step import make_step

_STEPS = 8
# Of the distance that the weights have moved. Adam magnifies the rounding of a gradient near zero,
# and a float that the frozen layers quantise can land on either of two integers.
_TOLERANCE, _ROUNDED_TOLERANCE = 0.02, 0.2


class VerifiedLearning(NamedTuple):
    """The number of steps that were compared, and the most that one of them took."""

    steps: int
    measured: boards.Measurement


def verify_learning(
    firmware: boards.Firmware,
    model: CModel,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
) -> VerifiedLearning:
    """Take a few steps on examples whose `outputs` are known, in C and in JAX, and compare them."""
    plan, board = model.learning, firmware.board.name
    assert plan
    has_steps = inputs[-1].ravel() > 0 if model.takes_length else np.ones(len(inputs[0]), bool)
    rows = np.resize(np.flatnonzero(has_steps), _STEPS)
    labels = [_far_from(outputs[label.output][rows], label) for label in plan.labels]
    examples = list(zip(*(x[rows] for x in inputs), *labels, strict=True))
    learning = [(Verb.LEARN, *example) for example in examples]
    commands = [(Verb.RESET,), *learning, (Verb.SAVE,)]
    ((reset, *steps, saved),) = run_commands(firmware, [(model, commands)])
    ((_, again),) = run_commands(firmware, [(model, [(Verb.RESTORE, saved.value), (Verb.SAVE,)])])

    def require(condition: bool, problem: str) -> None:
        if not condition:
            raise MismatchError(f"on {board}, {problem}. Nothing was written.", 1, board)

    # An output mask can leave a short sequence nothing to learn from.
    taken = [own for own, step in zip(examples, steps, strict=True) if step.error != "bad_label"]
    require(
        bool(taken) and all(step.error != "not_finite" for step in steps),
        "a step of learning met NaN or an infinity. Lower the learning rate, or give other data",
    )
    require(again.value == saved.value, "the saved bytes cannot be restored")
    start, expected = (_values(plan, own) for own in (plan.model, _trained(model, taken)))
    error = np.linalg.norm(_values(plan, with_learnt_values(plan.model, saved.value)) - expected)
    moved, rounding = np.linalg.norm(expected - start), 1e-6 * np.linalg.norm(start)
    is_rounded = tolerance_of(model.program, "tflm") == ROUNDED_TOLERANCE
    require(
        error <= (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE) * moved + rounding,
        f"{len(taken)} steps of learning end {error:g} from those of fit, which move the weights "
        f"by {moved:g}. A learning rate that is far too high can do this; otherwise it is a fault "
        "in nnjax or in the compiler",
    )
    most = boards.Measurement(*map(max, zip(*(step.measurement for step in steps), strict=True)))
    _, stated = reset.value
    require(
        most.stack_bytes <= stated,
        f"learning uses {most.stack_bytes:,} bytes of stack, but the header states {stated:,}",
    )
    return VerifiedLearning(len(taken), most)


def _far_from(outputs: np.ndarray, label: Label) -> np.ndarray:
    """Labels that the outputs miss by far, so that no gradient is only the noise of rounding."""
    rng = np.random.default_rng(0)
    if label.loss == "cross_entropy":
        classes = outputs.shape[-1]
        return (outputs.argmax(-1) + rng.integers(1, classes, outputs.shape[:-1])) % classes
    if label.loss == "binary_cross_entropy":
        return (outputs < 0.5).astype(np.float32)
    return outputs + rng.choice([-1, 1], outputs.shape) * (outputs.std() or 1)


def _trained(model: CModel, examples: Sequence[tuple[np.ndarray, ...]]) -> Model:
    plan, count = model.learning, len(model.inputs)
    assert plan
    state, step = make_step(plan.model, **plan.options)
    take_step = jax.jit(step)
    for example in examples:
        arrays = (x.reshape(own.shape) for x, own in zip(example, model.inputs, strict=False))
        inputs = plan.model.example.structure.unflatten(arrays)
        labels = example[count + model.takes_length :]
        lengths = [np.reshape(example[count], 1)] if model.takes_length else []
        is_one = len(model.outputs) == 1
        state, _ = take_step(state, (inputs, labels[0] if is_one else labels, *lengths))
    return state.model


def _values(plan: Learning, model: Model) -> np.ndarray:
    weights = named_weights(model)
    return np.concatenate([np.asarray(weights[n].value, np.float64).ravel() for n in plan.slots])
