import os

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.data import mapped
from nnjax.data.dataset import Dataset, refuse_where
from nnjax.data.feed import arrays as array_feed
from nnjax.data.mapped import Mapped, as_examples
from nnjax.data.sources.arrays import read_array
from nnjax.errors import NnjaxError, located
from tests.support import assert_close, assert_identical, blobs, fit, normal, two_layers


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Maps an array from a file. Every map counts as large, and loading one whole fails."""
    monkeypatch.setattr(mapped, "LOADED_BYTES", 0)
    monkeypatch.setattr(mapped, "CHUNK_BYTES", 100)
    monkeypatch.setattr(array_feed, "BLOCK_BYTES", 400)
    monkeypatch.setattr(Mapped, "__array__", lambda *_, **__: pytest.fail("all was loaded"))

    def store(array, mode="r"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode=mode)

    return store


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "u1", "<i8"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "view", [np.s_[:], np.s_[5:], np.s_[::3], np.s_[::-1], np.s_[:, 1:3], np.s_[:, 2, 1]]
)
def test_rows_are_those_of_the_array(stored, dtype, order, view):
    array = np.arange(240).reshape(30, 4, 2).astype(dtype, order=order)
    found, expected = as_examples(stored(array)[view]), as_examples(array[view])
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for rows in (np.s_[:], np.s_[3:7], np.s_[8:99], np.s_[4:4], np.array([[9, 0], [9, 4]])):
        assert_identical(found[rows], expected[rows])


def test_what_the_map_shows_counts_and_not_what_the_file_holds(stored):
    changed, replaced = stored(normal(40, 2), "c"), stored(normal(40, 2))
    changed[3] = 7
    os.replace(stored(np.zeros((40, 2), np.float32)).filename, replaced.filename)  # noqa: PTH105
    assert as_examples(changed)[3:4].tolist() == [[7, 7]]
    assert_identical(as_examples(replaced)[:], normal(40, 2))


def test_a_late_integer_beyond_int32_does_not_wrap(stored):
    assert as_examples(stored(np.append(np.arange(99), 2**40)))[99:].tolist() == [2**40]


def test_a_file_cut_short_in_use_is_named(stored):
    array = stored(normal(40, 2))
    rows = as_examples(array)
    os.truncate(array.filename, 200)
    with pytest.raises(NnjaxError, match=r"0\.npy: it has become shorter"):
        rows[np.array([39])]


def test_a_run_is_that_on_arrays_in_memory_and_resumes_from_it(stored, tmp_path):
    x, y = blobs(45)
    network = nn.Sequential(nn.Standardize(), nn.FullyConnected(3))
    options = {"model": nnjax.Model.create(network, x), "validation": 0.2}
    expected = fit(data=(x, y), epochs=2, **options)
    options |= {"checkpoints": tmp_path / "run", "resume": True}
    fit(data=(x, y), **options)
    found = fit(data=(stored(x.astype(float)), stored(y)), epochs=2, **options)
    assert_identical((found.model, found.history), (expected.model, expected.history))


def test_lengths_become_a_mask_some_rows_at_a_time(stored):
    x, lengths = normal(30, 5, 2), np.arange(30) % 6
    x[18, 3] = np.nan  # in the padding
    mask = Dataset.of((stored(x), np.zeros(30), lengths), "data").examples.mask
    assert mask[np.arange(30)].sum(1).tolist() == lengths.tolist()
    lengths[27] = 6
    with pytest.raises(NnjaxError, match=r"lengths\[27\] is 6"):
        Dataset.of((stored(x), np.zeros(30), lengths), "data")


@pytest.mark.parametrize(
    ("which", "value", "message"), [(0, np.nan, r"inputs\[33, 0\] is nan"), (1, 3, r"labels\[33\]")]
)
def test_a_bad_value_is_named_by_its_row_in_the_file(stored, which, value, message):
    data = blobs()
    data[which][33] = value
    with pytest.raises(NnjaxError, match=message):
        fit(data=tuple(map(stored, data)))


def test_only_the_row_of_a_bad_value_is_renumbered(stored):
    def refuse_negative(labels):
        with located("layers[2]"):
            refuse_where(labels < 0, "labels[1]", labels, None, "Fix it.")

    labels = np.zeros((40, 2), np.float32)
    labels[33, 1] = -2
    with pytest.raises(NnjaxError, match=r"^layers\[2\]: labels\[1\]\[33, 1\] is -2\.0\. Fix it"):
        mapped.check_in_chunks(refuse_negative, as_examples(stored(labels)))


def test_calibration_reads_a_map_in_batches(stored):
    x = blobs()[0]
    found, expected = (nnjax.quantize(two_layers(), "int8", calibration=v) for v in (stored(x), x))
    assert_identical(found, expected)


def test_the_command_trains_on_a_map(stored, tmp_path, cli):
    x, y = (stored(array).filename for array in blobs())
    (tmp_path / "job.toml").write_text(f"""
        data = {{ train = "{x}", label = "{y}" }}
        model.layers = [{{ type = "fully_connected", units = 3 }}]
        train.loss = "cross_entropy"
    """)
    assert (
        cli("train", tmp_path / "job.toml", "--out", tmp_path / "run", "--json").json["step"] == 2
    )
    cli("predict", tmp_path / "run", x, "--out", tmp_path / "y.npy")
    assert_close(np.load(tmp_path / "y.npy"), nnjax.load(tmp_path / "run")(blobs()[0]))


def test_the_command_streams_npy_idx_and_dat(stored, tmp_path, cli):
    x, y = blobs()
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    header = b"\0\0\x0d\x02" + np.array(x.shape, ">u4").tobytes()
    (tmp_path / "x.idx").write_bytes(header + x.astype(">f4").tobytes())
    np.hstack([x, np.eye(3)[y]]).astype("<f4").tofile(tmp_path / "x.dat")
    assert isinstance(read_array(tmp_path / "x.idx"), np.memmap)
    model = fit().model
    nnjax.export(model, tmp_path / "m.safetensors")
    for name in ("x.npy", "x.idx", "x.dat"):
        label = ["--label", tmp_path / "y.npy"] * (name != "x.dat")
        found = cli("eval", tmp_path / "m.safetensors", tmp_path / name, *label, "--json").json
        expected = nnjax.evaluate(model, (x, y))
        assert_close({key: found[key] for key in expected}, expected)
