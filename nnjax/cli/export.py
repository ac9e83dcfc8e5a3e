"""`nnjax export`."""

import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnjax.cli.options import (
    AsJson,
    Inputs,
    Lengths,
    ModelPath,
    Overwrite,
    TrustCode,
    Weights,
    selection,
    warn_if_untrained,
)
from nnjax.cli.printing import print_result, stdout_kept_for_json
from nnjax.errors import NnjaxError, located, require_choice

if TYPE_CHECKING:
    from nnjax.nn.model import Model

_MOST_COMPARED = 1024
# A file for a target that lacks one of these formats holds such weights in float32.
_UPCAST = ("float16", "bfloat16", "sparse", "sparse_16x1", "sparse_1x4", "shuffled_16x1")


def command(
    model_path: ModelPath,
    out: Annotated[
        Path,
        typer.Argument(metavar="OUT", help="A .tflite, .circle, .h, .gguf, .safetensors or .bin."),
    ],
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            metavar="F",
            help="Such as int8, int4, int16, float16, hybrid_int8 or q4_0. Repeat it as "
            "PATTERN=F for some layers. Default: as the model is.",
        ),
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="DATA", help="Typical inputs. Default: for a run folder, its training data."
        ),
    ] = None,
    method: Annotated[
        str, typer.Option(help="How ranges are chosen: min_max, percentile or least_error.")
    ] = "min_max",
    scales: Annotated[
        str | None,
        typer.Option(
            metavar="per_tensor|per_unit",
            help="One scale for each weight, or one for each unit (output channel). Default: "
            "per_unit, but per_tensor for calibrated dense layers that may run in tflm.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            help="tflm, litert, litert_arm, litert_reference, onert or onert_arm. Default: both "
            "litert and tflm for a .tflite, onert for a .circle, tflm for a .h."
        ),
    ] = None,
    io: Annotated[
        str | None,
        typer.Option(metavar="float|integer", help="Whether the file takes and gives codes."),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run the real runtime, and fail on any mismatch.")
    ] = False,
    inputs: Inputs = None,
    lengths: Lengths = None,
    weights: Weights = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Quantise a model if asked, and write it for a device."""
    from nnjax.compress.calibration import METHODS
    from nnjax.compress.plan import CODES
    from nnjax.compress.quantize import quantize
    from nnjax.compress.report import report
    from nnjax.config.exports import require_replaceable
    from nnjax.config.opening import open_model
    from nnjax.config.samples import at_most, file_samples, training_samples
    from nnjax.interop.tflite.exporter.files import USUAL_TARGETS, target_for

    require_choice("method", method, METHODS)
    _require_fitting(out, model_path, weights)
    if calibration and not (formats or verify):
        raise NnjaxError("--calibration has no use here. Add --format int8, or --verify.")
    if scales and not formats:
        raise NnjaxError("--scales has no use here. Add --format int8, or another integer format.")
    if not overwrite:
        require_replaceable(out)
    table = _table(formats or [])
    if out.suffix.lower() == ".bin" and (unfit := set(table.values()) - {"float32", "float16"}):
        raise NnjaxError(
            f"{out}: a .bin holds only floats, and not {min(unfit)}. Export to a .tflite or a "
            ".safetensors."
        )
    with stdout_kept_for_json(as_json):
        original = open_model(model_path, weights, trust_code=trust_code, formats=table.values())
        warn_if_untrained(model_path, weights)
        if out.suffix.lower() in USUAL_TARGETS:
            with located(out):
                target = target_for(original, out.suffix.lower(), target)
                _require_some_effect(set(table.values()) - {"float32"}, target)
        model, samples = original, None
        if calibration:
            chosen = selection(inputs, None, lengths, calibration)
            samples = file_samples(model, calibration, chosen)
        if formats and not _is_quantized_so(model, table, scales):
            if samples is None and (integers := [f for f in table.values() if f in CODES]):
                samples = training_samples(model, model_path, trust_code=trust_code)
                if samples is None and "int16" not in integers:
                    _require_kept_as_integers(out, integers[0], target)
                    if out.suffix.lower() == ".tflite":
                        target = target or "litert"
            format = table["*"] if list(table) == ["*"] else table
            options: dict[str, Any] = {"method": method, "scales": scales, "target": target}
            model = quantize(model, format, calibration=samples, **options)
        samples = samples and at_most(samples, _MOST_COMPARED)
        layers = report(model, original, None if model is original else samples)
        result = _written(model, out, target, io, verify and (samples or True))
    if as_json:
        result["layers"] = layers.rows
    else:
        print(layers, end="\n\n")
    print_result(result, as_json)
    if result.get("mismatches"):
        raise typer.Exit(1)


def _require_fitting(out: Path, model_path: Path, weights: Path | None) -> None:
    from nnjax.files import EXPORT_SUFFIXES, MODEL_FILE

    with located(out):
        require_choice("kind of model file", out.suffix.lower(), EXPORT_SUFFIXES)
    source = model_path / MODEL_FILE if model_path.is_dir() else model_path
    if out.exists() and any(
        p.exists() and out.samefile(p) for p in filter(None, [source, weights])
    ):
        raise NnjaxError(f"{out}: this is the model itself. Give the export a name of its own.")


def _table(formats: list[str]) -> dict[str, str]:
    table = {pattern or "*": format for pattern, _, format in (f.rpartition("=") for f in formats)}
    if len(table) < len(formats):
        raise NnjaxError("--format is given twice for the same layers. Write PATTERN=F for some.")
    return table


def _require_some_effect(formats: set[str], target: str | None) -> None:
    """Refuse `--format` if the file would hold every weight in float32 all the same."""
    from nnjax.formats.targets import find_target
    from nnjax.interop.tflite.exporter.lowering.limits import LIMITS

    if not (formats and target):
        return
    if formats <= set(_UPCAST) - {*LIMITS[target].expands, *(find_target(target).floating or ())}:
        raise NnjaxError(
            f"{target} does not run {min(formats)} weights, so the file would hold them in "
            "float32. Leave --format out, or for a smaller file choose an integer format."
        )


def _require_kept_as_integers(out: Path, format: str, target: str | None) -> None:
    """Without calibration, refuse a file that would hold the weights in float32 after all."""
    from nnjax.interop.tflite.exporter.lowering.limits import LIMITS

    if target and format not in LIMITS[target].expands:
        raise NnjaxError(
            f"{out}: --format {format} needs data to calibrate on, since {target} runs integer "
            "weights only with integer activations. Pass --calibration with typical inputs, or "
            "export a run folder."
        )
    warnings.warn(
        "without --calibration only the weights become integers, and the layers still compute in "
        "floats. LiteRT runs such a model, and tflite-micro does not.",
        stacklevel=2,
    )


def _is_quantized_so(model: "Model", table: dict[str, str], scales: str | None) -> bool:
    """Whether a model, such as one trained through quantisation, is already as asked."""
    from nnjax import nn
    from nnjax.formats.affine import scales_of
    from nnjax.formats.encoded import format_of
    from nnjax.nn.structure import single_layers, subtree, undistributed

    found = []
    for path, outer in single_layers(model.network):
        layer, weight = undistributed(outer), subtree(model.params, path).get("weight")
        if not isinstance(layer, nn.Quantized) or weight is None:
            continue
        formats = {"int16" if layer.dtype == "int16" else format_of(weight)}
        if formats == {"int8"} and type(layer.layer) is nn.DepthwiseConv:
            formats.add("int4")  # whose values it holds in bytes
        has_scales = scales in (None, scales_of(weight)) or weight.shape[-1] == 1
        found.append(has_scales and table.get("*") in formats)
    return list(table) == ["*"] and bool(found) and all(found)


def _written(
    model: "Model", out: Path, target: str | None, io: str | None, verify: Any
) -> dict[str, Any]:
    """What there is to report. After a mismatch no file is written."""
    from nnjax.atomic import write_atomically
    from nnjax.files import export
    from nnjax.interop.tflite.exporter.files import USUAL_TARGETS, for_device, with_io
    from nnjax.interop.tflite.exporter.verifying import MismatchError

    if out.suffix.lower() not in USUAL_TARGETS:
        export(with_io(model, io), out, verify=verify)
        return {"out": str(out), "bytes": out.stat().st_size}
    try:
        with located(out):
            file = for_device(model, out, target, io, verify)
    except MismatchError as error:
        print(f"error: {error}", file=sys.stderr)
        return {"target": error.target, "mismatches": error.count}
    write_atomically(out, file.content)
    result: dict[str, Any] = {"out": str(out), "target": file.targets[0]}
    if len(file.targets) > 1:
        result["also_for"] = file.targets[1]
    result["bytes"] = len(file.content)
    if file.model_bytes != len(file.content):
        result["model_bytes"] = file.model_bytes
    if verify:
        result |= {"verified_in": ", ".join(file.verified_in), "examples": file.verified}
        result |= {"tolerance": file.tolerance, "mismatches": 0}
    return result
