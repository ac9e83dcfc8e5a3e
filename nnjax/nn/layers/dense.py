"""The dense layer, and the base class that it shares with the convolutions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from nnjax.errors import NnjaxError, any_batch, require_flag, require_integer
from nnjax.nn.layer import Context, OutputAndState, Params, State, WeightRole, key_for
from nnjax.nn.layers.arguments import in_compute_type
from nnjax.nn.layers.elementwise import Activated
from nnjax.nn.layers.initializers import Initializer, initialize, require_initializer
from nnjax.nn.traits import Traits
from nnjax.ops.dense import dense
from nnjax.ops.fully_connected import is_constant_zero
from nnjax.ops.masks import Masks, first_mask, is_rearranged, leading_masks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(Activated, abstract=True):
    """The base of dense layers and convolutions: a weight, a bias and an activation."""

    use_bias: bool = True
    weight_initializer: Initializer = "xavier_uniform"
    bias_initializer: Initializer = "zeros"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag("use_bias", self.use_bias)
        require_initializer("weight_initializer", self.weight_initializer)
        require_initializer("bias_initializer", self.bias_initializer)

    def weight_roles(self) -> Mapping[str, WeightRole]:
        return {"weight": WeightRole("weight", output_axis=-1), "bias": WeightRole("bias")}

    def _initial(self, key: jax.Array, shape: tuple[int, ...]) -> Params:
        params = {"weight": initialize(self.weight_initializer, key_for(key, "weight"), shape)}
        if self.use_bias:
            params["bias"] = initialize(self.bias_initializer, key_for(key, "bias"), shape[-1:])
        return params

    def _for_inference(self, params: Params) -> Params:
        if self._is_built_in() and is_constant_zero(params.get("bias")):
            return {"weight": params["weight"]}
        return params

    def _traits(self) -> Traits:
        return Traits(is_linear=True, ends_linearly=True, fuses_activation=True, casts_input=True)


@dataclasses.dataclass(frozen=True)
class FullyConnected(Linear):
    """A dense layer: `activation(x @ weight + bias)`.

    It takes (batch, ..., in) to (batch, ..., units). Its `weight` is (in, units).

    Attributes:
        units: The width of the output. That of the input is inferred.
        activation: A name or function that `Activation` takes. The ReLUs, tanh and sigmoid are
            fused into the matmul.
        use_bias: Whether to add a bias.
        weight_initializer: `zeros`, `ones`, `normal`, `orthogonal`, or `lecun`, `xavier` or `he`
            with `_normal` or `_uniform`; or any `jax.nn.initializers` function.
        bias_initializer: The initialiser of the bias, from the same choices.
    """

    units: int

    def __post_init__(self) -> None:
        require_integer("units", self.units)
        super().__post_init__()

    def init(self, key: jax.Array, x: jax.Array) -> tuple[Params, State]:
        if x.ndim < 2 or x.shape[-1] == 0:
            raise NnjaxError(
                f"the input has shape {x.shape}, but FullyConnected needs (batch, ..., features). "
                "Add the missing axis: x[None] for one example, x[..., None] for one feature."
            )
        return self._initial(key, (x.shape[-1], self.units)), {}

    def apply(self, params: Params, state: State, x: jax.Array, *, ctx: Context) -> OutputAndState:
        if ctx.mask is not None and ctx.mask.shape == x.shape:
            raise NnjaxError(
                f"the mask covers the last axis of the input, {any_batch(x.shape)}, which holds "
                "this layer's features. Give sequences the shape (batch, time, features); or, to "
                "take all steps as features, put Flatten first."
            )
        x = in_compute_type(x, ctx)
        return dense(x, params["weight"], params.get("bias"), self._activation, ctx.target), state

    def _masks_after(self, masks: Masks, inputs: tuple[Any, ...], output: Any) -> Masks:
        mask = first_mask(masks)
        sums_over_padding = is_rearranged(mask) and mask.real.shape[-1] > 1
        masks = leading_masks(masks) if sums_over_padding else masks
        return super()._masks_after(masks, inputs, output)

    def _traits(self) -> Traits:
        return super()._traits()._replace(keeps_positions=True, acts_on_last_axis=True)
