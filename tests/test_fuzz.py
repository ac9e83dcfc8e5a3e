"""The first cases of each fuzzer, and that the harness notices what it is there for."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")

FAULTY = """
from nnjax import NnjaxError
from tests.fuzz import harness

def greedy():
    try:
        bytearray(2**31)
    except MemoryError:
        raise NnjaxError("too large") from None

def endless():
    while True:
        pass

def refusing():
    raise NnjaxError("no")

harness.MOST_SECONDS = 1
for case in [greedy, endless, lambda: {}[0], refusing, dict]:
    print(*harness.fuzz(lambda rng: case(), [0], seconds=600))
"""


def python(*arguments):
    """In a process of its own, since the caps hold for a whole one."""
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.mark.slow
def test_only_nnjaxs_own_errors_come_out():
    readers = ["config", "ini", "model", "data"]
    rows = list(map(json.loads, python("-m", "tests.fuzz", *readers, "--cases", "25")))
    assert [row["reader"] for row in rows] == readers
    assert all(row["read"] and row["refused"] and not row["faults"] for row in rows)


@pytest.mark.slow
def test_memory_time_and_foreign_errors_are_faults():
    assert python("-c", FAULTY) == ["faults", "faults", "faults", "refused", "read"]
