"""`nnjax new --from` reads data as people save it, and its config trains with no edit."""

import functools
import shlex
import tomllib
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import soundfile
from PIL import Image

from nnjax.config.job import build_training_job
from nnjax.config.load import read_config
from nnjax.nn.model import Model
from nnjax.starter.folders import divide, infer_template
from tests.support import normal


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNJAX_CACHE", str(tmp_path / "cache"))


def made(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


def clip(name, samples=1600, pitch=1):
    soundfile.write(made(name), 0.3 * np.sin(np.arange(samples) * 0.4 * pitch), 8000)


def picture(name, size=(10, 12)):
    pixels = np.random.default_rng(list(name.encode())).integers(256, size=size, dtype=np.uint8)
    Image.fromarray(pixels).save(made(name))


def table(name, header, *columns):
    rows = [header] * bool(header) + [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    Path(made(name)).write_text("\n".join(rows) + "\n")


def wave(rows, seed=0):
    return np.sin(np.arange(rows) / 3 + seed) + 0.05 * normal(rows, seed=seed)


def with_zero_weights(network, *inputs, seed=0, create=Model.create):
    """`Model.create`, without the cost of compiling the initialisers."""
    shapes = jax.eval_shape(functools.partial(create, network), *inputs)
    return jax.tree.map(lambda own: np.zeros(own.shape, own.dtype), shapes)


def started(cli, *arguments):
    """The printed result, `[data]`, and the model's shapes, once the config has read its data."""
    result = cli("new", "start", "--from", *arguments, "--json").json
    with mock.patch.object(Model, "create", with_zero_weights):
        job = build_training_job(read_config(Path(result["config"])))
    (x,) = job.model.example.arrays
    shapes = x.shape[1:], jax.eval_shape(job.model.__call__, *job.model.example.zeros()).shape[1:]
    return result, tomllib.loads(Path(result["config"]).read_text("utf-8"))["data"], shapes


@pytest.mark.parametrize(
    ("form", "template"),
    [
        ("{i}_{word}_{n}.wav", "{label}_{speaker}_{take}.wav"),
        ("{word}.0{n}{i}.wav", "{label}.{take}.wav"),
        ("s{i}-{word}-{n}.wav", "{speaker}-{label}-{take}.wav"),
        ("rec_2024010{i}_{word}_{n}.wav", "*_{take}_{label}_*.wav"),
        ("{word}{i}{n}.wav", "{label}{take:d}.wav"),
        ("{word} ({i}{n}).wav", "{label} ({take}).wav"),
        ("{long}_{i}{n}.wav", "{label}_{take:d}.wav"),
        ("IMG_{n}{i}{n}{i}.wav", None),
        ("{i}{n}.wav", None),
        ("2024-01-0{i}_{n}{n}{n}{n}.wav", None),
    ],
)
def test_a_template_is_inferred_from_names(form, template):
    words = [("cat", "cat"), ("dog", "sea_lion")]
    names = {
        form.format(i=i, n=n, word=a, long=b) for i in range(3) for n in range(3) for a, b in words
    }
    assert infer_template(sorted(names), "speaker") == template


def test_only_names_that_pair_up_divide_the_data():
    assert divide(["test", "train", "valid"]) == (["train"], ["valid"])
    assert divide(["datatest.txt", "datatraining.txt"]) == (["datatraining.txt"], ["datatest.txt"])
    assert divide(["oval", "train", "latest"]) == ([], [])


@pytest.mark.accuracy
def test_the_printed_commands_make_a_verified_file_of_clips(cli):
    for i in range(20):
        clip(f"-it's [data]/{['yes', 'no'][i % 2]}.{i:02}.wav", 1200 + 20 * i, 1 + i % 2)
    result = cli("new", "start", "--from=-it's [data]", "--json").json
    assert "'{label}.{take}.wav', inferred" in result["label"]
    trained = cli(*shlex.split(result["next"])[1:], "--set", "train.epochs=20", "--json").json
    assert trained["val_accuracy"] == 1
    exported = cli(*shlex.split(result["then"])[1:], "--json").json
    assert exported["mismatches"] == 0 and exported["bytes"] < 100_000
    scored = cli(*shlex.split(result["score"])[1:], "--json").json
    assert (scored["count"], scored["accuracy"]) == (4, 1)


def test_sound_without_labels_gets_an_autoencoder_of_its_features(cli):
    for i in range(5):
        clip(f"data/take{i}.wav")
    _, data, shapes = started(cli, "data")
    assert data["autoencoder"] and shapes == ((1600,), (11, 32))


def test_an_autoencoder_gets_no_anomaly_and_no_label_as_an_input(cli):
    for name in ("train/good", "test/good", "test/bent"):
        for i in range(5):
            picture(f"parts/{name}/{i}.png")
    _, data, _ = started(cli, "parts")
    assert (data["normal"], data["validation"]) == ("good", 0.2)
    Path("start/config.toml").unlink()
    table("t.csv", "a,b,anomaly", normal(50), normal(50, seed=1), np.arange(50) // 45)
    _, data, shapes = started(cli, "t.csv", "--autoencoder")
    assert (data["label"], data["normal"], shapes) == ("anomaly", "0", ((2,), (2,)))


def test_a_table_gives_the_label_and_the_folds(cli):
    names, numbers = [f"{i % 4}-{i}.wav" for i in range(12)], np.arange(12)
    for name in names:
        clip(f"data/audio/{name}")
    words = np.array(["dog", "rain", "saw"])[numbers % 3]
    table("data/meta/all.csv", "name,fold,target,category", names, numbers % 4, numbers % 3, words)
    _, data, shapes = started(cli, "data")
    assert (data["label"], data["group"], shapes[1]) == ("category", "fold", (3,))


def test_validation_files_may_not_share_a_speaker_with_the_training_files(cli):
    for part, speakers in [("train", "abc"), ("test", "cd")]:
        for speaker in speakers:
            picture(f"{part}/cat_{speaker}.png")
            picture(f"{part}/dog_{speaker}.png")
    cli("new", "start", "--from", "train/{label}_{speaker}.png")
    apart = "data.validation='../test/{label}_{speaker}.png'"
    error = cli("train", "start/config.toml", "--out=run", "--set", apart, status=2).err
    assert "both have the speaker 'c', so" in error


def test_the_speakers_of_speech_commands_stay_on_one_side(cli):
    for i in range(10):
        clip(f"data/{['yes', 'no'][i % 2]}/{i // 2}a_nohash_0.wav")
    assert started(cli, "data")[1]["group"] == "speaker"


def test_one_long_recording_for_each_class_is_cut(cli):
    clip("data/hum.wav", 80_000)
    clip("data/whine.wav", 80_000, 3)
    _, data, shapes = started(cli, "data")
    assert (data["window"], shapes) == (8000, ((8000,), (2,)))


@pytest.mark.parametrize("tested", ["test/{}", "test"])
def test_a_folder_for_testing_validates_if_it_has_labels(cli, tested):
    for name in ("cat", "dog", "owl"):
        for i in range(3):
            picture(f"data/pets/train/{name}/{i}.png", (100, 200))
        picture(f"data/pets/{tested.format(name)}/{name[0]}.jpg")
    _, data, shapes = started(cli, "data")
    assert data["validation"] == (0.2 if tested == "test" else "../data/pets/test")
    assert shapes == ((32, 64, 1), (3,))


def test_pictures_without_labels_get_an_autoencoder(cli):
    for i in range(10):
        picture(f"data/good/IMG_{i:04}.png")
    result, data, shapes = started(cli, "data")
    assert data["autoencoder"] and "put each class in a folder" in result["label"]
    assert shapes == ((10, 12, 1),) * 2


def test_gestures_of_a_fixed_number_of_rows_are_found(cli):
    for seed, (name, count) in enumerate({"flex": 5, "punch": 10}.items()):
        decay = np.tile(np.exp(-np.arange(35) / 12), count)
        table(f"data/{name}.csv", "aX,aY", decay + 0.01 * normal(len(decay), seed=seed), -decay)
    _, data, shapes = started(cli, "data")
    assert "stride" not in data and shapes == ((35, 2), (2,))


def test_short_logs_in_class_folders_are_examples_without_their_clock(cli):
    for i in range(10):
        table(f"data/{i % 2}/{i}.csv", "time,x", np.arange(30 + i) * 10, wave(30 + i, i))
    _, data, shapes = started(cli, "data")
    assert (data["window"], data["drop"], shapes) == ("recording", ["time"], ((39, 1), (2,)))


def test_a_log_with_activities_is_cut_into_windows_and_split_by_subject(cli):
    rows = np.arange(3000)
    table(
        "log.csv",
        "user,activity,x",
        rows // 600,
        np.array(["sit", "run"])[rows // 300 % 2],
        wave(3000),
    )
    _, data, shapes = started(cli, "log.csv")
    assert (data["label"], data["group"], shapes) == ("activity", "user", ((32, 1), (2,)))


@pytest.mark.parametrize(
    ("flags", "shapes"),
    [([], ((32, 2), (32, 2))), (["--label", "a", "--horizon", "3"], ((32, 2), (1,)))],
)
def test_a_log_without_labels_gets_an_autoencoder_or_a_forecast(cli, flags, shapes):
    table("log.csv", "a,b", wave(1200), wave(1200, 1))
    assert started(cli, "log.csv", *flags)[2] == shapes


def test_a_table_without_a_header_has_its_label_first_and_a_series_in_each_row(cli):
    table("series.csv", "", 1 + np.arange(20) % 2, *np.array([wave(40, i) for i in range(20)]).T)
    _, data, shapes = started(cli, "series.csv")
    assert (data["label"], shapes) == ("0", ((40, 1), (2,)))


def test_a_log_without_a_header_has_its_user_before_its_activity(cli):
    rows = np.arange(3000)
    activities = np.array(["sit", "run"])[rows // 300 % 2]
    table("log.txt", "", 11 + rows // 600, activities, wave(3000), wave(3000, 1))
    _, data, shapes = started(cli, "log.txt")
    assert (data["label"], data["group"], shapes) == ("1", "0", ((32, 2), (2,)))


def test_the_number_of_an_engine_is_neither_label_nor_input(cli):
    rows = np.arange(1000)
    table("log.txt", "", 1 + rows // 40, 1 + rows % 40, normal(1000), normal(1000, seed=1))
    assert "nothing says which" in cli("new", "start", "--from", "log.txt", status=2).err
    _, data, shapes = started(cli, "log.txt", "--label", "3")
    assert (data["group"], shapes) == ("0", ((1,), (1,)))


def test_numbered_folders_are_takes_and_sensors_are_not_mixed(cli):
    for i, name in enumerate(["jog_9", "jog_16", "wlk_7", "wlk_8"]):
        table(f"data/{name}/Accelerometer.csv", "x", wave(300, i))
    _, data, shapes = started(cli, "data")
    assert (data["train"], shapes[1]) == ("../data/{label}_{take:d}/*.csv", (2,))
    table("data/jog_9/Gyroscope.csv", "x", wave(300))
    assert "different sensors" in cli("new", "other", "--from", "data", status=2).err
    Path("start/config.toml").unlink()
    assert started(cli, "data/*/Accelerometer.csv")[2][1] == (2,)


def test_the_label_may_be_a_file_beside_the_table(cli):
    table("har/X.txt", "", normal(30), normal(30, seed=1))
    table("har/y.txt", "", 1 + np.arange(30) % 3)
    assert started(cli, "har/X.txt", "--label", "y.txt")[2] == ((2,), (3,))


def test_a_table_that_is_only_sorted_is_no_time_series(cli):
    kinds = np.arange(120) // 40
    size, price = 5 * kinds + normal(120), [*normal(119, seed=1), "NA"]
    table("t.csv", "species,size,price", np.array(list("abc"))[kinds], size, price)
    with pytest.warns(UserWarning, match="no label"):
        _, data, shapes = started(cli, "t.csv", "--label", "price")
    assert not {"window", "shuffle", "drop"} & data.keys() and shapes == ((4,), (1,))


def test_an_unclear_label_is_asked_for_and_the_users_text_stays_text(cli):
    name = 'we"ird\\ #\x1b[2J ü'
    quoted = '"' + name.replace('"', '""') + '"'
    table("a\n[b].csv", f"id,a,{quoted}", np.arange(50), normal(50), normal(50, seed=1))
    assert "Pass --label with one of" in cli("new", "start", "--from", "a\n[b].csv", status=2).err
    assert not Path("start").exists()
    result, data, shapes = started(cli, "a\n[b].csv", "--label", name)
    assert (data["label"], data["drop"], shapes) == (name, ["id"], ((1,), (1,)))
    assert "\x1b" not in result["label"]


@pytest.mark.parametrize(
    ("x", "y", "outputs"),
    [
        (normal(40, 3), np.array(["a", "b", "c", "d"] * 10), (4,)),
        (normal(40, 3), normal(40, 2), (2,)),
        (normal(40, 3), np.arange(40) % 2 * 2 - 1, (2,)),
        (normal(40, 9, 2), np.arange(360).reshape(40, 9) % 4 - 1, (9, 3)),
        (normal(40, 3, 8, 8), np.eye(5)[np.arange(40) % 5], (5,)),
    ],
)
def test_arrays_are_paired_by_name(cli, x, y, outputs):
    np.savez("data.npz", X_train=x, y_train=y, X_test=x[:20], y_test=y[:20], subject_train=y)
    _, data, shapes = started(cli, "data.npz")
    assert data["validation"] == {"path": "../data.npz", "inputs": "X_test", "label": "y_test"}
    assert shapes == (x.shape[1:], outputs)


def test_bad_input_is_named_and_nothing_is_written(cli):
    for i in range(4):
        clip(f"unnamed/take{i}.wav")
        table("unnamed/notes.csv", "name,a,b", ["take0", "take1"], "xy", "xy")
        clip(f"damaged/{i % 2}/{i}.wav")
    Path("damaged/0/2.wav").write_bytes(b"RIFF")
    Path("empty").mkdir()
    for arguments, message in [
        (["--from", "unnamed"], "Pass --label with one of: a, b"),
        (["--from", "damaged"], "0/2.wav"),
        (["--from", "empty"], "holds no files"),
        (["--from", "absent"], "no such file"),
        (["--from", "damaged", "--horizon", "2"], "does not apply to sound"),
        (["--label", "y"], "Name it with --from"),
    ]:
        assert message in cli("new", "start", *arguments, status=2).err
    assert not Path("start").exists()
    Path("config.toml").write_text("mine")
    assert "exists already" in cli("new", ".", "--from", "unnamed", status=2).err
    assert Path("config.toml").read_text() == "mine"


def test_windows_of_one_subject_never_train_and_validate(cli):
    rows = np.arange(600)
    for part, first in [("logs/train", 0), ("logs/test", 2), ("apart/train", 0), ("apart/test", 3)]:
        signal, activity = np.sin(rows / 9), np.array(["sit", "walk"])[rows // 100 % 2]
        table(f"{part}.csv", "subject,a,activity", first + rows // 200, signal, activity)
    assert started(cli, "apart", "--window=20")[1]["validation"].endswith("test.csv")
    Path("start/config.toml").unlink()
    _, data, _ = started(cli, "logs", "--window=20")
    assert (data["group"], data["validation"]) == ("subject", 0.2)
    shared = "data.validation='../logs/test.csv'"
    error = cli("train", "start/config.toml", "--out=run", "--set", shared, status=2).err
    assert "both have the subject '2', so" in error
