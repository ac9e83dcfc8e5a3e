"""Where a model has sound, which keeps its precision until `LogMel` has made features of it."""

from nnjax.graph.ir import FlatGraph, Tensor
from nnjax.nn.layers.masking import Lengths, Mask
from nnjax.patterns import KeyPath


def sound_inputs(graph: FlatGraph) -> dict[Tensor, int]:
    """The sample rate of each input that only layers which take sound compute with."""
    found, others = {}, set(map(graph.origin, graph.outputs))
    for op in graph:
        origins = map(graph.origin, op.inputs)
        if op.traits.takes_sound:
            found[next(origins)] = vars(op.layer)["sample_rate"]
        elif not (op.keeps_values or type(op.layer) in (Lengths, Mask)):
            others.update(origins)
    return {x: rate for x, rate in found.items() if x.source is None and x not in others}


def sound_ops(graph: FlatGraph) -> set[KeyPath]:
    """The ops that work on sound before a layer takes it, such as a filter."""
    found = set[KeyPath]()
    for op in reversed(list(graph)):
        if op.traits.takes_sound or op.path in found:
            found.update(x.source for x in op.inputs if x.source is not None)
    return found
