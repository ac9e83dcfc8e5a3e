"""One checkpoint on the disk: named arrays and a JSON account through Orbax, and checksums."""

import contextlib
import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnjax.atomic import atomic_folder
from nnjax.errors import NewerVersionError, NnjaxError, require_version

VERSION = 2

_CHECKSUMS = "checksums.json"  # from version 2
# Orbax numbers its operations with one counter for the process, so two at once confuse each other.
_ORBAX_LOCK = threading.Lock()


class DamagedError(NnjaxError):
    """A checkpoint is not as it was written."""


def write(folder: Path, account: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    import orbax.checkpoint as ocp

    items = ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(_storable(arrays)),
        run=ocp.args.JsonSave({"version": VERSION, **account}),
    )
    with atomic_folder(folder) as partial:
        with _ORBAX_LOCK, _failing_as(OSError), _quietly(), _checkpointer() as checkpointer:
            checkpointer.save(partial.resolve(), args=items)
        (partial / _CHECKSUMS).write_text(json.dumps(_checksums(partial)))


def is_foreign(path: Path) -> bool:
    """Whether it holds something, and no part of what `write` makes."""
    is_empty = path.is_dir() and not any(path.iterdir())
    return not is_empty and not any((path / own).exists() for own in ("arrays", "run", _CHECKSUMS))


def read_account(folder: Path) -> dict[str, Any]:
    """The account, once every file has proved whole. Orbax would take flipped bits as they are."""
    with _failing_as(DamagedError):
        account = json.loads((folder / "run" / "metadata").read_bytes())
        require_version(account["version"], VERSION)
    if account["version"] != 1 or (folder / _CHECKSUMS).exists():
        with _failing_as(DamagedError):
            found = _checksums(folder)
            for name, checksum in json.loads((folder / _CHECKSUMS).read_bytes()).items():
                if found.get(name) != checksum:
                    raise DamagedError(f"{name} {'has changed' if name in found else 'is missing'}")
    return account


def read_arrays(folder: Path, like: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(_storable(like)))
    with _ORBAX_LOCK, _failing_as(DamagedError), _checkpointer() as checkpointer:
        stored = checkpointer.restore(folder.resolve(), args=items)["arrays"]
        return {name: stored[_key(name)] if old.size else old for name, old in like.items()}


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Otherwise Orbax would wait for the other hosts, which take no part.
    host = jax.process_index()
    alone = {
        "multiprocessing_options": ocp.options.MultiprocessingOptions(host, active_processes={host})
    }
    registry = ocp.handlers.create_default_handler_registry(
        # Orbax's default store loses its parts under a path that holds brackets.
        arrays=ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, type_handler_registry=_one_by_one(), **alone
        ),
        run=ocp.JsonCheckpointHandler(**alone),
    )
    options = ocp.CompositeOptions(**alone)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=registry)
    return ocp.Checkpointer(handler, **alone)


def _one_by_one() -> Any:
    """When one write fails, each other that Orbax has under way prints a traceback."""
    from orbax.checkpoint import type_handlers

    class Handler(type_handlers.NumpyHandler):
        async def serialize(self, values: Any, infos: Any, args: Any) -> list[Any]:
            for value, info, arg in zip(values, infos, args, strict=True):
                for written in await super().serialize([value], [info], [arg]):
                    written.result()
            return []

    # Orbax warns unless it could also save JAX's arrays.
    return type_handlers.create_type_handler_registry(
        (np.ndarray, Handler()), (jax.Array, type_handlers.ArrayHandler())
    )


def _checksums(folder: Path) -> dict[str, str]:
    def checksum(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


@contextlib.contextmanager
def _failing_as(kind: type[Exception]) -> Iterator[None]:
    """For a full disk or a damaged array, Orbax raises errors of every type, and many lines."""
    try:
        yield
    except (kind, NewerVersionError, MemoryError):
        raise
    except Exception as error:
        code = re.search(r"os_error_code='(\d+)'", str(error))
        cause = os.strerror(int(code[1])) if code else str(error).partition("\n")[0][:200]
        raise kind(cause or type(error).__name__) from None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Orbax logs the traceback of each error that it raises, and warns of a store that is off."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.exc_info and "Skipping merge of OCDBT" not in str(record.msg)

    logging.getLogger("absl").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_news)


def _storable(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Orbax takes no empty arrays."""
    return {_key(name): array for name, array in arrays.items() if array.size}


def _key(name: str) -> str:
    """Orbax makes a folder of each key, and a layer's name need not suit a file system."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]
