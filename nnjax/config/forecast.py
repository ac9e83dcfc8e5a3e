"""Preparing a forecast's network: to predict the change from the last known value, and fairly.

A slow signal changes by a small fraction of its range. A network that had to give the level itself
would need to copy its input more exactly than training gets it, and would lose to the last value.
"""

import math

import jax
import numpy as np

from nnjax import nn
from nnjax.data.mapped import take
from nnjax.data.sources.source import Source
from nnjax.errors import NnjaxError
from nnjax.nn.layer import final_activation
from nnjax.nn.model import Model
from nnjax.nn.traversal import leaf_layers

_SAMPLED_WINDOWS = 1024
_LEAST_CHANGE = 2.0**-8


def forecasting_changes(
    network: nn.Layer, source: Source, outputs: tuple[int, ...] | None
) -> nn.Layer | None:
    """The network between layers that make it relative to its window's last row, if that suits it.

    It sees each earlier row as its difference from the last, and then the last row itself. Its
    output is scaled to the size of a typical change, and added to the last value of the label. A
    network with an output for each step sees the rows themselves, and adds to each step's value.

    Args:
        outputs: The shape of the network's output.
    """
    task = source.task
    features = task.forecast_features()
    has_own = any(
        isinstance(layer, nn.Standardize | nn.Destandardize) for _, layer in leaf_layers(network)
    )
    if not (features and outputs) or has_own or final_activation(network) not in (None, "none"):
        return None
    horizon, count = task.horizon or 1, len(features)
    is_by_step = outputs[1:] == (task.window, count) and horizon != task.window
    if not (is_by_step or outputs[1:] in ((count,), (horizon * count,), (horizon, count))):
        return None

    def node(layer: nn.Layer, name: str, *inputs: str) -> nn.Node:
        return nn.Node(layer, inputs or None, name=name)

    # The first slice takes the whole input. In a stream, it keeps the latest rows as state.
    relative = [
        node(nn.Slice(-(task.window or 1), axis=1), "window"),
        node(nn.Slice(-1, axis=1), "last_row"),
        node(nn.Slice(0, -1, axis=1), "earlier_rows", "window"),
        node(nn.Subtract(), "differences", "earlier_rows", "last_row"),
        node(nn.Concatenate(axis=1), "relative_rows", "differences", "last_row"),
    ]
    is_relative = not is_by_step and task.window != 1
    base = "last_row" if is_relative else "standardize"
    own = network.layers if isinstance(network, nn.Sequential) else [network]
    names = [f"last_value_{i}" for i in range(count)]
    return nn.Graph(
        nn.Standardize(),
        *(relative if is_relative else []),
        *own,
        node(nn.Reshape((math.prod(outputs[1:]) // count, count)), "unscaled_change"),
        node(nn.Constant(_typical_change(source, features)), "typical_change"),
        node(nn.Multiply(), "change", "unscaled_change", "typical_change"),
        *(node(nn.Slice(i, i + 1), n, base) for i, n in zip(features, names, strict=True)),
        *([node(nn.Concatenate(), "last_values", *names)] if count > 1 else []),
        node(nn.Add(), "forecast_rows", "change", "last_values" if count > 1 else names[0]),
        node(nn.Reshape(outputs[1:]), "forecast"),
        nn.Destandardize(),
    )


def require_causal(model: Model, source: Source) -> None:
    """Refuse a forecast for each step that sees later steps, since those hold its targets."""
    window, horizon = source.task.window or 0, source.task.horizon
    if not horizon or horizon >= window or source.output_shape(model)[1:-1] != (window,):
        return
    x = np.random.default_rng(0).standard_normal((2, 8, *source.inputs[0].shape[1:]), np.float32)
    x[1, :, :-1] = x[0, :, :-1]
    both = jax.jit(lambda own, inputs: jax.lax.map(own, inputs))(model, x)
    y = np.asarray(jax.tree.leaves(both)[0], np.float32)[:, :, :-horizon]
    if np.abs(y[1] - y[0]).max() > 1e-5 * np.ptp(y):
        raise NnjaxError(
            "the model forecasts from each step, but its outputs depend on later steps, which hold "
            'their targets. Use padding = "causal" and layers that look only back, or give one '
            "forecast for the whole window, as a flatten before the last layer does."
        )


def _typical_change(source: Source, features: list[int]) -> float:
    """How far the labels move over the horizon, in standard deviations, as a power of two."""
    (windows,), horizon = source.inputs, source.task.horizon or 1
    examples = source.holdout.rows(len(windows))[0] if source.holdout else np.arange(len(windows))
    x = take(windows, examples[:: -(-len(examples) // _SAMPLED_WINDOWS)])[..., features]
    if not (lag := min(horizon, x.shape[1] - 1)):
        return 1.0
    x = x.astype(np.float64)
    # Beyond the window, it is taken to wander as a random walk does.
    changes = np.square(x[:, lag:] - x[:, :-lag]).mean((0, 1)) * horizon / lag
    fraction = math.sqrt(np.max(changes / np.maximum(x.var((0, 1)), np.finfo(float).tiny)))
    return 2.0 ** round(math.log2(min(max(fraction, _LEAST_CHANGE), 1)))
