"""`Model` as a pytree whose structure is the same before and after training."""

import dataclasses
from typing import Any

import jax

from nnjax.formats.encoded import FLOAT_TYPES
from nnjax.nn.task import FIELDS, Task

_KEYS = jax.tree_util.GetAttrKey("params"), jax.tree_util.GetAttrKey("state")


@dataclasses.dataclass(frozen=True, eq=False)
class _Structure:
    """All of a model but its arrays.

    `jax.tree.map` needs two models' structures to be equal, and training changes the task and the
    precision. But `jit` reuses a trace for equal structures, so those two may differ only where a
    model cannot get another's class names, or compute in another's type.

    Attributes:
        fields: The other fields by name, which must be equal.
        shows_precision: Whether the weights' types imply the precision, so that `jit` sees it.
    """

    fields: dict[str, Any]
    task: Task
    precision: str
    shows_precision: bool = dataclasses.field(repr=False)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Structure)
            and (self.precision == other.precision or self.shows_precision & other.shows_precision)
            and _are_compatible(self.task, other.task)
            and self.fields == other.fields
        )

    def __hash__(self) -> int:
        return hash(tuple(self.fields.values()))


def register_model(kind: Any) -> None:
    """Make `Model` a pytree of its params and state."""
    special = ("params", "state", "task", "precision")
    names = [field.name for field in dataclasses.fields(kind) if field.name not in special]

    def flatten(model: Any) -> tuple[Any, _Structure]:
        fields = {name: getattr(model, name) for name in names}
        shows = _narrowest_float(model.params) == model.precision
        return (model.params, model.state), _Structure(fields, model.task, model.precision, shows)

    def flatten_with_keys(model: Any) -> tuple[Any, _Structure]:
        children, structure = flatten(model)
        return tuple(zip(_KEYS, children, strict=True)), structure

    def unflatten(own: _Structure, children: Any) -> Any:
        params, state = children
        return kind(
            params=params, state=state, task=own.task, precision=own.precision, **own.fields
        )

    jax.tree_util.register_pytree_with_keys(kind, flatten_with_keys, unflatten, flatten)


def _narrowest_float(params: Any) -> str:
    dtypes = {getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(params)}
    return next(
        (name for name in ("float16", "bfloat16") if FLOAT_TYPES[name] in dtypes), "float32"
    )


def _are_compatible(one: Task, other: Task) -> bool:
    """Whether two tasks agree on all that both of them say."""
    pairs = ((getattr(one, name), getattr(other, name)) for name in FIELDS)
    return one is other or all(not a or not b or a == b for a, b in pairs)
