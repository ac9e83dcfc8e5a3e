"""Pruning by magnitude: at once, or little by little while a model trains."""

import dataclasses
import math
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnjax import nn
from nnjax.compress.lora import merge_lora
from nnjax.errors import (
    NnjaxError,
    listing,
    located,
    require_choice,
    require_integer,
    require_number,
)
from nnjax.formats.encoded import Weight, as_float32, format_of, is_encoded
from nnjax.formats.prepared import Form
from nnjax.formats.registry import encode, in_storage
from nnjax.graph.ir import FlatGraph, Op, flatten, replace
from nnjax.nn.layer import Context, final_activation
from nnjax.nn.model import Model, require_model
from nnjax.nn.task import after_new_weights
from nnjax.nn.traversal import require_plain_containers
from nnjax.nn.weights import mark_pruned, named_weights, pruned_weights, with_zeros
from nnjax.ops.activations import ROW_ACTIVATIONS, activate
from nnjax.optim.pruning import End, PruningState
from nnjax.patterns import KeyPath, PyTree, assign, map_named, named_leaves
from nnjax.train.step.optimizer import require_optimizer

Sparsity = float | Mapping[str, float]

_FORMATS = {"weights": "sparse", "16x1": "sparse_16x1", "1x4": "sparse_1x4"}
# The block that each structure removes, as units by inputs. None is all of a unit's inputs.
_BLOCKS = {"weights": (1, 1), "16x1": (16, 1), "1x4": (1, 4), "units": (1, None)}
_STAGES = 32  # how often gradual pruning chooses its masks


def prune(model: Model, sparsity: Sparsity, *, structure: str = "weights") -> Model:
    """A model without the smallest weights of each layer.

    Pruned weights stay zero in training, in every format, under LoRA and in saved files.

    Args:
        model: The model to prune. It is not changed.
        sparsity: The fraction to remove, or a dict of fractions by pattern. A layer that does not
            fit the structure is an error if a pattern names it, and otherwise gets a warning.
        structure: Single `weights`, or blocks of `16x1` or `1x4` (units by inputs), which all give
            a sparse format; or whole `units`, which gives smaller dense layers.

    >>> model = Model.create(nn.FullyConnected(16), jnp.ones((1, 8)))
    >>> weight = prune(model, 0.75, structure="1x4").params["weight"]
    >>> weight.format, float((weight.decode() == 0).mean())
    ('sparse_1x4', 0.75)
    """
    model = merge_lora(model)
    fractions = _fractions(model, sparsity, structure)
    model = dataclasses.replace(model, task=after_new_weights(model.task, "pruning"))
    if structure == "units":
        # Units are scored on these weights, since removing some shortens those of the next layer.
        weights = named_weights(model)
        for name, (form, fraction) in reversed(fractions.items()):
            keep = _keep_mask(as_float32(weights[name].value), form, structure, fraction)
            model = _remove_units(model, weights[name].path, np.asarray(form.to_matrix(keep)[:, 0]))
        return mark_pruned(model, with_zeros(model, pruned_weights(model)))

    def pruned(name: str, weight: Weight) -> Weight:
        if name not in fractions:
            return weight
        (form, fraction), values = fractions[name], as_float32(weight)
        values = jnp.where(_keep_mask(values, form, structure, fraction), values, 0)
        return encode(values, _FORMATS[structure], output_axis=form.output_axis)

    model = dataclasses.replace(model, params=map_named(pruned, model.params, is_leaf=is_encoded))
    return mark_pruned(model, pruned_weights(model))


def prune_gradually(
    optimizer: optax.GradientTransformation,
    model: Model,
    sparsity: Sparsity,
    *,
    structure: str = "weights",
    begin: int = 0,
    end: int,
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that it also zeroes more and more of the smallest weights.

    The fraction rises from step `begin` to `sparsity` at step `end`, fast at first (Zhu and Gupta,
    2017). Afterwards, `prune` with the same settings stores the result and changes no weight.

    Args:
        optimizer: Any Optax transformation.
        model: The model that it will train.
        sparsity: The final fraction to remove, as in `prune`.
        structure: What is removed together, as in `prune`.
        begin: The step at which pruning starts.
        end: The step by which it is complete.
    """
    require_integer("begin", begin, least=0)
    require_integer("end", end, least=begin + 1)
    fractions = _fractions(model, sparsity, structure)
    require_optimizer(optimizer)
    inner = optax.with_extra_args_support(optimizer)
    readers = _padded_readers(model, fractions) if structure == "units" else {}
    every = max((end - begin) // _STAGES, 1)

    def init(params: PyTree) -> PruningState:
        weights = named_leaves(params)
        shapes = {name: weight.shape for name, weight in weights.items()}
        frozen = [name for name, (form, _) in fractions.items() if shapes.get(name) != form.dims]
        if frozen:
            raise NnjaxError(
                f"{listing(frozen)} do not train whole. Leave them out, or prune them at once."
            )
        everything = {name: jnp.ones(weights[name].shape, bool) for name in fractions}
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
                name: _keep_mask(weights[name], form, structure, fraction * progress)
                for name, (form, fraction) in fractions.items()
            },
            lambda: state.kept,
        )

        def pruned(name: str, update: jax.Array, weight: jax.Array) -> jax.Array:
            if name in readers:
                units = fractions[readers[name]][0].to_matrix(masks[readers[name]])[:, :1]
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
    graph, weights = flatten(model), named_weights(model)
    return {
        op.weight_name(): name
        for name in names
        for op in _downstream_ops(graph, graph.ops[weights[name].path])
        if isinstance(op.layer, nn.Conv) and op.layer.padding != "valid"
    }


def _fractions(model: Model, sparsity: Sparsity, structure: str) -> dict[str, tuple[Form, float]]:
    """The weights to prune, each with its shape as a matrix and its fraction."""
    require_model(model)
    require_choice("structure", structure, _BLOCKS)
    table = sparsity if isinstance(sparsity, Mapping) else {"*": sparsity}
    for fraction in table.values():
        require_number("sparsity", fraction, below=1)
    require_plain_containers(model.network)
    graph = flatten(model)
    weights = {name: w for name, w in named_weights(model).items() if w.output_axis is not None}
    with located("sparsity"):
        asked: dict[str, Any] = assign(
            {pattern: (fraction, pattern) for pattern, fraction in table.items()}, weights
        )
    fractions, unfit = {}, []
    for name in (name for name in weights if name in asked and asked[name][0]):
        (fraction, pattern), (value, path, _, axis) = asked[name], weights[name]
        op = graph.ops[path]
        form = Form(f"pruning by {structure}", value.shape, (axis or 0) % len(value.shape))
        try:
            with located(name):
                if op.quantized:
                    raise NnjaxError("it is quantised. Prune the float model, and quantise that.")
                _block_shape(structure, form)
                if structure == "units":
                    _downstream_ops(graph, op)
            fractions[name] = form, float(fraction)
        except NnjaxError as error:
            if pattern != "*":
                raise
            unfit.append(error)
    if unfit and not fractions:
        raise unfit[0]
    for reason in unfit:
        if not isinstance(reason, _OutputUnitsError):  # nobody expects the outputs to shrink
            warnings.warn(f"{reason} For now it stays whole.", stacklevel=3)
    return fractions


def _block_shape(structure: str, form: Form) -> tuple[int, int]:
    height, width = _BLOCKS[structure]
    form.require_multiples(height, width or 1)
    return height, width or form.width


def _keep_mask(values: jax.Array, form: Form, structure: str, sparsity: Any) -> jax.Array:
    """A mask of the values to keep. At least one block stays, and ties keep the later block."""
    height, width = _block_shape(structure, form)
    blocks = form.to_matrix(values).reshape(form.units // height, height, -1, width)
    sizes = jnp.abs(blocks).sum((1, 3), keepdims=True)
    dropped = jnp.minimum(jnp.round(sparsity * sizes.size), sizes.size - 1)
    order = jnp.argsort(sizes.ravel())
    stays = jnp.zeros(sizes.size, bool).at[order].set(jnp.arange(sizes.size) >= dropped)
    stays = jnp.broadcast_to(stays.reshape(sizes.shape), blocks.shape)
    return form.from_matrix(stays.reshape(form.units, form.width))


class _OutputUnitsError(NnjaxError):
    """A layer's units are outputs of the model, so that none can go."""


def _downstream_ops(graph: FlatGraph, op: Op) -> list[Op]:
    """The ops that a layer's units pass through, up to and including the layers that mix them."""
    waiting, found = list(graph.consumers(op)), []
    can_shrink = _mixes_channels(graph, op) and final_activation(op.layer) not in ROW_ACTIVATIONS
    if None not in waiting and not can_shrink:
        raise NnjaxError("only a dense layer or plain convolution without softmax can lose units.")
    while waiting:
        if (consumer := waiting.pop(0)) is None:
            raise _OutputUnitsError("its units are the model's outputs, which must all stay.")
        found.append(consumer)
        if _mixes_channels(graph, consumer):
            continue
        if graph.is_shared(consumer) or not _keeps_units_apart(consumer):
            raise NnjaxError(f"its units go on into {consumer.name}, which needs them all.")
        waiting += graph.consumers(consumer)
    return found


def _remove_units(model: Model, path: KeyPath, keep: np.ndarray) -> Model:
    """Remove units from a layer.

    A unit without weights would still give a constant, which the next layers' biases take over.
    """
    graph = flatten(model)
    first = graph.ops[path]
    field = "units" if type(first.layer) is nn.FullyConnected else "filters"
    resized: Any = {field: int(keep.sum())}
    params = {name: _take(value, keep, -1) for name, value in first.params.items()}
    changed = [first.but(layer=dataclasses.replace(first.layer, **resized), params=params)]
    bias = as_float32(first.params.get("bias", jnp.zeros(len(keep))))
    flowing = {first.outputs[0]: (keep, activate(bias, final_activation(first.layer) or "none"))}
    for op in _downstream_ops(graph, first):
        own, constant = flowing[op.inputs[0]]
        if _mixes_channels(graph, op):
            changed.append(_remove_inputs(op, own, constant))
        elif isinstance(op.layer, nn.BatchNorm):
            on_one_row = dataclasses.replace(op.layer, axis=-1)
            constant = on_one_row.apply(op.params, op.state, constant[None], ctx=Context())[0][0]
            params, state = jax.tree.map(operator.itemgetter(own), (op.params, op.state))
            changed.append(op.but(params=params, state=state))
        elif isinstance(op.layer, nn.Flatten):
            cells = math.prod(op.step_inputs[0].shape[1:-1])
            repeat = np.tile if op.layer.order == "hwc" else np.repeat
            own, constant = repeat(own, cells), jnp.asarray(repeat(constant, cells))
        else:
            constant = activate(constant, final_activation(op.layer) or "none")
        flowing[op.outputs[0]] = own, constant
    return replace(model, changed)


def _mixes_channels(graph: FlatGraph, op: Op) -> bool:
    """Whether an op is a dense layer or convolution in which each unit reads all input channels."""
    is_plain = type(op.wrapped) in (nn.FullyConnected, nn.Conv) and not graph.is_shared(op)
    return is_plain and getattr(op.layer, "groups", 1) == 1


def _keeps_units_apart(op: Op) -> bool:
    layer, x = op.layer, op.step_inputs[0]
    if not op.traits.acts_by_channel:
        return False
    if isinstance(layer, nn.Reduce):
        return layer.operation != "sum" and x.ndim - 1 not in layer.reduced_axes(x)
    return not isinstance(layer, nn.BatchNorm) or layer.axis in (-1, x.ndim - 1)


def _remove_inputs(op: Op, keep: np.ndarray, constant: jax.Array) -> Op:
    layer: Any = op.layer
    params = op.params
    weight = as_float32(params["weight"])
    lost = jnp.where(keep, 0, constant) @ weight.reshape(-1, *weight.shape[-2:]).sum(0)
    params = params | {"weight": _take(params["weight"], keep, -2)}
    if "bias" in params:
        params["bias"] = (as_float32(params["bias"]) + lost).astype(params["bias"].dtype)
    elif lost.any():
        layer, params["bias"] = dataclasses.replace(layer, use_bias=True), lost
    return op.but(layer=layer, params=params)


def _take(weight: Any, keep: np.ndarray, axis: int) -> Any:
    return in_storage(jnp.compress(keep, as_float32(weight), axis), format_of(weight))
