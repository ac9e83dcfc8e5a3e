import errno
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from nnjax import NnjaxError
from nnjax.data import mapped
from nnjax.data.media import cache, pictures
from tests.data.media.files import RANDOM, draw, read

pytestmark = pytest.mark.usefixtures("own_folder_and_cache")


@pytest.fixture
def decoded(monkeypatch):
    """The paths that have been decoded, in a folder of two pictures."""
    draw("d/0.bmp", RANDOM[0])
    draw("d/1.bmp", RANDOM[1])
    paths, decode = [], pictures._pixels
    monkeypatch.setattr(pictures, "_pixels", lambda p, **own: paths.append(p) or decode(p, **own))
    return paths


def test_files_are_decoded_again_only_if_they_or_the_cache_change(decoded):
    read(), read(shape=(6, 4, 3))
    assert len(decoded) == 2
    assert {path.stat().st_mode & 0o77 for path in Path("cache").rglob("*")} == {0}
    before = Path("d/1.bmp").stat()
    draw("d/1.bmp", RANDOM[2])
    os.utime("d/1.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(read().inputs[0], RANDOM[[0, 2]])
    for entry in Path("cache").rglob("*.decoded"):
        entry.write_bytes(b"\xff" + entry.read_bytes()[1:])
    np.testing.assert_array_equal(read().inputs[0], RANDOM[[0, 2]])
    # The first value belongs to 0.bmp, which every entry has lost.
    assert [path.name for path in decoded[2:]] == ["1.bmp", "0.bmp"]


def test_a_new_set_decodes_only_its_new_files(decoded):
    draw("e/3.bmp", RANDOM[3])
    read(), read("e")
    draw("d/0a.bmp", RANDOM[2])
    np.testing.assert_array_equal(read(["e", "d"]).inputs[0], RANDOM[[3, 0, 2, 1]])
    np.testing.assert_array_equal(read("d/1.bmp").inputs[0], RANDOM[[1]])
    assert [path.name for path in decoded] == ["0.bmp", "1.bmp", "3.bmp", "0a.bmp"]


@pytest.mark.parametrize("kept", [0, 5, -1, -8, -36])
def test_an_entry_that_was_cut_short_is_replaced(decoded, kept):
    read()
    for entry in Path("cache").rglob("*.decoded"):
        entry.write_bytes(entry.read_bytes()[:kept])
    np.testing.assert_array_equal(read().inputs[0], RANDOM[:2])
    assert len(decoded) == 4


def test_the_cache_is_bounded_and_a_run_outlives_its_entry(decoded, monkeypatch):
    monkeypatch.setattr(mapped, "LOADED_BYTES", 0)
    monkeypatch.setattr(cache, "MAX_BYTES", 400)
    (first,) = read().inputs
    Path("cache/decoded/killed.partial").touch()
    os.utime("cache/decoded/killed.partial", (0, 0))
    for side in (7, 8, 100):
        read(shape=(side, side))
    assert not Path("cache/decoded/killed.partial").exists()
    assert sum(path.stat().st_size for path in Path("cache/decoded").iterdir()) <= 400 + 20
    np.testing.assert_array_equal(first[:], RANDOM[:2])


def test_a_full_disk_or_no_cache_only_costs_time(decoded, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "mkstemp", full)
    np.testing.assert_array_equal(read().inputs[0], RANDOM[:2])
    monkeypatch.setenv("NNJAX_CACHE", "off")
    np.testing.assert_array_equal(read().inputs[0], RANDOM[:2])
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    monkeypatch.setattr(mapped, "LOADED_BYTES", 0)
    with pytest.raises(NnjaxError, match=r"nowhere to keep .*No space left"):
        read()


def test_threads_keep_the_order_of_the_files(monkeypatch):
    monkeypatch.setattr(cache, "_MIN_BYTES_FOR_THREADS", 0)
    for i in range(70):
        draw(f"d/{i}.png", RANDOM[i % 12])
    np.testing.assert_array_equal(read().inputs[0], RANDOM[np.arange(70) % 12])
