"""What a model takes of a board: RAM, flash, multiply-adds and instructions, by layer."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from nnjax.display import DisplayTable, Tabular
from nnjax.errors import listing
from nnjax.formats.encoded import is_encoded, is_float
from nnjax.interop.c import boards
from nnjax.interop.c.export import CModel
from nnjax.interop.c.harness import Verb, harness_files, model_files, send_commands
from nnjax.interop.c.header import STACK_BYTES
from nnjax.interop.tflite.exporter.verification import random_inputs
from nnjax.nn.model import Model
from nnjax.patterns import map_named

_STATEMENT_BYTES, _MATH_FUNCTION_BYTES, _SOFT_FLOAT_BYTES = 9, 1500, 3800
_AFTER_EACH_LAYER = ("-DNNJAX_AFTER_LAYER(i)=(board_end(), board_begin())", "-include", "board.h")


@dataclasses.dataclass(frozen=True, repr=False)
class Footprint(Tabular):
    """The result of `footprint`, in bytes unless a name says otherwise. It prints as a table.

    Attributes:
        layers: For each: `layer`, the `ram` of the arena that is in use while it runs, the `flash`
            of its constants, `multiply_adds`, and `instructions`, which are None without QEMU.
        stack: The bound that the header states.
        outputs: The caller's arrays for the outputs. The inputs can lie in the arena.
        library_ram: The variables of the C library that the model's calls bring with them.
        code: All of the flash but the layers' constants.
        is_linked: Whether `code` comes from the linker, or is an estimate.
        learning_instructions: Those of one step, if the model `learns` and QEMU is installed.
    """

    board: boards.Board
    layers: tuple[dict[str, Any], ...]
    arena: int
    stack: int
    outputs: int
    library_ram: int
    code: int
    is_linked: bool
    learns: bool
    learning_instructions: int | None

    @property
    def ram(self) -> int:
        return self.arena + self.stack + self.outputs + self.library_ram

    @property
    def flash(self) -> int:
        return self.code + self.total("flash")

    def total(self, column: str) -> Any:
        values = [layer[column] for layer in self.layers]
        return None if None in values else sum(values)

    def as_json(self) -> dict[str, Any]:
        sizes = {"ram": self.ram, "arena": self.arena, "stack": self.stack, "flash": self.flash}
        sizes |= {"code": self.code, "constants": self.total("flash")}
        return {
            "board": self.board.name,
            **{f"{name}_bytes": size for name, size in sizes.items()},
            "flash_is_estimated": not self.is_linked,
            "multiply_adds": self.total("multiply_adds"),
            "instructions": self.total("instructions"),
            **({"learning_instructions": self.learning_instructions} if self.learns else {}),
            "layers": [
                {f"{key}_bytes" if key in ("ram", "flash") else key: row[key] for key in row}
                for row in self.layers
            ],
        }

    def excesses(self, ram: int | None, flash: int | None) -> Iterator[str]:
        """A message for each limit that is broken, which names the layers that break it."""
        if ram is not None and self.ram > ram:
            yield f"the model needs {self.ram:,} bytes of RAM, and the limit is {ram:,}. " + (
                self._why_ram_exceeds(ram)
            )
        if flash is not None and self.flash > flash:
            totals = itertools.accumulate(layer["flash"] for layer in self.layers)
            pairs = zip(self.layers, totals, strict=True)
            first = next((own["layer"] for own, n in pairs if self.code + n > flash), None)
            where = "The code alone is larger" if self.code > flash else f"It runs out at {first}"
            largest = sorted(self.layers, key=lambda layer: -layer["flash"])[:3]
            yield (
                f"the model needs {self.flash:,} bytes of flash, and the limit is {flash:,}. "
                f"{where}. The code takes {self.code:,}, and the largest layers are "
                f"{_with_sizes([layer for layer in largest if layer['flash']], 'flash')}."
            )

    def _why_ram_exceeds(self, limit: int) -> str:
        besides = self.ram - self.arena
        others = "the stack, outputs and C library" if self.library_ram else "the stack and outputs"
        if besides >= limit:
            return f"Even without the arena, {others} take {besides:,}."
        needs = sorted(self.layers, key=lambda layer: -layer["ram"])
        if over := [layer for layer in needs if layer["ram"] + besides > limit]:
            cause = f"these layers need too much: {_with_sizes(over, 'ram')}."
            cause += " Each figure includes what learns." * self.learns
        elif self.learns:
            cause = f"a step of learning needs {self.arena:,}. Let fewer weights learn."
        else:  # the arena has gaps
            largest = _with_sizes(needs[:1], "ram")
            cause = f"the arena takes {self.arena:,}. The largest layer is {largest}."
        return f"Beside {besides:,} for {others}, {cause}"

    def _table(self) -> DisplayTable:
        counts = {key: self.total(key) for key in ("flash", "multiply_adds", "instructions")}
        library = f" + C library {self.library_ram:,}" if self.library_ram else ""
        about = "" if self.is_linked else "about "
        notes = [
            f"RAM on {self.board.name}: {self.ram:,} bytes = arena {self.arena:,} + stack "
            f"{self.stack:,} + outputs {self.outputs:,}{library}",
            f"Flash: {about}{self.flash:,} bytes = constants {counts['flash']:,} + code "
            f"{about}{self.code:,}",
        ]
        if self.learns:
            step = self.learning_instructions
            counted = f", which takes {step:,} instructions" if step else ""
            notes.append(f"The arena is also for a step of learning{counted}.")
        if missing := self.board.missing:
            wanted = "instructions" if self.is_linked else "instructions and measuring the code"
            notes.append(boards.missing_tools(missing, f"Counting {wanted}"))
        return DisplayTable(self.layers, 1, {"layer": "all", "ram": self.arena, **counts}, notes)


def footprint(model: CModel, board: str) -> Footprint:
    """Measure a model with whichever of the board's tools are installed, and estimate the rest."""
    chosen = boards.microcontroller_named(board)
    constants = sum(layer.constant_bytes for layer in model.layers)
    sizes, instructions, step = None, None, None
    if chosen.compiler.is_installed:
        sizes = boards.linked_sizes(model_files(model), board, _public_functions(model))
    if not chosen.missing:
        instructions, step = _instructions(model, board)
    layers = tuple(
        {
            "layer": layer.name,
            "ram": layer.arena_bytes,
            "flash": layer.constant_bytes,
            "multiply_adds": layer.multiply_adds,
            "instructions": count,
        }
        for layer, count in itertools.zip_longest(model.layers, instructions or ())
    )
    return Footprint(
        chosen,
        layers,
        arena=model.arena_bytes,
        stack=STACK_BYTES,
        outputs=sum(math.prod(y.shape) * np.dtype(y.dtype).itemsize for y in model.outputs),
        library_ram=sizes.ram if sizes else 0,
        code=sizes.flash - constants if sizes else _estimated_code(model, chosen),
        is_linked=sizes is not None,
        learns=model.learning is not None,
        learning_instructions=step,
    )


def as_if_trained(model: Model) -> Model:
    """The model with noise in each weight that starts as a constant, such as a zero bias.

    Zeros can be left out of flash, and equal arrays are stored once. Training ends both.
    """
    rng = np.random.default_rng(0)

    def varied(name: str, weight: Any) -> Any:
        is_plain = not is_encoded(weight) and is_float(weight) and name not in model.pruned
        if not is_plain or len(np.unique(np.asarray(weight))) > 2:
            return weight
        noise = rng.uniform(0.02, 0.2, weight.shape)
        return jax.device_put((np.asarray(weight, np.float32) + noise).astype(weight.dtype))

    def varied_statistic(name: str, value: Any) -> Any:
        return varied(name, value) if name.endswith(("mean", "variance")) else value

    params = map_named(varied, model.params, is_leaf=is_encoded)
    return dataclasses.replace(model, params=params, state=map_named(varied_statistic, model.state))


def _public_functions(model: CModel) -> list[str]:
    return re.findall(rf"(?m)^\w+ \*?({model.name}_\w+)\(", model.header)


def _instructions(model: CModel, board: str) -> tuple[list[int], int | None]:
    """Each layer's count in one run, on a random input of the greatest length; and a step's."""
    example = [x[0] for x in random_inputs(model.model, 1)]
    commands = [(Verb.RESET,), (Verb.RUN, *example)]
    if model.learning:
        labels = (np.zeros(label.shape) for label in model.learning.labels)
        commands.append((Verb.LEARN, *example, *labels))
    with boards.built(harness_files([model]), board, _AFTER_EACH_LAYER) as firmware:
        measurements = send_commands(firmware, [(model, commands)]).measurements
    counts = [each.instructions for each in measurements]
    step = counts.pop() if model.learning else None
    returning = counts.pop()
    return [*counts[:-1], counts[-1] + returning] if counts else [], step


def _estimated_code(model: CModel, board: boards.Board) -> int:
    """A rule of thumb, from what GCC makes of some typical models."""
    code = re.sub(r"(?s)/\*.*?\*/", "", model.source)
    functions = set(re.findall(r"\b(exp|log|log1p|pow|sin|cos|tanh?|erfc?)f\(", code))
    has_floats = any(tensor.type == "float32" for tensor in model.program.tensors)
    emulation = _SOFT_FLOAT_BYTES if has_floats and not board.has_fpu else 0
    return _STATEMENT_BYTES * code.count(";") + _MATH_FUNCTION_BYTES * len(functions) + emulation


def _with_sizes(layers: Sequence[dict[str, Any]], column: str) -> str:
    return listing((f"{layer['layer']} ({layer[column]:,})" for layer in layers), most=8)
