"""A run's data and loss, checked against its model: what `fit` and `plan` both begin with."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, Self

from nnjax.data.dataset import Dataset
from nnjax.data.feeds import Feed, feed_of
from nnjax.errors import NnjaxError
from nnjax.nn.model import Model
from nnjax.train.budget import Planned, Planner
from nnjax.train.choosing import most_useful
from nnjax.train.labels import check_dataset
from nnjax.train.objective import LossLike, Objective, per_item_needed
from nnjax.train.placement import Placement
from nnjax.train.start import Start


@dataclasses.dataclass(frozen=True)
class Setting:
    """The training data as a feed, and how to make more of its kind.

    Attributes:
        feed_for: `feed_of`, for other data that is to be treated alike.
        feed_of: A feed of other arrays, in the order of the training data's.
        check: Refuses bad data, and says whether the loss scores item by item.
    """

    feed: Feed
    validation: Any
    feed_for: Callable[..., Feed]
    feed_of: Callable[[Dataset], Feed]
    start_of: Callable[..., Start]
    check: Callable[[Dataset], bool]
    budget: int | None

    @classmethod
    def of(
        cls,
        model: Model,
        data: Any,
        validation: Any,
        loss: LossLike,
        loss_weights: Any,
        batch_size: int,
        drop_last: bool,
        shuffle: bool,
        seed: int,
        budget: int | None,
        placement: Placement,
    ) -> Self:
        objective = Objective.of(model, loss, loss_weights)
        check, may_fill = (
            functools.partial(check_dataset, objective, model),
            objective.ignores_filler,
        )
        feed_for = functools.partial(
            feed_of,
            check=check,
            may_fill=may_fill,
            streams=budget is not None,
            devices=placement.devices,
        )
        with placement.devices.hosts.together():
            data, validation = held_out(data, validation, check, seed=seed, shuffle=shuffle)

        def in_order(data: Any, check: Callable[[Dataset], bool] = bool) -> Feed:
            order = seed if shuffle else None
            return feed_for(
                data, "training data", batch_size, order, check=check, drop_last=drop_last
            )

        feed = in_order(data, check)
        start_of = functools.partial(
            Start.of, loss=loss, loss_weights=loss_weights, seed=seed, placement=placement
        )
        return cls(feed, validation, feed_for, in_order, start_of, check, budget)

    def planned(self, model: Model, **options: Any) -> Planned:
        """`options` are those of `make_step`."""
        if options.get("micro_batches", 1) != 1 and not self.check(self.feed.first):
            raise per_item_needed("micro-batches")
        if self.budget is not None and options.get("trainable") == "auto":
            options["trainable"] = most_useful(
                lambda trainable: self._planner(model, options | {"trainable": trainable}),
                self.feed.first,
                self.budget,
            )
        planner = self._planner(model, options)
        return planner.as_it_is() if self.budget is None else planner.within(self.budget)

    def _planner(self, model: Model, options: dict[str, Any]) -> Planner:
        start, splits = self.start_of(model, **options), self.budget and self.check(self.feed.first)
        return Planner(start, options.get("trainable", "all"), self.feed, bool(splits))


def held_out(
    data: Any, validation: Any, check: Callable[[Dataset], bool], *, seed: int, shuffle: bool
) -> tuple[Any, Any]:
    if not isinstance(validation, numbers.Real):
        return data, validation
    if validation == 0:
        return data, None
    if not isinstance(data, Dataset | tuple):
        raise NnjaxError(
            "validation is a fraction, which needs arrays. With batches, give data of its own."
        )
    dataset = data if isinstance(data, Dataset) else Dataset.of(data, "training data")
    check(dataset)  # before the split, while rows have the numbers that the user knows
    return dataset.split(float(validation), seed=seed, shuffle=shuffle)
