"""Sample weights: floats over an array's leading axes, that say how many times each item counts."""

from collections.abc import Sequence
from typing import Any

from nnjax.ops.masks import expand_mask


def weights_over(weights: Any, shape: Sequence[int]) -> Any:
    """Return the weights for an array whose leading axes are `shape`.

    If they are by step and the array lacks those steps, each example takes its largest weight.
    """
    if tuple(shape[: weights.ndim]) == weights.shape:
        return weights
    return weights.max(tuple(range(1, weights.ndim)))


def masked_weights(weights: Any, mask: Any) -> Any:
    """Multiply finite weights by a mask. Either may cover more leading axes than the other."""
    if mask is None:
        return weights
    longer = max(weights, mask, key=lambda array: array.ndim)
    return expand_mask(weights, longer) * expand_mask(mask, longer)
