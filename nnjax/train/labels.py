"""Checking data against a model and a loss, before any of it reaches the device."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Batch, Dataset, refuse_where, require_finite, resized
from nnjax.data.mapped import check_in_pieces, pieces
from nnjax.errors import NnjaxError, located
from nnjax.nn.layer import Context, Params, State
from nnjax.nn.model import Model, forward_with_masks, output_masks
from nnjax.nn.structure import checks_values, require_input_values
from nnjax.ops.losses import UNLABELLED, class_indices, like_class_indices
from nnjax.ops.masks import Masks, common_mask, covers, spread
from nnjax.train.logits import require_traced_logits
from nnjax.train.objective import Objective, Term, per_item_needed
from nnjax.train.signed_labels import signed_labels


def check_dataset(objective: Objective, model: Model, dataset: Dataset) -> bool:
    """Refuse data that does not fit. Returns whether the loss scores item by item."""

    def check_labels(labels: Any, mask: Any) -> None:
        masks = output_masks(objective.network, examples.inputs, mask)
        for part, loss in zip(objective.compared(outputs, masks, labels), losses, strict=True):
            with contextlib.nullcontext() if objective.outputs is None else located(part[0].name):
                _check_labels(*part, loss.shape)

    examples = dataset.examples
    with located(dataset.name):
        model.example.require_like(examples.inputs)
        if checks_values(model.network):
            check = functools.partial(require_input_values, model.network)
            check_in_pieces(check, examples.inputs, examples.mask)
        traced = _shapes.trace(objective, model.params, model.state, _few(examples))
        outputs, losses = traced.out_info
        require_traced_logits(objective, traced.jaxpr, outputs)
        check_in_pieces(check_labels, examples.labels, examples.mask)
    return all(loss.ndim > 0 for loss in losses)


def without_signed_labels(
    objective: Objective, model: Model, datasets: Iterable[Dataset]
) -> Iterator[Dataset]:
    """Pass on the parts of a data set, and at its end refuse two classes named -1 and +1.

    Since -1 means unlabelled, all that is scored would be +1, and a constant would be 100% right.
    One part alone may hold only those two by chance.
    """
    seen: dict[Term, set[int]] = {term: set() for term in objective.terms}
    for dataset in datasets:
        yield dataset
        if all(0 in values for values in seen.values()):
            continue
        examples = dataset.examples
        outputs, _ = _shapes.eval_shape(objective, model.params, model.state, _few(examples))
        for _, (labels, mask) in pieces((examples.labels, examples.mask)):
            masks = output_masks(objective.network, examples.inputs, mask)
            for term, *parts in objective.compared(outputs, masks, labels):
                seen[term] |= _signs(term, *parts)
    for term in (term for term, values in seen.items() if values == {-1, 1}):
        with located(dataset.name.partition(", batch ")[0]):
            raise signed_labels(term)


def _signs(term: Term, outputs: Any, labels: Any, masks: Masks) -> set[int]:
    """Which of -1 and 1 are among the labels of a choice between two classes; 0 for all else."""
    if callable(term.loss) and (place := class_indices(outputs, _few(labels))) is not None:
        classes = like_class_indices(outputs, _few(labels))[place]
        labels = jax.tree.leaves(labels)[place]
    elif term.loss == "cross_entropy":
        classes = outputs.shape[-1]
    else:
        classes = 2 * (term.loss == "binary_cross_entropy")
    if classes != 2:
        return {0}
    values, mask = np.asarray(labels), common_mask(masks)
    if mask is not None and covers(mask, values):
        values = values[np.broadcast_to(spread(mask, values), values.shape)]
    found = {-1: values == -1, 1: values == 1, 0: (values != -1) & (values != 1)}
    return {sign for sign, where in found.items() if where.any()}


def _check_labels(
    term: Term, outputs: Any, labels: Any, masks: Masks, loss_shape: tuple[int, ...]
) -> None:
    mask = common_mask(masks)
    require_finite("labels", labels, mask)
    if term.chooses_a_step(outputs, mask):
        labels = np.where(mask, labels, 0) if labels.shape == mask.shape else labels
        mask = mask.any(-1)
    if term.loss == "binary_cross_entropy":
        _check_probabilities(np.asarray(labels), mask)
    elif term.loss == "cross_entropy" and labels.shape[1:] == outputs.shape[1:]:
        _check_distributions(np.asarray(labels), mask)
    elif term.loss == "cross_entropy":
        _check_indices(np.asarray(labels), mask, outputs.shape[-1])
    elif callable(term.loss):
        _check_own_labels(outputs, labels, mask, loss_shape)


def _check_own_labels(outputs: Any, labels: Any, mask: Any, loss_shape: tuple[int, ...]) -> None:
    """Those of a user's loss, which may be several arrays."""
    arrays, chosen = jax.tree.leaves(labels), class_indices(outputs, _few(labels))
    for place, classes in like_class_indices(outputs, _few(labels)).items():
        own = np.asarray(arrays[place])
        unlabelled = own == UNLABELLED
        if place != chosen:
            advice = (
                "With several arrays of labels, it is unclear what that leaves out. If it means "
                "unlabelled, make this the first array of integers or, for several outputs, give "
                "a list with a loss for each. If it is a value, give the array as floats."
            )
            refuse_where(unlabelled, f"labels[{place}]", own, mask, advice)
        elif (place == 0 and hasattr(outputs, "shape")) or unlabelled.any():
            with located("integer labels are class indices (others must be floats)"):
                _check_indices(own, mask, classes)
            is_per_item = loss_shape and loss_shape[1 : own.ndim] == own.shape[1:]
            if unlabelled.any() and not is_per_item:
                raise per_item_needed("the label -1")


def _few(tree: Any) -> Any:
    """The shapes of a small batch, so that batches of any size share one trace."""
    return resized(tree, 2)


@functools.partial(jax.jit, static_argnums=0)
def _shapes(
    objective: Objective, params: Params, state: State, batch: Batch
) -> tuple[Any, list[jax.Array]]:
    objective(params, state, batch)
    ctx = Context(mask=batch.mask, precision=objective.precision)
    outputs, _, masks = forward_with_masks(objective.network, params, state, batch.inputs, ctx)
    compared = objective.compared(outputs, masks, batch.labels)
    return outputs, [term.score(own, labels).loss for term, own, labels, _ in compared]


def _check_indices(labels: np.ndarray, mask: Any, classes: int) -> None:
    values = labels.astype(np.float32)
    advice = (
        f"The model has {classes} outputs, so a label is a whole number from 0 to {classes - 1}, "
        "or -1 for none. Mend the label, or give the last layer more units."
    )
    wrong = (values < UNLABELLED) | (values >= classes) | (values != np.round(values))
    refuse_where(wrong, "labels", labels, mask, advice)


def _check_probabilities(labels: np.ndarray, mask: Any) -> None:
    wrong = ((labels < 0) | (labels > 1)) & (labels != UNLABELLED)
    refuse_where(wrong, "labels", labels, mask, "A label here lies from 0 to 1, or is -1 for none.")


def _check_distributions(labels: np.ndarray, mask: Any) -> None:
    values = labels.astype(np.float32)
    labelled = (values != UNLABELLED).any(-1)
    advice = "One-hot or soft labels are probabilities that sum to 1; a row of -1 means none."
    refuse_where((values < 0) & labelled[..., None], "labels", labels, mask, advice)
    with np.errstate(invalid="ignore"):
        sums = values.sum(-1)
    refuse_where((np.abs(sums - 1) > 0.02) & labelled, "the sum of labels", sums, mask, advice)


def nothing_labelled(name: str) -> NnjaxError:
    return NnjaxError(f"{name}: every label is -1 or lies in the padding. Label at least one.")
