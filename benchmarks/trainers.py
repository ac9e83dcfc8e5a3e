"""The same training in each framework.

A trainer takes a workload and gives `train(epochs, check)`, which starts from the workload's
weights, waits for the result and returns the last epoch's mean loss. With `check`, rows are taken
in order, so that the loss can be compared. Only nnjax shuffles while it is timed.
"""

import contextlib
import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnjax
from benchmarks.workloads import LEARNING_RATE
from nnjax import nn


def nnjax_model(workload):
    *hidden, classes = workload.widths[1:]
    layers = [nn.FullyConnected(units, activation="relu") for units in hidden]
    layers.append(nn.FullyConnected(classes))
    wrap = nn.TimeDistributed if len(workload.batch) > 1 else dataclasses.replace
    network = nn.Sequential(*(wrap(layer, name=str(i)) for i, layer in enumerate(layers)))
    model = nnjax.Model.create(network, np.zeros((1, *workload.batch[1:], workload.widths[0])))
    params = {str(i): {"weight": w, "bias": b} for i, (w, b) in enumerate(workload.weights())}
    return dataclasses.replace(model, params=jax.device_put(params))


def nnjax_fit(workload, precision=None):
    return fitting(nnjax_model(workload), workload, precision)


def fitting(model, workload, precision=None):
    data = workload.data()

    def train(epochs, check=False):
        run = nnjax.fit(
            model,
            data,
            loss="cross_entropy",
            optimizer=optax.adam(LEARNING_RATE),
            precision=precision,
            epochs=epochs,
            batch_size=workload.batch[0],
            shuffle=not check,
            progress=False,
        )
        return run.history[-1]["loss"]

    return train


def plain_loss(params, x, y):
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    logits = x @ params[-1][0] + params[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def _batches(workload):
    """(steps, rows, ...), with time folded into the rows, which every peer runs fastest."""
    x, y = workload.data()
    steps = workload.steps_per_epoch
    return x.reshape(steps, -1, x.shape[-1]), y.reshape(steps, -1)


def jax_scan(workload, compiler_options=None):
    optimizer = optax.adam(LEARNING_RATE)
    weights, batches = jax.device_put((workload.weights(), _batches(workload)))

    def step(carry, batch):
        params, opt_state = carry
        loss, grads = jax.value_and_grad(plain_loss)(params, *batch)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), loss

    start = jax.jit(lambda params: (jax.tree.map(jnp.copy, params), optimizer.init(params)))
    epoch = jax.jit(
        functools.partial(jax.lax.scan, step), donate_argnums=0, compiler_options=compiler_options
    )

    def train(epochs, check=False):
        carry = start(weights)
        for _ in range(epochs):
            carry, losses = epoch(carry, batches)
        return float(np.asarray(losses).mean())

    return train


def flax_nnx(workload, precision="float32"):
    from flax import nnx

    weights = workload.weights()
    batches = jax.device_put(list(zip(*_batches(workload), strict=True)))
    linears = [nnx.Linear(*w.shape, dtype=precision, rngs=nnx.Rngs(0)) for w, _ in weights]
    model = nnx.Sequential(*[part for linear in linears for part in (linear, nnx.relu)][:-1])
    adam = optax.adam(LEARNING_RATE)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x, y):
        def loss_of(model):
            logits = model(x).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        loss, grads = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, grads)
        return loss

    def train(epochs, check=False):
        for linear, (weight, bias) in zip(linears, weights, strict=True):
            linear.kernel[...], linear.bias[...] = jnp.array(weight), jnp.array(bias)
        cached = nnx.cached_partial(step, model, nnx.Optimizer(model, adam, wrt=nnx.Param))
        for _ in range(epochs):
            losses = [cached(*batch) for batch in batches]
        return float(np.mean(jax.device_get(losses)))

    return train


def import_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    return keras


def keras_fit(workload, steps_per_execution, only_biases=False, precision="float32"):
    keras = import_keras()
    x, y = _batches(workload)
    batch_size, x, y = x.shape[1], x.reshape(-1, x.shape[-1]), y.ravel()
    *hidden, classes = workload.widths[1:]
    policy = precision if precision == "float32" else f"mixed_{precision}"
    dense = functools.partial(keras.layers.Dense, dtype=policy)
    layers = [dense(units, activation="relu") for units in hidden]
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers, dense(classes)])
    for layer in model.layers:
        layer.kernel.trainable = not only_biases
    weights = [array for pair in workload.weights() for array in pair]
    return keras_fitting(model, weights, x, y, batch_size, steps_per_execution)


def keras_fitting(model, weights, x, y, batch_size, steps_per_execution):
    keras = import_keras()
    model.compile(
        keras.optimizers.Adam(LEARNING_RATE, epsilon=1e-8),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=steps_per_execution,
    )

    def train(epochs, check=False):
        model.set_weights(weights)
        for variable in model.optimizer.variables:
            if variable is not model.optimizer.learning_rate:
                variable.assign(jnp.zeros(variable.shape, variable.dtype))
        history = model.fit(x, y, batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0)
        return history.history["loss"][-1]

    return train


def torch_eager(workload, dtype="float32", only_biases=False, precision="float32"):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    as_tensor = functools.partial(torch.tensor, dtype=getattr(torch, dtype), device=device)
    x, y = _batches(workload)
    batches = list(zip(as_tensor(x), torch.tensor(y, device=device).long(), strict=True))
    weights = [as_tensor(array.T.copy()) for pair in workload.weights() for array in pair]
    autocast = contextlib.nullcontext
    if precision != "float32":
        autocast = functools.partial(torch.autocast, device, getattr(torch, precision))

    def train(epochs, check=False):
        params = [w.clone().requires_grad_(w.ndim == 1 or not only_biases) for w in weights]
        optimizer = torch.optim.Adam(params, LEARNING_RATE, fused=True)
        for _ in range(epochs):
            losses = []
            for h, labels in batches:
                with autocast():
                    for i in range(0, len(params) - 2, 2):
                        h = torch.nn.functional.linear(h, params[i], params[i + 1]).relu_()
                    logits = torch.nn.functional.linear(h, *params[-2:])
                    loss = torch.nn.functional.cross_entropy(logits, labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    return train
