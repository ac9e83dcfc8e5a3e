"""Quantising a model's weights, and with calibration data its activations too."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from nnjax import host, nn
from nnjax.compress.calibration import METHODS, Ranges, Samples, calibrate
from nnjax.compress.integer_io import require_pcm_range, with_integer_io
from nnjax.compress.lora import merge_lora
from nnjax.compress.selection import (
    ACTIVATION_DTYPES,
    FormatChoice,
    Formats,
    activation_dtypes,
    choose_formats,
    default_scales,
    format_table,
    is_much_worse,
    layers_needing_unit_scales,
    may_run_on_boards,
    wide_ops,
)
from nnjax.data.anomalies import with_moved_threshold
from nnjax.errors import NnjaxError, listing, located, require_choice
from nnjax.formats.affine import Affine, scales_of, short_scale
from nnjax.formats.encoded import FLOAT_TYPES, Weight, as_float32, format_of, is_encoded, is_float
from nnjax.formats.registry import FORMATS, encode, in_storage
from nnjax.graph.expand import expand, expand_with_names, primitive_ops
from nnjax.graph.ir import FlatGraph, Op, flatten, replace
from nnjax.graph.passes import fold_batch_norm, fold_constants
from nnjax.graph.quant_groups import QuantGroup, observers, quant_groups, with_quant_params
from nnjax.nn.layer import State, defines_expand, expansion_of, layer_name, split_activation
from nnjax.nn.model import Model
from nnjax.nn.quantized.layer import QUANTIZED_DTYPES, kept_bits, min_weight_scale
from nnjax.nn.quantized.operators import integer_operator
from nnjax.nn.task import after_new_weights, with_lengths
from nnjax.nn.traversal import require_plain_containers, unwrapped_layers
from nnjax.nn.weights import mark_pruned, named_weights, pruned_weights, require_zeros_kept
from nnjax.patterns import KeyPath, assign, map_named, matching, subtree, with_subtree
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import Target, find_target
from nnjax.train.standardize import require_fitted

Choices = dict[str, FormatChoice]

# A layer that could have stayed in floats is quantised unless the outputs' error then exceeds this
# fraction of their standard deviation, and grows by more than this factor.
_HARMLESS_ERROR, _HARMLESS_RATIO = 0.05, 2
_LEAST_SCORE_BIAS = -64
# These expand only to suit the integer operators, and are quantised as any other arithmetic is.
_ARITHMETIC = (nn.Add, nn.Multiply, nn.Divide, nn.PReLU)


def quantize(
    model: Model,
    format: Formats,
    *,
    calibration: Any = None,
    mask: Any = None,
    method: str = "min_max",
    scales: str | None = None,
    target: str | None = None,
    io: str = "float",
    ranges: str = "moving",
) -> Model:
    """A model with its weights in `format`, and its batch norms folded into them.

    With `calibration`, the integer formats also quantise the activations. `fit` on that model is
    quantisation-aware training. A layer that cannot take the format is named in a warning, and so
    is a layer norm that stays in floats because quantising it would spoil the outputs. Layers that
    already compute on integers stay as they are.

    Args:
        model: The model to quantise. It is not changed.
        format: One of `nnjax.encode`, or `int16` for int8 weights between 16-bit activations; or a
            dict from pattern to format.
        calibration: Typical inputs: an array, or a tuple with one for each input.
        mask: Their lengths or mask, if they are padded. An exported file then takes a length.
        method: How a range is chosen: `min_max`; `percentile`, which clips one value in 10,000 at
            either end; or `least_error`, the least squared error.
        scales: `per_unit` or `per_tensor`. The default is the finest that `target` runs, but for
            `tflm`, or no target, a calibrated dense layer gets the one scale that boards need,
            unless that would spoil the outputs for `calibration`.
        target: The runtime that it is for, and the default for `export`. Quantised layers then
            round as that does, in training too.
        io: `integer` makes it take and give quantised values, as a file exported from it then
            does. Data in floats, or in the integer type of `calibration`, still counts as raw.
        ranges: Whether further training keeps them `fixed`, or `moving`: widened to cover the
            values that it meets, and never narrowed.

    >>> import jax.numpy as jnp
    >>> x = jnp.linspace(-1, 1, 64).reshape(8, 8)
    >>> small = quantize(Model.create(nn.FullyConnected(2), x), "int8", calibration=x)
    >>> small.params["weight"].format, small(x, target="tflm").dtype.name
    ('int8', 'float32')
    """
    model = original = merge_lora(model)
    require_fitted(model)
    require_choice("method", method, METHODS)
    require_choice("io", io, ["float", "integer"])
    require_choice("ranges", ranges, ["moving", "fixed"])
    if scales is not None:
        require_choice("kind of scales", scales, ["per_unit", "per_tensor"])
    runtime, table = find_target(target), format_table(format)
    samples = None if calibration is None else Samples.of(calibration, mask, model, "calibration")
    require_plain_containers(model.network)
    model = mark_pruned(model, pruned_weights(model))
    if mask is not None and samples:
        model = dataclasses.replace(model, task=with_lengths(model.task))
    if samples:
        model, table = _expand_layers_with_matrices(_with_input_dtypes(model, samples), table)
    choices = choose_formats(table, named_weights(model))
    if not samples and any(choice.format == "int16" for choice in choices.values()):
        raise NnjaxError(
            "int16 is a type of activations, whose ranges need data. Give calibration."
        )
    choices = _without_quantized_layers(model, choices) if samples else choices
    _require_float_layers(model, _layer_formats(model, choices))

    # One integer format for the whole model also applies to layers that have no matrix.
    is_uniform = samples and isinstance(format, str) and format in ACTIVATION_DTYPES
    uniform = table["*"] if is_uniform else None
    model, choices = _fold_into_weights(model, choices, uniform, table if samples else {})
    if samples:
        dtype = ACTIVATION_DTYPES.get(uniform or "")
        # A forecast adds a change to its last input, which int8 would round by more than that.
        bypasses = bool(model.task.horizon) and io == "float"
        quantizer = _Quantizer(samples, method, ranges, scales, runtime, dtype, bypasses)
        model, notes = quantizer.quantize(model, choices)
    else:
        model, notes = _encode_weights(model, choices, {}, {}, scales, runtime)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    if isinstance(format, str) and format not in ("float16", "bfloat16"):
        model = dataclasses.replace(model, precision="float32")  # as the runtimes compute
    if samples and not model.task.delays:
        model = with_moved_threshold(model, original, samples.inputs, samples.mask)
    else:
        task = after_new_weights(model.task, "quantising")
        model = dataclasses.replace(model, task=task)
    model = with_integer_io(model) if io == "integer" else model
    if samples and io == "integer":
        require_pcm_range(model, samples)
    return model


def is_quantized_as(model: Model, format: str, scales: str | None = None) -> bool:
    """Whether a model has layers that run on integers, all with this format and these scales."""

    def matches(op: Op) -> bool:
        weight = op.params["weight"]
        is_int16 = op.quantized is not None and op.quantized.dtype == "int16"
        formats = {"int16" if is_int16 else format_of(weight)}
        if is_int16 and op.path in wide:
            formats.add("int8")
        if formats == {"int8"} and type(op.layer) is nn.DepthwiseConv:
            formats.add("int4")  # it stores int4 values as int8
        return format in formats and (scales in (None, scales_of(weight)) or weight.shape[-1] == 1)

    graph = flatten(model)
    ops, wide = [op for op in graph if op.quantized and "weight" in op.params], wide_ops(graph)
    # A new head on a quantised base has yet to be quantised.
    has_float_matrix = any(
        op.traits.is_linear and not op.quantized and not is_encoded(op.params["weight"])
        for op in graph
        if "weight" in op.params
    )
    return bool(ops) and all(map(matches, ops)) and not has_float_matrix


@dataclasses.dataclass(frozen=True)
class _Quantizer:
    """Quantises weights and activations. `dtype` is the integer type of all layers, if any."""

    samples: Samples
    method: str
    ranges: str
    scales: str | None
    target: Target
    dtype: str | None
    bypasses: bool

    def quantize(self, model: Model, choices: Choices) -> tuple[Model, list[str]]:
        """The quantised model, and the warnings to give.

        Layers such as `LayerNorm` are expanded before calibration, because JAX must compute with
        the same intermediate scales as the runtime. They stay in floats if that spoils the outputs.
        """
        model, _ = self._expand(model, choices, lambda layer: type(layer) in _ARITHMETIC)
        expanded, names = self._expand(model, choices, lambda layer: type(layer) not in _ARITHMETIC)
        result, notes = self._calibrate_and_encode(expanded, choices)
        if not names:
            return result, notes
        exact, found = self.samples.outputs(model), self.samples.outputs(result)
        if not is_much_worse(found, exact, exact, _HARMLESS_ERROR, 0):
            return result, notes
        fallback, fallback_notes = self._calibrate_and_encode(model, choices, quiet=names)
        others = self.samples.outputs(fallback)
        if not is_much_worse(found, others, exact, _HARMLESS_ERROR, _HARMLESS_RATIO):
            return result, notes
        return fallback, [
            *fallback_notes,
            f"these layers compute in floats, because on integers they would spoil the outputs for "
            f"the calibration data: {listing(names)}. The format int16 is more precise.",
        ]

    def _expand(
        self, model: Model, choices: Choices, where: Callable[[nn.Layer], bool]
    ) -> tuple[Model, list[str]]:
        """Expand the selected layers that can then run wholly on integers, and give their names."""
        if not any(map(defines_expand, filter(where, unwrapped_layers(model.network).values()))):
            return model, []
        graph, weights = flatten(model), named_weights(model)
        given_a_format = {weights[name].path for name in choices}
        candidates = {
            op.path
            for op in graph
            if op.owner not in given_a_format and expansion_of(op.wrapped, op.step_inputs)
        }
        if not any(where(graph.ops[path].layer) for path in candidates):
            return model, []
        formats = _layer_formats(model, choices)
        dtypes, _ = activation_dtypes(
            graph, formats, self.dtype, self.target, candidates, self.bypasses
        )
        paths = [path for path in dtypes if path in candidates and where(graph.ops[path].layer)]
        expanded = expand(model, lambda op: any(op.path[: len(p)] == p for p in paths))
        return expanded, [graph.ops[path].name for path in paths]

    def _calibrate_and_encode(
        self, model: Model, choices: Choices, quiet: Collection[str] = ()
    ) -> tuple[Model, list[str]]:
        """Quantise the model as it stands. The `quiet` layers stay in floats without a warning."""
        graph, formats, notes = flatten(model), _layer_formats(model, choices), []
        dtypes, in_floats = activation_dtypes(
            graph, formats, self.dtype, self.target, (), self.bypasses
        )
        if names := [name for name in in_floats if name not in quiet]:
            where = f" on {self.target}" if self.target.name else ""
            notes.append(
                f"these layers have no integer form{where}, and compute in floats: "
                f"{listing(names)}."
            )
        per_unit = []
        if self.scales is None and may_run_on_boards(self.target):
            dense = (path for path in dtypes if type(graph.ops[path].layer) is nn.FullyConnected)
            dense_formats = {path: formats[path] for path in dense if path in formats}
            per_unit = layers_needing_unit_scales(model, dense_formats, self.samples)
        if to_int8 := [graph.ops[path] for path in per_unit if formats[path] == "int4"]:
            notes.append(
                f"{listing(op.name for op in to_int8)}: the units differ too much in size to share "
                "the one scale that tflite-micro has for int4, so these weights are int8. To keep "
                "them in int4, name the target litert, or accept the error with "
                "scales='per_tensor'."
            )
            names = [op.weight_name() for op in to_int8]
            choices = choices | {name: choices[name]._replace(format="int8") for name in names}
        if dtypes:
            model = self._quantize_activations(model, graph, dtypes)
        model, unfit = _encode_weights(model, choices, dtypes, per_unit, self.scales, self.target)
        return model, notes + unfit

    def _quantize_activations(
        self, model: Model, graph: FlatGraph, dtypes: Mapping[KeyPath, str]
    ) -> Model:
        """Wrap the layers in `Quantized`, with calibrated scales and zero points."""
        wrapped = {path: self._wrap(graph.ops[path], dtypes[path], model.pruned) for path in dtypes}
        wrappers = {path: op.quantized for path, op in wrapped.items() if op.quantized}
        ranges, extremes = calibrate(model, wrappers, self.samples, self.method)
        owners = {op.owner for op in wrapped.values()}
        # Wrapping changes no tensor's shape, so the graph needs no second trace.
        graph = dataclasses.replace(graph, ops={**graph.ops, **wrapped})
        groups = quant_groups(graph)
        new_groups = [g for g in groups if any(o.path[:-1] in owners for o in g.members)]
        ranges, extremes = _with_known_ranges(wrapped.values(), new_groups, ranges, extremes)
        model = replace(model, wrapped.values())
        settled = {op.owner for op in graph if op.quantized} - owners
        state = with_quant_params(_with_ranges(model.state, ranges), new_groups, settled)
        # Runtimes compute the other layers in float32.
        model = dataclasses.replace(model, state=_with_ranges(state, extremes), precision="float32")
        alone = (op for op in wrapped.values() if not graph.is_shared(op))
        changed = [new for op in alone if (new := self._with_sources(op, graph, model.state))]
        return replace(model, changed) if changed else model

    def _with_sources(self, op: Op, graph: FlatGraph, state: State) -> Op | None:
        """The op, requantising the inputs that arrive with another scale or type. None if none do.

        An input that the target cannot requantise is converted through floats.
        """
        assert op.quantized is not None
        if not op.quantized.quantizes_inputs:
            return None
        own, dtypes = subtree(state, op.owner), list[str | None]()
        runtime = self.target if self.target.name else find_target("litert")
        for position, x in enumerate(op.inputs):
            dtypes.append(None)
            if (producer := graph.producer(graph.origin(x))) and producer.quantized:
                before = observers(producer)[-1]
                source = before.layer.quant(subtree(state, producer.owner), before.path[-1])
                quant = op.quantized.quant(own, f"input_{position}")
                if _should_requantize(source.concrete(), quant.concrete(), runtime):
                    dtypes[-1] = source.dtype
                    own = own | {f"source_{position}": subtree(state, before.path)}
        wrapper = dataclasses.replace(op.quantized, source_dtypes=tuple(dtypes))
        return op.but(quantized=wrapper, state=own) if any(dtypes) else None

    def _wrap(self, op: Op, dtype: str, pruned: Collection[str]) -> Op:
        """The op in a `Quantized` wrapper, with float32 weights and uncalibrated ranges."""
        is_pruned = op.weight_name() in pruned
        wrapper = nn.Quantized(
            op.layer, dtype=dtype, target=self.target.name, ranges=self.ranges, pruned=is_pruned
        )
        params = jax.tree.map(as_float32, op.params, is_leaf=is_encoded)
        state = op.state | wrapper.initial_state(params, len(op.inputs))
        if is_pruned:
            state["kept"] = kept_bits(params["weight"])
        return op.but(quantized=wrapper, params=params, state=state)


def _with_known_ranges(
    ops: Collection[Op], groups: Collection[QuantGroup], ranges: Ranges, extremes: Ranges
) -> tuple[Ranges, Ranges]:
    """Correct the ranges that calibration data cannot show.

    An embedding must cover the rows that the data did not use. A bias of attention scores need not
    cover the huge negative numbers that hide keys, which would round all its other values to zero.
    """
    ranges, extremes = dict(ranges), dict(extremes)
    for op in ops:
        if type(op.layer) is nn.Embedding:
            table, path = np.asarray(op.params["weight"]), (*op.owner, "result")
            ends = np.array([table.min(initial=0), table.max(initial=0)])
            is_int16 = op.quantized is not None and op.quantized.dtype == "int16"
            ranges[path] = extremes[path] = ends * (128 / 127 if is_int16 else 1)  # rows are int8
    biases = {(*op.owner, "input_3") for op in ops if type(op.layer) is nn.Attention}
    for group in groups:
        paths = {observer.path for observer in group.members}
        for path in paths & ranges.keys() if paths & biases else ():
            ranges[path] = np.maximum(ranges[path], _LEAST_SCORE_BIAS)
    return ranges, extremes


def _should_requantize(source: QuantParams, quant: QuantParams, target: Target) -> bool:
    key = "requantize", source.dtype, quant.dtype
    if source == quant or not target.runs(*key):
        return False
    least, most = target.kernel(*key).multipliers
    return least <= source.scale / quant.scale <= most


def _with_input_dtypes(model: Model, samples: Samples) -> Model:
    """Record the integer types of the calibration data in the model's example.

    With integer inputs and outputs, data of those types must not pass for quantised values.
    """
    inputs, _, _ = next(samples.batches())
    arrays = tuple(
        like
        if is_float(x) or like.dtype.name in QUANTIZED_DTYPES
        else like.update(dtype=jax.dtypes.result_type(x))
        for like, x in zip(model.example.arrays, jax.tree.leaves(inputs), strict=True)
    )
    return dataclasses.replace(model, example=dataclasses.replace(model.example, arrays=arrays))


def _expand_layers_with_matrices(
    model: Model, table: Mapping[str, str]
) -> tuple[Model, dict[str, str]]:
    """Expand each layer that is given an integer format and holds dense layers or convolutions.

    The table that comes with it selects the same weights, under their new names.
    """
    with located("format"):
        formats: dict[str, str] = assign(table, named_weights(model))
    integer = [tuple(name.split("/")) for name in formats if formats[name] in ACTIVATION_DTYPES]

    def is_selected(op: Op) -> bool:
        # One path starts with the other: a weight may have become a layer by now.
        is_integer = any(path[: len(op.owner)] == op.owner[: len(path)] for path in integer)
        return is_integer and any(part.traits.is_linear for part in primitive_ops(op))

    model, old_names = expand_with_names(model, is_selected)
    if not old_names or list(table) == ["*"]:
        return model, dict(table)
    weights = named_weights(model)
    moved = {
        name: formats[old]
        for name, old in old_names.items()
        if old in formats and (weights[name].output_axis or formats[old] in FLOAT_TYPES)
    }
    others = set(formats) - set(old_names.values())
    kept = {p: f for p, f in table.items() if others.intersection(matching(p, formats))}
    return model, kept | moved


def _layer_formats(model: Model, choices: Choices) -> dict[KeyPath, str]:
    """The format of each layer's matrices or kernels."""
    weights = named_weights(model)
    return {
        weights[name].path: choice.format
        for name, choice in choices.items()
        if weights[name].output_axis is not None
    }


def _without_quantized_layers(model: Model, choices: Choices) -> Choices:
    """Leave out the layers that run on the chosen integers already, such as a pretrained base."""
    layers, weights = unwrapped_layers(model.network), named_weights(model)

    def is_done(name: str) -> bool:
        layer, dtype = layers[weights[name].path], ACTIVATION_DTYPES.get(choices[name].format)
        is_alike = choices[name].format in (format_of(weights[name].value), "int16", "int8")
        return isinstance(layer, nn.Quantized) and layer.dtype == dtype and is_alike

    return {name: choice for name, choice in choices.items() if not is_done(name)} or choices


def _require_float_layers(model: Model, formats: Mapping[KeyPath, str]) -> None:
    layers = unwrapped_layers(model.network)
    quantized = {path for path in formats if isinstance(layers[path], nn.Quantized)}
    if done := [layer_name(layers[path], path) for path in layers if path in quantized]:
        raise NnjaxError(
            f"these layers already compute on integers: {listing(done)}. Quantise the float model "
            "that they came from, or select the others by pattern."
        )


def _fold_into_weights(
    model: Model, choices: Choices, uniform: str | None, calibrated: Mapping[str, str]
) -> tuple[Model, Choices]:
    """Fold batch norms and per-channel constants, and update the choices for the new weights.

    `calibrated` is the table of formats if there is calibration data, and is otherwise empty.
    """
    into, weights = _layer_formats(model, choices), named_weights(model)
    assigned: dict[str, str] = assign(calibrated, weights)
    integer = {weights[n].path: own for n, own in assigned.items() if own in ACTIVATION_DTYPES}
    model = fold_batch_norm(model, into, integer)
    model = fold_constants(model, into, uniform is not None) if calibrated else model
    new: Choices = {}
    for name, weight in named_weights(model).items():
        # A batch norm that became a convolution passes its format on.
        format = uniform or integer.get(weight.path) or integer.get(weight.path[:-1])
        if name in choices:
            new[name] = choices[name]
        elif format and weight.output_axis is not None and name not in weights:
            new[name] = FormatChoice(format, is_named=False)
    return model, new


def _with_ranges(state: State, ranges: Ranges) -> State:
    for path, ends in ranges.items():
        low, high = (host.full((), end) for end in ends)
        state = with_subtree(state, path, subtree(state, path) | {"low": low, "high": high})
    return state


def _encode_weights(
    model: Model,
    choices: Choices,
    dtypes: Mapping[KeyPath, str],
    per_unit: Collection[KeyPath],
    scales: str | None,
    target: Target,
) -> tuple[Model, list[str]]:
    """Encode each chosen weight, and give a warning for each that does not fit its format.

    Args:
        dtypes: The type of the activations of each layer that has just been quantised.
        per_unit: The layers that get per-unit scales, whatever `scales` is.
    """
    weights, unfit = named_weights(model), []
    layers = unwrapped_layers(model.network)

    def encode_weight(name: str, weight: Weight) -> Weight:
        path, format = weights[name].path, choices[name].format
        if format in FLOAT_TYPES:
            return in_storage(weight, format)
        layer, dtype = layers[path], dtypes.get(path)
        layer = layer.layer if isinstance(layer, nn.Quantized) else layer
        kind = "per_unit" if path in per_unit else scales
        options = _encode_options(layer, format.replace("int16", "int8"), dtype, kind, target)
        encoded: Any = encode(weight, output_axis=weights[name].output_axis or 0, **options)
        if name in model.pruned:
            require_zeros_kept(weight, encoded)
        if not dtype or type(layer) is nn.Embedding:
            return encoded
        if format == "int4" and target.name is None and type(layer) is nn.DepthwiseConv:
            # Boards need these in int8, which LiteRT rounds differently from int4.
            encoded = encoded.as_int8()
        return _with_room_for_bias(encoded, weight, model, path)

    def encode_if_possible(name: str, weight: Weight) -> Weight:
        try:
            with located(name):
                return encode_weight(name, weight) if name in choices else weight
        except NnjaxError as error:
            format, is_named = choices[name]
            if is_named or format in FLOAT_TYPES or weights[name].path in dtypes:
                raise
            unfit.append(error)
            return weight

    params = map_named(encode_if_possible, model.params, is_leaf=is_encoded)
    if unfit and len(unfit) == sum(choice.format not in FLOAT_TYPES for choice in choices.values()):
        raise unfit[0]
    notes = [f"{error} For now it keeps its format." for error in unfit]
    export_target = None if dtypes else target.name  # quantised layers know their own
    return dataclasses.replace(model, params=params, export_target=export_target), notes


def _encode_options(
    layer: nn.Layer, format: str, dtype: str | None, scales: str | None, target: Target
) -> dict[str, Any]:
    """The arguments of `encode` for a layer's weight. Raises if the target cannot run it."""
    has_scales = "scales" in FORMATS[format].keywords
    if dtype and type(layer) is nn.Embedding:  # a file holds its rows as its output's values
        return {"format": format}
    is_embedding = type(layer) is nn.Embedding
    operator = None if is_embedding else integer_operator(split_activation(layer)[0])
    key = operator.name if operator else "fully_connected", dtype or "float32", format
    scales = scales or default_scales(*key, target)
    # With a float input, any other format can be stored as float32 for a target that lacks it.
    if target.name and (dtype or format in ("hybrid_int8", "q4_0", "q8_0")):
        target.kernel(*key, scales if has_scales else "per_tensor")
    return {"format": format} | ({"scales": scales} if has_scales else {})


def _with_room_for_bias(encoded: Affine, weight: Weight, model: Model, path: KeyPath) -> Affine:
    """Raise a weight's scales until its layer's bias fits int32, even if its values are tiny.

    A per-tensor scale is also rounded to a `short_scale`.
    """
    params, state = subtree(model.params, path), subtree(model.state, path)
    bias = params.get("bias", np.zeros(1, np.float32))
    least = min_weight_scale(encoded, bias, state["input_0"]["scale"])
    scale = np.maximum(np.asarray(least), np.asarray(encoded.scale), dtype=np.float32)
    if encoded.per_tensor and encoded.zero_point is None:
        scale = np.asarray(short_scale(scale))
    is_unchanged = np.array_equal(scale, encoded.scale)
    return encoded if is_unchanged else encoded.with_scale(scale, as_float32(weight))
