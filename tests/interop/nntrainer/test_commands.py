"""The commands on an .ini, and on .dat data."""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import nnjax
from tests.interop.nntrainer.support import opened, write_ini
from tests.support import assert_close, assert_identical, blobs, normal

INI = (
    "[model]|loss = cross|epochs = 2|batch_size = 8|[optimizer]|learning_rate = 0.05|"
    "decay_rate = 0.5|decay_steps = 20|[train_set]|type = file|path = train.dat|"
    "[in]|type = input|input_shape = 4|[hidden]|type = fully_connected|unit = 5|"
    "[head]|type = fully_connected|unit = 3|activation = softmax|"
)
X, Y = blobs(43)
ONE_HOT = np.eye(3, dtype=np.float32)[Y]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    write_ini(tmp_path / "models", INI, "m.ini")
    np.hstack([X, ONE_HOT]).tofile("train.dat")


@pytest.fixture
def train(cli):
    def run(out, *changes, config="models/m.ini", flags=(), status=0):
        changes = (f"--set={change}" for change in changes)
        return cli("train", config, "--out", out, "--json", *flags, *changes, status=status)

    return run


@pytest.mark.slow
def test_a_run_folder_stands_on_its_own(train, cli):
    assert train("run", "hidden.unit=6", "seed=3").json["step"] == 10
    train("whole", "hidden.unit=6", "seed=3", "train.epochs=3")
    changed = train("run", "hidden.unit=7", "seed=3", flags=["--resume"], status=2)
    assert "model.ini.hidden.unit was '6' and is now '7'" in changed.err
    shutil.copytree("run", "copy")
    train("run", "hidden.unit=6", "seed=3", "model.epochs=3", flags=["--resume"])
    shutil.rmtree("models")
    train("copy", "train.epochs=3", config="copy/config.toml", flags=["--resume"])
    for resumed in ("run", "copy"):
        assert_identical(nnjax.load(resumed).params, nnjax.load("whole").params)

    scores = cli("eval", "run", "train.dat", "--json").json
    assert scores["count"] == 43 and scores["accuracy"] > 0.85
    labelled = X[:, None, None], ONE_HOT[:, None, None]
    expected = nnjax.evaluate(nnjax.load("run"), labelled)
    assert expected == pytest.approx({key: scores[key] for key in expected})
    cli("predict", "run", "train.dat", "--out", "y.csv")
    assert Path("y.csv").read_text().startswith("prediction,p(0),p(1),p(2)\n0,")


@pytest.mark.slow
def test_arrays_and_class_indices_serve_as_a_dat_does(train, cli):
    np.savez("models/d.npz", x=X, y=Y)
    assert train("a").json["loss"] == train("b", "data.train=d.npz").json["loss"]
    np.savez("wrong.npz", x=X, y=Y + 1)
    assert "labels[2] is 3" in cli("eval", "a", "wrong.npz", status=2).err
    np.savez("wrong.npz", x=X[:, :3], y=Y)
    assert "(batch, 3), but the .ini takes 1:1:4" in cli("eval", "a", "wrong.npz", status=2).err


@pytest.mark.slow
def test_continue_train_goes_on_from_the_saved_moments_and_counters(train):
    train("whole", "data.shuffle=false", "model.epochs=3")
    train("begun", "data.shuffle=false", "model.save_path=saved.bin")
    again, flags = (
        ["data.shuffle=false", "model.continue_train=true"],
        ["--weights=models/saved.bin"],
    )
    assert "has had 2 epochs" in train("rest", *again, flags=flags, status=2).err
    assert train("rest", *again, "model.epochs=3", flags=flags).json["step"] == 5
    assert_close(nnjax.load("rest").params, nnjax.load("whole").params)


@pytest.mark.slow
@pytest.mark.parametrize("trainable", ["first half", "lora 1"])
def test_save_path_holds_what_partial_training_made(train, trainable):
    part = f"train.trainable={trainable}"
    train("run", part, "model.save_path=saved.bin")
    saved = nnjax.load("models/m.ini", weights="models/saved.bin")
    assert_identical(saved.params, nnjax.merge_lora(nnjax.load("run")).params)
    again = part, "model.continue_train=true", "model.epochs=3"
    assert train("rest", *again, flags=["--weights=models/saved.bin"]).json["step"] == 5


def test_save_best_path_holds_the_best_epoch(train):
    np.hstack([X, np.roll(ONE_HOT, 1, 1)]).tofile("worse_each_epoch.dat")
    train("run", "valid_set.path=worse_each_epoch.dat", "model.save_best_path=best.bin")
    ini, _ = opened(Path("models/m.ini"))
    assert ini.read_weights(Path("models/best.bin")).counters == (1, 5)


def test_a_config_may_load_an_ini_and_its_weights(train):
    start = nnjax.load("models/m.ini")
    nnjax.export(start, "models/m.bin")
    write_ini(Path("models"), f"{INI}[model]|save_path = m.bin", "m.ini")
    Path("models/c.toml").write_text(
        '[data]\ntrain = "../train.dat"\n[model]\nload = "m.ini"\nweights = "m.bin"\n'
        '[optimizer]\ntype = "sgd"\nlearning_rate = 0.1\n[train]\ntrainable = { head = "all" }'
    )
    train("run", config="models/c.toml")
    data = X[:, None, None], ONE_HOT[:, None, None]
    options = {"epochs": 2, "batch_size": 8, "trainable": {"head": "all"}}
    run = nnjax.fit(start, data, loss="cross_entropy", optimizer=optax.sgd(0.1), **options)
    assert_close(nnjax.load("run").params, run.model.params)
    assert_identical(nnjax.load("models/m.ini", weights="models/m.bin").params, start.params)


def test_new_layers_take_a_dat_given_its_shape(train, cli):
    Path("c.toml").write_text(
        '[data]\ntrain = "train.dat"\n[model]\nlayers = [{ type = "fully_connected", units = 3 }]\n'
        '[optimizer]\nlearning_rate = 0.1\n[train]\nloss = "cross_entropy"\nepochs = 10'
    )
    assert "Set data.shape" in train("run", config="c.toml", status=2).err
    train("run", "data.shape=[4]", config="c.toml")
    assert cli("eval", "run", "train.dat", "--json").json["accuracy"] > 0.85


def test_a_dat_holds_inputs_and_labels_in_execution_order(cli):
    text = "[model]|loss = mse|[a]|type = input|input_shape = 2|[b]|type = input|input_shape = 3"
    a, b = normal(5, 2), normal(5, 3)
    np.hstack([b, a, b + 1, a + 2]).tofile("two.dat")
    scores = cli("eval", write_ini(Path(), text), "two.dat", "--json").json
    assert [scores[key] for key in ("output_0_loss", "output_1_loss")] == pytest.approx([4, 1])
    cli("predict", "model.ini", "two.dat", "--out", "y.npz")
    assert_close(np.load("y.npz")["output_0"], a[:, None, None])


def test_centroid_knn_learns_the_mean_of_each_class(train):
    write_ini(Path(), "[knn]|type = centroid_knn|input_shape = 4|num_class = 3")
    assert train("run", "data.train=train.dat", config="model.ini").json["accuracy"] > 0.9
    means = np.stack([X[k == Y].mean(0) for k in range(3)])
    distances = np.linalg.norm(X[:, None] - means, axis=-1)
    assert_close(nnjax.load("run")(X[:, None, None])[:, 0, 0], -distances)


@pytest.mark.slow
def test_half_precision_trains_saves_and_resumes(train):
    norm = "[bn]|type = batch_normalization|[head]"
    write_ini(Path(), INI.replace("[head]", norm) + "[model]|model_tensor_type = FP16-FP16")
    changes = ["model.loss_scale=1e7", "model.save_path=a#1.bin"]
    train("run", *changes, config="model.ini")
    result = train("run", *changes, "model.epochs=3", config="model.ini", flags=["--resume"]).json
    assert result["accuracy"] > 0.7 and result["loss_scale"] < 1e7 and not result["skipped_steps"]
    saved = nnjax.load("model.ini", weights="a#1.bin")
    assert_identical(
        (saved.params, saved.state), (nnjax.load("run").params, nnjax.load("run").state)
    )
    assert saved.params["hidden"]["weight"].dtype == np.float16


def test_the_library_and_the_command_normalise_over_the_batch_size_of_the_ini(cli):
    write_ini(Path(), INI.replace("input_shape = 4", "input_shape = 4|normalization = true"))
    model, x = nnjax.load("model.ini"), X[:, None, None]
    nnjax.export(model, "model.safetensors")
    expected = np.concatenate([model(x[i : i + 8]) for i in range(0, len(x), 8)])
    assert np.abs(expected - model(x)).max() > 1e-3
    cli("predict", "model.safetensors", "train.dat", "--out", "y.npy")
    assert_close([nnjax.predict(model, x), np.load("y.npy")], [expected] * 2)
    loss = -np.log(expected[np.arange(len(x)), 0, 0, Y]).mean()
    assert nnjax.evaluate(model, (x, ONE_HOT[:, None, None]))["loss"] == pytest.approx(loss, 1e-5)


def test_inspect_needs_no_data(cli):
    Path("train.dat").unlink()
    summary = cli("inspect", "models/m.ini", "--set", "Hidden.Unit=2", "--json").json
    sizes = {layer["name"]: layer["parameters"] for layer in summary["layers"] if layer["weights"]}
    assert sizes == {"hidden": 10, "head": 9}


def test_mistakes_with_data_and_settings_are_named(train, cli):
    Path("ragged.dat").write_bytes(Path("train.dat").read_bytes()[:-4])
    ragged = train("run", "train_set.path=ragged.dat", status=2).err
    assert "ragged.dat: it has 1200 bytes" in ragged and "records of 28 bytes" in ragged
    assert "Did you mean 'epochs'" in train("run", "train.epoch=2", status=2).err
    assert "unknown section 'hiden'" in train("run", "hiden.unit=2", status=2).err
    assert "[train_set]: unknown key 'pth'" in train("run", "train_set.pth=x", status=2).err
    assert "no such file" in train("run", flags=["--weights=absent.bin"], status=2).err
    write_ini(Path(), "[in]|type = input|input_shape = 4")
    assert "names no training data" in train("run", config="model.ini", status=2).err
    assert not Path("run").exists()
    assert "random weights" in cli("eval", "models/m.ini", "train.dat").err
