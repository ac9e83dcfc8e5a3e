"""Data for a model that takes and gives B:C:H:W."""

from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import refuse_where
from nnjax.data.record_source import Record
from nnjax.data.source import Source
from nnjax.errors import NnjaxError, any_batch, listing, located
from nnjax.interop.nntrainer.blueprint import Blueprint
from nnjax.interop.nntrainer.section import shown


def record_of(blueprint: Blueprint) -> Record:
    labels = {output: blueprint.outputs[output].shape for output in blueprint.label_order}
    return Record(tuple(port.shape for port in blueprint.inputs), labels)


class FourAxes(Source):
    """A table or arrays, with the axes of size 1 that an .ini's shapes have, and one-hot labels."""

    def __init__(self, source: Source, blueprint: Blueprint) -> None:
        self._source, self._blueprint = source, blueprint
        self.path, self.task = source.path, source.task
        self.blurs, self.holdout = source.blurs, source.holdout
        shapes = [port.shape for port in blueprint.inputs]
        with located(self.path):
            if source.mask is not None:
                raise NnjaxError("an .ini's layers take no lengths. Leave them out.")
            if [_long(x.shape[1:]) for x in source.inputs] != list(map(_long, shapes)):
                raise NnjaxError(
                    f"the inputs have shape {listing(any_batch(x.shape) for x in source.inputs)}, "
                    f"but the .ini takes {listing(map(shown, shapes))}. Give them as C:H:W."
                )
        self.inputs = tuple(
            x.reshape(-1, *shape) for x, shape in zip(source.inputs, shapes, strict=True)
        )

    def _labels(self, outputs: tuple[int, ...], loss: str | None) -> tuple[Any, tuple[str, ...]]:
        shapes = [shape for _, shape in sorted(record_of(self._blueprint).labels.items())]
        loss = loss or self._blueprint.loss_name
        labels, classes = self._source._labels((1, *_long(shapes[0][:2]), shapes[0][2]), loss)
        self.task, arrays = self._source.task, jax.tree.leaves(labels)
        if len(arrays) != len(shapes):
            raise NnjaxError(
                f"there are {len(arrays)} arrays of labels, but the .ini takes {len(shapes)}. "
                "Name one for each output that has a loss."
            )
        fitted = tuple(map(_in_shape, arrays, shapes))
        return fitted if len(fitted) > 1 else fitted[0], classes


def _in_shape(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if _long(labels.shape[1:]) == _long(shape):
        return labels.reshape(-1, *shape)
    if labels.dtype.kind not in "iu" or _long(labels.shape[1:]) != _long(shape[:2]):
        raise NnjaxError(
            f"the labels have shape {any_batch(labels.shape)}, but the output is {shown(shape)}. "
            "Give labels of that shape, or integer class indices."
        )
    advice = f"The output has {shape[2]} classes, so a label is from 0 to {shape[2] - 1}."
    refuse_where((labels < 0) | (labels >= shape[2]), "labels", labels, None, advice)
    return (labels.reshape(-1, *shape[:2], 1) == np.arange(shape[2])).astype(np.float32)


def _long(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
