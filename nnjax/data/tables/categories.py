"""Text as integers: the categories of input columns, and the classes of labels."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
_DATE = rf"\d+[-/.]\d+[-/.]\d+|\d+[- .]+{MONTH}[- ,]+\d+|{MONTH} \d+,? \d+"
_MOMENT = rf"(?i)({_DATE})([ t,].*)?|\d\d?:\d\d(:\d\d.*)?( ?[ap]m)?"


class TextColumn:
    """A column of text: its distinct `values`, and each row's index among them or `ABSENT`."""

    def __init__(self, table: Table, name: str) -> None:
        cells = table.text(name)
        encoded = pc.dictionary_encode(pc.if_else(is_missing(cells), None, cells))
        self.values = [unicodedata.normalize("NFC", x) for x in encoded.dictionary.to_pylist()]
        self.indices: np.ndarray = encoded.indices.fill_null(ABSENT).to_numpy()

    def why_not_categories(self, is_declared: bool) -> str | None:
        """Say why a model could learn nothing from this column as categories, or give None."""
        count, rows = len(self.values), int((self.indices != ABSENT).sum())
        if is_declared:
            too_many = count > MAX_DECLARED_CATEGORIES
        elif count and matches(pa.array(self.values), _MOMENT).mean() > 0.5:
            return f"holds dates or times, such as {self.values[0][:40]!r}"
        else:
            too_many = count > min(_MAX_INFERRED_CATEGORIES, max(_FEW, rows // 2))
        if too_many:
            return (
                f"has {count:,} different values in {rows:,} rows, such as {self.values[0][:40]!r}"
            )
        return None

    def categories(self, rows: np.ndarray, name: str) -> tuple[str, ...]:
        """The distinct values in these rows, sorted."""
        found = _sort_names(self.values[i] for i in np.unique(self.indices[rows]) if i != ABSENT)
        _warn_if_alike(found, f"categories of {name!r}")
        return found

    def indices_in(self, categories: tuple[str, ...]) -> np.ndarray:
        """Each row's index in `categories`, or `ABSENT` or `UNSEEN`."""
        found = [UNSEEN if i is None else i for i in _find_names(self.values, categories)]
        return np.array([*found, ABSENT], np.int32)[self.indices]


def class_indices(
    labels: np.ndarray, known: Sequence[str], outputs: int, place: Callable[[int], str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Convert text labels to indices. Return those and the classes, which are sorted if new.

    Args:
        labels: Text, of any shape.
        known: The classes of a trained model, or none.
        outputs: The model's number of outputs. A single output tells two classes apart.
        place: Says where the label at a flat index is in the file.
    """
    spellings, first, inverse, counts = np.unique(
        labels.ravel(), return_index=True, return_inverse=True, return_counts=True
    )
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
        rarest = int(counts.argmin())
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
