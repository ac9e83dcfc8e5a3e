"""`Survey`: what a look at the data found, from which a model and a config follow."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from nnjax.errors import NnjaxError, listing

# Whole numbers are classes if they have at most this many values; or else a quantity.
MAX_NUMBERED_CLASSES = 20
_MIN_SERIES_LENGTH, _MIN_PICTURE_SIDE = 16, 16
_NORMAL = re.compile(r"(?i)normal|nominal|good|ok|healthy")

# `series` are aligned, so that a place in them means something. `windows` start anywhere.
InputKind = Literal["features", "series", "windows", "sound", "pictures"]


class Request(NamedTuple):
    """The flags with which the user settles what the data leaves open."""

    label: str | None = None
    window: int | None = None
    horizon: int | None = None
    autoencoder: bool = False


class Setting(NamedTuple):
    """A line of a config. One that is not `is_set` is written as a comment, for the user to try."""

    key: str
    value: Any
    comment: str = ""
    is_set: bool = True


@dataclasses.dataclass(frozen=True)
class Goal:
    """What a model is to predict.

    Attributes:
        description: What the label is and where it comes from, for the user to check.
        outputs: The width of the last layer. An autoencoder has none, and gives its input back.
        class_sizes: The number of examples of each class, if the labels are classes.
    """

    description: str
    loss: str = "mse"
    outputs: int | None = None
    class_sizes: tuple[int, ...] = ()
    is_per_step: bool = False

    @classmethod
    def classes(cls, source: str, names: Sequence[str], sizes: Sequence[int]) -> Self:
        if len(names) < 2:
            raise NnjaxError(
                f"{source} has only the value {listing(map(repr, names))}. Add examples of another "
                "class, or pass --autoencoder to detect whatever is unlike these."
            )
        shown = listing((repr(name[:40]) for name in names), most=10)
        description = f"{source}, with {len(names):,} classes: {shown}"
        return cls(description, "cross_entropy", len(names), tuple(map(int, sizes)))

    @classmethod
    def quantity(cls, source: str, outputs: int = 1) -> Self:
        return cls(f"{source}, as a number to predict", "mse", outputs)

    @classmethod
    def anomalies(cls, otherwise: str = "") -> Self:
        return cls(f"none, so an autoencoder learns to flag unusual data. {otherwise}".strip())

    @property
    def has_classes(self) -> bool:
        return self.loss != "mse"


@dataclasses.dataclass(frozen=True)
class Survey:
    """The findings about a data set.

    Attributes:
        description: What the data is, for the user to check.
        data: The keys of `[data]`. Paths are `Path` objects.
        shape: The shape of one input, with the greatest length if they differ.
        examples: About how many there are.
        first_layers: The layers that bring an input to `shape`.
        train: Keys of `[train]` that the data needs.
    """

    description: str
    data: tuple[Setting, ...]
    goal: Goal
    kind: InputKind
    shape: tuple[int, ...]
    examples: int
    sample_rate: int | None = None
    first_layers: tuple[dict[str, Any], ...] = ()
    train: tuple[Setting, ...] = ()


def are_classes(values: np.ndarray, is_expected: bool = False) -> bool:
    """Whether numbers stand for classes. If that `is_expected`, there may be many."""
    distinct = np.unique(values[np.isfinite(values)])
    if (distinct != distinct.round()).any() or not len(distinct):
        return False
    is_numbering = is_expected and distinct[0] in (0, 1) and np.ptp(distinct) < len(distinct)
    return (len(distinct) <= MAX_NUMBERED_CLASSES or is_numbering) and len(
        distinct
    ) <= values.size / 2


def normal_setting(labels: Iterable[str]) -> list[Setting]:
    """For an autoencoder, name the class of normal examples if the labels show which that is."""
    sizes = collections.Counter(filter(None, labels))
    normal = [name for name in sizes if _NORMAL.fullmatch(name)]
    if not normal and sizes["0"] > sizes.total() / 2:
        normal = ["0"]
    comment = "learn only the examples with this label"
    if normal:
        return [Setting("normal", normal[0] if len(normal) == 1 else normal, comment)]
    usual = sizes.most_common(1) if len(sizes) > 1 else []
    return [Setting("normal", name, f"set this to {comment}", is_set=False) for name, _ in usual]


def row_layout(rows: np.ndarray) -> tuple[InputKind, tuple[int, ...]]:
    """Whether rows of nameless numbers are flattened pictures, series or plain features."""
    width, side = rows.shape[1], round(rows.shape[1] ** 0.5)
    rows = np.nan_to_num(rows[:: max(len(rows) // 512, 1)].astype(np.float64))
    are_pixels = (rows == rows.round()).all() and rows.min() >= 0 and rows.max() <= 255
    if are_pixels and side * side == width and side >= _MIN_PICTURE_SIDE:
        return "pictures", (side, side, 1)
    if width >= _MIN_SERIES_LENGTH and np.median(roughness(rows.T)) < 0.25:
        return "series", (width, 1)
    return "features", (width,)


def roughness(steps: np.ndarray, lag: int = 1) -> np.ndarray:
    """One minus each column's autocorrelation: near 0 if it is smooth, and near 1 for noise."""
    if len(steps) <= lag or not (varies := steps.var(0) > 0).any():
        return np.ones(1)
    steps = steps[:, varies]
    return np.square(steps[lag:] - steps[:-lag]).mean(0) / (2 * steps.var(0))


def spread_out(count: int, most: int) -> list[int]:
    """Up to `most` of the indices below `count`, from all over."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most]).tolist()


def refuse_flags(request: Request, flags: Collection[str], noun: str) -> None:
    for flag in flags:
        if getattr(request, flag):
            raise NnjaxError(f"--{flag} does not apply to {noun}. Leave it out.")
