"""Text, missing values and large numbers in a table's columns, from CSV and from Parquet."""

import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nnjax import NnjaxError
from nnjax.data.sources.registry import open_source
from nnjax.data.sources.source import Selection
from nnjax.nn.task import Holdout, Section, Task

PETS = "size,coat,kind\n1,short,cat\n2,long,dog\n10,short,cat\n4,none,dog\n"


@pytest.fixture
def opened(tmp_path):
    def opened(content, task=None, **selection):
        """For training or, given a task, for predicting."""
        path = tmp_path / ("t.csv" if isinstance(content, str) else "t.parquet")
        if isinstance(content, str):
            path.write_text(content, "utf-8")
        else:
            pq.write_table(pa.table(content), path, row_group_size=3)
        training = {} if task else {"label": ("kind",), "divide": lambda *_: None}
        return open_source(path, Selection(**training | selection), task)

    return opened


def column(name, cells, delimiter=","):
    rows = (f"{cell}{delimiter}{i % 2}" for i, cell in enumerate(cells))
    return "\n".join([f"{name}{delimiter}kind", *rows])


def test_text_gives_a_feature_for_each_category_in_the_columns_place(opened):
    source = opened(PETS, inputs=("coat", "size"))
    assert source.task.categories == (("long", "none", "short"), ())
    assert source.inputs[0].tolist() == [[0, 0, 1, 1], [1, 0, 0, 2], [0, 0, 1, 10], [0, 1, 0, 4]]


def test_only_the_rows_that_train_are_fitted_to(opened):
    with pytest.warns(UserWarning, match="1 in 'coat', such as 'none'"):
        task = opened(PETS, divide=lambda *_: Holdout((Section(4, 0.25),))).task
    assert (task.categories[1], task.fills[0]) == (("long", "short"), 2)
    with pytest.warns(UserWarning, match="1 in 'coat', such as 'long'"):
        first_held_out = Holdout((Section(1, 0.9), Section(1, 0)))
        task = opened(PETS, window=2, divide=lambda *_: first_held_out).task
    assert (task.categories[1], task.fills[0]) == (("none", "short"), 7)


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "#N/A", "NaN", "null", "?", "<NA>"])
def test_missing_values_are_filled_and_counted(opened, gap):
    with pytest.warns(UserWarning, match="missing values: 1 in 'size', 1 in 'coat'"):
        source = opened(f"{PETS}{gap},{gap},cat\n")
    assert (source.inputs[0][-1].tolist(), source.counts) == ([3, 0, 0, 0], {"missing": 2})


def test_new_rows_are_read_with_what_training_fitted(opened):
    task = opened(PETS).task
    with pytest.warns(UserWarning) as caught:
        source = opened("Coat;Size\n7;None\nLONG;0,5\n", task)
    assert source.inputs[0].tolist() == [[3, 0, 0, 0], [0.5, 1, 0, 0]]
    assert (source.counts, len(caught)) == ({"missing": 1, "unseen": 1}, 2)
    reordered = opened(PETS, task, inputs=("coat", "size"))
    assert reordered.inputs[0][0].tolist() == [1, 0, 0, 1]
    renamed = opened("fur,cm\nlong,5\n", task, inputs=("cm", "fur"))
    assert renamed.inputs[0].tolist() == [[5, 1, 0, 0]]


@pytest.mark.parametrize(
    ("text", "task", "message"),
    [
        ("a,b\n1,\n", Task(columns=("a", "b")), "line 2, column 'b' is '', a missing value"),
        ("a,b\n1,red\n", Task(columns=("a", "b")), "line 2, column 'b' is 'red', which is not"),
        ("x,y\n1,2\n", Task(columns=("x", "X")), "unknown column 'X'"),
    ],
)
def test_a_model_takes_only_what_it_can_place(opened, text, task, message):
    with pytest.raises(NnjaxError, match=message):
        opened(text, task)


def test_names_may_be_spelt_as_another_tool_does(opened):
    source = opened("Bill Depth,bill.length\n1,2\n", Task(columns=("bill_length", "bill_depth")))
    assert source.inputs[0].tolist() == [[2, 1]]


def test_ids_and_dates_are_refused_with_the_line_that_drops_them_all(opened):
    rows = (f"p{i},Mar {i % 2 + 1} 2024,{i % 7},x,{i % 2}" for i in range(20))
    text = "\n".join(['"the ""id""",day,size,note,kind', *rows])
    with pytest.raises(NnjaxError, match="20 different values in 20 rows") as raised:
        opened(text, drop=("note",), inputs=('the "id"', "day", "size"))
    assert r'drop = ["note", "the \"id\"", "day"] under [data]' in str(raised.value)
    assert opened(text, drop=("note", 'the "id"', "day")).task.columns == ("size",)
    with pytest.raises(NnjaxError, match="65 different values"):
        opened(column("town", [f"t{i % 65}" for i in range(650)]))


def test_a_column_that_counts_the_rows_is_pointed_out_unless_it_was_chosen(opened):
    with pytest.warns(UserWarning, match=r'counts the rows.*drop = \["id"\]'):
        opened(column("id", range(1, 31)))
    assert opened(column("id", range(1, 31)), inputs=("id",)).task.columns == ("id",)


def test_columns_may_be_declared_categories(opened):
    text = column("children", ["0", "10", "2", "3+"])
    with pytest.raises(NnjaxError, match=r"line 5.*'3\+'.*list it in categories"):
        opened(text)
    task = opened(text, categories=("children",)).task
    assert task.categories == (("0", "2", "10", "3+"),)
    assert opened("children\n2.0\n", task).inputs[0].tolist() == [[0, 1, 0, 0]]
    with pytest.raises(NnjaxError, match="The limit is 4,096"):
        opened(column("id", range(5000)), categories=("id",))


@pytest.mark.parametrize(
    "cells",
    [
        ["-", "-", "-", "7"],
        ["#DIV/0!", "#DIV/0!", "7.5"],
        ["unknown"] * 5 + ["1.5", "2"],
        ["1.5 kg", "2.5 kg"],
        ["(5)", "(7)"],
    ],
)
def test_amounts_do_not_pass_for_categories(opened, cells):
    with pytest.raises(NnjaxError, match=r"line 2, column 'a' .* not a plain"):
        opened(column("a", cells))


def test_two_spellings_of_a_category_are_pointed_out(opened):
    with pytest.warns(UserWarning, match="'Long' and 'long' count as two categories of 'coat'"):
        opened(PETS + "1,Long,cat\n")


def test_thousands_need_the_file_to_show_its_decimal_mark(opened):
    with pytest.warns(UserWarning, match="line 2, column 'a' is '3.750'.*thousands"):
        source = opened("a;b;kind\n3.750;1,5;cat\n900;2;dog\n")
    assert source.inputs[0].tolist() == [[3750, 1.5], [900, 2]]
    with pytest.raises(NnjaxError, match="one decimal mark"):
        opened(column("a", ["2,5", "3.125"], ";"))


@pytest.mark.parametrize("start", [1_700_000_000, 10**18 + 7, 10**25])
def test_numbers_that_float32_cannot_tell_apart_are_refused(opened, start):
    with pytest.raises(NnjaxError, match=r'float32.*drop = \["t"\]'):
        opened(column("t", range(start, start + 50)))


def test_large_numbers_that_float32_can_tell_apart_pass(opened):
    for cells in ([1_700_000_001 + 86_400 * i for i in range(9)], [0.3, 0.1 + 0.2], [10**18] * 2):
        np.testing.assert_allclose(opened(column("t", cells)).inputs[0][:, 0], cells, 1e-7)
    with pytest.warns(UserWarning, match="blurs"):
        opened(column("t", range(1_700_000_000, 1_700_010_000, 7)))


def test_parquet_gives_what_the_same_csv_does(opened):
    table = {
        "size": pa.array([1, 2, None, 4], pa.uint8()),
        "coat": pa.array(["short", None, " long", "short"]).dictionary_encode(),
        "tame": [True, False, None, True],
        "price": [decimal.Decimal(text) for text in ("1.5", "2", "0.25", "8")],
        "mass": pa.array([0.5, np.nan, 2, 3], pa.float32()),
        "age": ["1", "2", "NA", "4"],
        "kind": [0, 1, 0, 1],
        "__index_level_0__": [9, 3, 5, 4],
    }
    text = """size,coat,tame,price,mass,age,kind
    1,short,true,1.5,0.5,1,0
    2,,false,2,,2,1
    ,long,,0.25,2,,0
    4,short,true,8,3,4,1"""
    with pytest.warns(UserWarning, match="; 5 in all"):
        found, wanted = opened(table), opened(text)
    assert found.task == wanted.task
    np.testing.assert_array_equal(found.inputs[0], wanted.inputs[0])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([[1], [2]], r'holds list.*drop = \["odd"\]'),
        ([b"\xff", b"a"], "holds binary"),
        ([1.0, np.inf], "row 2, column 'odd' is 'inf'"),
    ],
)
def test_a_parquet_column_that_cannot_be_an_input_can_be_dropped(opened, cells, message):
    table = {"size": [1, 2], "odd": cells, "kind": ["a", "b"]}
    with pytest.raises(NnjaxError, match=message):
        opened(table)
    assert opened(table, drop=("odd",)).inputs[0].tolist() == [[1], [2]]


def test_parquet_that_is_damaged_or_would_explode_is_refused(opened, tmp_path):
    (tmp_path / "bad.parquet").write_text(PETS)
    with pytest.raises(NnjaxError, match="not a Parquet file"):
        open_source(tmp_path / "bad.parquet", Selection())
    repeated = pa.DictionaryArray.from_arrays(np.zeros(50_000, np.int32), ["x" * 100_000])
    pq.write_table(pa.table({"a": repeated}), tmp_path / "big.parquet", store_schema=False)
    with pytest.raises(NnjaxError, match="would unpack"):
        open_source(tmp_path / "big.parquet", Selection())


def test_a_row_number_that_gives_the_label_away_is_refused(opened):
    text = "\n".join(["ring,size,kind", *(f"{500 + i},{i % 7},{i // 10}" for i in range(30))])
    with pytest.raises(NnjaxError, match=r"'ring' counts the rows.*gives the label away"):
        opened(text)
    assert opened(text, inputs=("ring", "size")).inputs[0].shape == (30, 2)
