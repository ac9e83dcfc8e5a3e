"""Scoring an autoencoder as a detector of anomalies."""

import math

import numpy as np

from nnjax.data.anomalies import anomaly_scores, are_anomalies
from nnjax.data.sources.source import Source
from nnjax.data.tables.categories import is_among
from nnjax.nn.model import Model


def detection_report(
    model: Model, source: Source, target: str | None, rows: np.ndarray | None = None
) -> dict[str, float]:
    """Count an autoencoder's anomalies and, if labels say which are real, how many it finds.

    Args:
        rows: The examples to score, if not all.
    """
    if not (model.task.anomaly_quantile and model.task.anomaly_threshold):
        return {}
    with source.locating_errors():
        scores = anomaly_scores(model, source.inputs, source.mask, target)
        labels = source.label_texts() if model.task.normal else None
    if rows is not None:
        scores, labels = scores[rows], None if labels is None else labels[rows]
    flags = are_anomalies(model, scores)
    report = {
        "examples": len(scores),
        "median_score": float(np.median(scores)),
        "anomaly_threshold": model.task.anomaly_threshold,
        "anomalies": int(flags.sum()),
    }
    if labels is None:
        return report
    is_normal = is_among(labels, model.task.normal)
    is_real = ~is_normal & (labels != "")
    normal = np.sort(scores[is_normal])
    # The chance that a real anomaly outscores a normal example, where a tie counts half
    below = sum(normal.searchsorted(scores[is_real], side).sum() for side in ("left", "right")) / 2
    return report | {
        "anomaly_precision": _ratio(flags[is_real].sum(), flags[is_real | is_normal].sum()),
        "anomaly_recall": _ratio(flags[is_real].sum(), is_real.sum()),
        "false_alarm_rate": _ratio(flags[is_normal].sum(), is_normal.sum()),
        "anomaly_auc": _ratio(below, is_real.sum() * len(normal)),
    }


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan
