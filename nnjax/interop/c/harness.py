"""Calling generated models on a board, from a `main` that reads commands and writes replies."""

import dataclasses
import enum
import io
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjax.interop.c import boards
from nnjax.interop.c.export import CModel
from nnjax.interop.c.ir import LEARNING_ERRORS


class Verb(enum.IntEnum):
    """A public function, whose number precedes its arguments. A zero ends a model's commands."""

    RESET = 1
    RUN = 2
    LEARN = 3
    SAVE = 4
    RESTORE = 5


# A verb with its arguments: the inputs, any length and then any labels; or the bytes to restore.
Command = tuple[Any, ...]
Job = tuple[CModel, Sequence[Command]]

_SECONDS = 600

_MAIN = string.Template("""\
#include <string.h>

#include "board.h"

#define MEASURE(call) (board_begin(), status = (call), board_end())

$headers
$functions
int main(void) {
$calls  return 0;
}
""")

# Ones are NaN as floats, so a kernel that reads what nothing has written shows itself. Every other
# example lies in the arena, so that both ways to pass it are used.
_SERVE = string.Template(f"""
static void serve_$number(void) {{
  static ${{name}}_arena_t arena;
  const uint32_t sizes[] = {{sizeof arena, ${{NAME}}_STACK_SIZE}};
  $declarations
  int examples = 0;
  uint8_t verb;
  memset(&arena, 0xFF, sizeof arena);
  while (board_read(&verb, 1) && verb) {{
    int32_t status = 0;
    $places
    if (verb == {Verb.RUN} || verb == {Verb.LEARN}) {{
      $reads
      examples++;
    }}
    if (verb == {Verb.RESET}) {{
      memset(&arena, 0xFF, sizeof arena);
      $reset
      board_write(sizes, sizeof sizes);
    }} else if (verb == {Verb.RUN}) {{
      MEASURE(${{name}}_run(&arena, $inputs, $outputs));
      $writes
    }}$learning
    board_write(&status, sizeof status);
  }}
}}
""")

# Saving goes by pages whose size is no multiple of a word.
_LEARNING = string.Template(f""" else if (verb == {Verb.LEARN}) {{
      $reads
      MEASURE(${{name}}_learn(&arena, $inputs, $labels));
    }} else {{
      enum {{ PAGE = 1021, SAVED = ${{NAME}}_SAVED_SIZE }};
      static uint8_t bytes[3 * SAVED + PAGE];
      if (verb == {Verb.SAVE}) {{
        board_begin();
        for (size_t at = 0; at < SAVED; at += PAGE) {{
          status = ${{name}}_save(&arena, bytes + at, at, PAGE);
        }}
        board_end();
        board_write(bytes, SAVED);
      }} else {{
        uint32_t size = 0;
        if (board_read(&size, sizeof size) && size) board_read(bytes, size);
        MEASURE(${{name}}_restore(&arena, bytes, size));
      }}
    }}""")


class Reply(NamedTuple):
    """The result of a command.

    Attributes:
        error: The name of the error that the function returned, if any.
        value: The outputs of a run, or the saved bytes. For a reset, the sizes of the arena and
            the stated stack, as the compiler sees them.
        measurement: Zeros for a reset, which is not measured.
    """

    error: str | None
    value: Any
    measurement: boards.Measurement


@dataclasses.dataclass(frozen=True)
class ModelCalls:
    """The inputs of consecutive runs, with any lengths last. Each `stream` of runs is reset."""

    model: CModel
    inputs: Sequence[np.ndarray]
    stream: int = 1

    @property
    def count(self) -> int:
        return len(self.inputs[0])

    def first(self, count: int) -> "ModelCalls":
        return dataclasses.replace(self, inputs=[x[:count] for x in self.inputs])

    def commands(self) -> Iterator[Command]:
        for number, example in enumerate(zip(*map(np.asarray, self.inputs), strict=True)):
            if number % self.stream == 0:
                yield (Verb.RESET,)
            yield Verb.RUN, *example


class ModelResults(NamedTuple):
    """Each output and measurement of a model's runs, and two sizes as the compiler sees them."""

    outputs: list[np.ndarray]
    measurements: list[boards.Measurement]
    arena_bytes: int
    stated_stack_bytes: int


def model_files(model: CModel, folder: str = "model/") -> dict[str, str]:
    """A model's two files, in a folder of their own, so that its name can be any."""
    return {f"{folder}source.c": model.source, folder + model.header_name: model.header}


def harness_files(models: Sequence[CModel]) -> dict[str, str]:
    """A program that serves each model in turn. Their names must differ."""
    files: dict[str, str] = {}
    for number, model in enumerate(models):
        files |= model_files(model, f"model_{number}/")
    main = _MAIN.substitute(
        headers="".join(model.header for model in models),
        functions="".join(map(_serve, models, range(len(models)))),
        calls="".join(f"  serve_{number}();\n" for number in range(len(models))),
    )
    return files | {"main.c": main}


def send_commands(firmware: boards.Firmware, jobs: Sequence[Job]) -> boards.BoardRun:
    """Run a firmware that was built from the `harness_files` of these jobs' models."""
    data = b"".join(
        b"".join(_encoded(model, *command) for command in commands) + b"\0"
        for model, commands in jobs
    )
    return firmware.run(data, _SECONDS)


def run_commands(firmware: boards.Firmware, jobs: Sequence[Job]) -> list[list[Reply]]:
    """Send each job's commands, and read their replies."""
    run = send_commands(firmware, jobs)
    output, measurements = io.BytesIO(run.output), iter(run.measurements)

    def read(dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(output.read(np.empty(shape, dtype).nbytes), dtype).reshape(shape)

    def reply(model: CModel, verb: Verb) -> Reply:
        value: Any = None
        if verb is Verb.RESET:
            value = read("uint32", (2,)).tolist()
        elif verb is Verb.RUN:
            value = [read(y.dtype, y.shape) for y in model.outputs]
        elif verb is Verb.SAVE and model.learning:
            value = output.read(model.learning.saved_bytes)
        measured = boards.Measurement(0, 0) if verb is Verb.RESET else next(measurements)
        return Reply([None, *LEARNING_ERRORS][read("int32", ())], value, measured)

    return [[reply(model, verb) for verb, *_ in commands] for model, commands in jobs]


def call_models(firmware: boards.Firmware, jobs: Sequence[ModelCalls]) -> list[ModelResults]:
    """Run each job's model on its inputs, and raise if it refuses one."""
    sent = [(job.model, list(job.commands())) for job in jobs]

    def results(job: Job, replies: Sequence[Reply]) -> ModelResults:
        model, commands = job
        runs = [own for (verb, *_), own in zip(commands, replies, strict=True) if verb is Verb.RUN]
        if error := next((run.error for run in runs if run.error), None):
            raise boards.BoardError(f"{model.name}_run refused an input. {LEARNING_ERRORS[error]}")
        outputs = list(map(np.stack, zip(*(run.value for run in runs), strict=True)))
        return ModelResults(outputs, [run.measurement for run in runs], *replies[0].value)

    return list(map(results, sent, run_commands(firmware, sent)))


def _encoded(model: CModel, verb: Verb, *arguments: Any) -> bytes:
    if verb is Verb.RESTORE:
        return bytes([verb]) + np.uint32(len(arguments[0])).tobytes() + arguments[0]
    labels = model.learning.labels if model.learning and verb is Verb.LEARN else ()
    length = ["int32"] * model.takes_length
    dtypes = [*(x.dtype for x in model.inputs), *length, *(label.dtype for label in labels)]
    return bytes([verb]) + b"".join(x.tobytes() for x in map(np.asarray, arguments, dtypes))


def _serve(model: CModel, number: int) -> str:
    name, length = model.name, ["length"] * model.takes_length
    inputs, outputs = [x.name for x in model.inputs], [y.name for y in model.outputs]
    labels = model.learning.labels if model.learning else ()
    declarations = [
        *(
            f"static {name}_{x}_t {x}_buffer[{name.upper()}_{x.upper()}_SIZE];"
            for x in (*inputs, *outputs, *(label.name for label in labels))
        ),
        *(f"int32_t {x} = 0;" for x in length),
    ]
    places = (
        f"{name}_{x}_t *{x} = examples % 2 ? {name}_{x}(&arena) : {x}_buffer;" for x in inputs
    )
    reads = [
        *(f"board_read({x}, sizeof {x}_buffer);" for x in inputs),
        *(f"board_read(&{x}, sizeof {x});" for x in length),
    ]
    common = {"name": name, "NAME": name.upper(), "inputs": ", ".join([*inputs, *length])}
    learning = _LEARNING.substitute(
        common,
        reads=" ".join(f"board_read({x.name}_buffer, sizeof {x.name}_buffer);" for x in labels),
        labels=", ".join(f"{x.name}_buffer" + "[0]" * (x.size == 1) for x in labels),
    )
    return _SERVE.substitute(
        common,
        number=number,
        declarations="\n  ".join(declarations),
        places="\n    ".join(places),
        reads="\n      ".join(reads),
        reset=f"{name}_reset(&arena);" * model.needs_reset,
        outputs=", ".join(f"{y}_buffer" for y in outputs),
        writes="\n      ".join(f"board_write({y}_buffer, sizeof {y}_buffer);" for y in outputs),
        learning=learning if model.learning else "",
    )
