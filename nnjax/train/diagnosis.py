"""Finding where infinities and NaN begin."""

from typing import Any

import jax
import jax.numpy as jnp

from nnjax.data.dataset import Batch
from nnjax.nn.model import Model
from nnjax.nn.structure import single_layers
from nnjax.nn.walk import layer_values, named_weights
from nnjax.optim.trees import all_true, finite_leaves
from nnjax.patterns import named_leaves

ADVICE = "Standardise the inputs, lower the learning rate, or use bfloat16 in place of float16."


def nonfinite_weight(model: Model) -> str | None:
    if _is_finite(model.params):
        return None
    weights = named_weights(model).items()
    return next(f"the weight {name}" for name, weight in weights if not _is_finite(weight.value))


def first_nonfinite(model: Model, batch: Batch | None, grads: Any = None) -> str | None:
    """The first such tensor in the order of computing: weights, outputs, then gradients."""
    if weight := nonfinite_weight(model):
        return weight
    values = layer_values(model, batch.inputs, batch.mask) if batch else []
    for (path, layer), (inputs, output) in zip(single_layers(model.network), values, strict=False):
        if not _is_finite(output):
            name = "/".join(path) or layer._default_name()
            fits = _is_finite(jax.tree.map(lambda x: jnp.asarray(x, model.precision), inputs))
            return (
                f"the output of {name}" if fits else f"the input of {name}, in {model.precision},"
            )
    gradients = named_leaves(grads)
    backwards = (name for name in reversed(named_weights(model)) if name in gradients)
    return next(
        (f"the gradient of {name}" for name in backwards if not _is_finite(gradients[name])), None
    )


@jax.jit
def _is_finite(tree: Any) -> jax.Array:
    return all_true(finite_leaves(tree))
