"""Runs that must not depend on the devices. The suite runs a few; to run all, or those named:

python -m tests.distributed.device_cases [CASE...]
"""

import dataclasses
import sys

import jax
import numpy as np
import optax

import nnjax
from nnjax import nn
from tests.support import assert_close, batches, blobs, fit, normal, two_layers


def _noisy():
    return two_layers(nn.BatchNorm(), nn.Dropout(0.3))


def _whole_batch_loss(outputs, labels):
    """It looks across rows, so batch padding would show."""
    return jax.numpy.square(outputs - outputs.mean(0) - labels).mean()


def _sequences(*layers):
    x, lengths = normal(21, 6, 4), np.arange(21) % 6 + 1
    network = nn.Sequential(*layers, nn.TimeDistributed(nn.FullyConnected(3)))
    return {"model": nnjax.Model.create(network, x), "data": (x, x[..., :3].argmax(-1), lengths)}


def _images():
    layers = nn.Conv(4, (3, 3), activation="relu"), nn.MaxPool((2, 2)), nn.Flatten()
    x = normal(20, 6, 6, 2)
    model = nnjax.Model.create(nn.Sequential(*layers, nn.FullyConnected(3)), x)
    return {"model": model, "data": (x, np.arange(20) % 3)}


def _wide(**options):
    layers = nn.FullyConnected(256, activation="relu"), nn.FullyConnected(3)
    model = nnjax.Model.create(nn.Sequential(*layers), normal(1, 4))
    return {"model": model, "data": blobs(500), "batch_size": 256, "validation": 0.2} | options


def _pruning():
    optimizer = nnjax.prune_gradually(optax.sgd(0.1, 0.9), two_layers(), 0.5, begin=0, end=5)
    return {"optimizer": optimizer, "shard_optimizer": True}


_MOMENTUM = optax.sgd(0.1, momentum=0.9)

# The options of `fit`. Batches of 10 and 7 rows divide among neither 4 nor 8 devices.
CASES = {
    "batch norm, dropout and a short batch": lambda: (
        {"model": _noisy(), "data": blobs(44), "batch_size": 10, "validation": 0.25}
    ),
    "sharded masters": lambda: (
        {"precision": "float16", "optimizer": optax.adam(0.01), "shard_optimizer": True}
    ),
    "a loss across rows": lambda: (
        {"loss": _whole_batch_loss, "data": (normal(17, 4), normal(17, 3)), "batch_size": 7}
    ),
    "an iterable": lambda: {"model": _noisy(), "data": batches(blobs(33), 10)},
    "micro-batches": lambda: {"model": _noisy(), "batch_size": 20, "micro_batches": 3},
    "fewer rows than devices": lambda: {"batch_size": 1, "data": blobs(5)},
    "masks": lambda: _sequences(
        nn.TimeDistributed(nn.BatchNorm()), nn.LSTM(5, return_sequences=True, dropout=0.2)
    ),
    "convolution": _images,
    "int8 weights": lambda: (
        {"precision": {"weights": "int8"}, "optimizer": _MOMENTUM, "shard_optimizer": True}
    ),
    "8-bit moments": lambda: {"optimizer": nnjax.optim.adam_8bit(0.01), "shard_optimizer": True},
    "stochastic rounding": lambda: (
        {"precision": {"weights": "int8", "rounding": "stochastic"}, "shard_optimizer": True}
    ),
    "retries": lambda: {"precision": {"compute": "float16", "overflow": "retry"}},
    "stored features": lambda: {"trainable": {"head": "all"}, "data": blobs(35)},
    "lora": lambda: {"trainable": "lora 2", "optimizer": _MOMENTUM, "shard_optimizer": True},
    "a budget": lambda: _wide(budget="60KiB", optimizer=_MOMENTUM, shard_optimizer=True),
    "a budget and stored features": lambda: _wide(budget="1MiB", trainable="last 1"),
    "pruning": _pruning,
    "quantisation-aware": lambda: (
        {"model": nnjax.quantize(two_layers(), "int8", calibration=blobs()[0])}
    ),
    "the best epoch": lambda: {"validation": 0.25, "keep_best": True, "patience": 1},
    "a line search": lambda: {"optimizer": optax.lbfgs(), "batch_size": 40},
    "averaged weights and a plateau": lambda: {
        "optimizer": optax.chain(
            optax.contrib.schedule_free_sgd(0.3), optax.contrib.reduce_on_plateau(0.5, 1, rtol=0.9)
        ),
        "epochs": 3,
        "shard_optimizer": True,
    },
    "gradients by example": lambda: (
        {"optimizer": optax.contrib.dpsgd(0.3, 0.5, 0.1, key=0), "data": blobs(35)}
    ),
    "noise": lambda: {"optimizer": optax.noisy_sgd(0.1, key=0), "shard_optimizer": True},
}
# Where a rounding error can tip a value into the next float16 or int8.
_COARSE = (
    *("sharded masters", "retries", "int8 weights", "8-bit moments", "quantisation-aware"),
    "stochastic rounding",
)


def run(name, devices):
    return fit(**{"epochs": 2, "devices": devices} | CASES[name]())


def values(run):
    """Its losses and weights."""
    weights = jax.tree.map(
        lambda w: w.decode() if hasattr(w, "decode") else w,
        dataclasses.replace(run.model, task=None),
        is_leaf=lambda node: hasattr(node, "decode"),
    )
    return jax.tree.leaves(weights), list(run.history)


def require_agreement(name, found, expected):
    assert_close(values(found), values(expected), 2e-3 if name in _COARSE else 1e-5)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for name in sys.argv[1:] or CASES:
        expected = run(name, 1)
        for count in (2, 8):
            require_agreement(name, run(name, count), expected)
        print(f"{name}: 1, 2 and 8 devices agree", flush=True)
