"""A small network for each kind of input, of layers that run as int8 on a microcontroller."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from nnjax.starter.survey import Survey

# Convolutions take strides until at most this many steps, or pixels on a side, are left.
_MOST_STEPS, _MOST_FLATTENED_STEPS, _MOST_PIXELS = 48, 20, 4
_MAX_DENSE_WEIGHTS, _BANDS = 100_000, 32
_NARROW = "too narrow to copy the input, so only usual data comes back well"


class LayerLine(NamedTuple):
    """A layer of a config. One that is not `is_set` is written as a comment."""

    settings: dict[str, Any]
    comment: str = ""
    is_set: bool = True


def layers_for(survey: Survey) -> list[LayerLine]:
    first = list(map(LayerLine, survey.first_layers))
    if first:  # so that each channel, and not each place, gets a scale of its own
        first.append(_layer("standardize"))
    if not survey.goal.outputs:
        return [*first, *(_sound_autoencoder if survey.kind == "sound" else _autoencoder)(survey)]
    bodies = {"features": _dense, "sound": _sound, "pictures": _pictures}
    comment = "one unit for each class" if survey.goal.has_classes else ""
    head = _layer("fully_connected", comment, units=survey.goal.outputs, name="head")
    return [*first, *bodies.get(survey.kind, _sequence)(survey), head]


def _layer(kind: str, comment: str = "", /, **settings: Any) -> LayerLine:
    return LayerLine({"type": kind, **settings}, comment)


def _convolution(filters: int, size: Any, **spacing: int) -> Iterator[LayerLine]:
    spacing = {name: value for name, value in spacing.items() if value > 1}
    yield _layer("conv", filters=filters, kernel_size=size, **spacing, padding="same")
    yield _layer("batch_norm", activation="relu")


def _hidden_units(inputs: int, most: int) -> int:
    return max(min(most, _MAX_DENSE_WEIGHTS // inputs), 8)


def _dense(survey: Survey) -> Iterator[LayerLine]:
    if len(survey.shape) > 1:
        yield _layer("flatten")
    inputs, goal = math.prod(survey.shape), survey.goal
    is_small = goal.has_classes and inputs * (goal.outputs or 1) <= 32
    units = _hidden_units(inputs, 16 if is_small else 64)
    yield _layer("fully_connected", units=units, activation="relu")
    if goal.has_classes:
        yield _layer("dropout", rate=0.1)
    else:
        yield _layer("fully_connected", units=32, activation="relu")


def _autoencoder(survey: Survey) -> Iterator[LayerLine]:
    size = math.prod(survey.shape)
    units = _hidden_units(2 * size, 64)
    if len(survey.shape) > 1:
        yield _layer("flatten")
    yield _layer("fully_connected", units=units, activation="relu")
    yield _layer("fully_connected", _NARROW, units=max(min(size // 3, 16), 1), name="code")
    yield _layer("fully_connected", units=units, activation="relu")
    yield _layer("fully_connected", units=size, name="head")
    if len(survey.shape) > 1:
        yield _layer("reshape", shape=survey.shape)


def _sound_autoencoder(survey: Survey) -> Iterator[LayerLine]:
    """Give back each frame from a short code for it and its neighbours."""
    yield _log_mel(survey)
    yield _layer("conv", filters=64, kernel_size=5, padding="same", activation="relu")
    yield _layer("fully_connected", _NARROW, units=8, name="code")
    yield _layer("fully_connected", units=64, activation="relu")
    yield _layer("fully_connected", "one unit for each band", units=_BANDS, name="head")


def _log_mel(survey: Survey) -> LayerLine:
    comment = "the firmware feeds raw samples"
    return _layer("log_mel", comment, sample_rate=survey.sample_rate, bands=_BANDS)


def _sequence(survey: Survey) -> Iterator[LayerLine]:
    goal, steps = survey.goal, survey.shape[0]
    if goal.is_per_step:
        for dilation in (1, 2, 4, 8):
            yield from _convolution(32, 5, dilation=dilation)
        return
    if goal.has_classes:
        if survey.kind == "series":
            yield _layer("random_shift", "random_ layers act only in training", fraction=0.1)
        yield _layer("random_noise", "in units of each input's deviation", stddev=0.02)
    is_flattened = survey.kind == "series"
    most, dilation, count = _MOST_FLATTENED_STEPS if is_flattened else _MOST_STEPS, 1, 0
    while count < 3 or steps > most:
        stride = 2 if steps > most else 1
        yield from _convolution(32 if count else 16, 5, stride=stride, dilation=dilation)
        steps, count = math.ceil(steps / stride), count + 1
        dilation *= 2 if stride == 1 else 1
    yield _layer("flatten" if is_flattened else "mean_over_time")
    if goal.has_classes and is_flattened:
        yield _layer("dropout", rate=0.2)


def _sound(survey: Survey) -> Iterator[LayerLine]:
    if survey.goal.has_classes:
        yield _layer("random_gain", "this and the masks act only in training", decibels=20)
    yield _log_mel(survey)
    yield _layer("time_mask", fraction=0.1)
    yield _layer("frequency_mask", fraction=0.1)
    for dilation in (1, 2, 4):
        yield from _convolution(32, 5, dilation=dilation)
    yield _layer("reduce", "wherever in the clip the sound is", operation="max")


def _pictures(survey: Survey) -> Iterator[LayerLine]:
    height, width = survey.shape[:2]
    if survey.goal.has_classes:
        yield _layer("random_shift", "random_ layers act only in training", fraction=0.05)
        yield _layer("random_flip", "if a mirror image has the same class")._replace(is_set=False)
    filters = 16
    while True:
        stride = 2 if filters == 16 and max(height, width) > 40 else 1
        yield from _convolution(min(filters, 64), (3, 3), stride=stride)
        height, width, filters = math.ceil(height / stride), math.ceil(width / stride), 2 * filters
        pool = [2 if side > _MOST_PIXELS else 1 for side in (height, width)]
        if pool != [1, 1]:
            yield _layer("max_pool", size=pool)
        height, width = height // pool[0], width // pool[1]
        if max(height, width) <= _MOST_PIXELS:
            break
    yield _layer("flatten")
    yield _layer("dropout", rate=0.2)
