import gzip
import struct

import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.data.sources.registry import open_source
from nnjax.data.sources.source import Selection
from nnjax.nn.task import Task
from tests.support import normal

X, Y = normal(4, 3, 2), np.array([1, 0, -1, 1])


def read(path, remembered=None, **selection):
    source = open_source(path, Selection(**selection), remembered)
    model = nnjax.Model.create(nn.Sequential(nn.Flatten(), nn.FullyConnected(2)), *source.inputs)
    dataset, task = source.labelled(model, "cross_entropy")
    return dataset.examples, task


def idx(code, array):
    return (
        bytes([0, 0, code, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_finds_its_labels(suffix, pack, tmp_path):
    (tmp_path / f"t-images-idx3-ubyte{suffix}").write_bytes(pack(idx(0x0D, X.astype(">f4"))))
    (tmp_path / f"t-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(0x09, Y.astype("i1"))))
    examples, _ = read(tmp_path / f"t-images-idx3-ubyte{suffix}")
    np.testing.assert_array_equal(examples.inputs[0], X)
    np.testing.assert_array_equal(examples.labels, Y)


def test_npy_with_labels_and_lengths_beside_it(tmp_path):
    padded = np.asfortranarray(X, np.float64)
    padded[0, 2] = np.nan
    for name, array in {"x": padded, "y": Y, "n": np.uint8([2, 3, 3, 3])}.items():
        np.save(tmp_path / name, array)
    examples, _ = read(
        tmp_path / "x.npy", label=(str(tmp_path / "y.npy"),), lengths=str(tmp_path / "n.npy")
    )
    assert examples.mask.sum(1).tolist() == [2, 3, 3, 3]
    np.testing.assert_array_equal(examples.inputs[0][1:], X[1:])
    with pytest.raises(nnjax.NnjaxError, match=r"x.npy: inputs\[0, 2, 0\] is nan"):
        read(tmp_path / "x.npy")


def test_text_labels_are_classes_and_large_integers_keep_their_value(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.full((4, 2), 2**40), y=["b", "a", "b", "b"])
    examples, task = read(tmp_path / "d.npz")
    assert (task.classes, examples.labels.tolist(), examples.inputs[0][0, 0]) == (
        ("a", "b"),
        [1, 0, 1, 1],
        2.0**40,
    )


def test_other_inputs_never_get_the_remembered_labels_or_lengths(tmp_path):
    path = tmp_path / "d.npz"
    np.savez(
        path, x_train=X, y_train=Y, n_train=[3] * 4, x_test=X, y_test=Y * 0, n_test=[1] * 4, other=X
    )
    _, task = read(path, inputs=("x_train",), label=("y_train",), lengths="n_train")
    examples, _ = read(path, task, inputs=("x_test",))
    assert (examples.labels.tolist(), examples.mask.sum()) == ([0] * 4, 4)
    with pytest.raises(nnjax.NnjaxError, match="Name their lengths"):
        read(path, task, inputs=("other",))
    with pytest.raises(nnjax.NnjaxError, match="labels are not named"):
        read(path, task, inputs=("other",), lengths="")
    with pytest.raises(nnjax.NnjaxError, match="unknown array 'x'"):
        read(path, Task())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a-ubyte", idx(8, np.zeros((2, 3), "u1"))[:-1], "needs 6 bytes, and it has 5"),
        ("a-ubyte", b"GIF89a", "as IDX"),
        ("a-ubyte.gz", gzip.compress(b"0" * 99)[:-9], "as IDX"),
        ("a-ubyte", idx(8, np.zeros((0, 3), "u1")), "no examples"),
        ("a.npy", b"", "as .npy"),
        ("a.npz", b"PK\x03\x04", "as .npz"),
        ("a.ods", b"PK", "cannot read data from .ods"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_damaged_file_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(nnjax.NnjaxError, match=f"{name}: .*{message}"):
        read(tmp_path / name)


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.array([{}], object))
    with pytest.raises(nnjax.NnjaxError, match="plain arrays"):
        read(tmp_path / "d.npz")


def test_integers_mean_a_models_numbered_classes(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=[2, 1, -1, 2])
    assert read(tmp_path / "d.npz", Task(classes=("1", "2")))[0].labels.tolist() == Y.tolist()


def test_text_in_the_padding_is_no_class(tmp_path):
    labels = np.strings.encode([["é", "b", ""]] * 4, "utf-8")
    np.savez(tmp_path / "d.npz", x=X, y=labels, n=[2] * 4)
    examples, task = read(tmp_path / "d.npz", lengths="n")
    assert (task.classes, examples.labels[0].tolist()) == (("b", "é"), [1, 0, -1])
