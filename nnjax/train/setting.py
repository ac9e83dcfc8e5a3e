"""A run's data and loss, checked against its model: what `fit` and `plan` both begin with."""

import dataclasses
import functools
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from nnjax.data.dataset import Dataset
from nnjax.data.feeds import Feed, feed_of
from nnjax.data.ranges import require_within_types
from nnjax.data.rounding import require_digits
from nnjax.data.splitting import choose_holdout, remembered_holdout, sorted_class_sizes
from nnjax.errors import NnjaxError, located, require_flag, require_integer
from nnjax.nn.holdout import Holdout
from nnjax.nn.model import Model, Task
from nnjax.train.budget import Planned, Planner
from nnjax.train.choosing import most_useful
from nnjax.train.labels import check_dataset, without_signed_labels
from nnjax.train.objective import LossLike, Objective, per_item_needed
from nnjax.train.placement import Placement
from nnjax.train.regression import require_reachable_labels
from nnjax.train.sizes import in_bytes
from nnjax.train.standardizing import prepared, standardized
from nnjax.train.start import Start
from nnjax.train.trainable import with_defaults


@dataclasses.dataclass(frozen=True)
class Batching:
    """How arrays are cut into steps.

    Attributes:
        is_plain: Whether validation takes a random or the last fraction, whatever the data is.
    """

    size: int
    drops_last: bool
    shuffles: bool
    seed: int
    is_plain: bool = False

    def __post_init__(self) -> None:
        require_integer("batch_size", self.size)
        require_flag("drop_last", self.drops_last)
        require_flag("shuffle", self.shuffles)
        require_integer("seed", self.seed, least=0, most=2**32 - 1)


class Setting:
    """It takes the arguments of `fit`.

    Attributes:
        feed: The training data, without what is held out.
        model: The one given, with any layer that standardising its labels takes.
        budget: In bytes.
        holdout: What the model will remember of how its data was divided.
    """

    def __init__(
        self,
        model: Model,
        data: Any,
        validation: Any,
        loss: LossLike,
        loss_weights: Sequence[float] | None,
        batching: Batching,
        budget: int | str | None,
        placement: Placement,
    ) -> None:
        self.budget, self._batching = None if budget is None else in_bytes(budget), batching
        objective = Objective.of(model, loss, loss_weights)
        self._check = functools.partial(check_dataset, objective, model)
        self._check_pass = functools.partial(without_signed_labels, objective, model)
        self._feed_of = functools.partial(
            feed_of,
            batch_size=batching.size,
            may_fill=objective.ignores_filler,
            streams=budget is not None,
            devices=placement.devices,
        )
        self._start_of = functools.partial(
            Start.of, loss=loss, loss_weights=loss_weights, seed=batching.seed, placement=placement
        )
        with placement.devices.hosts.together():
            data = Dataset.of(data, "training data") if isinstance(data, tuple) else data
            if isinstance(data, Dataset):
                self._check(data)  # before the split, while rows have the numbers that users know
                (data,) = self._check_pass([data])
                if batching.is_plain:  # a run that is under way goes on with the data that it had
                    data = dataclasses.replace(data, blurs=())
                with located(data.name):
                    require_digits(model, data.blurs, is_training_set=True)
            self._whole = data
            holdout = holdout_for(data, validation, model.task, batching)
            self.holdout = model.task.holdout
            if isinstance(data, Dataset):
                self.holdout = remembered_holdout(data.examples, holdout)
                if not batching.shuffles:
                    _warn_if_sorted(data, objective, model.task)
            self._is_divided = holdout is not None
            data, self._validation = divided(data, holdout or validation)
        self.feed = self.training_feed(data, bool if isinstance(data, Dataset) else self._check)
        self.model, self._objective = model, objective
        if not batching.is_plain:
            self.model, self._objective = prepared(model, objective, self.feed.first)

    def standardized(self) -> Model:
        """The model, with its Standardize and Destandardize layers fitted to the training part."""
        return standardized(self.model, self._objective, self.feed)

    def training_feed(self, data: Any, check: Callable[[Dataset], bool] = bool) -> Feed:
        """Arrays with as many rows as those of `feed` come in the same order."""
        batching = self._batching
        order = batching.seed if batching.shuffles else None
        return self._feed_of(
            data,
            "training data",
            shuffle_seed=order,
            check=check,
            check_pass=iter if isinstance(data, Dataset) else self._check_pass,
            drop_last=batching.drops_last,
        )

    def validation_feed(self) -> Feed | None:
        if self._validation is None:
            return None
        return self._feed_of(
            self._validation,
            "validation data",
            shuffle_seed=None,
            check=self._check,
            check_pass=iter if self._is_divided else self._check_pass,
        )

    def planned(self, model: Model, **options: Any) -> Planned:
        """`options` are those of `make_step`."""
        if options.get("micro_batches", 1) != 1 and not self._is_per_item:
            raise per_item_needed("micro-batches")
        options["trainable"] = with_defaults(options.get("trainable"), model)
        if self.budget is not None and options["trainable"] == "auto":
            options["trainable"] = most_useful(
                model,
                lambda trainable: self._planner(model, options | {"trainable": trainable}),
                self.feed.first,
                self.budget,
            )
        planner = self._planner(model, options)
        planned = planner.as_it_is() if self.budget is None else planner.within(self.budget)
        # Only now is the model standardised, and in the run's precision.
        at_hand = self._whole if isinstance(self._whole, Dataset) else self.feed.first
        with self.feed.devices.hosts.together():
            require_within_types(planned.start.model, at_hand)
            require_reachable_labels(self._objective, planned.start.model, at_hand)
        return planned

    @functools.cached_property
    def _is_per_item(self) -> bool:
        return self._check(self.feed.first)

    def _planner(self, model: Model, options: dict[str, Any]) -> Planner:
        start, splits = self._start_of(model, **options), self.budget and self._is_per_item
        return Planner(start, options["trainable"], self.feed, bool(splits))


def holdout_for(data: Any, validation: Any, task: Task, batching: Batching) -> Holdout | None:
    """How `data` is divided, if `validation` is a fraction of it or says so itself."""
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
            data.examples,
            task,
            float(validation),
            seed=batching.seed,
            shuffle=batching.shuffles,
            plain=batching.is_plain,
        )


def divided(data: Any, validation: Any) -> tuple[Any, Any]:
    """The training and validation data. `validation` is a `Holdout`, data of its own, or none."""
    if isinstance(validation, Holdout):
        training, held_out = validation.rows(data.examples.size)
        return data.take(training), data.take(held_out)
    return data, None if isinstance(validation, numbers.Real) else validation


def _warn_if_sorted(data: Dataset, objective: Objective, task: Task) -> None:
    has_classes = objective.terms[0].loss in ("cross_entropy", "binary_cross_entropy")
    if (has_classes or task.classes) and sorted_class_sizes(data.examples.labels):
        warnings.warn(
            f"{data.name}: the examples are sorted by class and shuffle is false, so training "
            "meets one class at a time, and may forget the earlier ones. Let it shuffle.",
            stacklevel=4,
        )
