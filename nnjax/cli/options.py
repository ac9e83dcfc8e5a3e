"""Arguments that several commands share."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from nnjax.data.source import Selection

ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A run folder, or a model file of any kind.")
]
Weights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A .gguf, or the .bin of an .ini.")
]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object on stdout, and nothing else there.")
]
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A .toml, .yaml or .ini file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a key of the config, such as train.epochs=10. Repeatable.",
    ),
]
Budget = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The most that a step may hold, such as 2MiB."),
]
Inputs = Annotated[
    str | None,
    typer.Option(help="Input columns or arrays, separated by commas. Default: as in training."),
]
Lengths = Annotated[
    str | None, typer.Option(help="The array or file of sequence lengths. Default: as in training.")
]
Target = Annotated[
    str | None,
    typer.Option(
        help="Compute as this runtime does: tflm, litert, litert_arm, litert_reference, onert or "
        "onert_arm."
    ),
]
TrustCode = Annotated[
    bool,
    typer.Option("--trust-code", help="Allow running the Python that a run folder's config names."),
]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace the output file, even if it is not nnjax's own."),
]


def with_budget(overrides: list[str] | None, budget: str | None) -> list[str]:
    return [*(overrides or ()), *([] if budget is None else [f"train.budget={budget}"])]


def selection(
    inputs: str | None, label: str | None, lengths: str | None, data: Path
) -> "Selection":
    from nnjax.data.readers import holds_one_array
    from nnjax.data.source import Selection

    def names(text: str | None) -> tuple[str, ...]:
        return tuple(name.strip() for name in text.split(",")) if text else ()

    return Selection(
        names(inputs), (label,) if label and holds_one_array(data) else names(label), lengths
    )


def warn_if_untrained(model_path: Path, weights: Path | None) -> None:
    if model_path.suffix.lower() == ".ini" and model_path.is_file() and weights is None:
        warnings.warn(f"{model_path} has random weights. Pass --weights FILE.bin.", stacklevel=2)
