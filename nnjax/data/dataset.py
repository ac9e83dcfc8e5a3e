"""`Batch` and `Dataset`: examples held as arrays, and the checks on their shapes and values."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from nnjax.data.float_limits import LossyFeature, find_lossy_features, require_float_limits
from nnjax.data.mapped import Mapped, any_mapped, as_examples, check_in_chunks, iter_chunks, on_host
from nnjax.errors import Element, ElementError, NnjaxError, listing, located
from nnjax.formats.encoded import is_float
from nnjax.nn.model import Model
from nnjax.ops.masks import as_input_mask, is_sequence, outside_padding

# Fewer lengths than this could look like weights by chance.
_MIN_ROWS_TO_JUDGE = 16


class Batch(NamedTuple):
    """Inputs and labels that share their first axis.

    Attributes:
        inputs: One pytree of arrays for each input of the model.
        mask: Booleans that are false at the padded steps of sequences, or None.
        rows: Booleans that are false at the rows that pad a short batch, or None.
        weights: How many times each example or step counts, in float32, or None.
    """

    inputs: tuple[Any, ...]
    labels: Any
    mask: Any = None
    rows: Any = None
    weights: Any = None

    @property
    def size(self) -> int:
        return jax.tree.leaves(self.inputs)[0].shape[0]


class Spans(NamedTuple):
    """Where each example lies in its recording, as three arrays of integers.

    Attributes:
        recording: The index of the example's file.
        start: The first row or sample that it reads.
        stop: One past the last, counting a forecast's target.
    """

    recording: np.ndarray
    start: np.ndarray
    stop: np.ndarray


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Examples whose inputs are finite.

    Attributes:
        name: What messages call the data.
        lossy_features: The features that lost precision when they were rounded to float32.
        groups: Each example's group. A split keeps a group on one side.
        spans: Where each example lies, if they are windows of recordings.
        paths: The files that the examples come from, if there are several.
        file_of: Each example's index in `paths`.
    """

    examples: Batch
    name: str
    lossy_features: tuple[LossyFeature, ...] = ()
    groups: np.ndarray | None = None
    spans: Spans | None = None
    paths: Sequence[Path] = ()
    file_of: np.ndarray | None = None

    @classmethod
    def of(cls, data: Any, name: str, *, is_whole: bool = True) -> Self:
        """Check a user's tuple of arrays. `is_whole` is false for one batch of an iterable."""
        with located(name):
            examples = as_batch(data)
            if is_whole and (error := sample_weights_error(data, examples)):
                raise error
            require_finite_inputs(examples.inputs, examples.mask)
            _require_weights(examples, is_whole)
        return cls(examples, name, find_lossy_features(data[0], data[1], examples.mask))

    def take(self, rows: np.ndarray) -> Self:
        """The examples at these indices. Memory-mapped arrays stay in their files."""

        def of(x: Any) -> Any:
            return x.only(rows) if isinstance(x, Mapped) else x[rows]

        examples = jax.tree.map(of, on_host(self.examples))
        places = {"groups": self.groups, "spans": self.spans, "file_of": self.file_of}
        return dataclasses.replace(self, examples=examples, **jax.tree.map(of, places))

    def origin(self, row: int) -> str:
        """What messages call an example: its file if it has one of its own, or else its number."""
        files = self.spans.recording if self.file_of is None and self.spans else self.file_of
        if files is None or len(self.paths) < 2:
            return f"example {row + 1:,}"
        return str(self.paths[files[row]])

    def without_weightless(self) -> Self:
        """The examples that have any weight."""
        if self.examples.weights is None:
            return self
        with located(self.name):
            rows = _weighted_rows(self.examples)
        return self if len(rows) == self.examples.size else self.take(rows)


def as_batch(data: Any) -> Batch:
    """Convert a user's tuple, even of tracers, to a `Batch` and check its shapes."""
    if isinstance(data, Batch):
        return data
    if not isinstance(data, tuple | list) or len(data) not in (2, 3, 4):
        found = f"{len(data)} items" if isinstance(data, tuple | list) else type(data).__name__
        raise NnjaxError(
            f"found {found}. Give (inputs, labels), (inputs, labels, mask) or "
            "(inputs, labels, mask, weights)."
        )
    inputs, labels = as_examples((data[0] if type(data[0]) is tuple else (data[0],), data[1]))
    shapes = [array.shape for array in jax.tree.leaves((inputs, labels))]
    if not jax.tree.leaves(inputs) or () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise NnjaxError(
            f"inputs and labels have shapes {listing(shapes)}. "
            "Give each one entry for every example, along its first axis."
        )
    if shapes[0][0] == 0:
        raise NnjaxError(f"there are no examples (shape {shapes[0]}). Give at least one.")
    mask, weights = (*data, None, None)[2:4]
    mask = None if mask is None else _as_mask(mask, inputs)
    weights = None if weights is None else _as_weights(weights, shapes[0][0])
    return Batch(inputs, labels, mask, weights=weights)


def sample_weights_error(data: Any, examples: Batch) -> NnjaxError | None:
    """The error to raise if the lengths in `data` look like Keras's sample weights, or None.

    They do if all are 1, or if there is one number for each class. `examples` is `as_batch(data)`.
    """
    if not isinstance(examples.mask, np.ndarray | jax.Array) or np.ndim(data[2]) != 1:
        return None
    lengths, labels = np.asarray(data[2]), examples.labels
    fills_a_row = lengths.max() == examples.mask.shape[1]
    if len(lengths) < _MIN_ROWS_TO_JUDGE or lengths.min() != 1 or fills_a_row:
        return None
    advice = " If these are lengths, give them as booleans: np.arange(time) < lengths[:, None]."
    if lengths.max() == 1:
        return _not_a_mask("holds only ones, so each sequence would keep just one step", advice)
    if not isinstance(labels, np.ndarray | jax.Array):
        return None
    _, first, classes = np.unique(labels, return_index=True, return_inverse=True, axis=0)
    are_few = len(first) * _MIN_ROWS_TO_JUDGE <= 2 * len(lengths)
    if are_few and (lengths == lengths[first][classes.ravel()]).all():
        return _not_a_mask("holds one number for each class, of which the least is 1", advice)
    return None


def as_examples_mask(mask: Any, inputs: Any) -> Any:
    """Convert a mask or lengths as `as_input_mask` does, but lazily if the inputs are mapped."""
    if not any_mapped(inputs):
        return as_input_mask(mask, inputs)

    def of_rows(rows: np.ndarray) -> np.ndarray:
        return as_input_mask(rows, resized(inputs, len(rows)))

    mask = as_examples(mask)
    if mask.shape[:1] != jax.tree.leaves(inputs)[0].shape[:1]:
        return as_input_mask(mask, inputs)  # which refuses it
    mask = mask if isinstance(mask, Mapped) else Mapped.of(np.asarray(mask))
    booleans = mask.converted(of_rows)
    check_in_chunks(of_rows, dataclasses.replace(mask, row_bytes=booleans.row_bytes))
    return booleans


def real_weights(weights: Any, mask: Any) -> Any:
    """Checked weights in NumPy, with 0 for whatever padded steps hold. None stays None."""
    if weights is None:
        return None
    weights = np.asarray(weights)
    return np.where(outside_padding(weights > 0, mask), weights, 0)


def resized(tree: Any, *leading: int) -> Any:
    """The `ShapeDtypeStruct` of each array, with the axes `leading` in place of its first."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape[1:]), x.dtype), tree)


def require_within_types(model: Model, dataset: Dataset, target: str | None = None) -> None:
    """Refuse a data set whose precision or range the model's float types cannot hold."""
    inputs, mask = dataset.examples.inputs, dataset.examples.mask
    with located(dataset.name):
        require_float_limits(model, inputs, mask, dataset.lossy_features, target)


def require_finite_inputs(inputs: Any, mask: Any) -> None:
    for x in jax.tree.leaves(inputs):
        require_finite("inputs", x, mask if is_sequence(x, inputs) else None)


def require_finite(what: str, tree: Any, mask: Any) -> None:
    """Refuse NaN and infinity outside the padding. `what` names the arrays in the message."""

    def refuse(array: np.ndarray, mask: Any) -> None:
        advice = "Remove or fill in such values; all must be finite in float32."
        refuse_where(~np.isfinite(array), what, array, mask, advice)

    for array in jax.tree.leaves(tree):
        if is_float(array) and not _is_finite(array):
            check_in_chunks(refuse, on_host(array), mask)


def refuse_where(wrong: np.ndarray, what: str, values: np.ndarray, mask: Any, advice: str) -> None:
    """Raise an error that names the first `wrong` value outside the padding, if there is one."""
    wrong = outside_padding(wrong, mask)
    if wrong.any():
        first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        others = f" (and {wrong.sum() - 1} more)" * bool(wrong.sum() > 1)
        raise ElementError(Element(what, first, values[first]), f"{others}. {advice}")


def _as_mask(given: Any, inputs: Any) -> Any:
    if isinstance(given, dict):
        raise _not_a_mask("is a dict")
    mask = as_examples(list(given) if isinstance(given, tuple) else given)
    # The values of a traced mask cannot be checked for being 0 or 1.
    if is_float(mask) and (mask.ndim == 1 or isinstance(mask, jax.core.Tracer)):
        raise _not_a_mask("holds floats")
    return as_examples_mask(mask, inputs)


def _as_weights(given: Any, examples: int) -> Any:
    if isinstance(given, dict):
        raise NnjaxError("the weights are a dict. Give an array; or for classes, use class_weight.")
    weights = as_examples(list(given) if isinstance(given, tuple) else given)
    if weights.shape[:1] != (examples,):
        raise NnjaxError(
            f"the weights have shape {weights.shape}, but there are {examples} examples. "
            "Give one weight for each example, or for each of its steps."
        )

    def convert(rows: Any) -> Any:
        is_column = rows.ndim > 1 and rows.shape[-1] == 1
        return (rows[..., 0] if is_column else rows).astype(np.float32)

    return weights.converted(convert) if isinstance(weights, Mapped) else convert(weights)


def _require_weights(examples: Batch, is_whole: bool) -> None:
    def refuse(weights: np.ndarray, mask: Any) -> None:
        wrong = ~np.isfinite(weights) | (weights < 0)
        refuse_where(wrong, "weights", weights, mask, "A weight is a finite number, 0 or more.")

    if examples.weights is not None:
        check_in_chunks(refuse, on_host(examples.weights), examples.mask)
        if is_whole:
            _weighted_rows(examples)


def _weighted_rows(examples: Batch) -> np.ndarray:
    """The indices of the examples that have any weight. There must be one."""
    chunks = (real_weights(*chunk) for _, chunk in iter_chunks((examples.weights, examples.mask)))
    rows = np.flatnonzero(np.concatenate([own.reshape(len(own), -1).any(1) for own in chunks]))
    if not len(rows):
        raise NnjaxError("every weight is 0. Give at least one example a positive weight.")
    return rows


def _not_a_mask(finding: str, advice: str = "") -> NnjaxError:
    return NnjaxError(
        f"the third item {finding}, which suggests sample weights, as in Keras. Here it is a mask: "
        "booleans of shape (batch, time), or lengths as integers. Sample weights come fourth: "
        "(inputs, labels, None, weights)." + advice
    )


def _is_finite(array: np.ndarray | Mapped) -> bool:
    if isinstance(array, Mapped):
        return array.is_finite
    array = np.asarray(array)
    # The extremes show NaN and infinity without a temporary the size of the data.
    with np.errstate(invalid="ignore"):
        return not array.size or bool(np.isfinite([array.min(), array.max()]).all())
