"""Names for the leaves of a pytree, and the glob patterns that select them.

A leaf's name is its path joined by slashes, such as `encoder/hidden/weight`. A pattern matches
whole components of that path, anywhere in it, and may hold `*`, `?` and `[...]`.
"""

import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import jax

from nnjax.errors import NnjaxError, listing

PyTree = Any
KeyPath = tuple[str, ...]
IsLeaf = Callable[[Any], bool] | None
T = TypeVar("T")

# The name of a weight in the network that a recurrent layer or cell expands into.
_IN_A_STEP = re.compile(
    r"(?P<step>(?P<layer>(?:[^/]+/)*?)(?:(?:forward|(?P<reverse>reverse))/step/)?)"
    r"(?P<kind>recurrent_|candidate_)?weight/(?P<role>weight|bias)"
)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, Any]:
    """The leaves of a tree by name, in the tree's order."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def map_named(
    fn: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    """Map over a tree as `jax.tree.map` does, with each leaf's name as the first argument."""
    return jax.tree.map_with_path(
        lambda path, *leaves: fn(_name(path), *leaves), tree, *rest, is_leaf=is_leaf
    )


def subtree(tree: PyTree, path: KeyPath) -> Any:
    """The part of a tree of dicts at `path`, or an empty dict if there is none."""
    return functools.reduce(lambda node, name: node.get(name, {}), path, tree)


def with_subtree(tree: PyTree, path: KeyPath, value: Any) -> PyTree:
    """A copy of `tree` with `value` at `path`. An empty dict there leaves no entry."""
    if not path:
        return value
    inner = with_subtree(tree.get(path[0], {}), path[1:], value)
    return {k: v for k, v in (tree | {path[0]: inner}).items() if not (type(v) is dict and not v)}


def float_names(names: Collection[str]) -> dict[str, str]:
    """For each name, the one that it had before `quantize` expanded the recurrent layers.

    >>> list(float_names(["cell/weight/bias", "cell/recurrent_weight/weight"]).values())
    ['cell/bias', 'cell/recurrent_weight']
    """

    def before(name: str) -> str:
        found = _IN_A_STEP.fullmatch(name)
        if not found or f"{found['step']}recurrent_weight/weight" not in names:
            return name
        side, kind = "reverse/" * bool(found["reverse"]), "recurrent_" * bool(found["kind"])
        return found["layer"] + side + kind + found["role"]

    return {name: before(name) for name in names}


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The names that `pattern` selects. Selecting none is an error.

    It is tried on their `float_names` first, so it selects the same weights after quantising.

    >>> matching("head", ["body/weight", "head/weight", "head/bias"])
    ['head/weight', 'head/bias']
    """

    def selects(name: str) -> bool:
        return fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*")

    found = [name for name, before in float_names(names).items() if selects(before)]
    found = found or list(filter(selects, names))
    if not found:
        raise NnjaxError(
            f"the pattern {pattern!r} matches nothing. It can select from: {listing(names)}."
        )
    return found


def assign(setting: T | Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """Give each name its value from one value for all, or from a table of patterns.

    Where patterns overlap, the one that selects fewer names wins; between equals, the later.

    >>> assign({"b": 1, "*": 2}, ["a", "b"])
    {'a': 2, 'b': 1}
    """
    if not isinstance(setting, Mapping):
        return dict.fromkeys(names, setting)
    selections = [(matching(pattern, names), value) for pattern, value in setting.items()]
    widest_first = sorted(selections, key=lambda selection: -len(selection[0]))
    return {name: value for selected, value in widest_first for name in selected}
