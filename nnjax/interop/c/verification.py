"""Verifying generated C: compiling it, running it, and comparing its outputs with the model's."""

from typing import Any, NamedTuple

import numpy as np

from nnjax.interop.c import boards
from nnjax.interop.c.export import CModel
from nnjax.interop.c.harness import ModelCalls, ModelResults, call_models, harness_files
from nnjax.interop.c.learning_verification import VerifiedLearning, verify_learning
from nnjax.interop.tflite.exporter.verification import (
    FLOAT_TOLERANCE,
    MismatchError,
    expected_outputs,
    inputs_to_verify_on,
    require_match,
    tolerance_of,
)

# QEMU takes about half a minute for these. Examples beyond them are left out.
_MOST_INSTRUCTIONS = 4 * 10**9
_ADVICE = "This is a fault in nnjax or in the compiler."


class Verified(NamedTuple):
    """What a verification found. Only an emulated board measures, and it gives the largest."""

    board: str
    calls: ModelCalls
    tolerance: float
    measured: boards.Measurement | None
    learning: VerifiedLearning | None = None


def verify(model: CModel, board: str = "host", data: Any = None) -> Verified:
    """Run a model on `data`, or on random inputs.

    Raises:
        MismatchError: If an output differs from the model's, or the stack outgrows its stated size.
    """
    chosen = boards.board_named(board)
    chosen.require_tools()
    job = calls_for(model, data)
    with boards.built(harness_files([model]), board) as firmware:
        if chosen.emulator:
            (trial,) = call_models(firmware, [job.first(1)])
            each = max(trial.measurements[0].instructions, 1)
            job = job.first(max(_MOST_INSTRUCTIONS // each, 2))
        (results,) = call_models(firmware, [job])
        expected = expected_for(job)
        require_correct(job, results, expected, board)
        learnt = verify_learning(firmware, model, job.inputs, expected) if model.learning else None
    largest = boards.Measurement(*map(max, zip(*results.measurements, strict=True)))
    return Verified(board, job, _tolerance(model), largest if chosen.emulator else None, learnt)


def calls_for(model: CModel, data: Any = None) -> ModelCalls:
    """The calls that run `data` or random inputs, one whole stream after another."""
    inputs, streams = inputs_to_verify_on(model.model, data, "tflm")
    order = np.arange(len(inputs[0])).reshape(-1, streams).T
    return ModelCalls(model, [x[order.ravel()] for x in inputs], order.shape[1])


def expected_for(job: ModelCalls) -> list[np.ndarray]:
    """The model's outputs for these calls, without the state that the arena keeps."""
    outputs = expected_outputs(job.model.model, job.inputs, "tflm")
    pairs = zip(outputs, job.model.outputs, strict=False)
    return [y.reshape(job.count, *own.shape) for y, own in pairs]


def require_correct(
    job: ModelCalls, results: ModelResults, expected: list[np.ndarray], board: str
) -> None:
    require_match(results.outputs, expected, _tolerance(job.model), board, _ADVICE)
    stack = max(each.stack_bytes for each in results.measurements)
    if stack > results.stated_stack_bytes:
        raise MismatchError(
            f"on {board} the model uses {stack:,} bytes of stack, but its header states "
            f"{results.stated_stack_bytes:,}. Nothing was written. {_ADVICE}",
            1,
            board,
        )


def _tolerance(model: CModel) -> float:
    """The layers that learn compute in floats, and are no part of the program."""
    return max(tolerance_of(model.program, "tflm"), FLOAT_TOLERANCE if model.learning else 0.0)
