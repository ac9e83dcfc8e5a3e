"""`nnjax eval` and `nnjax predict`: running a trained model on data files."""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnjax.cli import common
from nnjax.cli.cluster import Coordinator, HostCount, HostIndex, joined
from nnjax.errors import NnjaxError
from nnjax.filesystem import is_run_folder

if TYPE_CHECKING:
    from nnjax.nn.model import Model

_DATA_HELP = (
    "Tables, sound or pictures: files, folders, globs or path templates. "
    "Or one .npz, .npy, IDX or .dat file."
)
_MAX_CLASSES_SHOWN = 40


def evaluate_command(
    model_path: common.ModelPath,
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[DATA]",
            help=f"{_DATA_HELP} Or a run folder, for the data that it validated on. "
            "Default: MODEL, if that is a run folder.",
        ),
    ] = None,
    inputs: common.Inputs = None,
    label: Annotated[
        str | None,
        typer.Option(
            help="The column, array, file or field that holds the labels. Default: as in training."
        ),
    ] = None,
    lengths: common.Lengths = None,
    sheet: common.Sheet = None,
    loss: Annotated[
        str | None,
        typer.Option(
            help="The name of a loss, or file.py:function. For several outputs, give one for "
            "each, separated by commas. Default: as in training."
        ),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            help="The metrics, separated by commas: accuracy, precision, recall, f1, auc, mae, "
            "rmse, r2 or file.py:function. Default: those that suit the loss."
        ),
    ] = None,
    sample_weights: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The column, array or file that holds sample weights."),
    ] = None,
    target: common.Target = None,
    weights: common.Weights = None,
    coordinator: Coordinator = None,
    hosts: HostCount = None,
    host: HostIndex = None,
    trust_code: common.TrustCode = False,
    as_json: common.AsJson = False,
) -> None:
    """Print a model's loss and metrics on labelled data, also by class."""
    from nnjax.config.data import source_for
    from nnjax.config.job import named_loss, named_metrics
    from nnjax.config.load import run_config
    from nnjax.config.saved_run import remembered_loss, validation_examples
    from nnjax.distributed.hosts import Hosts
    from nnjax.train.evaluate import evaluate_by_class
    from nnjax.train.scoring.detection import detection_report

    with joined(coordinator, hosts, host), common.stdout_kept_for_json(as_json):
        with Hosts.all().sharing_errors():
            first = data[0] if data else model_path
            run = run_config(first) if is_run_folder(first) and len(data or ()) <= 1 else None
            if not (run or data):
                raise NnjaxError(f"{model_path} is no run folder. Name DATA to score, or its run.")
            if run and (inputs or label or lengths or sheet or sample_weights):
                raise NnjaxError(f"{first}: its config says what to read. Leave out such flags.")
            model = common.open_trained_model(model_path, weights, trust_code)
            target, lengths = _as_its_runtime(model, model_path, target, lengths)
            names = loss and loss.split(",")
            chosen = named_loss(names or remembered_loss(model_path, model, trust_code=trust_code))
            asked = named_metrics([name.strip() for name in metrics.split(",")] if metrics else ())
            if run:
                source, rows = validation_examples(model, first, run, trust_code)
            else:
                more = {"weights": sample_weights, "sheet": sheet, "is_scored": True}
                selection = common.parse_selection(inputs, label, lengths, first, **more)
                source, rows = source_for(model, data or (), selection, model.task), None
            if model.precision == "float16" and not target:
                source.require_within_float16(model)
            dataset, _ = source.labelled(model, chosen if isinstance(chosen, str) else None)
        is_whole = rows is None  # the source's baselines and counts are of all its examples
        dataset = dataset if rows is None else dataset.take(rows)
        result = evaluate_by_class(model, dataset, chosen, asked, target)
        result |= source.baselines if is_whole else {}
        result |= detection_report(model, source, target, rows)
    arrays = {"inputs": ",".join(source.task.inputs)} if source.task.inputs else {}
    if not host:
        _print_scores({**result, **(source.counts if is_whole else {}), **arrays}, as_json)


def predict_command(
    model_path: common.ModelPath,
    data: Annotated[list[Path], typer.Argument(metavar="INPUT", help=_DATA_HELP)],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="Where to write: a .npy for one output, an .npz for several, or a .csv for "
            "predicted classes.",
        ),
    ],
    inputs: common.Inputs = None,
    lengths: common.Lengths = None,
    sheet: common.Sheet = None,
    target: common.Target = None,
    weights: common.Weights = None,
    overwrite: common.Overwrite = False,
    trust_code: common.TrustCode = False,
    as_json: common.AsJson = False,
) -> None:
    """Run a model on new data, and write its predictions to a file."""
    from nnjax.config.data import source_for
    from nnjax.data.predictions import write_predictions

    with common.stdout_kept_for_json(as_json):
        model = common.open_trained_model(model_path, weights, trust_code)
        target, lengths = _as_its_runtime(model, model_path, target, lengths)
        selection = common.parse_selection(inputs, None, lengths, data[0], sheet=sheet)
        source = source_for(model, data, selection, model.task)
        rows = write_predictions(model, source, out, target, overwrite)
    common.print_result({"rows": rows, **source.counts, "out": str(out)}, as_json)


def _as_its_runtime(
    model: "Model", path: Path, target: str | None, lengths: str | None
) -> tuple[str | None, str | None]:
    """The target and the lengths with which a device's file gives what it gives there."""
    if path.suffix.lower() not in (".tflite", ".circle"):
        return target, lengths
    if lengths and not model.task.lengths:
        warnings.warn(f"{path} takes no lengths, so every step counts as real.", stacklevel=2)
        lengths = None
    return target or model.export_target, lengths


def _print_scores(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:  # which has no NaN
        unknown = (k for k, v in result.items() if isinstance(v, float) and not math.isfinite(v))
        print(json.dumps({**result, **dict.fromkeys(unknown)}))
        return
    common.print_result({k: v for k, v in result.items() if not isinstance(v, list)}, as_json)
    for name in (name for name, value in result.items() if isinstance(value, list)):
        if name.endswith("by_class"):
            prefix = name.removesuffix("by_class")
            for table in _class_tables(prefix, result[name], result.get(f"{prefix}confusion")):
                print(f"\n{table}")


def _class_tables(prefix: str, rows: list[dict[str, Any]], matrix: Any) -> Iterator[str]:
    """Format the metrics by class, and the confusion matrix if it is one small table."""
    from nnjax.display import DisplayTable

    def cell(value: Any) -> Any:
        return f"{value:.4f}" if isinstance(value, float) else value

    heading = {"class": f"{prefix}class"}
    shown = [{heading.get(name, name): cell(own) for name, own in row.items()} for row in rows]
    yield DisplayTable(shown, words=1).as_text()
    if not matrix or len(matrix) > _MAX_CLASSES_SHOWN or isinstance(matrix[0][0], list):
        return
    counts = [
        {"": i, "label": row["class"]} | {str(j): cell(count) for j, count in enumerate(own)}
        for i, (row, own) in enumerate(zip(rows, matrix, strict=True))
    ]
    note = "confusion matrix: a row for each label, and a column for each prediction"
    yield DisplayTable(counts, words=2, notes=[note]).as_text()
