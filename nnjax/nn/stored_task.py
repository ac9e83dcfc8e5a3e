"""A model's `Task` from the JSON of a file, which anyone may have written."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from nnjax.errors import NnjaxError, located, require_choice, require_integer
from nnjax.nn.model import Task

# The holdout is stored apart: a reader may ignore it, and a device has no use for it.
FIELDS = tuple(field.name for field in dataclasses.fields(Task) if field.name != "holdout")


def task_fields(task: Task) -> dict[str, Any]:
    return {name: getattr(task, name) for name in FIELDS}


def task_from(fields: Mapping[str, Any], holdout: Any = None) -> Task:
    import pydantic

    with located("task"):
        for name in fields:
            require_choice("key", name, FIELDS)
        try:
            task = _adapter().validate_json(json.dumps({**fields, "holdout": holdout}), strict=True)
        except pydantic.ValidationError as failure:
            error = failure.errors()[0]
            raise NnjaxError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}.") from None
        if task.window is not None:
            require_integer("window", task.window)
        return dataclasses.replace(task, loss=_loss(task.loss))


@functools.cache
def _adapter() -> Any:
    import pydantic

    return pydantic.TypeAdapter(Task)


def _loss(stored: Any) -> Any:
    """The command would import a loss that reads `file.py:function`."""
    names = stored if isinstance(stored, list) else [stored]
    for name in names:
        if not (name is None or (isinstance(name, str) and name.isidentifier())):
            raise NnjaxError(f"the loss is {name!r}, but a model file names only built-in ones.")
    return tuple(names) if isinstance(stored, list) else stored
