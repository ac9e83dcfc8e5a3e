"""A convolutional net and an LSTM, trained in float32 through `nnjax.fit`, Keras and PyTorch."""

import argparse
import copy
import functools
import math

import numpy as np
import torch

import nnjax
from benchmarks import trainers
from benchmarks.training import best_keras, print_versions, report, timed
from benchmarks.workloads import LEARNING_RATE
from nnjax import nn

keras = trainers.import_keras()


class Net:
    """One network in three frameworks. All start from nnjax's weights."""

    steps_per_epoch, epochs, classes = 50, 2, 10
    steps = steps_per_epoch * epochs

    @functools.cached_property
    def model(self):
        return nnjax.Model.create(self.in_nnjax(), np.zeros((1, *self.batch[1:]), np.float32))

    def weights(self):
        """In running order, which is how Keras lists them too."""
        order = ("weight", "recurrent_weight", "bias")
        layers = (self.model.params[name] for name in sorted(self.model.params))
        return [np.array(own[name]) for own in layers for name in order if name in own]

    def data(self):
        rng, rows = np.random.default_rng(1), self.steps_per_epoch * self.batch[0]
        x = rng.standard_normal((rows, *self.batch[1:]), np.float32)
        return x, rng.integers(0, self.classes, (rows, *self.label_shape), np.int32)


class Convolutional(Net):
    batch, label_shape = (128, 28, 28, 1), ()
    flops = 2 * 128 * (2 * 784 * 9 * 16 + 3 * (196 * 144 * 32 + 1568 * 64 + 640))

    def in_nnjax(self):
        same = {"kernel_size": (3, 3), "padding": "same", "activation": "relu"}
        return nn.Sequential(
            *(nn.Conv(16, **same, name="0"), nn.MaxPool((2, 2))),
            *(nn.Conv(32, **same, name="1"), nn.MaxPool((2, 2))),
            nn.Flatten(),
            nn.FullyConnected(64, activation="relu", name="2"),
            nn.FullyConnected(self.classes, name="3"),
        )

    def in_keras(self):
        layers, same = keras.layers, {"kernel_size": 3, "padding": "same", "activation": "relu"}
        pooled = [one for n in (16, 32) for one in (layers.Conv2D(n, **same), layers.MaxPool2D(2))]
        return [*pooled, layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(self.classes)]

    def in_torch(self):
        return TorchConvolutional(self.weights()).to(memory_format=torch.channels_last)


class TorchConvolutional(torch.nn.Module):
    """Channels last, the faster of its layouts."""

    def __init__(self, weights):
        super().__init__()
        self.arrays = torch.nn.ParameterList(
            torch.tensor((w.transpose(3, 2, 0, 1) if w.ndim == 4 else w.T).copy()) for w in weights
        )

    def forward(self, x):
        f, arrays, x = torch.nn.functional, list(self.arrays), x.permute(0, 3, 1, 2)
        for i in (0, 2):
            x = f.max_pool2d(f.conv2d(x, *arrays[i : i + 2], padding=1).relu_(), 2)
        x = x.permute(0, 2, 3, 1).flatten(1)
        return f.linear(f.linear(x, *arrays[4:6]).relu_(), *arrays[6:])


class Recurrent(Net):
    batch, label_shape = (32, 64, 32), (64,)
    flops = 2 * math.prod(batch[:2]) * (2 * 32 * 512 + 3 * 128 * (512 + 10))

    def in_nnjax(self):
        head = nn.TimeDistributed(nn.FullyConnected(self.classes), name="1")
        return nn.Sequential(nn.LSTM(128, return_sequences=True, name="0"), head)

    def in_keras(self):
        return [keras.layers.LSTM(128, return_sequences=True), keras.layers.Dense(self.classes)]

    def in_torch(self):
        return TorchRecurrent(self.weights())


class TorchRecurrent(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(32, 128, batch_first=True), torch.nn.Linear(128, 10)
        weights.insert(3, np.zeros_like(weights[2]))  # its second bias, which the others lack
        for parameter, array in zip(self.parameters(), weights, strict=True):
            parameter.data = torch.tensor(array.T.copy())
        self.lstm.bias_hh_l0.requires_grad_(False)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def keras_fit(net, steps_per_execution):
    model = keras.Sequential([keras.Input(net.batch[1:]), *net.in_keras()])
    return trainers.keras_fitting(
        model, net.weights(), *net.data(), net.batch[0], steps_per_execution
    )


def torch_eager(net, dtype=torch.float32):
    start, (x, y) = net.in_torch().to(dtype), map(torch.tensor, net.data())
    batches = list(zip(x.to(dtype).split(net.batch[0]), y.long().split(net.batch[0]), strict=True))

    def train(epochs, check=False):
        module = copy.deepcopy(start)
        optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE, fused=True)
        for _ in range(epochs):
            losses = []
            for inputs, labels in batches:
                logits = module(inputs).flatten(0, -2)
                loss = torch.nn.functional.cross_entropy(logits, labels.ravel())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    return train


NETS = {"conv": Convolutional, "lstm": Recurrent}
MAKERS = {
    "nnjax": lambda net: trainers.fitting(net.model, net),
    "keras": functools.partial(best_keras, make=keras_fit),
    "torch": torch_eager,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_versions()
    makers = {(who, "float32"): make for who, make in MAKERS.items()}
    for name in arguments.workloads:
        net = NETS[name]()
        expected = torch_eager(net, torch.float64)(1)
        report(name, net, *timed(net, makers, expected, arguments.rounds))


if __name__ == "__main__":
    main()
