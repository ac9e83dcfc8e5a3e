"""Rows of figures as text."""

from collections.abc import Mapping, Sequence
from typing import Any


def as_table(rows: Sequence[Mapping[str, Any]], words: int) -> str:
    """The heads are the first row's keys. The first `words` columns are text. Floats are shares."""
    heads = list(rows[0])
    lines = [[head.replace("_", " ") for head in heads]]
    lines += [[_shown(row.get(head, "")) for head in heads] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    form = "  ".join(f"{{:{'<' if i < words else '>'}{width}}}" for i, width in enumerate(widths))
    return "\n".join(form.format(*line).rstrip() for line in lines)


def _shown(value: Any) -> str:
    if value is None or isinstance(value, str):
        return "-" if value is None else value
    return f"{value:.2%}" if isinstance(value, float) else f"{value:,}"
