"""A whole model: its inputs, its layers in order, and what the caller must know."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax import nn
from nnjax.compress.folding import fold_batch_norm, fold_destandardize
from nnjax.errors import NnjaxError, listing
from nnjax.formats.encoded import format_of
from nnjax.interop.tflite.exporter.lowering.boards import for_litert_alone, has_compressed_weights
from nnjax.interop.tflite.exporter.lowering.builder import Builder, Grid, Step, Value
from nnjax.interop.tflite.exporter.lowering.layers import first_grid, lowered, passes_on, values_of
from nnjax.interop.tflite.metadata import to_metadata
from nnjax.interop.tflite.program import Program, Tensor
from nnjax.nn.grids import passed_on
from nnjax.nn.layer import Layer
from nnjax.nn.model import Model
from nnjax.nn.pruned import pruned_weights
from nnjax.nn.structure import (
    Place,
    require_plain_containers,
    single_layers,
    subtree,
    trace,
    undistributed,
)
from nnjax.nn.walk import layer_values, named_weights


class Input(NamedTuple):
    """How one of a model's inputs enters it.

    Attributes:
        grid: The one that it is first put on, after any standardising.
        is_codes: Whether the caller does both.
        standardizing: The `mean` and `scale` of each feature, if it has them.
        value_type: With `is_codes`, the integer type of the raw data, if it has one.
    """

    shape: tuple[int, ...]
    grid: Grid | None = None
    is_codes: bool = False
    standardizing: dict[str, np.ndarray] | None = None
    value_type: str | None = None

    @property
    def is_raw(self) -> bool:
        """Whether the file takes the data's own integers, as a tensor of scale 1."""
        return self.grid is not None and self.value_type == self.grid.dtype


def inputs_of(model: Model) -> list[Input]:
    found = [Input(x.shape) for x in model.example.arrays]

    def visit(place: Place, layer: Layer, given: tuple[Any, ...], _: Any) -> Any:
        """A value is the position of an input; in a list, once it has passed a layer; or None."""
        layer, state = undistributed(layer), subtree(model.state, place.home)
        core = layer.layer if isinstance(layer, nn.Quantized) else layer
        indices = [value[0] if isinstance(value, list) else value for value in given]
        for position, index in enumerate(indices):
            if not isinstance(index, int) or found[index].grid:
                continue
            if isinstance(core, nn.Standardize) and given[0] == index:
                constants = {name: np.asarray(state[name]) for name in ("mean", "scale")}
                found[index] = found[index]._replace(standardizing=constants)
            if isinstance(layer, nn.Quantized):
                is_codes = layer.takes_codes and model.example.arrays[index].dtype == layer.dtype
                grid = first_grid(layer, state, position)
                raw = layer._value_type(position) if is_codes else None
                found[index] = found[index]._replace(grid=grid, is_codes=is_codes, value_type=raw)
                # Nothing could tell raw data from quantised values of the same type, so they
                # are made the same, and the file itself standardises and requantises them.
                if found[index].is_raw:
                    unit = Grid(layer.dtype, 1.0, 0)
                    found[index] = found[index]._replace(grid=unit, standardizing=None)
        goes_on = passes_on(layer, len(given)) or type(layer) is nn.Standardize
        return passed_on(layer, indices[:1]) if goes_on else None

    trace(model.network, model.example.symbols(), visit)
    return found


def to_program(model: Model, target: str | None, kind: str = "tflite") -> Program:
    """The model's operators, for one example at a time.

    With no target, they are right in both LiteRT and tflite-micro, or else `for_litert_alone`.
    Every layer that cannot be exported is named in one error.
    """
    require_plain_containers(model.network)
    model = _folded(model)
    if kind == "circle":  # onert-micro cannot train through the operators that scale an output
        model = fold_destandardize(model)
    if target is None:
        builder = Builder("tflm", kind, also=["litert"])
        try:
            program = _built(model, builder)
        except NnjaxError:
            return for_litert_alone(to_program(model, "litert"))
        if builder.board_only:
            warnings.warn(
                f"{listing(builder.board_only)}: boards need these layers in a form that LiteRT "
                "rounds differently, so the file is for LiteRT, and tflite-micro will not load "
                "it. For a board, name the target tflm.",
                stacklevel=4,
            )
            return for_litert_alone(to_program(model, "litert"))
    else:
        builder = Builder(target, kind)
        program = _built(model, builder)
        if target.startswith("litert") and has_compressed_weights(program):
            program = for_litert_alone(program)
    for note, layers in builder.notes.items():
        warnings.warn(f"{listing(dict.fromkeys(layers))}: {note}.", stacklevel=4)
    return program


def _built(model: Model, builder: Builder) -> Program:
    refusals = list[str]()
    paths = [path for path, _ in single_layers(model.network)]

    @functools.cache
    def shapes() -> list[Any]:
        return jax.eval_shape(lambda model: layer_values(model, model.example.zeros()), model)

    def visit(place: Place, layer: Layer, given: tuple[Any, ...], _: Any) -> Any:
        builder.layer = "/".join(place.path) or layer._default_name()
        step = Step(layer, subtree(model.params, place.home), subtree(model.state, place.home))
        try:
            return lowered(builder, step, *given)
        except NnjaxError as error:
            refusals.append(f"{builder.layer}: {error}")
            _, outputs = shapes()[paths.index(place.path)]
            return jax.tree.map(lambda y: builder.value(y.shape), outputs)

    inputs = inputs_of(model)
    starts = [_start(builder, own) for own in inputs]
    outputs = jax.tree.leaves(
        trace(model.network, model.example.structure.unflatten(starts), visit)
    )
    if refusals:
        raise NnjaxError(
            f"these layers cannot be exported for {builder.target}:\n  " + "\n  ".join(refusals)
        )
    builder.layer = "output"
    ends = [y if y.is_codes else values_of(builder, y) for y in outputs]
    constants = [own.standardizing if own.is_codes else None for own in inputs]
    program = builder.program(starts, ends, {})
    types = [None if own.is_raw else own.value_type for own in inputs]
    metadata = to_metadata(model.task, constants, types, _pruned_tensors(model, program))
    return dataclasses.replace(program, metadata=metadata)


def _pruned_tensors(model: Model, program: Program) -> list[int]:
    """The dense tensors that hold pruned weights. A sparse one shows by itself that it does."""
    weights, layers = named_weights(model), set()
    owners = {weights[name].layer for name in pruned_weights(model)}

    def visit(place: Place, layer: Layer, *_: Any) -> None:
        if "/".join(place.home) in owners:
            layers.add("/".join(place.path) or layer._default_name())

    def is_pruned(tensor: Tensor) -> bool:
        layer, _, role = tensor.name.rpartition("/")
        return layer in layers and "weight" in role and not tensor.sparsity

    trace(model.network, None, visit)
    return [index for index, tensor in enumerate(program.tensors) if is_pruned(tensor)]


def _start(builder: Builder, own: Input) -> Value:
    value = builder.value(own.shape, own.grid if own.is_codes else None, "input")
    return dataclasses.replace(value, is_codes=own.is_codes and not own.is_raw)


def _folded(model: Model) -> Model:
    """Only float32 weights take a batch norm in without a change of format."""
    layers = dict(single_layers(model.network))
    if not any(type(undistributed(layer)) is nn.BatchNorm for layer in layers.values()):
        return model
    weights = {path: subtree(model.params, path).get("weight") for path in layers}
    plain = [path for path, w in weights.items() if w is not None and format_of(w) == "float32"]
    return fold_batch_norm(model, plain)
