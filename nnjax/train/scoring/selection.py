"""The `metrics` option: the metrics that it names, and the outputs that each one measures."""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from nnjax.data.dataset import Dataset
from nnjax.data.feed import Feed
from nnjax.errors import NnjaxError, listing, located, require_choice, require_function
from nnjax.nn.model import Model
from nnjax.train.metrics import is_reserved
from nnjax.train.options import MetricsLike
from nnjax.train.scoring import formulas
from nnjax.train.scoring.kinds import OutputKind, output_kinds
from nnjax.train.scoring.predictions import Gatherer, Predictions
from nnjax.train.step.objective import Objective


class Metric(NamedTuple):
    """A way to measure `Predictions`.

    Attributes:
        formula: Gives a value for each class or column, as those of `formulas` do.
        kinds: The names of the kinds of output that it suits.
        mode: Whether the `min` or the `max` is best. It is None for a user's function.
        reads_scores: Whether it needs all outputs, and not only the predicted class.
    """

    formula: Callable[[Predictions], np.ndarray]
    kinds: tuple[str, ...]
    mode: str | None
    reads_scores: bool = False

    def __call__(self, found: Predictions) -> float:
        """The mean over the classes or columns, or NaN if it is defined for none."""
        values = self.formula(found) if len(found.weights) else np.zeros(0)
        known = values[~np.isnan(values)]
        return float(known.mean()) if len(known) else math.nan


_CLASSES, _VALUES = ("classes", "binary"), ("values",)
METRICS = {
    "accuracy": Metric(formulas.accuracy, _CLASSES, "max"),
    "precision": Metric(formulas.precision, _CLASSES, "max"),
    "recall": Metric(formulas.recall, _CLASSES, "max"),
    "f1": Metric(formulas.f1, _CLASSES, "max"),
    "auc": Metric(formulas.auc, _CLASSES, "max", reads_scores=True),
    "mae": Metric(formulas.mae, _VALUES, "min", reads_scores=True),
    "rmse": Metric(formulas.rmse, _VALUES, "min", reads_scores=True),
    "r2": Metric(formulas.r2, _VALUES, "max", reads_scores=True),
}
_FOR_ONE_OUTPUT = re.compile(r"(output_\d+_)?(.*)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class MetricSet:
    """The metrics to compute, for the outputs that an objective scores.

    Attributes:
        entries: By the name that it is reported under, each metric and the index of its term.
    """

    objective: Objective
    kinds: tuple[OutputKind, ...]
    entries: Mapping[str, tuple[Metric, int]]

    @classmethod
    def of(
        cls, option: MetricsLike, objective: Objective, model: Model, *datasets: Dataset
    ) -> Self | None:
        """Check the option against the losses and the data. Return None if it names nothing."""
        is_weighted = any(dataset.examples.weights is not None for dataset in datasets)
        with located("metrics"):
            named: dict[str, Metric] = {}
            for name, given in _named(option):
                if name in named:
                    raise NnjaxError(f"two are named {name!r}. Give each a name of its own.")
                named[name] = _metric(name, given, is_weighted)
            if not named:
                return None
            expects_classes = any(metric.kinds == _CLASSES for metric in named.values())
            kinds = output_kinds(objective, model, datasets[0], expects_classes=expects_classes)
            entries: dict[str, tuple[Metric, int]] = {}
            for name, metric in named.items():
                entries |= _entries(name, metric, objective, kinds)
        return cls(objective, kinds, entries)

    def gatherer(self, model: Model, feed: Feed) -> Gatherer:
        keeps_scores = any(metric.reads_scores for metric, _ in self.entries.values())
        return Gatherer(self.objective, self.kinds, model, feed, keeps_scores=keeps_scores)

    def measure(self, predictions: Sequence[Predictions]) -> dict[str, float]:
        value_of = functools.cache(lambda metric, term: metric(predictions[term]))
        return {name: value_of(*entry) for name, entry in self.entries.items()}


def suited_metrics(kinds: Collection[OutputKind]) -> list[str]:
    """The names of the built-in metrics that suit any of these outputs."""
    return [name for name, own in METRICS.items() if any(k.name in own.kinds for k in kinds)]


def _named(option: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(option, Mapping):
        yield from option.items()
    elif isinstance(option, list | tuple):
        for one in option:
            yield from _named(one)
    elif option is not None:
        yield getattr(option, "__name__", option), option


def _metric(name: Any, given: Any, is_weighted: bool) -> Metric:
    if not callable(given):
        built_in = _split(given)[1] if isinstance(given, str) else given
        require_choice("metric", built_in, METRICS)
        if name == given:
            return METRICS[built_in]
    if not (isinstance(name, str) and name.isidentifier()) or is_reserved(name):
        raise NnjaxError(
            f"{name!r} cannot be a metric's name in the history. Name it in a dict, with letters, "
            'digits and underscores: {"my_score": function}.'
        )
    if not callable(given):
        return METRICS[built_in]
    arguments = list(inspect.signature(given).parameters)
    if arguments[:1] == ["y_true"]:
        raise NnjaxError(
            f"{name} takes the labels first, but a metric is called as f(outputs, labels). "
            "Wrap it in a function that swaps them, and turns outputs into classes if it needs to."
        )
    if is_weighted and "weights" not in arguments:
        raise NnjaxError(
            f"the data has sample weights, which {name} would ignore. "
            f"Define it as {name}(outputs, labels, weights)."
        )
    require_function(name, given, "outputs", "labels", keywords={"weights"} & {*arguments})
    formula = functools.partial(_call_users, name, given, "weights" in arguments)
    return Metric(formula, (*_CLASSES, *_VALUES, "other"), None, reads_scores=True)


def _call_users(name: str, function: Any, takes_weights: bool, found: Predictions) -> np.ndarray:
    weights = found.weights.reshape(len(found.weights), -1).max(1)
    keywords = {"weights": weights} if takes_weights else {}
    copies = jax.tree.map(np.copy, (found.outputs, found.labels))  # other metrics read them too
    value = np.asarray(function(*copies, **keywords))
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise NnjaxError(
            f"the metric {name} gave {value.dtype} of shape {value.shape}. "
            "Return one number for all the items."
        )
    return value.astype(np.float64).reshape(1)


def _entries(
    name: str, metric: Metric, objective: Objective, kinds: Sequence[OutputKind]
) -> dict[str, tuple[Metric, int]]:
    """Place a metric on the output that its name gives, or else on those that it suits."""
    prefix, terms = _split(name)[0], objective.terms
    named = [i for i, term in enumerate(terms) if prefix in (None, term.metric(""))]
    if not named:
        raise NnjaxError(f"{name} names an output that has no loss of its own. Correct the name.")
    if not (suited := [i for i in named if kinds[i].name in metric.kinds]):
        needs = "class labels" if metric.kinds == _CLASSES else "a regression"
        raise NnjaxError(
            f"{name} needs {needs}, and does not suit {listing(terms[i].name for i in named)}. "
            f"Choose from: {listing([*suited_metrics([kinds[i] for i in named]), 'a function'])}."
        )
    each = [] if prefix or metric.mode is None else suited
    return {name: (metric, suited[0])} | {terms[i].metric(name): (metric, i) for i in each}


def _split(name: str) -> tuple[str | None, str]:
    """Split `output_1_f1` into its prefix and the rest."""
    match: Any = _FOR_ONE_OUTPUT.fullmatch(name)
    return match[1], match[2]
