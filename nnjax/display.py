"""Tables of results, shown as text or as HTML. Names in them are never read as markup."""

import dataclasses
import html
import io
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]

# No colour is set, and the rules are half-transparent grey, so that any theme suits.
_RULE = "1px solid rgba(128,128,128,.6)"
_CELL = "padding:.25em .75em;vertical-align:top;white-space:pre;max-width:none"


@dataclasses.dataclass(frozen=True)
class DisplayTable:
    """Rows of cells under headings.

    A float is shown as a percentage, None as `-`, and a list with one line for each item.

    Attributes:
        rows: Their keys are the headings.
        words: How many of the first columns are text, aligned left. The rest are aligned right.
        total: A last row, set apart.
        notes: Lines under the table.
        verbatim: Whether headings keep their underscores, as names to be typed must.
    """

    rows: Sequence[Row]
    words: int
    total: Row | None = None
    notes: Sequence[str] = ()
    verbatim: bool = False

    def as_text(self) -> str:
        # Imported here, so that a run that shows nothing needs only JAX and Optax.
        import rich.console
        import rich.table
        import rich.text

        grid, text = rich.table.Table.grid(padding=(0, 2)), io.StringIO()
        for row in self._cells():
            grid.add_row(*(rich.text.Text("\n".join(lines)) for lines in row))
        for column in grid.columns[self.words :]:
            column.justify = "right"
        plain = rich.console.Console(
            file=text, width=sys.maxsize, height=1, color_system=None, force_jupyter=False
        )
        plain.print(grid)
        table = "\n".join(map(str.rstrip, text.getvalue().splitlines()))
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
            headings, *body = cells
            foot = (
                row(body.pop(), style=f"border-top:{_RULE};font-weight:bold") if self.total else ""
            )
            top = row(headings, "th", f"border-bottom:{_RULE}")
            table = (
                '<table style="border-collapse:collapse;font-variant-numeric:tabular-nums;'
                f'table-layout:auto;margin:0"><thead>{top}</thead>'
                f"<tbody>{''.join(map(row, body))}</tbody><tfoot>{foot}</tfoot></table>"
            )
        notes = f'<div style="margin:.5em .75em;font-size:90%">{_escaped(self.notes)}</div>'
        # Without these classes, Jupyter would typeset what stands between two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
            f"{table}{notes if self.notes else ''}</div>"
        )

    def _cells(self) -> list[list[list[str]]]:
        """The lines of each cell of each row, the headings first."""
        rows = [*self.rows, *filter(None, [self.total])]
        headings = list(dict.fromkeys(itertools.chain(*rows)))
        cells = [[_lines(row.get(heading, "")) for heading in headings] for row in rows]
        shown = [_lines(name if self.verbatim else name.replace("_", " ")) for name in headings]
        return [shown, *cells] if rows else []


class Tabular:
    """A base class for results that show as a table: HTML in a notebook, and text elsewhere."""

    def _table(self) -> DisplayTable:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot break a line or steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _lines(value: Any) -> list[str]:
    if isinstance(value, list):
        return [line for item in value for line in _lines(item)]
    if value is None or isinstance(value, str):
        return ["-" if value is None else printable(value)]
    return [f"{value:.2%}" if isinstance(value, float) else f"{value:,}"]


def _escaped(lines: Sequence[str]) -> str:
    return "<br>".join(html.escape(printable(line)) for line in lines)
