"""Pruning by magnitude: at once, or little by little while a model trains."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnjax import nn
from nnjax.compress.magnitudes import BLOCKS, block_of, kept
from nnjax.compress.merging import merge_lora
from nnjax.compress.survey import survey
from nnjax.compress.units import AreOutputs, followers, without_units
from nnjax.errors import (
    NnjaxError,
    listing,
    located,
    require_choice,
    require_integer,
    require_number,
)
from nnjax.formats.encoded import Weight, is_encoded, widened
from nnjax.formats.prepared import Form
from nnjax.formats.registry import encode
from nnjax.nn.model import Model, require_model
from nnjax.nn.pruned import marked, pruned_weights, with_zeros
from nnjax.nn.walk import named_weights
from nnjax.optim.pruning import End, PruningState
from nnjax.patterns import PyTree, assign, map_named, named_leaves
from nnjax.train.optimizer import require_optimizer

Sparsity = float | Mapping[str, float]

_FORMATS = {"weights": "sparse", "16x1": "sparse_16x1", "1x4": "sparse_1x4"}
_STAGES = 32


def prune(model: Model, sparsity: Sparsity, *, structure: str = "weights") -> Model:
    """A model without the smallest weights of each layer.

    Pruned weights stay zero in training, in every format, under LoRA and in saved files.

    Args:
        model: It stays as it is.
        sparsity: The share to remove, or a dict of shares by pattern. A layer that does not fit
            the structure is an error if a pattern names it, and otherwise stays, with a warning.
        structure: Single `weights`, or blocks of `16x1` or `1x4` (units by inputs), which all give
            a sparse format; or whole `units`, which gives smaller dense layers.

    >>> model = Model.create(nn.FullyConnected(16), jnp.ones((1, 8)))
    >>> weight = prune(model, 0.75, structure="1x4").params["weight"]
    >>> weight.format, float((weight.decode() == 0).mean())
    ('sparse_1x4', 0.75)
    """
    model = merge_lora(model)
    shares = _shares(model, sparsity, structure)
    if structure == "units":
        # Scored first, since taking units out of one layer shortens those of the next.
        weights = named_weights(model)
        keeps = {
            tuple(weights[name].layer.split("/")): _kept_units(weights[name].value, *how)
            for name, how in shares.items()
        }
        for path, keep in reversed(keeps.items()):
            model = without_units(model, path, keep)
        return marked(model, with_zeros(model, pruned_weights(model)))

    def pruned(name: str, weight: Weight) -> Weight:
        if name not in shares:
            return weight
        (form, share), values = shares[name], widened(weight)
        values = jnp.where(kept(values, form, structure, share), values, 0)
        return encode(values, _FORMATS[structure], output_axis=form.output_axis)

    model = dataclasses.replace(model, params=map_named(pruned, model.params, is_leaf=is_encoded))
    return marked(model, pruned_weights(model))


def prune_gradually(
    optimizer: optax.GradientTransformation,
    model: Model,
    sparsity: Sparsity,
    *,
    structure: str = "weights",
    begin: int = 0,
    end: int,
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, which also zeroes more and more of the model's smallest weights.

    The share rises from step `begin` to `sparsity` at step `end`, fast at first (Zhu and Gupta,
    2017). Afterwards, `prune` with the same settings stores the result and changes no weight.

    Args:
        optimizer: Any Optax transformation.
        model: The one that it will train.
        sparsity: As for `prune`.
        structure: As for `prune`.
        begin: The step at which pruning starts.
        end: The step by which it is complete.
    """
    require_integer("begin", begin, least=0)
    require_integer("end", end, least=begin + 1)
    shares = _shares(model, sparsity, structure)
    require_optimizer(optimizer)
    inner = optax.with_extra_args_support(optimizer)
    readers = _padded_readers(model, shares) if structure == "units" else {}
    every = max((end - begin) // _STAGES, 1)

    def init(params: PyTree) -> PruningState:
        weights = named_leaves(params)
        shapes = {name: weight.shape for name, weight in weights.items()}
        if frozen := [name for name, (form, _) in shares.items() if shapes.get(name) != form.dims]:
            raise NnjaxError(
                f"{listing(frozen)} do not train whole. Leave them out, or prune them at once."
            )
        everything = {name: jnp.ones(weights[name].shape, bool) for name in shares}
        return PruningState(jnp.zeros((), jnp.int32), everything, inner.init(params), End(end))

    def update(
        grads: PyTree, state: PruningState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PruningState]:
        updates, stepped = inner.update(grads, state.inner, params, **extra)
        step, weights = state.step + 1, named_leaves(params)
        progress = 1 - (1 - jnp.clip((step - begin) / (end - begin), 0, 1)) ** 3
        masks = jax.lax.cond(
            (step > begin) & (step <= end) & ((end - step) % every == 0),
            lambda: {
                name: kept(weights[name], form, structure, share * progress)
                for name, (form, share) in shares.items()
            },
            lambda: state.kept,
        )

        def pruned(name: str, update: jax.Array, weight: jax.Array) -> jax.Array:
            if name in readers:
                units = shares[readers[name]][0].to_matrix(masks[readers[name]])[:, :1]
                update = jnp.where(jnp.broadcast_to(units, update.shape), update, -weight)
            return jnp.where(masks[name], update, -weight) if name in masks else update

        updates = map_named(pruned, updates, params)
        return updates, PruningState(step, masks, stepped, state.end)

    return optax.GradientTransformationExtraArgs(init, update)


def _padded_readers(model: Model, names: Iterable[str]) -> dict[str, str]:
    """The kernel of each padded convolution that reads a named weight's units, with that name.

    A unit without weights still gives a constant, for which no bias can stand in at such a
    convolution's edges. So the kernel must stop reading the unit too.
    """
    sites, weights = survey(model), named_weights(model)
    return {
        "/".join((*user.place.home, "weight")): name
        for name in names
        for user in followers(sites[tuple(weights[name].layer.split("/"))], sites)
        if isinstance(user.layer, nn.Conv) and user.layer.padding != "valid"
    }


def _shares(model: Model, sparsity: Sparsity, structure: str) -> dict[str, tuple[Form, float]]:
    """The weights to prune, each with its shape as a matrix and its share."""
    require_model(model)
    require_choice("structure", structure, BLOCKS)
    table = sparsity if isinstance(sparsity, Mapping) else {"*": sparsity}
    for share in table.values():
        require_number("sparsity", share, below=1)
    sites = survey(model)
    weights = {name: w for name, w in named_weights(model).items() if w.output_axis is not None}
    with located("sparsity"):
        asked: dict[str, Any] = assign(
            {pattern: (share, pattern) for pattern, share in table.items()}, weights
        )
    shares, unfit = {}, []
    for name in (name for name in weights if name in asked and asked[name][0]):
        (share, pattern), (value, layer, _, axis) = asked[name], weights[name]
        site = sites[tuple(filter(None, layer.split("/")))]
        form = Form(f"pruning by {structure}", value.shape, (axis or 0) % len(value.shape))
        try:
            with located(name):
                if isinstance(site.layer, nn.Quantized):
                    raise NnjaxError("it is quantised. Prune the float model, and quantise that.")
                block_of(structure, form)
                if structure == "units":
                    followers(site, sites)
            shares[name] = form, float(share)
        except NnjaxError as error:
            if pattern != "*":
                raise
            unfit.append(error)
    if unfit and not shares:
        raise unfit[0]
    for reason in unfit:
        if not isinstance(reason, AreOutputs):  # which goes without saying
            warnings.warn(f"{reason} For now it stays whole.", stacklevel=3)
    return shares


def _kept_units(weight: Weight, form: Form, share: float) -> np.ndarray:
    return np.asarray(form.to_matrix(kept(widened(weight), form, "units", share))[:, 0])
