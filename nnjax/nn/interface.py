"""The names of a model's inputs and outputs, and what else it keeps of the file it came from."""

import base64
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax

from nnjax.errors import NnjaxError, listing
from nnjax.nn.containers import Sequential
from nnjax.nn.graph import Graph
from nnjax.nn.inputs import Example
from nnjax.nn.layer import Layer
from nnjax.nn.traversal import unwrap_time

Entries = tuple[tuple[str, bytes], ...]


class Signature(NamedTuple):
    """A file's entry point: its key, and the name and position of each input and output."""

    key: str
    inputs: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[str, int], ...]


@dataclasses.dataclass(frozen=True)
class Interface:
    """What a file's users depend on besides its numbers. Exporting again keeps it.

    Attributes:
        inputs: The name of each input tensor.
        outputs: The name of each output tensor.
        metadata: The entries that other tools wrote.
        attachments: The files that are zipped onto its end, such as a list of labels.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    signature: Signature | None = None
    metadata: Entries = dataclasses.field(default=(), repr=False)
    attachments: Entries = dataclasses.field(default=(), repr=False)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            field: {name: base64.b64encode(data).decode() for name, data in getattr(self, field)}
            for field in ("metadata", "attachments")
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Read what `to_json` gives. Anything else raises one of Python's own errors."""
        inputs, outputs = (tuple(map(str, fields[side])) for side in ("inputs", "outputs"))
        signature = None
        if fields["signature"]:
            key, *sides = fields["signature"]
            starts, ends = (
                tuple((str(name), range(len(names))[at]) for name, at in side)
                for side, names in zip(sides, (inputs, outputs), strict=True)
            )
            signature = Signature(str(key), starts, ends)
        metadata, attachments = (
            tuple((name, base64.b64decode(text)) for name, text in fields[field].items())
            for field in ("metadata", "attachments")
        )
        return cls(inputs, outputs, signature, metadata, attachments)

    def input_keys(self) -> tuple[str, ...]:
        """The name of each input in the signature, or else that of its tensor."""
        named = {at: name for name, at in self.signature.inputs} if self.signature else {}
        return tuple(named.get(at, name) for at, name in enumerate(self.inputs))


def given_input_names(network: Layer) -> tuple[str, ...]:
    """The `input_names` of the graph that a network is or starts with, if there is one."""
    network = unwrap_time(network)
    if isinstance(network, Sequential):
        return given_input_names(network.layers[0])
    return tuple(network.input_names) if isinstance(network, Graph) else ()


def given_output_names(network: Layer) -> tuple[str, ...]:
    """The `outputs` of the graph that a network is or ends with, if it lists them."""
    network = unwrap_time(network)
    if isinstance(network, Sequential):
        return given_output_names(network.layers[-1])
    names = (network.outputs or ()) if isinstance(network, Graph) else ()
    return (names,) if isinstance(names, str) else names


def leaf_names(tree: tuple[Any, ...], given: Sequence[str], stem: str) -> tuple[str, ...]:
    """A name for each leaf of some inputs or outputs: its key in a dict, or else the given one."""
    if len(given) != len(tree):
        given = [f"{stem}_{i}" if i else stem for i in range(len(tree))]
    names = []
    for (first, *rest), _ in jax.tree.flatten_with_path(tree)[0]:
        is_keyed = len(tree) == 1 and isinstance(tree[0], dict)
        keys = (jax.tree_util.keystr((key,), simple=True) for key in rest)
        names.append("_".join([*[given[first.idx]] * (not is_keyed), *keys]).replace("/", "_"))
    return distinct(names)


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """The names, with a number after each that repeats an earlier one."""
    result: list[str] = []
    for name in names:
        numbered = (f"{name}_{n}" for n in range(1, len(names) + 1))
        taken = {*result, *names}
        result.append(next(n for n in numbered if n not in taken) if name in result else name)
    return tuple(result)


def by_position(
    inputs: tuple[Any, ...], names: Sequence[str], example: Example | None = None
) -> tuple[Any, ...]:
    """The inputs in order, if they are one dict by these names. Others stay as they are."""
    if len(inputs) != 1 or not isinstance(named := inputs[0], dict) or not names:
        return inputs
    if example and isinstance(example.symbols()[0], dict) and len(names) == 1:
        return inputs  # its one input is itself a dict
    if named.keys() == set(names):
        return tuple(named[name] for name in names)
    if example is None and len(names) == 1:
        return inputs
    raise NnjaxError(
        f"the inputs are named {listing(named)}, but the model's are {listing(names)}. Give an "
        "array for each of those."
    )
