"""What both kinds of C header say about a model's inputs and outputs, and C's literals."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjax.graph.backend import InputEncoding
from nnjax.interop.tflite.schema import TfliteTensor
from nnjax.nn.task import Task

PREAMBLE = """\
#include <stddef.h>
#include <stdint.h>

#ifndef NNJAX_CONSTANT
#if defined(__GNUC__)
#define NNJAX_CONSTANT __attribute__((unused)) static const
#define NNJAX_ALIGNED __attribute__((aligned(16)))
#elif defined(__cplusplus)
#define NNJAX_CONSTANT static const
#define NNJAX_ALIGNED alignas(16)
#else
#define NNJAX_CONSTANT static const
#define NNJAX_ALIGNED _Alignas(16)
#endif
#endif"""


class CNames(NamedTuple):
    """Writes C definitions whose names share a prefix."""

    prefix: str

    def within(self, kind: str, position: int, count: int) -> "CNames":
        return CNames(f"{self.prefix}_{kind}" + f"_{position}" * (count > 1))

    def macro(self, name: str, value: object) -> str:
        return f"#define {self.prefix.upper()}_{name.upper()} {value}"

    def array(self, type: str, name: str, lines: Iterable[str]) -> str:
        body = "".join(f"  {line}\n" for line in lines)
        qualified = "NNJAX_CONSTANT char *const" if type == "text" else f"NNJAX_CONSTANT {type}"
        return f"{qualified} {self.prefix}_{name}[] = {{\n{body}}};"


def describe_input(c: CNames, tensor: TfliteTensor, own: InputEncoding) -> Iterator[str]:
    yield from _io_tensor(c, tensor)
    if own.sample_rate:
        form = "a microphone's 16-bit PCM, as it is" if own.is_quantized else "samples from -1 to 1"
        yield f"/* The input is one channel of sound: {form}. */"
        yield c.macro("sample_rate", own.sample_rate)
    if own.standardization:
        yield (
            "/* Standardise each feature i before quantising it: (x - mean[i]) / std[i]. */"
            if own.is_quantized
            else "/* The model itself standardises with this mean and std. Give it raw values. */"
        )
        yield c.macro("features", len(own.standardization["mean"]))
        for name, key in [("mean", "mean"), ("std", "scale")]:
            yield c.array("float", name, wrapped(map(float_literal, own.standardization[key])))


def describe_output(c: CNames, tensor: TfliteTensor, delays: Sequence[int]) -> Iterator[str]:
    yield from _io_tensor(c, tensor)
    for delay in delays:
        yield "/* The first DELAY positions of a stream are warm-up. Discard them. */"
        yield c.macro("delay", delay)


def describe_task(c: CNames, task: Task) -> list[Iterable[str]]:
    """The paragraphs that tell firmware how to read a model's data and its outputs."""
    return [
        _name_list(c, "column", task.columns),
        _features(c, task),
        _series(c, task),
        _anomalies(c, task),
        _name_list(c, "class", task.classes),
    ]


def _io_tensor(c: CNames, tensor: TfliteTensor) -> Iterator[str]:
    yield f"typedef {c_type(tensor)} {c.prefix}_t;"
    yield c.macro("size", tensor.size)
    yield c.macro("rank", len(tensor.shape))
    yield c.array("int32_t", "shape", wrapped(map(str, tensor.shape)))
    if tensor.scales is None or tensor.zero_points is None:
        yield "/* This tensor holds real values. It is not quantised. */"
        scale, zero_point = 1.0, 0
    else:
        yield "/* real value = SCALE * (quantised value - ZERO_POINT) */"
        scale, zero_point = tensor.scales[0], tensor.zero_points[0]
    yield c.macro("scale", float_literal(scale))
    yield c.macro("zero_point", f"({zero_point})")


def _name_list(c: CNames, kind: str, names: Sequence[str]) -> Iterator[str]:
    if names:
        yield c.macro(f"{kind}_count", len(names))
        yield c.array("text", f"{kind}_names", (f"{string_literal(name)}," for name in names))


def _features(c: CNames, task: Task) -> Iterator[str]:
    """The arrays with which firmware turns a row of a table into the model's input."""
    if task.fills:
        yield "/* For each numeric column, the value to use in place of a missing one. */"
        yield c.array("float", "column_fills", wrapped(map(float_literal, task.fills)))
    if task.categories:
        columns, categories = zip(*task.features(), strict=True)
        yield "/* Feature i comes from column feature_columns[i]. If feature_categories[i] is null,"
        yield "   the feature is that column's value. Otherwise it is 1 if the column holds"
        yield "   this text, and 0 if it holds another or is missing. */"
        yield c.macro("feature_count", len(columns))
        yield c.array("int32_t", "feature_columns", wrapped(map(str, columns)))
        texts = ("0," if text is None else f"{string_literal(text)}," for text in categories)
        yield c.array("text", "feature_categories", texts)


def _series(c: CNames, task: Task) -> Iterator[str]:
    notes = {
        "window": "An input holds this many consecutive rows of a recording, the oldest first.",
        "stride": "In training, a window began every this many rows.",
        "horizon": "The forecast reaches this many rows past the last row of the window.",
    }
    if task.delays:
        notes["window"] = "The model was trained on windows of this many rows."
    for name, note in notes.items():
        if rows := getattr(task, name):
            yield from (f"/* {note} */", c.macro(name, rows))


def _anomalies(c: CNames, task: Task) -> Iterator[str]:
    """An autoencoder's threshold, and the function that gives the score to compare with it."""
    if task.anomaly_threshold is None:
        return
    yield "/* An example whose score is above this threshold is an anomaly. */"
    if task.delays:
        yield "/* It was fitted to whole examples, each from the initial state. Compare it with the"
        yield "   mean of the scores of that many steps, and not with the score of one step. */"
    yield c.macro("anomaly_threshold", float_literal(task.anomaly_threshold))
    if scales := task.anomaly_scales:
        yield c.array("float", "anomaly_scales", wrapped(map(float_literal, scales)))
        yield "/* The score of `count` values. Give the input as it was measured, neither"
        yield "   standardised nor quantised, and the output as real values. Count no padding. */"
        arrays = "const float *input, const float *output"
        error = f"(output[i] - input[i]) / {c.prefix}_anomaly_scales[i % {len(scales)}u]"
    else:
        yield "/* The score of the output, which is the error of each feature, as real values. */"
        arrays, error = "const float *output", "output[i]"
    yield f"static inline float {c.prefix}_anomaly_score("
    yield f"    {arrays}, size_t count) {{"
    yield "  float sum = 0.0f;"
    yield "  for (size_t i = 0; i < count; i++) {"
    yield f"    const float error = {error};"
    yield "    sum += error * error;"
    yield "  }"
    yield "  return sum / (float)count;"
    yield "}"


def c_type(tensor: TfliteTensor) -> str:
    return "float" if tensor.type == "float32" else f"{tensor.type}_t"


def identifier(stem: str) -> str:
    words = re.findall(r"[a-z0-9]+", stem.lower())
    return "_".join(words if words and words[0][0].isalpha() else ["model", *words])


def string_literal(text: str) -> str:
    """A C string literal in UTF-8. Octal escapes have a fixed length, and `?` starts trigraphs."""
    raw = text.encode(errors="backslashreplace")
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in raw)
    return f'"{"".join(escaped)}"'


def float_literal(value: float) -> str:
    return f"{np.float32(value)!s}f"


def wrapped(items: Iterable[str]) -> list[str]:
    return textwrap.wrap(", ".join(items), 96, break_on_hyphens=False)
