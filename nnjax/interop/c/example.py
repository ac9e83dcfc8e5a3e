"""A small firmware project around a generated model: a `main`, start-up code and a Makefile."""

import math
import re
import shlex
import string
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nnjax.errors import NnjaxError, listing
from nnjax.filesystem import holds_data, was_written_for, write_with_receipt
from nnjax.interop.c import boards
from nnjax.interop.c.export import CModel
from nnjax.interop.c.harness import ModelCalls

_PURPOSE = "example firmware"
_MOST_PRINTED = 16  # values of each output

_MAIN = string.Template("""\
/* Runs the model once, on one example. `make run` builds this and starts it. */
#include "board/board.h"
#include "$header"

static ${name}_arena_t arena;
$arrays

int main(void) {
$reset  board_begin();
  const int status = ${name}_run(&arena, $arguments);
  const board_measurement_t measured = board_end();
  if (status != 0) return status;

$printing
  if (measured.instructions) {
    board_print("instructions: ");
    board_print_number((int64_t)measured.instructions);
    board_print("\\n");
  }
  return 0;
}
""")

_PRINT_CLASS = string.Template("""\
  int best = 0;
  for (int i = 1; i < ${NAME}_CLASS_COUNT; i++) {
    if (output[i] > output[best]) best = i;
  }
  board_print("class: ");
  board_print(${name}_class_names[best]);
  board_print("\\n");
""")

_PRINT_VALUES = string.Template("""\
  board_print("$output:");
  for (int i = 0; i < $count; i++) {
    board_print(" ");
    board_print_$kind($output[i]);
  }
  board_print("$more\\n");
""")

_MAKEFILE = string.Template("""\
# Example firmware for $board. `make` builds it, and `make run` also starts it.
.PHONY: firmware.elf run

firmware.elf:
\t$compile

run: firmware.elf
\t$run
""")


def require_usable_name(path: Path) -> None:
    if path.stem.lower() == "main":
        raise NnjaxError(
            "the example firmware has a main.c of its own. Give the model another name."
        )
    if path.suffix != ".c" or re.search(r'["\\]', path.stem) or not path.stem.isprintable():
        raise NnjaxError("a main.c cannot include a file of this name. Choose one such as model.c.")


def example_files(calls: ModelCalls, source: str, board: str) -> dict[str, str]:
    """The project's files, without the model's own two. It makes the first of these calls."""
    chosen = boards.board_named(board)
    support = {f"board/{name}": text for name, text in chosen.support_files().items()}
    sources = ["main.c", f"./{source}", *(name for name in support if name.endswith(".c"))]
    makefile = _MAKEFILE.substitute(
        board=board,
        compile=_recipe(chosen.compile_command(sources, ["-Wall", "-Lboard"])),
        run=_recipe(chosen.run_command()),
    )
    return support | {
        "main.c": _main(calls.model, [x[0] for x in calls.inputs]),
        "Makefile": makefile,
    }


def write_example(folder: Path, files: Mapping[str, str]) -> None:
    """Write the project. A file that the user has written or edited is always kept."""
    paths = {name: folder / name for name in files}
    kept = [
        n for n, path in paths.items() if holds_data(path) and not was_written_for(_PURPOSE, path)
    ]
    for name in files.keys() - kept:
        write_with_receipt(paths[name], files[name].encode(), _PURPOSE)
    if kept:
        warnings.warn(
            f"{folder}: kept your own {listing(kept)}. To get the example's, move yours away.",
            stacklevel=2,
        )


def _main(model: CModel, given: Sequence[np.ndarray]) -> str:
    name, upper = model.name, model.name.upper()
    inputs, outputs = [x.name for x in model.inputs], [y.name for y in model.outputs]
    arrays = [
        f"static const {name}_{x}_t {x}[{upper}_{x.upper()}_SIZE] = {{\n{_literals(values)}}};"
        for x, values in zip(inputs, given, strict=False)
    ]
    arrays += [f"static {name}_{y}_t {y}[{upper}_{y.upper()}_SIZE];" for y in outputs]
    length = [f"{given[-1].item()} /* the length */"] if model.takes_length else []
    sizes = [math.prod(y.shape) for y in model.outputs]
    printing = [
        _PRINT_VALUES.substitute(
            output=y,
            count=_MOST_PRINTED if size > _MOST_PRINTED else f"{upper}_{y.upper()}_SIZE",
            kind="float" if own.dtype == "float32" else "number",
            more=" ..." * (size > _MOST_PRINTED),
        )
        for y, own, size in zip(outputs, model.outputs, sizes, strict=True)
    ]
    if sizes == [len(model.model.task.classes)]:
        printing.append(_PRINT_CLASS.substitute(name=name, NAME=upper))
    return _MAIN.substitute(
        name=name,
        header=model.header_name,
        arrays="\n".join(arrays),
        reset=f"  {name}_reset(&arena);\n" * model.needs_reset,
        arguments=", ".join([*inputs, *length, *outputs]),
        printing="".join(printing),
    )


def _literals(values: np.ndarray) -> str:
    """The padding of a sequence may be NaN, which has no literal."""
    suffix = "f" if values.dtype.kind == "f" else ""
    text = ", ".join(f"{value!s}{suffix}" for value in np.nan_to_num(values).ravel())
    return textwrap.fill(
        text, 98, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
    )


def _recipe(command: Sequence[str]) -> str:
    """A command for the shell, over several lines, with nothing left for make to expand."""
    lines = [""]
    for word in map(shlex.quote, command):
        if len(lines[-1]) + len(word) > 84:
            lines.append(" ")
        lines[-1] += f" {word}"
    return " \\\n\t".join(lines).lstrip().replace("$", "$$")
