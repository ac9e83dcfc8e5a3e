import csv
from pathlib import Path

import numpy as np
import pytest

import nnjax
from tests.support import ROOT, assert_close, blobs


def rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def table(cli, project):
    cli("train", project / "c.toml", "--out", "run")
    return project / "mes données.csv"


def test_eval_and_predict_agree_with_the_library(cli, table):
    model, (x, y) = nnjax.load("run"), blobs()
    found = cli("eval", "run/model.safetensors", table, "--json").json
    assert found.items() >= nnjax.evaluate(model, (x, y), metrics=["f1", "auc"]).items()
    assert "accuracy" in cli("eval", "run", table).out
    cli("predict", "run", table, "--out", "out/p.npy")
    np.testing.assert_array_equal(np.load("out/p.npy"), model(x))
    assert cli("predict", "run", table, "--out", "p.csv", "--json").json == {
        "rows": 40,
        "out": "p.csv",
    }
    header, *body = rows("p.csv")
    assert header == ["prediction", "p(=1+1)", "p(cat, wild)", "p(zèbre)"]
    assert [row[0] for row in body] == [
        ["'=1+1", "cat, wild", "zèbre"][i] for i in model(x).argmax(1)
    ]
    scores = np.exp(np.float64(model(x)))
    assert_close(np.float64([row[1:] for row in body]), scores / scores.sum(1, keepdims=True))


def test_predict_matches_columns_by_name_and_takes_arrays(cli, table):
    Path("new.csv").write_text("id,D,c,b,a\nfirst,4,3,2,1\n")
    np.save("new.npy", [[1, 2, 3, 4]])
    for name in ("new.csv", "new.npy"):
        cli("predict", "run", name, "--out", "p.npy")
        assert_close(np.load("p.npy"), nnjax.load("run")(np.float32([[1, 2, 3, 4]])))


def test_mistakes(cli, table):
    Path("few.csv").write_text("a,b,c,kind\n1,2,3,zèbre\n", encoding="utf-8")
    Path("odd.csv").write_text("a,b,c,d,kind\n1,2,3,4,emu\n")
    Path("far.csv").write_text("a,b,c,d\n1,2,3,4\n1e9,2,3,4\n")
    np.save("far.npy", [[1, 2, 3, 4], [1e9, 2, 3, 4]])
    np.savez("d.npz", x=blobs()[0], y=blobs()[1] + 1)
    for arguments, message in [
        (("eval", "run", "few.csv"), "unknown column 'd'"),
        (("eval", "run", "odd.csv"), "line 2, column 'kind' is 'emu', which is not a class"),
        (("eval", "run", "d.npz"), "d.npz: labels[2] is 3"),
        (("eval", "absent", table), "absent: no such file"),
        (("eval", table, table), "unknown kind of model file"),
        (("predict", "run", table, "--out", table), "this is the input file"),
        (("predict", "run", table, "--out", "p.txt"), ".npy, .npz, .csv"),
        (("predict", "run", table, "--out", "few.csv/p.csv"), "cannot write"),
        (
            ("predict", "run", "far.csv", "--out", "p.csv"),
            "line 3, column 'a' is '1e9', which is beyond float16's range",
        ),
        (("predict", "run", "far.npy", "--out", "p.csv"), "inputs[1, 0] is 1e+09, which is beyond"),
        (("predict", "run", table), "--out"),
    ]:
        assert message in cli(*arguments, status=2).err


def test_inspect_shows_a_config_as_it_will_be_stored(cli, project, table):
    assert cli("inspect", project / "c.toml", "--json").json == cli("inspect", "run", "--json").json
    summary = cli(
        "inspect", project / "c.toml", "--set", "train.precision.weights=int4", "--json"
    ).json
    assert summary["parameters"] == 4 * 8 + 8 + 8 * 3 + 3
    assert summary["layers"][1]["weights"][0] == {
        "name": "hidden/weight",
        "shape": [4, 8],
        "format": "int4",
        "bytes": 16 + 32,
    }
    assert all(
        word in cli("inspect", "run").out
        for word in ["hidden", "weight 4x8 float16", "67 parameters", "zèbre"]
    )


@pytest.mark.slow
def test_a_label_for_each_step_gives_a_prediction_for_each_row(cli, project):
    table = project / "mes données.csv"
    cli("train", project / "c.toml", "--out", "run", "--set", "data.window=6")
    assert cli("eval", "run", table, "--json").json["count"] == 40
    cli("predict", "run", table, "--out", "p.npy")
    assert_close(np.load("p.npy"), nnjax.load("run")(blobs()[0][None])[0], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "header"),
    [("mse", ["d"]), ("binary_cross_entropy", ["prediction", "p(no)", "p(yes)"])],
)
def test_one_output(cli, project, loss, header):
    values = np.where(blobs()[1] == 0, *(["yes", "no"] if loss != "mse" else [10, 0]))
    Path("t.csv").write_text(
        "\n".join(["a,d", *(f"{x[0]},{v}" for x, v in zip(blobs()[0], values, strict=True))])
    )
    overrides = [
        "data.train=../t.csv",
        "data.label=d",
        f"train.loss={loss}",
        "model.layers.head.units=1",
        "train.epochs=15",
    ]
    cli(
        "train",
        project / "c.toml",
        "--out",
        "run",
        *(word for o in overrides for word in ("--set", o)),
    )
    cli("predict", "run", "t.csv", "--out", "p.csv")
    found, *body = rows("p.csv")
    predicted = np.array([row[0] for row in body])
    assert found == header
    assert (
        predicted == values if loss != "mse" else abs(predicted.astype(float) - values) < 5
    ).mean() > 0.85


@pytest.mark.slow
def test_padded_sequences_keep_their_lengths(cli, tmp_path):
    trained = cli("train", ROOT / "configs/vowels.yaml", "--out", tmp_path / "run", "--json").json
    test_part = (tmp_path / "run", ROOT / "configs/data/japanese_vowels.npz", "--inputs", "x_test")
    assert (
        cli("eval", *test_part, "--label", "y_test", "--json").json["accuracy"]
        == trained["val_accuracy"]
        > 0.95
    )
    cli("predict", *test_part, "--out", tmp_path / "p.csv")
    with np.load(test_part[1]) as data:
        assert (
            np.array([int(row[0]) for row in rows(tmp_path / "p.csv")[1:]]) == data["y_test"]
        ).mean() == trained["val_accuracy"]
