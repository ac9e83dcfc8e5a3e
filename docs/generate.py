"""Write the reference pages that follow from the source: layers, config keys and commands.

python -m docs.generate

They are committed, so that they can be read without building the site. It also writes the names
that the command checks a config against before it imports JAX.
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import griffe
import typer

import nnjax
from nnjax import cli, nn
from nnjax.config import schema
from nnjax.config.schema import DataSection, FileSection
from nnjax.formats.encoded import FLOAT_TYPES
from nnjax.formats.registry import _BUILT_IN as BUILT_IN_FORMATS
from nnjax.nn.serialization import WIRING, layer_keys
from nnjax.ops.activations import ACTIVATIONS, ALIASES
from nnjax.ops.losses import LOSSES
from nnjax.train.scoring.selection import METRICS

FOLDER = Path(__file__).parent / "reference"
NOTE = "<!-- Made from the source by `python -m docs.generate`. Edit the docstrings there. -->"

# The function whose arguments a section's keys are.
CALLS = {
    schema.TrainSection: nnjax.fit,
    schema.PruneSection: nnjax.prune,
    schema.QuantizeSection: nnjax.quantize,
}
SECTIONS = {
    "The top level": schema.Config,
    "`[data]`": DataSection,
    "`[data.train]`, `[data.validation]`": FileSection,
    "`[model]`": schema.ModelSection,
    "`[optimizer]`": schema.OptimizerSection,
    "`[optimizer.schedule]`": schema.ScheduleSection,
    "`[optimizer.plateau]`": schema.PlateauSection,
    "`[train]`": schema.TrainSection,
    "`[prune]`": schema.PruneSection,
    "`[quantize]`": schema.QuantizeSection,
}


def pages():
    parts = {"layers.md": layers_page(), "config.md": config_page(), "commands.md": commands_page()}
    return {
        FOLDER / name: "\n\n".join(filter(None, [NOTE, *page])) + "\n"
        for name, page in parts.items()
    } | {Path(schema.__file__).with_name("names.json"): names_for_checks()}


def public_layers():
    public = (getattr(nn, name) for name in sorted(nn.__all__, key=str.lower))
    return [kind for kind in public if nn.Layer in kind.__mro__[1:]]


def names_for_checks():
    def line(name, value):
        return f"{json.dumps(name)}: {json.dumps(value)}"

    layers = (
        line(kind.type_name, dict(zip(("keys", "required"), layer_keys(kind), strict=True)))
        for kind in sorted(public_layers(), key=lambda kind: kind.type_name)
    )
    lists = {
        "wiring": WIRING,
        "activations": [*ACTIVATIONS, *ALIASES],
        "losses": LOSSES,
        "metrics": METRICS,
        "float_types": FLOAT_TYPES,
        "formats": sorted(BUILT_IN_FORMATS),
    }
    lines = [line(name, list(names)) for name, names in lists.items()]
    lines.append('"layers": {\n    ' + ",\n    ".join(layers) + "\n  }")
    return "{\n  " + ",\n  ".join(lines) + "\n}\n"


def layers_page():
    yield "# Layers"
    yield (
        "Each is a class in `nnjax.nn`. In a config its fields are keys beside `type`. Every layer "
        "also takes `name`. [Choose layers](../layers.md) lists them by kind."
    )
    layers = public_layers()
    for kind in layers:
        fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
        parameters = [p for p in inspect.signature(kind).parameters.values() if p.name != "name"]
        rows = [
            (f"`{p.name}`", _default(fields[p.name]), _field_meaning(kind, p.name, layers))
            for p in parameters
        ]
        yield f"## {kind.__name__}"
        yield f'`nn.{kind.__name__}({_call(parameters)})`, or `type = "{kind.type_name}"`'
        yield _prose(kind)
        yield _table(("Field", "Default", "Meaning"), rows)


def config_page():
    yield "# Config keys"
    yield (
        "[Train from a config](../command.md) shows them in use. The guides to "
        "[data](../data.md), [training](../training.md), [memory](../memory.md) and "
        "[compressing](../compress.md) explain their values, and [Layers](layers.md) has the keys "
        "of each layer."
    )
    for title, section in SECTIONS.items():
        meanings = _described(CALLS.get(section)) | _described(section)
        rows = [
            (f"`{key}`", _config_default(field), _meaning(section, key, meanings))
            for key, field in section.model_fields.items()
            if f"`[{key}]`" not in SECTIONS or section is not schema.Config
        ]
        yield f"## {title}"
        yield _prose(section)
        yield _table(("Key", "Default", "Meaning"), rows)


def commands_page():
    yield "# Commands"
    yield (
        "`nnjax COMMAND --help` prints the same, and `nnjax --version` names the CPU kernels in "
        "use. [Train from a config](../command.md) shows the commands at work."
    )
    for name, command in typer.main.get_command(cli.app).commands.items():
        required = " ".join(_spelling(p) for p in command.params if p.required)
        yield f"## nnjax {name}"
        yield f"`nnjax {name} {required}`"
        yield command.help
        yield _table(("Argument", "Meaning"), [_command_row(name, p) for p in command.params])


def _command_row(command, parameter):
    meaning = _meaning(command, parameter.name, {parameter.name: parameter.help})
    default = f" Default: {parameter.default}." if parameter.default else ""
    return f"`{_spelling(parameter)}`", meaning + default


def _spelling(parameter):
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {value}"


def _call(parameters):
    """The fields that may be given by position."""
    names = [
        "*" * (p.kind is p.VAR_POSITIONAL) + p.name
        for p in parameters
        if p.kind is not p.KEYWORD_ONLY
    ]
    return ", ".join(names + ["..."] * (len(names) < len(parameters)))


def _default(field):
    if field.default is dataclasses.MISSING:
        return "required"
    return "" if field.default is None else f"`{field.default!r}`".replace("'", '"')


def _config_default(field):
    if field.is_required():
        return "required"
    default = getattr(field.default, "type", field.default)
    return "" if default is None else f"`{json.dumps(default)}`"


def _field_meaning(kind, field, layers):
    """From the layer or its bases; else from a layer that inherits the same field, as RNN."""
    owner = next(base for base in kind.__mro__ if field in inspect.get_annotations(base))
    relatives = [*kind.__mro__, *(other for other in layers if issubclass(other, owner))]
    meanings = {name: text for one in relatives[::-1] for name, text in _described(one).items()}
    return _meaning(kind, field, meanings)


def _meaning(owner, name, meanings):
    if not meanings.get(name):
        raise LookupError(f"{owner} does not say what `{name}` means. Describe it there.")
    return meanings[name]


def _sections(owner):
    return griffe.Docstring(owner.__doc__).parse("google", warnings=False)


def _described(owner):
    if owner is None or not owner.__doc__:
        return {}
    lists = (s.value for s in _sections(owner) if s.kind.value in ("attributes", "parameters"))
    return {entry.name: entry.description for entries in lists for entry in entries}


def _prose(owner):
    """Without the examples, which are written for the names in their own module."""
    texts = (section.value for section in _sections(owner) if section.kind.value == "text")
    return re.sub(r"(?s)>>>.*", "", "\n\n".join(texts)).strip()


def _table(heads, rows):
    def line(cells):
        return "| " + " | ".join(" ".join(c.split()).replace("|", "\\|") for c in cells) + " |"

    return rows and "\n".join([line(heads), "|---" * len(heads) + "|", *map(line, rows)])


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
