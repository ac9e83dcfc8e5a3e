"""What each layer holds in a step. Nothing is compiled."""

import math
from typing import Any, NamedTuple

import jax

from nnjax.data.dataset import Batch, resized
from nnjax.data.devices import size_of
from nnjax.formats.encoded import is_encoded, is_float
from nnjax.nn.layer import Context, Layer, with_masks
from nnjax.nn.structure import Place, subtree, trace
from nnjax.ops.masks import Masks, input_masks
from nnjax.optim.masters import MasterState
from nnjax.optim.scaling import carried_by, carrier_for
from nnjax.optim.trees import find_state, map_weights
from nnjax.patterns import named_leaves
from nnjax.train.start import Start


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
