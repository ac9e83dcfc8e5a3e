"""What each device runtime runs, and how it rounds."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from nnjax.errors import NnjaxError, listing, require_choice
from nnjax.formats import hybrid, operators, requantize
from nnjax.formats.affine import scales_of
from nnjax.formats.encoded import Weight, format_of
from nnjax.formats.hybrid import Hybrid, RowQuantizer
from nnjax.formats.operators import FIXED_OUTPUTS, Kernel
from nnjax.formats.registry import FORMATS
from nnjax.formats.requantize import Rule


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Target:
    """One runtime. All attributes but the first two are about its FullyConnected.

    Attributes:
        name: None for nnjax's own rules, which take every format.
        kernels: Its other operators.
        integer: The rounding rule for each pair of input type and weight format.
        floating: The formats that it runs under a float input. None means all.
        per_tensor_only: Formats that it runs only with one scale for the whole weight.
        symmetric_rows: How it quantises the input of a hybrid weight.
        asymmetric_rows: Likewise, if the weight asks for `asymmetric`.
        half_scales: Whether the scales of a GGML input have only float16's range.
        special: The rule, if any, that overrides `integer` for a layer with or without a bias.
    """

    name: str | None
    kernels: operators.Table
    integer: Mapping[tuple[str, str], Rule]
    floating: tuple[str, ...] | None
    per_tensor_only: tuple[str, ...] = ()
    symmetric_rows: RowQuantizer = hybrid.symmetric
    asymmetric_rows: RowQuantizer = hybrid.asymmetric
    half_scales: bool = False
    special: Callable[[str, Weight, bool], Rule | None] | None = None

    def runs(
        self, operator: str, type: str, other: str | None = None, scales: str = "per_tensor"
    ) -> bool:
        """Whether it computes an operator rightly, and nnjax knows how.

        Args:
            operator: `fully_connected`, or a name from the tables in `operators.py`.
            type: Of the activations. For quantize and dequantize, that of the codes.
            other: The weight's format; for requantize, the output's type.
            scales: The weight's kind, `per_tensor` or `per_unit`.
        """
        kernel = self._table.get((operator, type, other) if other else (operator, type))
        return kernel is not None and scales in kernel.scales

    def kernel(
        self, operator: str, type: str, other: str | None = None, scales: str = "per_tensor"
    ) -> Kernel:
        """How it computes what it `runs`. Otherwise the error names the alternatives."""
        key = (operator, type, other) if other else (operator, type)
        if self.runs(operator, type, other, scales):
            return self._table[key]
        if key in self._table:
            raise NnjaxError(
                f"{self.name} does not run {operator} for {other} weights with {scales} scales. "
                f"Encode the weight with scales={self._table[key].scales[0]!r}."
            )
        joint = " to " if operator == "requantize" else " by "
        own = [joint.join(types) for name, *types in self._table if name == operator]
        others = [name for name, t in TARGETS.items() if t.runs(operator, type, other, scales)]
        raise NnjaxError(
            f"{operator} of {joint.join(key[1:])} is not available for {self.name or 'nnjax'}. "
            + (f"Use one of its types, {listing(own)}; or " if own else "Use ")
            + (f"a target that has it: {listing(others)}." if others else "another operator.")
        )

    def fixed_output(self, operator: str, type: str) -> tuple[float, int] | None:
        """The scale and zero point that an operator imposes on its output, if it does."""
        return FIXED_OUTPUTS.get(operator, {}).get(type)

    def shares_quant(self, operator: str, type: str) -> bool:
        """Whether an operator's inputs and output must have one scale and zero point."""
        return self._table.get((operator, type), Kernel()).shares

    @functools.cached_property
    def _table(self) -> operators.Table:
        floating = FORMATS if self.floating is None else self.floating
        dense: operators.Table = {
            ("fully_connected", type, format): Kernel(scales=("per_tensor",))
            if format in self.per_tensor_only
            else Kernel()
            for type, format in [*self.integer, *(("float32", format) for format in floating)]
        }
        return dense | self.kernels

    def row_quantizer(self, weight: Hybrid) -> RowQuantizer:
        return self.asymmetric_rows if weight.asymmetric else self.symmetric_rows

    def require_float(self, weight: Weight) -> None:
        if self.floating is not None and format_of(weight) not in self.floating:
            others = [
                name for name, t in TARGETS.items() if format_of(weight) in (t.floating or ())
            ]
            takes_codes = any(format == format_of(weight) for _, format in self.integer)
            raise NnjaxError(
                f"{self.name} does not run {format_of(weight)} weights on a float input. Use one "
                f"of its formats, {listing(self.floating)}; or "
                + (f"a target that does: {listing(others)}." if others else "no target.")
                + (" Integer inputs need input_quant and output_quant." if takes_codes else "")
            )
        self._require_scales(weight)

    def rule(self, input_type: str, weight: Weight, has_bias: bool) -> Rule:
        if (input_type, format_of(weight)) not in self.integer:
            pairs = listing(f"{x} by {w}" for x, w in self.integer)
            raise NnjaxError(
                f"{self.name or 'integer arithmetic'} does not multiply {input_type} inputs by "
                f"{format_of(weight)} weights. It has: {pairs}."
            )
        self._require_scales(weight)
        has_bias = has_bias or needs_wide_sums(input_type, weight)
        special = self.special and self.special(input_type, weight, has_bias)
        return special or self.integer[input_type, format_of(weight)]

    def _require_scales(self, weight: Weight) -> None:
        if scales_of(weight) == "per_unit" and format_of(weight) in self.per_tensor_only:
            raise NnjaxError(
                f"{self.name} does not run {format_of(weight)} weights with a scale for each "
                "unit. Encode the weight with scales='per_tensor'."
            )

    def __repr__(self) -> str:
        return str(self.name)


def needs_wide_sums(input_type: str, weight: Weight) -> bool:
    """Whether a dense layer's sums can overflow int32, which is all that it gets without a bias.

    Its file then has an int64 bias of zeros, and so does its arithmetic here.
    """
    return input_type == "int16" and weight.shape[0] * 2**15 * 2**7 >= 2**31


def _litert_on_ruy(rule: Rule, input_type: str, weight: Weight, has_bias: bool) -> Rule | None:
    """XNNPACK declines int16, and int4 units that end within a byte. ruy takes no int64 bias."""
    odd_int4 = format_of(weight) == "int4" and weight.shape[0] % 2
    return rule if odd_int4 or (input_type == "int16" and not has_bias) else None


_EIGHT_BIT = [("int8", "int8"), ("int8", "int4"), ("uint8", "uint8")]
_LITERT_FLOATS = ("float32", "float16", "hybrid_int8", "sparse", "sparse_1x4")

_OWN = Target(
    None,
    operators.OWN,
    dict.fromkeys([*_EIGHT_BIT, ("int16", "int8"), ("int16", "int4")], requantize.FLOAT32),
    floating=None,
)

_TFLM = Target(
    "tflm",
    operators.TFLM,
    integer={
        ("int8", "int8"): requantize.TWICE,
        ("int8", "int4"): requantize.TWICE,
        ("int16", "int8"): requantize.SHORT,
    },
    floating=("float32",),
    per_tensor_only=("int4",),
)

_LITERT = Target(
    "litert",
    operators.LITERT,
    integer=dict.fromkeys(_EIGHT_BIT, requantize.FLOAT32) | {("int16", "int8"): requantize.FLOAT64},
    floating=_LITERT_FLOATS,
    per_tensor_only=("uint8",),
    symmetric_rows=hybrid.asymmetric,  # XNNPACK ignores the flag
    special=functools.partial(_litert_on_ruy, requantize.TWICE_UPWARD),
)

_LITERT_ARM = dataclasses.replace(
    _LITERT,
    name="litert_arm",
    kernels=operators.LITERT_ARM,
    integer={**_LITERT.integer, ("uint8", "uint8"): requantize.ONCE_NARROWEST},
    symmetric_rows=hybrid.asymmetric_kleidi,
    asymmetric_rows=hybrid.asymmetric_kleidi,
    special=functools.partial(_litert_on_ruy, requantize.ONCE),
)

_LITERT_REFERENCE = Target(
    "litert_reference",
    operators.LITERT_REFERENCE,
    integer=dict.fromkeys([*_EIGHT_BIT, ("int16", "int8")], requantize.FLOAT64),
    floating=(*_LITERT_FLOATS, "sparse_16x1"),
    per_tensor_only=("uint8",),
    symmetric_rows=hybrid.symmetric_litert,
    asymmetric_rows=hybrid.asymmetric_litert,
)

_ONERT = Target(
    "onert",
    operators.ONERT,
    integer={("uint8", "uint8"): requantize.TWICE_NARROW},
    floating=("float32", "hybrid_int8", "q4_0", "q8_0", "sparse_16x1", "shuffled_16x1"),
    per_tensor_only=("uint8", "hybrid_int8"),
    symmetric_rows=hybrid.symmetric_onert,
    asymmetric_rows=hybrid.symmetric_onert,  # it ignores the flag
    half_scales=True,
)

_ONERT_ARM = dataclasses.replace(
    _ONERT,
    name="onert_arm",
    kernels=operators.ONERT_ARM,
    symmetric_rows=hybrid.symmetric_litert,
    asymmetric_rows=hybrid.symmetric_litert,
)

TARGETS = {
    str(target): target
    for target in [_TFLM, _LITERT, _LITERT_ARM, _LITERT_REFERENCE, _ONERT, _ONERT_ARM]
}


def find_target(name: str | None) -> Target:
    if name is None:
        return _OWN
    require_choice("target", name, TARGETS)
    return TARGETS[name]
