from pathlib import Path

import numpy as np
import pytest

import nnjax
from nnjax import NnjaxError, nn
from nnjax.data.sources import registry
from nnjax.data.sources.registry import SOURCES, open_source, source_class
from nnjax.data.sources.source import Selection, Source
from nnjax.nn.task import Task
from tests.support import assert_close, blobs


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.CSV", "DelimitedSource"),
        ("a.tsv", "DelimitedSource"),
        ("a.parquet", "ParquetSource"),
        ("a.npz", "NpzSource"),
        ("a.npy", "NpySource"),
        ("a.dat", "RecordSource"),
        ("train-images-idx3-ubyte.gz", "IdxSource"),
        ("images.idx3", "IdxSource"),
        ("a.npy.gz", "Source"),
        ("data.py:load", "Source"),
    ],
)
def test_the_name_of_a_file_picks_its_class(name, kind):
    assert source_class(Path(name)).__name__ == kind


def test_each_suffix_belongs_to_one_class_and_is_offered_for_an_unknown_file(tmp_path):
    (tmp_path / "a.doc").touch()
    with pytest.raises(NnjaxError, match=r"cannot read data from \.doc") as refusal:
        open_source(tmp_path / "a.doc", Selection())
    for kind in SOURCES:
        for suffix in kind.suffixes:
            assert [other for other in SOURCES if other.reads(Path(f"a{suffix}"))] == [kind]
            assert suffix in str(refusal.value)


def test_a_new_kind_of_data_takes_one_class_and_one_row(cli, tmp_path, monkeypatch):
    class SpacedSource(Source):
        suffixes = (".spaced",)

        def __init__(self, files, selection, remembered):
            super().__init__(files, selection, remembered)
            self.rows = np.loadtxt(self.path, np.float32)
            self.inputs, self.task = (self.rows[:, :-1],), Task()

        def read_labels(self, outputs, loss):
            return self.rows[:, -1].astype(np.int32), ()

    monkeypatch.setattr(registry, "SOURCES", (*SOURCES, SpacedSource))
    x, y = blobs()
    model, path, data = nnjax.Model.create(nn.FullyConnected(3), x), "m.safetensors", "d.spaced"
    monkeypatch.chdir(tmp_path)
    nnjax.export(model, path)
    np.savetxt(data, np.column_stack([x, y]))
    cli("predict", path, data, "--out", "y.npy")
    assert_close(np.load("y.npy"), model(x))
    found = cli("eval", path, data, "--loss", "cross_entropy", "--json").json
    expected = nnjax.evaluate(model, (x, y), loss="cross_entropy")
    assert_close({key: found[key] for key in expected}, expected)
