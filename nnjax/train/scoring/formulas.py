"""The built-in metrics, in float64 and defined as in scikit-learn.

Each gives a value for each class or column, whose mean is the metric. NaN marks one that is left
out of the mean, such as a class that is neither labelled nor predicted.
"""

from typing import Any, NamedTuple

import numpy as np

from nnjax.train.scoring.kinds import OutputKind
from nnjax.train.scoring.predictions import Predictions


class ClassCounts(NamedTuple):
    """The weight of each class's true positives, labels and predictions, and of all items."""

    hits: np.ndarray
    labelled: np.ndarray
    predicted: np.ndarray
    scored: np.ndarray

    @classmethod
    def of(cls, found: Predictions) -> "ClassCounts":
        weights, predicted = found.weights.astype(np.float64), predicted_classes(found)
        if found.kind.name == "binary":
            labels = found.labels > 0.5
            each = labels & predicted, labels, predicted, True
            return cls(*((weights * flags).sum(0) for flags in each))
        size = max(found.kind.width, found.labels.max() + 1, predicted.max() + 1)
        labelled = np.bincount(found.labels, weights, size)
        hits = np.bincount(found.labels, weights * (predicted == found.labels), size)
        by_prediction = np.bincount(predicted, weights, size)
        return cls(hits, labelled, by_prediction, weights.sum() * (labelled + by_prediction > 0))

    def ratio(self, above: np.ndarray, below: np.ndarray) -> np.ndarray:
        return np.where(self.scored > 0, _divided(above, below, 0), np.nan)


def accuracy(found: Predictions) -> np.ndarray:
    labels = found.labels > 0.5 if found.kind.name == "binary" else found.labels
    is_right = predicted_classes(found) == labels
    return np.atleast_1d(np.average(is_right, weights=found.weights.astype(np.float64)))


def precision(found: Predictions) -> np.ndarray:
    counts = ClassCounts.of(found)
    return counts.ratio(counts.hits, counts.predicted)


def recall(found: Predictions) -> np.ndarray:
    counts = ClassCounts.of(found)
    return counts.ratio(counts.hits, counts.labelled)


def f1(found: Predictions) -> np.ndarray:
    counts = ClassCounts.of(found)
    return counts.ratio(2 * counts.hits, counts.labelled + counts.predicted)


def auc(found: Predictions) -> np.ndarray:
    """The area under the ROC curve of each class against the rest."""
    kind, scores, labels, weights = found
    if kind.name == "binary":
        return np.array(list(map(_area, scores.T, labels.T > 0.5, weights.T)))
    if not kind.is_probability:
        scores = np.exp(scores.astype(np.float64) - scores.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    if scores.shape[1] == 2:  # the two areas are equal, but for the rounding of 1 - p
        return np.full(2, _area(scores[:, 1], labels == 1, weights))
    return np.array([_area(own, labels == i, weights) for i, own in enumerate(scores.T)])


def mae(found: Predictions) -> np.ndarray:
    return _column_means(np.abs(_errors(found)), found.weights)


def rmse(found: Predictions) -> np.ndarray:
    return np.sqrt(_column_means(_errors(found) ** 2, found.weights))


def r2(found: Predictions) -> np.ndarray:
    """The coefficient of determination. For constant labels it is 1 without error, and else 0."""
    weights = found.weights
    # Measuring from a real label keeps large values exact, and a constant's variance zero.
    origin = np.take_along_axis(found.labels, weights.argmax(0)[None], 0)
    offsets = found.labels.astype(np.float64) - origin
    variance = _column_means((offsets - _column_means(offsets, weights)) ** 2, weights)
    error = _column_means(_errors(found) ** 2, weights)
    return 1 - _divided(error, variance, np.sign(error))


def predicted_classes(found: Predictions) -> np.ndarray:
    """The index of each item's class; or for binary outputs, whether each is positive."""
    if found.kind.name == "binary":
        return found.outputs > _threshold(found.kind)
    return found.outputs.argmax(1) if found.outputs.ndim > 1 else found.outputs


def with_negative_class(found: Predictions) -> Predictions:
    """Rewrite a single binary output as two classes. Any other predictions stay as they are."""
    kind, outputs, labels, weights = found
    if kind.name != "binary" or kind.is_multi_label:
        return found
    scores = np.hstack([2 * _threshold(kind) - outputs, outputs])
    two = OutputKind("classes", 2, is_probability=True)  # so that they are ranked as they are
    return Predictions(two, scores, (labels[:, 0] > 0.5).astype(int), weights[:, 0])


def confusion_matrix(found: Predictions) -> np.ndarray:
    """The weight of each label (row) and prediction (column). Each of several labels has one."""
    found = with_negative_class(found)
    if found.kind.is_multi_label:
        hits, labelled, predicted, scored = ClassCounts.of(found)
        cells = scored - labelled - predicted + hits, predicted - hits, labelled - hits, hits
        counts = np.maximum(np.stack(cells, 1), 0).reshape(-1, 2, 2)
    else:
        size = len(ClassCounts.of(found).hits)
        pairs = found.labels.astype(np.int64) * size + predicted_classes(found)
        counts = np.bincount(pairs, found.weights, size * size).reshape(size, size)
    return counts.astype(np.int64) if (counts == counts.round()).all() else counts


def _threshold(kind: OutputKind) -> float:
    return 0.5 if kind.is_probability else 0.0


def _area(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a positive item outranks a negative one, where a tie counts half."""
    _, ranks = np.unique(scores, return_inverse=True)
    positive, negative = (np.bincount(ranks, weights * own) for own in (is_positive, ~is_positive))
    pairs = positive.sum() * negative.sum()
    return positive @ (negative.cumsum() - negative / 2) / pairs if pairs else np.nan


def _errors(found: Predictions) -> np.ndarray:
    return np.where(found.weights > 0, found.outputs.astype(np.float64) - found.labels, 0)


def _column_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _divided((values * weights).sum(0), weights.sum(0, dtype=np.float64), np.nan)


def _divided(above: np.ndarray, below: np.ndarray, by_zero: Any) -> np.ndarray:
    return np.where(below == 0, by_zero, above / np.where(below == 0, 1, below))
