"""What the processes of one run tell each other. All must make the same calls, in one order."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from nnjax.errors import NnjaxError, NonFiniteError, listing

_SHORTEST_MESSAGE = 128
_COLLECTIVES = ("gloo", "nccl")


@dataclasses.dataclass(frozen=True)
class Hosts:
    """This process's place among those of a run. One that is alone sends nothing."""

    count: int = 1
    index: int = 0

    @classmethod
    def all(cls) -> Self:
        return cls(jax.process_count(), jax.process_index())

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def gathered(self, value: Any) -> list[Any]:
        """Each host's value, which JSON must be able to hold."""
        if self.count == 1:
            return [value]
        text, size = json.dumps(value, default=str).encode(), _SHORTEST_MESSAGE
        message = np.frombuffer(len(text).to_bytes(8) + text, np.uint8)
        while True:
            sent = np.resize(message, size)
            rows = [row.tobytes() for row in multihost_utils.process_allgather(sent)]
            lengths = [8 + int.from_bytes(row[:8]) for row in rows]
            if max(lengths) <= size:
                return [json.loads(row[8:end]) for row, end in zip(rows, lengths, strict=True)]
            size = 2 ** max(lengths).bit_length()  # few sizes, since each is compiled

    def from_first(self, arrays: Any) -> Any:
        """The first host's NumPy arrays, for those of the same shapes that each host gives."""

        def sent(array: np.ndarray) -> np.ndarray:
            # As bytes, since it is done by a sum, which would change a float's -0.0.
            own = np.frombuffer(array.tobytes(), np.uint8)
            found = multihost_utils.broadcast_one_to_all(own).astype(np.uint8)
            return found.view(array.dtype).reshape(array.shape)

        return (
            arrays if self.count == 1 else jax.tree.map(lambda x: sent(x) if x.size else x, arrays)
        )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error that one host meets inside is raised on all. The body must send nothing."""
        if self.count == 1:
            yield
            return
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, NnjaxError) else f"{type(error).__name__}: "
            self.gathered([isinstance(error, NonFiniteError), f"{kind}{error}"])
            raise
        for host, failure in enumerate(self.gathered(None)):
            if failure:
                raise (NonFiniteError if failure[0] else NnjaxError)(f"host {host}: {failure[1]}")

    def on_first(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Only the first host touches a run's files. The others wait for it, and get None."""
        with self.together():
            return action(*arguments) if self.is_first else None

    def require_same(self, settings: Mapping[str, Any]) -> None:
        first, *others = self.gathered(settings)
        for host, own in enumerate(others, 1):
            if differing := [name for name in first | own if first.get(name) != own.get(name)]:
                raise NnjaxError(
                    f"hosts 0 and {host} differ in: {listing(differing, most=8)}. Give each the "
                    "same settings and the whole of any arrays; it takes its own share of them."
                )


@contextlib.contextmanager
def watching_hosts() -> Iterator[None]:
    """Says what it means when an exchange with the other hosts breaks off."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        is_lost = any(name in str(error).lower() for name in _COLLECTIVES)
        if isinstance(error, NnjaxError) or not is_lost or jax.process_count() == 1:
            raise
        raise NnjaxError(
            f"host {jax.process_index()} lost contact with another host, which has stopped or "
            "cannot be reached. Start all hosts again; with resume, a run goes on from its newest "
            f"checkpoint. ({str(error).splitlines()[0][:200]})"
        ) from None
