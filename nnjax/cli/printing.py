"""Printing a command's result, for a person or as JSON."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def stdout_kept_for_json(as_json: bool) -> Iterator[None]:
    """A user's own Python code may print."""
    with contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext():
        yield


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        print(f"{name:<{max(map(len, result))}}  {_shown(name, value)}")


def _shown(name: str, value: Any) -> str:
    if name.endswith("accuracy"):
        return f"{value:.2%}"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
