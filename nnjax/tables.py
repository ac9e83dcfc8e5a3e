"""Rows of figures, as text and as HTML. Names in them stay text in both."""

import dataclasses
import html
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]

# No colour is set, and the rules are half-transparent grey, so that any theme suits.
_RULE = "1px solid rgba(128,128,128,.6)"
_CELL = "padding:.25em .75em;vertical-align:top;white-space:pre;max-width:none"


@dataclasses.dataclass(frozen=True)
class Table:
    """Floats are shares, and None is a figure that does not apply. A list takes a line an item.

    Attributes:
        rows: Their keys are the heads.
        words: How many of the first columns are text.
        total: A last row, set apart.
        notes: Lines under the table.
    """

    rows: Sequence[Row]
    words: int
    total: Row | None = None
    notes: Sequence[str] = ()

    def as_text(self) -> str:
        from rich.cells import cell_len  # a run that shows nothing needs only JAX and Optax

        lines = [
            line for row in self._cells() for line in itertools.zip_longest(*row, fillvalue="")
        ]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(column: int, cell: str) -> str:
            gap = " " * (widths[column] - cell_len(cell))
            return cell + gap if column < self.words else gap + cell

        table = "\n".join(
            "  ".join(itertools.starmap(padded, enumerate(line))).rstrip() for line in lines
        )
        return "\n\n".join(filter(None, [table, "\n".join(map(printable, self.notes))]))

    def as_html(self) -> str:
        def row(cells: Sequence[list[str]], tag: str = "td", style: str = "") -> str:
            sides = ("left" if column < self.words else "right" for column in itertools.count())
            shown = (
                f'<{tag} style="{_CELL};text-align:{side};{style}">{_escaped(lines)}</{tag}>'
                for side, lines in zip(sides, cells, strict=False)
            )
            return f"<tr>{''.join(shown)}</tr>"

        table = ""
        if cells := self._cells():
            heads, *body = cells
            foot = (
                row(body.pop(), style=f"border-top:{_RULE};font-weight:bold") if self.total else ""
            )
            table = (
                '<table style="border-collapse:collapse;font-variant-numeric:tabular-nums;'
                f'table-layout:auto;margin:0"><thead>{row(heads, "th", f"border-bottom:{_RULE}")}'
                f"</thead><tbody>{''.join(map(row, body))}</tbody><tfoot>{foot}</tfoot></table>"
            )
        notes = f'<div style="margin:.5em .75em;font-size:90%">{_escaped(self.notes)}</div>'
        # Without these classes, Jupyter would typeset what stands between two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
            f"{table}{notes if self.notes else ''}</div>"
        )

    def _cells(self) -> list[list[list[str]]]:
        """The lines of each cell of each row, the heads first."""
        rows = [*self.rows, *filter(None, [self.total])]
        heads = list(dict.fromkeys(itertools.chain(*rows)))
        cells = [[_lines(row.get(head, "")) for head in heads] for row in rows]
        return [[[head.replace("_", " ")] for head in heads], *cells] if rows else []


class Tabular:
    """Shows as its table: in HTML in a notebook, and as text elsewhere."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()


def printable(text: str) -> str:
    """With control characters spelt out, so that a name cannot break a line or steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _lines(value: Any) -> list[str]:
    if isinstance(value, list):
        return [line for item in value for line in _lines(item)]
    if value is None or isinstance(value, str):
        return ["-" if value is None else printable(value)]
    return [f"{value:.2%}" if isinstance(value, float) else f"{value:,}"]


def _escaped(lines: Sequence[str]) -> str:
    return "<br>".join(html.escape(printable(line)) for line in lines)
