"""Noticing, in a user's own loop, two classes that are named -1 and +1.

Since -1 means unlabelled, all that is scored would be +1, and a constant would be 100% right. One
batch may hold only those two by chance, so the state counts across batches.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nnjax.data.dataset import Batch
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import is_concrete
from nnjax.nn.model import Model
from nnjax.ops.losses import UNLABELLED
from nnjax.ops.masks import covers, spread
from nnjax.train.objective import Metrics, Objective, Term

# Fewer labels than this could all be of class 1 by chance.
_LABELS_TO_TELL = 32


class OnesSeen(NamedTuple):
    """The last entry of `opt_state` in a user's loop, if an output has two classes.

    For each such output, how many labels have been 1; or -1, once any label has been 0.
    """

    ones: dict[str, jax.Array]


def none_seen(objective: Objective, model: Model) -> OnesSeen:
    def has_two_classes(term: Term) -> bool:
        if term.loss != "cross_entropy" and not callable(term.loss):
            return term.loss == "binary_cross_entropy"
        outputs = jax.eval_shape(objective.example_outputs, model)
        if type(outputs) is tuple and term.output is not None:
            outputs = dict(enumerate(outputs)).get(term.output)
        return getattr(outputs, "shape", ())[1:][-1:] == (2,)

    return OnesSeen({term.name: jnp.int32(0) for term in objective.terms if has_two_classes(term)})


def watched(
    objective: Objective, seen: OnesSeen, batch: Batch, metrics: Metrics
) -> tuple[OnesSeen, Metrics]:
    """`seen` after one more batch. Compiled code cannot raise, so there `correct` becomes NaN."""
    ones, metrics = dict(seen.ones), dict(metrics)
    is_several = objective.outputs is not None and type(batch.labels) is tuple
    each = zip(objective.terms, batch.labels if is_several else [batch.labels], strict=True)
    scored = [(term, own) for term, own in each if _prefix(term) + "correct" in metrics]
    for term, own in scored:
        if term.name not in ones:
            continue
        labels, count = jax.tree.leaves(own)[0], metrics[_prefix(term) + "count"].astype(jnp.int32)
        is_other = (labels != 1) & (labels != UNLABELLED)
        if batch.mask is not None and covers(batch.mask, labels):
            is_other &= spread(batch.mask, labels)
        total = jnp.minimum(ones[term.name] + count, _LABELS_TO_TELL)
        ones[term.name] = jnp.where(is_other.any() | (ones[term.name] < 0), -1, total)
        is_signed = (ones[term.name] == _LABELS_TO_TELL) & (labels == UNLABELLED).any()
        if is_concrete(is_signed) and is_signed:
            raise signed_labels(term)
        for name in {_prefix(term) + "correct", *["correct"] * (term is scored[0][0])}:
            metrics[name] = jnp.where(is_signed, jnp.nan, metrics[name])
    return OnesSeen(ones), metrics


def signed_labels(term: Term) -> NnjaxError:
    return NnjaxError(
        f"every label is -1 or +1, but {term.name} takes -1 for unlabelled, so only one class "
        "would be scored. For two classes, give 0 and 1, as labels > 0. If -1 does mean "
        "unlabelled, add examples of class 0, or leave those with -1 out."
    )


def _prefix(term: Term) -> str:
    return "" if term.output is None else f"output_{term.output}_"
