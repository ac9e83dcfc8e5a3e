"""A model's layers, shapes, formats and bytes, as JSON values and as a table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from nnjax.display import DisplayTable, Row
from nnjax.errors import listing
from nnjax.formats.encoded import bytes_of, format_of, is_encoded
from nnjax.nn.inputs import Example
from nnjax.nn.layer import Layer, Params, State, layer_name
from nnjax.nn.task import Task
from nnjax.nn.time_distributed import TimeDistributed
from nnjax.nn.traversal import layer_shapes, leaf_layers
from nnjax.patterns import named_leaves, subtree

_NUMBERS = ("window", "stride", "horizon", "anomaly_threshold")


def layer_summaries(
    network: Layer, params: Params, state: State, example: Example, precision: str
) -> Iterator[dict[str, Any]]:
    """Each leaf layer's name, type, output shapes and weights. `bytes` counts its state too."""
    shapes = layer_shapes(network, params, state, example, precision)
    for path, layer in leaf_layers(network):
        own = named_leaves(subtree(params, path), is_encoded)
        yield {
            "name": layer_name(layer, path),
            "type": _type_of(layer),
            "outputs": shapes_of(shapes[path][1]),
            "weights": [
                {
                    "name": "/".join(filter(None, (*path, name))),
                    "shape": list(weight.shape),
                    "format": format_of(weight),
                    "bytes": bytes_of(weight),
                }
                for name, weight in sorted(own.items(), key=lambda item: -len(item[1].shape))
            ],
            "parameters": sum(math.prod(weight.shape) for weight in own.values()),
            "bytes": sum(map(bytes_of, [*own.values(), *jax.tree.leaves(subtree(state, path))])),
        }


def summary_table(summary: Mapping[str, Any]) -> DisplayTable:
    first = {"layer": "input", "type": "", "output": _format_shapes(summary["inputs"])}
    columns = summary.get("columns", ())
    lists = {"columns": [column["name"] for column in columns]}
    lists |= {f"categories of {column['name']}": column.get("categories") for column in columns}
    lists |= {"classes": summary["classes"]}
    return DisplayTable(
        [first, *map(_row, summary["layers"])],
        words=4,
        total={"layer": "all", "bytes": summary["bytes"]},
        notes=[
            f"{summary['parameters']:,} parameters; floats are computed in {summary['precision']}",
            *(f"{what}: {listing(names)}" for what, names in lists.items() if names),
            *(f"{name}: {summary[name]}" for name in _NUMBERS if name in summary),
        ],
    )


def _row(layer: Mapping[str, Any]) -> Row:
    outer, *inner = layer["type"].rstrip(")").split("(")  # a line each, to fit a terminal
    return {
        "layer": layer["name"],
        "type": [outer, *(f"of {kind}" for kind in inner)],
        "output": _format_shapes(layer["outputs"]),
        "weights": [
            f"{w['name'].removeprefix(layer['name'] + '/')} {_join_sizes(w['shape'])} {w['format']}"
            for w in layer["weights"]
        ],
        "bytes": layer["bytes"] or "",
    }


def task_summary(task: Task) -> dict[str, Any]:
    """The columns, the windows and the anomaly threshold of a model, of which it may have none."""
    summary = {"columns": list(_column_summaries(task))} | {n: getattr(task, n) for n in _NUMBERS}
    return {name: value for name, value in summary.items() if value}


def _column_summaries(task: Task) -> Iterator[dict[str, Any]]:
    """The columns that a model trained on a table expects, with their categories or fills."""
    for i, name in enumerate(task.columns):
        if task.categories and task.categories[i]:
            yield {"name": name, "categories": list(task.categories[i])}
        else:
            yield {"name": name} | ({"fill": task.fills[i]} if task.fills else {})


def _type_of(layer: Layer) -> str:
    if isinstance(layer, TimeDistributed):
        return f"{layer.type_name}({_type_of(layer.layer)})"
    return layer._default_name()


def shapes_of(arrays: Any) -> list[list[int | None]]:
    """The shape of each array, with None for the batch axis."""
    return [[None, *array.shape[1:]] for array in jax.tree.leaves(arrays)]


def _format_shapes(shapes: Sequence[Sequence[int | None]]) -> list[str]:
    return [_join_sizes(shape[1:]) for shape in shapes]


def _join_sizes(shape: Sequence[int | None]) -> str:
    return "x".join(map(str, shape)) or "1"
