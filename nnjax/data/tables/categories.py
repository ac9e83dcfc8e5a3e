"""Text as integers: the categories of input columns, and the classes of labels."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from nnjax.data.tables.table import Table, fold_case, is_missing, matches
from nnjax.errors import NnjaxError, listing

_MAX_INFERRED_CATEGORIES, MAX_DECLARED_CATEGORIES = 64, 4096
ABSENT, UNSEEN = -1, -2

# Up to this many values are categories even if hardly any repeats, as in a table of a few rows.
_FEW = 8
MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_DATE = rf"\d+[-/.]\d+[-/.]\d+|\d+[- .]+{MONTH}[- ,]+\d+|(\w+,? )?{MONTH} +\d+,? \d[\d:]*"
_MOMENT = rf"(?i)({_DATE})([ t,].*)?|\d\d?:\d\d([:.,]\d.*)?( ?[ap]m)?"


def holds_moments(cells: pa.Array) -> bool:
    """Whether most of these cells are dates or times of day."""
    return bool(len(cells) and matches(cells, _MOMENT).mean() > 0.5)


def why_not_categories(table: Table, name: str, is_declared: bool) -> str | None:
    """Say why a model could learn nothing from a column as categories, or give None."""
    cells = table.text(name)
    cells = cells.filter(pa.array(~is_missing(cells)))
    values = cells.unique()
    if is_declared:
        most = MAX_DECLARED_CATEGORIES
    elif holds_moments(values):
        return f"holds dates or times, such as {values[0].as_py()[:40]!r}"
    else:
        most = min(_MAX_INFERRED_CATEGORIES, max(_FEW, len(cells) // 2))
    if len(values) <= most:
        return None
    example = values[0].as_py()[:40]
    return f"has {len(values):,} different values in {len(cells):,} rows, such as {example!r}"


def as_categories(texts: Iterable[str], name: str) -> tuple[str, ...]:
    """The distinct values of a column, sorted."""
    found = _sort_names(unicodedata.normalize("NFC", text) for text in texts)
    _warn_if_alike(found, f"categories of {name!r}")
    return found


def category_indices(texts: Iterable[str], categories: Sequence[str]) -> np.ndarray:
    """Each text's index in `categories`, or `UNSEEN`."""
    found = _find_names((unicodedata.normalize("NFC", text) for text in texts), categories)
    return np.array([UNSEEN if i is None else i for i in found], np.int32)


def is_among(labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Which of these labels mean one of the `names`."""
    texts, inverse = np.unique(labels, return_inverse=True)
    return (category_indices(texts.tolist(), names) != UNSEEN)[inverse]


def class_indices(
    labels: np.ndarray,
    known: Sequence[str],
    outputs: int,
    place: Callable[[int], str],
    repeats: np.ndarray | None = None,
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Convert text labels to indices. Return those and the classes, which are sorted if new.

    Args:
        labels: Text, of any shape.
        known: The classes of a trained model, or none.
        outputs: The model's number of outputs. A single output tells two classes apart.
        place: Says where the label at a flat index is in the file.
        repeats: How many times each of the labels occurs, if not once.
    """
    spellings, first, inverse = np.unique(labels.ravel(), return_index=True, return_inverse=True)
    names = [unicodedata.normalize("NFC", str(spelling)) for spelling in spellings]
    classes = tuple(known) or _sort_names(names)
    indices = _find_names(names, classes)
    if all(isinstance(_canonical(name), str) for name in known) and set(indices) == {None}:
        # The classes were named for a model whose data numbers them, with -1 for unlabelled.
        numbered = _find_names(names, [str(index) for index in range(-1, len(known))])
        indices = [None if place is None else place - 1 for place in numbered]
    for name, row, index in zip(names, first, indices, strict=True):
        if index is None:
            raise NnjaxError(
                f"{place(int(row))} is {name!r}, which is not a class of this model. "
                f"Its classes are: {listing(map(repr, classes))}. "
                "Fix the label, or remove the row."
            )
    if len(classes) > max(outputs, 2):
        rarest = int(np.bincount(inverse, repeats).argmin())
        raise NnjaxError(
            f"the labels name {len(classes)} classes ({listing(map(repr, classes))}), but the "
            f"model tells {max(outputs, 2)} apart. "
            f"The rarest is {names[rarest]!r}, at {place(int(first[rarest]))}. "
            f"Fix the labels, or give the last layer {len(classes)} units and use cross_entropy. "
            "To predict a number, use mse."
        )
    if len(classes) == 1:
        raise NnjaxError(f"every label is {classes[0]!r}. Give examples of at least two classes.")
    if len(classes) < outputs and not known:
        warnings.warn(
            f"the model has {outputs} outputs, but the labels name only {len(classes)} classes.",
            stacklevel=2,
        )
    if not known:
        _warn_if_alike(classes, "classes")
    return np.array(indices, np.int32)[inverse].reshape(labels.shape), classes


def _sort_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names), key=_sort_key))


def _find_names(names: Iterable[str], known: Sequence[str]) -> list[int | None]:
    """The index in `known` of each name, or else of the only name there that means the same."""
    exact = {name: i for i, name in enumerate(known)}
    alike: dict[object, int | None] = {}
    for i, meaning in enumerate(map(_canonical, known)):
        alike[meaning] = None if meaning in alike else i
    return [exact[name] if name in exact else alike.get(_canonical(name)) for name in names]


def _warn_if_alike(names: Sequence[str], kind: str) -> None:
    spellings: dict[object, str] = {}
    for name in names:
        if (first := spellings.setdefault(_canonical(name), name)) != name:
            warnings.warn(
                f"{first!r} and {name!r} count as two {kind}. If they are one, spell them alike.",
                stacklevel=2,
            )
            return


def _canonical(name: str) -> object:
    """The form of a name that survives spreadsheets, which turn 007 into 7 and 1 into 1.0."""
    if re.fullmatch(r"[+-]?[0-9]\.[0-9]{1,30}[eE]\+?0?[0-9]", name):  # as NumPy and MATLAB save it
        name = repr(float(name))
    whole = re.fullmatch(r"([+-]?[0-9]{1,30})([.,]0)?", name)
    return int(whole[1]) if whole else _with_point(fold_case(name))


def _with_point(name: str) -> str:
    return re.sub(r"^([+-]?\d+),(\d+)$", r"\1.\2", name)


def _sort_key(name: str) -> tuple[float, str]:
    """Sort numbers first and by value, so that 10 follows 9."""
    try:
        value = float(_with_point(name))
    except ValueError:
        value = np.inf
    return value if np.isfinite(value) else np.inf, name
