"""All that users can rely on, as lines of text.

python -m tests.public    adds to tests/public.txt what is new. It never removes a line.
"""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import pydantic
import typer

import nnjax
from nnjax import cli, files, nn, optim, plot
from nnjax.compress.report import Report
from nnjax.config import checks
from nnjax.config.schema import Config
from nnjax.formats.encoded import Encoded
from nnjax.formats.registry import FORMATS
from nnjax.nn.layers.initializers import _BY_NAME as INITIALIZERS
from nnjax.nn.task import Task
from nnjax.ops.activations import ACTIVATIONS
from nnjax.ops.losses import LOSSES
from nnjax.targets.runtimes import TARGETS
from nnjax.train.fit import Run
from nnjax.train.loop.progress import Progress
from nnjax.train.memory.plan import Plan
from nnjax.train.scoring.selection import METRICS

SNAPSHOT = Path(__file__).with_suffix(".txt")
HEADING = "# What every release must keep. `python -m tests.public` adds what is new."

# Public functions give these, though no module exports them.
_RESULTS = (Encoded, Plan, Progress, Report, Run, Task)
_INTERNAL = {
    "Encoded.limit",
    "Encoded.options",
    "Encoded.refilled",
    "Layer.types",
    "Plan.of",
    "Run.samples",
    "Task.features",
}
_NAMES = {
    "activation": ACTIVATIONS,
    "format": list(FORMATS),  # before any test registers its own
    "initializer": INITIALIZERS,
    "loss": LOSSES,
    "metric": METRICS,
    "model file to read": files._READERS,
    "model file to write": [*files._WRITERS, *files.DEFAULT_TARGETS],
    "optimizer": checks.OPTIMIZER_KEYS,
    "schedule": checks.SCHEDULE_KEYS,
    "target": TARGETS,
}


def released():
    return set(SNAPSHOT.read_text().splitlines()) - {HEADING}


def current():
    """A line is a promise, and stays true as more is added: `needs` lists all that is required."""
    lines = {f"{kind} {name}" for kind, names in _NAMES.items() for name in names}
    for module in (nnjax, nn, optim, plot):
        for name in module.__all__:
            lines.update(python_facts(f"{module.__name__}.{name}", getattr(module, name)))
    for result in _RESULTS:
        lines.update(_members(f"result {result.__name__}", result))
    for name, kind in nn.Layer.types.items():
        if kind._is_built_in():
            lines.update(_layer_facts(name, kind))
    lines.update(_command_facts("command nnjax", typer.main.get_command(cli.app)))
    lines.update(_config_facts("config", Config))
    for source in Path(nnjax.__file__).parent.rglob("*.py"):
        variables = re.findall(r'"(NNJAX_[A-Z_]+)"', source.read_text(encoding="utf-8"))
        lines.update(f"environment {name}" for name in variables)
    return lines


def broken(promised, found):
    """The promises that `found` does not keep. Needing less than before keeps one."""
    needs = {owner: _items(listed) for owner, listed in map(_needs, found) if listed}

    def is_kept(line):
        owner, listed = _needs(line)
        return line in found or (listed and owner in needs and needs[owner] <= _items(listed))

    return sorted(line for line in promised if not is_kept(line))


def unrecorded(promised, found):
    owners = {owner for owner, listed in map(_needs, promised) if listed}
    return {
        line for line in found - promised if not (_needs(line)[1] and _needs(line)[0] in owners)
    }


def python_facts(name, value):
    yield name
    if inspect.isclass(value):
        yield from _members(name, value)
    if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
        yield from _arguments(name, value)


def _members(name, kind):
    """A layer's methods are those of `Layer`, and its fields the arguments of its class."""
    if issubclass(kind, nn.Layer) and kind is not nn.Layer:
        return
    own = [base for base in kind.__mro__ if base.__module__.startswith("nnjax")]
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for member in {*(key for base in own for key in vars(base)), *(f.name for f in fields)}:
        is_public = member == "__call__" or not member.startswith("_")
        if is_public and f"{kind.__name__}.{member}" not in _INTERNAL:
            yield f"{name}.{member}"
            if inspect.isroutine(method := getattr(kind, member, None)):
                yield from _arguments(f"{name}.{member}", method)


def _arguments(name, function):
    parameters = inspect.signature(function).parameters.values()
    public = [p for p in parameters if p.name != "self" and not p.name.startswith("_")]
    required = []
    for position, p in enumerate(public):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name} takes {'*' if p.kind is p.VAR_POSITIONAL else '**'}{p.name}"
            continue
        yield f"{name} takes {p.name}"
        if p.kind is not p.KEYWORD_ONLY:
            yield f"{name} takes {p.name} at {position}"
        required += [p.name] * (p.default is p.empty)
    yield _needing(name, required)


def _layer_facts(name, kind):
    fields = [field for field in dataclasses.fields(kind) if field.init]
    yield from (f"layer {name} takes {field.name}" for field in fields)
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]
    yield _needing(f"layer {name}", required)


def _command_facts(name, command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p not in arguments]
    for position, argument in enumerate(arguments):  # brackets only say that it is optional
        yield f"{name} takes {argument.metavar.strip('[]')} at {position}"
    yield from (f"{name} takes {flag}" for p in options for flag in [*p.opts, *p.secondary_opts])
    required = [p.metavar if p in arguments else p.opts[0] for p in command.params if p.required]
    yield _needing(name, required)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command_facts(f"{name} {word}", inner)


def _config_facts(name, section):
    def sections(annotation):
        if inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
            yield annotation
        for inner in typing.get_args(annotation):
            yield from sections(inner)

    fields = section.model_fields
    yield _needing(name, [key for key, field in fields.items() if field.is_required()])
    for key, field in fields.items():
        yield f"{name} takes {key}"
        for inner in sections(field.annotation):
            yield from _config_facts(f"{name}{' ' if section is Config else '.'}{key}", inner)


def _needing(name, required):
    return f"{name} needs {', '.join(required) or 'nothing'}"


def _needs(line):
    owner, _, listed = line.partition(" needs ")
    return owner, listed


def _items(listed):
    return set(listed.split(", ")) - {"nothing"}


if __name__ == "__main__":
    old = released()
    new = unrecorded(old, current())
    SNAPSHOT.write_text("\n".join([HEADING, *sorted(old | new), ""]))
    print(f"added {len(new)} lines to {SNAPSHOT}")
