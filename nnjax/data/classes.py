"""Labels that are class names."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nnjax.data.header import loosely
from nnjax.errors import NnjaxError, listing


def class_indices(
    labels: np.ndarray, known: Sequence[str], outputs: int, place: Callable[[int], str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each label's index, and the classes: the `known` ones or, with none, those found, sorted.

    Args:
        labels: Text, of any shape.
        known: The classes of a trained model.
        outputs: The model's width. A single output tells two classes apart.
        place: Says where the label at a flat index stands.
    """
    spellings, first, inverse, counts = np.unique(
        labels.ravel(), return_index=True, return_inverse=True, return_counts=True
    )
    names = [unicodedata.normalize("NFC", str(spelling)) for spelling in spellings]
    classes = tuple(known) or in_order(names)
    indices = positions(names, classes)
    for name, row, index in zip(names, first, indices, strict=True):
        if index is None:
            raise NnjaxError(
                f"{place(int(row))} is {name!r}, which is not a class of this model. "
                f"Its classes are: {listing(map(repr, classes))}. "
                "Mend the label, or remove the row."
            )
    if len(classes) > max(outputs, 2):
        rarest = int(counts.argmin())
        raise NnjaxError(
            f"the labels name {len(classes)} classes ({listing(map(repr, classes))}), but the "
            "model tells "
            f"{max(outputs, 2)} apart. "
            f"The rarest is {names[rarest]!r}, at {place(int(first[rarest]))}. "
            f"Mend the labels, or give the last layer {len(classes)} units and use cross_entropy. "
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
        warn_if_alike(classes, "classes")
    return np.array(indices, np.int32)[inverse].reshape(labels.shape), classes


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names), key=_by_value))


def positions(names: Iterable[str], known: Sequence[str]) -> list[int | None]:
    """Where each name stands in `known`, or else the only one there that means the same."""
    exact = {name: i for i, name in enumerate(known)}
    alike: dict[object, int | None] = {}
    for i, meaning in enumerate(map(_meaning, known)):
        alike[meaning] = None if meaning in alike else i
    return [exact[name] if name in exact else alike.get(_meaning(name)) for name in names]


def warn_if_alike(names: Sequence[str], kind: str) -> None:
    spellings: dict[object, str] = {}
    for name in names:
        if (first := spellings.setdefault(_meaning(name), name)) != name:
            warnings.warn(
                f"{first!r} and {name!r} count as two {kind}. If they are one, spell them alike.",
                stacklevel=2,
            )
            return


def _meaning(name: str) -> object:
    """What outlasts a spreadsheet or a data frame, which make 7 of 007, and 1.0 of 1."""
    whole = re.fullmatch(r"([+-]?[0-9]{1,30})([.,]0)?", name)
    return int(whole[1]) if whole else _with_point(loosely(name))


def _with_point(name: str) -> str:
    return re.sub(r"^([+-]?\d+),(\d+)$", r"\1.\2", name)


def _by_value(name: str) -> tuple[float, str]:
    """Numbers first and in their order, so that 10 follows 9."""
    try:
        value = float(_with_point(name))
    except ValueError:
        value = np.inf
    return value if np.isfinite(value) else np.inf, name
