"""The report of `nnjax eval`: the metrics of each class, and the confusion matrix."""

import math
from collections.abc import Sequence
from typing import Any

from nnjax.data.dataset import Dataset
from nnjax.nn.model import Model
from nnjax.nn.task import Task
from nnjax.train.metrics import as_count
from nnjax.train.scoring import formulas
from nnjax.train.scoring.kinds import output_kinds
from nnjax.train.scoring.predictions import Predictions
from nnjax.train.scoring.selection import METRICS, MetricSet, suited_metrics
from nnjax.train.step.objective import Objective

# Beyond this many outputs, a metric that holds them all in memory has to be asked for.
_MAX_KEPT_OUTPUTS = 2**24
_MAX_CLASSES_IN_MATRIX = 1024


def default_metrics(objective: Objective, model: Model, dataset: Dataset) -> list[str]:
    """The built-in metrics that suit the outputs, and take little memory."""
    kinds = output_kinds(objective, model, dataset, expects_classes=False)
    are_few = dataset.examples.size * sum(kind.size for kind in kinds) <= _MAX_KEPT_OUTPUTS
    return [name for name in suited_metrics(kinds) if are_few or not METRICS[name].reads_scores]


def class_reports(
    metrics: MetricSet, predictions: Sequence[Predictions], task: Task
) -> dict[str, Any]:
    """Give `by_class` and `confusion` as JSON values. After the first, an output has its prefix."""
    reports: dict[str, Any] = {}
    for term, found in zip(metrics.objective.terms, predictions, strict=True):
        if not (found.kind.has_classes and len(found.weights)):
            continue
        prefix, known = (term.metric(""), Task()) if reports else ("", task)
        with_auc = any(name in metrics.entries for name in ("auc", term.metric("auc")))
        reports[f"{prefix}by_class"] = _rows(formulas.with_negative_class(found), known, with_auc)
        if found.kind.width <= _MAX_CLASSES_IN_MATRIX:
            reports[f"{prefix}confusion"] = formulas.confusion_matrix(found).tolist()
    return reports


def _rows(found: Predictions, task: Task, with_auc: bool) -> list[dict[str, Any]]:
    counts = formulas.ClassCounts.of(found).labelled
    names = task.classes or (task.label if len(task.label) == len(counts) else ())
    chosen = ["precision", "recall", "f1", *["auc"] * with_auc]
    columns = {name: METRICS[name].formula(found).tolist() for name in chosen}
    return [
        {"class": names[i] if i < len(names) else str(i), "count": as_count(count)}
        | {name: None if math.isnan(own[i]) else own[i] for name, own in columns.items()}
        for i, count in enumerate(counts)
    ]
