"""Feeding many batches to the devices at a time, all of one shape."""

from collections.abc import Callable, Iterable
from typing import Any

from nnjax.data.array_feed import ArrayFeed
from nnjax.data.dataset import Dataset
from nnjax.data.devices import Devices
from nnjax.data.stream_feed import PassCheck, StreamFeed
from nnjax.errors import NnjaxError

Feed = ArrayFeed | StreamFeed


def feed_of(
    data: Any,
    name: str,
    batch_size: int,
    shuffle_seed: int | None,
    *,
    check: Callable[[Dataset], object],
    may_fill: bool,
    devices: Devices,
    check_pass: PassCheck = iter,
    drop_last: bool = False,
    streams: bool = False,
) -> Feed:
    """A tuple is arrays; any other iterable gives batches.

    `check` raises for bad data, and runs now on all that is at hand. `check_pass` sees a
    whole pass go by, and raises at its end. `may_fill` says whether a short batch may be filled up
    to the size of the others. A feed that `streams` gives one batch at a time, and leaves it on the
    host.
    """
    if isinstance(data, Dataset | tuple):
        with devices.hosts.together():
            dataset = data if isinstance(data, Dataset) else Dataset.of(data, name)
            check(dataset)
            (dataset,) = check_pass([dataset])
        return ArrayFeed(dataset, batch_size, shuffle_seed, may_fill, drop_last, streams, devices)
    if _gives_batches(data):
        return StreamFeed(data, name, check, check_pass, may_fill, streams, devices)
    raise NnjaxError(
        f"{name}: found {type(data).__name__}. "
        "Give a tuple (inputs, labels), or an iterable of such batches."
    )


def _gives_batches(data: Any) -> bool:
    holds_arrays = isinstance(data, list) and any(hasattr(item, "shape") for item in data[:1])
    is_array = hasattr(data, "shape") or isinstance(data, str | dict)
    return isinstance(data, Iterable) and not is_array and not holds_arrays
