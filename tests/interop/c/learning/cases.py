"""Small models with their data, and a comparison of their steps in C with those of `fit`."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import optax

import nnjax
from nnjax import nn
from nnjax.formats.encoded import as_float32
from nnjax.interop.c.export import to_c
from nnjax.interop.c.harness import Verb
from nnjax.nn.task import with_lengths
from nnjax.nn.weights import named_weights
from nnjax.patterns import map_named
from tests.support import assert_close, normal

STEPS = 50
ADAM = {"type": "adam", "learning_rate": 0.003}
SGD = {"type": "sgd", "learning_rate": 0.02}
MOMENTUM = {"type": "sgd", "learning_rate": 0.005, "momentum": 0.9}


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    network: Any
    shape: tuple
    learn: Any
    optimizer: Any = dataclasses.field(default_factory=lambda: ADAM)
    loss: Any = "cross_entropy"
    convert: Any = lambda model, x, lengths: model
    padded: bool = False

    @functools.cached_property
    def real(self):
        return normal(STEPS, *self.shape) / 4 ** (len(self.shape) == 1)

    @functools.cached_property
    def x(self):
        takes_int8 = self.model.example.arrays[0].dtype == np.int8
        return (self.real * 30).clip(-128, 127).astype(np.int8) if takes_int8 else self.real

    @functools.cached_property
    def lengths(self):
        steps = self.shape[0]
        return (
            np.random.default_rng(1).integers(steps // 2, steps + 1, STEPS) if self.padded else None
        )

    @functools.cached_property
    def model(self):
        """As if trained: no bias is zero, and no statistic is at its start."""

        def varied(name, array):
            if array.dtype == bool:
                return np.True_
            noise = 0.1 * normal(*array.shape, seed=len(name))
            return np.asarray(array) + noise if array.ndim < 2 else array

        model = nnjax.Model.create(self.network, self.real)
        params, state = (jax.device_put(map_named(varied, t)) for t in (model.params, model.state))
        task = with_lengths(model.task) if self.padded else model.task
        model = dataclasses.replace(model, params=params, state=state, task=task)
        return self.convert(model, self.real, self.lengths)

    @functools.cached_property
    def labels(self):
        def for_loss(loss, shape):
            if loss == "cross_entropy":
                return np.random.default_rng(2).integers(shape[-1], size=shape[:-1])
            return np.float32(normal(*shape) > 0) if "binary" in loss else normal(*shape)

        outputs = jax.tree.leaves(jax.eval_shape(self.model, self.x))
        pairs = zip(np.atleast_1d(self.loss), outputs, strict=True)
        return tuple(for_loss(loss, y.shape) for loss, y in pairs if loss != "none")

    def generated(self, name):
        return to_c(self.model, name, learn=self.learn, optimizer=self.optimizer, loss=self.loss)

    @functools.cached_property
    def inputs(self):
        """The arguments of each call, with NaN in any padding."""
        if not self.padded:
            return [(x,) for x in self.x]
        return [
            (np.concatenate([x[:n], x[n:] * np.nan]), n)
            for x, n in zip(self.x, self.lengths, strict=True)
        ]

    @property
    def lessons(self):
        each = zip(self.inputs, *self.labels, strict=True)
        return [(Verb.LEARN, *inputs, *labels) for inputs, *labels in each]

    @property
    def commands(self):
        runs = [(Verb.RUN, *inputs) for inputs in self.inputs]
        # Runs share the arena with the steps, and must not disturb them.
        mixed = [own for i, step in enumerate(self.lessons) for own in (step, *runs[: i % 3])]
        return [(Verb.RESET,), *mixed, (Verb.SAVE,), *runs]

    @functools.cached_property
    def expected(self):
        """The model before and after `fit`, by public names alone."""
        settings, start = dict(self.optimizer), nnjax.learner(self.model, self.learn)
        optimizer = getattr(optax, settings.pop("type"))(**settings)
        labels = self.labels[0] if isinstance(self.loss, str) else self.labels
        data = (self.x, labels, self.lengths)
        options = {"optimizer": optimizer, "batch_size": 1, "shuffle": False}
        return start, nnjax.fit(start, data, loss=self.loss, trainable=self.learn, **options).model

    def check(self, replies):
        assert [reply.error for reply in replies] == [None] * len(replies)
        (start, fitted), learnt = (
            self.expected,
            nnjax.load_weights(self.model, replies[-STEPS - 1].value),
        )
        before, wanted, found = (
            {name: np.asarray(as_float32(own.value)) for name, own in named_weights(model).items()}
            for model in (start, fitted, learnt)
        )
        assert max(np.abs(wanted[name] - before[name]).max() for name in before) > 0.005
        assert_close(found, wanted, 2e-6)
        outputs = zip(*(reply.value for reply in replies[-STEPS:]), strict=True)
        predicted = jax.tree.leaves(learnt(self.x, mask=self.lengths, target="tflm"))
        assert_close(list(map(np.concatenate, outputs)), predicted)


def quantized(format="int8", **options):
    def convert(model, x, lengths):
        return nnjax.quantize(model, format, calibration=x, mask=lengths, **options)

    return convert


def dense(*between, activation="relu", outputs=3, last="none"):
    return nn.Sequential(
        nn.FullyConnected(8, activation="relu", name="first"),
        nn.FullyConnected(7, activation=activation, name="hidden"),
        *between,
        nn.FullyConnected(outputs, activation=last, name="head"),
    )


def pictures():
    return nn.Sequential(
        nn.Standardize(),
        nn.Conv(4, (3, 2), stride=(2, 1), padding="same", activation="relu", name="stem"),
        nn.DepthwiseConv((2, 3), multiplier=2, dilation=(2, 1), padding="same", use_bias=False),
        nn.BatchNorm(activation="relu6"),
        nn.MaxPool((2, 2), stride=1, padding="same"),
        nn.Conv(6, (2, 2), groups=2, activation="relu", name="grouped"),
        nn.AveragePool((2, 2), padding="same"),
        nn.Dropout(0.2),
        nn.Flatten(order="chw"),
        nn.FullyConnected(3, activation="softmax", name="head"),
    )


def sequences(*end):
    return nn.Graph(
        nn.Conv(4, 3, padding="causal", activation="relu", name="stem"),
        nn.Conv(4, 4, stride=2, padding="same", activation="tanh", name="strided"),
        nn.Conv(4, 3, dilation=2, padding="same", name="branch"),
        nn.Node(nn.Add(activation="relu"), ("strided", "branch"), name="sum"),
        nn.Node(nn.MaxPool(3, stride=2, padding="same"), "sum", name="largest"),
        nn.Node(nn.AveragePool(2, padding="same"), "sum", name="mean"),
        nn.Node(nn.Concatenate(), ("largest", "mean")),
        *end,
    )
