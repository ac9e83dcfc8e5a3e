"""Reading the settings and metrics of run folders, without JAX and without running their code."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from nnjax.config.load import flatten, resolved
from nnjax.config.parse import parse_file
from nnjax.config.schema import PRUNING_FRACTION, Config, validate_config
from nnjax.errors import NnjaxError, located, require_choice
from nnjax.filesystem import CONFIG_FILE, METRICS_FILE, MODEL_FILE, is_run_folder, read_text

Row = Mapping[str, float]

# The keys that decide which examples a run is validated on. The label is among them, since a
# split keeps the proportions of its classes.
_SPLIT_KEYS = re.compile(
    r"data\.(train\.)?(validation|path|sheet|header|label|weights|autoencoder|normal"
    r"|window|stride|horizon|group|hold_out)\b.*"
)


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What a run folder records.

    Attributes:
        metrics: Those of the epoch whose model the run keeps, with `last_epoch` if it is the best.
    """

    folder: Path
    config: Config
    metrics: Row
    is_finished: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        with located(folder / CONFIG_FILE):
            settings = parse_file(folder / CONFIG_FILE)
            if isinstance(model := settings.get("model"), dict) and "ini" in model:
                settings.setdefault("optimizer", None)
            try:
                config = validate_config(settings)
            except NnjaxError as error:
                raise NnjaxError(f"{error} If a newer nnjax wrote this run, upgrade.") from None
        with located(folder / METRICS_FILE):
            history = _read_history(folder / METRICS_FILE)
        return cls(folder, config, _kept_row(history, config), (folder / MODEL_FILE).is_file())


def read_runs(folders: Sequence[Path]) -> list[RunResult]:
    """Read each run folder, and the runs directly inside each folder, as a sweep leaves them."""
    found: dict[Path, Path] = {}
    for folder in folders:
        inside = sorted(folder.iterdir(), key=_by_numbers) if folder.is_dir() else []
        if not (runs := list(filter(is_run_folder, [folder, *inside]))):
            raise NnjaxError(
                f"{folder}: {'no run is here' if folder.exists() else 'no such folder'}. Give the "
                f"--out of `nnjax train`, where a run has a {CONFIG_FILE} and a {METRICS_FILE}."
            )
        found |= {run.resolve(): run for run in runs}
    return [RunResult.read(folder) for folder in found.values()]


def differing_settings(runs: Sequence[RunResult]) -> list[dict[str, Any]]:
    """Each run's values for the keys of `--set` in which any two differ. None stands for unset."""
    settings = [resolved(run.config) for run in runs]
    layers = [own["model"].get("layers") for own in settings]
    if len({_layer_types(own) for own in layers}) == 1:
        flat = [dict(flatten(own)) for own in settings]
    else:  # different networks cannot be compared layer by layer
        others = ({**own, "model": {**own["model"], "layers": None}} for own in settings)
        flat = [
            dict(flatten(rest)) | {"model.layers": own}
            for rest, own in zip(others, layers, strict=True)
        ]
    keys = dict.fromkeys(key for own in flat for key in own)
    differing = [key for key in keys if any(own.get(key) != flat[0].get(key) for own in flat)]
    return [{key: own.get(key) for key in differing} for own in flat]


def share_validation(runs: Sequence[RunResult]) -> bool:
    """Whether the configs of all validated runs hold out the same examples."""

    def split(config: Config) -> str:
        data = config.data
        keys = {key: own for key, own in flatten(resolved(config)) if _SPLIT_KEYS.fullmatch(key)}
        if data.hold_out:
            return str(keys)
        if not isinstance(data.validation, float):
            return str(keys | {"data.train.path": None})
        seed = config.seed if data.shuffle else None
        is_stratified = not {"mse", "mae"}.intersection(config.train.losses[:1])
        return str((keys, seed if data.split_seed is None else data.split_seed, is_stratified))

    configs = (run.config for run in runs)
    return len({split(own) for own in configs if own.data.validation or own.data.hold_out}) <= 1


def best_first(runs: Sequence[RunResult], metric: str) -> list[RunResult]:
    """Sort runs by a metric. Those that lack it come last."""
    require_choice("metric", metric, dict.fromkeys(name for run in runs for name in run.metrics))
    modes = (run.config.train.monitor_mode for run in runs if run.config.train.monitor == metric)
    mode = next(filter(None, modes), None)
    return sorted(runs, key=lambda run: _cost(run.metrics, metric, mode))


def _by_numbers(path: Path) -> list[Any]:
    """A key that sorts `batch_size=8` before `batch_size=16`."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", path.name)
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def _layer_types(layers: Sequence[Any] | None) -> str:
    return str([own.get("type") if isinstance(own, dict) else own for own in layers or ()])


def _read_history(path: Path) -> list[Row]:
    lines, history = read_text(path).split("\n"), list[Row]()
    for number, line in enumerate(lines, 1):
        row = None
        with contextlib.suppress(ValueError, RecursionError):
            row = json.loads(line)
        is_row = isinstance(row, dict) and {"epoch", "step"} <= row.keys()
        if row and is_row and all(isinstance(value, int | float) for value in row.values()):
            history.append({name: value for name, value in row.items() if abs(value) < math.inf})
        elif line.strip() and number < len(lines):  # a live run may be writing the last line
            raise NnjaxError(f"line {number} is not an epoch's metrics. Restore or remove it.")
    return history


def _kept_row(history: Sequence[Row], config: Config) -> Row:
    """The last epoch's metrics or, with `keep_best`, the best one's."""
    train, pruning = config.train, config.prune
    if not (history and train.keep_best):
        return history[-1] if history else {}
    first_step = train.monitor_from
    if pruning and pruning.when == "during":
        end = pruning.end or round(PRUNING_FRACTION * history[0]["step"] * train.epochs)
        first_step = max(first_step, end)
    watched = [row for row in history if row["step"] >= first_step and train.monitor in row]
    if not watched:
        return history[-1]
    best = min(watched, key=lambda row: _cost(row, train.monitor, train.monitor_mode))
    return {**best, "last_epoch": len(history)}


def _cost(row: Row, metric: str, mode: str | None) -> float:
    """A metric, signed so that lower is better. Without a `mode`, only errors are best low."""
    if metric not in row:
        return math.inf
    is_error = re.search(r"(^|_)(loss|penalty|mae|mse|rmse|error)$", metric)
    return row[metric] if mode == "min" or (is_error and not mode) else -row[metric]
