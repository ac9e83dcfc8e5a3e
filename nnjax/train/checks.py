"""Checking data, a model and a loss against each other before training or scoring.

Labels are checked on the host. To notice that a user's own code gives probabilities to a loss that
takes logits, the last operations of the network's jaxpr are read.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import Batch, Dataset, real_weights, refuse_where, require_finite, resized
from nnjax.data.mapped import check_in_chunks, iter_chunks, take
from nnjax.errors import NnjaxError, located
from nnjax.graph.ir import flatten
from nnjax.jax_internals import Literal, jaxprs_in_params
from nnjax.jit_cache import jit_cache
from nnjax.nn.layer import Context, Layer, Params, State
from nnjax.nn.layers.augmentation import Displacement
from nnjax.nn.model import Model, forward, output_masks
from nnjax.nn.traversal import checks_values, require_input_values, unwrapped_layers
from nnjax.ops.losses import UNLABELLED, class_indices, like_class_indices
from nnjax.ops.masks import Masks, common_mask, covers, expand_mask
from nnjax.train.step.objective import LossTerm, Objective, per_item_loss_error, signed_labels_error

Paired = list[tuple[LossTerm, Any, Any, Any]]

_CALLS = ("jit", "checkpoint", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")
_PROBABILITIES = ("softmax", "logistic")
_LINEAR = ("add", "dot_general", "conv_general_dilated")
# Operations that only rearrange, select or convert the values of their last operand.
_MOVES = (
    *("convert_element_type", "select_n"),
    *("broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"),
    *("reduce_max", "reduce_min"),
)


def check_dataset(objective: Objective, model: Model, dataset: Dataset) -> bool:
    """Refuse data that does not fit, and return whether the loss has a value for each item."""

    def check_labels(labels: Any, mask: Any) -> None:
        masks = output_masks(objective.network, examples.inputs, mask)
        compared = objective.pair_with_labels(outputs, masks, labels)
        for part, loss in zip(compared, losses, strict=True):
            with contextlib.nullcontext() if objective.outputs is None else located(part[0].name):
                _check_labels(*part, loss.shape)

    examples = dataset.examples
    with located(dataset.name):
        model.example.require_like(examples.inputs)
        if checks_values(model.network):
            check = functools.partial(require_input_values, model.network)
            check_in_chunks(check, examples.inputs, examples.mask)
        traced = _trace_scoring(objective, model, examples)
        outputs, losses = traced.out_info
        _require_traced_logits(objective, traced.jaxpr, outputs)
        check_in_chunks(check_labels, examples.labels, examples.mask)
    return all(loss.ndim > 0 for loss in losses)


def refuse_signed_labels(
    objective: Objective, model: Model, datasets: Iterable[Dataset]
) -> Iterator[Dataset]:
    """Yield the parts of a data set, and raise at its end if its two classes are -1 and +1.

    Since -1 means unlabelled, all that is scored would be +1, and a constant would be 100% right.
    One part alone may hold only those two by chance.
    """
    seen: dict[LossTerm, set[int]] = {term: set() for term in objective.terms}
    for dataset in datasets:
        yield dataset
        if all(0 in values for values in seen.values()):
            continue
        examples = dataset.examples
        outputs, _ = _trace_scoring(objective, model, examples).out_info
        for _, (labels, mask) in iter_chunks((examples.labels, examples.mask)):
            masks = output_masks(objective.network, examples.inputs, mask)
            for term, *parts in objective.pair_with_labels(outputs, masks, labels):
                seen[term] |= _signs(term, *parts)
    for term in (term for term, values in seen.items() if values == {-1, 1}):
        with located(dataset.name.partition(", batch ")[0]):
            raise signed_labels_error(term)


def require_labels_in_place(objective: Objective, model: Model, examples: Batch) -> None:
    """Refuse an augmentation that would move values away from the labels of their positions."""
    if not any(isinstance(own, Displacement) for own in unwrapped_layers(model.network).values()):
        return
    labelled_axes = {
        axis
        for _, outputs, labels, mask in paired_shapes(objective, model, examples)
        for y, wanted in zip(jax.tree.leaves(outputs), jax.tree.leaves(labels), strict=False)
        for axis in range(1, max(y.ndim - 1, np.ndim(mask)))
        if y.shape[axis] > 1 and wanted.shape[: axis + 1] == y.shape[: axis + 1]
    }
    for op in flatten(model):
        if not isinstance(op.layer, Displacement):
            continue
        axes = list(range(op.inputs[0].ndim))
        for time in op.time_axes:
            del axes[time]
        if labelled_axes & {axes[axis] for axis in op.layer.moved_axes(op.step_inputs[0])}:
            raise NnjaxError(
                f"{op.name} moves its input's values, but there is a label for each position, and "
                "those would stay behind. Remove it; gain, noise and masks move nothing."
            )


def no_labels_error(name: str) -> NnjaxError:
    return NnjaxError(
        f"{name}: every label is -1, lies in the padding or has no weight. Label at least one."
    )


def require_logits(objective: Objective, model: Model) -> None:
    """Raise if the network ends in probabilities where a loss takes logits."""
    if any(isinstance(term.loss, str) and term.built_in.activation for term in objective.terms):
        traced = jax.make_jaxpr(objective.example_outputs, return_shape=True)(model)
        _require_traced_logits(objective, *traced)


def ends_linearly(model: Model, output: int | None) -> bool:
    """Whether the last operation of an output is that of a dense layer or a convolution."""
    return _last_operation_of(model, output) in _LINEAR


def ends_in_probabilities(model: Model, output: int | None) -> bool:
    """Whether code of the user's own ends an output in a softmax or a sigmoid."""
    return _last_operation_of(model, output) in _PROBABILITIES


def paired_shapes(
    objective: Objective, model: Model, examples: Batch, rows: slice = slice(8)
) -> Paired:
    """Each term with the shape of its outputs, and its labels and mask, for some examples."""
    labels, mask = take((examples.labels, examples.mask), rows)
    inputs = resized(examples.inputs, len(jax.tree.leaves(labels)[0]))
    network = objective.network
    outputs = _outputs(network).eval_shape(network, model.params, model.state, inputs)
    masks = output_masks(network, inputs, mask)
    compared = objective.pair_with_labels(outputs, masks, labels)
    return [(term, y, wanted, common_mask(own)) for term, y, wanted, own in compared]


def iter_paired(
    objective: Objective, model: Model, dataset: Dataset
) -> Iterator[tuple[Paired, Any]]:
    """Yield `paired_shapes` for all examples, a chunk at a time, each with its weights or None."""
    examples = dataset.examples
    for _, (labels, mask, weights) in iter_chunks(
        (examples.labels, examples.mask, examples.weights)
    ):
        chunk = examples._replace(labels=labels, mask=mask)
        yield paired_shapes(objective, model, chunk, slice(None)), real_weights(weights, mask)


@jit_cache(static_argnums=0)
def _outputs(network: Layer, params: Params, state: State, inputs: Any) -> Any:
    return forward(network, params, state, inputs, Context())[0]


def _last_operation_of(model: Model, output: int | None) -> Any:
    def of(model: Model) -> Any:
        inputs = model.example.zeros()
        outputs, _ = forward(model.network, model.params, model.state, inputs, Context())
        return outputs if output is None else outputs[output]

    jaxpr = jax.make_jaxpr(of)(model).jaxpr
    return _last_operation(jaxpr, jaxpr.outvars[0])


def _signs(term: LossTerm, outputs: Any, labels: Any, masks: Masks) -> set[int]:
    """Find which of -1 and 1 occur as labels of a two-class loss. 0 stands for anything else."""
    if callable(term.loss) and (place := class_indices(outputs, _two_rows(labels))) is not None:
        classes = like_class_indices(outputs, _two_rows(labels))[place]
        labels = jax.tree.leaves(labels)[place]
    elif term.loss == "cross_entropy":
        classes = outputs.shape[-1]
    else:
        classes = 2 * (term.loss == "binary_cross_entropy")
    if classes != 2:
        return {0}
    values, mask = np.asarray(labels), common_mask(masks)
    if mask is not None and covers(mask, values):
        values = values[np.broadcast_to(expand_mask(mask, values), values.shape)]
    found = {-1: values == -1, 1: values == 1, 0: (values != -1) & (values != 1)}
    return {sign for sign, where in found.items() if where.any()}


def _check_labels(
    term: LossTerm, outputs: Any, labels: Any, masks: Masks, loss_shape: tuple[int, ...]
) -> None:
    mask = common_mask(masks)
    require_finite("labels", labels, mask)
    if term.chooses_a_step(outputs, mask):
        labels = np.where(mask, labels, 0) if labels.shape == mask.shape else labels
        mask = mask.any(-1)
    if term.loss == "binary_cross_entropy":
        values, advice = np.asarray(labels), "A label here lies from 0 to 1, or is -1 for none."
        wrong = ((values < 0) | (values > 1)) & (values != UNLABELLED)
        refuse_where(wrong, "labels", values, mask, advice)
    elif term.loss == "cross_entropy" and labels.shape[1:] == outputs.shape[1:]:
        _check_distributions(np.asarray(labels), mask)
    elif term.loss == "cross_entropy":
        _check_indices(np.asarray(labels), mask, outputs.shape[-1])
    elif callable(term.loss):
        _check_own_labels(outputs, labels, mask, loss_shape)


def _check_own_labels(outputs: Any, labels: Any, mask: Any, loss_shape: tuple[int, ...]) -> None:
    """Check the labels of a user's loss function, which may be several arrays."""
    arrays, chosen = jax.tree.leaves(labels), class_indices(outputs, _two_rows(labels))
    for place, classes in like_class_indices(outputs, _two_rows(labels)).items():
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
                raise per_item_loss_error("the label -1")


def _two_rows(tree: Any) -> Any:
    """The shapes of a small batch, so that batches of any size share one trace."""
    return resized(tree, 2)


def _trace_scoring(objective: Objective, model: Model, examples: Batch) -> Any:
    shapes = _shapes(jax.tree.structure(objective))
    return shapes.trace(objective, model.params, model.state, _two_rows(examples))


@jit_cache()
def _shapes(
    objective: Objective, params: Params, state: State, batch: Batch
) -> tuple[Any, list[jax.Array]]:
    outputs, state, masks = objective.forward(params, state, batch)
    objective.metrics(outputs, masks, batch, state)
    compared = objective.pair_with_labels(outputs, masks, batch.labels)
    return outputs, [term.score(own, labels).loss for term, own, labels, _ in compared]


def _check_indices(labels: np.ndarray, mask: Any, classes: int) -> None:
    values = labels.astype(np.float32)
    advice = (
        f"The model has {classes} outputs, so a label is a whole number from 0 to {classes - 1}, "
        "or -1 for none. Fix the label, or give the last layer more units."
    )
    wrong = (values < UNLABELLED) | (values >= classes) | (values != np.round(values))
    refuse_where(wrong, "labels", labels, mask, advice)


def _check_distributions(labels: np.ndarray, mask: Any) -> None:
    values = labels.astype(np.float32)
    labelled = (values != UNLABELLED).any(-1)
    advice = "One-hot or soft labels are probabilities that sum to 1; a row of -1 means none."
    refuse_where((values < 0) & labelled[..., None], "labels", labels, mask, advice)
    with np.errstate(invalid="ignore"):
        sums = values.sum(-1)
    refuse_where((np.abs(sums - 1) > 0.02) & labelled, "the sum of labels", sums, mask, advice)


def _require_traced_logits(objective: Objective, traced: Any, outputs: Any) -> None:
    """Check as `require_logits` does, in a closed jaxpr whose first results are `outputs`."""
    arrays, structure = jax.tree.flatten(outputs)
    variables = jax.tree.unflatten(structure, traced.jaxpr.outvars[: len(arrays)])
    by_output = {None: variables} | (dict(enumerate(variables)) if type(variables) is tuple else {})
    for term in objective.terms:
        applied = isinstance(term.loss, str) and term.built_in.activation
        last = applied and _last_operation(traced.jaxpr, by_output.get(term.output))
        if last in _PROBABILITIES:
            raise NnjaxError(
                f"{term.name} takes logits, but code of your own ends the network in probabilities "
                f"from {'sigmoid' if last == 'logistic' else last}. Remove that step. For a model "
                f'that gives probabilities, put nn.Activation("{applied}") last in an '
                "nn.Sequential."
            )


def _last_operation(jaxpr: Any, value: Any, through: tuple[str, ...] = ()) -> Any:
    """Name the operation that computed `value`, or give the jaxpr's input that it comes from."""
    for equation in reversed(jaxpr.eqns):
        if not any(value is own for own in equation.outvars):
            continue
        name = equation.primitive.name
        if name in _MOVES + through:
            value = equation.invars[-1]
        elif name in _CALLS:
            body = next(jaxprs_in_params(equation.params))
            last = _last_operation(body, body.outvars[equation.outvars.index(value)], through)
            if last not in body.invars:
                return last
            value = equation.invars[body.invars.index(last)]
        elif name == "div":
            return _quotient(jaxpr, *equation.invars)
        else:
            return name
    return value


def _quotient(jaxpr: Any, numerator: Any, divisor: Any) -> str:
    """Name a division: `softmax` or `logistic` if it spells out one or its mean, or else `div`."""
    above, below = _last_operation(jaxpr, numerator), _last_operation(jaxpr, divisor)
    if (above, below) == ("exp", "reduce_sum"):
        return "softmax"
    is_one = isinstance(numerator, Literal) and numerator.val == 1
    if is_one and below == "add" and _last_operation(jaxpr, divisor, ("add",)) == "exp":
        return "logistic"
    summed = above == "reduce_sum" and _last_operation(jaxpr, numerator, ("reduce_sum",))
    return summed if summed in _PROBABILITIES else "div"
