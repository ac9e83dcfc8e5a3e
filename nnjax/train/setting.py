"""A run's data and loss, checked against its model: what `fit` and `plan` both begin with."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from nnjax.data.dataset import Dataset
from nnjax.data.feeds import Feed, feed_of
from nnjax.errors import NnjaxError, require_flag, require_integer
from nnjax.nn.model import Model
from nnjax.train.budget import Planned, Planner
from nnjax.train.choosing import most_useful
from nnjax.train.labels import check_dataset
from nnjax.train.objective import LossLike, Objective, per_item_needed
from nnjax.train.placement import Placement
from nnjax.train.sizes import in_bytes
from nnjax.train.start import Start


@dataclasses.dataclass(frozen=True)
class Batching:
    """How arrays are cut into steps."""

    size: int
    drops_last: bool
    shuffles: bool
    seed: int

    def __post_init__(self) -> None:
        require_integer("batch_size", self.size)
        require_flag("drop_last", self.drops_last)
        require_integer("seed", self.seed, least=0, most=2**32 - 1)


class Setting:
    """It takes the arguments of `fit`.

    Attributes:
        feed: The training data, without what is held out.
        budget: In bytes.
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
            data, self._validation = held_out(
                data, validation, self._check, seed=batching.seed, shuffle=batching.shuffles
            )
        self.feed = self.training_feed(data, self._check)

    def training_feed(self, data: Any, check: Callable[[Dataset], bool] = bool) -> Feed:
        """Arrays with as many rows as those of `feed` come in the same order."""
        batching = self._batching
        order = batching.seed if batching.shuffles else None
        return self._feed_of(
            data, "training data", shuffle_seed=order, check=check, drop_last=batching.drops_last
        )

    def validation_feed(self) -> Feed | None:
        if self._validation is None:
            return None
        return self._feed_of(
            self._validation, "validation data", shuffle_seed=None, check=self._check
        )

    def planned(self, model: Model, **options: Any) -> Planned:
        """`options` are those of `make_step`."""
        if options.get("micro_batches", 1) != 1 and not self._is_per_item:
            raise per_item_needed("micro-batches")
        if self.budget is not None and options.get("trainable") == "auto":
            options["trainable"] = most_useful(
                lambda trainable: self._planner(model, options | {"trainable": trainable}),
                self.feed.first,
                self.budget,
            )
        planner = self._planner(model, options)
        return planner.as_it_is() if self.budget is None else planner.within(self.budget)

    @functools.cached_property
    def _is_per_item(self) -> bool:
        return self._check(self.feed.first)

    def _planner(self, model: Model, options: dict[str, Any]) -> Planner:
        start, splits = self._start_of(model, **options), self.budget and self._is_per_item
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
