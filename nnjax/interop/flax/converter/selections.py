"""Slices, flips and gathers at fixed positions, known by what they do to the positions."""

from typing import Any

import numpy as np

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.flax.converter.moves import only_source, require_within_example, reshaped
from nnjax.interop.flax.converter.steps import Step
from nnjax.interop.flax.converter.terms import Term

_MOST_PIECES = 256


def selection(term: Term) -> Any:
    x = only_source(term)
    rows, *others = _positions(term, x)
    require_within_example(rows == list(range(x.shape[0])))
    y: Any = x
    for axis, positions in enumerate(others, 1):
        y = _taken(y, x.shape, axis, positions)
    return reshaped(y, [len(rows), *map(len, others)], term.shape)


def _positions(term: Term, x: Term) -> list[list[int]]:
    """Those that it takes along each axis of `x`."""
    assert term.primitive
    sources, lists = [], []
    for numbers in np.indices(x.shape, np.float32):
        # As floats, so that a position out of bounds gives NaN.
        settings = term.settings | ({"fill_value": np.nan} if "fill_value" in term.settings else {})
        taken = term.primitive.bind(numbers, *term.operands[1:], **settings)
        sources.append(
            np.asarray(taken[term.position] if term.primitive.multiple_results else taken)
        )
        lists.append(_without_constant_axes(sources[-1]))
    if np.prod([len(own) for own in lists]) != sources[0].size or not all(
        (grid.ravel() == source.ravel()).all()
        for grid, source in zip(np.meshgrid(*lists, indexing="ij"), sources, strict=True)
    ):
        raise NnjaxError("it must take the same positions along an axis everywhere")
    return [own.astype(int).tolist() for own in lists]


def _without_constant_axes(values: np.ndarray) -> np.ndarray:
    for axis in range(values.ndim):
        first = values.take([0], axis)
        values = first if (values == first).all() else values
    return values.ravel()


def _taken(x: Any, shape: tuple[int, ...], axis: int, positions: list[int]) -> Any:
    length = shape[axis]
    if positions == list(range(length)):
        return x
    if axis < len(shape) - 1 and len(positions) > 1:
        times, step = len(positions) // length, positions[1] - positions[0]
        if positions == np.arange(length).repeat(times).tolist():
            return Step(nn.Upsample(_along(axis, times, shape)), [x])
        if step > 1 and positions == list(range(positions[0], length, step)):
            pool = nn.MaxPool(_along(axis, 1, shape), stride=_along(axis, step, shape))
            return Step(pool, [_piece(x, axis, positions[0], length, length)])
    runs = np.split(np.array(positions), np.flatnonzero(np.diff(positions) != 1) + 1)
    if len(runs) > _MOST_PIECES:
        raise NnjaxError(f"it would take more than {_MOST_PIECES} slices")
    pieces = [_piece(x, axis, int(run[0]), int(run[-1]) + 1, length) for run in runs]
    return Step(nn.Concatenate(axis=axis), pieces) if len(pieces) > 1 else pieces[0]


def _piece(x: Any, axis: int, start: int, stop: int, length: int) -> Any:
    """Each end counts from the nearer end of the axis, as it most likely did in the source."""
    if (start, stop) == (0, length):
        return x
    first, last = (n - length if 2 * n > length else n for n in (start, stop))
    return Step(nn.Slice(first, last or None, axis=axis), [x])


def _along(axis: int, size: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size if own == axis else 1 for own in range(1, len(shape) - 1))
