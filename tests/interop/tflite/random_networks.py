"""Seeded random networks, and comparing their exported files with the real runtimes."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import jax
import numpy as np

import nnjax
from nnjax import nn
from nnjax.compress.selection import ACTIVATION_DTYPES
from nnjax.interop.tflite.exporter import verification
from nnjax.interop.tflite.exporter.arena import arena_bound
from nnjax.interop.tflite.exporter.lowering import to_program
from nnjax.interop.tflite.writing import write_program
from nnjax.ops.activations import ACTIVATIONS
from nnjax.patterns import map_named
from nnjax.targets.runtimes import find_target
from tests.targets.runners import run_files

CLAMPS = ["none", "relu", "relu6", "relu_n1_to_1"]
CURVES = ["tanh", "sigmoid", "leaky_relu", "elu", "softmax"]
FORMULAS = ["swish", "sigmoid_gelu", "tanh_gelu", "selu", "softplus", "mish", "sin", "negative"]
# These are finite and smooth everywhere, and most targets build them from other operators.
BUILT = [*FORMULAS, "gelu", "hard_swish", "hard_sigmoid", "log_softmax", "l2_normalize", "square"]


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
    """Export models, verify their files in one process of the runtime, and return the programs."""
    kind = "circle" if target.startswith("onert") else "tflite"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*holds them in float32")
        programs = [to_program(model, target, kind) for model in models]
    inputs = [verification.random_inputs(model, examples) for model in models]
    jobs = list(map(verification.one_by_one, (write_program(p, kind) for p in programs), inputs))
    results = run_files(target, jobs, max(map(arena_bound, programs)))
    for model, program, x, found in zip(models, programs, inputs, results, strict=True):
        expected = verification.expected_outputs(model, x, target)
        tolerance = verification.tolerance_of(program, target)
        for position, pair in enumerate(zip(found, expected, strict=True)):
            verification.require_match(
                *([y] for y in pair), tolerance, f"{target}, output {position},"
            )
        assert all(len(np.unique(y)) > 2 for y in expected), "a constant output shows nothing"
    return programs


@dataclasses.dataclass
class Drawing:
    """Draws random layers that fit a shape, which has no batch axis."""

    rng: np.random.Generator
    activations: list
    kinds: list
    widths: tuple = (3, 5, 8, 16)
    side: Callable = nn.FullyConnected

    def network(self, shape, depth, most=2000):
        layers = []
        while len(layers) < depth:
            try:
                layer = getattr(self, self.pick(*self.kinds))(shape)
                after = layer and shape_after(layer, shape)
            except nnjax.NnjaxError:  # such as a window that is too large
                continue
            if after and 4 <= math.prod(after) <= most:
                layers, shape = [*layers, layer], after
        return nn.Sequential(*layers)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def dense(self, shape):
        return nn.FullyConnected(self.pick(*self.widths), **self._linear_options())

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

    def reduction(self, shape):
        mean = self.mean(shape)
        return mean and dataclasses.replace(mean, operation=self.pick("sum", "max", "min"))

    def resize(self, shape):
        method = self.pick("nearest", "linear")
        coordinates = self.pick("half_pixel", "align_corners", "asymmetric")
        return len(shape) > 1 and self.pick(
            nn.Upsample(self._sizes(shape, 1, 2, 3), method=method),
            nn.Resize(self._sizes(shape, 1, 3, 5, 11), method=method, coordinates=coordinates),
            nn.DepthToSpace(self._sizes(shape, 1, 2, 2)),
        )

    def prelu(self, shape):
        return nn.PReLU(0.1, axes=self.pick(-1, 1, None), trainable=self.pick(True, True, False))

    def stride(self, shape):
        start, step = self.pick((0, 2), (1, 3), (-1, -1), (-2, -2))
        return nn.Slice(start, axis=self._axis(shape), step=step)

    def several(self, shape):
        sides = [self.side(shape[-1], name=name, **self._linear_options()) for name in "ab"]
        join = self.pick(nn.Add, nn.Multiply, nn.Maximum, nn.Minimum)()
        return nn.Graph(
            *(nn.Node(side, "input") for side in sides), nn.Node(join, [*"ab", "input"])
        )

    def activation(self, shape):
        return nn.Activation(self.pick(*self.activations))

    def batch_norm(self, shape):
        return nn.BatchNorm(axis=self.pick(-1, -1, 1), activation=self.pick(*self.activations))

    def recurrent(self, shape):
        flags = ("return_sequences", "bidirectional", "use_recurrent_bias", "use_bias")
        options = {flag: self.pick(True, False) for flag in flags}
        layer = self.pick(
            nn.LSTM(5, cell_clip=self.pick(None, 0.3), **options),
            nn.GRU(5, reset_after=self.pick(True, False), **options),
            nn.RNN(5, **options),
        )
        return len(shape) in (2, 3) and (nn.TimeDistributed(layer) if shape[2:] else layer)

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
        return self._joined(self.pick(nn.Add, nn.Subtract, nn.Multiply, None), shape)

    def add(self, shape):
        return self._joined(nn.Add, shape)

    def subtract(self, shape):
        return self._joined(nn.Subtract, shape)

    def multiply(self, shape):
        return self._joined(nn.Multiply, shape)

    def concatenate(self, shape):
        return self._joined(None, shape)

    def _joined(self, kind, shape):
        join = kind(activation=self.pick(*self.activations)) if kind else None
        side = [self.side(shape[-1], **self._linear_options())]
        if kind and self.pick(True, False):
            side.insert(0, nn.Slice(0, 1, axis=self._axis(shape)))
        join = join or nn.Concatenate(axis=self._axis(shape))
        order = self.pick(["input", "side"], ["side", "input"])
        return nn.Graph(nn.Sequential(*side, name="side"), nn.Node(join, order))

    def pad(self, shape):
        return nn.Pad([self.pick(1, (1, 0), (0, 2)) for _ in range(self._axis(shape))])

    def constant(self, shape):
        """Arithmetic with a constant, which is either operand and is broadcast along some axes."""
        sizes = tuple(self.pick(1, n, n) for n in shape[self._axis(shape) - 1 :])
        join = self.pick(nn.Add, nn.Subtract, nn.Multiply)(activation=self.pick(*self.activations))
        order = self.pick(["input", "constant"], ["constant", "input"])
        return nn.Graph(nn.Constant(shape=sizes, name="constant"), nn.Node(join, order))

    def halves(self, shape):
        """Both halves of an axis go through one shared layer."""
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

    def attention(self, shape):
        causal = self.pick(False, True)
        window = self.pick(None, 1, 3) if causal else None
        layer = nn.MultiHeadAttention(self.pick(1, 2), key_units=3, causal=causal, window=window)
        return len(shape) == 2 and nn.Sequential(nn.PositionalEncoding(), layer)

    def _axis(self, shape):
        return int(self.rng.integers(1, len(shape) + 1))

    def _linear_options(self):
        return {
            "activation": self.pick(*self.activations),
            "use_bias": self.pick(True, True, False),
        }

    def _sizes(self, shape, *choices):
        return tuple(self.pick(*choices) for _ in shape[:-1])

    def _padding(self, shape):
        return self.pick("valid", "same", "causal", self._sizes(shape, (1, 1), (0, 1), (1, 0)))

    def _sliding(self, shape):
        return self._linear_options() | {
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
_WITH_WEIGHTS = {
    "fully_connected": "dense",
    "convolution": "convolution",
    "depthwise_convolution": "depthwise",
}
_WITHOUT_WEIGHTS = ["add", "subtract", "multiply", "concatenate", *_WINDOWS[2:]]


_OFTEN_BUILT = ["reduction", "resize", "prelu", "stride", "several", "grouped", "transposed"]


def random_model_of_built_layers(seed, format, target, depth=5):
    """A chain of the layers that some targets have no single operator for, among plain ones."""
    kinds = [*_OFTEN_BUILT, "batch_norm", "activation", "distributed", "convolution", "branch"]
    kinds += ["attention"] * (format != "uint8")
    drawing = Drawing(np.random.default_rng(seed), CLAMPS + BUILT, kinds)
    shape = drawing.pick((9, 4), (7, 6, 4), (3, 5, 6, 2))
    network = nn.Sequential(drawing.network(shape, depth), nn.FullyConnected(8))
    return _in_format(filled(network, shape, seed=seed), format, target, "float")


def built_layers(target):
    """By name, one of each layer that some targets have no single operator for, on (4, 5, 4)."""

    def of_positive(layer):
        return nn.Sequential(nn.Activation("softplus"), layer)

    def with_other(layer, *inputs, other=None):
        other = nn.Node(other or nn.Slice(-1, axis=2, step=-1), name="other")
        return nn.Graph(other, nn.Node(layer, ["input", "other", *inputs]))

    def reshaped(shape, layer):
        return nn.Sequential(nn.Reshape(shape), layer)

    usual = {*CURVES, "none", "relu", "relu6", "cos", "tan", "sqrt", "rsqrt", "log"}
    volume, above_one = (2, 5, 4, 2), nn.Sequential(nn.Activation("sigmoid"), nn.Activation("exp"))
    layers = {name: nn.Activation(name) for name in ACTIVATIONS if name not in usual}
    layers |= {
        "sqrt": of_positive(nn.Activation("sqrt")),
        "log": of_positive(nn.Activation("log")),
        "cube": nn.Power(3),
        "root": of_positive(nn.Power(0.3)),
        "prelu": nn.PReLU(),
        "leaky": nn.PReLU(0.1, trainable=False),
        "quotient": with_other(nn.Divide(), other=above_one),
        "third": with_other(
            nn.Divide(), other=nn.Sequential(nn.Constant(shape=(4, 1, 1)), nn.Activation("cos"))
        ),
        "sum_of_three": with_other(nn.Add(activation="relu"), "input"),
        "squared_difference": with_other(nn.Subtract(activation="square")),
        "maximum": with_other(nn.Maximum(), other=nn.Activation("tanh")),
        "minimum": with_other(nn.Minimum()),
        "max": nn.Reduce("max", axes=(1, 3)),
        "min": nn.Reduce("min"),
        "sum": nn.Reduce("sum", axes=2, keep_axes=True),
        "arg_max": nn.ArgMax(),
        "arg_min": nn.ArgMax(axis=2, smallest=True),
        "nearest": nn.Resize((7, 3), method="nearest", coordinates="asymmetric"),
        "corners": nn.Resize((7, 8), coordinates="align_corners"),
        "linear": reshaped((20, 4), nn.Upsample(3, method="linear")),
        "repeated": reshaped(volume, nn.Upsample((2, 1, 3))),
        "depth_to_space": nn.DepthToSpace((2, 2)),
        "grouped": nn.Conv(6, (2, 2), groups=2, activation="relu"),
        "transposed": nn.ConvTranspose(3, (3, 1), stride=2, padding="same", activation="relu6"),
        "volume": reshaped(volume, nn.Conv(3, (2, 2, 2), stride=(1, 2, 1), padding="same")),
        "pooled_volume": reshaped(volume, nn.AveragePool((2, 2, 2), stride=1, padding="same")),
        "norm": nn.BatchNorm(axis=1),
        "flat_norm": nn.Sequential(nn.Flatten(), nn.BatchNorm(activation="relu")),
    }
    lacking_in_onert = {
        "sum": layers.pop("sum"),
        "matmul": with_other(nn.MatMul(), other=nn.Permute((1, 3, 2))),
        "positions": nn.PositionalEncoding(),
    }
    return layers if "onert" in target else layers | lacking_in_onert


def model_of_built_layers(target):
    """The float model with `built_layers` side by side, each with an output of its own."""
    layers = built_layers(target)
    nodes = [nn.Node(layer, "input", name=name) for name, layer in layers.items()]
    # The first layer changes nothing, but gives integers even to those that only move values.
    return filled(nn.Sequential(nn.Pad([0]), nn.Graph(*nodes, outputs=list(layers))), (4, 5, 4))


def random_model(seed, format, target, depth=5):
    """A chain of layers that `target` runs in `format`. A final `+` means integer weights only."""
    rng, runtime = np.random.default_rng(seed), find_target(target)
    dtype, is_onert = ACTIVATION_DTYPES.get(format), str(target).startswith("onert")
    drawing = Drawing(rng, CLAMPS + CURVES + FORMULAS, _ANYWHERE + _WINDOWS + ["batch_norm"])
    shape = drawing.pick((9, 4), (7, 6, 3), (6, 8, 1), (3, 5, 6, 2))
    if dtype:
        drawing.activations = [a for a in CLAMPS + CURVES if a == "none" or runtime.runs(a, dtype)]
        # On integers a loop compiles slowly, so only the deeper chains of a long search have one.
        drawing.kinds = _ANYWHERE + _WINDOWS + ["recurrent"] * (depth > 2 and not is_onert)
    elif format.startswith(("q", "s")) or (format == "hybrid_int8" and is_onert):
        drawing.kinds, drawing.widths = ["dense", "dense", "activation", "distributed"], (32, 64)
        drawing.kinds += ["convolution", "depthwise"] * format.startswith("sparse")
        shape = drawing.pick((32,), (3, 64), (3, 4, 32))
    elif format != "hybrid_int8":
        drawing.kinds += ["recurrent"] + ["grouped", "transposed"] * (not is_onert)
    first = [nn.Standardize()] * drawing.pick(0, 1)
    layers, io = (
        [*first, *drawing.network(shape, depth).layers],
        drawing.pick("float", "float", "integer"),
    )
    if "mean" in drawing.kinds:  # the other formats need widths in whole blocks
        after = shape_after(nn.Sequential(*layers), shape)
        layers.append(drawing.pick(drawing.pad, drawing.constant)(after))
    model = filled(nn.Sequential(*layers, nn.FullyConnected(32)), shape, seed=seed)
    return _in_format(model, format, target, io)


def model_of_every_operator(seed, format, target):
    """Each operator that `target` runs in `format`, side by side, with an output of its own.

    In a chain, later layers round away most errors of one step. Here none is hidden.
    """
    rng, runtime, type = (
        np.random.default_rng(seed),
        find_target(target),
        ACTIVATION_DTYPES.get(format),
    )
    weights, shape = format.replace("int16", "int8").removesuffix("+"), (6, 5, 32)
    drawing = Drawing(rng, ["none"], [], widths=(16, 32))

    def runs(operator, *weights):
        key = operator, type or "float32", *weights
        return any(runtime.runs(*key, scales=scales) for scales in ("per_tensor", "per_unit"))

    # A target that lacks another format gets the same values in float32.
    is_exact_format = type or format in ("hybrid_int8", "q4_0", "q8_0")
    kinds = [
        kind for name, kind in _WITH_WEIGHTS.items() if not is_exact_format or runs(name, weights)
    ]
    if type or format == "float32":
        drawing.kinds = [kind for kind in _WITHOUT_WEIGHTS if runs(kind)]
    if "dense" not in kinds:  # the side of a branch is a dense layer
        drawing.side = lambda units, **options: nn.Conv(units, (1, 1), **options)
    if format == "float32":
        kinds += ["batch_norm", "move"] + ["grouped", "transposed"] * ("onert" not in target)
    layers = [
        dataclasses.replace(drawing, kinds=[kind]).network(shape, 1, most=4000)
        for kind in kinds + drawing.kinds
    ]
    if "dense" in kinds:
        # Runtimes have other kernels for one row, for an odd width and for no bias.
        layers.append(nn.Sequential(nn.Flatten(), nn.FullyConnected(32, activation="relu")))
        if type:
            odd = nn.Slice(0, 31, axis=3), nn.FullyConnected(9, use_bias=False, activation="relu6")
            layers.append(nn.Sequential(*odd))
    if type or format == "float32":
        padded = nn.Conv(4, (2, 2), padding=((1, 0), (1, 1)))
        layers.append(nn.Sequential(padded, nn.Permute((3, 1, 2)), nn.Slice(1, None, axis=2)))
        names = [name for name in [*CLAMPS, *CURVES, "gelu", "tanh_gelu"] if runs(name)]
        layers += map(nn.Activation, dict.fromkeys(names + FORMULAS * (not type)))
    if format == "float32":
        layers.append(nn.Sequential(nn.Reshape((30, 32)), drawing.recurrent((30, 32))))
    if type or format == "float32":
        layers += [drawing.pad(shape), drawing.constant(shape)]
    if type and runs("rsqrt"):
        positive_root = nn.Sequential(nn.Activation("sigmoid"), nn.Activation("rsqrt"))
        layers += [nn.Activation("abs"), positive_root]
    names = [f"output_{i}" for i in range(len(layers))]
    nodes = [nn.Node(layer, "input", name=name) for layer, name in zip(layers, names, strict=True)]
    model = filled(nn.Graph(*nodes, outputs=names), shape, seed=seed)
    return _in_format(model, format, target, "float" if runs("quantize") else "integer")


def _in_format(model, format, target, io):
    if format == "float32":
        return model
    if format.startswith("sparse"):
        return nnjax.prune(model, 0.5, structure=format.partition("_")[2] or "weights")
    if format not in ACTIVATION_DTYPES:
        return nnjax.quantize(model, format.removesuffix("+"), target=target)
    (x,) = verification.random_inputs(model, 32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*so these weights are int8")  # of a narrow int4 layer
        return nnjax.quantize(model, format, calibration=x, target=target, io=io)
