"""What compressing did to each layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import nn
from nnjax.compress.calibration import Samples
from nnjax.compress.folding import fold_batch_norm
from nnjax.compress.merging import merge_lora
from nnjax.compress.survey import Site, survey
from nnjax.formats.encoded import bytes_of, format_of, widened
from nnjax.formats.ggml import Ggml
from nnjax.formats.hybrid import Hybrid
from nnjax.nn.grids import keeps_grid
from nnjax.nn.model import Model, require_model
from nnjax.nn.structure import Path, rewritten, single_layers
from nnjax.nn.walk import NamedWeight, layer_values, named_weights
from nnjax.ops.masks import zero_padding
from nnjax.tables import Table, Tabular


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Tabular):
    """What `report` gives. It prints as a table.

    Attributes:
        rows: A dict for each layer that computes: `layer`, `format` (None without weights),
            `activations`, `bytes`, the share of `zeros`, `weight_error` and `output_error`. An
            error is a root mean square over the original's, or None where the two do not compare.
    """

    rows: tuple[dict[str, Any], ...]

    @property
    def bytes(self) -> int:
        """Those of all layers together."""
        return sum(row["bytes"] for row in self.rows)

    def _table(self) -> Table:
        return Table(self.rows, words=3, total={"layer": "all", "bytes": self.bytes})


def report(model: Model, original: Model, data: Any = None, *, mask: Any = None) -> Report:
    """Each layer's format, bytes and error.

    Args:
        model: From `quantize` or `prune`.
        original: The model that it was made from.
        data: Inputs on which to compare outputs. A layer's error includes those before it.
        mask: Their lengths or mask, if they are padded.
    """
    require_model(model)
    original = merge_lora(original) if model is not original else original
    model = dataclasses.replace(model, network=rewritten(model.network, lambda _, a: a._for_loss()))
    sites, before = survey(model), survey(original)
    gone = (
        site.sources[0]
        for path, site in before.items()
        if isinstance(site.layer, nn.BatchNorm) and path in sites and keeps_grid(sites[path].layer)
    )
    original = fold_batch_norm(original, {path for path in gone if path is not None})
    errors = (
        {}
        if data is None
        else _output_errors(model, original, Samples.of(data, mask, original, "data"))
    )
    weights, old = named_weights(model), named_weights(original)
    rows = []
    for path, site in sites.items():
        if keeps_grid(site.layer, len(site.sources)):
            continue
        own = {name: w for name, w in weights.items() if w.layer == "/".join(site.place.home)}
        products = {name: w for name, w in own.items() if w.output_axis is not None} or own
        values = {name: np.asarray(widened(w.value)) for name, w in products.items()}
        rows.append(
            {
                "layer": site.name,
                "format": "+".join(dict.fromkeys(format_of(w.value) for w in products.values()))
                or None,
                "activations": _activations(site, list(products.values()), model.precision),
                "bytes": sum(bytes_of(w.value) for w in own.values()) * (site.place.home == path),
                "zeros": float(np.mean(_joined(values.values()) == 0)) if values else None,
                "weight_error": _weight_error(values, old),
                "output_error": errors.get(path),
            }
        )
    return Report(tuple(rows))


def _activations(site: Site, weights: Sequence[NamedWeight], precision: str) -> str:
    if isinstance(site.layer, nn.Quantized):
        return site.layer.dtype
    if any(isinstance(weight.value, Hybrid | Ggml) for weight in weights):
        return "int8 at run time"
    return "float32" if isinstance(site.layer, nn.Standardize | nn.Destandardize) else precision


def _joined(arrays: Any) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays]).astype(np.float64)


def _weight_error(values: dict[str, np.ndarray], old: dict[str, NamedWeight]) -> float | None:
    if not values or any(n not in old or old[n].value.shape != v.shape for n, v in values.items()):
        return None
    found, wanted = _joined(values.values()), _joined(widened(old[name].value) for name in values)
    return _relative(np.square(found - wanted).sum(), np.square(wanted).sum())


def _output_errors(model: Model, original: Model, samples: Samples) -> dict[Path, float]:
    each = [jax.device_get(_squares(model, original, *batch)) for batch in samples.batches()]
    return {path: _relative(*np.sum([sums[path] for sums in each], 0)) for path in each[0]}


@jax.jit
def _squares(model: Model, original: Model, inputs: Any, mask: Any, rows: Any) -> Any:
    def outputs(model: Model) -> dict[Path, Any]:
        values = layer_values(model, inputs, mask)
        return {
            path: jax.tree.leaves(y)[0] for path, (_, y) in zip(_paths(model), values, strict=True)
        }

    def squares(x: jax.Array) -> jax.Array:
        return jnp.square(zero_padding(zero_padding(x, rows), mask if x.ndim > 2 else None)).sum()

    found, wanted = outputs(model), outputs(original)
    pairs = {
        path: (widened(y), widened(wanted[path])) for path, y in found.items() if path in wanted
    }
    return {
        path: jnp.stack([squares(a - b), squares(b)])
        for path, (a, b) in pairs.items()
        if a.shape == b.shape
    }


def _paths(model: Model) -> list[Path]:
    return [path for path, _ in single_layers(model.network)]


def _relative(error: float, size: float) -> float:
    return float(np.sqrt(error / (size or 1)))
