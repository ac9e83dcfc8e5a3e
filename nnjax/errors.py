"""Errors that a user can mend. Each gives the place, what was found and what to do."""

import contextlib
import difflib
import importlib.util
import math
import numbers
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from nnjax.synonyms import is_lacking, synonym


class NnjaxError(ValueError):
    """Bad input: a setting, a shape, a file or a value in the data."""


class NonFiniteError(NnjaxError):
    """Training met infinities or NaN that a smaller loss scale does not cure."""


class NewerVersionError(NnjaxError):
    """A file that is whole, but that only a later nnjax can read."""


class UnregisteredError(NnjaxError):
    """A layer type or a format that importing a user's code might register."""


@contextlib.contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place` in front of the message of an `NnjaxError` raised inside."""
    try:
        yield
    except NnjaxError as error:
        error.args = (f"{place}: {error}",)
        raise


def listing(names: Iterable[object], most: int = 24) -> str:
    """Join names for a message, cutting a long list in the middle."""
    shown = [str(name) for name in names]
    if len(shown) > most:
        shown = [*shown[: most - 4], f"... ({len(shown) - most} more)", *shown[-4:]]
    return ", ".join(shown) or "(none)"


def any_batch(shape: tuple[int, ...]) -> str:
    """A shape for a message, with its first axis shown as `batch`."""
    return f"({', '.join(['batch', *map(str, shape[1:])])})"


def unknown(kind: str, found: object, known: Iterable[str]) -> NnjaxError:
    """The error for a name that is not one of `known`, with the one that was probably meant."""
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


def require_integer(name: str, found: object, least: int = 1, most: int = 2**31 - 1) -> None:
    if isinstance(found, bool) or not isinstance(found, numbers.Integral) or found < least:
        raise NnjaxError(f"{name} must be a whole number, {least} or more; got {found!r}.")
    if int(found) > most:
        raise NnjaxError(f"{name} must be at most {most}; got {found!r}.")


def require_number(name: str, found: object, below: float = math.inf) -> None:
    if (
        isinstance(found, bool)
        or not isinstance(found, numbers.Real)
        or not 0 <= _as_float(found) < below
    ):
        limit = "" if below == math.inf else f" and below {below:g}"
        raise NnjaxError(f"{name} must be a number, 0 or more{limit}; got {found!r}.")


def require_share(name: str, found: object) -> None:
    if (
        isinstance(found, bool)
        or not isinstance(found, numbers.Real)
        or not 0 <= _as_float(found) <= 1
    ):
        raise NnjaxError(f"{name} must be a number from 0 to 1; got {found!r}.")


def _as_float(number: numbers.Real) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.nan


def require_file(path: Path, advice: str) -> None:
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises for a name that is too long)
        raise NnjaxError(f"no such file. {advice}")


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise NnjaxError(
            f"{purpose} needs {module}, which is not installed. {how_to_install(extra)}"
        )


def how_to_install(extra: str) -> str:
    """Advice that goes by path, since the name nnjax in a package index would be a stranger's."""
    return f'In your clone of nnjax, run: pip install -e ".[{extra}]"'


def require_version(found: object, newest: int) -> None:
    """Check a file's format version before anything else in it."""
    require_integer("its format version", found)
    if isinstance(found, int) and found > newest:
        raise NewerVersionError(
            f"it comes from a newer nnjax: it has format version {found}, and this one reads up "
            f"to {newest}. Upgrade nnjax."
        )


def require_flag(name: str, found: object) -> None:
    if not isinstance(found, bool):
        raise NnjaxError(f"{name} must be true or false; got {found!r}.")
