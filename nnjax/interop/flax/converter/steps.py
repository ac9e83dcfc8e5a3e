"""Layers with their weights and inputs, and the network that they make up."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjax import nn
from nnjax.compress.survey import Change
from nnjax.nn.container import without_empty
from nnjax.nn.dense import Product
from nnjax.nn.layer import Layer, Params, State, renamed
from nnjax.ops.integer.grids import CLAMPS
from nnjax.patterns import named_leaves

# x * scale + bias, since its mean is 0 and its variance 1.
_AFFINE = nn.BatchNorm(epsilon=0.0, statistics="moving")
_FUSING = (Product, nn.BatchNorm, nn.Add, nn.Subtract, nn.Multiply)


@dataclasses.dataclass(eq=False)
class Step:
    """An input is a step, the name of one of the network's inputs, or at first a term."""

    layer: Layer
    inputs: list[Any] = dataclasses.field(repr=False)
    params: Params = dataclasses.field(default_factory=dict)
    state: State = dataclasses.field(default_factory=dict)
    module: str = ""


def affine(x: Any, scale: np.ndarray, bias: np.ndarray) -> Step:
    """`x * scale + bias`, with one of each for every feature."""
    state = {"mean": np.zeros_like(scale), "variance": np.ones_like(scale)}
    return Step(_AFFINE, [x], {"scale": scale, "bias": bias}, state)


def as_network(steps: Sequence[Step], input_names: Sequence[str], outputs: Sequence[Any]) -> Change:
    """`steps` come in an order in which they can run."""
    steps, outputs = _fused(steps, outputs)
    names = _names(steps, input_names)
    owners = {step: _owner(step, steps) for step in steps}
    params, state = (
        without_empty({names[step]: getattr(step, part) for step in steps if owners[step] is step})
        for part in ("params", "state")
    )
    in_a_row = [[source] for source in (*input_names, *steps)]
    is_chain = [*(step.inputs for step in steps), outputs] == in_a_row
    if is_chain and all(owners[step] is step for step in steps):
        layers = (renamed(step.layer, names[step]) for step in steps)
        return Change(nn.Sequential(*layers), params, state)
    nodes = (
        nn.Node(
            step.layer,
            tuple(names.get(source, source) for source in step.inputs),
            name=names[step],
            shares=None if owners[step] is step else names[owners[step]],
        )
        for step in steps
    )
    results = [names.get(output, output) for output in outputs]
    return Change(nn.Graph(*nodes, input_names=input_names, outputs=results), params, state)


def _are_equal(first: Any, second: Any) -> bool:
    """Whether two trees of arrays have the same structure and values."""
    a, b = named_leaves(first), named_leaves(second)
    return a.keys() == b.keys() and all(np.array_equal(a[k], b[k], equal_nan=True) for k in a)


def _fused(steps: Sequence[Step], outputs: Sequence[Any]) -> tuple[list[Step], list[Any]]:
    """Biases, factors and ReLUs join the layer before them, if nothing else takes its output."""
    uses = collections.Counter([*outputs, *(source for step in steps for source in step.inputs)])
    joined: dict[Step, Step] = {}
    for step in steps:
        is_only_use = uses[step.inputs[0]] == 1
        step.inputs = [joined.get(source, source) for source in step.inputs]
        if is_only_use and isinstance(before := step.inputs[0], Step) and _join(step, before):
            joined[step] = before
    kept = [step for step in steps if step not in joined]
    for step in kept:
        if step.layer is _AFFINE and isinstance(step.inputs[0], str):
            _standardize(step)
    return kept, [joined.get(output, output) for output in outputs]


def _join(step: Step, before: Step) -> bool:
    layer: Any = before.layer
    if not isinstance(layer, _FUSING) or layer.activation != "none":
        return False
    if isinstance(step.layer, nn.Activation) and step.layer.activation in CLAMPS:
        before.layer = dataclasses.replace(layer, activation=step.layer.activation)
        return True
    is_last_axis = isinstance(layer, Product) or getattr(layer, "axis", None) == -1
    if step.layer is not _AFFINE or not is_last_axis:
        return False
    name, factor = "weight" if isinstance(layer, Product) else "scale", step.params["scale"]
    before.params = {
        name: np.asarray(before.params[name]) * factor,
        "bias": np.asarray(before.params.get("bias", np.float32(0))) * factor + step.params["bias"],
    }
    if isinstance(layer, Product):
        before.layer = dataclasses.replace(layer, use_bias=True)
    return True


def _standardize(step: Step) -> None:
    """As in `x / 255`. That stays float32 in any precision, and training leaves it alone."""
    scale, bias = step.params["scale"], step.params["bias"]
    if scale.all():
        state = {"mean": -bias / scale, "scale": 1 / scale, "fitted": np.True_}
        step.layer, step.params, step.state = nn.Standardize(), {}, state


def _names(steps: Sequence[Step], input_names: Sequence[str]) -> Mapping[Any, str]:
    """A module's path, for the layer that stands for it; for any other layer, its type."""
    names: dict[Step, str] = {}
    taken = set(input_names)
    for step in sorted(steps, key=lambda step: not _path(step)):
        stem = _path(step) or step.layer._default_name()
        candidates = (f"{stem}_{n}" if n else stem for n in itertools.count())
        names[step] = next(name for name in candidates if name not in taken)
        taken.add(names[step])
    return names


def _path(step: Step) -> str:
    has_own = step.params and getattr(step.layer, "statistics", None) != "moving"
    stands_for_it = has_own or isinstance(step.layer, nn.Dropout)
    return re.sub(r"[/*?\[\]]", "_", step.module) if stands_for_it else ""


def _owner(step: Step, steps: Sequence[Step]) -> Step:
    """A module that is called twice keeps one set of weights."""
    if not (step.params and _path(step)):
        return step
    same = (other for other in steps if _path(other) == _path(step))
    return next(o for o in same if _are_equal((o.params, o.state), (step.params, step.state)))
