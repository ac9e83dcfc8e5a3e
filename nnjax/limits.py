"""Limits on the size and depth of what a file may describe. docs/limits.md states each."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnjax.errors import NnjaxError

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_FILES = 100  # that one config and its `extends` reach
MAX_SWEEP_RUNS = 1024
MAX_DATA_FILES = 5_000_000  # in one folder, with those below it
MAX_PICTURE_PIXELS, MAX_PICTURE_SIDE = 2**27, 2**16 - 1
MAX_SAMPLE_RATE = 10_000_000
MAX_CLIP_SAMPLES = 2**24
MAX_WINDOWS = 2**26  # of sound; each has its place in memory
MAX_NESTING = 100
MAX_PARTS = 10_000
MAX_ENTRIES = 100_000  # more than layers, since a device file unrolls loops
MAX_VALUES = 2**31 - 1
MAX_POSITIONS = 2**24  # NumPy computes these as soon as a model is traced
MAX_AXES = 16
MAX_LOOP_STEPS = 2**16  # importing a loop follows its counters through every step

_FREE_UNPACKED_BYTES, _MAX_COMPRESSION = 2**30, 200


def require_config_size(size: int, counted: str = "") -> None:
    if size > MAX_CONFIG_BYTES:
        raise NnjaxError(
            f"it is longer than the limit of {MAX_CONFIG_BYTES:,} bytes for a config{counted}. "
            "Check that this is the right file, or build the network in Python."
        )


def too_deep(parts: str = "lists and tables") -> NnjaxError:
    """The error for `parts` that are nested deeper than `MAX_NESTING`."""
    return NnjaxError(
        f"its {parts} are nested deeper than the limit of {MAX_NESTING} levels. "
        "List them side by side."
    )


def require_shallow(value: Any) -> None:
    """Check how deeply lists and mappings nest. It loops, since recursion could overflow."""
    level, depth = [value], 0
    while level := [node for node in level if isinstance(node, Mapping | list | tuple)]:
        if (depth := depth + 1) > MAX_NESTING:
            raise too_deep()
        level = [
            x for node in level for x in (node.values() if isinstance(node, Mapping) else node)
        ]


def require_count(count: int, parts: str, most: int = MAX_PARTS) -> None:
    """Check the number of layers, or of other `parts` that are traced one by one."""
    if count > most:
        raise NnjaxError(f"it has more than the limit of {most:,} {parts}. Use fewer.")


def require_max_size(what: str, shape: Sequence[int], most: int = MAX_VALUES) -> None:
    """Check an array's number of axes and of values, before it is allocated."""
    if len(shape) > MAX_AXES:
        raise NnjaxError(
            f"{what} has {len(shape)} axes, and the limit is {MAX_AXES}. Join some of them."
        )
    if math.prod(max(int(size), 1) for size in shape) > most:
        raise NnjaxError(
            f"{what} has shape {':'.join(map(str, shape))}, which is more than {most:,} "
            "values. Check the sizes."
        )


def require_plausible_unpacking(
    path: Path, unpacked: int, advice: str = "If that is real data, save it as .npy or .csv."
) -> None:
    """Refuse a decompression bomb, given the `unpacked` bytes that a file's header promises."""
    stored = path.stat().st_size
    if unpacked > max(_FREE_UNPACKED_BYTES, _MAX_COMPRESSION * stored):
        raise NnjaxError(
            f"its {stored:,} bytes would unpack to {unpacked:,}. Beyond 1 GiB, the limit is "
            f"{_MAX_COMPRESSION} times a file's size. {advice}"
        )
