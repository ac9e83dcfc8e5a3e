"""Errors that a user can fix, and the checks that raise them.

Each message gives the place, what was found and what to do.
"""

import contextlib
import difflib
import importlib.util
import inspect
import logging
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nnjax.synonyms import is_lacking, synonym


class NnjaxError(ValueError):
    """Bad input: a setting, a shape, a file or a value in the data."""


class NonFiniteError(NnjaxError):
    """Training met infinities or NaN that a smaller loss scale does not cure."""


class NewerVersionError(NnjaxError):
    """A file that is intact, but that only a later nnjax can read."""


class UnregisteredError(NnjaxError):
    """A layer type or a format that importing a user's code might register."""


class Element(NamedTuple):
    """One value of a named array. It prints as `labels[3, 0] is -2`."""

    array: str
    position: tuple[int, ...]
    value: object

    def __str__(self) -> str:
        return f"{self.array}[{listing(self.position)}] is {self.value!s}"


class ElementError(NnjaxError):
    """A wrong value in an array. The message names its `element`, and goes on with `rest`.

    A check often sees only some rows of the data. A caller that knows where those came from
    catches this error, and corrects the position or names the cell of the file instead.
    """

    def __init__(self, element: Element, rest: str = "") -> None:
        super().__init__(f"{element}{rest}")
        self.element = element

    def describe_as(self, description: object) -> None:
        """Put `description` in the element's place in the message."""
        self.args = (str(self).replace(str(self.element), str(description), 1),)


@contextlib.contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place` in front of the message of an `NnjaxError` raised inside."""
    try:
        yield
    except NnjaxError as error:
        error.args = (f"{place}: {error}",)
        raise


@contextlib.contextmanager
def filtering_logs(is_kept: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Filter what Optax and Orbax log inside this context."""
    logging.getLogger("absl").addFilter(is_kept)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_kept)


def listing(names: Iterable[object], most: int = 24) -> str:
    """Join names for a message, cutting a long list in the middle."""
    shown = [str(name) for name in names]
    if len(shown) > most:
        shown = [*shown[: most - 4], f"... ({len(shown) - most} more)", *shown[-4:]]
    return ", ".join(shown) or "(none)"


def any_batch(shape: tuple[int, ...]) -> str:
    """Format a shape for a message, with its first axis shown as `batch`."""
    return f"({', '.join(['batch', *map(str, shape[1:])])})"


def unknown(kind: str, found: object, known: Iterable[str]) -> NnjaxError:
    """The error for a name that is not one of `known`. It suggests the likeliest one."""
    by_lower_case = {name.lower(): name for name in known}
    name = str(found)[:200].lower()
    meant = synonym(name, by_lower_case)
    if meant is None and not is_lacking(name):
        meant = next(iter(difflib.get_close_matches(name, by_lower_case, n=1)), None)
    hint = "" if meant is None else f" Did you mean {by_lower_case[meant]!r}?"
    choices = listing(by_lower_case.values())
    return NnjaxError(f"unknown {kind} {found!r}.{hint} Choose from: {choices}.")


def require_choice(kind: str, found: object, known: Collection[str]) -> None:
    if not isinstance(found, str) or found not in known:
        raise unknown(kind, found, known)


def require_keys(
    owner: str, given: Collection[str], known: Collection[str], required: Iterable[str]
) -> None:
    for key in given:
        require_choice(f"{owner} key", key, known)
    for key in required:
        if key not in given:
            raise NnjaxError(f"{owner} needs the key `{key}`. Add it.")


def require_integer(name: str, found: object, least: int = 1, most: int = 2**31 - 1) -> None:
    if isinstance(found, bool) or not isinstance(found, numbers.Integral) or found < least:
        raise NnjaxError(f"{name} must be a whole number, {least} or more; got {found!r}.")
    if int(found) > most:
        raise NnjaxError(f"{name} must be at most {most}; got {found!r}.")


def require_number(name: str, found: object, below: float = math.inf) -> None:
    """Check that `found` is a real number, with `0 <= found < below`."""
    if not 0 <= _as_float(found) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise NnjaxError(f"{name} must be a number, 0 or more{limit}; got {found!r}.")


def require_fraction(name: str, found: object) -> None:
    if not 0 <= _as_float(found) <= 1:
        raise NnjaxError(f"{name} must be a number from 0 to 1; got {found!r}.")


def require_flag(name: str, found: object) -> None:
    if not isinstance(found, bool):
        raise NnjaxError(f"{name} must be true or false; got {found!r}.")


def require_function(name: str, found: Any, *arguments: str, keywords: Iterable[str] = ()) -> None:
    """Raise now if a function that is called only after an epoch would not take its arguments."""
    try:
        with contextlib.suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(found, follow_wrapped=False).bind(
                *arguments, **dict.fromkeys(keywords)
            )
    except TypeError as error:
        raise NnjaxError(f"{name}: {error}. Give a function of ({', '.join(arguments)}).") from None


def require_file(path: Path, advice: str) -> None:
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises for a name that is too long)
        raise NnjaxError(f"no such file. {advice}")


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Check that an optional dependency is installed, without importing it."""
    if importlib.util.find_spec(module) is None:
        raise NnjaxError(
            f"{purpose} needs {module}, which is not installed. {how_to_install(extra)}"
        )


def how_to_install(extra: str) -> str:
    """Say how to install an extra: by path, as nnjax in a package index is not this project."""
    return f'In your clone of nnjax, run: pip install -e ".[{extra}]"'


def require_version(found: object, newest: int) -> None:
    """Check a file's format version. Call it before reading anything else in the file."""
    require_integer("its format version", found)
    if isinstance(found, int) and found > newest:
        raise NewerVersionError(
            f"it comes from a newer nnjax: it has format version {found}, and this one reads up "
            f"to {newest}. Upgrade nnjax."
        )


def _as_float(found: object) -> float:
    """A real number as a float, and anything else as NaN, which fails every comparison."""
    if isinstance(found, numbers.Real) and not isinstance(found, bool):
        with contextlib.suppress(OverflowError):
            return float(found)
    return math.nan
