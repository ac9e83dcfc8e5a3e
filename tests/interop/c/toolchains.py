"""Marks that skip a test where a board's compiler or emulator is not installed."""

import pytest

from nnjax.interop.c.boards import BOARDS


def needs(board):
    tools = BOARDS[board].compiler, BOARDS[board].emulator
    missing = [tool.command[0] for tool in tools if tool and not tool.is_installed]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


EVERY_BOARD = [pytest.param(name, marks=needs(name)) for name in BOARDS]
EMULATED = EVERY_BOARD[1:]
