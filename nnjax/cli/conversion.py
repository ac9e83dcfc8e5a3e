"""The flags with which `export` and `inspect` change a model first: quantising and streaming."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnjax.errors import NnjaxError

if TYPE_CHECKING:
    from nnjax.compress.calibration import Samples
    from nnjax.nn.model import Model

Formats = Annotated[
    list[str] | None,
    typer.Option(
        "--format",
        metavar="FORMAT",
        help="Quantise to this format, such as int8, int4, int16, float16, hybrid_int8 or "
        "q4_0. Repeat it as PATTERN=FORMAT to give some layers another format. Default: the "
        "model's current formats.",
    ),
]
Scales = Annotated[
    str | None,
    typer.Option(
        metavar="per_tensor|per_unit",
        help="Use one scale for each weight tensor, or one for each unit (output channel). "
        "Default: per_unit, but per_tensor for calibrated dense layers that may run in tflm.",
    ),
]
Io = Annotated[
    str | None,
    typer.Option(
        metavar="float|integer",
        help="Whether the file's inputs and outputs are floats or quantised integers. "
        "Default: as the model has them.",
    ),
]
Streaming = Annotated[
    bool,
    typer.Option(
        "--streaming",
        help="Make a model that takes one time step for each call. Its state is further inputs "
        "and outputs, or in a .c, part of the arena.",
    ),
]
Hop = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="With --streaming, the time steps in each call. Default: the fewest that the "
        "model's strides allow.",
    ),
]


def parse_formats(
    formats: list[str] | None, scales: str | None, streaming: bool, hop: int | None
) -> dict[str, str]:
    """Parse the `--format` flags into a table of formats by pattern, and check the other flags."""
    if scales and not formats:
        raise NnjaxError("--scales has no use here. Add --format int8, or another integer format.")
    if hop and not streaming:
        raise NnjaxError("--hop has no use here. Add --streaming.")
    parts = [flag.rpartition("=") for flag in formats or ()]
    table = {pattern or "*": format for pattern, _, format in parts}
    if len(table) < len(parts):
        raise NnjaxError("--format is given twice for the same layers. Write PATTERN=F for some.")
    return table


def is_needed(model: "Model", table: dict[str, str], scales: str | None) -> bool:
    """Whether to quantise. A model that was trained through quantisation may be done already."""
    from nnjax.compress.quantize import is_quantized_as

    return bool(table) and not (list(table) == ["*"] and is_quantized_as(model, table["*"], scales))


def calibrated_formats(table: dict[str, str]) -> list[str]:
    """The formats that quantise the activations too, given data."""
    from nnjax.compress.selection import ACTIVATION_DTYPES

    return [format for format in table.values() if format in ACTIVATION_DTYPES]


def quantized(
    model: "Model", table: dict[str, str], samples: "Samples | None", **options: Any
) -> "Model":
    from nnjax.compress.quantize import quantize

    formats = table["*"] if list(table) == ["*"] else table
    return quantize(model, formats, calibration=samples, **options)
