"""`plot.gradients`: the magnitudes of a model's gradients, against the range of float16."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax.data.dataset import Batch
from nnjax.data.feed.iterables import IterableFeed
from nnjax.data.mapped import take
from nnjax.errors import NnjaxError, require_integer, require_number
from nnjax.formats.encoded import as_float32, is_encoded, is_float
from nnjax.nn.auxiliary import split_auxiliary_loss
from nnjax.nn.layer import Context, Layer, Params, State, key_for, layer_name, with_masks
from nnjax.nn.model import Model
from nnjax.nn.traversal import Place, propagate_with_masks
from nnjax.ops.masks import Masks, exact_masks, input_masks, zero_padding
from nnjax.optim.loss_scale import gradient_proxy, with_proxy
from nnjax.optim.trees import map_weights
from nnjax.patterns import named_leaves, subtree
from nnjax.plot.canvas import BLUE, GREY, RED, new_figure, set_names
from nnjax.train.evaluate import scoring_objective, unbatched_feed
from nnjax.train.options import LossLike
from nnjax.train.standardize import fit_standardization, with_label_standardization
from nnjax.train.step.objective import Objective, training_loss

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


# Exponents of two: float16 rounds to zero up to the first, is subnormal below the second, and
# overflows at the third.
_ZERO, _NORMAL, _INFINITE = -25, -14, 16
_MIN_EXPONENT, _MAX_EXPONENT = -60, 40
_STYLES: dict[str, dict[str, Any]] = {
    "outputs": {"color": RED, "linewidth": 1.3},
    "weights": {"color": BLUE, "alpha": 0.5, "fill": True},
}


def gradients(
    source: Any,
    data: Any = None,
    *,
    loss: LossLike | None = None,
    batch_size: int = 32,
    loss_scale: float = 1.0,
) -> "Figure":
    """Plot a histogram of each layer's gradient magnitudes, over the range of float16.

    Each is labelled with the fraction that float16 would round to zero or to infinity. Gradients
    that are exactly zero, as behind a ReLU, are left out.

    Args:
        source: A `Model`, whose gradients are then taken in float32 for one batch of `data`, of
            each layer's weights and outputs. Or any pytree of unscaled gradients.
        data: For a model, as in `fit`.
        loss: As in `fit`. The default is the built-in loss that the model was trained with.
        batch_size: As in training. The loss is a mean, so a larger batch makes gradients smaller.
        loss_scale: Draw the gradients as the backward pass would carry them at this scale.
    """
    require_number("loss_scale", loss_scale)
    if not loss_scale:
        raise NnjaxError("loss_scale is 0. Give a positive number, or 1 for no scaling.")
    require_integer("batch_size", batch_size)
    if data is None:
        arrays = ((name, g) for name, g in named_leaves(source).items() if hasattr(g, "dtype"))
        found = {name: {"weights": [g]} for name, g in arrays if is_float(g)}
        if isinstance(source, Model) or not found:
            raise NnjaxError("give a model and its data, or else a pytree of gradients.")
    else:
        found = layer_gradients(scoring_objective(source, loss), source, data, batch_size)  # type: ignore[assignment]
    histograms = {
        name: {kind: h for kind, own in kinds.items() if (h := _Histogram.of(own, loss_scale))}
        for name, kinds in found.items()
        if kinds["weights"]
    }
    if not any(histograms.values()):
        raise NnjaxError("every gradient is zero, so there is nothing to draw.")
    return _draw(histograms, loss_scale)


def layer_gradients(
    objective: Objective, model: Model, data: Any, batch_size: int
) -> dict[str, dict[str, Sequence[jax.Array]]]:
    """Compute the gradients of each layer's `weights` and `outputs` in a float32 training step.

    The batch is the first of an iterable, or evenly spaced rows of arrays, which may be sorted.
    """
    feed = unbatched_feed(objective, model, data)
    batch = feed.first.examples
    if isinstance(feed, IterableFeed):
        batch_size = batch.size
    rows = np.linspace(0, batch.size, min(batch_size, batch.size), endpoint=False, dtype=int)
    model, objective = with_label_standardization(model, objective, feed.first)
    model = fit_standardization(model, objective, feed)
    params = map_weights(
        lambda w: w if is_encoded(w) or not is_float(w) else as_float32(w), model.params
    )
    objective = dataclasses.replace(objective, precision="float32")
    weights, outputs = _gradients(objective, params, model.state, take(batch, rows))
    return {
        layer_name(model.network, place.path): {
            "weights": jax.tree.leaves(subtree(weights, place.owner)),
            "outputs": own,
        }
        for (_, place), own in outputs.items()
    }


@functools.partial(jax.jit, static_argnums=0)
def _gradients(objective: Objective, params: Params, state: State, batch: Batch) -> Any:
    """Differentiate by the weights, and by zeros that are added to each layer's output."""
    masks = input_masks(batch.inputs, batch.mask)

    def loss(proxies: Params, zeros: Any) -> tuple[jax.Array, Any]:
        weights, seen = map_weights(with_proxy, params, proxies), dict[Any, Any]()
        states = []

        def visit(place: Place, layer: Layer, inputs: tuple[Any, ...], masks: Masks) -> Any:
            key = key_for(jax.random.key(0), "/".join(place.path))
            ctx = with_masks(Context(key=key, training=True, precision="float32"), masks)
            own = subtree(weights, place.owner), subtree(state, place.owner)
            output, next_state = layer.apply(*own, *inputs, ctx=ctx)
            states.append(next_state)
            arrays, structure = jax.tree.flatten(output)
            name = len(seen), place  # JAX sorts a dict's keys
            seen[name] = [jnp.zeros_like(y) for y in arrays if is_float(y)]
            added = iter((zeros or seen)[name])
            nudged = [y + next(added) if is_float(y) else y for y in arrays]
            return jax.tree.unflatten(structure, nudged)

        inputs = zero_padding(batch.inputs, masks)
        outputs, after = propagate_with_masks(objective.network, inputs, visit, masks)
        after = exact_masks(after)
        _, auxiliary = split_auxiliary_loss(states)
        metrics = objective.metrics(zero_padding(outputs, after), after, batch, state, auxiliary)
        return training_loss(metrics), seen

    proxies = map_weights(gradient_proxy, params)
    return jax.grad(loss, (0, 1), has_aux=True)(proxies, loss(proxies, None)[1])[0]


@dataclasses.dataclass(frozen=True)
class _Histogram:
    """The fraction of the non-zero values in each power of two, and those that float16 loses."""

    fractions: np.ndarray
    vanishing: float
    overflowing: float

    @classmethod
    def of(cls, arrays: Sequence[Any], scale: float) -> Self | None:
        sizes = np.concatenate([np.zeros(0, np.float32), *map(np.ravel, arrays)], dtype=np.float32)
        with np.errstate(over="ignore"):
            sizes = np.abs(sizes[sizes != 0]) * np.float32(scale)
            halves = sizes.astype(np.float16)
        if not sizes.size:
            return None
        sizes = np.clip(
            np.nan_to_num(sizes, nan=np.inf), 2.0**_MIN_EXPONENT, 2.0 ** (_MAX_EXPONENT - 1)
        )
        counts = np.bincount(
            np.frexp(sizes)[1] - 1 - _MIN_EXPONENT, minlength=_MAX_EXPONENT - _MIN_EXPONENT
        )
        return cls(counts / sizes.size, np.mean(halves == 0), np.mean(~np.isfinite(halves)))


def _draw(histograms: dict[str, dict[str, _Histogram]], scale: float) -> "Figure":
    figure = new_figure(1.7 + 0.4 * len(histograms))
    axes = figure.subplots()
    edges, legend = np.arange(_MIN_EXPONENT, _MAX_EXPONENT + 1), {}
    for row, kinds in enumerate(histograms.values()):
        for line, (kind, histogram) in enumerate(kinds.items()):
            tops = row + 0.45 - 0.85 * histogram.fractions / histogram.fractions.max()
            used = np.flatnonzero(histogram.fractions)
            bins = slice(used[0], used[-1] + 1)
            legend[f"of its {kind}"] = axes.stairs(
                tops[bins], edges[bins.start : bins.stop + 1], baseline=row + 0.45, **_STYLES[kind]
            )
            axes.annotate(
                _lost(histogram),
                (1.01, row + 0.42 * (line - (len(kinds) - 1) / 2)),
                xycoords=axes.get_yaxis_transform(),
                color=_STYLES[kind]["color"],
                fontsize="small",
                va="center",
            )
        if not kinds:
            axes.annotate(
                "all zero", (0, row), color=GREY, fontsize="small", ha="center", va="center"
            )
        axes.axhline(row + 0.45, color=GREY, linewidth=0.4)
    every = [histogram.fractions for kinds in histograms.values() for histogram in kinds.values()]
    used = edges[:-1][np.max(every, 0) > 0.002]
    _draw_range(axes, min(used.min() - 1, _ZERO - 9), max(used.max() + 2, _INFINITE + 7))
    set_names(axes.yaxis, range(len(histograms)), histograms)
    axes.set_ylim(len(histograms) - 0.55, -0.6)
    scaled = f", times a loss scale of {scale:,.8g}" * (scale != 1)
    axes.set_xlabel(f"magnitude of a layer's gradients{scaled}")
    if len(legend) > 1:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _lost(histogram: _Histogram) -> str:
    fractions = {"vanish": histogram.vanishing, "overflow": histogram.overflowing}
    return ", ".join(
        f"{'<1%' if fraction < 0.01 else f'{fraction:.0%}'} {fate}"
        for fate, fraction in fractions.items()
        if fraction
    )


def _draw_range(axes: "Axes", left: int, right: int) -> None:
    for start, stop, label, alpha in [
        (left, _ZERO, "zero", 0.25),
        (_ZERO, _NORMAL, "fewer digits", 0.09),
        (_NORMAL, _INFINITE, "float16's normal range", 0),
        (_INFINITE, right, "infinite", 0.25),
    ]:
        axes.axvspan(start, stop, color=GREY, alpha=alpha, linewidth=0, zorder=0)
        axes.annotate(
            label,
            ((start + stop) / 2, 1),
            xytext=(0, 4),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            ha="center",
        )
    powers = [p for p in (-55, -45, -35, _ZERO, _NORMAL, 0, _INFINITE, 30) if left <= p <= right]
    axes.set_xticks(powers, [f"$2^{{{power}}}$" for power in powers])
    axes.set_xlim(left, right)
    axes.spines[["top", "right", "left"]].set_visible(False)
