"""A run's checkpoints: when one is due, which are kept, and which to resume from.

Orbax's own manager is not used. It neither flushes a checkpoint nor checksums it, deletes old ones
in place, and does not fall back from a damaged one.
"""

import contextlib
import dataclasses
import operator
import os
import re
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.data.splitting import DATA_RULES
from nnjax.distributed.devices import is_key
from nnjax.distributed.hosts import Hosts
from nnjax.errors import NnjaxError, listing, located, require_integer
from nnjax.filesystem import remove_atomically, writing
from nnjax.formats.encoded import is_encoded
from nnjax.formats.prepared import Prepared
from nnjax.formats.registry import from_arrays, in_file_form
from nnjax.nn.model import Model
from nnjax.nn.serialization import from_settings, to_settings
from nnjax.patterns import map_named
from nnjax.train.checkpoint import migrations, storage
from nnjax.train.checkpoint.provenance import DATA_RULES_KEY, Provenance, iter_numpy, layer_settings
from nnjax.train.checkpoint.storage import DamagedError
from nnjax.train.metrics import RunRecord
from nnjax.train.step.step import TrainState, array_layout

_SECONDS_BETWEEN = 60.0
_STEP, _DAMAGED = re.compile(r"[1-9][0-9]*"), ".damaged"


class Snapshot(NamedTuple):
    """The state and record that a run resumes from, and the best model if one is kept."""

    state: TrainState
    record: RunRecord
    best: Model | None


class CheckpointManager:
    """A folder with one checkpoint for each of the newest saved steps.

    Arrays are stored by name, beside JSON metadata: their shapes and types, the position in the
    run, and the settings that a resumed run must share. Arrays are stored unsharded, so a run can
    resume on other devices. With several hosts, only the first touches the folder.
    """

    def __init__(self, folder: str | os.PathLike[str], provenance: Provenance) -> None:
        self.folder, self._provenance = Path(folder), provenance
        self._options, self._placement = provenance.options, provenance.setup.step.placement
        self._every = self._options.checkpoint_every
        if self._every is not None:
            require_integer("checkpoint_every", self._every)
        if os.sep == "/" and "\\" in str(self.folder.resolve()):
            raise NnjaxError(
                f"{folder}: Orbax would take the backslash in this path for a slash. "
                "Choose a folder without one."
            )
        if re.match(r"\w{2,}:/", str(self.folder)):
            raise NnjaxError(
                f"{folder}: this looks like a URL, and would become a folder on this machine. "
                "Mount the storage, and give its path."
            )
        self._began_with = provenance.record  # now, as a loader may reuse its buffers
        self._signature = provenance.signature()
        self._saved_at = time.monotonic()

    def is_due(self) -> bool:
        """Whether a minute has passed since the last save, if `checkpoint_every` is not set."""
        return self._every is None and time.monotonic() - self._saved_at > _SECONDS_BETWEEN

    def save(self, snapshot: Snapshot) -> None:
        devices = self._placement.devices
        on_host = snapshot._replace(state=devices.to_numpy(snapshot.state))
        devices.hosts.on_first(self._save, on_host)
        self._saved_at = time.monotonic()

    def restore(self, start: Snapshot) -> Snapshot:
        """The newest undamaged checkpoint, or `start` if nothing has been saved."""
        devices, hosts = self._placement.devices, self._placement.devices.hosts
        like = start._replace(state=devices.to_numpy(start.state))
        state, record, best = hosts.on_first(self._newest, like) or like
        record = RunRecord.of(hosts.all_gather(dataclasses.asdict(record))[0])
        if not record.step:
            return start
        return Snapshot(self._placement.put(state), record, hosts.broadcast(best))

    def _save(self, snapshot: Snapshot) -> None:
        """Write a checkpoint, and only then delete older ones."""
        step = snapshot.record.step
        if step not in [0, *saved_steps(self.folder)]:
            arrays = dict(iter_numpy(_saved_parts(snapshot)))
            metadata = {
                "signature": self._signature,
                "provenance": self._began_with,
                "layout": array_layout(arrays),
                "position": dataclasses.asdict(snapshot.record),
                "network": layer_settings(snapshot.state.model),
                "config": self._options.config,
            }
            storage.write_checkpoint(self.folder / str(step), metadata, arrays)
        # A higher number is somebody's copy, which must not push the run's own out.
        own = [saved for saved in saved_steps(self.folder) if saved <= step]
        for old in own[: -self._options.keep_checkpoints]:
            remove_atomically(self.folder / str(old))

    def _newest(self, start: Snapshot) -> Snapshot:
        """Read the newest undamaged checkpoint, and set newer, damaged ones aside."""
        require_own_checkpoints(self.folder)
        damage: dict[Path, DamagedError] = {}
        for step in reversed(saved_steps(self.folder)):
            path = self.folder / str(step)
            with located(path):
                try:
                    snapshot = self._read(path, start)
                except DamagedError as error:
                    damage[path] = error
                    continue
            for damaged, cause in damage.items():
                warnings.warn(
                    f"{damaged}: damaged ({cause}). It is now {_set_aside(damaged).name}, "
                    f"and the run goes on from step {step}.",
                    stacklevel=7,
                )
            return snapshot
        for damaged, cause in damage.items():
            raise NnjaxError(
                f"{damaged}: damaged ({cause}), and no older checkpoint is whole. "
                f"Restore a copy, or delete {self.folder} to start from the beginning."
            )
        return start

    def _read(self, path: Path, like: Snapshot) -> Snapshot:
        """Read a checkpoint into the structure of `like`, if it is from the same run."""
        metadata = storage.read_metadata(path)
        try:
            signature, layout = dict(metadata["signature"]), dict(metadata["layout"])
            record = RunRecord.of(metadata["position"])
        except (KeyError, TypeError) as error:  # version 1 has no checksums
            raise DamagedError(f"its metadata is not complete: {error}") from None
        if str(record.step) != path.name:  # a renamed checkpoint would hide later ones
            raise NnjaxError(
                f"it holds step {record.step}. Rename it to that, or move it out of the folder."
            )
        is_old = "provenance" not in metadata
        if is_old:
            opt_state = migrations.legacy_moments_like(like.state.opt_state)
            like = like._replace(state=like.state._replace(opt_state=opt_state))
        parts = _saved_parts(like)
        arrays = dict(iter_numpy(parts))
        expected = migrations.legacy_arrays_like(arrays, metadata) if is_old else arrays
        changed = _differing(signature, self._signature)
        changed += [] if is_old else self._provenance.differences(metadata["provenance"])
        changed += _differing(layout, array_layout(expected))  # Orbax would cast silently
        if not _may_be_same(metadata.get("network"), layer_settings(like.state.model)):
            changed.insert(0, "the layers or their settings")
        if changed:
            raise NnjaxError(
                f"it comes from a run that differs in: {listing(changed, most=8)}. "
                "Resume with the model, data and settings that it began with, "
                "or train in another folder."
            )
        stored = storage.read_arrays(path, expected)
        stored = migrations.upgrade_arrays(stored, arrays, metadata) if is_old else stored

        def load(name: str, old: Any) -> Any:
            if is_key(old):
                data = jnp.asarray(stored[name])
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(old))
            # A sharded state may be too large for any one device.
            return jnp.array(stored[name]) if self._placement.devices.mesh is None else stored[name]

        filled = map_named(load, in_file_form(parts))
        restored = jax.tree.map(_encoded_like, parts, filled, is_leaf=is_encoded)
        if is_old:
            restored["opt_state"] = migrations.upgrade_moments(restored["opt_state"])
        best = host_copy(restored.pop("best"))
        return Snapshot(like.state._replace(**restored), record, best)


def saved_steps(folder: Path) -> list[int]:
    """The steps that have a checkpoint in the folder, in order."""
    # A checkpoint gets its number as its name only once it is complete.
    return sorted(int(path.name) for path in folder.glob("*") if _STEP.fullmatch(path.name))


def require_own_checkpoints(folder: Path) -> None:
    """Raise if a numbered folder belongs to another program, as the run might delete it."""
    for path in (folder / str(step) for step in saved_steps(folder)):
        if storage.is_foreign(path):
            raise NnjaxError(
                f"{path} is not a checkpoint of nnjax, and the run might delete it. "
                "Move it, or train in another folder."
            )


def saved_config(folder: Path) -> dict[str, Any] | None:
    """The config in the newest undamaged checkpoint, if its run came from one."""
    return _newest_metadata(folder).get("config")


def saved_data_rules(folder: Path, hosts: Hosts) -> int:
    """The version of `DATA_RULES` that the folder's run began with, or else the present one."""
    signature = (hosts.on_first(_newest_metadata, folder) or {}).get("signature")
    rules = signature.get(DATA_RULES_KEY, 1) if isinstance(signature, dict) else None
    return hosts.all_gather(rules if rules in range(1, DATA_RULES) else DATA_RULES)[0]


def saved_layout(folder: Path, hosts: Hosts) -> dict[str, str]:
    """The type and shape of each array in the newest undamaged checkpoint."""
    return hosts.all_gather((hosts.on_first(_newest_metadata, folder) or {}).get("layout") or {})[0]


def discard_checkpoints(folder: Path) -> None:
    """Delete the folder's checkpoints, damaged ones included."""
    for path in folder.glob("*"):
        if _STEP.fullmatch(path.name.removesuffix(_DAMAGED)):
            remove_atomically(path)


def host_copy(model: Model | None) -> Model | None:
    """Copy a model to the host's memory, where it outlives the next step's donation."""
    return jax.tree.map(np.array, model)


def _newest_metadata(folder: Path) -> dict[str, Any]:
    for step in reversed(saved_steps(folder)):
        with located(folder / str(step)), contextlib.suppress(DamagedError):
            return storage.read_metadata(folder / str(step))
    return {}


def _differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**then, **now} if then.get(name) != now.get(name)]


def _may_be_same(then: dict[str, Any] | None, now: dict[str, Any] | None) -> bool:
    if then is None or now is None or then == now:
        return True
    with contextlib.suppress(NnjaxError):  # a later release gives its new fields their defaults
        return operator.eq(*(to_settings(from_settings(one, saved=True)) for one in (then, now)))
    return False


def _set_aside(path: Path) -> Path:
    """Rename a damaged checkpoint. It is not deleted, as the fault may have been in the reading."""
    aside = path.with_suffix(_DAMAGED)
    if aside.exists():
        remove_atomically(aside)
    with writing(aside):
        return path.rename(aside)


def _saved_parts(snapshot: Snapshot) -> dict[str, Any]:
    # The key follows from the seed, which the signature holds.
    state, _, best = snapshot
    return {"model": state.model, "opt_state": state.opt_state, "step": state.step, "best": best}


def _encoded_like(like: Any, stored: Any) -> Any:
    """Rebuild an encoded weight from its stored arrays."""
    if not is_encoded(like):
        return stored
    if isinstance(like, Prepared) and like.shape != like.form.dims:  # stacked layers
        return jax.vmap(_encoded_like)(like, stored)
    return from_arrays(like.format, like.shape, stored, **like.options)
