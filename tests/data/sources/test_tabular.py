"""Tables of many files, and their rows as series."""

import dataclasses

import numpy as np
import pytest

from nnjax import NnjaxError, nn
from nnjax.config.data import source_for
from nnjax.data import mapped
from nnjax.data.sources.source import Selection

POOLED = nn.Sequential(nn.MeanOverTime(), nn.FullyConnected(2))
BY_STEP = nn.FullyConnected(2)


@pytest.fixture(params=["in memory", "on disk"])
def either_way(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(mapped, "LOADED_BYTES", 0)
        monkeypatch.setattr(mapped, "CHUNK_BYTES", 200)


@pytest.fixture
def opened(tmp_path):
    def opened(files, spec="", network=POOLED, task=None, **selection):
        """For training or, given a task, for predicting."""
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        training = {} if task else {"label": ("label",), "divide": lambda *_: None}
        return source_for(network, tmp_path / spec, Selection(**training | selection), task)

    return opened


def log(first, count):
    """Rows whose `x` counts down from `first`, so that it names them."""
    return "x,y\n" + "".join(f"{first - i},{i % 2}\n" for i in range(count))


def xs(source):
    return np.asarray(source.inputs[0])[..., 0].tolist()


def test_files_may_order_and_spell_their_columns_differently(opened, either_way):
    files = {
        "up_ann.csv": "x,coat\n1,long\n,short\n",
        "down_bob.tsv": "Coat\tX\ncurly\t3\nlong\t8\n",
    }
    with pytest.warns(UserWarning, match="missing values: 1 in 'X'"):
        source = opened(files, "{label}_{who}.*", BY_STEP, group="who")
    assert (source.task.columns, source.task.fills) == (("Coat", "X"), (0, 3))
    rows = [[1, 0, 0, 3], [0, 1, 0, 8], [0, 1, 0, 1], [0, 0, 1, 3]]
    assert np.asarray(source.inputs[0]).tolist() == rows
    labels, classes = source.read_labels((1, 2), "cross_entropy")
    assert (np.asarray(labels).tolist(), classes) == ([0, 0, 1, 1], ("down", "up"))
    assert source.groups.tolist() == ["bob", "bob", "ann", "ann"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "x,z\n1,2\n",
            "b.csv: .* from those of a.csv: it lacks 'y' and also has 'z'",
        ),
        ("7,2\n3,4\n", "b.csv: its columns differ"),
        ("", "b.csv: the file is empty"),
        ("x,y\n", "b.csv: there is a header but no rows"),
        ("x,y\n1,2\n3\n4,5\n", "b.csv: line 3 has 1 cells"),
        ("y,x\n1,2\n3,4o\n", "b.csv: line 3, column 'x' is '4o'"),
    ],
)
def test_a_bad_file_is_named(opened, text, message):
    with pytest.raises(NnjaxError, match=message):
        opened({"a.csv": log(9, 5), "b.csv": text, "c.csv": log(9, 5)}, network=BY_STEP)


def test_overlapping_windows_never_cross_a_file_or_a_blank_line(opened, either_way):
    files = {"a.csv": log(19, 7) + "\n" + log(29, 4)[4:], "b.csv": log(39, 6)}
    source = opened(files, window=4, stride=2)
    firsts = [19, 17, 29, 39, 37]
    assert xs(source) == [list(range(first, first - 4, -1)) for first in firsts]
    assert np.array(source.spans).tolist() == [[0, 0, 0, 1, 1], [0, 2, 7, 0, 2], [4, 6, 11, 4, 6]]
    assert np.asarray(source.read_labels((1, 2), "cross_entropy")[0]).tolist() == [0, 0, 0, 1, 1]
    assert source.inputs[0][np.array([4, 0])][:, 0, 0].tolist() == [37, 19]


def test_overlaps_are_not_copied(opened):
    source = opened({"a.csv": log(9000, 8000)}, "a.csv", window=4000, stride=1, label=("y",))
    assert isinstance(source.inputs[0], mapped.Mapped) and len(source.inputs[0]) == 4001
    assert source.inputs[0][4000:][0, [0, -1], 0].tolist() == [5000, 1001]


def test_a_change_of_group_ends_a_recording_and_is_no_feature(opened):
    text = "unit,x,label\n" + "".join(f"{i // 3},{9 - i},{i % 2}\n" for i in range(6))
    source = opened({"a.csv": text}, "a.csv", window=2, stride=1, group="unit")
    assert (xs(source), source.task.columns) == ([[9, 8], [8, 7], [6, 5], [5, 4]], ("x",))
    assert xs(opened({}, "a.csv", task=source.task)) == xs(source)


def test_a_model_with_an_output_for_each_step_predicts_each_row_once(opened):
    files = {"a.csv": log(19, 5), "b.csv": log(29, 4)}
    task = opened(files, network=BY_STEP, window=4, stride=1).task
    source = opened({}, network=BY_STEP, task=task)
    outputs, places = source.placed(source.inputs[0])
    assert outputs[:, 0].tolist() == [19, 18, 17, 16, 15, 29, 28, 27, 26]
    assert (places["file"][4:6].tolist(), places["row"][4:6].tolist()) == (
        ["a.csv", "b.csv"],
        [4, 0],
    )


def test_recordings_shorter_than_the_window_are_named(opened):
    files = {"a.csv": log(19, 5), "b.csv": log(29, 2)}
    with pytest.warns(UserWarning, match=r"1 of 2 recordings is shorter.*b.csv has 2 rows"):
        assert opened(files, window=4).mask.sum(1).tolist() == [4, 2]
    with pytest.raises(NnjaxError, match=r"every recording is shorter.*a.csv has 5 rows"):
        opened(files, window=6)


def test_a_model_of_sequences_gets_whole_recordings(opened, either_way):
    files = {"a_1.csv": log(19, 5), "a_2.csv": log(29, 4), "b_1.csv": log(39, 6)}
    source = opened(files, "{label}_{take}.csv")
    assert np.asarray(source.mask).sum(1).tolist() == [5, 4, 6] and source.task.lengths
    assert xs(source)[2] == [39, 38, 37, 36, 35, 34]
    assert len(opened({}, "{label}_{take}.csv", BY_STEP).inputs[0]) == 15
    with pytest.warns(UserWarning, match="longer than the model's 6 rows, and cut: c.csv has 7"):
        assert len(opened({"c.csv": log(9, 7)}, "c.csv", task=source.task).inputs[0]) == 1
    with pytest.raises(NnjaxError, match=r"has just one recording.*set window"):
        opened({}, "{label}_1.csv")


def test_a_row_of_numbered_columns_is_a_series_for_a_model_that_needs_one(opened):
    rows = np.random.default_rng(0).normal(size=(2, 17)).round(2)
    files = {"a.tsv": "\n".join("\t".join(map(str, row)) for row in rows)}
    source = opened(files, "a.tsv", label=("0",))
    np.testing.assert_array_equal(source.inputs[0], np.float32(rows[:, 1:, None]))
    assert opened({}, "a.tsv", task=source.task).inputs[0].shape == (2, 16, 1)
    assert opened({}, "a.tsv", BY_STEP, label=("0",)).inputs[0].shape == (2, 16)
    assert opened({}, "a.tsv", label=("0",), shape=(8, 2)).inputs[0].shape == (2, 8, 2)
    with pytest.raises(NnjaxError, match=r"shape is \[5, 3\], but a row has 16 inputs"):
        opened({}, "a.tsv", label=("0",), shape=(5, 3))


@pytest.mark.parametrize(
    ("outputs", "targets"),
    [
        ((1, 1), [[15], [25], [24]]),
        ((1, 2), [[16, 15], [26, 25], [25, 24]]),
        ((1, 2, 1), [[[16], [15]], [[26], [25]], [[25], [24]]]),
        ((1, 3, 1), [[[17], [16], [15]], [[27], [26], [25]], [[26], [25], [24]]]),
    ],
)
def test_a_forecasts_targets_lie_past_its_window(opened, either_way, outputs, targets):
    files = {"a.csv": log(19, 5), "b.csv": log(29, 6)}
    source = opened(files, window=3, horizon=2, label=("x",))
    assert xs(source) == [[19, 18, 17], [29, 28, 27], [28, 27, 26]]
    assert np.asarray(source.read_labels(outputs, "mse")[0]).tolist() == targets
    assert source.spans.stop.tolist() == [5, 5, 6]
    assert source.baselines["last_value_mae"] == (1.5 if outputs[1] == 2 else 2)


def test_forecasts_say_their_rows_and_go_past_the_end(opened):
    task = opened({"a.csv": log(19, 6)}, "a.csv", window=3, horizon=2, label=("x",)).task
    source = opened({}, "a.csv", task=dataclasses.replace(task, stride=2))
    assert [own[-1] for own in xs(source)] == [17, 15, 14]
    assert source.placed(np.zeros((3, 1)))[1]["row"].tolist() == [4, 6, 7]
    outputs, places = source.placed(np.arange(6).reshape(3, 2))
    assert (outputs.ravel().tolist(), places["row"].tolist()) == ([*range(6)], [3, 4, 5, 6, 6, 7])


def test_a_forecast_skips_a_missing_target(opened):
    text = log(19, 7).replace("15,", ",")
    with pytest.warns(UserWarning):
        source = opened({"a.csv": text}, "a.csv", window=3, horizon=1, label=("x",))
    assert source.read_labels((1, 1), "mse")[0].ravel().tolist() == [16, 14, 13]
    assert source.baselines["last_value_mae"] == 1
    with pytest.raises(NnjaxError, match="line 6, column 'x' is '', a missing label"):
        source.read_labels((1, 3, 1), "mse")


def test_labels_may_be_in_a_file_of_their_own(opened):
    files = {"X.txt": " 1.5  2.5\n 3.5  4.5\n 5.5  6.5\n", "y.txt": "2\n1\n2\n", "short.txt": "1\n"}
    source = opened(files, "X.txt", BY_STEP, label=("y.txt",))
    assert source.task.columns == ("0", "1")
    assert source.read_labels((1, 2), "cross_entropy")[0].tolist() == [1, 0, 1]
    with pytest.raises(NnjaxError, match=r"short\.txt: it has 1 rows.*table's 3 rows"):
        opened({}, "X.txt", BY_STEP, label=("short.txt",))
