"""NNTrainer's layer types. Each is a function of a builder, a section and the layer's inputs."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial

from nnjax import nn
from nnjax.errors import NnjaxError, unknown
from nnjax.interop.nntrainer.builder import Builder, Value
from nnjax.interop.nntrainer.losses import LOSSES
from nnjax.interop.nntrainer.section import Section
from nnjax.interop.nntrainer.syntax import as_name
from nnjax.interop.nntrainer.types import attention, dense, elementwise, recurrent, shaping, windows

TYPES: dict[str, Callable[..., Value | list[Value]]] = {
    "input": elementwise.model_input,
    "fully_connected": dense.fully_connected,
    "embedding": dense.embedding,
    "batch_normalization": dense.batch_normalization,
    "layer_normalization": dense.layer_normalization,
    "weight": dense.weight,
    "centroid_knn": dense.centroid_knn,
    "conv1d": windows.conv1d,
    "conv2d": windows.conv2d,
    "conv2dtranspose": windows.conv2dtranspose,
    "pooling2d": windows.pooling2d,
    "upsample2d": windows.upsample2d,
    **{kind: partial(recurrent.sequence, kind) for kind in ("rnn", "lstm", "gru")},
    **{f"{kind}cell": partial(recurrent.cell, kind) for kind in ("rnn", "gru")},
    "lstmcell": recurrent.lstmcell,
    "zoneout_lstmcell": recurrent.zoneout_lstmcell,
    "attention": attention.attention,
    "multi_head_attention": attention.multi_head_attention,
    "positional_encoding": attention.positional_encoding,
    "activation": elementwise.activation,
    "dropout": elementwise.dropout,
    "addition": elementwise.addition,
    "add": partial(elementwise.arithmetic, nn.Add()),
    "subtract": partial(elementwise.arithmetic, nn.Subtract()),
    "multiply": partial(elementwise.arithmetic, nn.Multiply()),
    "divide": partial(elementwise.arithmetic, nn.Divide()),
    "matmul": elementwise.matmul,
    "pow": elementwise.power,
    **{f: partial(elementwise.function, f) for f in ("sqrt", "negative", "sin", "cos", "tan")},
    "cast": elementwise.cast,
    "preprocess_l2norm": elementwise.preprocess_l2norm,
    "preprocess_flip": elementwise.preprocess_flip,
    "preprocess_translate": elementwise.preprocess_translate,
    "flatten": shaping.flatten,
    "reshape": shaping.reshape,
    "permute": shaping.permute,
    "channel_shuffle": shaping.channel_shuffle,
    "concat": shaping.concat,
    "split": shaping.split,
    "slice": shaping.slice_,
    "reduce_mean": partial(shaping.reduce, "mean"),
    "reduce_sum": partial(shaping.reduce, "sum"),
    "identity": shaping.identity,
    "multiout": shaping.unchanged,
    **dict.fromkeys(LOSSES, shaping.unchanged),
}

_OBSOLETE = "it is obsolete, and NNTrainer 0.6 no longer has it."
_REFUSED = {
    "mol_attention": "nnjax has no mixture-of-logistics attention. Use another kind.",
    "gather": "it has no working forward pass in NNTrainer. Use slice or embedding.",
    "tensor": "nothing in an .ini gives it values. Use input or weight.",
    "depthwiseconv2d": "NNTrainer cannot build it. Write the model with nnjax's DepthwiseConv.",
    "kld": "NNTrainer cannot train with it. Use cross_softmax, which has the same gradient.",
    "cross": "it is only a value of [model] loss. Use cross_softmax or cross_sigmoid.",
    "time_dist": "it wraps another layer. Set distribute = true on that layer.",
    "output": f"{_OBSOLETE} Use multiout.",
    "inputlayer": f"{_OBSOLETE} Use input.",
    "outputlayer": f"{_OBSOLETE} Use fully_connected.",
    "fullyconnectedlayer": f"{_OBSOLETE} Use fully_connected.",
    "batchnormalizationlayer": f"{_OBSOLETE} Use batch_normalization.",
}


def type_of(values: Mapping[str, str]) -> str:
    if "type" not in values:
        raise NnjaxError(
            "the key `type` is missing. Add it, or if this is no layer, check the section's name."
        )
    kind = as_name(values["type"])
    if kind in _REFUSED:
        raise NnjaxError(f"cannot use the type {values['type']!r}: {_REFUSED[kind]}")
    if kind not in TYPES:
        error = unknown("type", values["type"], sorted(TYPES))
        raise NnjaxError(f"{error} A custom layer is C++ code, which nnjax cannot run.")
    return kind


def translate(kind: str, graph: Builder, section: Section, inputs: list[Value]) -> list[Value]:
    signature = inspect.signature(TYPES[kind])
    try:
        signature.bind(graph, section, *inputs)
    except TypeError:
        takes = list(signature.parameters.values())[2:]
        least = sum(parameter.default is parameter.empty for parameter in takes)
        count = str(least) if least == len(takes) else f"{least} or {len(takes)}"
        raise NnjaxError(
            f"it has {len(inputs)} input_layers, but {kind} takes {count}. List that many."
        ) from None
    outputs = TYPES[kind](graph, section, *inputs)
    return [outputs] if isinstance(outputs, Value) else outputs
