"""A model with layers in place of each of its Flax modules."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nnjax import nn
from nnjax.compress.merging import merge_lora
from nnjax.compress.survey import Change, changed
from nnjax.errors import NnjaxError, listing
from nnjax.formats.encoded import is_encoded, is_float, widened
from nnjax.interop.flax.converter.checking import holds_at_other_sizes, require_agreement
from nnjax.interop.flax.converter.rules import steps_for
from nnjax.interop.flax.converter.steps import as_network
from nnjax.interop.flax.converter.terms import Term, terms_of
from nnjax.interop.flax.converter.twins import mark_layers
from nnjax.interop.flax.modules import Network
from nnjax.nn.flax_module import _FlaxModule, call, set_mode
from nnjax.nn.flax_variables import Blueprint, submodules
from nnjax.nn.layer import Context, Layer, Params
from nnjax.nn.model import Model
from nnjax.nn.structure import Place, subtree, trace
from nnjax.nn.walk import layer_values
from nnjax.patterns import named_leaves

Sites = dict[Place, tuple[_FlaxModule, tuple[Any, ...]]]

# With one row, nothing would tell the batch from other axes of size 1.
_ROWS = 3


def converted(source: Any, inputs: tuple[Any, ...]) -> Model:
    model = merge_lora(source if isinstance(source, Model) else Model.create(source, *inputs))
    sites = _sites(model)
    if not sites:
        raise NnjaxError("there is no Flax NNX module to convert. Give one, or a model with one.")
    modules = {place: _in_float32(model, place, layer) for place, (layer, _) in sites.items()}
    original, result = changed(model, modules), _with_layers(model, modules, sites, pins=False)
    require_agreement(original, result, inputs)
    if holds_at_other_sizes(original, result):
        return result
    return _with_layers(model, modules, sites, pins=True)


def _with_layers(model: Model, modules: Mapping[Place, Change], sites: Sites, pins: bool) -> Model:
    changes, refusals = {}, []
    for place, (layer, shapes) in sites.items():
        try:
            changes[place] = _as_layers(modules[place], shapes, pins)
        except NnjaxError as error:
            refusals.append(f"{'/'.join(place.path) or layer.blueprint}: {error}")
    if refusals:
        raise NnjaxError("\n".join(refusals))
    return changed(model, changes)


def _sites(model: Model) -> Sites:
    """Each module, with the shapes of its inputs inside any TimeDistributed."""
    values = iter(jax.eval_shape(lambda model: layer_values(model, model.example.zeros()), model))
    sites = {}

    def visit(place: Place, layer: Layer, *_: Any) -> None:
        inputs, _output = next(values)
        while isinstance(layer, nn.TimeDistributed):
            inputs = jax.eval_shape(functools.partial(_one_step, layer.axis), inputs)
            layer = layer.layer
        if isinstance(layer, _FlaxModule):
            sites[place] = layer, inputs

    trace(model.network, None, visit)
    return sites


def _one_step(axis: int, inputs: Any) -> Any:
    return jax.tree.map(lambda x: jnp.take(x, 0, axis), inputs)


def _in_float32(model: Model, place: Place, layer: _FlaxModule) -> Change:
    """A precision is a setting of a whole model here, so the layers' own types go."""
    params = jax.tree.map(_widened, subtree(model.params, place.home), is_leaf=is_encoded)
    state = subtree(model.state, place.home)
    module = layer.blueprint.built(params, state)
    for _, inner in submodules(module):
        for name in ("dtype", "param_dtype", "preferred_element_type"):
            if any(vars(inner).get(name) == half for half in (jnp.float16, jnp.bfloat16)):
                setattr(inner, name, jnp.float32)
        if isinstance(inner, Network):
            inner.precision = "float32"
    return Change(dataclasses.replace(layer, blueprint=Blueprint.of(module)), params, state)


def _widened(weight: Any) -> Any:
    return widened(weight) if is_encoded(weight) or is_float(weight) else weight


def _as_layers(original: Any, shapes: Sequence[Any], pins: bool) -> Change:
    """With `pins`, the layers refuse inputs of any other shape."""

    def run(*inputs: jax.Array) -> Any:
        module = original.layer.blueprint.built(original.params, original.state)
        set_mode(module, training=False)
        mark_layers(module)
        return call(module, inputs, Context())

    if not all(hasattr(x, "shape") for x in shapes):
        raise NnjaxError("an input is a dict or a tuple. Give each array as an input of its own.")
    rows = [
        jax.ShapeDtypeStruct((_ROWS, *x.shape[1:]), jnp.float32 if is_float(x) else x.dtype)
        for x in shapes
    ]
    jaxpr, output = jax.make_jaxpr(run, return_shape=True)(*rows)
    inputs = {Term(x.shape, x.dtype): f"input_{i}" if i else "input" for i, x in enumerate(rows)}
    terms, outputs = terms_of(jaxpr, list(inputs))
    parts = output if type(output) is tuple and len(output) > 1 else (output,)
    if not all(hasattr(y, "shape") for y in parts) or not all(isinstance(y, Term) for y in outputs):
        raise NnjaxError("it must give an array that depends on its input, or a tuple of several.")
    _require_unstopped(original.params, terms)
    steps, results = steps_for(terms, inputs, outputs, pins)
    layer, *arrays = as_network(steps, list(inputs.values()), results)
    return Change(layer, *jax.tree.map(jnp.asarray, arrays))


def _require_unstopped(params: Params, terms: Sequence[Term]) -> None:
    """A layer can stop the gradient of its input, but not that of a weight."""
    stopped = {id(term.operands[0]) for term in terms if term.operation == "stop_gradient"}
    if names := [name for name, weight in named_leaves(params).items() if id(weight) in stopped]:
        raise NnjaxError(
            f"stop_gradient is applied to {listing(names)}, which would train once converted. "
            "Remove that call, and freeze weights with trainable."
        )
