"""Importing the Python code that a config names, as `file.py:function` or `module:function`."""

import contextlib
import functools
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

from nnjax.errors import NnjaxError, located, unknown

_MODULE = r".+\.py|[\w.]+"


def names_function(text: object) -> TypeGuard[str]:
    """Whether `text` has the form `file.py:function` or `package.module:function`."""
    return isinstance(text, str) and bool(re.fullmatch(rf"({_MODULE}):[^\W\d]\w*", text))


def import_all(modules: Iterable[str]) -> None:
    """Import the user's files or modules, which registers their layers and formats."""
    for where in modules:
        if not re.fullmatch(_MODULE, where):
            raise NnjaxError(f"model.imports has {where!r}. Write file.py or package.module.")
        with users_code(where):
            _import(where)


def named_function(reference: str) -> Callable[..., Any]:
    """Import a function, wrapped so that its exceptions become errors with a line number."""
    if not names_function(reference):
        raise NnjaxError(
            f"{reference!r} does not name a function. "
            "Write file.py:function or package.module:function."
        )
    where, _, name = reference.rpartition(":")
    with users_code(reference):
        module = _import(where)
        function = getattr(module, name, None)
        if not callable(function):
            functions = [key for key, value in vars(module).items() if callable(value)]
            raise unknown("function", name, functions)

    @functools.wraps(function, updated=())
    def call(*args: Any, **keywords: Any) -> Any:
        with users_code(reference):
            return function(*args, **keywords)

    call.__name__ = name
    return call


@contextlib.contextmanager
def users_code(reference: str) -> Iterator[None]:
    """Turn any exception from the user's code into an `NnjaxError` that gives its line."""
    with located(reference):
        try:
            yield
        except NnjaxError:
            raise
        except Exception as error:
            file = Path(reference.rpartition(":")[0] if names_function(reference) else reference)
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if Path(frame.filename).name == file.name]
            place = f" at line {lines[-1]}" if lines else ""
            raise NnjaxError(f"{type(error).__name__}{place}: {error}") from error


def _import(where: str) -> ModuleType:
    is_file = where.endswith(".py")
    return _import_file(Path(where).resolve()) if is_file else importlib.import_module(where)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    name = f"_nnjax_config_{len(sys.modules)}_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise NnjaxError(
            "no such file. Check the path. A path in a config is relative to the config's folder."
        )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Like a script, the file can import other modules from its folder.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
