"""Consent to run the Python that a run folder's config names."""

from collections.abc import Iterable
from pathlib import Path

from nnjax.config.reading import CONFIG_FILE
from nnjax.errors import NnjaxError, listing


def require_trust(
    folder: Path, code: Iterable[str], trust_code: bool, needed_for: str, instead: str = ""
) -> None:
    """Refuse unless `--trust-code` was passed, since a run folder may come from anyone.

    Args:
        code: The files, modules or functions that are about to be imported.
        instead: A way to do without them, as a sentence.
    """
    if (named := list(dict.fromkeys(code))) and not trust_code:
        raise NnjaxError(
            f"{folder / CONFIG_FILE}: {needed_for} would run the Python code in {listing(named)}. "
            f"Pass --trust-code if you trust that code. {instead}".rstrip()
        )
