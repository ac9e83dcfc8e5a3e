"""The targets: which operators and weight formats each runtime runs, and how it rounds."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nnjax.errors import NnjaxError, listing, require_choice
from nnjax.formats.affine import Hybrid, scales_of
from nnjax.formats.encoded import Weight, as_float32, format_of, without_proxy
from nnjax.formats.ggml import Ggml
from nnjax.formats.registry import FORMATS
from nnjax.targets import dynamic_range, operators, requantize
from nnjax.targets.dynamic_range import RowQuantizer
from nnjax.targets.operators import FIXED_OUTPUTS, Kernel
from nnjax.targets.requantize import Rounding

_FLOAT_FORMATS = (
    *("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "mxfp8", "mxfp4", "nf4"),
    *("sparse", "sparse_16x1", "sparse_1x4", "shuffled_16x1"),
)


class Limits(NamedTuple):
    """What a runtime needs of an exported file, beyond the operators and formats that it runs.

    Weights are named by their format.

    Attributes:
        max_rank: How many axes an operator's tensors may have.
        max_reduced_axes: Over how many axes a reduction may run.
        max_concatenated: How many inputs a CONCATENATION may have.
        max_sparse_blocks: How many blocks a sparse weight may store.
        cast_types: The types between which CAST converts.
        decoded_at_load: Weights that DEQUANTIZE or DENSIFY turns into float32 as the file loads.
        decoded_as_read: Weights that float kernels decode while they multiply, as plain C's do.
        single_row_only: Weights that FULLY_CONNECTED multiplies correctly only by a single row.
        arm_only: Weights that only its Arm builds take.
        unfusable: For a weight, the bias or activations that FULLY_CONNECTED ignores or fails on.
        has_keep_num_dims: Whether FULLY_CONNECTED can give an output of its input's rank.
        has_grouped_conv: Whether CONV_2D takes a kernel with fewer channels than its input.
        has_transposed_conv: Whether it has TRANSPOSE_CONV.
        has_int4_gemv: Whether its kernel for int4 weights rounds a lone row differently from
            several. A second row is then added, and dropped afterwards.
        moves_int8: Whether SLICE and TRANSPOSE take int8. If not, they get the values as uint8.
        selects_integers: Whether SELECT_V2 takes quantised values, and not only floats.
        cast_drops_scale: Whether loading a CAST takes the scale from its input, for all readers.
        on_boards: Whether boards run old releases of it, or optimised kernels. Integer operators
            are then written only in the forms that all of those compute correctly.
    """

    max_rank: int = 4
    max_reduced_axes: int = 2
    max_concatenated: int = 10
    max_sparse_blocks: int = 2**31 - 1
    cast_types: tuple[str, ...] = ("float32", "int8", "uint8", "int16", "int32", "int64")
    decoded_at_load: tuple[str, ...] = ()
    decoded_as_read: tuple[str, ...] = ()
    single_row_only: tuple[str, ...] = ()
    arm_only: tuple[str, ...] = ()
    unfusable: Mapping[str, tuple[str, ...]] = {}
    has_keep_num_dims: bool = True
    has_grouped_conv: bool = True
    has_transposed_conv: bool = True
    has_int4_gemv: bool = False
    moves_int8: bool = True
    selects_integers: bool = True
    cast_drops_scale: bool = False
    on_boards: bool = False


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Target:
    """One runtime. The attributes from `integer` to `special` describe its FullyConnected.

    Attributes:
        name: None for nnjax's own rules, which take every format.
        kernels: Its other operators.
        integer: The requantisation rule for each pair of input type and weight format.
        floating: The formats that it runs on a float input. None means all.
        per_tensor_only: Formats that it runs only with one scale for the whole weight.
        symmetric_rows: How it quantises the input of a hybrid weight.
        asymmetric_rows: How it does so if the weight asks for `asymmetric`.
        half_scales: Whether the scales of a GGML input have only float16's range.
        special: Gives the rule, if any, that overrides `integer` for a particular layer.
        limits: What else it needs of an exported file.
    """

    name: str | None
    kernels: operators.Table
    integer: Mapping[tuple[str, str], Rounding]
    floating: tuple[str, ...] | None
    per_tensor_only: tuple[str, ...] = ()
    symmetric_rows: RowQuantizer = dynamic_range.symmetric
    asymmetric_rows: RowQuantizer = dynamic_range.asymmetric
    half_scales: bool = False
    special: Callable[[str, Weight, bool], Rounding | None] | None = None
    limits: Limits = dataclasses.field(default_factory=Limits)

    def runs(
        self, operator: str, type: str, other: str | None = None, scales: str = "per_tensor"
    ) -> bool:
        """Tell whether the runtime computes an operator correctly, and nnjax can simulate it.

        Args:
            operator: `fully_connected`, or a name from the tables in `operators.py`.
            type: That of the activations. For quantize and dequantize, the integer type.
            other: The weight's format; for requantize, the output's type.
            scales: The weight's kind, `per_tensor` or `per_unit`.
        """
        kernel = self._table.get((operator, type, other) if other else (operator, type))
        return kernel is not None and scales in kernel.scales

    def kernel(
        self, operator: str, type: str, other: str | None = None, scales: str = "per_tensor"
    ) -> Kernel:
        """Look up an operator that the runtime `runs`, or raise an error naming alternatives."""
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

    def needs_as_float32(self, format: str) -> bool:
        """Tell whether a file for this runtime must hold weights of a float format as float32."""
        supported = (*self.limits.decoded_at_load, *(self.floating or ()))
        return format in _FLOAT_FORMATS and format not in supported

    def fixed_output(self, operator: str, type: str) -> tuple[float, int] | None:
        """Return the scale and zero point that an operator imposes on its output, if any."""
        return FIXED_OUTPUTS.get(operator, {}).get(type)

    def shares_quant(self, operator: str, type: str) -> bool:
        """Tell whether an operator's inputs and output must have one scale and zero point."""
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
        """Return the function that quantises the input rows of a hybrid weight."""
        return self.asymmetric_rows if weight.asymmetric else self.symmetric_rows

    def require_float(self, weight: Weight) -> None:
        """Raise unless the runtime's FullyConnected runs `weight` on a float input."""
        format = format_of(weight)
        if self.floating is not None and format not in self.floating:
            others = [name for name, t in TARGETS.items() if format in (t.floating or ())]
            takes_integers = any(own == format for _, own in self.integer)
            raise NnjaxError(
                f"{self.name} does not run {format} weights on a float input. Use one of its "
                f"formats, {listing(self.floating)}; or "
                + (f"a target that does: {listing(others)}." if others else "no target.")
                + (" Integer inputs need input_quant and output_quant." if takes_integers else "")
            )
        self._require_scales(weight)

    def rule(self, input_type: str, weight: Weight, has_bias: bool) -> Rounding:
        """Return the requantisation rule of an integer FullyConnected, or raise if it has none."""
        if (input_type, format_of(weight)) not in self.integer:
            pairs = listing(f"{x} by {w}" for x, w in self.integer)
            raise NnjaxError(
                f"{self.name or 'integer arithmetic'} does not multiply {input_type} inputs by "
                f"{format_of(weight)} weights. It has: {pairs}."
            )
        self._require_scales(weight)
        has_bias = has_bias or needs_int64_bias(input_type, weight)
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


def find_target(name: str | None) -> Target:
    """Look up a target by name. None gives nnjax's own rules."""
    if name is None:
        return _OWN
    require_choice("target", name, TARGETS)
    return TARGETS[name]


def to_supported_format(weight: Weight, operator: str, target: Target) -> Weight:
    """Return the weight as is if the target runs it on a float input, else as float32.

    A format that also quantises its input computes something else in float32, so it is refused.
    """
    description = operator, "float32", format_of(weight), scales_of(weight)
    if target.name is None or target.runs(*description):
        return weight
    if isinstance(without_proxy(weight), Hybrid | Ggml):
        target.kernel(*description)
    return as_float32(weight)


def needs_int64_bias(input_type: str, weight: Weight) -> bool:
    """Tell whether a dense layer's accumulator can overflow the int32 it has without a bias.

    Such a layer is exported with an int64 bias of zeros, and is simulated with one.
    """
    return input_type == "int16" and weight.shape[0] * 2**15 * 2**7 >= 2**31


def _litert_on_ruy(
    rule: Rounding, input_type: str, weight: Weight, has_bias: bool
) -> Rounding | None:
    """Return `rule` if LiteRT runs the layer on ruy, and None otherwise.

    XNNPACK declines int16, and int4 units that end within a byte. ruy takes no int64 bias.
    """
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
        ("int8", "int8"): requantize.GEMMLOWP,
        ("int8", "int4"): requantize.GEMMLOWP,
        ("int16", "int8"): requantize.REDUCED_MULTIPLIER,
    },
    floating=("float32",),
    per_tensor_only=("int4",),
    limits=Limits(cast_types=("float32", "int8", "int16", "int32"), on_boards=True),
)

_LITERT = Target(
    "litert",
    operators.LITERT,
    integer=dict.fromkeys(_EIGHT_BIT, requantize.FLOAT32) | {("int16", "int8"): requantize.FLOAT64},
    floating=_LITERT_FLOATS,
    per_tensor_only=("uint8",),
    symmetric_rows=dynamic_range.asymmetric,  # XNNPACK ignores the flag
    special=functools.partial(_litert_on_ruy, requantize.RUY),
    limits=Limits(
        decoded_at_load=("float16", "int8", "int4", "uint8", "sparse", "sparse_16x1", "sparse_1x4")
    ),
)

_LITERT_ARM = dataclasses.replace(
    _LITERT,
    name="litert_arm",
    kernels=operators.LITERT_ARM,
    integer={**_LITERT.integer, ("uint8", "uint8"): requantize.XNNPACK_RNDNU},
    symmetric_rows=dynamic_range.asymmetric_kleidi,
    asymmetric_rows=dynamic_range.asymmetric_kleidi,
    special=functools.partial(_litert_on_ruy, requantize.SINGLE_ROUNDING),
    limits=_LITERT.limits._replace(has_int4_gemv=True),
)

_LITERT_REFERENCE = Target(
    "litert_reference",
    operators.LITERT_REFERENCE,
    integer=dict.fromkeys([*_EIGHT_BIT, ("int16", "int8")], requantize.FLOAT64),
    floating=(*_LITERT_FLOATS, "sparse_16x1"),
    per_tensor_only=("uint8",),
    symmetric_rows=dynamic_range.symmetric_litert,
    asymmetric_rows=dynamic_range.asymmetric_litert,
    limits=_LITERT.limits,
)

_ONERT = Target(
    "onert",
    operators.ONERT,
    integer={("uint8", "uint8"): requantize.GEMMLOWP_F32_PRODUCT},
    floating=("float32", "hybrid_int8", "q4_0", "q8_0", "sparse_16x1", "shuffled_16x1"),
    per_tensor_only=("uint8", "hybrid_int8"),
    symmetric_rows=dynamic_range.symmetric_onert,
    asymmetric_rows=dynamic_range.symmetric_onert,  # it ignores the flag
    half_scales=True,
    limits=Limits(
        max_sparse_blocks=2**16 - 1,
        cast_types=("float32", "uint8", "int32", "int64"),
        single_row_only=("sparse_16x1", "shuffled_16x1"),
        arm_only=("shuffled_16x1",),
        unfusable=dict.fromkeys(["hybrid_int8", "sparse_16x1", "shuffled_16x1"], ("relu_n1_to_1",))
        | dict.fromkeys(["q4_0", "q8_0"], ("bias", "relu", "relu6", "relu_n1_to_1")),
        has_keep_num_dims=False,
        has_grouped_conv=False,
        has_transposed_conv=False,
        moves_int8=False,
        selects_integers=False,
        cast_drops_scale=True,
    ),
)

_ONERT_ARM = dataclasses.replace(
    _ONERT,
    name="onert_arm",
    kernels=operators.ONERT_ARM,
    symmetric_rows=dynamic_range.symmetric_litert,
    asymmetric_rows=dynamic_range.symmetric_litert,
    limits=_ONERT.limits._replace(arm_only=()),
)

TARGETS = {
    str(target): target
    for target in [_TFLM, _LITERT, _LITERT_ARM, _LITERT_REFERENCE, _ONERT, _ONERT_ARM]
}
