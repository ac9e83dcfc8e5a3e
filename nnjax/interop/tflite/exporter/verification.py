"""Verifying a file: running it in the real runtime, and comparing its outputs with the model's."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nnjax.compress.calibration import Samples
from nnjax.compress.integer_io import require_pcm_range
from nnjax.errors import NnjaxError, any_batch
from nnjax.graph.backend import InputEncoding, input_encodings
from nnjax.graph.ir import flatten
from nnjax.graph.masks import longest_length
from nnjax.interop.tflite.exporter.arena import arena_bound
from nnjax.interop.tflite.exporter.audio import LOG_MEL, fuse_log_mel
from nnjax.interop.tflite.exporter.builder import CONSTANT_ROLE
from nnjax.interop.tflite.exporter.streaming import consecutive_calls, sequences_from
from nnjax.interop.tflite.interpreters import RuntimeJob, run_files
from nnjax.interop.tflite.schema import Program, TfliteOperator
from nnjax.nn.model import Model
from nnjax.ops.audio import PCM
from nnjax.ops.masks import expand_mask, is_sequence

# Allowed differences, as fractions of an output's largest magnitude.
FLOAT_TOLERANCE, ROUNDED_TOLERANCE = 1e-4, 3e-2

_RANDOM_EXAMPLES = 256
_EXACT = (
    *("DEQUANTIZE", "CAST", "RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "CONCATENATION"),
    *("PAD", "GATHER", "DEPTH_TO_SPACE", "RESIZE_NEAREST_NEIGHBOR", "MAX_POOL_2D", "SELECT_V2"),
    LOG_MEL,
)
_DYNAMICALLY_QUANTIZED = ("int8", "q4_0", "q8_0")
_CHECK_THE_RUNTIME = (
    "Check that the runtime's version is the tested one, and that the target suits this "
    "processor: on Arm, litert_arm or onert_arm."
)


class MismatchError(NnjaxError):
    """The runtime gave other numbers than the model."""

    def __init__(self, message: str, count: int, target: str) -> None:
        super().__init__(message)
        self.count, self.target = count, target


def verify(model: Model, program: Program, content: bytes, target: str, data: Any = None) -> int:
    """Run a file on `data`, or on random inputs, and return the number of examples.

    Raises:
        MismatchError: If an output differs from the model's by more than `tolerance_of` allows.
    """
    inputs, _ = inputs_to_verify_on(model, data, target)
    job = one_by_one(content, inputs[: len(program.inputs)])
    (found,) = run_files(target, [job], arena_bound(program))
    expected = expected_outputs(model, inputs, target)
    if model.task.variables:  # the file keeps the state, and gives only the other outputs
        expected = [y.reshape(own.shape) for y, own in zip(expected, found, strict=False)]
    require_match(found, expected, tolerance_of(program, target), target)
    return len(inputs[0])


def inputs_to_verify_on(model: Model, data: Any, target: str) -> tuple[list[np.ndarray], int]:
    """A file's inputs for each call, from `data` or else random, and the number of streams.

    The calls of a streaming model take turns among its streams. Any other call is a stream of its
    own.
    """
    if not model.task.delays:
        inputs = random_inputs(model) if data is None else _given_inputs(model, data)
        return inputs, len(inputs[0])
    sequences = sequences_from(model, data, random_inputs(model))
    inputs = _given_inputs(model, consecutive_calls(model, sequences, target))
    return inputs, 1 if model.task.variables else len(sequences[0])


def one_by_one(content: bytes, inputs: Sequence[np.ndarray]) -> RuntimeJob:
    """A job that runs a file on each example, as a batch of one."""
    return RuntimeJob(content, [x[:, None] for x in inputs])


def require_match(
    found: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    tolerance: float,
    target: str,
    advice: str = _CHECK_THE_RUNTIME,
) -> None:
    count, worst, total = 0, 0.0, sum(y.size for y in expected)
    # Where a file gives int64 indices, JAX gives int32 ones.
    as_in_jax = jax.dtypes.canonicalize_dtype
    kinds = [
        [f"{as_in_jax(y.dtype)} {y.shape[1:]}" for y in outputs] for outputs in (found, expected)
    ]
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
            f"{count} mismatches in {total} outputs: they differ between {target} and the model by "
            f"up to {worst:g}, where {allowed} is allowed. Nothing was written. {advice}",
            count,
            target,
        )


def tolerance_of(program: Program, target: str | None = None) -> float:
    """The difference that is allowed between a program's outputs and the model's.

    It is 0 if every operator is exact, `FLOAT_TOLERANCE` if some compute in floats, and
    `ROUNDED_TOLERANCE` if their results are then quantised, which can move them by a whole step.
    """
    program, inexact, tolerance = fuse_log_mel(program), set[int](), 0.0
    if target == "onert_arm" and any(op.name == "DEQUANTIZE" for op in program.operators):
        # The last bit depends on a value's position in the file's tensor.
        tolerance = FLOAT_TOLERANCE
    for operator in program.operators:
        if not (operator.inputs and operator.outputs):  # it only stores or names a variable
            continue
        x, output = program.tensors[operator.inputs[0]], program.tensors[operator.outputs[0]]
        is_given_inexact = not inexact.isdisjoint(operator.inputs)
        if x.type == "float32" and is_given_inexact and _quantizes_input(program, operator, target):
            return ROUNDED_TOLERANCE
        if operator.name in ("WHILE", "SCAN"):  # the second is the loop of plain C
            bodies = program.subgraphs  # a step may quantise what the step before has computed
            is_given_inexact |= any(tolerance_of(body, target) for body in bodies)
            if is_given_inexact and any(_quantizes_floats(body, target) for body in bodies):
                return ROUNDED_TOLERANCE
        if is_given_inexact or (output.type == "float32" and not _is_exact(program, operator)):
            inexact.update(operator.outputs)
            tolerance = FLOAT_TOLERANCE
    return tolerance


def expected_outputs(model: Model, inputs: Sequence[np.ndarray], target: str) -> list[np.ndarray]:
    """The model's outputs, shaped as the file gives them: a batch of one for each example."""
    arrays, lengths = (inputs[:-1], inputs[-1]) if model.task.lengths else (inputs, None)
    batches = Samples(model.example.structure.unflatten(arrays), lengths).batches()
    each = [jax.tree.leaves(model(*x, mask=mask, target=target)) for x, mask, _ in batches]
    return [np.concatenate(parts)[: len(inputs[0]), None] for parts in zip(*each, strict=True)]


def random_inputs(model: Model, count: int = _RANDOM_EXAMPLES) -> list[np.ndarray]:
    """Draw inputs over the whole quantised range, or else normal ones, in the data's units.

    If the file takes lengths, they come last, and floats are padded with NaN.
    """
    rng = np.random.default_rng(0)

    def drawn(own: InputEncoding) -> np.ndarray:
        shape = count, *own.shape[1:]
        if own.vocabulary:
            return _encode_input(rng.integers(own.vocabulary, size=shape), own)
        if own.sample_rate:
            return _encode_input(_random_sound(rng, shape), own)
        if own.real_dtype != "float32":
            ends = np.iinfo(own.real_dtype)
            return rng.integers(max(ends.min, -256), min(ends.max, 255) + 1, shape, own.real_dtype)
        if own.quant is None:
            x = rng.standard_normal(shape)
        else:
            ends = np.iinfo(own.quant.dtype)
            x = (rng.uniform(ends.min, ends.max, shape) - own.quant.zero_point) * own.quant.scale
        if own.standardization:
            x = x * own.standardization["scale"] + own.standardization["mean"]
        return _encode_input(x, own)

    return _with_lengths(model, [drawn(own) for own in input_encodings(flatten(model))])


def _random_sound(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Noise whose loudness moves from one level to another, from near silence to clipping."""
    first, last = rng.uniform(-4.5, -0.5, (2, shape[0]))
    levels = 10 ** np.linspace(first, last, shape[1], axis=1)
    return (rng.standard_normal(shape) * levels.reshape(shape)).clip(-1, 1)


def _with_lengths(model: Model, inputs: list[np.ndarray], given: Any = None) -> list[np.ndarray]:
    """Add the lengths, if the file takes them. Drawn ones start with the longest and shortest."""
    if not model.task.lengths:
        return inputs
    most, count = longest_length(model), len(inputs[0])
    drawn = [most, 1, 0, *np.random.default_rng(0).integers(1, most + 1, count)][:count]
    lengths = np.array(drawn if given is None else given, np.int32)
    real = np.arange(most) < lengths[:, None]

    def padded(x: np.ndarray) -> np.ndarray:
        takes_nan = x.dtype == np.float32 and is_sequence(x, model.example.arrays)
        return np.where(expand_mask(real, x), x, np.float32("nan")) if takes_nan else x

    return [*map(padded, inputs), lengths]


def _given_inputs(model: Model, data: Any) -> list[np.ndarray]:
    samples = Samples.of(*_without_lengths(model, data), model, "verify")
    arrays, lengths = [np.asarray(x) for x in jax.tree.leaves(samples.inputs)], None
    if samples.mask is not None:
        mask = np.asarray(samples.mask)
        steps = np.asarray(mask.reshape(*mask.shape[:2], -1).any(2))
        lengths = steps.sum(1)
        arrays = [_real_steps_first(x, steps) if is_sequence(x, arrays) else x for x in arrays]
    pairs = list(zip(arrays, input_encodings(flatten(model)), strict=True))
    if any(own.quant == PCM for _, own in pairs):
        require_pcm_range(model, samples)
    for x, own in pairs:
        if x.shape[1:] != own.shape[1:]:
            raise NnjaxError(
                f"verify: the inputs have shape {any_batch(x.shape)}, but the file takes "
                f"{any_batch(own.shape)}, as the model was built. Cut or pad them to that."
            )
    return _with_lengths(model, [_encode_input(x, own) for x, own in pairs], lengths)


def _without_lengths(model: Model, data: Any) -> tuple[Any, Any]:
    """Split `(*inputs, lengths)` or `(inputs, lengths)`, if the file takes lengths."""
    if not model.task.lengths or type(data) is not tuple:
        return data, None
    count = len(model.example.symbols())
    if len(data) == 2 and count > 1 and isinstance(data[0], tuple | dict):
        is_one_input = isinstance(model.example.symbols()[0], tuple | dict)
        return (data, None) if is_one_input else data
    return (data[:-1], data[-1]) if len(data) == count + 1 else (data, None)


def _real_steps_first(x: np.ndarray, real: np.ndarray) -> np.ndarray:
    order = np.argsort(~real, axis=1, kind="stable")
    zeroed = np.where(expand_mask(real, x), x, x.dtype.type(0))
    return np.take_along_axis(zeroed, expand_mask(order, x), 1)


def _encode_input(x: np.ndarray, own: InputEncoding) -> np.ndarray:
    """Prepare an input as the file's caller must. One that is quantised already is left alone."""
    if own.quant is None or not own.is_quantized:
        if own.sample_rate and x.dtype == PCM.dtype:
            x = x * PCM.scale
        return x.astype(own.real_dtype)
    if x.dtype == own.quant.dtype:
        return x
    if own.standardization:
        x = (x - own.standardization["mean"]) / own.standardization["scale"]
    ends = np.iinfo(own.quant.dtype)
    steps = np.round(x / own.quant.scale) + own.quant.zero_point
    return steps.clip(ends.min, ends.max).astype(own.quant.dtype)


def _is_exact(program: Program, operator: TfliteOperator) -> bool:
    """Whether a float operator gives the model's values bit for bit, as standardising does."""
    operand = program.tensors[operator.inputs[-1]]
    if operator.name in ("SUB", "DIV") and operand.data is not None:
        # Where a `Divide` layer gets a constant, XLA may multiply by its reciprocal.
        return operator.name == "SUB" or not operand.name.split("/")[-1].startswith(CONSTANT_ROLE)
    return operator.name in _EXACT


def _quantizes_floats(program: Program, target: str | None) -> bool:
    on_floats = (op for op in program.operators if program.tensors[op.inputs[0]].type == "float32")
    return any(_quantizes_input(program, operator, target) for operator in on_floats)


def _quantizes_input(program: Program, operator: TfliteOperator, target: str | None) -> bool:
    """Plain C, whose target is tflm, multiplies floats by integer weights in floats."""
    weights = (program.tensors[index] for index in operator.inputs[1:2])
    is_dynamic = target != "tflm" and any(w.type in _DYNAMICALLY_QUANTIZED for w in weights)
    return operator.name == "QUANTIZE" or is_dynamic
