"""Making a quantised model take and give quantised values, in place of floats."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nnjax import nn
from nnjax.compress.calibration import Samples
from nnjax.errors import NnjaxError
from nnjax.formats.encoded import is_float
from nnjax.graph.ir import FlatGraph, Op, flatten, replace
from nnjax.graph.sound import sound_inputs, sound_ops
from nnjax.graph.streaming.model import state_ops
from nnjax.nn.inputs import Example
from nnjax.nn.layers.masking import Mask
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import RAW_DTYPES
from nnjax.nn.traversal import require_plain_containers
from nnjax.ops.audio import PCM
from nnjax.ops.masks import outside_padding

# For each input of an op, its position among the model's inputs, or None if it is computed.
Positions = list[int | None]

_LOUDEST = 2  # resampling makes clipped sound overshoot its full scale


def with_integer_io(model: Model) -> Model:
    """The model with quantised inputs and outputs.

    Given raw data, in floats or its own integer type, it still standardises and quantises that.
    Sound it takes as int16 PCM.
    """
    require_plain_containers(model.network)
    graph = flatten(model)
    ops = dict(graph.ops)

    def flag(op: Op, **flags: Any) -> nn.Quantized:
        if (wrapper := ops[op.path].quantized) is None:
            raise _not_integer(op)
        ops[op.path] = ops[op.path].but(quantized=dataclasses.replace(wrapper, **flags))
        return wrapper

    for op in graph:
        if (
            type(op.wrapped) is nn.Standardize
            and graph.before_identities(*op.inputs).source is None
        ):
            ops[op.path] = _quantized_standardize(graph, op)
    ends, on_sound = (graph.producer(graph.origin(y)) for y in graph.outputs), sound_ops(graph)
    # The samples that a stream keeps stay floats.
    for last in (op for op in ends if op and not (model.task.delays and op.path in on_sound)):
        # int8 covers a range that includes 0, which could not tell labels such as 293 ± 2 apart.
        if type(last.layer) is not nn.Destandardize and not last.traits.converts_type:
            flag(last, gives_codes=True)
            for reader in filter(None, graph.readers(last)):
                if type(reader.layer) is not nn.ArgMax:  # which finds the same index either way
                    flag(reader, takes_codes=True)

    sound = sound_inputs(graph)
    dtypes = [PCM.dtype if x in sound else x.dtype for x in graph.inputs]
    for op, positions in _first_ops(graph):
        if op.path in state_ops(model, graph) or graph.origin(op.inputs[0]) in sound:
            continue
        before = flag(op, takes_codes=True)
        # The example of a model that has had integer inputs no longer shows its data's types.
        if not (op.quantized and (op.quantized.takes_codes or op.quantized.value_types)):
            flag(op, value_types=_raw_dtypes([x.dtype for x in graph.inputs], positions))
        taken = {at: before.dtype_of(before.arrival(i)) for i, at in enumerate(positions)}
        dtypes = [taken.get(at, own) for at, own in enumerate(dtypes)]
    arrays = tuple(map(jax.ShapeDtypeStruct, (x.shape for x in graph.inputs), dtypes))
    example = Example(model.example.structure, arrays)
    return dataclasses.replace(replace(model, ops.values()), example=example)


def require_pcm_range(model: Model, samples: Samples) -> None:
    """Raise if the model takes sound, and PCM could not hold that in this data."""
    indices = [x.index for x in sound_inputs(flatten(model))]
    for inputs, mask, _ in samples.batches() if indices else ():
        for x in (jax.tree.leaves(inputs)[index] for index in indices):
            is_too_loud = outside_padding(np.abs(x) > _LOUDEST, mask)
            if is_float(x) and is_too_loud.any():
                raise NnjaxError(
                    f'the sound reaches {np.abs(x[is_too_loud]).max():g}, but with io="integer" '
                    "it is int16 PCM, which stands for -1 to 1. Train on samples in that range, "
                    'or keep io="float".'
                )


def with_raw_dtypes(model: Model, dtypes: Sequence[str | None]) -> Model:
    """Tell a model with integer inputs that data of each input's type in `dtypes` is raw."""
    changed = (
        op.but(quantized=dataclasses.replace(op.quantized, value_types=_raw_dtypes(dtypes, inputs)))
        for op, inputs in _first_ops(flatten(model))
        if op.quantized
    )
    return replace(model, changed)


def _first_ops(graph: FlatGraph) -> list[tuple[Op, Positions]]:
    """The first ops to compute with the model's inputs, and which of those each one takes."""
    found = []
    for op in graph:
        positions = [x.index if x.source is None else None for x in map(graph.origin, op.inputs)]
        computes = not (op.keeps_values or op.traits.takes_indices or type(op.layer) is Mask)
        if computes and any(position is not None for position in positions):
            found.append((op, positions))
    return found


def _raw_dtypes(dtypes: Sequence[str | None], positions: Positions) -> tuple[str | None, ...]:
    given = (None if index is None else dtypes[index] for index in positions)
    raw = tuple(name if name in RAW_DTYPES else None for name in given)
    return raw if any(raw) else ()


def _quantized_standardize(graph: FlatGraph, op: Op) -> Op:
    """Wrap a `Standardize`, so that it quantises as the layers after it do."""
    reader = next(graph.readers(op))
    if reader is None or reader.quantized is None:
        raise _not_integer(reader or op)
    position = [graph.origin(x) for x in reader.inputs].index(op.outputs[0])
    wrapper = dataclasses.replace(
        reader.quantized,
        layer=op.layer,
        name=None,
        pruned=False,
        gives_codes=False,
        source_dtypes=(),
    )
    return op.but(quantized=wrapper, state=op.state | {"result": reader.state[f"input_{position}"]})


def _not_integer(op: Op) -> NnjaxError:
    return NnjaxError(
        f'io="integer" needs integer layers at both ends, but {op.name} computes in floats. '
        'Quantise it to an integer format with calibration, or keep io="float".'
    )
