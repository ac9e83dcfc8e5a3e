"""Calling the functions of models that learn on a board, from a `main` that reads commands."""

import enum
import io
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjax.interop.c import boards
from nnjax.interop.c.export import CModel
from nnjax.interop.c.harness import model_files
from nnjax.interop.c.ir import LEARNING_ERRORS


class Verb(enum.IntEnum):
    """A public function, whose number precedes its arguments. A zero ends a model's calls."""

    RESET = 1
    RUN = 2
    LEARN = 3
    SAVE = 4
    RESTORE = 5


# A verb with its arguments: the inputs, any length and then any labels; or the bytes to restore.
Command = tuple[Any, ...]

# Ones are NaN as floats, so a kernel that reads what nothing has written shows itself. Every other
# call has its inputs in the arena. Saving goes by pages whose size is no multiple of a word.
_SERVE = string.Template(f"""
static void serve_$number(void) {{
  enum {{ PAGE = 1021, SAVED = ${{NAME}}_SAVED_SIZE }};
  static ${{name}}_arena_t arena;
  static uint8_t bytes[3 * SAVED + PAGE];
  $declarations
  uint8_t verb;
  uint32_t size = 0;
  memset(&arena, 0xFF, sizeof arena);
  for (int call = 0; board_read(&verb, 1) && verb; call++) {{
    int32_t status = 0;
    $places
    if (verb == {Verb.RUN} || verb == {Verb.LEARN}) {{ $read_inputs }}
    if (verb == {Verb.LEARN}) {{ $read_labels }}
    if (verb == {Verb.RESTORE} && board_read(&size, sizeof size) && size) board_read(bytes, size);
    board_begin();
    if (verb == {Verb.RESET}) ${{name}}_reset(&arena);
    if (verb == {Verb.RUN}) status = ${{name}}_run(&arena, $inputs, $outputs);
    if (verb == {Verb.LEARN}) status = ${{name}}_learn(&arena, $inputs, $labels);
    if (verb == {Verb.RESTORE}) status = ${{name}}_restore(&arena, bytes, size);
    for (size_t at = 0; verb == {Verb.SAVE} && at < SAVED; at += PAGE) {{
      status = ${{name}}_save(&arena, bytes + at, at, PAGE);
    }}
    board_end();
    board_write(&status, sizeof status);
    if (verb == {Verb.RUN}) {{ $write_outputs }}
    if (verb == {Verb.SAVE}) board_write(bytes, SAVED);
  }}
}}
""")


class Reply(NamedTuple):
    """The result of a command: the name of any error, and any outputs or saved bytes."""

    error: str | None
    value: Any
    measurement: boards.Measurement


def learning_files(models: Sequence[CModel]) -> dict[str, str]:
    """A program that serves each model in turn. Their names must differ."""
    files: dict[str, str] = {}
    for number, model in enumerate(models):
        files |= model_files(model, f"model_{number}/")
    calls = "".join(f"  serve_{number}();\n" for number in range(len(models)))
    main = [
        '#include <string.h>\n\n#include "board.h"\n',
        *(model.header for model in models),
        *map(_serve, models, range(len(models))),
        f"int main(void) {{\n{calls}  return 0;\n}}\n",
    ]
    return files | {"main.c": "\n".join(main)}


def run_commands(
    firmware: boards.Firmware, jobs: Sequence[tuple[CModel, Sequence[Command]]]
) -> list[list[Reply]]:
    """Run a firmware that was built from the `learning_files` of these jobs' models."""
    data = b"".join(
        b"".join(_encoded(model, *command) for command in commands) + b"\0"
        for model, commands in jobs
    )
    run = firmware.run(data, 600)
    output, measurements = io.BytesIO(run.output), iter(run.measurements)

    def read(dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(output.read(np.empty(shape, dtype).nbytes), dtype).reshape(shape)

    def reply(model: CModel, verb: Verb) -> Reply:
        assert model.learning
        error, value = [None, *LEARNING_ERRORS][read("int32", ())], None
        if verb is Verb.RUN:
            value = [read(y.dtype, y.shape) for y in model.outputs]
        saved = output.read(model.learning.saved_bytes) if verb is Verb.SAVE else None
        return Reply(error, saved or value, next(measurements))

    return [[reply(model, verb) for verb, *_ in commands] for model, commands in jobs]


def _encoded(model: CModel, verb: Verb, *arguments: Any) -> bytes:
    assert model.learning
    if verb is Verb.RESTORE:
        return bytes([verb]) + np.uint32(len(arguments[0])).tobytes() + arguments[0]
    dtypes = [
        *(x.dtype for x in model.inputs),
        *["int32"] * model.takes_length,
        *(label.dtype for label in model.learning.labels),
    ]
    arrays = map(np.asarray, arguments, dtypes)
    return bytes([verb]) + b"".join(array.tobytes() for array in arrays)


def _serve(model: CModel, number: int) -> str:
    assert model.learning
    name, labels, length = model.name, model.learning.labels, ["length"] * model.takes_length
    inputs, outputs = [x.name for x in model.inputs], [y.name for y in model.outputs]
    declarations = [
        *(
            f"static {name}_{x}_t own_{x}[{name.upper()}_{x.upper()}_SIZE];"
            for x in (*inputs, *outputs, *(label.name for label in labels))
        ),
        *(f"int32_t {x} = 0;" for x in length),
    ]
    places = (f"{name}_{x}_t *{x} = call % 2 ? {name}_{x}(&arena) : own_{x};" for x in inputs)
    reads = [
        *(f"board_read({x}, sizeof own_{x});" for x in inputs),
        *(f"board_read(&{x}, sizeof {x});" for x in length),
    ]
    return _SERVE.substitute(
        name=name,
        NAME=name.upper(),
        number=number,
        declarations="\n  ".join(declarations),
        places="\n    ".join(places),
        read_inputs=" ".join(reads),
        read_labels=" ".join(f"board_read(own_{x.name}, sizeof own_{x.name});" for x in labels),
        inputs=", ".join([*inputs, *length]),
        labels=", ".join(f"own_{x.name}" + "[0]" * (x.size == 1) for x in labels),
        outputs=", ".join(f"own_{y}" for y in outputs),
        write_outputs=" ".join(f"board_write(own_{y}, sizeof own_{y});" for y in outputs),
    )
