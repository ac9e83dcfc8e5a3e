"""Feeds, which put training data on the devices in blocks of many batches of one shape.

Compiled code loops over a block, so Python runs once for each block and not once for each step.
"""

from collections.abc import Iterable
from typing import Any

from nnjax.data.dataset import Dataset
from nnjax.data.feed.arrays import ArrayFeed
from nnjax.data.feed.blocks import FeedOptions
from nnjax.data.feed.iterables import IterableFeed
from nnjax.errors import NnjaxError

Feed = ArrayFeed | IterableFeed


def make_feed(data: Any, options: FeedOptions) -> Feed:
    """Make the feed for a tuple of arrays, a `Dataset`, or any other iterable of batches."""
    if isinstance(data, Dataset | tuple):
        with options.devices.hosts.sharing_errors():
            dataset = (
                data
                if isinstance(data, Dataset)
                else Dataset.of(options.arrange(data), options.name)
            )
            options.check(dataset)
            (dataset,) = options.check_pass([dataset])
        return ArrayFeed(dataset, options)
    holds_arrays = isinstance(data, list) and any(hasattr(item, "shape") for item in data[:1])
    is_array = hasattr(data, "shape") or isinstance(data, str | dict)
    if isinstance(data, Iterable) and not is_array and not holds_arrays:
        return IterableFeed(data, options)
    raise NnjaxError(
        f"{options.name}: found {type(data).__name__}. "
        "Give a tuple (inputs, labels), or an iterable of such batches."
    )
