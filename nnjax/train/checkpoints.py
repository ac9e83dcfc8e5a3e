"""A run's checkpoints: when one is due, which are kept, and which to resume from."""

import contextlib
import dataclasses
import json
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

from nnjax.atomic import remove_atomically, writing
from nnjax.data.devices import is_key
from nnjax.data.hosts import Hosts
from nnjax.errors import NnjaxError, listing, located, require_integer
from nnjax.formats.encoded import is_encoded
from nnjax.formats.prepared import Prepared
from nnjax.formats.registry import from_arrays, in_file_form
from nnjax.nn.model import Model
from nnjax.nn.settings import from_settings, to_settings
from nnjax.patterns import map_named, named_leaves
from nnjax.train import checkpoint_files, moment_migrations, weight_migrations
from nnjax.train.checkpoint_files import DamagedError
from nnjax.train.placement import Placement, layout_of
from nnjax.train.provenance import Provenance, described
from nnjax.train.record import Record
from nnjax.train.step import TrainState

# Part of a run's signature: the version of the rules by which data is split and standardised.
DATA_RULES = {"data rules": 2}

_SECONDS_BETWEEN = 60.0
_STEP, _DAMAGED = re.compile(r"[1-9][0-9]*"), ".damaged"


class Snapshot(NamedTuple):
    """All that a run goes on from. `best` is the model of `record.best_epoch`, if one is kept."""

    state: TrainState
    record: Record
    best: Model | None


def saved_steps(folder: Path) -> list[int]:
    # A checkpoint has such a name only while it is whole.
    return sorted(int(path.name) for path in folder.glob("*") if _STEP.fullmatch(path.name))


def require_own_checkpoints(folder: Path) -> None:
    """Other programs number theirs too, and would lose them to a run's tidying."""
    for path in (folder / str(step) for step in saved_steps(folder)):
        if checkpoint_files.is_foreign(path):
            raise NnjaxError(
                f"{path} is not a checkpoint of nnjax, and the run might delete it. "
                "Move it, or train in another folder."
            )


def saved_config(folder: Path) -> dict[str, Any] | None:
    """That of the newest whole checkpoint, if its run came from a config."""
    return _newest_account(folder).get("config")


def saved_layout(folder: Path, hosts: Hosts) -> dict[str, str]:
    """The type and shape of each array in the newest whole checkpoint."""
    return hosts.gathered(hosts.on_first(lambda: _newest_account(folder).get("layout")))[0] or {}


def began_as_released(folder: Path, hosts: Hosts) -> bool:
    """Whether its run has no `DATA_RULES`: it split its data plainly, and left labels unscaled."""
    signature = hosts.on_first(lambda: _newest_account(folder).get("signature"))
    return hosts.gathered(isinstance(signature, dict) and not DATA_RULES.keys() & signature)[0]


def _newest_account(folder: Path) -> dict[str, Any]:
    for step in reversed(saved_steps(folder)):
        with located(folder / str(step)), contextlib.suppress(DamagedError):
            return checkpoint_files.read_account(folder / str(step))
    return {}


def discard_checkpoints(folder: Path) -> None:
    for path in folder.glob("*"):
        if _STEP.fullmatch(path.name.removesuffix(_DAMAGED)):
            remove_atomically(path)


class Checkpoints:
    """A folder with one checkpoint for each of the newest saved steps.

    Arrays are stored by name. Beside them, as JSON, stand their shapes and types, the place in
    the run, and a signature of the settings that a resumed run must share. Arrays are whole,
    so a run may go on with other devices. Of several hosts, only the first touches the folder.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: int | None,
        kept: int,
        signature: Mapping[str, Any],
        provenance: Provenance,
        placement: Placement,
        config: Mapping[str, Any] | None,
    ) -> None:
        if every is not None:
            require_integer("checkpoint_every", every)
        self.folder, self._every, self._kept = Path(folder), every, kept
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
        self._config, self._provenance = config, provenance
        self._began_with = provenance.record  # now, as a loader may reuse its buffers
        self._signature = json.loads(json.dumps(signature, default=int))  # of NumPy's integers
        self._saved_at, self._placement = time.monotonic(), placement

    def steps_until_due(self, step: int) -> int | None:
        return None if self._every is None else self._every - step % self._every

    def is_due(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def is_due_by_the_clock(self) -> bool:
        return self._every is None and time.monotonic() - self._saved_at > _SECONDS_BETWEEN

    def save(self, snapshot: Snapshot) -> None:
        devices = self._placement.devices
        devices.hosts.on_first(self._save, snapshot._replace(state=devices.fetched(snapshot.state)))
        self._saved_at = time.monotonic()

    def restore(self, start: Snapshot) -> Snapshot:
        """The newest checkpoint that is whole, or `start` if nothing has been saved."""
        devices, hosts = self._placement.devices, self._placement.devices.hosts
        like = start._replace(state=devices.fetched(start.state))
        state, record, best = hosts.on_first(self._newest, like) or like
        record = Record.of(hosts.gathered(dataclasses.asdict(record))[0])
        if not record.step:
            return start
        return Snapshot(self._placement.put(state), record, hosts.from_first(best))

    def _save(self, snapshot: Snapshot) -> None:
        """Older checkpoints go only once this one is on the disk."""
        step = snapshot.record.step
        if step not in [0, *saved_steps(self.folder)]:
            arrays = _named_arrays(snapshot)
            account = {
                "signature": self._signature,
                "provenance": self._began_with,
                "layout": layout_of(arrays),
                "position": dataclasses.asdict(snapshot.record),
                "network": described(snapshot.state.model),
                "config": self._config,
            }
            checkpoint_files.write(self.folder / str(step), account, arrays)
        # A higher number is somebody's copy, which must not push the run's own out.
        for old in [saved for saved in saved_steps(self.folder) if saved <= step][: -self._kept]:
            remove_atomically(self.folder / str(old))

    def _newest(self, start: Snapshot) -> Snapshot:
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
                    stacklevel=6,
                )
            return snapshot
        for damaged, cause in damage.items():
            raise NnjaxError(
                f"{damaged}: damaged ({cause}), and no older checkpoint is whole. "
                f"Restore a copy, or delete {self.folder} to start from the beginning."
            )
        return start

    def _read(self, path: Path, like: Snapshot) -> Snapshot:
        account = checkpoint_files.read_account(path)
        try:
            signature, layout = dict(account["signature"]), dict(account["layout"])
            record = Record.of(account["position"])
        except (KeyError, TypeError) as error:  # version 1 has no checksums
            raise DamagedError(f"its account is not complete: {error}") from None
        if str(record.step) != path.name:  # it would hide every later one
            raise NnjaxError(
                f"it holds step {record.step}. Rename it to that, or move it out of the folder."
            )
        is_old = "provenance" not in account
        if is_old:
            opt_state = moment_migrations.as_stored(like.state.opt_state)
            like = like._replace(state=like.state._replace(opt_state=opt_state))
        arrays = _named_arrays(like)
        expected = weight_migrations.as_stored(arrays, account) if is_old else arrays
        changed = _differing(signature, self._signature)
        changed += [] if is_old else self._provenance.differences(account["provenance"])
        changed += _differing(layout, layout_of(expected))  # Orbax would cast without a word
        if not _may_be_same(account.get("network"), described(like.state.model)):
            changed.insert(0, "the layers or their settings")
        if changed:
            raise NnjaxError(
                f"it comes from a run that differs in: {listing(changed, most=8)}. "
                "Resume with the model, data and settings that it began with, "
                "or train in another folder."
            )
        stored, parts = checkpoint_files.read_arrays(path, expected), _saved_parts(like)
        stored = weight_migrations.upgraded(stored, arrays, account) if is_old else stored

        def load(name: str, old: Any) -> Any:
            if is_key(old):
                data = jnp.asarray(stored[name])
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(old))
            # A sharded state may be too large for any one device.
            return jnp.array(stored[name]) if self._placement.devices.mesh is None else stored[name]

        filled = map_named(load, in_file_form(parts))
        restored = jax.tree.map(_prepared, parts, filled, is_leaf=is_encoded)
        if is_old:
            restored["opt_state"] = moment_migrations.upgraded(restored["opt_state"])
        best = host_copy(restored.pop("best"))
        return Snapshot(like.state._replace(**restored), record, best)


def host_copy(model: Model | None) -> Model | None:
    """A copy that takes none of the device's memory, and outlives the next step's donation."""
    return jax.tree.map(np.array, model)


def _differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**then, **now} if then.get(name) != now.get(name)]


def _may_be_same(then: dict[str, Any] | None, now: dict[str, Any] | None) -> bool:
    if then is None or now is None or then == now:
        return True
    with contextlib.suppress(NnjaxError):  # a later release gives its new fields their defaults
        return operator.eq(*(to_settings(from_settings(one, saved=True)) for one in (then, now)))
    return False


def _set_aside(path: Path) -> Path:
    """Not deleted, since the fault may have been in the reading."""
    aside = path.with_suffix(_DAMAGED)
    if aside.exists():
        remove_atomically(aside)
    with writing(aside):
        return path.rename(aside)


def _saved_parts(snapshot: Snapshot) -> dict[str, Any]:
    # The key follows from the seed, which the signature holds.
    state, _, best = snapshot
    return {"model": state.model, "opt_state": state.opt_state, "step": state.step, "best": best}


def _named_arrays(snapshot: Snapshot) -> dict[str, np.ndarray]:
    arrays = named_leaves(in_file_form(_saved_parts(snapshot)))
    return {
        name: np.asarray(jax.random.key_data(x) if is_key(x) else x) for name, x in arrays.items()
    }


def _prepared(like: Any, stored: Any) -> Any:
    if not is_encoded(like):
        return stored
    if isinstance(like, Prepared) and like._stack:
        return like._each(_prepared, stored)
    return from_arrays(like.format, like.shape, stored, **like.options)
