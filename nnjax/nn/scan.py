"""`Scan`, the loop over time that a recurrent layer expands into."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnjax import host
from nnjax.errors import NnjaxError, any_batch, listing, require_flag, require_integer
from nnjax.formats.encoded import as_float32
from nnjax.nn.adapters import as_layer
from nnjax.nn.containers import Container, as_inputs, without_empty
from nnjax.nn.layer import Call, Context, Layer, Params, State, mask_of_each, renamed, run_layer
from nnjax.nn.time_distributed import TimeDistributed
from nnjax.ops.masks import Masks, expand_mask, first_mask, leading_masks, zero_padding
from nnjax.ops.recurrent import sharded_like_batch

Arrays = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Scan(Container):
    """Run a network on one time step after another: from (x, *state) to (y, *state).

    Time is axis 1 of x and y. The state is zeros unless it is given. A padded step leaves the state
    as it is, and gives zeros. `quantize` and `load` make these, and a file holds one as a loop.

    To whatever walks a network, it is three members without a loop: `StepInputs`, the step under
    `TimeDistributed`, and `StepOutputs`. So each layer of the step shows its values at all steps.

    Attributes:
        step: Takes one step of x and the state to one step of y and the next state.
        units: The width of each part of the state.
        reverse: Whether it runs from the last step to the first.
    """

    step: Layer
    units: tuple[int, ...]
    reverse: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "step", as_layer(self.step))
        if not isinstance(self.units, list | tuple) or not self.units:
            raise NnjaxError(f"units is {self.units!r}. Give a list with the width of each state.")
        for width in self.units:
            require_integer("each of units", width)
        object.__setattr__(self, "units", tuple(self.units))
        require_flag("reverse", self.reverse)

    def init(self, key: jax.Array, x: jax.Array, *start: jax.Array) -> tuple[Params, State]:
        self._require_fit(x, start)
        shapes = x.shape[2:], *((units,) for units in self.units)
        params, state = self.step.init(key, *(host.full((len(x), *own), 0) for own in shapes))
        return without_empty({"step": params}), without_empty({"step": state})

    def _run_members(
        self, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
    ) -> tuple[Any, State, Masks]:
        y, _, last, own = self._loop(params.get("step", {}), state.get("step", {}), inputs, ctx)
        masks = StepOutputs(self.reverse, len(last))._output_masks(mask_of_each(inputs, ctx)[0])
        return (y, *last), without_empty({"step": own}), masks

    def _loop(
        self, params: Params, state: State, inputs: tuple[Any, ...], ctx: Context
    ) -> tuple[jax.Array, Arrays, Arrays, State]:
        """All steps' outputs, the state before each, the last state, and the layers' own state."""
        (x, *start), mask = inputs, mask_of_each(inputs, ctx)[0]
        self._require_fit(x, start)
        if mask is not None and mask.ndim != 2:
            raise NnjaxError(f"the mask has shape {mask.shape}. Give one of shape (batch, time).")
        start = start or [jnp.zeros((len(x), units)) for units in self.units]
        plain = dataclasses.replace(ctx, mask=None, input_masks=None, sample_weights=None)

        def step(carry: tuple[Arrays, State], at: Any) -> Any:
            (old, own), (x, real, key) = carry, at
            rows = ctx.rows if real is None else real if ctx.rows is None else real & ctx.rows
            inner = dataclasses.replace(plain, key=key, rows=rows)
            (y, *new), changed, _ = run_layer(self.step, params, own or state, (x, *old), inner)
            new = list(map(as_float32, new))
            if real is not None:
                new = [jnp.where(real[:, None], *pair) for pair in zip(new, old, strict=True)]
            return (tuple(new), own and changed), (zero_padding(y, real), old)

        first = tuple(sharded_like_batch(as_float32(part), x) for part in start)
        keys = None if ctx.key is None else jax.random.split(ctx.key, x.shape[1])
        steps = *_swap_time_and_batch((zero_padding(x, mask), mask)), keys
        carry = first, state if ctx.training else {}
        (last, own), each = lax.scan(step, carry, steps, reverse=self.reverse)
        y, before = _swap_time_and_batch(each)
        return y, before, last, own or state

    def _require_fit(self, x: jax.Array, start: Any) -> None:
        wanted = [(len(x), units) for units in self.units]
        if x.ndim < 3 or (start and [part.shape for part in start] != wanted):
            raise NnjaxError(
                f"the inputs have shapes {listing(any_batch(a.shape) for a in (x, *start))}. Give "
                f"(batch, time, features), and then nothing, or {listing(map(any_batch, wanted))}."
            )

    def _chain(self) -> Mapping[str, Layer]:
        return {
            "inputs": StepInputs(self),
            "step": TimeDistributed(self.step),
            "outputs": StepOutputs(self.reverse, len(self.units)),
        }

    def _owner(self, member: str) -> str:
        return "step" if member == "inputs" else member

    def _flow(self, inputs: Any, masks: Masks, call: Call) -> tuple[Any, Masks]:
        values, mask = call("inputs", inputs, masks)
        for name in ("step", "outputs"):
            # A single value, which is then no array, stands for all parts.
            each = values if type(values) is tuple else (values,) * (1 + len(self.units))
            values, masks = call(name, as_inputs(None) if values is None else each, mask)
        return values, masks

    def _with_members(self, members: Mapping[str, Layer]) -> Layer:
        step = members["step"]
        assert isinstance(step, TimeDistributed)
        return dataclasses.replace(self, step=renamed(step.layer, None))

    def _for_inference(self, params: Params) -> Params:
        return {"step": self.step._for_inference(params.get("step", {}))}


@dataclasses.dataclass(frozen=True)
class StepInputs(Layer, abstract=True):
    """The inputs of all steps of a `Scan`: x, and the state before each. It shares its weights."""

    scan: Scan

    def apply(self, params: Params, state: State, *inputs: Any, ctx: Context) -> tuple[Any, State]:
        x = inputs[0]
        if ctx._only_shapes:
            return (x, *(jnp.zeros((*x.shape[:2], units)) for units in self.scan.units)), state
        return (x, *self.scan._loop(params, state, inputs, ctx)[1]), state

    def _output_masks(self, masks: Masks) -> Masks:
        return first_mask(leading_masks(masks))


@dataclasses.dataclass(frozen=True)
class StepOutputs(Layer, abstract=True):
    """The outputs of a `Scan` from those of all its steps: y, and the last real step's state."""

    reverse: bool
    states: int

    def apply(
        self, params: Params, state: State, y: jax.Array, *after: jax.Array, ctx: Context
    ) -> tuple[Any, State]:
        real = jnp.ones(y.shape[:2], bool) if ctx.mask is None else ctx.mask
        is_last = real & (lax.cumsum(real.astype(jnp.int32), 1, reverse=not self.reverse) == 1)
        last = (jnp.where(expand_mask(is_last, part), part, 0).sum(1) for part in after)
        return (zero_padding(y, ctx.mask), *last), state

    def _output_masks(self, masks: Masks) -> Masks:
        mask = first_mask(masks)
        return None if mask is None else (mask, *[None] * self.states)


def _swap_time_and_batch(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.swapaxes(0, 1), arrays)
