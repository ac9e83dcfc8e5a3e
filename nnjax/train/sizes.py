"""Sizes as people write them."""

import math
import numbers
import re
from typing import Any

from nnjax.errors import NnjaxError

_UNITS = {"b": 1} | {
    f"{prefix}{i}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for i, base in [("", 1000), ("i", 1024)]
}


def in_bytes(budget: Any) -> int:
    text = (
        str(math.floor(budget))
        if isinstance(budget, numbers.Real) and math.isfinite(budget)
        else str(budget)
    )
    match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*)\s*([a-z]*)\s*", text.lower())
    unit = match and _UNITS.get(match[2] or "b")
    if not match or not unit or isinstance(budget, bool) or not float(match[1].replace("_", "")):
        raise NnjaxError(
            f"budget is {budget!r}. Give a number of bytes, or a size like 512KiB, 6.5MiB or 2GB."
        )
    return int(float(match[1].replace("_", "")) * unit)


def as_size(count: int) -> str:
    """Rounded up, so that it is a budget that holds as much."""
    power = min(max((count.bit_length() - 1) // 10, 1), 3)
    return f"{math.ceil(count / 1024**power * 100) / 100:g}{' KMG'[power]}iB"
