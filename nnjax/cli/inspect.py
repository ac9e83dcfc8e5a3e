"""`nnjax inspect`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnjax.cli.options import AsJson, Overrides, Weights, print_result, stdout_kept_for_json
from nnjax.errors import NnjaxError, listing, located

if TYPE_CHECKING:
    from nnjax.nn.model import Model


def command(
    path: Annotated[
        Path,
        typer.Argument(metavar="MODEL_OR_CONFIG", help="A run folder, a model file or a config."),
    ],
    overrides: Overrides = None,
    weights: Weights = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's layers, shapes, formats and bytes."""
    from nnjax.nn.summary import summarize

    with stdout_kept_for_json(as_json):
        model = _model(path, overrides or [], weights)
        summary = summarize(model) | _columns(model)
    if as_json:
        print_result(summary, as_json)
    else:
        _print_table(summary)


def _model(path: Path, overrides: Sequence[str], weights: Path | None) -> "Model":
    from nnjax.config.ini import changed_sections, is_ini, is_own_key
    from nnjax.config.opening import open_model
    from nnjax.config.reading import SUFFIXES, read_config
    from nnjax.config.run_folder import job_of
    from nnjax.interop.nntrainer.model import Ini

    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        if overrides:
            raise NnjaxError(f"{path}: --set changes a config, but this is a model. Leave it out.")
        return open_model(path, weights)
    if is_ini(path) and path.is_file() and not any(map(is_own_key, overrides)):
        with located(path):  # an .ini gives its own shapes, so it needs no data
            ini = Ini.of(changed_sections(path, overrides))
            return ini.model(ini.read_weights(weights) if weights else None)
    config = read_config(path, overrides, weights)
    with located(path):
        return job_of(config).stored_model()


def _columns(model: "Model") -> dict[str, Any]:
    """What a table must hold, for a model that was trained on one."""
    task, columns = model.task, list[dict[str, Any]]()
    for i, name in enumerate(task.columns):
        if task.categories and task.categories[i]:
            columns.append({"name": name, "categories": list(task.categories[i])})
        else:
            columns.append({"name": name} | ({"fill": task.fills[i]} if task.fills else {}))
    return {"columns": columns} if columns else {}


def _print_table(summary: Mapping[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        "layer",
        "output",
        "weights",
        Column("bytes", justify="right"),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    table.add_row("input", _shapes(summary["inputs"]))
    for layer in summary["layers"]:
        name = (
            layer["name"]
            if layer["name"] == layer["type"]
            else f"{layer['name']}\n  {layer['type']}"
        )
        weights = (
            f"{w['name'].rpartition('/')[2]} {'x'.join(map(str, w['shape']))} {w['format']}"
            for w in layer["weights"]
        )
        table.add_row(name, _shapes(layer["outputs"]), "\n".join(weights), f"{layer['bytes']:,}")
    console = Console(markup=False, emoji=False, highlight=False)
    # A pipe has no width to fit, and a name cut short is of no use in a pattern.
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    print(
        f"{summary['parameters']:,} parameters, {summary['bytes']:,} bytes, computing in "
        f"{summary['precision']}"
    )
    if columns := summary.get("columns"):
        print(f"columns: {listing(column['name'] for column in columns)}")
        for column in filter(lambda column: "categories" in column, columns):
            print(f"categories of {column['name']}: {listing(column['categories'])}")
    if summary["classes"]:
        print(f"classes: {listing(summary['classes'])}")


def _shapes(shapes: Sequence[Sequence[int | None]]) -> str:
    return "\n".join("x".join(map(str, shape[1:])) or "1" for shape in shapes)
