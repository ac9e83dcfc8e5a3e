"""Exporting to C from start to end: check the options, generate the text and verify it."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from nnjax.errors import NnjaxError, listing
from nnjax.interop.c import boards, verification
from nnjax.interop.c.export import CModel, to_c
from nnjax.nn.model import Model, require_model, targets_of
from nnjax.targets.runtimes import find_target


class ExportedC(NamedTuple):
    generated: CModel
    verified: verification.Verified | None


def check_options(target: str | None, verify: Any, board: str | None) -> str | None:
    """The board to verify on, if any, once it is known to have its tools."""
    find_target(target)
    if target not in (None, "tflm"):
        raise NnjaxError("plain C gives the numbers of the target tflm. Leave the target out.")
    if board is None and (verify is False or verify is None):
        return None
    chosen = boards.board_named("host" if board is None else board)
    chosen.require_tools()
    return chosen.name


def export_c(
    model: Model,
    path: Path,
    *,
    target: str | None = None,
    io: str | None = None,
    verify: Any = False,
    board: str | None = None,
    **learning: Any,
) -> ExportedC:
    """Generate a .c file and its header. Nothing is written to `path`.

    `verify` is a flag, or the inputs to verify on. Naming a `board` verifies too. `learning` is
    the other options of `to_c`.
    """
    require_model(model)
    board = check_options(target, verify, board)
    if target is None and (others := set(targets_of(model.network)) - {"tflm"}):
        warnings.warn(
            f"the model was quantised for {listing(sorted(others))}, and plain C rounds as tflm "
            "does: it gives model(x, target='tflm'). Name that target to accept this.",
            stacklevel=4,
        )
    generated = to_c(model, path.stem, io=io, **learning)
    data = None if isinstance(verify, bool) else verify
    return ExportedC(generated, verification.verify(generated, board, data) if board else None)
