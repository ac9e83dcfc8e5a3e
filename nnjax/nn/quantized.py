"""A layer that computes on integers, as a device does.

Between layers, codes travel as the floats that they stand for. Quantising those again gives the
same codes, so reshaping, masks, graphs and gradients need to know nothing of them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnjax.errors import NnjaxError, require_choice, require_flag
from nnjax.formats.adapted import base_of
from nnjax.formats.affine import Affine
from nnjax.formats.arithmetic.conversions import BY_PLACE
from nnjax.formats.encoded import is_encoded, is_float, uncarried, widened
from nnjax.formats.exact import divide, multiply, round_away, straight_through
from nnjax.formats.registry import encode
from nnjax.formats.targets import Target, find_target
from nnjax.nn import integer_forms
from nnjax.nn.arguments import settle
from nnjax.nn.elementwise import Activation
from nnjax.nn.integer_forms import Form, Operands, form_of
from nnjax.nn.layer import (
    Context,
    Layer,
    Params,
    State,
    all_masks_in,
    mask_of_each,
    masks_after,
    masks_in,
    require_inputs,
)
from nnjax.nn.standardize import Standardize
from nnjax.nn.wrapper import Wrapper
from nnjax.ops import integer
from nnjax.ops.activations import CLAMPS, activate
from nnjax.ops.masks import zero_padding
from nnjax.ops.ranges import first_range, observed
from nnjax.ops.rearranged import real_values

CODE_TYPES = ("int8", "uint8", "int16")
VALUE_TYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")
BIAS_LIMIT = 2.0**31 - 128


@dataclasses.dataclass(frozen=True)
class Quantized(Wrapper):
    """`layer` on integers, with its params. `nnjax.quantize` and `nnjax.load` make these.

    The state has a `scale` and a `zero_point` for each tensor: `input_0` and so on, the `result`,
    and `activated` after an activation that cannot be fused. Gradients are those of the float
    layer, and zero where a value is clipped.

    Attributes:
        layer: The float layer that it stands for.
        dtype: The type of the codes: `int8`, `uint8` or `int16`.
        target: The runtime to round as, unless a call names another.
        ranges: Whether training keeps them `fixed`, or `moving`: widened as the weights move.
        takes_codes: Whether an input of type `dtype` holds codes, and not values.
        value_types: With `takes_codes`, the integer type of each input's raw data, or None. An
            input of that type holds values, such as pixels, even if the type is `dtype`.
        gives_codes: Whether the output is codes.
        pruned: Whether the state marks which weights are `kept`. The others stay zero.
    """

    _: dataclasses.KW_ONLY
    dtype: str = "int8"
    target: str | None = None
    ranges: str = "moving"
    takes_codes: bool = False
    gives_codes: bool = False
    pruned: bool = False
    value_types: tuple[str | None, ...] = ()

    def __post_init__(self) -> None:
        if type(self.layer) is not Standardize and form_of(self.layer) is None:
            raise NnjaxError(f"{self.layer!r} has no integer form. Leave it in floats.")
        require_choice("type of codes", self.dtype, CODE_TYPES)
        require_choice("ranges", self.ranges, ["moving", "fixed"])
        find_target(self.target)
        for name in ("takes_codes", "gives_codes", "pruned"):
            require_flag(name, getattr(self, name))
        if not isinstance(self.value_types, list | tuple):
            raise NnjaxError(f"value_types is {self.value_types!r}. Give a list of integer types.")
        for name in filter(None, self.value_types):
            require_choice("integer type", name, VALUE_TYPES)
        settle(self, value_types=self.value_types)

    def init(self, key: jax.Array, *inputs: jax.Array) -> tuple[Params, State]:
        require_inputs(self.layer, len(inputs))
        params, state = self.layer.init(key, *map(widened, inputs))
        return params, state | self._first_state(params, len(inputs))

    def apply(
        self, params: Params, state: State, *inputs: jax.Array, ctx: Context
    ) -> tuple[jax.Array, State]:
        run = _Run(self, dict(state), find_target(ctx.target or self.target), ctx)
        if isinstance(self.layer, Standardize):
            (x,) = inputs
            x = x if self._holds_codes(x, 0) else self.layer.apply({}, state, x, ctx=ctx)[0]
            return run.enter("result", x, ctx.mask)[1], run.state
        names = self._tensors(len(inputs))
        masks = mask_of_each(inputs, ctx)
        inputs = tuple(x if self._holds_codes(x, i) else widened(x) for i, x in enumerate(inputs))
        codes, values = zip(*map(run.enter, names, inputs, masks), strict=False)
        last, y, value = names[0], codes[0], values[0]
        if "result" in names:
            last = "result"
            y, value = self._operate(run, params, codes, values)
        if "activated" in names:
            quants = run.quant(last), run.quant("activated")
            real = real_values(value, masks_after(self.layer, all_masks_in(ctx), inputs, value))
            y = integer_forms.activate(y, self._unfused, *quants, run.target, real)
            value = run.leave("activated", y, activate(value, self._unfused, real))
        return y if self.gives_codes else value, run.state

    @property
    def _unfused(self) -> str:
        """The activation that is an operator of its own, or `none`."""
        activation = getattr(self.layer, "activation", None) or "none"
        fuses = activation in CLAMPS and not isinstance(self.layer, Activation)
        return "none" if fuses else activation

    def _tensors(self, inputs: int) -> list[str]:
        """The names of its tensors, in the order in which they come about."""
        if isinstance(self.layer, Standardize):
            return ["result"]
        is_activated = self._unfused != "none"
        has_result = not (is_activated and isinstance(self.layer, Activation))
        return (
            [f"input_{i}" for i in range(inputs)]
            + ["result"] * has_result
            + ["activated"] * is_activated
        )

    def _form(self, inputs: int) -> Form:
        if (form := form_of(self.layer, inputs)) is None:
            raise NnjaxError(
                f"on integers, {self.layer.type_name} takes two inputs. Chain several."
            )
        return form

    def _first_state(self, params: Params, inputs: int) -> State:
        state: State = {name: first_range(self.dtype) for name in self._tensors(inputs)}
        if fixed := self._fixed_output:
            state["activated"] |= {
                "scale": jnp.float32(fixed[0]),
                "zero_point": jnp.int32(fixed[1]),
            }
        if "bias" in params:
            # float32 cannot hold every int32, so a file's bias may need this on top.
            state["bias_remainder"] = jnp.zeros(params["bias"].shape, jnp.int32)
        if self.pruned:
            state["kept"] = jnp.packbits(jnp.ones(params["weight"].shape, bool))
        return state

    @property
    def _fixed_output(self) -> tuple[float, int] | None:
        return find_target(self.target).fixed_output(self._unfused, self.dtype)

    def _value_type(self, position: int) -> str | None:
        return dict(enumerate(self.value_types)).get(position)

    def _holds_codes(self, x: jax.Array, position: int) -> bool:
        """Whether an input holds quantised values, and not real ones."""
        raw = self._value_type(position)
        if not self.takes_codes or is_float(x) or raw in (self.dtype, x.dtype.name):
            return False
        if x.dtype != self.dtype:
            raise NnjaxError(
                f"the input is {x.dtype}, which could hold raw or quantised values. Give raw "
                f"values as {raw or 'floats'}, or quantised ones as {self.dtype}."
            )
        return True

    def _integer_weights(self, params: Params, state: State) -> tuple[Any, jax.Array | None]:
        """The weight as codes, and the bias in steps of the input's scale times the weight's."""
        if "weight" not in params:
            return None, None
        weight = lax.stop_gradient(uncarried(base_of(params["weight"])))
        if not is_encoded(weight):
            weight = encode(weight, "uint8" if self.dtype == "uint8" else "int8")
        if "bias" not in params or not hasattr(weight, "scale"):
            return weight, None
        scales = state["input_0"]["scale"], weight.scale
        return weight, _in_steps(params["bias"], *scales, state["bias_remainder"])

    def _operate(
        self, run: "_Run", params: Params, codes: Sequence[jax.Array], values: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        core = self.layer if self._unfused == "none" else self.layer._without_activation()[0]
        in_floats = dataclasses.replace(run.ctx, target=None)
        smooth = widened(core.apply(params, {}, *values, ctx=in_floats)[0])
        quants = [run.quant(f"input_{i}") for i in range(len(codes))]
        fused = getattr(core, "activation", None) or "none"
        weights = self._integer_weights(params, run.state)
        operands = Operands(
            codes, quants, run.quant("result"), run.target, fused, *weights, run.ctx
        )
        y = self._form(len(codes)).compute(core, operands)
        return y, run.leave("result", y, smooth)

    def _for_loss(self) -> Layer:
        return dataclasses.replace(self, gives_codes=False)

    def _without_activation(self) -> tuple[Layer, str | None]:
        layer, activation = self.layer._without_activation()
        if isinstance(layer, Activation):
            return dataclasses.replace(layer, name=self._given_name()), activation
        return dataclasses.replace(self, layer=layer), activation


def least_scale(weight: Affine, bias: jax.Array, input_scale: jax.Array) -> jax.Array:
    """The weight's smallest scales at which the bias takes no more than half of int32's range."""
    least = jnp.abs(widened(bias)) / (input_scale * 2**30)
    return least.max(keepdims=True) if weight.per_tensor else least


@jax.jit
def _in_steps(
    bias: jax.Array, input_scale: jax.Array, weight_scale: jax.Array, remainder: jax.Array
) -> jax.Array:
    step = multiply(input_scale[None], weight_scale)
    steps = round_away(divide(lax.stop_gradient(widened(bias)), step))
    return jnp.clip(steps, -BIAS_LIMIT, BIAS_LIMIT).astype(jnp.int32) + remainder


@dataclasses.dataclass
class _Run:
    """One call: values come onto their grids and leave them, and training notes their extremes."""

    layer: Quantized
    state: State
    target: Target
    ctx: Context

    def quant(self, tensor: str) -> tuple[jax.Array, jax.Array]:
        return self.state[tensor]["scale"], self.state[tensor]["zero_point"]

    def enter(self, tensor: str, x: jax.Array, mask: Any) -> tuple[jax.Array, jax.Array]:
        """An input's quantised and dequantised values. Integers are quantised already."""
        if not is_float(x):
            x = integer.dequantize(x, self.quant(tensor), self.target)
        x = zero_padding(widened(x), mask)
        # Between integer layers a device takes no such step, so it need not have one.
        has_own = self.target.runs("quantize", self.layer.dtype)
        target = self.target if has_own else find_target(None)
        # Rounding in vectors depends on the place in a tensor that holds all time steps.
        by_place = target.kernel("quantize", self.layer.dtype).rule in BY_PLACE
        times = self.ctx.time_axes if by_place else ()
        whole = lax.stop_gradient(x)
        for time in reversed(times):
            whole = lax.all_gather(whole, time, axis=1)
        codes = integer.quantize(whole, self.quant(tensor), self.layer.dtype, target)
        codes = codes[:, *map(lax.axis_index, times)]
        return codes, self._values(tensor, codes, x, mask)

    def leave(self, tensor: str, codes: jax.Array, smooth: jax.Array) -> jax.Array:
        return self._values(tensor, codes, smooth, self.layer._output_masks(masks_in(self.ctx)))

    def _values(self, tensor: str, codes: jax.Array, smooth: jax.Array, mask: Any) -> jax.Array:
        if self.ctx.training and self.layer.ranges == "moving":
            real = smooth
            for flags in (mask, self.ctx.rows):
                real = zero_padding(real, flags)
            self.state[tensor] = observed(self.state[tensor], real, self.ctx.time_axes)
        scale, zero_point = self.quant(tensor)
        ends, zero = jnp.iinfo(codes.dtype), zero_point.astype(scale.dtype)
        inside = (smooth > (ends.min - 1 - zero) * scale) & (smooth < (ends.max + 1 - zero) * scale)
        values = integer.dequantize(codes, (scale, zero_point), self.target)
        return straight_through(values, jnp.where(inside, smooth, 0))
