"""A model's training metadata: its loss, the layout of its data, and its validation split."""

import base64
import dataclasses
import functools
import json
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from nnjax.errors import NnjaxError, located, require_choice, require_integer


def row_numbers(count: int) -> np.ndarray:
    """The numbers from 0 to `count - 1`, as int32 if they fit, which halves their memory."""
    return np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)


def shuffled_rows(count: int, seed: int | None) -> np.ndarray:
    """`row_numbers` in the random order of a seed, or without one in their own."""
    order = row_numbers(count)
    if seed is not None:
        np.random.default_rng(seed).shuffle(order)
    return order


class Section(NamedTuple):
    """A run of consecutive examples, whose last `fraction` is held out; with a seed, a random one.

    With one seed, a smaller fraction holds out a subset of what a larger one does.
    """

    size: int
    fraction: float
    seed: int | None = None

    def held_out(self) -> np.ndarray:
        order, flags = shuffled_rows(self.size, self.seed), np.zeros(self.size, bool)
        flags[order[self.size - round(self.size * self.fraction) :]] = True
        return flags


@dataclasses.dataclass(frozen=True)
class Holdout:
    """A division of a data set into training and validation examples.

    Attributes:
        sections: They cover the data set, in order. A single one of size 0 stands for a data set
            of which nothing is known.
        gap: How many examples on either side of a held-out one are left unused, because they
            share rows of a recording with it.
        checksums: The position and checksum of a few examples, to recognise the data set by.
        training_checksum: For a run that recorded no `checksums`, the CRC-32 of the first input
            of all the examples that trained, as its checkpoint has it.
        flipped: The examples that are on the other side than `sections` say, as packed flags.
            Keeping the classes' proportions moves only a few, so that this stays short.
        unused: The examples that overlap a held-out one and are on neither side, as packed flags.
    """

    sections: tuple[Section, ...]
    gap: int = 0
    checksums: tuple[tuple[int, int], ...] = ()
    training_checksum: int | None = None
    flipped: str = ""
    unused: str = ""

    def __post_init__(self) -> None:
        require_integer("the number of sections", len(self.sections))
        require_integer("gap", self.gap, least=0, most=self.size)
        for size, fraction, seed in self.sections:
            if min(size, seed or 0) < 0 or not 0 <= fraction < 1:
                raise NnjaxError(f"{fraction} of {size} examples cannot be held out.")

    @classmethod
    def of(cls, sections: Sequence[Section], held: np.ndarray, unused: np.ndarray) -> Self:
        """Store any split, given as flags, by its difference from what `sections` hold out."""
        flipped = held ^ cls(tuple(sections)).held_out()
        return cls(tuple(sections), flipped=_packed(flipped), unused=_packed(unused))

    @property
    def size(self) -> int:
        return sum(section.size for section in self.sections)

    def held_out(self) -> np.ndarray:
        """Flag the validation examples."""
        held = np.concatenate([section.held_out() for section in self.sections])
        return held ^ _unpacked(self.flipped, self.size) if self.flipped else held

    def left_out(self) -> np.ndarray:
        """Flag the examples that `unused` lists."""
        return _unpacked(self.unused, self.size) if self.unused else np.zeros(self.size, bool)

    def rows(self, size: int) -> Sequence[np.ndarray]:
        """The indices of the training and of the held-out examples, among the first `size`."""
        held = untrained = self.held_out()[:size]
        if self.gap:
            before, places = np.append(0, held.cumsum()), np.arange(len(held))
            ends = (np.clip(places + offset, 0, len(held)) for offset in (-self.gap, self.gap + 1))
            untrained = np.less(*(before[end] for end in ends))
        numbers = row_numbers(len(held))
        return numbers[~(untrained | self.left_out()[:size])], numbers[held]


def _packed(flags: np.ndarray) -> str:
    """Booleans as bits, compressed by zlib, in Base64; or nothing if all are false."""
    content = zlib.compress(np.packbits(flags).tobytes(), 9) if flags.any() else b""
    return base64.b64encode(content).decode()


def _unpacked(text: str, count: int) -> np.ndarray:
    size = -(-count // 8)
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(text), size + 1)
    except (ValueError, zlib.error):
        content = b""
    if len(content) != size:
        raise NnjaxError("the model's record of its validation split is damaged. Restore the file.")
    return np.unpackbits(np.frombuffer(content, np.uint8), count=count).view(bool)


@dataclasses.dataclass(frozen=True)
class Task:
    """The loss and data layout that a model was trained with, so that new data is read alike.

    Attributes:
        loss: The name of its loss, or one for each output.
        loss_weights: The weight of each of several losses.
        columns: The columns of a table that it takes, in order.
        inputs: The names of the arrays that it takes.
        label: The label's columns, or the name of its array.
        lengths: The name of the array of sequence lengths. With one, an exported file takes them.
        classes: The class name of each output.
        window: How many rows of a table make one sequence.
        categories: For each column, the values of text that are features of their own; none for
            a column of numbers. Empty if all are numbers.
        fills: For each column, the number that stands in for a missing one.
        initial_state: For a streaming model, the value that fills each state input at the start.
        delays: For a streaming model, how many positions of each output are warm-up, before the
            first of the sequence. Any other model has none.
        variables: The names of the variables in which the imported file kept its state.
        stride: How many rows lie between the starts of two windows. Without it, windows follow one
            another, and a recording's last one is padded.
        horizon: For a forecast, how many rows past its window the last target lies.
        whole_recordings: Whether an example is a whole recording, of at most `window` rows.
        row_shape: The shape that a table's row is given, if it is itself a series or a picture.
        group: The column whose every change starts a new recording.
        header: Whether a table's first row names its columns, for a file that leaves it open.
        anomaly_quantile: For an autoencoder, the fraction of the validation examples whose score
            is within the threshold. Any other model has none.
        anomaly_threshold: The score above which an example is an anomaly. The score is the mean of
            `((output - input) / scale) ** 2` over an example's values.
        anomaly_scales: That scale, for each feature on the input's last axis, or one for all. An
            autoencoder of sound has none: its output is the error, and the score its mean square.
        normal: The labels of the examples that an autoencoder trained on, if it took only some.
        sample_rate: The rate of the sound that it takes, in hertz.
        holdout: Which examples were held out for validation. Models that differ only in this are
            the same kind of pytree, and share compiled code.
    """

    loss: Any = None
    columns: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    lengths: str | None = None
    classes: tuple[str, ...] = ()
    window: int | None = None
    loss_weights: tuple[float, ...] = ()
    categories: tuple[tuple[str, ...], ...] = ()
    fills: tuple[float, ...] = ()
    initial_state: tuple[float, ...] = ()
    delays: tuple[int, ...] = ()
    variables: tuple[str, ...] = ()
    stride: int | None = None
    horizon: int | None = None
    whole_recordings: bool = False
    row_shape: tuple[int, ...] = ()
    group: str | None = None
    header: Literal["present", "absent"] | None = None
    anomaly_quantile: float | None = None
    anomaly_threshold: float | None = None
    anomaly_scales: tuple[float, ...] = ()
    normal: tuple[str, ...] = ()
    sample_rate: int | None = None
    holdout: Holdout | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if {len(self.categories), len(self.fills)} - {0, len(self.columns)}:
            raise NnjaxError("a task's categories and fills must have one entry for each column.")
        if not all(abs(fill) < 2.0**128 - 2.0**103 for fill in self.fills):
            raise NnjaxError("a task's fills must be finite in float32.")
        threshold = () if self.anomaly_threshold is None else (self.anomaly_threshold,)
        if not all(0 < x < 2.0**128 - 2.0**103 for x in (*threshold, *self.anomaly_scales)):
            raise NnjaxError("a task's anomaly threshold and scales must be positive and finite.")
        if (self.anomaly_scales and not threshold) or not 0 < (self.anomaly_quantile or 1) <= 1:
            raise NnjaxError("a task's anomaly scales need a threshold, and a quantile up to 1.")

    def features(self) -> list[tuple[int, str | None]]:
        """The column of each feature of a table's row, and the category that sets it to 1."""
        categories = self.categories or [()] * len(self.columns)
        return [(i, value) for i, own in enumerate(categories) for value in own or [None]]

    def forecast_features(self) -> list[int]:
        """For a forecast of numbers that are all inputs too, the feature of each. Else none."""
        features = [self.columns[i] if text is None else None for i, text in self.features()]
        are_inputs = self.horizon and set(self.label) <= set(features)
        return [features.index(name) for name in self.label] if are_inputs else []


REFIT_THRESHOLD = (
    "To fit a new one, call nnjax.fit with epochs=0 and normal examples as validation. "
    "Exporting a run's folder fits one itself."
)
# The holdout is stored apart: a reader may ignore it, and a device has no use for it.
FIELDS = tuple(field.name for field in dataclasses.fields(Task) if field.name != "holdout")


def with_lengths(task: Task) -> Task:
    """The task of a model that trains with a mask. A table's mask only fills its last window."""
    return task if task.lengths or task.window else dataclasses.replace(task, lengths="lengths")


def without_threshold(task: Task) -> Task:
    """The task of an autoencoder whose anomaly threshold has yet to be fitted."""
    return dataclasses.replace(task, anomaly_threshold=None, anomaly_scales=())


def after_new_weights(task: Task, change: str) -> Task:
    """Remove, with a warning, an anomaly threshold that a `change` of weights has made wrong."""
    if task.anomaly_threshold is not None:
        warnings.warn(
            f"{change} changes the anomaly scores, so the threshold is removed. {REFIT_THRESHOLD}",
            stacklevel=3,
        )
    return without_threshold(task)


def task_fields(task: Task) -> dict[str, Any]:
    return {name: getattr(task, name) for name in FIELDS}


def task_from(fields: Mapping[str, Any], holdout: Any = None) -> Task:
    """Validate the JSON values of a model file, and make a `Task` of them."""
    import pydantic

    with located("task"):
        for name in fields:
            require_choice("key", name, FIELDS)
        try:
            task = _adapter().validate_json(json.dumps({**fields, "holdout": holdout}), strict=True)
        except pydantic.ValidationError as failure:
            error = failure.errors()[0]
            raise NnjaxError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}.") from None
        for name in ("window", "stride", "horizon"):
            if (rows := getattr(task, name)) is not None:
                require_integer(name, rows)
        for size in task.row_shape:
            require_integer("row_shape", size)
        return dataclasses.replace(task, loss=_loss(task.loss))


@functools.cache
def _adapter() -> Any:
    import pydantic

    return pydantic.TypeAdapter(Task)


def _loss(stored: Any) -> Any:
    """Validate a stored loss. The command would import one that reads `file.py:function`."""
    names = stored if isinstance(stored, list) else [stored]
    for name in names:
        if not (name is None or (isinstance(name, str) and name.isidentifier())):
            raise NnjaxError(f"the loss is {name!r}, but a model file names only built-in ones.")
    return tuple(names) if isinstance(stored, list) else stored
