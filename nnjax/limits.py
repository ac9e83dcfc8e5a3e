"""How large and how deep a file may be. docs/limits.md states each figure."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnjax.errors import NnjaxError

MOST_CONFIG_BYTES = 2**20
MOST_NESTING = 100
MOST_PARTS = 10_000
MOST_ENTRIES = 100_000  # more than layers, since a device file unrolls loops
MOST_VALUES = 2**31 - 1
MOST_POSITIONS = 2**24  # NumPy computes these as soon as a model is traced
MOST_AXES = 16

_FREE_UNPACKED_BYTES, _MOST_COMPRESSION = 2**30, 200


def require_config_size(size: int, counted: str = "") -> None:
    if size > MOST_CONFIG_BYTES:
        raise NnjaxError(
            f"it is longer than the limit of {MOST_CONFIG_BYTES:,} bytes for a config{counted}. "
            "Check that this is the right file, or build the network in Python."
        )


def too_deep(parts: str = "lists and tables") -> NnjaxError:
    return NnjaxError(
        f"its {parts} are nested deeper than the limit of {MOST_NESTING} levels. "
        "List them side by side."
    )


def require_shallow(value: Any) -> None:
    """Goes level by level, because what it protects from is recursion."""
    level, depth = [value], 0
    while level := [node for node in level if isinstance(node, Mapping | list | tuple)]:
        if (depth := depth + 1) > MOST_NESTING:
            raise too_deep()
        level = [
            x for node in level for x in (node.values() if isinstance(node, Mapping) else node)
        ]


def require_count(count: int, parts: str, most: int = MOST_PARTS) -> None:
    """For whatever is traced one by one."""
    if count > most:
        raise NnjaxError(f"it has more than the limit of {most:,} {parts}. Use fewer.")


def require_modest(what: str, shape: Sequence[int], most: int = MOST_VALUES) -> None:
    if len(shape) > MOST_AXES:
        raise NnjaxError(
            f"{what} has {len(shape)} axes, and the limit is {MOST_AXES}. Join some of them."
        )
    if math.prod(max(int(size), 1) for size in shape) > most:
        raise NnjaxError(
            f"{what} has shape {':'.join(map(str, shape))}, which is more than {most:,} "
            "values. Check the sizes."
        )


def require_plausible_unpacking(
    path: Path, unpacked: int, advice: str = "If that is real data, save it as .npy or .csv."
) -> None:
    """Call it with the bytes that a compressed file's header promises, before unpacking any."""
    stored = path.stat().st_size
    if unpacked > max(_FREE_UNPACKED_BYTES, _MOST_COMPRESSION * stored):
        raise NnjaxError(
            f"its {stored:,} bytes would unpack to {unpacked:,}. Beyond 1 GiB, the limit is "
            f"{_MOST_COMPRESSION} times a file's size. {advice}"
        )
