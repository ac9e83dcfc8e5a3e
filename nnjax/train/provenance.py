"""What a run began with, so that a resume with anything else does not pass for the same run."""

import dataclasses
import functools
import json
import operator
import sys
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Dataset
from nnjax.data.devices import is_key
from nnjax.data.feeds import Feed, StreamFeed
from nnjax.errors import NnjaxError
from nnjax.formats.registry import in_file_form
from nnjax.nn.model import Model
from nnjax.nn.settings import to_settings
from nnjax.patterns import named_leaves
from nnjax.train.fingerprint import Fingerprint
from nnjax.train.start import Start

OPTIMIZER = "the optimizer's settings"

# Another processor or release of JAX may round the same initial weights differently.
_TOLERANCE = 1e-5
_VALUES_AT_A_TIME = 2**16
# A loader that shuffles only a few batches may begin with the same one several times by chance.
_PASSES = 16


@dataclasses.dataclass(frozen=True)
class Provenance:
    """The starting model, the optimiser, the user's code, the iterables and other settings.

    Attributes:
        model: As it was passed in.
        settings: JSON values, which must stay equal.
        unchecked: Names of differences that the caller has already allowed or refused.
    """

    model: Model
    start: Start
    feed: Feed
    validation: Feed | None
    settings: Mapping[str, Any]
    unchecked: Collection[str] = ()

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """As a checkpoint holds it."""
        model = self.feed.devices.ordinary(self.model)
        arrays = named_leaves(in_file_form({"params": model.params, "state": model.state}))
        validation = self.validation and self.validation.signature()
        record = {
            "settings": {"the validation data": validation, **self.settings},
            "start": {name: _sketch(array) for name, array in arrays.items()},
            "optimizer": _traced(self.start.step.optimizer.fingerprint, self.start.unrounded),
            "code": self.user_code,
            "batches": {name: _batches(feed) for name, feed in self._iterables.items()},
        }
        return json.loads(json.dumps(record, default=int))  # of NumPy's integers

    def differences(self, then: Mapping[str, Any]) -> list[str]:
        """The names of what differs from a checkpoint's record."""
        now = self.record
        checks: dict[str, Callable[[], bool]] = {
            "the starting model": lambda: _are_near(then["start"], now["start"]),
            OPTIMIZER: lambda: _is_same_optimizer(then["optimizer"], now["optimizer"]),
            "the code of the loss or the layers": lambda: _is_same_code(then["code"], now["code"]),
        }
        for name, feed in self._iterables.items():
            both = then["batches"].get(name), now["batches"][name]
            checks[name] = functools.partial(_are_same_batches, name, feed, *both)
        for name, value in now["settings"].items():
            checks[name] = functools.partial(operator.eq, then["settings"].get(name, value), value)
        return [name for name, same in checks.items() if name not in self.unchecked and not same()]

    @property
    def _iterables(self) -> dict[str, StreamFeed]:
        feeds = {"the training batches": self.feed, "the validation batches": self.validation}
        return {name: feed for name, feed in feeds.items() if isinstance(feed, StreamFeed)}

    @functools.cached_property
    def user_code(self) -> dict[str, Any] | None:
        """None if the layers and the loss are built in, as their settings then say it all."""
        objective, state = self.start.step.objective, self.start.shapes
        if objective.ignores_filler and self.start.model.task.loss and described(state.model):
            return None
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype),
            (state.model.params, state.model.state, self.feed.batch_like(), state.key),
        )
        return _traced(Fingerprint.of(objective, *shapes), shapes, "flax")


def described(model: Model) -> dict[str, Any] | None:
    """The settings of its layers, or None if they hold Python code."""
    try:
        return to_settings(model.network)
    except NnjaxError:
        return None


def _sketch(array: Any) -> list[float]:
    """Its norm, and its projection on a fixed direction. Unlike a hash, these can be near."""
    values = np.asarray(jax.random.key_data(array) if is_key(array) else array).reshape(-1)
    direction = np.cos(np.arange(min(values.size, _VALUES_AT_A_TIME)) ** 2.0)
    squares = projection = 0.0
    for number, start in enumerate(range(0, values.size, _VALUES_AT_A_TIME)):
        piece = values[start : start + _VALUES_AT_A_TIME].astype(np.float64)
        piece[~np.isfinite(piece)] = 0
        squares += float(piece @ piece)
        projection += np.cos(number) * (piece @ direction[: len(piece)])
    return [float(np.sqrt(squares)), float(projection)]


def _are_near(then: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> bool:
    # Other names show in the checkpoint's layout, which can say which.
    return all(
        np.allclose(then[name], now[name], rtol=0, atol=_TOLERANCE * then[name][0])
        for name in then.keys() & now.keys()
    )


def _traced(fingerprint: Fingerprint, arguments: Any, *packages: str) -> dict[str, Any]:
    """Digests can be compared only if they were taken in the same `context`."""
    versions = {name: _version(name) for name in ("jax", "optax", "nnjax", *packages)}
    shapes = zlib.crc32(str([x.shape for x in jax.tree.leaves(arguments)]).encode())
    return {
        "digest": fingerprint.digest,
        "numbers": sorted(fingerprint.numbers),
        "context": versions | {"backend": jax.default_backend(), "shapes": shapes},
    }


def _version(package: str) -> str | None:
    return getattr(sys.modules.get(package), "__version__", None)


def _is_same_optimizer(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    if then["digest"] == now["digest"] or then["context"] == now["context"]:
        return then["digest"] == now["digest"]
    # A new release may spell the same update with other operations, and a constant more or less.
    # A changed setting puts one number in the place of another.
    gone, new = (set(a["numbers"]) - set(b["numbers"]) for a, b in [(then, now), (now, then)])
    return not (gone and new)


def _is_same_code(then: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> bool:
    if then is None or now is None:
        return then == now
    return then["digest"] == now["digest"] or then["context"] != now["context"]


def _batches(feed: StreamFeed) -> dict[str, Any]:
    """A list is read whole. A pass over any other iterable may be costly, or its only one."""
    return {
        "hosts": feed.devices.hosts.count,
        "steps": feed.steps_per_epoch,
        "first": _checksum([feed.first]),
        "all": _checksum(feed.datasets()) if feed.is_list else None,
    }


def _are_same_batches(
    name: str, feed: StreamFeed, then: Mapping[str, Any] | None, now: Mapping[str, Any]
) -> bool:
    if then is None or then["hosts"] != now["hosts"]:  # each host has its own share
        return True
    if any(None not in (then[key], now[key]) and then[key] != now[key] for key in ("steps", "all")):
        return False
    if then["first"] == now["first"]:
        return True
    if feed.repeats:  # one that shuffles or augments at random begins differently each time
        return any(_checksum([feed.first_of_new_pass()]) != now["first"] for _ in range(_PASSES))
    warnings.warn(
        f"{name} begin with another batch than those of the run that is resumed. Unless they are "
        "the same data in a random order, stop and train in another folder.",
        stacklevel=2,
    )
    return True


def _checksum(datasets: Iterable[Dataset]) -> int:
    checksum = 0
    for dataset in datasets:
        for array in jax.tree.leaves(dataset.examples):
            checksum = zlib.crc32(np.asarray(array).tobytes(), checksum)
    return checksum
