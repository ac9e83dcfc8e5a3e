"""Calling generated models on a board, from a `main` that reads inputs and writes outputs."""

import dataclasses
import io
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjax.interop.c import boards
from nnjax.interop.c.export import CModel

# The byte before a call's inputs is a sum of these. A zero ends a model's calls.
_CALL, _STARTS_STREAM, _INPUT_IN_ARENA = 1, 2, 4

_MAIN = string.Template("""\
#include <string.h>

#include "board.h"

$headers
$functions
int main(void) { return $calls; }
""")

# Ones are NaN as floats, so a kernel that reads what nothing has written shows itself.
_SERVE = string.Template(f"""
static int serve_$number(void) {{
  static ${{name}}_arena_t arena;
  $declarations
  const uint32_t sizes[] = {{sizeof arena, ${{NAME}}_STACK_SIZE}};
  uint8_t kind;
  int status = 0;
  board_write(sizes, sizeof sizes);
  while (!status && board_read(&kind, 1) && kind) {{
    $places
    if (kind & {_STARTS_STREAM}) {{
      memset(&arena, 0xFF, sizeof arena);
      $reset
    }}
    $reads
    board_begin();
    status = ${{name}}_run(&arena, $arguments);
    board_end();
    $writes
  }}
  if (status) board_print("${{name}}_run refused an input\\n");
  return status;
}}
""")


@dataclasses.dataclass(frozen=True)
class ModelCalls:
    """The inputs of consecutive calls, with any lengths last. Each `stream` of calls is reset."""

    model: CModel
    inputs: Sequence[np.ndarray]
    stream: int = 1

    @property
    def count(self) -> int:
        return len(self.inputs[0])

    def first(self, count: int) -> "ModelCalls":
        return dataclasses.replace(self, inputs=[x[:count] for x in self.inputs])


class ModelResults(NamedTuple):
    """Each output and measurement of a model's calls, and two sizes as the compiler sees them."""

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
        calls=" || ".join(f"serve_{number}()" for number in range(len(models))),
    )
    return files | {"main.c": main}


def call_models(
    firmware: boards.Firmware, jobs: Sequence[ModelCalls], seconds: float = 600
) -> list[ModelResults]:
    """Run a firmware that was built from the `harness_files` of these jobs' models."""
    run = firmware.run(b"".join(map(_encoded, jobs)), seconds)
    output, results, start = io.BytesIO(run.output), [], 0
    for job in jobs:
        sizes = np.frombuffer(output.read(8), np.uint32).tolist()
        record = np.dtype([("", y.dtype, tuple(y.shape)) for y in job.model.outputs])
        rows = np.frombuffer(output.read(job.count * record.itemsize), record)
        # A firmware that measures each layer has several measurements for a call.
        stop = None if job is jobs[-1] else start + job.count
        outputs = [rows[field] for field in record.names or ()]
        results.append(ModelResults(outputs, run.measurements[start:stop], *sizes))
        start += job.count
    return results


def _encoded(job: ModelCalls) -> bytes:
    """Every other call has its inputs in the arena, so that both ways to pass them are used."""
    calls = np.arange(job.count)
    kinds = _CALL + _STARTS_STREAM * (calls % job.stream == 0) + _INPUT_IN_ARENA * (calls % 2)
    dtypes = [x.dtype for x in job.model.inputs] + ["int32"] * job.model.takes_length
    columns = [
        np.ascontiguousarray(x, dtype).reshape(job.count, -1).view(np.uint8)
        for x, dtype in zip([kinds, *job.inputs], ["uint8", *dtypes], strict=False)
    ]
    return np.concatenate(columns, 1).tobytes() + b"\0"


def _serve(model: CModel, number: int) -> str:
    name = model.name
    inputs, outputs = [x.name for x in model.inputs], [y.name for y in model.outputs]
    length = ["length"] * model.takes_length
    declarations = [
        *(
            f"static {name}_{x}_t {x}_buffer[{name.upper()}_{x.upper()}_SIZE];"
            for x in inputs + outputs
        ),
        *(f"int32_t {x} = 0;" for x in length),
    ]
    places = [
        f"{name}_{x}_t *{x} = kind & {_INPUT_IN_ARENA} ? {name}_{x}(&arena) : {x}_buffer;"
        for x in inputs
    ]
    reads = [
        *(f"board_read({x}, sizeof {x}_buffer);" for x in inputs),
        *(f"board_read(&{x}, sizeof {x});" for x in length),
    ]
    return _SERVE.substitute(
        name=name,
        NAME=name.upper(),
        number=number,
        declarations="\n  ".join(declarations),
        places="\n    ".join(places),
        reset=f"{name}_reset(&arena);" * model.needs_reset,
        reads="\n    ".join(reads),
        arguments=", ".join([*inputs, *length, *(f"{y}_buffer" for y in outputs)]),
        writes="\n    ".join(f"board_write({y}_buffer, sizeof {y}_buffer);" for y in outputs),
    )
