"""A regression's outputs, in the units of its labels."""

from nnjax.interop.tflite.exporter.lowering.builder import Builder, Step, Value
from nnjax.interop.tflite.exporter.lowering.elementwise import combined
from nnjax.nn.destandardize import reciprocal


def destandardize(builder: Builder, step: Step, x: Value) -> Value:
    """With the operators of `standardize`, which are exact, and which firmware has already."""
    divisor = builder.constant("reciprocal_scale", reciprocal(step.state["scale"]))
    offset = builder.constant("negated_mean", -step.state["mean"])
    return combined(builder, "SUB", combined(builder, "DIV", x, divisor), offset)
