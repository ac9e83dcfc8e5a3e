import csv
import struct
from pathlib import Path

import numpy as np
import pytest

import nnjax
from nnjax import NnjaxError
from nnjax.config.load import read_config
from nnjax.data import mapped
from nnjax.data.sources.registry import find_files
from nnjax.data.sources.source import RecordShapes
from nnjax.nn.task import Task
from tests.data.media.files import RANDOM, draw, read, record, tone

pytestmark = pytest.mark.usefixtures("own_folder_and_cache")


@pytest.mark.parametrize("loaded_bytes", [0, 2**20])
def test_clips_are_padded_and_windows_are_cut(monkeypatch, loaded_bytes):
    monkeypatch.setattr(mapped, "LOADED_BYTES", loaded_bytes)
    ramp = np.arange(1, 11, dtype=np.int16)
    record("d/a.wav", ramp[:5])
    record("d/b.wav", ramp)
    clips, windows = read(), read(window=4, stride=3, group="file")
    assert isinstance(clips.inputs[0], mapped.Mapped) == (not loaded_bytes)
    assert (clips.inputs[0][np.array([1, 0])] * 32768).tolist() == [
        [*ramp],
        [*ramp[:5], 0, 0, 0, 0, 0],
    ]
    assert np.sum(clips.mask[:], 1).tolist() == [5, 10]
    assert (windows.inputs[0][:] * 32768).tolist() == [[*ramp[i : i + 4]] for i in (0, 0, 3, 6)]
    assert np.array(windows.spans).tolist() == [[0, 1, 1, 1], [0, 0, 3, 6], [4, 4, 7, 10]]
    assert windows.groups.tolist() == ["a.wav", "b.wav", "b.wav", "b.wav"]
    with pytest.raises(NnjaxError, match=r"a.wav has 5 samples .* shorter than the window of 6"):
        read(window=6)


def test_a_very_long_clip_is_refused_or_keeps_its_loudest_stretch():
    record("d/short.wav", tone(440, 600))
    record("d/long.wav", np.pad(tone(440, 400), (7000, 2000)))
    with pytest.raises(NnjaxError, match=r"long.wav has 9,400 samples.*shape = \[600\]"):
        read()
    with pytest.warns(UserWarning, match="1 of 2 clips are longer"):
        source = read(shape=(600,))
    assert abs(np.flatnonzero(source.inputs[0][0]).mean() - 300) < 4
    assert (source.counts, source.mask) == ({"cropped": 1}, None)


def test_a_model_decides_the_shape_of_pictures():
    draw("p.png", RANDOM[0])

    def for_model(*shape):
        return read("p.png", shapes=RecordShapes((shape,), {})).inputs[0][0]

    np.testing.assert_array_equal(for_model(3, 6, 4 + 1)[:, :, 0], RANDOM[0, :, 0].T)
    assert np.abs(for_model(6, 4) - RANDOM[0] @ [0.299, 0.587, 0.114]).max() < 0.51
    with pytest.raises(NnjaxError, match=r"takes \(batch, 24\), which is no shape for pictures"):
        for_model(24)


def test_labels_are_classes_or_numbers():
    for name in ("d/10/a.png", "d/9/a.png", "d/cover.png", "v/10/a.png", "new/11/a.png"):
        draw(name, RANDOM[0])
    with pytest.warns(UserWarning, match="1 of 3 files have no label.*cover.png"):
        source = read(is_scored=True)
    labels, classes = source.read_labels((1, 2), "cross_entropy")
    assert (labels.tolist(), classes) == ([0, 1], ("9", "10"))
    assert source.read_labels((1, 1), "mse")[0].tolist() == [[9], [10]]
    task = Task(classes=classes)
    for spec in ("v", "v/10", "v/10/a.png"):
        assert read(spec, task).read_labels((1, 2), "cross_entropy")[0].tolist() == [1]
    assert read("v", Task()).read_labels((1, 11), "cross_entropy")[0].tolist() == [10]
    with pytest.raises(NnjaxError, match=r"label of 11/a.png is '11', which is not a class"):
        read("new", task).read_labels((1, 2), "cross_entropy")
    draw("v/10/b.png", RANDOM[0])
    with pytest.raises(NnjaxError, match=r"nothing says which label a\.png has"):
        read("v/10").read_labels((1, 2), "cross_entropy")
    with pytest.raises(NnjaxError, match=r"nothing says which label 10/a\.png has"):
        read("v", is_scored=True)


CONFIG = """
[data]
train = "d"
standardize = true
[model]
layers = [{ type = "flatten" }, { type = "fully_connected", units = 2 }]
[train]
loss = "cross_entropy"
epochs = 2
"""


def rows_of(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


@pytest.mark.slow
def test_a_folder_of_pictures_trains_exactly_as_the_idx_files_do(cli):
    pixels, labels = RANDOM[..., :1], np.arange(12, dtype=np.uint8) // 6
    for i in range(12):
        draw(f"d/{labels[i]}/{i}.png", pixels[i, ..., 0])
    for kind, array in {"images": pixels, "labels": labels}.items():
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        Path(f"{kind}-ubyte").write_bytes(header + array.tobytes())
    Path("c.toml").write_text(CONFIG)
    cli("train", "c.toml", "--out", "idx", "--set", "data.train=images-ubyte")
    cli("train", "c.toml", "--out", "png", "--set", 'data.train=["d/0", "d/1"]')
    np.testing.assert_array_equal(*(nnjax.load(run)(pixels) for run in ("idx", "png")))
    assert (
        cli("eval", "idx", "d", "--json").json == cli("eval", "idx", "images-ubyte", "--json").json
    )

    draw("new/=1+1.jpg", RANDOM[0].repeat(2, 0))
    cli("predict", "png", "new", "d/1/7.png", "--out", "y.csv")
    assert [row["file"] for row in rows_of("y.csv")] == ["new/=1+1.jpg", "d/1/7.png"]
    cli("predict", "png", "new", "--out", "y.csv")
    assert rows_of("y.csv")[0]["file"] == "'=1+1.jpg"
    cli("predict", "png", "d", "--out", "y.npz")
    assert np.load("y.npz")["files"][-1] == "1/11.png"


def test_patterns_and_lists_start_from_the_config_that_gives_them(cli):
    for name in ("p [1]/a/1.png", "p [1]/b/1.png", "p [1]/b/2.png"):
        draw(name, RANDOM[0])
    Path("p [1]/base.toml").write_text(CONFIG.replace('"d"', '["a", "b"]'))
    Path("c.toml").write_text('extends = "p [1]/base.toml"\n[data.train]\nlabel = "label"')
    for config, overrides in {
        "c.toml": [],
        "p [1]/base.toml": ["data.train.label=label"],
        "./p [1]/base.toml": ["data.train={label}/*.png"],
    }.items():
        files = find_files(read_config(Path(config), overrides).data.train.path)
        assert files.fields["label"] == ("a", "b", "b")
    refusal = cli("inspect", "c.toml", "--set", "data.validation=*/*/2.png", status=2).err
    assert "includes 1 of the files of data.validation" in refusal
    Path("link").symlink_to("p [1]/b")
    refusal = cli("inspect", "c.toml", "--set", "data.validation=link", status=2).err
    assert "includes 2 of the files of data.validation" in refusal


@pytest.mark.slow
def test_a_model_remembers_how_its_sound_was_read(cli):
    for label, hertz in {"high": 2000, "low": 500}.items():
        record(f"d/{label}.wav", tone(hertz, 400))
    record("new.flac", tone(500, 160, 16000), 16000)
    Path("c.toml").write_text(CONFIG.replace("standardize = true", "window = 32\nstride = 16"))
    train = "train", "c.toml", "--out", "run", "--set", "optimizer.learning_rate=0.3"
    cli(*train)
    cli(*train, "--resume", "--set", "train.epochs=9")
    cli("export", "run", "m.tflite", "--format", "int8")
    cli("predict", "m.tflite", "new.flac", "--out", "y.csv")
    found = [[*row.values()][:4] for row in rows_of("y.csv")]
    assert found == [["new.flac", str(i), str(i + 32), "low"] for i in (0, 16, 32, 48)]
