"""The arguments that several commands share, and the printing of results."""

import contextlib
import json
import sys
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from nnjax.data.sources.source import Selection
    from nnjax.nn.model import Model

BOARD_NAMES = "cortex-m0, cortex-m4, cortex-m55 or riscv32"

ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        help="A run folder, or a .safetensors, .tflite, .circle, .gguf or .ini file.",
    ),
]
Weights = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Weights to load into the model: a .safetensors, a .gguf, the .bin of an .ini, "
        "or the bytes that a board has saved after learning.",
    ),
]
AsJson = Annotated[
    bool,
    typer.Option(
        "--json", help="Print the result as one JSON object, and nothing else, on stdout."
    ),
]
ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A .toml, .yaml or .ini config file.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a key of the config, such as train.epochs=10. Can be repeated.",
    ),
]
Budget = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="A memory limit for one training step, such as 2MiB."),
]
Inputs = Annotated[
    str | None,
    typer.Option(help="The input columns or arrays, separated by commas. Default: as in training."),
]
Lengths = Annotated[
    str | None,
    typer.Option(
        help="The array or file that holds the lengths of padded sequences. Default: as in "
        "training."
    ),
]
Sheet = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The sheet of an .xlsx workbook, if several hold a table."),
]
Target = Annotated[
    str | None,
    typer.Option(
        help="Reproduce the arithmetic of this runtime: tflm, litert, litert_arm, "
        "litert_reference, onert or onert_arm."
    ),
]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code", help="Allow running the Python code that a run folder's config names."
    ),
]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace the output file, even if nnjax did not write it."),
]


def with_budget(overrides: list[str] | None, budget: str | None) -> list[str]:
    """The `--set` overrides, with `--budget` added as one more."""
    return [*(overrides or ()), *([] if budget is None else [f"train.budget={budget}"])]


def parse_selection(
    inputs: str | None, label: str | None, lengths: str | None, data: Path, **more: Any
) -> "Selection":
    """What `--inputs`, `--label` and `--lengths` select from a data file, with `more` fields."""
    from nnjax.data.sources.registry import kind_of
    from nnjax.data.sources.source import Selection

    def names(text: str | None) -> tuple[str, ...]:
        return tuple(name.strip() for name in text.split(",")) if text else ()

    labels = (label,) if label and kind_of(data).labels_are_paths else names(label)
    return Selection(names(inputs), labels, lengths, **more)


def open_trained_model(
    path: Path, weights: Path | None, trust_code: bool, formats: Collection[str] = ()
) -> "Model":
    """Load the MODEL argument, and warn if it is an .ini without weights."""
    from nnjax.config.saved_run import open_model

    model = open_model(path, weights, trust_code=trust_code, formats=formats)
    if path.suffix.lower() == ".ini" and path.is_file() and weights is None:
        warnings.warn(f"{path} has random weights. Pass --weights FILE.bin.", stacklevel=2)
    return model


def stdout_kept_for_json(as_json: bool) -> contextlib.AbstractContextManager[Any]:
    """Send anything that the user's Python code prints to stderr, if the output is JSON."""
    return contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout)


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    """Print a command's result, as aligned lines or as JSON."""
    lines = (f"{key:<{max(map(len, result))}}  {format_value(key, result[key])}" for key in result)
    print(json.dumps(result) if as_json else "\n".join(lines))


def format_value(name: str, value: Any) -> str:
    if name.endswith("accuracy"):
        return f"{value:.2%}"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
