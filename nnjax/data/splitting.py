"""Choosing validation examples that neither this run nor an earlier one has trained on."""

import dataclasses
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Batch
from nnjax.data.mapped import on_host, pieces, take
from nnjax.data.windows import window_gap
from nnjax.errors import NnjaxError
from nnjax.nn.holdout import Holdout, Section
from nnjax.nn.model import Task

_CHECKSUMS = 16
# So many of those examples, found in other data, are no coincidence.
_TELLING_MATCHES = 4
# Rows count as sorted if the classes have, on average, this fraction of them in their own stretch.
_IN_PLACE = 0.8
# A model cannot claim a data set this many times larger than the one at hand.
_MOST_SHRINKING = 1024


def choose_holdout(
    examples: Batch, task: Task, fraction: float, *, seed: int, shuffle: bool, plain: bool = False
) -> Holdout:
    """Divide the examples as the model's training did, if it has seen them, and else afresh.

    Args:
        plain: Take a random or the last `fraction`, whatever the examples and the model are.
    """
    size, holdout = examples.size, None
    if 0 < fraction < 1 and plain:
        holdout = Holdout((Section(size, fraction, seed if shuffle else None),))
    elif 0 < fraction < 1:
        # Neighbouring windows of a recording are alike, so a random choice of them would leak.
        gap = 0 if task.window else window_gap(examples.inputs)
        is_random = shuffle and gap is None
        holdout = _fresh(examples, fraction, seed if is_random else None, gap or 0)
        if task.holdout:
            holdout = _continued(task.holdout, holdout, examples, is_recording=gap is not None)
    if holdout is None or not all(map(len, holdout.rows(size))):
        raise NnjaxError(
            f"validation = {fraction} of {size} examples leaves one part empty. "
            "Give a fraction between 0 and 1 that leaves examples on both sides."
        )
    return holdout


def remembered_holdout(examples: Batch, holdout: Holdout | None) -> Holdout:
    """What a model keeps after training on these examples. None means that all of them trained."""
    rows = np.unique(np.linspace(0, examples.size - 1, _CHECKSUMS, dtype=np.int64))
    checksums = tuple(zip(rows.tolist(), _checksums(take(examples.inputs, rows)), strict=True))
    holdout = holdout or Holdout((Section(examples.size, 0.0),))
    return dataclasses.replace(holdout, checksums=checksums)


def training_rows(examples: Batch, holdout: Holdout | None) -> np.ndarray:
    """Those that trained the model, if it was trained on these examples; and otherwise all."""
    if holdout and not holdout.size:
        holdout = _sized(holdout, examples.size)
    elif not (holdout and _is_for(holdout, examples)):
        return np.arange(examples.size)
    return holdout.rows(examples.size)[0]


def sorted_class_sizes(labels: Any) -> list[int]:
    """If the examples are sorted by class, or nearly so, how many each class has, in that order."""
    if not jax.tree.leaves(labels):
        return []
    classes = np.concatenate([_classes(piece) for _, piece in pieces(jax.tree.leaves(labels)[0])])
    if np.count_nonzero(classes[1:] != classes[:-1]) > len(classes) / 2:
        return []
    _, classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
    order = np.argsort(np.bincount(classes, np.arange(len(classes))) / counts)
    in_place = np.bincount(classes, classes == np.repeat(order, counts[order])) / counts
    is_sorted = 1 < len(counts) < len(classes) / 2 and in_place.mean() >= _IN_PLACE
    return counts[order].tolist() if is_sorted else []


def _classes(labels: np.ndarray) -> np.ndarray:
    """One value for each example: its label, or that of its first step."""
    labels = np.asarray(labels)
    if labels.ndim > 1 and labels.shape[-1] > 1 and (labels.sum(-1) == 1).all():
        labels = labels.argmax(-1)
    return labels.reshape(len(labels), -1)[:, 0]


def _fresh(examples: Batch, fraction: float, seed: int | None, gap: int) -> Holdout:
    """A seeded random choice; or the last examples, of each class if they are sorted by class."""
    if seed is not None:
        return Holdout((Section(examples.size, fraction, seed),))
    sizes = sorted_class_sizes(examples.labels)
    if not any(round(size * fraction) for size in sizes):
        sizes = [examples.size]
    return Holdout(tuple(Section(size, fraction) for size in sizes), min(gap, examples.size))


def _continued(earlier: Holdout, fresh: Holdout, examples: Batch, is_recording: bool) -> Holdout:
    """Hold out only what the model has not trained on: as before, and some of any added rows."""
    size, (_, fraction, seed) = examples.size, fresh.sections[0]
    was_random = any(own.fraction and own.seed is not None for own in earlier.sections)
    if not earlier.size:
        if is_recording and was_random and earlier.training_checksum is None:
            raise NnjaxError(
                "the model's run held out random examples, and without its checkpoints nothing "
                "says whether it trained on these windows. Give validation data of its own, or "
                "leave validation out."
            )
        is_same, earlier = _trained_as(earlier, examples), _sized(earlier, size)
        was_divided = earlier.sections[0].fraction > 0
        is_one_sided = was_divided and not was_random and sorted_class_sizes(examples.labels)
        if not is_same and is_recording and was_random:
            warnings.warn(
                "the model's run held out random examples, and did not record which. If it trained "
                "on any of these windows, validation will score too well: give data of its own.",
                stacklevel=2,
            )
        # Its settings divide other data as well as any, unless order matters.
        if not is_same and (is_recording or is_one_sided or not was_divided):
            return fresh
        if is_one_sided:
            raise _trained_on("with nothing held out of the first classes")
    elif not _is_for(earlier, examples):
        if _holds_moved(earlier, examples):
            raise _trained_on("or on some of them, in another order or among other rows")
        return fresh
    if is_recording and was_random:
        raise _trained_on("with windows from all along the recording")
    sections = [own._replace(fraction=min(own.fraction, fraction)) for own in earlier.sections]
    added = [Section(size - earlier.size, fraction, seed)] if size > earlier.size else []
    kept = Holdout((*sections, *added), max(earlier.gap, fresh.gap))
    count = len(kept.rows(size)[1])
    if not count and len(fresh.rows(size)[1]):
        raise _trained_on("with none held out")
    if any(own.fraction < fraction for own in sections):
        warnings.warn(
            f"validation is {fraction}, but only {count:,} of the {size:,} examples are held out, "
            "because the model has already trained on the others.",
            stacklevel=2,
        )
    return kept


def _sized(holdout: Holdout, size: int) -> Holdout:
    return Holdout(tuple(section._replace(size=size) for section in holdout.sections[:1]))


def _trained_as(holdout: Holdout, examples: Batch) -> bool:
    """Whether dividing these examples by its settings gives exactly those that trained."""
    if holdout.training_checksum is None:
        return False
    trains, checksum = ~_sized(holdout, examples.size).sections[0].held_out(), 0
    for start, piece in pieces(on_host(jax.tree.leaves(examples.inputs)[0])):
        checksum = zlib.crc32(piece[trains[start : start + len(piece)]].tobytes(), checksum)
    return checksum == holdout.training_checksum


def _is_for(holdout: Holdout, examples: Batch) -> bool:
    """Whether these are its examples. Some may have been edited, or added or cut at the end."""
    known = {row: checksum for row, checksum in holdout.checksums if 0 <= row < examples.size}
    if not known or holdout.size > _MOST_SHRINKING * examples.size:
        return False
    found = _checksums(take(examples.inputs, np.array(list(known))))
    matches = sum(a == b for a, b in zip(found, known.values(), strict=True))
    return matches > max(len(known) / 2, 1)


def _holds_moved(holdout: Holdout, examples: Batch) -> bool:
    """Whether some of its examples are among these, and not because new data repeats them."""
    each = (own for _, piece in pieces(examples.inputs) for own in _checksums(piece))
    checksums, counts = np.unique(np.fromiter(each, np.uint32), return_counts=True)
    matches = np.isin(checksums[counts == 1], [own for _, own in holdout.checksums]).sum()
    # Examples match by chance about as often as they repeat one another.
    by_chance = _CHECKSUMS * counts[counts > 1].sum() / counts.sum()
    return bool(matches >= min(_TELLING_MATCHES + 3 * by_chance, 0.75 * _CHECKSUMS))


def _checksums(inputs: Any) -> Iterator[int]:
    for parts in zip(*map(np.asarray, jax.tree.leaves(inputs)), strict=True):
        yield zlib.crc32(b"".join(np.asarray(part, "<f4").tobytes() for part in parts))


def _trained_on(how: str) -> NnjaxError:
    return NnjaxError(
        f"the model has already trained on these examples, {how}, so a fraction of them would "
        "score too well. Give validation data of its own, or leave validation out."
    )
