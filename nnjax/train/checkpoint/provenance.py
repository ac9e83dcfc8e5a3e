"""What a run began with, so that a different run cannot resume from its checkpoints."""

import dataclasses
import functools
import json
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from optax.contrib import ReduceLROnPlateauState

from nnjax.data.dataset import Dataset
from nnjax.data.feed import Feed
from nnjax.data.feed.iterables import IterableFeed
from nnjax.distributed.devices import is_key
from nnjax.errors import NnjaxError
from nnjax.formats.registry import in_file_form
from nnjax.kernels.cpu.ffi import layer_kernels_take
from nnjax.nn.model import Model
from nnjax.nn.serialization import to_settings
from nnjax.optim.trees import find_states
from nnjax.patterns import named_leaves
from nnjax.train.make_step import StepSetup
from nnjax.train.options import FitOptions
from nnjax.train.step.fingerprint import Fingerprint
from nnjax.train.step.optimizer import optimizer_fingerprint
from nnjax.train.step.step import array_layout

# The key of `FitOptions.data_rules` in a run's signature. The first release had none.
DATA_RULES_KEY = "data rules"

_OPTIMIZER, _MONITOR = "the optimizer's settings", "monitor and monitor_from"

# Another processor or release of JAX may round the same initial weights differently.
_TOLERANCE = 1e-5
_VALUES_AT_A_TIME = 2**16
# A loader that shuffles only a few batches may begin with the same one several times by chance.
_PASSES = 16


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A run's starting model, optimiser, code, data and other settings.

    A checkpoint stores it in two parts. The `signature` must be equal for a run to resume. The
    `record` is compared entry by entry, each in its own way, and older checkpoints lack it.

    Attributes:
        model: The model as the user passed it in.
    """

    model: Model
    options: FitOptions
    setup: StepSetup
    feed: Feed
    validation: Feed | None

    def signature(self) -> dict[str, Any]:
        """List the settings that must be equal to resume, and that array shapes do not show."""
        step, task = self.setup.step, self.setup.model.task
        signature = self.feed.signature() | {
            "seed": self.options.seed,
            "precision": step.objective.precision,
            "loss": ", ".join(task.loss) if isinstance(task.loss, tuple) else task.loss,
            "loss_weights": task.loss_weights or None,
        }
        signature |= {f"the units of {name} that train": units for name, units in step.parts.ranges}
        if step.masters is not None:
            signature |= {"rounding": "stochastic"}
        if self.options.ema:
            signature |= {"ema": float(self.options.ema)}
        if tables := step.objective.class_weights:
            # Balanced weights follow from the data, which has checks of its own.
            setting, numbers = self.options.class_weight, jax.tree.map(np.ndarray.tolist, tables)
            signature |= {"class_weight": setting if isinstance(setting, str) else numbers}
        if self.options.keep_best:
            signature |= {"keep_best": self.options.monitor, "validation": self._validation_data}
        if self.options.data_rules > 1:
            signature |= {DATA_RULES_KEY: self.options.data_rules}
        return _as_json(signature)

    def shared_by_hosts(self) -> dict[str, Any]:
        """List what all hosts must agree on, by the name to report if they do not."""
        return self.signature() | {
            "validation": self._validation_data,
            "model or optimizer": array_layout(self.setup.shapes),
            "the layers or the loss": [layer_settings(self.setup.model), self._user_code],
            _OPTIMIZER: self._optimizer.digest,
            **self._settings,
        }

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """The settings, and summaries of the model, optimiser, code and batches, as JSON values."""
        model = self.feed.devices.uncommit(self.model)
        arrays = iter_numpy({"params": model.params, "state": model.state})
        record = {
            "settings": {"the validation data": self._validation_data, **self._settings},
            "start": {name: _sketch(array) for name, array in arrays},
            "optimizer": _traced(self._optimizer, self.setup.unrounded),
            "code": self._user_code,
            "batches": {name: _batches(feed) for name, feed in self._iterables.items()},
        }
        return _as_json(record)

    def differences(self, then: Mapping[str, Any]) -> list[str]:
        """The names of what differs from a checkpoint's record."""
        now = self.record
        is_same = {
            "the starting model": _are_near(then["start"], now["start"]),
            _OPTIMIZER: _is_same_optimizer(then["optimizer"], now["optimizer"]),
            "the code of the loss or the layers": _is_same_code(then["code"], now["code"]),
        }
        for name, feed in self._iterables.items():
            batches = then["batches"].get(name), now["batches"][name]
            is_same[name] = _are_same_batches(name, feed, *batches)
        for name, value in now["settings"].items():
            is_same[name] = then["settings"].get(name, value) == value
        # `nnjax train` compares configs, and lets more epochs stretch a schedule or a pruning.
        unchecked = (_OPTIMIZER, _MONITOR) if self.options.config else ()
        return [name for name, same in is_same.items() if not same and name not in unchecked]

    @property
    def _settings(self) -> dict[str, Any]:
        """Other options that change the result. A resume compares those that were saved."""
        step, options, strengths = self.setup.step, self.options, self.setup.step.regularization
        tables = strengths.l2.by_name, strengths.decay, strengths.clip_norm.by_name
        has_plateau = bool(find_states(self.setup.shapes.opt_state, ReduceLROnPlateauState))
        is_monitored = options.keep_best or has_plateau
        return {
            "decay or clipping": [tuple(table.items()) for table in tables],
            "trainable": sorted(step.parts.names),
            "loss_scale or overflow": [self.setup.loss_scale, step.retries],
            "micro_batches or budget": [options.micro_batches, options.budget_bytes],
            _MONITOR: [options.monitor, options.monitor_from] if options.keep_best else None,
            "the monitored metric": [options.monitor, options.monitor_mode]
            if is_monitored
            else None,
        }

    @functools.cached_property
    def _optimizer(self) -> Fingerprint:
        return optimizer_fingerprint(self.options.optimizer, self.setup.unrounded)

    @property
    def _validation_data(self) -> dict[str, Any] | None:
        return self.validation.signature() if self.validation else None

    @property
    def _iterables(self) -> dict[str, IterableFeed]:
        feeds = {"the training batches": self.feed, "the validation batches": self.validation}
        return {name: feed for name, feed in feeds.items() if isinstance(feed, IterableFeed)}

    @functools.cached_property
    def _user_code(self) -> dict[str, Any] | None:
        """A fingerprint of the objective, or None if its layers and loss are all built in."""
        objective, state = self.setup.step.objective, self.setup.shapes
        is_built_in = objective.ignores_batch_padding and self.setup.model.task.loss
        if is_built_in and layer_settings(state.model):
            return None
        arguments = state.model.params, state.model.state, self.feed.batch_like(), state.key
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        traced = _traced(Fingerprint.of(objective, *shapes), shapes, "flax")
        # A built-in layer has another trace where it has a native kernel.
        traced["context"]["layer kernels"] = layer_kernels_take()
        return traced


def layer_settings(model: Model) -> dict[str, Any] | None:
    """The settings of a model's layers, or None if they hold Python code."""
    try:
        return to_settings(model.network)
    except NnjaxError:
        return None


def iter_numpy(tree: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a tree's arrays by name, with encoded weights and random keys as a file stores them."""
    for name, x in named_leaves(in_file_form(tree)).items():
        yield name, np.asarray(jax.random.key_data(x) if is_key(x) else x)


def _sketch(array: np.ndarray) -> list[float]:
    """Summarise an array by its norm and one projection, which tolerate rounding unlike a hash."""
    values = array.reshape(-1)
    direction = np.cos(np.arange(min(values.size, _VALUES_AT_A_TIME)) ** 2.0)
    squares = projection = 0.0
    for number, start in enumerate(range(0, values.size, _VALUES_AT_A_TIME)):
        piece = values[start : start + _VALUES_AT_A_TIME].astype(np.float64)
        piece[~np.isfinite(piece)] = 0
        squares += float(piece @ piece)
        projection += np.cos(number) * (piece @ direction[: len(piece)])
    return [float(np.sqrt(squares)), float(projection)]


def _are_near(then: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> bool:
    # A missing or extra array is reported by name when the layouts are compared.
    return all(
        np.allclose(then[name], now[name], rtol=0, atol=_TOLERANCE * then[name][0])
        for name in then.keys() & now.keys()
    )


def _traced(fingerprint: Fingerprint, arguments: Any, *packages: str) -> dict[str, Any]:
    """Record a fingerprint with its `context`. Digests compare only within the same context."""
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


def _batches(feed: IterableFeed) -> dict[str, Any]:
    """Summarise an iterable. Only a list is read whole, as a pass may be costly or unrepeatable."""
    return {
        "hosts": feed.devices.hosts.count,
        "steps": feed.steps_per_epoch,
        "first": _checksum([feed.first]),
        "all": _checksum(feed.datasets()) if feed.is_list else None,
    }


def _are_same_batches(
    name: str, feed: IterableFeed, then: Mapping[str, Any] | None, now: Mapping[str, Any]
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


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    """The values as they read back from JSON, which has no tuples or NumPy integers."""
    return json.loads(json.dumps(values, default=int))
