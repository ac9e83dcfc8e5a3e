import mmap

import numpy as np
import pytest

from nnjax import NnjaxError
from nnjax.data import mapped
from nnjax.data.media import decoded


@pytest.mark.parametrize("bytes_for_a_read", [0, 2**14], ids=["read", "mapped"])
def test_rows_overlap_cross_maps_and_notice_a_cut(bytes_for_a_read, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "LOADED_BYTES", 0)
    monkeypatch.setattr(decoded, "_MAP_BYTES", mmap.ALLOCATIONGRANULARITY)
    monkeypatch.setattr(decoded, "_BYTES_FOR_A_READ", bytes_for_a_read)
    values = np.arange(mmap.ALLOCATIONGRANULARITY, dtype=np.float32)
    starts = np.random.default_rng(0).permutation(len(values) - 5)
    with (tmp_path / "entry").open("w+b") as file:
        record = b"key", *decoded.write_values(file, [values], np.float32)
        decoded.write_records(file, np.array([record], decoded.RECORD))
        rows = decoded.Decoded(file, np.float32).rows((2, 3), starts)
        np.testing.assert_array_equal(rows[:], starts[:, None, None] + values[:6].reshape(2, 3))
        file.truncate(values.nbytes - 1)
    with pytest.raises(NnjaxError, match="cut short"):
        rows[:]
