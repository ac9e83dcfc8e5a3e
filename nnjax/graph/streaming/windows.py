"""Streaming rules for the layers that slide along time, or pad, cut or stretch it."""

import dataclasses
import math
from typing import Any

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.graph.ir import Op
from nnjax.graph.streaming.builder import Chunk, Overhang, StepBuilder, looks_ahead, resized
from nnjax.graph.streaming.positionwise import mixes_time, positionwise
from nnjax.nn.layers.audio import Waveform
from nnjax.ops.windows import per_axis


def sliding(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    """A convolution, pool or `LogMel` runs with no padding in time, on a chunk and its history."""
    layer: Any = op.layer
    if op.traits.takes_sound:
        x = step.add(Waveform(layer.sample_rate), [x.but(quant=None)], (*x.shape[:2], 1))
    window, at = layer.window_for(op.inputs[0].shape), _spatial_axis(x)
    span, stride, (own, after) = window.spans[at], window.stride[at], window.padding[at]
    is_pool = not op.traits.is_linear
    if after and stride > 1:
        raise padding_looks_ahead(after)
    if is_pool and own and x.overhang.before:
        raise NnjaxError("it cannot stream after a Pad in time. Pad only once, here or there.")
    step.require_multiple(x, stride)
    before, outputs = own + x.overhang.before, x.length // stride
    fill = -math.inf if own and isinstance(layer, nn.MaxPool) else 0
    x = step.as_read_by(op, x) if span > stride or before or x.delay else x
    x = step.overwritten(x, x.delay if before else 0, fill)

    # An output is due in the step that brings the last cell of its window.
    delay = max(0, math.ceil((span - before + x.delay) / stride) - 1)
    cells = step.with_history(x, delay * stride + before - x.delay, fill)
    needed = (outputs - 1) * stride + span
    shape = resized(op.outputs[0].shape, x.time, outputs)
    padding = _with(window.padding, at, (0, 0))
    if any(map(any, window.padding)):
        layer = dataclasses.replace(layer, padding=padding if any(map(any, padding)) else "valid")
    is_snug = cells.length < needed + stride
    (y,) = step.run(op, [cells if is_snug else step.cut(cells, 0, needed)], [shape], layer)
    if isinstance(layer, nn.AveragePool):
        # Padding takes no part in an average, so the first windows are smaller.
        for index, missing in reversed(list(enumerate(range(own, 0, -stride)))):
            size = _with(window.size, at, span - missing)
            smaller = dataclasses.replace(layer, size=size, stride=window.stride)
            (early,) = step.run(op, [step.cut(cells, missing, needed)], [shape], smaller)
            y = step.spliced(early, y, delay + index + 1)
    return [y.but(delay=delay, overhang=Overhang(op.name, after=after))]


def transposed(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    """A transposed convolution also reads the earlier cells whose kernels reach into the chunk."""
    assert isinstance(op.layer, nn.ConvTranspose)
    window, at = op.layer.window_for(op.inputs[0].shape), _spatial_axis(x)
    span, stride = window.spans[at], window.stride[at]
    if window.padding[at] != (0, span - stride):
        raise looks_ahead(
            "its outputs do not line up with the steps that give them", 'Set padding = "causal"'
        )
    history = (span - 1) // stride
    if history:
        x = step.overwritten(step.as_read_by(op, x), x.delay)
    cells = step.with_history(x, history)
    (y,) = step.run(op, [cells], [resized(op.outputs[0].shape, x.time, cells.length * stride)])
    return [step.cut(y, history * stride, y.length).but(delay=x.delay * stride)]


def stretching(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    """`Upsample`, `Resize` and `DepthToSpace` stream if each position gives its own outputs."""
    layer: Any = op.layer
    at, lengths = _spatial_axis(x), [y.shape[x.time] for y in (*op.inputs, *op.outputs)]
    factor, is_resize = lengths[1] // lengths[0], isinstance(layer, nn.Resize)
    if lengths[0] != lengths[1] and (is_resize or getattr(layer, "method", None) == "linear"):
        raise looks_ahead("it resamples time", 'Use Upsample with method = "nearest"')
    if is_resize:
        layer = dataclasses.replace(layer, size=_with(per_axis(layer.size, 1), at, x.length))
    (y,) = step.run(op, [x], [resized(op.outputs[0].shape, x.time, x.length * factor)], layer)
    return [y.but(delay=x.delay * factor)]


def pad(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    """Padding in time is left to the next layer, where it becomes the initial state."""
    assert isinstance(op.layer, nn.Pad)
    widths = op.layer.widths(op.inputs[0])
    layer = nn.Pad(_with(widths, x.time, (0, 0))[1:])
    (y,) = step.run(op, [x], [resized(op.outputs[0].shape, x.time, x.length)], layer)
    return [y.but(overhang=Overhang(op.name, *widths[x.time]))]


def slice_(step: StepBuilder, op: Op, x: Chunk) -> list[Chunk]:
    """A slice of time takes the last steps, or drops some at either end, or skips steps."""
    layer, whole = op.layer, op.inputs[0].shape
    assert isinstance(layer, nn.Slice)
    if layer.axis % len(whole) != x.time:
        require_no_overhang(x)
        return positionwise(step, op, x)
    if layer.step < 0:
        raise looks_ahead("it reverses time", "Remove it")
    length, (name, before, after) = whole[x.time], x.overhang
    kept = range(length)[layer.part]
    if layer.start < 0 or kept.start == length - 1 > 0:
        require_no_overhang(x)
        recent = step.latest(
            step.quantized_early(op, x) if length - kept.start > x.length else x,
            length - kept.start,
        )
        own = nn.Slice(0, kept.stop - kept.start, step=layer.step, axis=x.time)
        return step.run(op, [recent], [op.outputs[0].shape], own)

    dropped = length - kept.stop
    if dropped > before + after and (layer.stop or 0) > 0:
        raise NnjaxError(
            f"it cannot stream, because it ends time at step {layer.stop}. Count `stop` from the "
            "end, or take the last step with start = -1."
        )
    # Dropping the last steps holds each back, until it is known not to be one of them.
    held = max(dropped - after, 0)
    if held:
        x = step.delayed(
            step.overwritten(step.quantized_early(op, x), x.delay if before else 0), held
        )
    filled, skipped = min(before, held), min(max(before - held, 0), kept.start)
    overhang = Overhang(name, before - filled - skipped, max(after - dropped, 0))
    x = x.but(delay=x.delay - filled + kept.start - skipped, overhang=overhang)
    if layer.step == 1:
        return [x]
    require_no_overhang(x)
    step.require_multiple(x, layer.step)
    delay, first = divmod(x.delay, layer.step)
    own = nn.Slice(first, step=layer.step, axis=x.time)
    return [step.add(own, [x], x.resized(x.length // layer.step)).but(delay=delay)]


class OverhangError(NnjaxError):
    """A refusal that is about an earlier layer, whose padding nothing has used up."""

    def __init__(self, overhang: Overhang) -> None:
        reason = padding_looks_ahead(overhang.after) if overhang.after else _LONGER
        super().__init__(f"{overhang.layer}: {reason}")


_LONGER = (
    "it cannot stream, because it adds steps before the sequence. Follow it directly by a "
    'convolution or a pool with padding = "valid", or by a Slice that drops as many at the end.'
)


def require_no_overhang(x: Chunk, before: bool = True) -> None:
    if x.overhang.after or (before and x.overhang.before):
        raise OverhangError(x.overhang)


def padding_looks_ahead(steps: int) -> NnjaxError:
    return looks_ahead(
        f"it pads the end of the sequence, so that an output depends on up to {steps} later "
        f"step{'s' * (steps > 1)}",
        'Set padding = "causal", or pad only before the sequence, and train the model again',
    )


def _spatial_axis(x: Chunk) -> int:
    """The position of time among a window's axes."""
    if x.time == len(x.shape) - 1:
        raise mixes_time()
    return x.time - 1


def _with(values: tuple[Any, ...], index: int, value: Any) -> tuple[Any, ...]:
    return (*values[:index], value, *values[index + 1 :])
