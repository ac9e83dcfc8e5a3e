"""A report of each layer's format, size and error after quantising or pruning."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.compress.calibration import Samples
from nnjax.compress.lora import merge_lora
from nnjax.display import DisplayTable, Tabular
from nnjax.formats.affine import Hybrid
from nnjax.formats.encoded import as_float32, bytes_of, format_of
from nnjax.formats.ggml import Ggml
from nnjax.graph.expand import expand
from nnjax.graph.ir import Op, flatten
from nnjax.graph.passes import fold_batch_norm, fold_constants
from nnjax.nn.layer import Context
from nnjax.nn.model import Model, require_model
from nnjax.nn.quantized.layer import with_float_outputs
from nnjax.nn.scan import StepInputs, StepOutputs
from nnjax.nn.traversal import layer_values, require_plain_containers
from nnjax.nn.weights import NamedWeight, named_weights
from nnjax.ops.masks import zero_padding
from nnjax.patterns import KeyPath


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Tabular):
    """The result of `report`. It prints as a table.

    Attributes:
        rows: A dict for each layer that computes: `layer`, `format` (None without weights),
            `activations`, `bytes`, the fraction of `zeros`, `weight_error` and `output_error`. An
            error is a root mean square over the original's, or None where the two do not compare.
    """

    rows: tuple[dict[str, Any], ...]

    @property
    def bytes(self) -> int:
        """The total size of all layers' weights."""
        return sum(row["bytes"] for row in self.rows)

    def _table(self) -> DisplayTable:
        return DisplayTable(self.rows, words=3, total={"layer": "all", "bytes": self.bytes})


def report(model: Model, original: Model, data: Any = None, *, mask: Any = None) -> Report:
    """Compare a compressed model with its original: each layer's format, bytes and error.

    Args:
        model: The result of `quantize` or `prune`.
        original: The model that it was made from.
        data: Inputs on which to compare outputs. A layer's error includes those before it.
        mask: Their lengths or mask, if they are padded.
    """
    require_model(model)
    original = merge_lora(original) if model is not original else original
    model = dataclasses.replace(model, network=with_float_outputs(model.network))
    require_plain_containers(model.network)
    graph, before = flatten(model), flatten(original)
    folded = (
        op.inputs[0].source
        for op in before
        if isinstance(op.layer, nn.BatchNorm)
        and op.path in graph.ops
        and graph.ops[op.path].keeps_values
    )
    original = fold_batch_norm(original, {path for path in folded if path is not None})
    replaced = [op for op in before if op.path not in graph.ops and len(op.inputs) == 2]
    into = {x.source for op in replaced for x in op.inputs}
    original = fold_constants(original, into, alone=bool(replaced))
    original = expand(original, lambda op: op.path not in graph.ops)
    errors = {}
    if data is not None:
        batches = Samples.of(data, mask, original, "data").batches()
        each = [jax.device_get(_sums_of_squares(model, original, *batch)) for batch in batches]
        errors = {path: _relative(*np.sum([sums[path] for sums in each], 0)) for path in each[0]}
    weights, old = named_weights(model), named_weights(original)
    rows = []
    for op in graph:
        is_loop = isinstance(op.layer, StepInputs | StepOutputs)
        if is_loop or op.keeps_values or not (op.inputs or op.params):
            continue
        own = {name: w for name, w in weights.items() if w.path == op.owner}
        matrices = {name: w for name, w in own.items() if w.output_axis is not None} or own
        user = op if op.inputs else graph.consumers(op)[0] or op  # which quantises a constant
        values = {name: np.asarray(as_float32(w.value)) for name, w in matrices.items()}
        formats = dict.fromkeys(format_of(w.value) for w in matrices.values())
        rows.append(
            {
                "layer": op.name,
                "format": "+".join(formats) or None,
                "activations": _activations(user, list(matrices.values()), model.precision),
                "bytes": sum(bytes_of(w.value) for w in own.values()) * (op.owner == op.path),
                "zeros": float(np.mean(_concatenate(values.values()) == 0)) if values else None,
                "weight_error": _weight_error(values, old),
                "output_error": errors.get(op.path),
            }
        )
    return Report(tuple(rows))


def _activations(op: Op, weights: Sequence[NamedWeight], precision: str) -> str:
    if op.quantized:
        return op.quantized.dtype
    if any(isinstance(weight.value, Hybrid | Ggml) for weight in weights):
        return "int8 at run time"
    return "float32" if op.traits.stays_float32 else precision


def _concatenate(arrays: Any) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays]).astype(np.float64)


def _weight_error(values: dict[str, np.ndarray], old: dict[str, NamedWeight]) -> float | None:
    if not values or any(n not in old or old[n].value.shape != v.shape for n, v in values.items()):
        return None
    found = _concatenate(values.values())
    wanted = _concatenate(as_float32(old[name].value) for name in values)
    return _relative(np.square(found - wanted).sum(), np.square(wanted).sum())


@jax.jit
def _sums_of_squares(model: Model, original: Model, inputs: Any, mask: Any, rows: Any) -> Any:
    def outputs(model: Model) -> dict[KeyPath, Any]:
        ctx = Context(precision=model.precision, mask=mask)
        values = layer_values(model.network, model.params, model.state, inputs, ctx)
        return {path: as_float32(jax.tree.leaves(y)[0]) for path, (_, y) in values.items()}

    def squares(x: jax.Array) -> jax.Array:
        return jnp.square(zero_padding(zero_padding(x, rows), mask if x.ndim > 2 else None)).sum()

    found, wanted = outputs(model), outputs(original)
    return {
        path: jnp.stack([squares(y - wanted[path]), squares(wanted[path])])
        for path, y in found.items()
        if path in wanted and y.shape == wanted[path].shape
    }


def _relative(error: float, size: float) -> float:
    return float(np.sqrt(error / (size or 1)))
