"""`Model` as a pytree that `jit` tells from its trained self, but `jax.tree.map` pairs with it.

Training changes a model's task and precision. JAX compares a node's static data with `!=` both in
its caches, which must see that change, and in `jax.tree.map`, which must not. But a cache compares
two finished treedefs, whereas `jax.tree.map` checks each further tree's node before it reads that
node's children. So a structure is compared loosely only while its children are unread. Treedefs
always compare exactly, and if JAX changes that order, `jax.tree.map` raises.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from nnjax.nn.task import FIELDS, Task

_KEYS = jax.tree_util.GetAttrKey("params"), jax.tree_util.GetAttrKey("state")


@dataclasses.dataclass(eq=False)
class _Structure:
    """All of a model but its arrays, by the name of the field."""

    fields: dict[str, Any]
    is_in_treedef: bool = dataclasses.field(default=False, repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Structure):
            return NotImplemented
        one, two = self.fields, other.fields
        if self.is_in_treedef and other.is_in_treedef:
            return one == two
        trained = {"task": None, "precision": None}
        return one | trained == two | trained and _are_compatible(one["task"], two["task"])

    def __hash__(self) -> int:
        return hash((self.fields["network"], self.fields["example"]))


@dataclasses.dataclass(frozen=True)
class _Children(Sequence[Any]):
    """A model's params and state. Reading them marks its structure as part of a treedef."""

    values: tuple[Any, ...]
    structure: _Structure

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        self.structure.is_in_treedef = True
        return self.values[index]


def register_model(kind: Any) -> None:
    """Make `Model` a pytree of its params and state."""
    names = [own.name for own in dataclasses.fields(kind) if own.name not in ("params", "state")]

    def flatten(model: Any) -> tuple[_Children, _Structure]:
        structure = _Structure({name: getattr(model, name) for name in names})
        return _Children((model.params, model.state), structure), structure

    def flatten_with_keys(model: Any) -> tuple[Any, _Structure]:
        children, structure = flatten(model)
        return tuple(zip(_KEYS, children, strict=True)), structure

    def unflatten(structure: _Structure, children: Any) -> Any:
        params, state = children
        return kind(params=params, state=state, **structure.fields)

    jax.tree_util.register_pytree_with_keys(kind, flatten_with_keys, unflatten, flatten)


def _are_compatible(one: Task, other: Task) -> bool:
    """Whether two tasks agree on all that both of them say, such as the order of the classes."""
    pairs = ((getattr(one, name), getattr(other, name)) for name in FIELDS)
    return all(not a or not b or a == b for a, b in pairs)
