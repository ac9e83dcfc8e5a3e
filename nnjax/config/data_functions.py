"""Data that a config's Python function gives."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from nnjax.config.data_section import Data
from nnjax.config.python import named_function, users_code
from nnjax.data.dataset import Dataset, as_batch
from nnjax.errors import NnjaxError, located


def require_no_selection(data: Data) -> None:
    keys = {"inputs", "label", "lengths", "columns", "drop", "categories", "window", "shape"}
    for key in data.model_dump(include=keys, exclude_none=True):
        raise NnjaxError(
            f"data.{key} selects from a file, but data.train is a function. Remove the key."
        )


@dataclasses.dataclass(frozen=True)
class _Restarting:
    """A function that returns an iterator is called again for each pass."""

    reference: str
    function: Callable[[], Any]

    def __iter__(self) -> Iterator[Any]:
        batches = self.function()
        with users_code(self.reference):
            yield from batches


def from_function(reference: str) -> Any:
    function = named_function(reference)
    data = function()
    if isinstance(data, tuple):
        return Dataset.of(data, reference)
    return _Restarting(reference, function) if isinstance(data, Iterator) else data


def first_inputs(data: Any, reference: str) -> tuple[Any, ...]:
    if isinstance(data, Dataset):
        return jax.tree.map(lambda x: x[:1], data.examples.inputs)
    first = next(iter(data), None) if hasattr(data, "__iter__") else data
    with located(reference):
        return as_batch(first).inputs
