"""Splitting a data set into training and validation examples, without leaks.

No validation example may have trained the model, in this run or an earlier one. None may share a
group with a training example, or overlap one, as consecutive windows of a recording do.
"""

import dataclasses
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from nnjax.data.dataset import Batch, Dataset, Spans
from nnjax.data.mapped import iter_chunks, on_host, take
from nnjax.data.overlap import overlapping, window_gap
from nnjax.data.stratification import last_of_each, numbered, whole_groups
from nnjax.errors import NnjaxError, listing, require_choice
from nnjax.nn.task import Holdout, Section, Task, shuffled_rows

# The version of the rules by which data is split and standardised. A run resumes under its own.
# 1 holds out a random or the last fraction of any data, and does not standardise labels.
# 2 recognises windows and rows sorted by class, and keeps a trained model's split.
# 3 also keeps the classes' proportions, groups and whole recordings.
DATA_RULES = 3

# A model remembers the checksums of this many examples, to recognise its data by.
_CHECKSUMS = 16
# This many of those examples, found in other data, are no coincidence.
_MIN_MATCHES = 4
# Rows count as sorted if the classes have, on average, this fraction of them in their own stretch.
_SORTED_FRACTION = 0.8
# A remembered data set over this many times larger than the one at hand is taken to be another.
_MAX_SHRINKING = 1024

# A class has enough recordings if `fraction` of them comes to this many, so that one can go whole.
_ENOUGH_RECORDINGS = 0.75
# Whole recordings, or the end of one, may miss the wanted fraction by at most this factor.
_MAX_DEVIATION = 2
# Groups are chosen mainly for the total fraction. Recordings must first of all cover every class.
_TOTAL_WEIGHT_OF_GROUPS, _TOTAL_WEIGHT_OF_RECORDINGS = 8, 1


def choose_holdout(
    data: Dataset,
    task: Task,
    fraction: float,
    *,
    seed: int,
    shuffle: bool,
    has_classes: bool | None = None,
    rules: int = DATA_RULES,
) -> Holdout:
    """Split the examples as the model's earlier training did if it has seen them, or else anew.

    Args:
        has_classes: Whether the labels are classes. With None, their values decide.
    """
    size, holdout = data.examples.size, None
    if 0 < fraction < 1 and rules == 1:
        holdout = Holdout((Section(size, fraction, seed if shuffle else None),))
    elif 0 < fraction < 1:
        layout = _Layout.of(data, task, has_classes, rules)
        holdout = layout.holdout(fraction, seed if shuffle else None)
        if task.holdout:
            holdout = _extend_holdout(task.holdout, holdout, layout, seed if shuffle else None)
    if holdout is None or not all(map(len, holdout.rows(size))):
        raise NnjaxError(
            f"validation = {fraction} of {size} examples leaves one part empty. "
            "Give a fraction between 0 and 1 that leaves examples on both sides."
        )
    return holdout


def hold_out_groups(data: Dataset, task: Task, names: Sequence[str]) -> Holdout:
    """Hold out the examples of the groups that have these names."""
    assert data.groups is not None
    known, groups = group_names(data.groups), np.unique(data.groups, return_inverse=True)[1]
    # A config may give the group 07 as a number.
    padded = {str(int(own)): own for own in known if own.isascii() and own.isdigit()}
    names = [name if name in known else padded.get(name, name) for name in names]
    for name in names:
        require_choice("group", name, known)
    held = np.isin(known, names)[groups]
    unused = _unused(data.spans, held)
    if (held | unused).all():
        raise NnjaxError(f"holding out {listing(names)} leaves nothing to train on. Name fewer.")
    if (earlier := task.holdout) and _has_trained_on(earlier, data.examples, held):
        raise _leak_error(f"among them those of {listing(names)}")
    return Holdout.of([Section(len(held), float(held.mean()))], held, unused)


def group_names(groups: np.ndarray) -> list[str]:
    """The distinct groups in order, as a config would write them."""
    return [_group_name(value) for value in np.unique(groups).tolist()]


def warn_of_rare_classes(data: Dataset, holdout: Holdout, names: Sequence[str]) -> None:
    """Name the classes that have a single example, and those that have none in training."""
    if (labels := _class_labels(data.examples.labels)) is None:
        return
    values, first, counts = np.unique(labels, return_index=True, return_counts=True)
    is_trained = np.isin(values, labels[holdout.rows(len(labels))[0]])

    def described(chosen: np.ndarray) -> str:
        pairs = zip(map(int, values[chosen]), first[chosen], strict=True)
        own = (
            f"{names[label] if label < len(names) else label!r} ({data.origin(row)})"
            for label, row in pairs
        )
        return f"the class{'es' * bool(chosen.sum() > 1)} {listing(own, most=5)}"

    if (single := (counts == 1) & is_trained & (values >= 0)).any():
        warnings.warn(
            f"{data.name}: there is only one example of {described(single)}. It trains, but "
            "validation cannot score such a class. Add examples, or correct the label.",
            stacklevel=2,
        )
    if (untrained := ~is_trained & (values >= 0)).any():
        warnings.warn(
            f"{data.name}: the split leaves no training example of {described(untrained)}, so the "
            "model cannot learn it. Add examples, or hold out others.",
            stacklevel=2,
        )


def remembered_holdout(examples: Batch, holdout: Holdout | None) -> Holdout:
    """The holdout for a model to store, with checksums. With None, all examples trained."""
    rows = np.unique(np.linspace(0, examples.size - 1, _CHECKSUMS, dtype=np.int64))
    checksums = tuple(zip(rows.tolist(), _checksums(take(examples.inputs, rows)), strict=True))
    holdout = holdout or Holdout((Section(examples.size, 0.0),))
    return dataclasses.replace(holdout, checksums=checksums)


def training_rows(examples: Batch, holdout: Holdout | None) -> np.ndarray:
    """The indices of the examples that trained the model, or all if it trained on other data."""
    if holdout and not holdout.size:
        holdout = _with_size(holdout, examples.size)
    elif not (holdout and _is_same_data(holdout, examples)):
        return np.arange(examples.size)
    return holdout.rows(examples.size)[0]


def held_out_rows(examples: Batch, holdout: Holdout | None) -> np.ndarray | None:
    """The indices of the examples that were held out, or None if these are not the same data."""
    if holdout and not holdout.size:
        holdout = _with_size(holdout, examples.size)
    elif not (holdout and _is_same_data(holdout, examples)) or _has_shifted(holdout, examples):
        return None
    return holdout.rows(examples.size)[1]


def sorted_class_sizes(labels: Any) -> list[int]:
    """The size of each class in order, if the examples are nearly sorted by class; else []."""
    if not jax.tree.leaves(labels):
        return []
    classes = np.concatenate(
        [_class_ids(chunk) for _, chunk in iter_chunks(jax.tree.leaves(labels)[0])]
    )
    if np.count_nonzero(classes[1:] != classes[:-1]) > len(classes) / 2:
        return []
    _, classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
    order = np.argsort(np.bincount(classes, np.arange(len(classes))) / counts)
    in_place = np.bincount(classes, classes == np.repeat(order, counts[order])) / counts
    is_sorted = 1 < len(counts) < len(classes) / 2 and in_place.mean() >= _SORTED_FRACTION
    return counts[order].tolist() if is_sorted else []


@dataclasses.dataclass(frozen=True)
class _Layout:
    """What a split must respect in a data set.

    Attributes:
        classes: Each example's class. All are 0 if the labels are no classes.
        groups: Each example's group, if the user named any.
        spans: Where each example lies, if they are windows of recordings.
        gap: Under the rules of version 2, how many neighbours of a window overlap it.
    """

    examples: Batch
    classes: np.ndarray
    groups: np.ndarray | None
    spans: Spans | None
    rules: int
    gap: int = 0

    @classmethod
    def of(cls, data: Dataset, task: Task, has_classes: bool | None, rules: int) -> Self:
        examples, spans, size = data.examples, data.spans, data.examples.size
        gap = 0 if task.window else None if spans else window_gap(examples.inputs)
        if spans is None and gap is not None:
            starts = np.arange(size)
            spans = Spans(np.zeros(size, np.int8), starts, starts + gap + 1)
        elif spans and len(np.unique(spans.recording)) == size:
            spans = None  # each example is a recording of its own
        labels = None if has_classes is False else _class_labels(examples.labels)
        classes = np.zeros(size, np.uint8) if labels is None else numbered(labels)
        if has_classes is None and classes.max() >= size / 2:
            classes = np.zeros_like(classes)
        groups = None if data.groups is None else numbered(data.groups)
        return cls(examples, classes, groups, spans, rules, min(gap or 0, size))

    def holdout(self, fraction: float, seed: int | None) -> Holdout:
        """A new split. Without a seed, it prefers the last examples."""
        size, is_random = len(self.classes), self.is_random(seed)
        sections = [Section(size, fraction, seed if is_random else None)]
        if not is_random and self.groups is None:
            sizes = sorted_class_sizes(self.examples.labels)
            if any(round(own * fraction) for own in sizes):
                sections = [Section(own, fraction) for own in sizes]
        last = Holdout(tuple(sections), self.gap)
        if self.rules == 2:
            return last
        if self.groups is None and not is_random and not (self.spans and self._has_parts):
            held = last.held_out()
        else:
            held = self.held_out(slice(None), fraction, seed)
        if self.groups is not None and not held.any():
            reason = "each has a class to itself" if self.groups.any() else "there is only one"
            raise NnjaxError(
                f"no group can be held out, because {reason}. Choose another group, or remove it."
            )
        return Holdout.of(sections, held, _unused(self.spans, held))

    def is_random(self, seed: int | None) -> bool:
        """Whether single examples are drawn at random. Neighbouring windows are too alike."""
        return seed is not None and self.groups is None and self.spans is None

    def held_out(self, rows: slice | np.ndarray, fraction: float, seed: int | None) -> np.ndarray:
        """Flag a fraction of some of the examples."""
        classes = numbered(self.classes[rows])
        if self.groups is not None:
            groups = numbered(self.groups[rows])
            return whole_groups(groups, classes, fraction, seed, _TOTAL_WEIGHT_OF_GROUPS)
        if self.spans is not None:
            spans = Spans(*(own[rows] for own in self.spans))
            return _held_out_windows(spans, classes, fraction, seed)
        return last_of_each(classes, shuffled_rows(len(classes), seed), fraction)

    def related(self, flags: np.ndarray) -> np.ndarray:
        """Flag the examples that share a group or a row with any that is flagged."""
        found = flags if self.spans is None else overlapping(self.spans, flags)
        return found if self.groups is None else found | np.isin(self.groups, self.groups[flags])

    @property
    def _has_parts(self) -> bool:
        """Whether there are several classes or several recordings."""
        return bool(self.classes.any() or (self.spans and np.ptp(self.spans.recording)))


def _held_out_windows(
    spans: Spans, classes: np.ndarray, fraction: float, seed: int | None
) -> np.ndarray:
    """Flag whole recordings of the classes that have enough of them, and the ends of the others."""
    recordings, held = numbered(spans.recording), np.zeros(len(classes), bool)
    width = np.int64(classes.max()) + 1
    recordings_by_class = np.bincount(np.unique(recordings * width + classes) % width)
    is_scarce = recordings_by_class * fraction < _ENOUGH_RECORDINGS
    is_whole = ~np.isin(recordings, recordings[is_scarce[classes]])
    if is_whole.any():
        own = numbered(recordings[is_whole]), numbered(classes[is_whole])
        held[is_whole] = whole_groups(*own, fraction, seed, _TOTAL_WEIGHT_OF_RECORDINGS)
        is_whole &= _is_near(held[is_whole].mean(), fraction)
    if (is_cut := ~is_whole).any():
        own = recordings[is_cut], numbered(classes[is_cut])
        held[is_cut] = _ends(*own, spans.start[is_cut], fraction)
    # The gaps must not take a class's last training example.
    is_lost = np.bincount(classes, ~overlapping(spans, held)) == 0
    kept = np.zeros_like(held)
    kept[np.unique(classes, return_index=True)[1][is_lost]] = True
    return held & ~overlapping(spans, kept)


def _ends(
    recordings: np.ndarray, classes: np.ndarray, starts: np.ndarray, fraction: float
) -> np.ndarray:
    """Flag the end of each recording; or of each class in it, if that alone keeps proportions."""
    order, sizes = starts.argsort(kind="stable"), np.bincount(classes)
    held = last_of_each(recordings, order, fraction)
    fractions = np.bincount(classes, held) / sizes
    is_tiny = sizes * fraction < 1
    if (np.where(is_tiny, True, _is_near(fractions, fraction)) & (fractions < 1)).all():
        return held
    return last_of_each(numbered(recordings * np.int64(len(sizes)) + classes), order, fraction)


def _is_near(found: Any, fraction: float) -> Any:
    return (fraction <= _MAX_DEVIATION * found) & (found <= _MAX_DEVIATION * fraction)


def _unused(spans: Spans | None, held: np.ndarray) -> np.ndarray:
    return np.zeros_like(held) if spans is None else overlapping(spans, held) & ~held


def _group_name(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _class_labels(labels: Any) -> np.ndarray | None:
    """Each example's class, if the first labels are one index or one row of probabilities each."""
    if not jax.tree.leaves(labels):
        return None
    parts = []
    for _, chunk in iter_chunks(jax.tree.leaves(labels)[0]):
        chunk = np.asarray(chunk)
        if sum(size > 1 for size in chunk.shape[1:]) > 1:
            return None
        rows = chunk.reshape(len(chunk), -1)
        if rows.shape[1] == 1 and (rows.dtype.kind in "biu" or (rows == np.round(rows)).all()):
            parts.append(rows[:, 0])
        elif rows.shape[1] > 1 and rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=0.02):
            parts.append(rows.argmax(1))
        else:
            return None
    return np.concatenate(parts)


def _class_ids(labels: np.ndarray) -> np.ndarray:
    """One value for each example: its label, or that of its first step."""
    labels = np.asarray(labels)
    if labels.ndim > 1 and labels.shape[-1] > 1 and (labels.sum(-1) == 1).all():
        labels = labels.argmax(-1)
    return labels.reshape(len(labels), -1)[:, 0]


def _extend_holdout(earlier: Holdout, fresh: Holdout, layout: _Layout, seed: int | None) -> Holdout:
    """Hold out only what the model has not trained on: as before, and some of any added rows."""
    examples, is_recording = layout.examples, layout.spans is not None
    size, (_, fraction, random_seed) = examples.size, fresh.sections[0]
    was_random = any(own.fraction and own.seed is not None for own in earlier.sections)
    if not earlier.size:
        if is_recording and was_random and earlier.training_checksum is None:
            raise NnjaxError(
                "the model's run held out random examples, and without its checkpoints nothing "
                "says whether it trained on these windows. Give validation data of its own, or "
                "leave validation out."
            )
        is_same, earlier = _matches_checksum(earlier, examples), _with_size(earlier, size)
        was_divided = earlier.sections[0].fraction > 0
        is_one_sided = was_divided and not was_random and sorted_class_sizes(examples.labels)
        if not is_same and is_recording and was_random:
            warnings.warn(
                "the model's run held out random examples, and did not record which. If it trained "
                "on any of these windows, validation will score too well: give data of its own.",
                stacklevel=2,
            )
        # The earlier settings split other data as well as any would, unless order or groups matter.
        is_ordered = is_recording or is_one_sided or layout.groups is not None
        if not is_same and (is_ordered or not was_divided):
            return fresh
        if is_one_sided:
            raise _leak_error("with nothing held out of the first classes")
    elif not _is_same_data(earlier, examples):
        if _contains_moved_examples(earlier, examples):
            raise _leak_error("or on some of them, in another order or among other rows")
        return fresh
    elif layout.rules > 2 and _has_shifted(earlier, examples):
        raise _leak_error("and rows have since been inserted or removed")
    if is_recording and was_random:
        raise _leak_error("with windows from all along the recording")
    sections = [own._replace(fraction=min(own.fraction, fraction)) for own in earlier.sections]
    added = [Section(size - earlier.size, fraction, random_seed)] if size > earlier.size else []
    kept = Holdout((*sections, *added), max(earlier.gap, fresh.gap))
    kept = kept if layout.rules == 2 else _refined(kept, earlier, layout, seed)
    count = len(kept.rows(size)[1])
    if not count and len(fresh.rows(size)[1]):
        raise _leak_error("with none held out" if layout.groups is None else "from every group")
    if any(own.fraction < fraction for own in sections):
        warnings.warn(
            f"validation is {fraction}, but only {count:,} of the {size:,} examples are held out, "
            "because the model has already trained on the others.",
            stacklevel=2,
        )
    return kept


def _refined(kept: Holdout, earlier: Holdout, layout: _Layout, seed: int | None) -> Holdout:
    """Make the sections of an extended split respect classes, groups and recordings."""
    size, added = len(layout.classes), slice(earlier.size, None)
    before, held = earlier.held_out(), kept.held_out()
    stops = np.cumsum([own.size for own in earlier.sections])
    for then, now, stop in zip(earlier.sections, kept.sections, stops, strict=False):
        own = slice(stop - then.size, stop)
        if earlier.flipped:
            held[own] = before[own]
        rows = own.start + np.flatnonzero(before[:size][own])
        if earlier.flipped and now.fraction < then.fraction and len(rows):
            fewer = layout.held_out(rows, now.fraction / then.fraction, seed)
            held[rows] = fewer if fewer.any() else True
    if size > earlier.size and (seed is not None or layout.groups is not None):
        held[added] = layout.held_out(added, kept.sections[-1].fraction, seed)
    trained = np.zeros(size, bool)
    trained[earlier.rows(size)[0]] = True
    held[:size] &= ~layout.related(trained)
    if layout.groups is not None:  # added rows go with their groups
        held[:size] = np.isin(layout.groups, layout.groups[held[:size]]) & ~layout.related(trained)
    unused = np.zeros_like(held)
    unused[: earlier.size] = earlier.left_out()
    unused[:size] |= _unused(layout.spans, held[:size])
    return Holdout.of(kept.sections, held, unused & ~held)


def _has_trained_on(earlier: Holdout, examples: Batch, flags: np.ndarray) -> bool:
    """Whether the model may have trained on any of the flagged examples."""
    if not earlier.size:
        return _matches_checksum(earlier, examples)
    if not _is_same_data(earlier, examples):
        return _contains_moved_examples(earlier, examples)
    return bool(flags[earlier.rows(examples.size)[0]].any()) or _has_shifted(earlier, examples)


def _with_size(holdout: Holdout, size: int) -> Holdout:
    return Holdout(tuple(section._replace(size=size) for section in holdout.sections[:1]))


def _matches_checksum(holdout: Holdout, examples: Batch) -> bool:
    """Whether splitting these examples by the holdout's settings gives just those that trained."""
    if holdout.training_checksum is None:
        return False
    trains, checksum = ~_with_size(holdout, examples.size).sections[0].held_out(), 0
    for start, chunk in iter_chunks(on_host(jax.tree.leaves(examples.inputs)[0])):
        checksum = zlib.crc32(chunk[trains[start : start + len(chunk)]].tobytes(), checksum)
    return checksum == holdout.training_checksum


def _is_same_data(holdout: Holdout, examples: Batch) -> bool:
    """Whether the holdout was made for these examples, though some were edited, added or cut."""
    known = {row: checksum for row, checksum in holdout.checksums if 0 <= row < examples.size}
    if not known or holdout.size > _MAX_SHRINKING * examples.size:
        return False
    found = _checksums(take(examples.inputs, np.array(list(known))))
    matches = sum(a == b for a, b in zip(found, known.values(), strict=True))
    return matches > max(len(known) / 2, 1)


def _has_shifted(holdout: Holdout, examples: Batch) -> bool:
    """Whether the last example that a holdout remembers now has another place."""
    row, checksum = max(holdout.checksums)
    if row < examples.size and checksum in _checksums(take(examples.inputs, np.array([row]))):
        return False
    checksums = _all_checksums(examples)
    # Among examples that repeat, it could be found by chance.
    is_varied = len(np.unique(checksums)) > 0.9 * len(checksums)
    return bool((checksums == checksum).sum() == 1 and is_varied)


def _contains_moved_examples(holdout: Holdout, examples: Batch) -> bool:
    """Whether some of the holdout's examples are among these, more often than by chance."""
    checksums, counts = np.unique(_all_checksums(examples), return_counts=True)
    matches = np.isin(checksums[counts == 1], [own for _, own in holdout.checksums]).sum()
    # Examples match by chance about as often as they repeat one another.
    by_chance = _CHECKSUMS * counts[counts > 1].sum() / counts.sum()
    return bool(matches >= min(_MIN_MATCHES + 3 * by_chance, 0.75 * _CHECKSUMS))


def _all_checksums(examples: Batch) -> np.ndarray:
    each = (own for _, chunk in iter_chunks(examples.inputs) for own in _checksums(chunk))
    return np.fromiter(each, np.uint32)


def _checksums(inputs: Any) -> Iterator[int]:
    for parts in zip(*map(np.asarray, jax.tree.leaves(inputs)), strict=True):
        yield zlib.crc32(b"".join(np.asarray(part, "<f4").tobytes() for part in parts))


def _leak_error(how: str) -> NnjaxError:
    return NnjaxError(
        f"the model has already trained on these examples, {how}, so a fraction of them would "
        "score too well. Give validation data of its own, or leave validation out."
    )
