"""One run at a time in a folder."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from nnjax.atomic import remove_leftovers, writing
from nnjax.errors import NnjaxError


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold a folder against other runs. One that is made for this and stays empty goes again."""
    with contextlib.ExitStack() as stack:
        with writing(folder):
            made = list(itertools.takewhile(lambda p: not p.exists(), [folder, *folder.parents]))
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(folder))
            remove_leftovers(folder)
        stack.callback(_remove_if_empty, made)
        yield


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself and ends with the process, so none is ever left behind."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NnjaxError(
                f"{folder}: another run is using this folder. "
                "Wait for it or stop it, or choose another folder."
            ) from None
        except OSError:
            pass  # some clusters' file systems have no locks, and must still take a run
        else:
            # Closing is not enough while a loader's forked worker lives on.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
