"""Columns of text as categories."""

import unicodedata
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnjax.data.classes import in_order, positions, warn_if_alike
from nnjax.data.table import Table, is_missing, matches

MOST_CATEGORIES, MOST_DECLARED = 64, 4096
ABSENT, UNSEEN = -1, -2

# Up to this many values are categories even if hardly any repeats, as in a table of a few rows.
_FEW = 8
MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_DATE = rf"\d+[-/.]\d+[-/.]\d+|\d+[- .]+{MONTH}[- ,]+\d+|{MONTH} \d+,? \d+"
_MOMENT = rf"(?i)({_DATE})([ t,].*)?|\d\d?:\d\d(:\d\d.*)?( ?[ap]m)?"


class Words(NamedTuple):
    """A column's distinct values, and each row's index among them, or ABSENT."""

    values: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, table: Table, name: str) -> Self:
        cells = table.text(name)
        coded = pc.dictionary_encode(pc.if_else(is_missing(cells), None, cells))
        values = [unicodedata.normalize("NFC", value) for value in coded.dictionary.to_pylist()]
        return cls(values, coded.indices.fill_null(ABSENT).to_numpy())

    def objection(self, is_declared: bool) -> str | None:
        """Why a model could learn nothing from these as categories."""
        count, rows = len(self.values), int((self.codes != ABSENT).sum())
        if is_declared:
            too_many = count > MOST_DECLARED
        elif count and matches(pa.array(self.values), _MOMENT).mean() > 0.5:
            return f"holds dates or times, such as {self.values[0][:40]!r}"
        else:
            too_many = count > min(MOST_CATEGORIES, max(_FEW, rows // 2))
        if too_many:
            return (
                f"has {count:,} different values in {rows:,} rows, such as {self.values[0][:40]!r}"
            )
        return None

    def categories(self, rows: np.ndarray, name: str) -> tuple[str, ...]:
        """The values in these rows."""
        found = in_order(self.values[i] for i in np.unique(self.codes[rows]) if i != ABSENT)
        warn_if_alike(found, f"categories of {name!r}")
        return found

    def among(self, categories: tuple[str, ...]) -> np.ndarray:
        """Each row's index in `categories`, or ABSENT or UNSEEN."""
        found = [UNSEEN if i is None else i for i in positions(self.values, categories)]
        return np.array([*found, ABSENT], np.int32)[self.codes]
