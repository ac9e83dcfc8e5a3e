"""Comparing a converted model with the one that runs Flax's own code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nnjax.errors import NnjaxError
from nnjax.formats.encoded import is_float
from nnjax.nn.arrays import as_arrays
from nnjax.nn.model import Model

# As a share of the largest output. Float sums differ by their order, usually by under 1e-6.
TOLERANCE = 1e-4
# Not as many as were traced, so that a constant that came from their number shows.
_ROWS = 16
# No usual stride divides it, and it shows in a half or a quarter of a length.
_FURTHER = 13


def require_agreement(original: Model, result: Model, inputs: tuple[Any, ...]) -> None:
    drawn = _drawn(original, original.example.arrays)
    samples = {"random inputs": drawn, "positive random inputs": jax.tree.map(abs, drawn)}
    if inputs:
        given = jax.tree.map(
            lambda x: np.resize(x[:_ROWS], (_ROWS, *x.shape[1:])), as_arrays(inputs)
        )
        samples = {"the inputs given": given} | samples
    is_checked = False
    for name, sample in samples.items():
        expected = _outputs(original, sample)
        if (error := _error(expected, _outputs(result, sample))) > TOLERANCE:
            raise NnjaxError(
                f"on {name}, the converted layers differ from the module by {error:.2g} of its "
                f"largest output, where {TOLERANCE:g} is allowed. Look for a step that depends on "
                "the size of the batch, or that magnifies float32's rounding."
            )
        is_checked = is_checked or all(np.isfinite(y).any() for y in expected)
    if not is_checked:
        raise NnjaxError(
            "the module's outputs are not finite, so the conversion cannot be checked. Give inputs "
            "that it works on."
        )


def holds_at_other_sizes(original: Model, result: Model) -> bool:
    """A model lets one axis differ from its example, but a trace knows only one size of each."""
    arrays = original.example.arrays
    for axis, size in {pair for x in arrays for pair in enumerate(x.shape) if pair[0]}:
        sample = _drawn(original, [_longer(x, axis, size) for x in arrays])
        if _takes(result, sample) and not (
            _takes(original, sample)
            and _error(_outputs(original, sample), _outputs(result, sample)) <= TOLERANCE
        ):
            return False
    return True


def _longer(x: jax.ShapeDtypeStruct, axis: int, size: int) -> jax.ShapeDtypeStruct:
    shape = [n + _FURTHER * ((i, n) == (axis, size)) for i, n in enumerate(x.shape)]
    return jax.ShapeDtypeStruct(shape, x.dtype)


def _takes(model: Model, sample: tuple[Any, ...]) -> bool:
    try:
        jax.eval_shape(Model.__call__, model, *sample)
    except (AssertionError, TypeError, ValueError):
        return False
    return True


def _drawn(model: Model, arrays: Sequence[jax.ShapeDtypeStruct]) -> tuple[Any, ...]:
    """Integers may be indices, so they are 0 or 1."""
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((_ROWS, *x.shape[1:])) for x in arrays)
    return model.example.structure.unflatten(
        (v if is_float(x) else v > 0).astype(x.dtype) for v, x in zip(values, arrays, strict=True)
    )


def _outputs(model: Model, sample: tuple[Any, ...]) -> list[np.ndarray]:
    with jax.default_matmul_precision("highest"):
        outputs = dataclasses.replace(model, precision="float32")(*sample)
    return [np.asarray(y, np.float64) for y in jax.tree.leaves(outputs)]


def _error(expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> float:
    """Only where the module's output is finite: there the other's must be too."""
    if [y.shape for y in expected] != [y.shape for y in found]:
        return np.inf
    errors = [0.0]
    for wanted, y in zip(expected, found, strict=True):
        finite = np.isfinite(wanted)
        largest = np.abs(wanted[finite]).max(initial=1e-30)
        errors.append(np.abs(y[finite] - wanted[finite]).max(initial=0) / largest)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
