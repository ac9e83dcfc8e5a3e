"""Windows of a recording: which ones overlap, and recognising them in a plain array."""

import math
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Spans
from nnjax.data.mapped import take

# Windows are recognised from a sample of pairs of neighbouring examples.
_MAX_PAIRS, _MAX_SAMPLED_VALUES = 256, 2**20
_MIN_PAIRS = 4
# Where one recording ends and another begins, a window does not continue the one before.
_CONTINUING_FRACTION = 0.6


def overlapping(spans: Spans, flags: np.ndarray) -> np.ndarray:
    """Flag the examples that share a row or a sample with any that is flagged."""
    if not flags.any():
        return flags
    offsets = spans.recording * (np.int64(spans.stop.max()) + 1)
    starts, stops = offsets + spans.start, offsets + spans.stop
    order = starts[flags].argsort()
    begun = np.searchsorted(starts[flags][order], stops)
    reach = np.append(-1, np.maximum.accumulate(stops[flags][order]))
    return flags | (reach[begun] > starts)


def window_gap(inputs: Any) -> int | None:
    """How many windows must lie between two that share no row, or None if these are no windows.

    Time is the first axis after the batch. A sample of neighbouring examples decides.
    """
    gaps = [gap for x in jax.tree.leaves(inputs) if (gap := _gap(x)) is not None]
    return max(gaps, default=None)


def _gap(x: Any) -> int | None:
    """Compute `window_gap` for one array."""
    if x.ndim < 2 or x.shape[1] < 2 or len(x) <= _MIN_PAIRS or 0 in x.shape:
        return None
    pairs = min(len(x) - 1, _MAX_PAIRS, max(_MAX_SAMPLED_VALUES // math.prod(x.shape[1:]), 32))
    rows = np.sort(np.random.default_rng(0).choice(len(x) - 1, pairs, replace=False))
    first, second = (
        np.nan_to_num(take(x, own).astype(np.float32)).reshape(pairs, x.shape[1], -1)
        for own in (rows, rows + 1)
    )
    if stride := _stride(first, second):
        return math.ceil(x.shape[1] / stride) - 1
    if not _continues(first, second):
        return None
    return int((first[:, -1] == second[:, 0]).all(-1).mean() > _CONTINUING_FRACTION)


def _stride(first: np.ndarray, second: np.ndarray) -> int | None:
    """The shift by which the end of each first window is the start of its second."""
    # Sums of the values' bits rule out nearly all shifts in linear time.
    ends, starts = (
        x.view(np.uint32).sum(-1, dtype=np.uint64).cumsum(1) for x in (first[:, ::-1], second)
    )
    # Blank margins and silence overlap by chance, so only overlaps that vary count.
    varies = np.logical_or.accumulate((second != second[:, :1]).any(-1), 1)
    enough = np.maximum(_CONTINUING_FRACTION * varies.sum(0), max(_MIN_PAIRS, len(first) / 4))
    for last in np.flatnonzero((((ends == starts) & varies).sum(0) >= enough)[:-1])[::-1]:
        same = (first[:, -last - 1 :] == second[:, : last + 1]).all((1, 2))
        if (same & varies[:, last]).sum() >= enough[last]:
            return first.shape[1] - int(last) - 1
    return None


def _continues(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether each second window starts near where its first ends.

    Of unrelated examples, even of one class, the first starts as often near the second's end.
    """
    first, second = first.astype(np.float64), second.astype(np.float64)
    spread = np.maximum(first.std((0, 1)), np.finfo(np.float32).tiny)
    onward, backward = (
        np.abs((a[:, -1] - b[:, 0]) / spread).sum(-1) for a, b in [(first, second), (second, first)]
    )
    nearer, further = np.sum(2 * onward < backward), np.sum(2 * backward < onward)
    # A sign test, at four standard deviations.
    return bool(nearer - further > 4 * math.sqrt(nearer + further) and nearer > 3 * further)
