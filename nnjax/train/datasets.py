"""A run's data: checked against the model and the loss, split for validation, and batched."""

import dataclasses
import functools
import numbers
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from nnjax.data.anomalies import awaiting_threshold, with_fitted_threshold
from nnjax.data.dataset import Dataset, require_within_types
from nnjax.data.feed import Feed, FeedOptions, make_feed
from nnjax.data.float_limits import require_float32_precision
from nnjax.data.splitting import (
    choose_holdout,
    remembered_holdout,
    sorted_class_sizes,
    warn_of_rare_classes,
)
from nnjax.errors import NnjaxError, located
from nnjax.nn.model import Model, positional_batch
from nnjax.nn.task import REFIT_THRESHOLD, Holdout, Task, with_lengths
from nnjax.train.checks import check_dataset, refuse_signed_labels, require_labels_in_place
from nnjax.train.classes import class_weight_tables, with_class_names
from nnjax.train.options import FitOptions
from nnjax.train.scoring.selection import MetricSet
from nnjax.train.standardize import (
    fit_standardization,
    require_reachable_labels,
    with_label_standardization,
)
from nnjax.train.step.objective import Objective
from nnjax.train.step.step import Placement

_CLASS_LOSSES = ("cross_entropy", "binary_cross_entropy")


class DataSplit(NamedTuple):
    """Training and validation data. `holdout` is set if both were cut from the same arrays."""

    training: Any
    validation: Any
    holdout: Holdout | None


def split_data(data: Any, task: Task, options: FitOptions) -> DataSplit:
    """Split the data as `options.validation` says: a fraction, a `Holdout`, other data or None.

    Examples of arrays that have no weight are then left out, so that they fill no batch.
    """
    if holdout := resolve_holdout(data, task, options):
        rows = holdout.rows(data.examples.size)
        training, held_out = (data.take(own).without_weightless() for own in rows)
        return DataSplit(training, held_out, holdout)
    data = data.without_weightless() if isinstance(data, Dataset) else data
    is_zero = isinstance(options.validation, numbers.Real)  # any other number gave a holdout
    return DataSplit(data, None if is_zero else options.validation, None)


def resolve_holdout(data: Any, task: Task, options: FitOptions) -> Holdout | None:
    """Decide which rows of `data` are held out for validation, if any are."""
    validation = options.validation
    if isinstance(validation, Holdout):
        return validation
    if not isinstance(validation, numbers.Real) or validation == 0:
        return None
    if not isinstance(data, Dataset):
        raise NnjaxError(
            "validation is a fraction, which needs arrays. With batches, give data of its own."
        )
    with located(data.name):
        return choose_holdout(
            data,
            task,
            float(validation),
            seed=options.seed,
            shuffle=options.shuffle,
            has_classes=_has_classes(options.loss),
            rules=options.data_rules,
        )


class PreparedData:
    """The checked and split data of a run, from which both `fit` and `plan` begin.

    Attributes:
        feed: The batches of the training part.
        model: The model, with an unfitted `Destandardize` layer added if its labels need one.
        holdout: The split, as the trained model will remember it.
    """

    def __init__(self, model: Model, data: Any, options: FitOptions, placement: Placement) -> None:
        self.options, self.placement = options, placement
        objective = Objective.of(model, options.loss, options.loss_weights)
        self._check = functools.partial(check_dataset, objective, model)
        self._check_pass = functools.partial(refuse_signed_labels, objective, model)
        # Those of the validation feed, from which the training feed differs in a few.
        self._feed_options = FeedOptions(
            "validation data",
            self._check,
            batch_size=options.batch_size,
            may_pad=objective.ignores_batch_padding,
            streams=options.budget_bytes is not None,
            devices=placement.devices,
            arrange=functools.partial(positional_batch, model),
        )
        with placement.devices.hosts.sharing_errors():
            if isinstance(data, tuple):
                data = Dataset.of(positional_batch(model, data), "training data")
            if isinstance(data, Dataset):
                self._check(data)  # before the split, while rows have the numbers that users know
                (data,) = self._check_pass([data])
                if options.data_rules == 1:  # a resumed run keeps the data that it began with
                    data = dataclasses.replace(data, lossy_features=())
                with located(data.name):
                    require_float32_precision(model, data.lossy_features, is_training_set=True)
            self._whole, self._split = data, split_data(data, model.task, options)
            self.holdout = model.task.holdout
            if isinstance(data, Dataset):
                self.holdout = remembered_holdout(data.examples, self._split.holdout)
                if not options.shuffle:
                    _warn_if_sorted(data, objective, model.task)
        check = bool if isinstance(data, Dataset) else self._check
        self.feed = self.training_feed(self._split.training, check)
        require_labels_in_place(objective, model, self.feed.first.examples)
        model = with_class_names(model, options.classes, objective, self.feed.first)
        if self._split.holdout and _has_classes(options.loss):
            warn_of_rare_classes(data, self._split.holdout, model.task.classes)
        if self.feed.first.examples.mask is not None:
            model = dataclasses.replace(model, task=with_lengths(model.task))
        if options.data_rules > 1:
            model, objective = with_label_standardization(model, objective, self.feed.first)
        self.model, self._objective = model, objective

    @functools.cached_property
    def has_loss_per_item(self) -> bool:
        """Whether the loss gives a value for each example or step, so that a batch can be split."""
        return self._check(self.feed.first)

    @functools.cached_property
    def class_weights(self) -> tuple[Any, ...] | None:
        """The table of each loss. Balanced weights take a pass over the training part."""
        return class_weight_tables(
            self.options.class_weight, self._objective, self.model, self.feed
        )

    def metric_set(self, validation: Feed | None) -> MetricSet | None:
        """The `metrics` option, checked against the losses and the data."""
        datasets = (feed.first for feed in (self.feed, validation) if feed)
        return MetricSet.of(self.options.metrics, self._objective, self.model, *datasets)

    def standardized_model(self) -> Model:
        """The model, with its Standardize and Destandardize layers fitted to the training part."""
        return fit_standardization(self.model, self._objective, self.feed)

    def training_feed(self, data: Any, check: Callable[[Dataset], bool] = bool) -> Feed:
        """Batch the data. Arrays with as many rows as those of `feed` come in the same order."""
        options = self._feed_options._replace(
            name="training data",
            check=check,
            check_pass=iter if isinstance(data, Dataset) else self._check_pass,
            shuffle_seed=self.options.seed if self.options.shuffle else None,
            drop_last=self.options.drop_last,
        )
        return make_feed(data, options)

    def validation_feed(self) -> Feed | None:
        if self._split.validation is None:
            return None
        check_pass = iter if self._split.holdout else self._check_pass
        return make_feed(self._split.validation, self._feed_options._replace(check_pass=check_pass))

    def with_anomaly_threshold(self, model: Model, validation: Feed | None) -> Model:
        """Fit the threshold of a trained autoencoder. Any other model stays as it is."""
        if not model.task.anomaly_quantile:
            return model
        if validation is None:  # it gives back what it has learnt too well to judge new data by
            warnings.warn(
                f"without validation data, the autoencoder has no threshold. {REFIT_THRESHOLD}",
                stacklevel=5,
            )
            return awaiting_threshold(model)
        return with_fitted_threshold(model, validation.datasets(), self.options.batch_size)

    def require_in_range(self, model: Model) -> None:
        """Check inputs and labels against the standardised model, in the run's precision."""
        at_hand = self._whole if isinstance(self._whole, Dataset) else self.feed.first
        with self.placement.devices.hosts.sharing_errors():
            require_within_types(model, at_hand)
            require_reachable_labels(self._objective, model, at_hand)


def _has_classes(loss: Any) -> bool | None:
    """Whether the first loss scores classes, or None if it is a user's own."""
    first = next(filter(None, loss), None) if isinstance(loss, list | tuple) else loss
    return first in _CLASS_LOSSES if isinstance(first, str) else None


def _warn_if_sorted(data: Dataset, objective: Objective, task: Task) -> None:
    has_classes = objective.terms[0].loss in _CLASS_LOSSES
    if (has_classes or task.classes) and sorted_class_sizes(data.examples.labels):
        warnings.warn(
            f"{data.name}: the examples are sorted by class and shuffle is false, so training "
            "meets one class at a time, and may forget the earlier ones. Let it shuffle.",
            stacklevel=5,
        )
