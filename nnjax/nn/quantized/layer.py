"""The `Quantized` layer, which computes on integers exactly as a runtime does.

Between layers, values travel dequantised, as float32. Quantising them again gives the same
integers, so reshaping, masks, graphs and gradients need no integer versions.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnjax import host
from nnjax.errors import NnjaxError, require_choice, require_flag
from nnjax.formats.adapted import base_of
from nnjax.formats.affine import Affine
from nnjax.formats.encoded import as_float32, is_encoded, is_float, without_proxy
from nnjax.formats.exact import divide, multiply, round_away, straight_through
from nnjax.formats.registry import encode
from nnjax.nn.layer import (
    ADDED_LATER,
    Context,
    Layer,
    OutputAndState,
    Params,
    State,
    Wrapper,
    all_masks_in,
    mask_of_each,
    masks_after,
    masks_in,
    real_values_in,
    require_inputs,
    split_activation,
    traits,
)
from nnjax.nn.layers.arguments import set_fields
from nnjax.nn.layers.arithmetic import Subtract
from nnjax.nn.layers.elementwise import Activation, Power
from nnjax.nn.layers.standardize import Standardize
from nnjax.nn.quantized import operators
from nnjax.nn.quantized.operands import Operands
from nnjax.nn.quantized.operators import IntegerOperator, integer_operator
from nnjax.nn.quantized.ranges import initial_range, observe
from nnjax.nn.traits import Traits
from nnjax.nn.traversal import Place, map_layers
from nnjax.ops import fake_quant, integer
from nnjax.ops.activations import CLAMPS, activate
from nnjax.ops.dense import is_adapted
from nnjax.ops.encoding import decode
from nnjax.ops.fake_quant import Rounded
from nnjax.ops.integer.linear import has_exact_float_sums, requantization
from nnjax.ops.integer.validation import validate_quant
from nnjax.ops.masks import covers, real_values, zero_padding
from nnjax.targets.arithmetic.conversions import POSITION_DEPENDENT
from nnjax.targets.quant_params import QuantParams
from nnjax.targets.runtimes import Target, find_target

QUANTIZED_DTYPES = ("int8", "uint8", "int16")
RAW_DTYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")
BIAS_LIMIT = 2.0**31 - 128

# A tensor in both forms: quantised, and dequantised.
Both = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Quantized(Wrapper):
    """A layer that computes on integers. `nnjax.quantize` and `nnjax.load` make these.

    The state has a `scale` and a `zero_point` for each tensor: `input_0` and so on, the `result`,
    and `activated` after an activation that cannot be fused. Gradients are those of the float
    layer, and zero where a value is clipped.

    Attributes:
        layer: The float layer that it stands for.
        dtype: The type of the quantised values: `int8`, `uint8` or `int16`.
        target: The runtime to round as, unless a call names another.
        ranges: Whether training keeps them `fixed`, or `moving`: widened as the weights move.
        takes_codes: Whether an input of type `dtype` holds quantised values, and not real ones.
        value_types: With `takes_codes`, the integer type of each input's raw data, or None. An
            input of that type holds real values, such as pixels, even if the type is `dtype`.
        gives_codes: Whether the output is quantised, and not float32.
        pruned: Whether the state marks which weights are `kept`. The others stay zero.
        source_dtypes: For each input, None, or the type in which it arrives if it must be
            requantised first. The state then has its former scale as `source_0` and so on.
    """

    _: dataclasses.KW_ONLY
    dtype: str = "int8"
    target: str | None = None
    ranges: str = "moving"
    takes_codes: bool = False
    gives_codes: bool = False
    pruned: bool = False
    value_types: tuple[str | None, ...] = ()
    source_dtypes: tuple[str | None, ...] = dataclasses.field(
        default=(), metadata={ADDED_LATER: True}
    )

    def __post_init__(self) -> None:
        if type(self.layer) is not Standardize and integer_operator(self.layer) is None:
            raise NnjaxError(f"{self.layer!r} has no integer form. Leave it in floats.")
        require_choice("quantised type", self.dtype, QUANTIZED_DTYPES)
        require_choice("ranges", self.ranges, ["moving", "fixed"])
        find_target(self.target)
        for name in ("takes_codes", "gives_codes", "pruned"):
            require_flag(name, getattr(self, name))
        for field, known in [("value_types", RAW_DTYPES), ("source_dtypes", QUANTIZED_DTYPES)]:
            if not isinstance(names := getattr(self, field), list | tuple):
                raise NnjaxError(f"{field} is {names!r}. Give a list of integer types.")
            for name in filter(None, names):
                require_choice("integer type", name, known)
            set_fields(self, **{field: names})

    def init(self, key: jax.Array, *inputs: jax.Array) -> tuple[Params, State]:
        require_inputs(self.layer, len(inputs))
        params, state = self.layer.init(key, *map(as_float32, inputs))
        return params, state | self.initial_state(params, len(inputs))

    def apply(
        self, params: Params, state: State, *inputs: jax.Array, ctx: Context
    ) -> OutputAndState:
        call = _QuantizedCall(self, dict(state), find_target(ctx.target or self.target), ctx)
        if isinstance(self.layer, Standardize):
            (x,) = inputs
            x = x if self._is_quantized(x, 0) else self.layer.apply({}, state, x, ctx=ctx)[0]
            return call.quantize_input("result", x, ctx.mask)[1], call.state
        if ctx._only_shapes:
            y, _ = self.layer.apply(params, {}, *map(as_float32, inputs), ctx=ctx)
            return y.astype(self.dtype if self.gives_codes else jnp.float32), state
        if not self.quantizes_inputs:
            y, value = call.look_up(params, inputs)
            return y if self.gives_codes else value, call.state
        names = self.tensor_names(len(inputs))
        masks = mask_of_each(inputs, ctx)
        inputs = tuple(
            call.arrive(
                i, call.with_real_zeros(i, x, real) if self._is_quantized(x, i) else as_float32(x)
            )
            for i, (x, real) in enumerate(zip(inputs, real_values_in(inputs, ctx), strict=True))
        )
        last = "result" if "result" in names else names[0]
        if call.can_share_sums(params):
            y, value = call.operate_linear(params, inputs[0], masks[0])
        else:
            quantized, values = zip(*map(call.quantize_input, names, inputs, masks), strict=False)
            y, value = quantized[0], values[0]
            if "result" in names:
                y, value = call.operate(params, quantized, values)
        if "activated" in names:
            real = real_values(value, masks_after(self.layer, all_masks_in(ctx), inputs, value))
            y, value = call.activate(last, y, value, real)
        return y if self.gives_codes else value, call.state

    @property
    def quantizes_inputs(self) -> bool:
        """Whether its inputs have scales. Otherwise its only tensor is the `result`."""
        return not (isinstance(self.layer, Standardize) or traits(self.layer).takes_indices)

    @property
    def unfused_activation(self) -> str:
        """The activation that is an operator of its own, or `none`."""
        activation = getattr(self.layer, "activation", None) or "none"
        fuses = activation in CLAMPS and not isinstance(self.layer, Activation)
        fuses |= (type(self.layer), activation, self.dtype) == (Subtract, "square", "int8")
        return "none" if fuses else activation

    @property
    def core(self) -> Layer:
        """The layer without its `unfused_activation`: what the first operator computes."""
        return self.layer if self.unfused_activation == "none" else split_activation(self.layer)[0]

    def quant(self, state: State, tensor: str) -> QuantParams:
        """The quantisation parameters of one of `tensor_names`, or of an `arrival`."""
        own = state[tensor]
        return QuantParams(self.dtype_of(tensor), own["scale"], own["zero_point"])

    def arrival(self, position: int) -> str:
        """The name of the tensor in which an input arrives."""
        if f"source_{position}" in self._sources:
            return f"source_{position}"
        return self.tensor_names(position + 1)[position]

    def dtype_of(self, tensor: str) -> str:
        return self._sources.get(tensor, self.dtype)

    @property
    def _sources(self) -> dict[str, str]:
        return {f"source_{i}": dtype for i, dtype in enumerate(self.source_dtypes) if dtype}

    def tensor_names(self, inputs: int) -> list[str]:
        """The names of its tensors in the state: the inputs first, and the output last."""
        if not self.quantizes_inputs:
            return ["result"]
        is_activated = self.unfused_activation != "none"
        has_result = not (is_activated and isinstance(self.layer, Activation))
        computed = ["result"] * has_result + ["activated"] * is_activated
        return [f"input_{i}" for i in range(inputs)] + computed

    def operator(self, inputs: int) -> IntegerOperator:
        """The integer operator that computes the layer's `core`."""
        if (form := integer_operator(self.core, inputs)) is None:
            raise NnjaxError(
                f"{self.layer.type_name} has no integer operator for {inputs} inputs. Use "
                "nnjax.quantize, which expands it into layers that have one."
            )
        return form

    def initial_state(self, params: Params, inputs: int) -> State:
        names = [*self.tensor_names(inputs), *self._sources]
        state: State = {name: initial_range(self.dtype_of(name)) for name in names}
        if fixed := self.fixed_output:
            scale, zero_point = host.full((), fixed[0]), host.full((), fixed[1], jnp.int32)
            state["activated"].update(scale=scale, zero_point=zero_point)
        if "bias" in params:
            # float32 cannot hold every int32, so a file's bias may need this on top.
            state["bias_remainder"] = host.full(params["bias"].shape, 0, jnp.int32)
        if self.pruned:
            state["kept"] = kept_bits(host.full(params["weight"].shape, 1))
        return state

    @property
    def fixed_output(self) -> tuple[float, int] | None:
        """The scale and zero point that the activation imposes on its output, if it does."""
        return find_target(self.target).fixed_output(self.unfused_activation, self.dtype)

    def raw_dtype(self, position: int) -> str | None:
        """The integer type in which an input holds real values, if it has one."""
        return dict(enumerate(self.value_types)).get(position)

    def _is_quantized(self, x: jax.Array, position: int) -> bool:
        """Whether an input holds quantised values, and not real ones."""
        raw, dtype = self.raw_dtype(position), self.dtype_of(self.arrival(position))
        if not self.takes_codes or is_float(x) or raw in (dtype, x.dtype.name):
            return False
        if x.dtype != dtype:
            raise NnjaxError(
                f"the input is {x.dtype}, which could hold raw or quantised values. Give raw "
                f"values as {raw or 'floats'}, or quantised ones as {dtype}."
            )
        return True

    def integer_weights(self, params: Params, state: State) -> tuple[Any, jax.Array | None]:
        """The quantised weight, and the int32 bias at the input's scale times the weight's."""
        if "weight" not in params:
            return None, None
        weight = lax.stop_gradient(without_proxy(base_of(params["weight"])))
        if not is_encoded(weight):
            weight = encode(weight, "uint8" if self.dtype == "uint8" else "int8")
        if "bias" not in params or not hasattr(weight, "scale"):
            return weight, None
        scales = state["input_0"]["scale"], weight.scale
        bias = lax.stop_gradient(as_float32(params["bias"]))
        return weight, _quantize_bias(bias, *scales, state["bias_remainder"])

    def _traits(self) -> Traits:
        own = traits(self.layer)
        return Traits(
            acts_on_last_axis=own.acts_on_last_axis,
            takes_indices=own.takes_indices,
            is_random=own.is_random,
            mixes_examples=self.ranges == "moving",
        )

    def _without_activation(self) -> tuple[Layer, str | None]:
        layer, activation = self.layer._without_activation()
        if isinstance(layer, Activation):
            return dataclasses.replace(layer, name=self._given_name()), activation
        return dataclasses.replace(self, layer=layer), activation


def with_float_ends(network: Layer) -> Layer:
    """The network, taking and giving real values in place of quantised ones."""

    def in_floats(_: Place, layer: Layer) -> Layer:
        if isinstance(layer, Quantized):
            return dataclasses.replace(layer, takes_codes=False, gives_codes=False)
        return layer

    return map_layers(network, in_floats)


def with_float_outputs(network: Layer) -> Layer:
    """The network with dequantised outputs, which a loss can differentiate."""

    def dequantized(_: Place, layer: Layer) -> Layer:
        if isinstance(layer, Quantized):
            return dataclasses.replace(layer, gives_codes=False)
        return layer

    return map_layers(network, dequantized)


@host.numpy_if_small
def kept_bits(weight: jax.Array) -> jax.Array:
    """The `kept` entry of a pruned layer's state: a bit for each weight, set unless it is zero."""
    return host.namespace(weight).packbits(weight != 0)


@host.numpy_if_small
def min_weight_scale(weight: Affine, bias: jax.Array, input_scale: jax.Array) -> jax.Array:
    """The smallest weight scales at which the bias takes at most half of int32's range."""
    # XLA would multiply by the reciprocal anyway. Written so, NumPy gives the same bits.
    least = abs(bias.astype(jnp.float32)) * (1 / (input_scale * 2**30))
    return least.max(keepdims=True) if weight.per_tensor else least


@host.numpy_if_small
@jax.jit
def _quantize_bias(
    bias: jax.Array, input_scale: jax.Array, weight_scale: jax.Array, remainder: jax.Array
) -> jax.Array:
    step = multiply(input_scale[None], weight_scale)
    steps = round_away(divide(bias, step)).clip(-BIAS_LIMIT, BIAS_LIMIT)
    # XLA converts NaN to 0, but NumPy's result is undefined.
    return host.namespace(steps).nan_to_num(steps).astype(jnp.int32) + remainder


@dataclasses.dataclass
class _QuantizedCall:
    """One call of a `Quantized` layer. In training, it records each tensor's extremes in `state`.

    A `proxy` is the float value that stands in for a quantised one in the gradient.
    """

    layer: Quantized
    state: State
    target: Target
    ctx: Context

    def quant(self, tensor: str) -> QuantParams:
        return self.layer.quant(self.state, tensor)

    @functools.cached_property
    def quantizing_target(self) -> Target:
        """Between quantised layers a runtime does not quantise, so it may lack the operator."""
        has_own = self.target.runs("quantize", self.layer.dtype)
        return self.target if has_own else find_target(None)

    @functools.cached_property
    def quantize_rule(self) -> Any:
        return self.quantizing_target.kernel("quantize", self.layer.dtype).rule

    @functools.cached_property
    def is_fused(self) -> bool:
        """Whether to use `ops/fake_quant.py`: for 8-bit training, if no rule is positional."""
        dtype = self.layer.dtype
        return (
            self.ctx.training
            and dtype != "int16"
            and self.quantize_rule not in POSITION_DEPENDENT
            and self.target.kernel("dequantize", dtype).rule not in POSITION_DEPENDENT
        )

    def can_share_sums(self, params: Params) -> bool:
        """Whether `operate_linear` applies, in place of `quantize_input` and `operate`."""
        weight = without_proxy(base_of(params["weight"])) if "weight" in params else None
        has_units_last = isinstance(weight, Affine) and weight.output_axis == len(weight.shape) - 1
        return has_units_last and self.is_fused

    def with_real_zeros(self, position: int, x: jax.Array, real: Any) -> jax.Array:
        """Quantised values with their zero point in the padding, where a reshape has put 0."""
        zero = jnp.asarray(self.quant(self.layer.arrival(position)).zero_point, x.dtype)
        return x if real is None else jnp.where(real, x, zero)

    def arrive(self, position: int, x: jax.Array) -> jax.Array:
        """An input, requantised as the target does if it arrives with another scale or type."""
        arrival, tensor = self.layer.arrival(position), f"input_{position}"
        if arrival == tensor:
            return x
        source, quant, own = self.quant(arrival), self.quant(tensor), find_target(None)
        x = x if is_float(x) else integer.dequantize(x, source, own)
        if not self.target.runs("requantize", source.dtype, quant.dtype):
            return x  # it converts through floats
        q = integer.requantize(integer.quantize(x, source, own), source, quant, self.target)
        rounded = Rounded.of(integer.dequantize(q, quant, own), x, quant, None)
        # What is clipped stays as it is, so that training sees the extremes and stops its gradient.
        return jnp.where(rounded.passes, straight_through(rounded.values, x), x)

    def quantize_input(
        self, tensor: str, x: jax.Array, mask: Any, is_centered: bool = False
    ) -> Both:
        """An input's quantised and dequantised values. Integers are quantised already."""
        if not is_float(x):
            quant = dataclasses.replace(self.quant(tensor), dtype=x.dtype.name)
            x = integer.dequantize(x, quant, self.target)
        x = zero_padding(as_float32(x), mask)
        if self.is_fused:
            quant, axes = validate_quant("quant", self.quant(tensor)), _row_axes(x, mask)
            q, rounded = fake_quant.quantize(x, quant, self.quantize_rule, axes, is_centered)
            return q, self._observed(tensor, rounded, x, mask)
        # Vector kernels round by a value's position in the tensor, which holds all time steps.
        times = self.ctx.time_axes if self.quantize_rule in POSITION_DEPENDENT else ()
        whole = lax.stop_gradient(x)
        for time in reversed(times):
            whole = lax.all_gather(whole, time, axis=1)
        quantized = integer.quantize(whole, self.quant(tensor), self.quantizing_target)
        quantized = quantized[:, *map(lax.axis_index, times)]
        return quantized, self._dequantize(tensor, quantized, x, mask)

    def operate(self, params: Params, quantized: Sequence[Any], values: Sequence[Any]) -> Both:
        """Run the layer's `core` on its inputs, which are given in both forms."""
        core, in_floats = self.layer.core, dataclasses.replace(self.ctx, target=None)
        if isinstance(core, Power) and core.exponent < 0:
            # Rounding can give zero, where the infinite slope must not reach the gradients.
            values = [jnp.where(x == 0, jnp.inf, x) for x in values]
        proxy = as_float32(core.apply(params, {}, *values, ctx=in_floats)[0])
        quants = [self.quant(f"input_{i}") for i in range(len(quantized))]
        result, fused = self.quant("result"), getattr(core, "activation", None) or "none"
        weights = self.layer.integer_weights(params, self.state)
        operands = Operands(
            quantized, quants, result, self.target, fused, *weights, self.ctx, params
        )
        y = self.layer.operator(len(quantized)).compute(core, operands)
        return y, self._dequantize("result", y, proxy, self._output_mask)

    def look_up(self, params: Params, indices: Sequence[jax.Array]) -> Both:
        """Run a layer that takes indices, which stay as they are."""
        core, result = self.layer.core, self.quant("result")
        proxy = as_float32(core.apply(params, {}, *indices, ctx=self.ctx)[0])
        weight = lax.stop_gradient(without_proxy(params["weight"])) if params else None
        operands = Operands(indices, [], result, self.target, weight=weight, ctx=self.ctx)
        y = self.layer.operator(len(indices)).compute(core, operands)
        return y, self._dequantize("result", y, proxy, self._output_mask)

    def operate_linear(self, params: Params, x: jax.Array, mask: Any) -> Both:
        """Run a dense layer or convolution, with one set of sums for the integers and the floats.

        The float layer serves only for its backward pass, so XLA drops its forward pass.
        """
        core, operator = self.layer.core, self.layer.operator(1)
        (linear, fused), result = split_activation(core), self.quant("result")
        weight, bias = self.layer.integer_weights(params, self.state)
        slides = operator.name != "fully_connected"
        q, value = self.quantize_input("input_0", x, mask, slides and has_exact_float_sums(weight))
        # With an encoded weight, a float convolution would save its patches for the backward pass.
        if slides and not is_adapted(params["weight"]):
            params = params | {"weight": decode(params["weight"])}
        in_floats = dataclasses.replace(self.ctx, target=None)
        proxy = as_float32(linear.apply(params, {}, value, ctx=in_floats)[0])

        fused, quants = fused or "none", (self.quant("input_0"), result)
        how = requantization(operator.name, weight, bias, fused, *quants, self.target)
        assert operator.sums is not None
        sums, mask = operator.sums(core, q, weight, how.quant, self.ctx.mask), self._output_mask
        rounded = fake_quant.requantize(sums, how, params.get("bias"), fused, _row_axes(sums, mask))
        y = integer.quantize(rounded.values, result, find_target(None))
        return y, self._observed("result", rounded, proxy, mask)

    def activate(self, tensor: str, x: jax.Array, value: jax.Array, real: Any) -> Both:
        """Apply the `unfused_activation` to a tensor, which is given in both forms."""
        activation, quant = self.layer.unfused_activation, self.quant(tensor)
        y = operators.activate(x, activation, quant, self.quant("activated"), self.target, real)
        if activation in ("sqrt", "rsqrt", "log"):
            # Rounding can give zero, where the infinite slope must not reach the gradients.
            real = value > 0 if real is None else real & (value > 0)
        proxy = activate(value, activation, real)
        return y, self._dequantize("activated", y, proxy, self._output_mask)

    @property
    def _observes(self) -> bool:
        return self.ctx.training and self.layer.ranges == "moving"

    @functools.cached_property
    def _output_mask(self) -> Any:
        return self.layer._output_masks(masks_in(self.ctx))

    def _dequantize(self, tensor: str, y: jax.Array, proxy: jax.Array, mask: Any) -> jax.Array:
        quant, axes = self.quant(tensor), _row_axes(proxy, mask) if self._observes else None
        values = integer.dequantize(y, quant, self.target)
        return self._observed(tensor, Rounded.of(values, proxy, quant, axes), proxy, mask)

    def _observed(self, tensor: str, rounded: Rounded, proxy: jax.Array, mask: Any) -> jax.Array:
        """The rounded values with the gradient of `proxy`. Training records their extremes."""
        if self._observes:
            mask = mask if _is_masked(mask, proxy) else None
            extremes = zero_padding(zero_padding(rounded.extremes, mask), self.ctx.rows)
            self.state[tensor] = observe(self.state[tensor], extremes, self.ctx.time_axes)
        return rounded.with_gradient_of(proxy)


def _is_masked(mask: Any, x: jax.Array) -> bool:
    return mask is not None and covers(mask, x)


def _row_axes(x: jax.Array, mask: Any) -> int:
    """How many of the last axes of `x` have no padding along them."""
    return x.ndim - (mask.ndim if _is_masked(mask, x) else 1)
