"""Seeded random networks, and comparing their exported files with the real runtimes."""

import dataclasses
import math
import warnings

import jax
import numpy as np

import nnjax
from nnjax import nn
from nnjax.formats.targets import find_target
from nnjax.interop.tflite.exporter import verifying
from nnjax.interop.tflite.exporter.arena import arena_bound
from nnjax.interop.tflite.exporter.lowering.model import to_program
from nnjax.interop.tflite.writing import write_program
from nnjax.patterns import map_named
from tests.runtimes.runners import run_files

CLAMPS = ["none", "relu", "relu6", "relu_n1_to_1"]
CURVES = ["tanh", "sigmoid", "leaky_relu", "elu", "softmax"]
IN_STEPS = ["swish", "sigmoid_gelu", "tanh_gelu", "selu", "softplus", "mish", "sin", "negative"]


def filled(network, *shapes, seed=0):
    """A model with biases and statistics that matter, made without compiling anything."""
    rng = np.random.default_rng(seed)
    examples = [np.zeros((1, *shape), np.float32) for shape in shapes]
    model = jax.eval_shape(lambda: nnjax.Model.create(network, *examples))

    def fill(name, like):
        if like.dtype == bool:
            return np.array(True)
        if name.endswith(("scale", "variance")):
            return np.float32(rng.uniform(0.5, 2, like.shape))
        spread = math.prod(like.shape[:-1]) ** -0.5 if like.ndim > 1 else 0.3
        return np.float32(rng.normal(0, spread, like.shape))

    params, state = jax.device_put([map_named(fill, tree) for tree in (model.params, model.state)])
    return dataclasses.replace(model, params=params, state=state)


def assert_files_match(target, models, examples=32):
    """All in one process. The programs come back."""
    kind = "circle" if target == "onert" else "tflite"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*holds them in float32")
        programs = [to_program(model, target, kind) for model in models]
    inputs = [verifying.random_inputs(model, examples) for model in models]
    jobs = list(map(verifying.one_by_one, (write_program(p, kind) for p in programs), inputs))
    results = run_files(target, jobs, max(map(arena_bound, programs)))
    for model, program, x, found in zip(models, programs, inputs, results, strict=True):
        expected = verifying.expected_outputs(model, x, target)
        verifying.require_match(found, expected, verifying.tolerance_of(program), target)
        assert all(len(np.unique(y)) > 2 for y in expected), "a constant output shows nothing"
    return programs


@dataclasses.dataclass
class Drawing:
    """Layers that fit a shape, which has no batch axis."""

    rng: np.random.Generator
    activations: list
    kinds: list
    widths: tuple = (3, 5, 8, 16)

    def network(self, shape, depth):
        layers = []
        while len(layers) < depth:
            try:
                layer = getattr(self, self.pick(*self.kinds))(shape)
                after = layer and shape_after(layer, shape)
            except nnjax.NnjaxError:  # such as a window that is too large
                continue
            if after and 4 <= math.prod(after) <= 2000:
                layers, shape = [*layers, layer], after
        return nn.Sequential(*layers)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def dense(self, shape):
        return nn.FullyConnected(self.pick(*self.widths), **self._product())

    def convolution(self, shape):
        return len(shape) in (2, 3) and nn.Conv(self.pick(*self.widths), **self._sliding(shape))

    def depthwise(self, shape):
        multiplier = self.pick(1, 1, 2)
        return len(shape) in (2, 3) and nn.DepthwiseConv(
            multiplier=multiplier, **self._sliding(shape)
        )

    def grouped(self, shape):
        return len(shape) in (2, 3) and nn.Conv(6, groups=2, **self._sliding(shape))

    def transposed(self, shape):
        return len(shape) in (2, 3) and nn.ConvTranspose(3, **self._sliding(shape))

    def average_pool(self, shape):
        return self._pool(nn.AveragePool, shape)

    def max_pool(self, shape):
        return self._pool(nn.MaxPool, shape)

    def mean(self, shape):
        axes = tuple(axis for axis in range(1, len(shape) + 1) if self.pick(True, False))
        return axes and nn.Reduce("mean", axes=axes, keep_axes=self.pick(True, False))

    def activation(self, shape):
        return nn.Activation(self.pick(*self.activations))

    def batch_norm(self, shape):
        return nn.BatchNorm(axis=self.pick(-1, -1, 1), activation=self.pick(*self.activations))

    def lstm(self, shape):
        flags = ("return_sequences", "bidirectional", "use_recurrent_bias", "use_bias")
        options = {flag: self.pick(True, False) for flag in flags}
        return len(shape) == 2 and nn.LSTM(5, cell_clip=self.pick(None, 0.3), **options)

    def move(self, shape):
        axis, order = self._axis(shape), self.rng.permutation(len(shape)) + 1
        return self.pick(
            nn.Flatten(order=self.pick("hwc", "chw")),
            nn.Reshape((*shape[:-1], 2, -1)),
            nn.Reshape((-1, *shape[2:])),
            nn.Permute(tuple(order.tolist())),
            nn.Slice(self.pick(0, 1), self.pick(None, -1), axis=axis),
            nn.Dropout(0.5),
        )

    def branch(self, shape):
        kind = self.pick(nn.Add, nn.Subtract, nn.Multiply, None)
        join = kind(activation=self.pick(*self.activations)) if kind else None
        side = [nn.FullyConnected(shape[-1], **self._product())]
        if kind and self.pick(True, False):
            side.insert(0, nn.Slice(0, 1, axis=self._axis(shape)))
        join = join or nn.Concatenate(axis=self._axis(shape))
        order = self.pick(["input", "side"], ["side", "input"])
        return nn.Graph(nn.Sequential(*side, name="side"), nn.Node(join, order))

    def halves(self, shape):
        """Through one shared layer."""
        return nn.Graph(
            nn.Split(2, axis=self._axis(shape), name="cut"),
            nn.Node(self.dense(shape), "cut/0", name="left"),
            nn.Node(inputs="cut/1", shares="left", name="right"),
            nn.Node(nn.Concatenate(), ["right", "left"]),
        )

    def distributed(self, shape):
        if len(shape) < 2:
            return None
        axis = self.pick(1, 1, min(2, len(shape) - 1))
        (inner,) = self.network(shape[: axis - 1] + shape[axis:], 1).layers
        return nn.TimeDistributed(inner, axis=axis)

    def _axis(self, shape):
        return int(self.rng.integers(1, len(shape) + 1))

    def _product(self):
        return {
            "activation": self.pick(*self.activations),
            "use_bias": self.pick(True, True, False),
        }

    def _sizes(self, shape, *choices):
        return tuple(self.pick(*choices) for _ in shape[:-1])

    def _padding(self, shape):
        return self.pick("valid", "same", "causal", self._sizes(shape, (1, 1), (0, 1), (1, 0)))

    def _sliding(self, shape):
        return self._product() | {
            "kernel_size": self._sizes(shape, 1, 2, 3),
            "stride": self._sizes(shape, 1, 1, 2),
            "dilation": self._sizes(shape, 1, 1, 2),
            "padding": self._padding(shape),
        }

    def _pool(self, kind, shape):
        size, stride = self._sizes(shape, 2, 3), self._sizes(shape, 1, 2)
        return len(shape) in (2, 3) and kind(size, stride=stride, padding=self._padding(shape))


def shape_after(layer, shape):
    x = np.zeros((1, *shape), np.float32)
    return jax.eval_shape(lambda: nnjax.Model.create(layer, x)(x)).shape[1:]


_ANYWHERE = ["dense", "activation", "move", "branch", "halves", "distributed"]
_WINDOWS = ["convolution", "depthwise", "average_pool", "max_pool", "mean"]


def random_model(seed, format, target, depth=5):
    """Of layers that `target` runs in `format`. With `+`, an integer format is for weights only."""
    rng, runtime = np.random.default_rng(seed), find_target(target)
    codes = {"int8": "int8", "int4": "int8", "uint8": "uint8", "int16": "int16"}.get(format)
    drawing = Drawing(rng, CLAMPS + CURVES + IN_STEPS, _ANYWHERE + _WINDOWS + ["batch_norm"])
    shape = drawing.pick((9, 4), (7, 6, 3), (6, 8, 1), (3, 5, 6, 2))
    if codes:
        drawing.activations = [a for a in CLAMPS + CURVES if a == "none" or runtime.runs(a, codes)]
        drawing.kinds = _ANYWHERE + _WINDOWS
    elif format.startswith(("q", "s")) or (format == "hybrid_int8" and target == "onert"):
        drawing.kinds, drawing.widths = ["dense", "dense", "activation", "distributed"], (32, 64)
        drawing.kinds += ["convolution", "depthwise"] * format.startswith("sparse")
        shape = drawing.pick((32,), (3, 64), (3, 4, 32))
    elif format != "hybrid_int8":
        drawing.kinds += ["lstm"] + ["grouped", "transposed"] * (target != "onert")
    first = [nn.Standardize()] * drawing.pick(0, 1)
    layers = [*first, *drawing.network(shape, depth).layers, nn.FullyConnected(32)]
    model = filled(nn.Sequential(*layers), shape, seed=seed)
    if format == "float32":
        return model
    if format.startswith("sparse"):
        return nnjax.prune(model, 0.5, structure=format.partition("_")[2] or "weights")
    if not codes:
        return nnjax.quantize(model, format.removesuffix("+"), target=target)
    (x,) = verifying.random_inputs(model, 32)
    return nnjax.quantize(
        model, format, calibration=x, target=target, io=drawing.pick("float", "float", "integer")
    )
