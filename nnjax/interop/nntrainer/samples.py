"""Fitting data to a model from an .ini, whose inputs and labels are all B:C:H:W."""

from typing import Any

import jax
import numpy as np

from nnjax.data.dataset import refuse_where
from nnjax.data.sources.source import RecordShapes, Source
from nnjax.errors import NnjaxError, any_batch, listing, located
from nnjax.interop.nntrainer.section import format_shape
from nnjax.interop.nntrainer.translation import Blueprint


def record_of(blueprint: Blueprint) -> RecordShapes:
    """The shapes of one example in a .dat for this network."""
    labels = {output: blueprint.outputs[output].shape for output in blueprint.label_order}
    return RecordShapes(tuple(port.shape for port in blueprint.inputs), labels)


class IniSource(Source):
    """Wraps a source to add the axes of size 1 that an .ini has, and to make labels one-hot."""

    def __init__(self, source: Source, blueprint: Blueprint) -> None:
        self._source, self._blueprint = source, blueprint
        self._selection, self._remembered = source._selection, source._remembered  # noqa: SLF001
        self.files, self.path, self.task = source.files, source.path, source.task
        self.groups, self.spans, self.file_of = source.groups, source.spans, source.file_of
        self.lossy_features, self.holdout = source.lossy_features, source.holdout
        shapes = [port.shape for port in blueprint.inputs]
        with located(self.path):
            if source.mask is not None:
                raise NnjaxError("an .ini's layers take no lengths. Leave them out.")
            if [_squeezed(x.shape[1:]) for x in source.inputs] != list(map(_squeezed, shapes)):
                raise NnjaxError(
                    f"the inputs have shape {listing(any_batch(x.shape) for x in source.inputs)}, "
                    f"but the .ini takes {listing(map(format_shape, shapes))}. Give them as C:H:W."
                )
        self.inputs = tuple(
            x.reshape(-1, *shape) for x, shape in zip(source.inputs, shapes, strict=True)
        )

    def read_labels(
        self, outputs: tuple[int, ...], loss: str | None
    ) -> tuple[Any, tuple[str, ...]]:
        shapes = [shape for _, shape in sorted(record_of(self._blueprint).labels.items())]
        outputs = (1, *_squeezed(shapes[0][:2]), shapes[0][2])
        labels, classes = self._source.read_labels(outputs, loss or self._blueprint.loss_name)
        self.task, arrays = self._source.task, jax.tree.leaves(labels)
        if len(arrays) != len(shapes):
            raise NnjaxError(
                f"there are {len(arrays)} arrays of labels, but the .ini takes {len(shapes)}. "
                "Name one for each output that has a loss."
            )
        fitted = tuple(map(_reshape_labels, arrays, shapes))
        return fitted if len(fitted) > 1 else fitted[0], classes

    def read_weights(self, outputs: tuple[int, ...]) -> np.ndarray | None:
        return self._source.read_weights(outputs[:1])


def _reshape_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if _squeezed(labels.shape[1:]) == _squeezed(shape):
        return labels.reshape(-1, *shape)
    if labels.dtype.kind not in "iu" or _squeezed(labels.shape[1:]) != _squeezed(shape[:2]):
        raise NnjaxError(
            f"the labels have shape {any_batch(labels.shape)}, but the output is "
            f"{format_shape(shape)}. Give labels of that shape, or integer class indices."
        )
    advice = f"The output has {shape[2]} classes, so a label is from 0 to {shape[2] - 1}."
    refuse_where((labels < 0) | (labels >= shape[2]), "labels", labels, None, advice)
    return (labels.reshape(-1, *shape[:2], 1) == np.arange(shape[2])).astype(np.float32)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
