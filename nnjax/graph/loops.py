"""A `Scan` as a back end sees it: the step on its own, and the types that the loop carries."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax.graph.ir import FlatGraph, Op, Tensor, flatten
from nnjax.nn.inputs import Example
from nnjax.nn.model import Model
from nnjax.nn.scan import StepInputs
from nnjax.targets.quant_params import QuantParams

Typed = tuple[tuple[int, ...], QuantParams | None]


class LoopPlan(NamedTuple):
    """What the lowering of a `Scan` gets in place of an op. Its inputs have the loop's types.

    Attributes:
        step: Emits one step: from a back end and views of (x, *state) to those of (y, *state).
        output: The shape and the quantisation parameters of one step's y.
        states: Those of each part of the state.
        gives_sequence: Whether anything reads y.
        thresholds: Those of the steps, as in `graph/masks.py`, if there is padding.
    """

    step: Callable[..., list[Any]]
    reverse: bool
    output: Typed
    states: list[Typed]
    gives_sequence: bool
    thresholds: np.ndarray | None


def with_whole_loops(graph: FlatGraph) -> list[Op]:
    """The ops, with each `Scan` as one: its `StepInputs`, which has the outputs of the whole."""
    ops, end = list[Op](), None
    for op in graph:
        if end is None:
            end = graph.loops.get(op.path)
            ops.append(op.but(outputs=end.outputs) if end else op)
        elif op is end:
            end = None
    return ops


def step_graph(op: Op, shape: tuple[int, ...]) -> FlatGraph:
    """The graph of one step of the loop that `op` begins, for an x of this shape."""
    assert isinstance(op.layer, StepInputs)
    scan, (batch, _, *features) = op.layer.scan, shape
    shapes = [features, *([units] for units in scan.units)]
    example = Example.of(tuple(jax.ShapeDtypeStruct((1, *own), "float32") for own in shapes))
    graph = flatten(Model(scan.step, op.params, op.state, example))
    # Under TimeDistributed, the batch holds the outer steps.
    tensors = {
        x: dataclasses.replace(x, shape=(batch, *x.shape[1:]))
        for x in (*graph.inputs, *(y for own in graph for y in own.outputs))
    }

    def batched(own: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(tensors[x] for x in own)

    ops = {o.path: o.but(inputs=batched(o.inputs), outputs=batched(o.outputs)) for o in graph}
    return FlatGraph(ops, batched(graph.inputs), batched(graph.outputs))
