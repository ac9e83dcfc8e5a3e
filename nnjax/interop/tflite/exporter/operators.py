"""Emitting the operators that several layers use, and the formulas that are made of them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnjax.graph.backend import Shape, View
from nnjax.interop.tflite.exporter import shaping
from nnjax.interop.tflite.exporter.builder import ProgramBuilder
from nnjax.interop.tflite.schema import ACTIVATIONS, OPERATORS
from nnjax.ops.activations import ROW_ACTIVATIONS
from nnjax.ops.integer import formulas
from nnjax.ops.integer.tables import Pointwise, byte_values
from nnjax.targets.arithmetic.resizing import nearest_cells
from nnjax.targets.quant_params import QuantParams

_BINARY = {"subtract": "SUB", "multiply": "MUL", "divide": "DIV"}  # others keep their names
_REDUCTIONS = {"mean": "MEAN", "sum": "SUM", "max": "REDUCE_MAX", "min": "REDUCE_MIN"}


def emit_binary(
    builder: ProgramBuilder,
    name: str,
    a: View,
    b: View,
    fused: str = "none",
    quant: QuantParams | None = None,
) -> View:
    """Emit an operator such as ADD, on two operands that broadcast against each other."""
    views, shape = [a, b], np.broadcast_shapes(a.shape, b.shape)
    if len(shape) > builder.limits.max_rank:
        shapes = [(1,) * (len(shape) - x.ndim) + x.shape for x in views]
        kinds = [np.sign(m - n) for m, n in zip(*shapes, strict=True)]
        pairs = zip(views, shapes, strict=True)
        views = [x.reshape(*shaping.merge_axes(own, kinds)) for x, own in pairs]
        shaping.require_rank(builder, views[0].shape, a)
    options: dict[str, Any] = {}
    if "fused_activation_function" in OPERATORS[name].fields:
        options["fused_activation_function"] = fused
    if a.dtype == "int16" and "pot_scale_int16" in OPERATORS[name].fields:
        options["pot_scale_int16"] = False  # or scales that are powers of two take other rules
    merged = np.broadcast_shapes(*(x.shape for x in views))
    return builder.emit(name, views, merged, quant, a.dtype, **options).reshape(*shape)


def emit_own_activation(
    builder: ProgramBuilder, function: Pointwise, x: View, quant: QuantParams | None = None
) -> View:
    """Emit an activation for which the target has an operator."""
    name = function.name
    if quant and _is_one_table(builder, function, x):
        return _emit_table(builder, function, x, quant)
    if x.quant:
        kernel = builder.target.kernel(name, x.dtype)
        if x.shape[-1] > kernel.longest_row and not builder.has_kernel(f"long_{name}", x.dtype):
            in_floats = emit_own_activation(builder, function, builder.convert(x, None))
            return builder.convert(in_floats, quant)
        if extra := -x.size % kernel.lanes:
            whole = shaping.emit_pad(builder, x.reshape(1, -1), [(0, 0), (0, extra)])
            y = emit_own_activation(builder, function, whole, quant)
            return shaping.emit_slice(builder, y, 1, 0, x.size).reshape(*x.shape)
        if x.quant.scale < kernel.input_scales[0]:
            # Logits so close together give equal probabilities at either scale.
            x = builder.convert(x, dataclasses.replace(x.quant, scale=kernel.input_scales[0]))
    special: dict[str, dict[str, Any]] = {
        "softmax": {"beta": 1.0},
        "leaky_relu": {"alpha": function.parameter},
        "tanh_gelu": {"approximate": True},
    }
    operator, options = ACTIVATIONS.get(name, name.upper()), special.get(name, {})
    stored = builder.as_stored(x)
    if name in ROW_ACTIVATIONS and (stored.shape[-1] != x.shape[-1] or stored.ndim > 4):
        stored = x if x.ndim <= builder.limits.max_rank else x.reshape(-1, x.shape[-1])
    return builder.emit(operator, [stored], stored.shape, quant, **options).reshape(*x.shape)


def emit_reduction(
    builder: ProgramBuilder,
    operation: str,
    x: View,
    axes: Sequence[int],
    quant: QuantParams | None = None,
    keeps_axes: bool = True,
) -> View:
    """Reduce some axes after the first. The view keeps them, and with `keeps_axes` the tensor."""
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    is_lacking = not builder.has_kernel(f"reduce_{operation}", x.dtype)
    if operation == "min" and is_lacking:
        mirrored = _mirrored(builder, x)
        return _mirrored(builder, emit_reduction(builder, "max", mirrored, axes, mirrored.quant))
    if operation == "max" and x.quant and is_lacking:
        return functools.reduce(functools.partial(_max_by_pooling, builder), _runs(axes), x)
    view, reduced = x, [axis in axes for axis in range(x.ndim)]
    if x.ndim > builder.limits.max_rank or len(axes) > builder.limits.max_reduced_axes:
        # Neighbours of one kind count as one axis, and a kept axis of size 1 as none.
        counted = [(n, goes) for n, goes in zip(x.shape, reduced, strict=True) if goes or n > 1]
        lengths, kinds = zip(*counted, strict=True)
        shape = shaping.merge_axes(lengths, kinds)
        reduced = [goes for goes, _ in itertools.groupby(kinds)]
        if reduced[0] and len(shape) < builder.limits.max_rank:  # the batch stays, if there is room
            shape, reduced = (1, *shape), [False, *reduced]
        shaping.require_rank(builder, shape, x)
        view = x.reshape(*shape)
    inputs = [view, builder.constant("axes", np.flatnonzero(reduced), "int32")]
    # Of four axes, onert drops only height and width together.
    keeps = keeps_axes or (view.ndim == 4 and reduced != [False, True, True, False])
    sizes = zip(view.shape, reduced, strict=True)
    shape = tuple(1 if goes else n for n, goes in sizes if keeps or not goes)
    return builder.emit(_REDUCTIONS[operation], inputs, shape, quant, keep_dims=keeps).reshape(
        *kept
    )


def emit_matmul(
    builder: ProgramBuilder,
    a: View,
    b: View,
    quant: QuantParams | None = None,
    transposes: bool = False,
) -> View:
    """Emit a BATCH_MATMUL of operands of one rank. `transposes` swaps the last axes of `b`."""
    if builder.limits.on_boards and not transposes:
        # tflite-micro would transpose it into a buffer that no other tensor can ever use.
        if b.data is None:
            b = shaping.emit_transpose(builder, b, (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2))
        else:
            b = builder.embed(b.data.swapaxes(-1, -2), b.quant)
        transposes = True
    views, matrix = [a, b], (a.shape[-2], b.shape[-2 if transposes else -1])
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *matrix)
    if len(shape) > builder.limits.max_rank:
        long = [axis for axis, n in enumerate(shape[:-2]) if n > 1] or [0]
        kinds = [np.sign(a.shape[axis] - b.shape[axis]) for axis in long]
        leading = (shaping.merge_axes(tuple(x.shape[i] for i in long), kinds) for x in views)
        views = [x.reshape(*own, *x.shape[-2:]) for x, own in zip(views, leading, strict=True)]
        shaping.require_rank(builder, views[0].shape, a)
    merged = (*np.broadcast_shapes(*(x.shape[:-2] for x in views)), *matrix)
    return builder.emit("BATCH_MATMUL", views, merged, quant, adj_y=transposes).reshape(*shape)


def emit_function(
    builder: ProgramBuilder, function: Pointwise, x: View, quant: QuantParams
) -> View:
    """Emit an activation or a power on integers, in whichever form the target can compute it."""
    if _is_one_table(builder, function, x):
        return _emit_table(builder, function, x, quant)
    if builder.target.runs(function.name, x.dtype):
        return emit_own_activation(builder, function, x, quant)
    own = x.reshape(-1, x.shape[-1]) if function.name in ROW_ACTIVATIONS else builder.as_stored(x)
    own = own if 1 < own.ndim <= builder.limits.max_rank else own.reshape(1, -1)
    return formulas.activate(InFile(builder), function, own, quant).reshape(*x.shape)


class InFile:
    """The `Operators` that emit a formula."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder, self.target = builder, builder.target

    def constant(self, values: Any, quant: QuantParams) -> View:
        return self._builder.embed(np.asarray(values).astype(quant.dtype), quant.concrete())

    def requantize(self, x: View, quant: QuantParams) -> View:
        return self._builder.emit("QUANTIZE", [x], x.shape, quant.concrete())

    def activate(self, function: Pointwise, x: View, quant: QuantParams) -> View:
        return emit_own_activation(self._builder, function, x, quant.concrete())

    def binary(self, name: str, a: View, b: View, quant: QuantParams, fused: str = "none") -> View:
        return emit_binary(self._builder, binary_operator(name), a, b, fused, quant.concrete())

    def row_maxima(self, x: View) -> View:
        return emit_reduction(self._builder, "max", x, [x.ndim - 1], x.quant)

    def row_sums(self, x: View, quant: QuantParams) -> View:
        return emit_reduction(self._builder, "sum", x, [x.ndim - 1], quant.concrete())

    def matmul(self, a: View, b: View, quant: QuantParams, transposes: bool = False) -> View:
        return emit_matmul(self._builder, a, b, quant.concrete(), transposes)

    def look_up(self, table: Any, quant: QuantParams, *terms: View) -> View:
        builder = self._builder
        if builder.has_kernel("look_up", quant.dtype):
            stored = self.constant(table, quant)
            return builder.emit("LOOK_UP", [stored, *terms], terms[0].shape, stored.quant)
        parts = [builder.cast(x, "int32") for x in terms]
        if least := sum(np.iinfo(x.dtype).min for x in terms):
            parts.append(builder.constant("offset", -least, "int32"))
        index = functools.reduce(functools.partial(emit_binary, builder, "ADD"), parts)
        return self.gather(np.asarray(table), quant, index)

    def gather(self, entries: np.ndarray, quant: QuantParams, index: View) -> View:
        """The entries of a table, or its rows, at int32 indices."""

        def gather(entries: np.ndarray, quant: QuantParams) -> View:
            stored, shape = self.constant(entries, quant), index.shape + entries.shape[1:]
            return self._builder.emit("GATHER", [stored, index], shape, stored.quant)

        if self._builder.has_kernel("gather", quant.dtype):
            return gather(entries, quant)
        # tflite-micro gathers only bytes.
        high = gather(entries >> 8, QuantParams("int8", 256 * quant.scale, 0))
        low = gather((entries & 255) - 128, QuantParams("int8", quant.scale, -128))
        return self.binary("add", self.requantize(high, quant), self.requantize(low, quant), quant)

    def as_table_of(self, function: Pointwise, y: View) -> View:
        has_parameter = function.name in ("power", "leaky_relu")
        self._builder.mark(
            y, f"table({function.name}{f', {function.parameter!r}' * has_parameter})"
        )
        return y

    def resize(self, image: View, size: Shape, method: str, coordinates: str) -> View:
        builder = self._builder
        if method == "nearest" and not self.target.runs("resize_nearest", image.dtype):
            for axis, n in enumerate(size, 1):
                if n != image.shape[axis]:
                    cells = nearest_cells(image.shape[axis], n, coordinates)
                    image = shaping.emit_gather(builder, image, axis, cells)
            return image
        return builder.emit(
            "RESIZE_BILINEAR" if method == "linear" else "RESIZE_NEAREST_NEIGHBOR",
            [image, builder.constant("size", size, "int32")],
            (image.shape[0], *size, image.shape[3]),
            image.quant,
            align_corners=coordinates == "align_corners",
            half_pixel_centers=coordinates == "half_pixel",
        )

    def shift(self, image: View, by: int) -> View:
        last = image.shape[2] - 1
        ends = [(1, last + 1), (last, last + 1)] if by > 0 else [(0, 1), (0, last)]
        parts = [shaping.emit_slice(self._builder, image, 2, *pair) for pair in ends]
        return shaping.emit_concatenation(self._builder, parts, 2, image.quant)


class InFloats:
    """Emits a formula of only constants and arithmetic in float32, whatever its quantisation."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder

    def constant(self, values: Any, _: Any) -> View:
        return self._builder.embed(np.asarray(values, np.float32))

    def binary(self, name: str, a: View, b: View, _: Any, fused: str = "none") -> View:
        return emit_binary(self._builder, binary_operator(name), a, b, fused)


def binary_operator(name: str) -> str:
    """The operator of a layer or an integer operator, by its name in nnjax."""
    return _BINARY.get(name, name.upper())


def _is_one_table(builder: ProgramBuilder, function: Pointwise, x: View) -> bool:
    is_of_one_byte = x.dtype == "int8" and function.name not in ROW_ACTIVATIONS
    return is_of_one_byte and builder.has_kernel("look_up", x.dtype)


def _emit_table(builder: ProgramBuilder, function: Pointwise, x: View, quant: QuantParams) -> View:
    """Emit a function of one int8 value as a table of what the model computes for each."""
    assert x.quant is not None
    every = formulas.QuantizedArray(jnp.asarray(byte_values(x.dtype))[None], x.quant)
    table = formulas.activate(formulas.InJax(builder.target), function, every, quant).values
    return InFile(builder).look_up(np.ravel(table), quant, x)


def _mirrored(builder: ProgramBuilder, x: View) -> View:
    """Reverse the order of a tensor's values, exactly. Doing so twice gives the tensor back."""
    if not x.quant:
        return builder.unary("NEG", x)
    # Each integer goes to its mirror image in its type's range, so none saturates.
    ends, zero_point = np.iinfo(x.dtype), x.quant.zero_point
    middle = ends.min + ends.max
    quant = dataclasses.replace(
        x.quant, zero_point=0 if x.dtype == "int16" else middle - zero_point
    )
    minuend = np.full((1,) * x.ndim, middle if x.dtype == "int16" else zero_point, x.dtype)
    return emit_binary(builder, "SUB", builder.embed(minuend, x.quant), x, quant=quant)


def _runs(axes: Sequence[int]) -> list[range]:
    """Rising axes, as runs of neighbours."""
    runs = (list(run) for _, run in itertools.groupby(enumerate(axes), lambda own: own[1] - own[0]))
    return [range(run[0][1], run[-1][1] + 1) for run in runs]


def _max_by_pooling(builder: ProgramBuilder, x: View, axes: range) -> View:
    builder.target.kernel("max_pool", x.dtype)
    before, after = x.shape[: axes.start], x.shape[axes.stop :]
    image = x.reshape(1, math.prod(before), -1, math.prod(after))
    y = builder.emit(
        "MAX_POOL_2D",
        [image],
        (*image.shape[:2], 1, image.shape[3]),
        x.quant,
        padding="valid",
        filter_width=image.shape[2],
        filter_height=1,
        stride_h=1,
        stride_w=1,
    )
    return y.reshape(*before, *[1] * len(axes), *after)
