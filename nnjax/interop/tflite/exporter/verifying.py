"""Comparing a file, run by the real runtime, with the model that it was made from."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nnjax.compress.calibration import Samples
from nnjax.errors import NnjaxError, any_batch
from nnjax.interop.tflite.exporter.arena import arena_bound
from nnjax.interop.tflite.exporter.lowering.model import Input, inputs_of
from nnjax.interop.tflite.program import Operator, Program
from nnjax.interop.tflite.runtimes import Job, run_files
from nnjax.nn.model import Model
from nnjax.ops.masks import input_masks, zero_padding

# Shares of an output's largest magnitude.
FLOAT_TOLERANCE, ROUNDED_TOLERANCE = 1e-4, 3e-2

_RANDOM_EXAMPLES = 256
_WITHOUT_ERROR = ("DEQUANTIZE", "RESHAPE", "TRANSPOSE", "SLICE", "CONCATENATION", "MAX_POOL_2D")
_ROUNDED_TYPES = ("int8", "q4_0", "q8_0")


class MismatchError(NnjaxError):
    """The runtime gave other numbers than the model."""

    def __init__(self, message: str, count: int = 0, target: str = "") -> None:
        super().__init__(message)
        self.count, self.target = count, target


def verify(model: Model, program: Program, content: bytes, target: str, data: Any = None) -> int:
    """The number of examples that it ran, all without a mismatch. None means random ones."""
    inputs = random_inputs(model) if data is None else _given_inputs(model, data)
    (found,) = run_files(target, [one_by_one(content, inputs)], arena_bound(program))
    expected = expected_outputs(model, inputs, target)
    require_match(found, expected, tolerance_of(program, target), target)
    return len(inputs[0])


def one_by_one(content: bytes, inputs: Sequence[np.ndarray]) -> Job:
    return Job(content, [x[:, None] for x in inputs])


def require_match(
    found: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float, target: str
) -> None:
    count, worst, total = 0, 0.0, sum(y.size for y in expected)
    kinds = [[f"{y.dtype} {y.shape[1:]}" for y in outputs] for outputs in (found, expected)]
    if kinds[0] != kinds[1]:
        message = f"{target} gives {kinds[0]}, where the model gives {kinds[1]}."
        raise MismatchError(message, total, target)
    for y, wanted in zip(found, expected, strict=True):
        a, b = y.astype(np.float64), wanted.astype(np.float64)
        limit = tolerance * np.abs(b[np.isfinite(b)]).max(initial=0)
        wrong = ~np.isclose(a, b, rtol=0, atol=limit, equal_nan=True)
        count += int(wrong.sum())
        worst = np.abs(a[wrong] - b[wrong]).max(initial=worst)
    if count:
        allowed = f"{tolerance:g} of the largest output" if tolerance else "no difference"
        raise MismatchError(
            f"{count} mismatches: of {total} outputs, those differ between {target} and the model, "
            f"by up to {worst:g}, where {allowed} is allowed. Nothing was written. Check that the "
            "runtime's version is the tested one, and the target this processor's: on Arm, "
            "litert_arm or onert_arm.",
            count,
            target,
        )


def tolerance_of(program: Program, target: str | None = None) -> float:
    """0 unless it computes in floats; more if it rounds what it has computed so to codes."""
    inexact, tolerance = set[int](), 0.0
    if target == "onert_arm" and any(op.name == "DEQUANTIZE" for op in program.operators):
        tolerance = FLOAT_TOLERANCE  # the last bit depends on a value's place in the file's tensor
    for operator in program.operators:
        x, output = program.tensors[operator.inputs[0]], program.tensors[operator.outputs[0]]
        is_given_inexact = not inexact.isdisjoint(operator.inputs)
        if x.type == "float32" and is_given_inexact and _rounds_input(program, operator):
            return ROUNDED_TOLERANCE
        if is_given_inexact or (output.type == "float32" and not _is_exact(program, operator)):
            inexact.update(operator.outputs)
            tolerance = FLOAT_TOLERANCE
    return tolerance


def expected_outputs(model: Model, inputs: Sequence[np.ndarray], target: str) -> list[np.ndarray]:
    """As the file gives them: for each example, a batch of one."""
    batches = Samples(model.example.structure.unflatten(inputs)).batches()
    each = [jax.tree.leaves(model(*batch, target=target)) for batch, _, _ in batches]
    return [np.concatenate(parts)[: len(inputs[0]), None] for parts in zip(*each, strict=True)]


def random_inputs(model: Model, count: int = _RANDOM_EXAMPLES) -> list[np.ndarray]:
    """Over the whole of an input's grid, or else normal, and like the data if that is known."""
    rng = np.random.default_rng(0)

    def drawn(own: Input) -> np.ndarray:
        shape = count, *own.shape[1:]
        if own.grid is None:
            x = rng.standard_normal(shape)
        else:
            ends = np.iinfo(own.grid.dtype)
            x = (rng.uniform(ends.min, ends.max, shape) - own.grid.zero_point) * own.grid.scale
        if own.standardizing:
            x = x * own.standardizing["scale"] + own.standardizing["mean"]
        return _for_file(x, own)

    return [drawn(own) for own in inputs_of(model)]


def _given_inputs(model: Model, data: Any) -> list[np.ndarray]:
    samples = Samples.of(data, None, model, "verify")
    inputs, mask = jax.tree.map(np.asarray, (samples.inputs, samples.mask))
    arrays = zero_padding(inputs, input_masks(inputs, mask))
    pairs = list(zip(map(np.asarray, jax.tree.leaves(arrays)), inputs_of(model), strict=True))
    for x, own in pairs:
        if x.shape[1:] != own.shape[1:]:
            raise NnjaxError(
                f"verify: the inputs have shape {any_batch(x.shape)}, but the file takes "
                f"{any_batch(own.shape)}, as the model was built. Cut or pad them to that."
            )
    return [_for_file(x, own) for x, own in pairs]


def _for_file(x: np.ndarray, own: Input) -> np.ndarray:
    """As the caller must prepare it. Codes stay as they are."""
    if own.grid is None or not own.is_codes:
        return x.astype(np.float32)
    if x.dtype == own.grid.dtype:
        return x
    if own.standardizing:
        x = (x - own.standardizing["mean"]) / own.standardizing["scale"]
    ends = np.iinfo(own.grid.dtype)
    codes = np.round(x / own.grid.scale) + own.grid.zero_point
    return codes.clip(ends.min, ends.max).astype(own.grid.dtype)


def _is_exact(program: Program, operator: Operator) -> bool:
    """Standardising is, since each of its steps is rounded correctly."""
    by_constant = program.tensors[operator.inputs[-1]].data is not None
    return operator.name in _WITHOUT_ERROR or (operator.name in ("SUB", "DIV") and by_constant)


def _rounds_input(program: Program, operator: Operator) -> bool:
    weights = (program.tensors[place] for place in operator.inputs[1:2])
    return operator.name == "QUANTIZE" or any(w.type in _ROUNDED_TYPES for w in weights)
