"""Marks that skip a test where a board's compiler or emulator is not installed. In CI it fails."""

import os

import pytest

from nnjax.interop.c.boards import BOARDS, missing_tools


def needs(board):
    missing = BOARDS[board].missing
    is_skipped = bool(missing) and not os.environ.get("CI")
    return pytest.mark.skipif(is_skipped, reason=missing_tools(missing, "this test"))


EVERY_BOARD = [pytest.param(name, marks=needs(name)) for name in BOARDS]
EMULATED = EVERY_BOARD[1:]
