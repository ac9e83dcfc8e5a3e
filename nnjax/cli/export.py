"""`nnjax export`: quantising a model and writing it for a runtime."""

import shlex
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnjax.cli import common, conversion, learning
from nnjax.errors import NnjaxError, located, require_choice

if TYPE_CHECKING:
    from nnjax.nn.model import Model

_MAX_COMPARED_EXAMPLES = 1024


def export_command(
    model_path: common.ModelPath,
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT",
            help="The file to write: a .c with its header, or a .tflite, .circle, .h, "
            ".gguf, .safetensors or .bin.",
        ),
    ],
    formats: conversion.Formats = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="DATA",
            help="A file, folder or pattern of representative inputs, to calibrate activation "
            "ranges on. Default: a run folder's training data.",
        ),
    ] = None,
    method: Annotated[
        str,
        typer.Option(
            help="How calibration chooses activation ranges: min_max, percentile or least_error."
        ),
    ] = "min_max",
    scales: conversion.Scales = None,
    target: Annotated[
        str | None,
        typer.Option(
            help="The runtime to export for: tflm, litert, litert_arm, litert_reference, onert "
            "or onert_arm. Default: the one that the model was quantised for, or else both litert "
            "and tflm for a .tflite, onert for a .circle, and tflm for a .h. A .c always has "
            "tflm's numbers."
        ),
    ] = None,
    io: conversion.Io = None,
    streaming: conversion.Streaming = False,
    hop: conversion.Hop = None,
    verify: Annotated[
        bool,
        typer.Option(
            "--verify",
            help="Run the file in the real runtime, or compile and run a .c, and fail if its "
            "outputs differ from nnjax's.",
        ),
    ] = False,
    board: Annotated[
        str | None,
        typer.Option(
            help=f"Verify a .c under QEMU, and count its instructions: on {common.BOARD_NAMES}."
        ),
    ] = None,
    firmware: Annotated[
        bool,
        typer.Option(
            "--firmware",
            help="Also write an example main.c, start-up code and a Makefile for --board beside "
            "the .c. Files that you have edited are kept.",
        ),
    ] = False,
    learn: learning.Learn = None,
    optimizer: learning.Optimizer = None,
    learning_rate: learning.LearningRate = None,
    momentum: learning.Momentum = None,
    loss: learning.Loss = None,
    inputs: common.Inputs = None,
    lengths: common.Lengths = None,
    weights: common.Weights = None,
    overwrite: common.Overwrite = False,
    trust_code: common.TrustCode = False,
    as_json: common.AsJson = False,
) -> None:
    """Export a model for a device. With --format, quantise it first."""
    from nnjax.compress.calibration import METHODS
    from nnjax.compress.integer_io import require_pcm_range
    from nnjax.compress.report import report
    from nnjax.config.data import at_most, with_normal_examples
    from nnjax.config.saved_run import (
        file_samples,
        readable_training_samples,
        threshold_data,
        training_samples,
    )
    from nnjax.data.anomalies import awaiting_threshold, with_fitted_threshold
    from nnjax.files import require_replaceable
    from nnjax.graph.streaming.model import streaming as to_step
    from nnjax.interop.tflite.exporter import DEFAULT_TARGETS
    from nnjax.interop.tflite.exporter.files import target_for

    require_choice("method", method, METHODS)
    _validate_out(out, model_path, weights)
    is_c, verify = out.suffix.lower() == ".c", verify or board is not None
    if is_c:
        _validate_c(out, target, verify, board, firmware)
    elif board is not None or firmware:
        raise NnjaxError(f"{out}: --board and --firmware are for plain C. Export a .c.")
    lessons = learning.options(learn, optimizer, learning_rate, momentum, loss)
    if lessons and (streaming or not is_c):
        raise NnjaxError(f"{out}: only plain C can learn. Export a .c, without --streaming.")
    if calibration and not (formats or verify):
        raise NnjaxError("--calibration has no use here. Add --format int8, or --verify.")
    if streaming and out.suffix.lower() in (".bin", ".gguf"):
        raise NnjaxError(
            f"{out}: such a file holds only weights. Stream to a .c, a .tflite or a .h."
        )
    # What a board learns loads only into the very model that it started from.
    beside = out.with_suffix(".quantized.safetensors") if lessons and formats else None
    for path in filter(None, [out, beside]):
        _validate_out(path, model_path, weights)
        if not overwrite:
            require_replaceable(path)
    table = conversion.parse_formats(formats, scales, streaming, hop)
    if out.suffix.lower() == ".bin" and (unfit := set(table.values()) - {"float32", "float16"}):
        raise NnjaxError(
            f"{out}: a .bin holds only floats, and not {min(unfit)}. Export to a .tflite or a "
            ".safetensors."
        )
    with common.stdout_kept_for_json(as_json):
        original = common.open_trained_model(model_path, weights, trust_code, table.values())
        if out.suffix.lower() in DEFAULT_TARGETS:
            with located(out):
                target = target_for(original, out.suffix.lower(), target)
                _require_some_effect(set(table.values()) - {"float32"}, target)
        if streaming:
            to_step(original, hop=hop)  # so that a refusal comes before calibration
        model, samples = original, None
        if calibration:
            chosen = common.parse_selection(inputs, None, lengths, calibration)
            samples = file_samples(model, calibration, chosen)
        if conversion.is_needed(model, table, scales):
            integers = conversion.calibrated_formats(table)
            if samples is None and integers:
                samples = training_samples(model, model_path, trust_code=trust_code)
                if samples is None and "int16" not in integers:
                    _require_kept_as_integers(out, integers[0], target)
                    if out.suffix.lower() == ".tflite":
                        target = target or "litert"
            options: dict[str, Any] = {
                "method": method,
                "scales": scales,
                "target": "tflm" if is_c else target,
                "io": io if io and model.task.horizon else "float",  # which decides what is rounded
            }
            if (normal := threshold_data(model, model_path)) is not None:
                model = awaiting_threshold(model)
                samples = samples and with_normal_examples(samples, model, normal)
            model = conversion.quantized(model, table, samples, **options)
            model = model if normal is None else with_fitted_threshold(model, [normal])
        if is_c and verify and samples is None:
            samples = readable_training_samples(model, model_path, trust_code=trust_code)
        if samples and io == "integer":
            require_pcm_range(model, samples)
        samples = samples and at_most(samples, _MAX_COMPARED_EXAMPLES)
        layers = report(model, original, None if model is original else samples)
        model = to_step(model, hop=hop)[0] if streaming else model
        data = verify and (samples or True)
        if is_c:
            options = {"target": target, "io": io, "verify": data, "board": board, **lessons}
            result = _write_c(model, out, firmware, **options)
            if beside and not result.get("mismatches"):
                result["quantized_model"] = _write(model, beside, None, None, False)["out"]
        else:
            result = _write(model, out, target, io, data)
        result |= _stepping(model)
    if as_json:
        result["layers"] = layers.rows
    else:
        print(layers, end="\n\n")
    common.print_result(result, as_json)
    if result.get("mismatches"):
        raise typer.Exit(1)


def _stepping(model: "Model") -> dict[str, Any]:
    """What the caller of a streaming model must know, and nothing for any other model."""
    from nnjax.graph.streaming.model import initial_state

    if not model.task.delays:
        return {}
    state = initial_state(model)
    result = {
        "hop": model.example.arrays[0].shape[1],
        "states": len(state),
        "state_bytes": sum(part.size * part.dtype.itemsize for part in state),
        "initial_state": [
            int(x) if x.is_integer() and abs(x) < 2**31 else x for x in model.task.initial_state
        ],
    }
    return result | ({"delays": list(model.task.delays)} if any(model.task.delays) else {})


def _validate_out(out: Path, model_path: Path, weights: Path | None) -> None:
    """Check that `out` has a known suffix, and is not one of the files being read."""
    from nnjax.files import EXPORT_SUFFIXES, MODEL_FILE

    with located(out):
        require_choice("kind of model file", out.suffix.lower(), EXPORT_SUFFIXES)
    source = model_path / MODEL_FILE if model_path.is_dir() else model_path
    if out.exists() and any(p and p.exists() and out.samefile(p) for p in (source, weights)):
        raise NnjaxError(f"{out}: this is the model itself. Give the export a name of its own.")


def _validate_c(
    out: Path, target: str | None, verify: bool, board: str | None, firmware: bool
) -> None:
    from nnjax.interop.c.example import require_usable_name
    from nnjax.interop.c.files import check_options

    with located(out):
        check_options(target, verify, board)
        if firmware and board is None:
            raise NnjaxError("--firmware needs a board. Add one, such as --board cortex-m4.")
        if firmware:
            require_usable_name(out)


def _require_some_effect(formats: set[str], target: str | None) -> None:
    """Reject `--format` if the file would still hold every weight in float32."""
    from nnjax.targets.runtimes import find_target

    if formats and target and all(map(find_target(target).needs_as_float32, formats)):
        raise NnjaxError(
            f"{target} does not run {min(formats)} weights, so the file would hold them in "
            "float32. Leave --format out, or for a smaller file choose an integer format."
        )


def _require_kept_as_integers(out: Path, format: str, target: str | None) -> None:
    """Reject an integer format that the target, without calibration, would store as float32."""
    from nnjax.targets.runtimes import find_target

    is_c = out.suffix.lower() == ".c"
    if target and not is_c and format not in find_target(target).limits.decoded_at_load:
        raise NnjaxError(
            f"{out}: --format {format} needs data to calibrate on, since {target} runs integer "
            "weights only with integer activations. Pass --calibration with representative "
            "inputs, or export a run folder."
        )
    warnings.warn(
        "without --calibration only the weights become integers, and the layers still compute in "
        "floats." + ("" if is_c else " LiteRT runs such a model, and tflite-micro does not."),
        stacklevel=2,
    )


def _write_c(model: "Model", out: Path, firmware: bool, **options: Any) -> dict[str, Any]:
    """Write a .c and its header, and return what to report. After a mismatch, write nothing."""
    from nnjax.files import write_c
    from nnjax.interop.c.example import example_files, write_example
    from nnjax.interop.c.files import export_c
    from nnjax.interop.tflite.exporter.verification import MismatchError

    try:
        with located(out):
            generated, verified = export_c(model, out, **options)
    except MismatchError as error:
        print(f"error: {error}", file=sys.stderr)
        return {"target": "tflm", "verified_in": error.target, "mismatches": error.count}
    write_c(out, generated.source, generated.header)
    result = {
        "out": str(out),
        "header": str(out.with_suffix(".h")),
        "target": "tflm",
        "bytes": out.stat().st_size,
        "arena_bytes": generated.arena_bytes,
        "constant_bytes": sum(layer.constant_bytes for layer in generated.layers),
    }
    if verified:
        result |= {"verified_in": verified.board, "examples": verified.calls.count}
        result |= {"tolerance": verified.tolerance, "mismatches": 0}
        result |= verified.measured._asdict() if verified.measured else {}
    result |= learning.summary(generated, verified)
    if verified and firmware:
        write_example(out.parent, example_files(verified.calls, out.name, verified.board))
        result["next"] = shlex.join(["make", "-C", str(out.parent), "run"])
    return result


def _write(
    model: "Model", out: Path, target: str | None, io: str | None, verify: Any
) -> dict[str, Any]:
    """Write the file and return what to report. After a mismatch, nothing is written."""
    from nnjax.files import export
    from nnjax.filesystem import write_atomically
    from nnjax.interop.tflite.exporter import DEFAULT_TARGETS
    from nnjax.interop.tflite.exporter.files import export_for_runtime, with_io
    from nnjax.interop.tflite.exporter.verification import MismatchError

    if out.suffix.lower() not in DEFAULT_TARGETS:
        export(with_io(model, io), out, verify=verify)
        return {"out": str(out), "bytes": out.stat().st_size}
    try:
        with located(out):
            file = export_for_runtime(model, out, target, io, verify)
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
