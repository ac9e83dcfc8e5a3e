"""What each layer holds in a step, and how many operations the step takes. Nothing is compiled."""

import math
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params

from nnjax.data.dataset import Batch, resized
from nnjax.formats.encoded import is_encoded, is_float
from nnjax.nn.layer import Context, Layer, with_masks
from nnjax.nn.structure import Place, subtree, trace
from nnjax.ops.masks import Masks, input_masks
from nnjax.optim.masters import MasterState
from nnjax.optim.scaling import carried_by, carrier_for
from nnjax.optim.trees import find_state, map_weights
from nnjax.patterns import named_leaves
from nnjax.train.runners import size_of
from nnjax.train.start import Start

_PRODUCTS = ("dot_general", "fully_connected", "convolution", "integer_fully", "integer_sums")


class Account(NamedTuple):
    """One layer's bytes. The last three are for one row of a batch."""

    layer: str
    weights: int
    masters: int
    gradients: int
    optimizer: int
    saved: int
    inputs: int
    outputs: int


def accounts(start: Start, batch: Batch) -> list[Account]:
    state = start.shapes
    parts = named_leaves(jax.eval_shape(start.step.parts.of, state.model.params), is_encoded)
    masters = getattr(find_state(state.opt_state, MasterState), "masters", {})
    # An optimiser's slots are trees like the params, so their names end in those of the weights.
    slots = dict.fromkeys(parts, 0)
    for name, leaf in named_leaves(state.opt_state).items():
        steps = name.split("/")
        within = ("/".join(steps[i:j]) for i in range(len(steps)) for j in (len(steps), -1))
        if own := next((name for name in within if name in slots), None):
            slots[own] += size_of(leaf)
    small, large = (_activations(start, resized(batch, rows)) for rows in (8, 16))
    found = []
    for place, sizes in small.items():
        holds = place.path == place.home
        names = [n for n in parts if holds and f"/{n}".startswith("/".join(("", *place.home, "")))]
        own_masters = size_of(subtree(masters, place.home)) * holds
        found.append(
            Account(
                "/".join(place.path),
                size_of(
                    [subtree(tree, place.home) for tree in (state.model.params, state.model.state)]
                )
                * holds,
                own_masters,
                sum(4 * math.prod(parts[name].shape) for name in names),
                sum(slots[name] for name in names) - own_masters,
                *((b - a) // 8 for a, b in zip(sizes, large[place], strict=True)),
            )
        )
    return found


def _activations(start: Start, batch: Batch) -> dict[Place, tuple[int, int, int]]:
    """The bytes that each layer saves for its backward pass, takes and gives."""
    sizes, step = {}, start.step

    def run(model: Any, batch: Batch, key: jax.Array) -> None:
        ctx = Context(key=key, training=True, precision=step.objective.precision)
        parts, moving = step.parts.of(model.params), list[Any]()

        def visit(place: Place, layer: Layer, inputs: Any, masks: Masks) -> Any:
            leaves, structure = jax.tree.flatten(inputs)
            after = {i: x for i, x in enumerate(leaves) if any(x is y for y in moving)}
            prefix = "/".join(("", *place.home, ""))
            learns = any(f"/{name}".startswith(prefix) for name in step.parts.names)

            def apply(carriers: Any, after: Any) -> Any:
                carried = map_weights(carried_by, parts, carriers)
                params = subtree(step.parts.within(model.params, carried), place.home)
                given = jax.tree.unflatten(
                    structure, [after.get(i, x) for i, x in enumerate(leaves)]
                )
                state = subtree(model.state, place.home)
                return layer.apply(params, state, *given, ctx=with_masks(ctx, masks))[0]

            output, pull = jax.vjp(apply, map_weights(carrier_for, parts), after)
            if learns or after:
                moving.extend(filter(is_float, jax.tree.leaves(output)))
            sizes[place] = size_of(pull) * bool(learns or after), size_of(inputs), size_of(output)
            return output

        trace(step.objective.network, batch.inputs, visit, input_masks(batch.inputs, batch.mask))

    jax.eval_shape(run, start.shapes.model, batch, start.shapes.key)
    return sizes


def operations(function: Any, *shapes: Any) -> int:
    """The multiplications and additions in those of a function's products whose result is used."""
    jaxpr = jax.make_jaxpr(function)(*shapes).jaxpr
    return _count(jaxpr, [True] * len(jaxpr.outvars))[0]


def _count(jaxpr: Any, wanted: list[bool]) -> tuple[int, list[bool]]:
    """The operations behind the `wanted` outputs, and which inputs those need."""

    def variables(atoms: Any, flags: Any) -> set[Any]:
        return {
            a for a, used in zip(atoms, flags, strict=True) if used and not isinstance(a, Literal)
        }

    total, live = 0, variables(jaxpr.outvars, wanted)
    for equation in reversed(jaxpr.eqns):
        used, needed = [v in live for v in equation.outvars], [True] * len(equation.invars)
        if not any(used):
            continue
        inner = list(jaxprs_in_params(equation.params))
        is_loop = equation.primitive.name in ("scan", "while")
        for body in inner:
            is_call = len(inner) == 1 and not is_loop and len(body.invars) == len(needed)
            count, takes = _count(body, used if is_call else [True] * len(body.outvars))
            total += count * (equation.params.get("length", 1) if is_loop else 1)
            needed = takes if is_call else needed
        total += 2 * _products(equation)
        live |= variables(equation.invars, needed)
    return total, [variable in live for variable in jaxpr.invars]


def _products(equation: Any) -> int:
    name = equation.primitive.name
    if not name.startswith(_PRODUCTS):
        return 0
    (x, other, *_), result = (v.aval for v in equation.invars), equation.outvars[0].aval
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return result.size * math.prod(x.shape[axis] for axis in contracted)
    if name in ("convolution_kernel_gradient", "fully_connected_weight_gradients"):
        return result.size * math.prod(other.shape[:-1])
    return result.size * (math.prod(other.shape[:-1]) if name.startswith("conv") else x.shape[-1])
