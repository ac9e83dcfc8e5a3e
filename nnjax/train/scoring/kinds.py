"""What each output of a model predicts, which decides the metrics and weights that suit it."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.data.dataset import Dataset
from nnjax.nn.layer import split_activation
from nnjax.nn.model import Model
from nnjax.ops.masks import covers
from nnjax.train.checks import ends_in_probabilities, paired_shapes
from nnjax.train.step.objective import LossTerm, Objective

_SAMPLED_EXAMPLES = 256


class OutputKind(NamedTuple):
    """How to read the outputs that one loss scores.

    Attributes:
        name: `classes` if an item has one of several; `binary` if each output is a yes or a no;
            `values` for a regression; or `other` if only a user's function can read them.
        width: The number of outputs for an item, which is an example or a step.
        size: The number of outputs for an example.
        is_probability: Whether they are probabilities, and not logits.
    """

    name: str
    width: int = 0
    size: int = 0
    is_probability: bool = False

    @property
    def has_classes(self) -> bool:
        return self.name in ("classes", "binary")

    @property
    def is_multi_label(self) -> bool:
        return self.name == "binary" and self.width > 1

    @property
    def classes(self) -> int:
        """How many class names it takes. A single binary output has two."""
        return max(self.width, 2)


def output_kinds(
    objective: Objective, model: Model, dataset: Dataset, *, expects_classes: bool
) -> tuple[OutputKind, ...]:
    """Find the kind of each of the objective's terms.

    Args:
        expects_classes: Whether to take a custom loss's labels of 0 and 1 for classes.
    """

    def kind_of(term: LossTerm, outputs: Any, labels: Any, mask: Any) -> OutputKind:
        if not hasattr(outputs, "shape"):
            return OutputKind("other")
        correct, first = (
            jax.eval_shape(term.score, outputs, labels).correct,
            jax.tree.leaves(labels)[0],
        )
        if correct is not None:
            name = "binary" if correct.shape == outputs.shape else "classes"
        elif first.size != outputs.size:
            return OutputKind("other")
        elif expects_classes and callable(term.loss):
            name = _kind_of_labels(first.reshape(outputs.shape), mask)
        else:
            name = "values"
        is_probability = split_activation(model.network, term.output)[1] in ("softmax", "sigmoid")
        is_probability |= callable(term.loss) and ends_in_probabilities(model, term.output)
        ends_in_time = mask is not None and mask.ndim == outputs.ndim == 2 and name != "classes"
        width = 1 if outputs.ndim == 1 or ends_in_time else outputs.shape[-1]
        return OutputKind(name, width, math.prod(outputs.shape[1:]), is_probability)

    rows = slice(_SAMPLED_EXAMPLES)
    return tuple(kind_of(*part) for part in paired_shapes(objective, model, dataset.examples, rows))


def _kind_of_labels(labels: np.ndarray, mask: Any) -> str:
    labels = labels[mask] if mask is not None and covers(mask, labels) else labels
    has_rows = labels.ndim > 1 and labels.shape[-1] > 1
    if has_rows and (labels >= 0).all() and np.allclose(labels.sum(-1), 1, atol=0.02):
        return "classes"
    return "binary" if np.isin(labels, (0, 1)).all() else "values"
