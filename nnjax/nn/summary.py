"""A model's layers, shapes, formats and bytes, as JSON values and as a table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from nnjax.errors import listing
from nnjax.formats.encoded import bytes_of, format_of
from nnjax.nn.layer import Layer
from nnjax.nn.model import Model, Task
from nnjax.nn.structure import single_layers, subtree
from nnjax.nn.time_distributed import TimeDistributed
from nnjax.nn.walk import layer_values, named_weights
from nnjax.tables import Row, Table


def summarize(model: Model) -> dict[str, Any]:
    """Shapes have None for the batch axis. `bytes` counts weights and state."""
    values = jax.eval_shape(lambda model: layer_values(model, model.example.zeros()), model)
    weights = named_weights(model)
    layers: list[dict[str, Any]] = []
    for (path, layer), (_, output) in zip(single_layers(model.network), values, strict=True):
        own = {
            name: weight.value for name, weight in weights.items() if weight.layer == "/".join(path)
        }
        layers.append(
            {
                "name": "/".join(path) or layer._default_name(),
                "type": _type_of(layer),
                "outputs": _shapes(output),
                "weights": [
                    {
                        "name": name,
                        "shape": list(w.shape),
                        "format": format_of(w),
                        "bytes": bytes_of(w),
                    }
                    for name, w in sorted(own.items(), key=lambda item: -len(item[1].shape))
                ],
                "parameters": sum(math.prod(w.shape) for w in own.values()),
                "bytes": sum(
                    map(bytes_of, [*own.values(), *jax.tree.leaves(subtree(model.state, path))])
                ),
            }
        )
    return {
        "inputs": _shapes(model.example.arrays),
        "precision": model.precision,
        "loss": model.task.loss,
        "classes": list(model.task.classes),
        "layers": layers,
        "parameters": sum(layer["parameters"] for layer in layers),
        "bytes": sum(layer["bytes"] for layer in layers),
    } | ({"columns": list(_columns(model.task))} if model.task.columns else {})


def summary_table(summary: Mapping[str, Any]) -> Table:
    first = {"layer": "input", "type": "", "output": _written(summary["inputs"])}
    columns = summary.get("columns", ())
    lists = {"columns": [column["name"] for column in columns]}
    lists |= {f"categories of {column['name']}": column.get("categories") for column in columns}
    lists |= {"classes": summary["classes"]}
    return Table(
        [first, *map(_row, summary["layers"])],
        words=4,
        total={"layer": "all", "bytes": summary["bytes"]},
        notes=[
            f"{summary['parameters']:,} parameters; floats are computed in {summary['precision']}",
            *(f"{what}: {listing(names)}" for what, names in lists.items() if names),
        ],
    )


def _row(layer: Mapping[str, Any]) -> Row:
    outer, *inner = layer["type"].rstrip(")").split("(")  # a line each, to fit a terminal
    return {
        "layer": layer["name"],
        "type": [outer, *(f"of {kind}" for kind in inner)],
        "output": _written(layer["outputs"]),
        "weights": [
            f"{w['name'].removeprefix(layer['name'] + '/')} {_crossed(w['shape'])} {w['format']}"
            for w in layer["weights"]
        ],
        "bytes": layer["bytes"] or "",
    }


def _columns(task: Task) -> Iterator[dict[str, Any]]:
    """What a table must hold, for a model that was trained on one."""
    for i, name in enumerate(task.columns):
        if task.categories and task.categories[i]:
            yield {"name": name, "categories": list(task.categories[i])}
        else:
            yield {"name": name} | ({"fill": task.fills[i]} if task.fills else {})


def _type_of(layer: Layer) -> str:
    if isinstance(layer, TimeDistributed):
        return f"{layer.type_name}({_type_of(layer.layer)})"
    return layer._default_name()


def _shapes(arrays: Any) -> list[list[int | None]]:
    return [[None, *array.shape[1:]] for array in jax.tree.leaves(arrays)]


def _written(shapes: Sequence[Sequence[int | None]]) -> list[str]:
    return [_crossed(shape[1:]) for shape in shapes]


def _crossed(shape: Sequence[int | None]) -> str:
    return "x".join(map(str, shape)) or "1"
