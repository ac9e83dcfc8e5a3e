"""Opening a data file for a given model, which may have to say how the file is laid out."""

import math
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from nnjax.data.readers import holds_records, open_source
from nnjax.data.record_source import Record
from nnjax.data.source import Selection, Source
from nnjax.errors import NnjaxError, located
from nnjax.interop.nntrainer.model import blueprint_of
from nnjax.interop.nntrainer.samples import FourAxes, record_of
from nnjax.nn import Layer, Reshape
from nnjax.nn.model import Model, Task
from nnjax.nn.structure import single_layers


def source_for(
    start: Layer | Model,
    path: Path,
    selection: Selection,
    remembered: Task | None,
    shape: Sequence[int] | None = None,
) -> Source:
    """`shape` is that of one input in a .dat, for a network that has yet to meet any."""
    blueprint = blueprint_of(start) if isinstance(start, Model) else None
    if shape and (isinstance(start, Model) or not holds_records(path)):
        raise NnjaxError("data.shape is only for new layers that train on a .dat. Remove it.")
    if holds_records(path):
        with located(path):
            record = record_of(blueprint) if blueprint else _record(start, shape)
        return open_source(path, selection, remembered, record)
    source = open_source(path, selection, remembered)
    return FourAxes(source, blueprint) if blueprint else source


def _record(start: Layer | Model, shape: Sequence[int] | None) -> Record:
    def called() -> tuple[tuple[jax.Array, ...], jax.Array]:
        if isinstance(start, Model):
            return start.example.zeros(), start(*start.example.zeros())
        x = jnp.zeros((1, *(shape or _flat_input(start))))
        return (x,), Model.create(start, x)(x)

    inputs, outputs = ([x.shape[1:] for x in jax.tree.leaves(t)] for t in jax.eval_shape(called))
    return Record(tuple(inputs), dict(enumerate(outputs)))


def _flat_input(network: Layer) -> tuple[int]:
    _, first = next(single_layers(network))
    if not isinstance(first, Reshape) or -1 in first.shape:
        raise NnjaxError(
            "a .dat does not say where one example ends. "
            "Set data.shape to the shape of one input, such as [28, 28, 1]."
        )
    return (math.prod(first.shape),)
