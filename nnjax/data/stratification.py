"""Choosing examples, or whole groups of them, so that each class keeps its proportion.

Classes and groups are numbers from 0, one for each example. A choice is a boolean for each example.
"""

import dataclasses
import functools

import numpy as np

from nnjax.nn.task import shuffled_rows

# The search for groups starts afresh this many times, if there are few enough to make that matter.
_STARTS, _FEW_GROUPS = 16, 64
# One move of the search weighs this many groups of each side.
_CANDIDATES, _MAX_MOVES = 128, 256
# Costs are rounded, so that ties are broken alike on every machine.
_DECIMALS = 6


def numbered(values: np.ndarray) -> np.ndarray:
    """Number the distinct values in the order in which they first occur."""
    distinct, first = np.unique(values, return_index=True)
    ranks = first.argsort().argsort().astype(np.min_scalar_type(len(distinct)))
    return ranks[np.searchsorted(distinct, values)]


def last_of_each(classes: np.ndarray, order: np.ndarray, fraction: float) -> np.ndarray:
    """Choose the examples of each class that come last in `order`, but never all of a class.

    Rounding goes by the largest remainders, so that the total is `fraction` of all examples.
    """
    sizes = np.bincount(classes)
    quotas = np.floor(sizes * fraction).astype(np.int64)
    remainders = np.where(quotas + 1 < sizes, sizes * fraction - quotas, -1)
    rounded_up = np.argsort(-remainders, kind="stable")
    rounded_up = rounded_up[: max(round(len(classes) * fraction) - quotas.sum(), 0)]
    quotas[rounded_up[remainders[rounded_up] > 0]] += 1
    by_class = order[np.argsort(classes[order], kind="stable")]
    runs = np.stack([sizes - quotas, quotas], 1).ravel()
    chosen = np.empty(len(classes), bool)
    chosen[by_class] = np.tile([False, True], len(sizes)).repeat(runs)
    return chosen


def whole_groups(
    groups: np.ndarray, classes: np.ndarray, fraction: float, seed: int | None, total_weight: float
) -> np.ndarray:
    """Choose whole groups with about `fraction` of each class, but never all of a class.

    Nothing is chosen only if every group has a class to itself.

    Args:
        seed: It decides between equally good choices. None prefers the last groups.
        total_weight: How much it matters to have `fraction` of all examples, where having it of
            each class has the weight 1.
    """
    search = _GroupSearch(groups, classes, fraction, total_weight)
    count = len(search.sizes)
    starts = _STARTS if count <= _FEW_GROUPS and seed is not None else 1
    seeds = [seed] if starts == 1 else np.random.default_rng(seed).integers(2**32, size=starts)
    found = (search.improved(shuffled_rows(count, own)) for own in seeds)
    return min(found, key=search.cost)[groups]


@dataclasses.dataclass(frozen=True)
class _GroupSearch:
    """A local search among sets of groups, each given as a boolean for every group."""

    groups: np.ndarray
    classes: np.ndarray
    fraction: float
    total_weight: float

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.groups)

    def cost(self, chosen: np.ndarray) -> float:
        """A chi-squared distance from the wanted counts. Choosing nothing is worst."""
        error = self._scaled(self._counts(chosen) - self.fraction * self._class_sizes)
        return round(float(error @ error), _DECIMALS) if chosen.any() else np.inf

    def improved(self, order: np.ndarray) -> np.ndarray:
        """Start from the last groups in `order`; then add, drop or swap one while that helps."""
        chosen = self._start(order)
        for _ in range(_MAX_MOVES):
            if (move := self._best_move(chosen, order[::-1])) is None:
                break
            chosen[move] ^= True
        return chosen

    @functools.cached_property
    def _class_sizes(self) -> np.ndarray:
        return np.bincount(self.classes)

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each pair of a group and a class that occurs, and its number of examples."""
        width = len(self._class_sizes)
        pairs, counts = np.unique(self.groups * np.int64(width) + self.classes, return_counts=True)
        return *np.divmod(pairs, width), counts

    def _counts(self, chosen: np.ndarray) -> np.ndarray:
        groups, classes, counts = self._table
        return np.bincount(classes, counts * chosen[groups])

    def _scaled(self, counts: np.ndarray) -> np.ndarray:
        """Counts by class as a vector, whose squared length is their cost."""
        total = counts.sum(-1, keepdims=True) * np.sqrt(self.total_weight / len(self.groups))
        return np.concatenate([counts / np.sqrt(self._class_sizes), total], -1)

    def _start(self, order: np.ndarray) -> np.ndarray:
        groups, classes, counts = self._table
        by_count = np.lexsort((counts, groups))
        main_class = classes[by_count][np.bincount(groups).cumsum() - 1]
        chosen = last_of_each(main_class, order, self.fraction)
        is_lost = self._counts(chosen) == self._class_sizes
        chosen[groups[is_lost[classes]]] = False
        return chosen

    def _best_move(self, chosen: np.ndarray, order: np.ndarray) -> list[int] | None:
        """The one or two groups that should change sides, if any."""
        leaving, joining = (order[side[order]][:_CANDIDATES] for side in (chosen, ~chosen))
        taken, given, counts = self._rows(leaving), self._rows(joining), self._counts(chosen)
        without = self._scaled(counts - taken - self.fraction * self._class_sizes)
        added = self._scaled(given)
        costs = (without**2).sum(1)[:, None] + 2 * without @ added.T + (added**2).sum(1)
        costs = costs.round(_DECIMALS)
        if chosen.sum() <= 1:
            costs[0, -1] = np.inf  # which would leave nothing chosen
        better = np.flatnonzero(costs < costs[-1, -1])
        for move in better[costs.flat[better].argsort(kind="stable")]:
            i, j = divmod(int(move), costs.shape[1])
            if (counts - taken[i] + given[j] < self._class_sizes).all():
                return [*leaving[i : i + 1], *joining[j : j + 1]]
        return None

    def _rows(self, some: np.ndarray) -> np.ndarray:
        """The counts by class of some groups, and a last row of zeros that stands for no group."""
        groups, classes, counts = self._table
        rows = np.zeros((len(some) + 1, len(self._class_sizes)))
        bounds = np.searchsorted(groups, np.stack([some, some + 1], 1).astype(np.int64))
        for row, (start, stop) in zip(rows, bounds, strict=False):
            row[classes[start:stop]] = counts[start:stop]
        return rows
