"""Checking that a model's params and state have the names under which its layers look for them."""

import functools
from typing import Any

import jax

from nnjax.errors import NnjaxError, listing, located, unknown
from nnjax.nn.layer import Layer, Params, State


def require_weight_names(network: Layer, example: Any, params: Params, state: State) -> None:
    """A weight under another name would be ignored, and a missing bias taken for zeros."""
    if (expected := _initial_shapes(network, example)) is not None:
        _require_names("params", params, expected[0])
        _require_names("state", state, expected[1])


@functools.lru_cache(maxsize=64)
def _initial_shapes(network: Layer, example: Any) -> tuple[Params, State] | None:
    try:
        return jax.eval_shape(lambda: network.init(jax.random.key(0), *example.zeros()))
    except jax.errors.JAXTypeError:  # a user's `init` that needs concrete values
        return None


def _require_names(path: str, found: Any, expected: Any) -> None:
    if not isinstance(expected, dict):
        return
    if not isinstance(found, dict):
        raise NnjaxError(
            f"{path} is a {type(found).__name__}. Give a dict with the keys {listing(expected)}."
        )
    for name, value in found.items():
        if name not in expected and jax.tree.leaves(value):
            with located(path):
                raise unknown("name", name, map(str, expected))
    for name, wanted in expected.items():
        if name in found:
            _require_names(f"{path}/{name}", found[name], wanted)
        elif jax.tree.leaves(wanted):
            raise NnjaxError(
                f"{path} lacks {name!r}. Keep the entries that you do not replace, as in "
                "old | {name: value}."
            )
