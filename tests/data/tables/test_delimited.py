import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nnjax
from nnjax import nn
from nnjax.data.sources.registry import open_source
from nnjax.data.sources.source import Selection

CLEAN = "width,height,kind\n1.5,20,cat\n-0.25,3000,dog\n2,0.004,cat\n"
TWO_CLASSES = (nn.FullyConnected(2),)
INPUTS = np.float32([[1.5, 20], [-0.25, 3000], [2, 0.004]])


@pytest.fixture
def read(tmp_path):
    def read(text, loss="cross_entropy", layers=TWO_CLASSES, **selection):
        path = tmp_path / "mes données.CSV"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        defaults = {"label": ("kind",), "divide": lambda *_: None}
        source = open_source(path, Selection(**defaults | selection))
        dataset, task = source.labelled(
            nnjax.Model.create(nn.Sequential(*layers), *source.inputs), loss
        )
        return dataset.examples, task

    return read


def numbered(text, header):
    first, *rows = text.splitlines()
    return "\n".join([header + first, *(f'"{i}",{row}' for i, row in enumerate(rows))])


AS_SAVED = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "single spaces": CLEAN.replace(",", " "),
    "aligned": "Pets by kind, as measured\n" + CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "NumPy's savetxt": "# " + CLEAN.replace(",", " "),
    "R's write.table": numbered(CLEAN, "").replace(",", " "),
    "serial monitor": "".join(f"09:15:02.123 -> {line}\n" for line in CLEAN.splitlines()),
    "restarted board": CLEAN.replace("dog\n", "dog\nwidth,height,kind\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"')
    .replace("-0.25", '"-0,25"')
    .replace("0.004", '"0,004"'),
    "title": "Pets, by kind,,\nsep=,\n\n" + CLEAN,
    "title that names the label": "Kind,,\n" + CLEAN,
    "empty rows": CLEAN.replace("cat\n", "cat\n\n,,\n  \n"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace(",cat", ', "cat"').replace(",kind", ', "kind"'),
    "upper-case header": CLEAN.replace("kind", "KIND"),
    "pandas index": numbered(CLEAN, ","),
    "pandas index, saved twice": numbered(numbered(CLEAN, "Unnamed: 0,"), "Unnamed: 0.1,"),
    "index of joined frames": numbered(CLEAN, ",").replace('"2"', "0"),
    "wrapped name": CLEAN.replace("height", '"height\n"'),
    "quote in the title": '"Pets, 5" and up\n3" wide\n' + CLEAN,
    "R row names": numbered(CLEAN, ""),
    "bare row numbers": numbered(CLEAN, "").replace('"', ""),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas on rows": CLEAN.replace("cat", "cat,").replace("dog", "dog,"),
    "thousands": CLEAN.replace("3000", '"3,000.0"'),
    "thousands with decimal commas": CLEAN.replace(",", ";")
    .replace(".", ",")
    .replace("3000", "3.000,0"),
    "thousands by a space": CLEAN.replace("3000", "3\u00a0000"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "exponents": CLEAN.replace("3000", "3E+03").replace("20", "+20.0"),
}


@pytest.mark.parametrize("text", AS_SAVED.values(), ids=AS_SAVED)
def test_a_table_as_people_save_it(read, text):
    examples, task = read(text)
    np.testing.assert_array_equal(examples.inputs[0], INPUTS)
    assert (examples.labels.tolist(), task.classes, task.columns) == (
        [0, 1, 0],
        ("cat", "dog"),
        ("width", "height"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("width,kind\n", "no rows"),
        (CLEAN.split("\n", 1)[1], "Add a header"),
        (CLEAN.replace("kind", "kinds"), "unknown column 'kind'. Did you mean 'kinds'"),
        (CLEAN.replace("height", "width"), "two columns are named 'width'"),
        (CLEAN.replace("height,", ""), "2 names, but the rows have 3"),
        (CLEAN.replace("height", ""), "column 2 holds values but has no name"),
        ("title\n\n" + CLEAN.replace("\n2,", "\n\n2O,"), "line 7, column 'width' is '2O'"),
        (CLEAN.replace("3000", "-inf"), "line 3, column 'height' is '-inf'"),
        ("a,kind\n5%,cat\n7%,dog\n", "line 2, column 'a' is '5%'"),
        ("a,kind\n$5,cat\n$7,dog\n", r"line 2, column 'a' is '\$5'"),
        ("a,kind\ntensor(0.5),cat\n[1.5],dog\n", r"line 2, column 'a' is 'tensor\(0.5\)'"),
        ("a,b,kind\n1,,cat\n2,NA,dog\n", r'no value in the rows that train.*drop = \["b"\]'),
        (CLEAN.replace("3000", "1e39"), "'1e39', which is not a plain, finite"),
        (CLEAN.replace("3000", "3 kg"), "line 3, column 'height' is '3 kg'"),
        (CLEAN.replace("3000", '"3,000"'), "one decimal mark"),
        ('a,kind\n"3,000",cat\n12,dog\n', "decimals or thousands"),
        ("a;kind\n3.000;cat\n12;dog\n", "decimals or thousands"),
        (CLEAN.replace(",dog", ""), "line 3 has 2 cells where 3"),
        ("a,kind\n1,\n2,NA\n", "no row has a label: line 2, column 'kind' is ''"),
        (CLEAN + "1,1,Cat\n1,1,dog\n", "3 classes.*rarest is 'Cat', at line 5"),
        ("a,kind\n18,2,cat\n17,1,dog\n", "2 names, but the rows have 3"),
        ("a,kind\n1,5,cat\n2,25,dog\n", "numbers with a decimal comma in quotes"),
        (CLEAN.replace("dog", '"dog'), "line 3: a quote opens"),
        (CLEAN.replace("dog", "cat"), "every label is 'cat'"),
        ("day,kind\n2024-03-01,cat\n", r'drop = \["day"\]'),
        ("day,kind\n01.03.2024,cat\n", r'dates or times.*drop = \["day"\]'),
        (CLEAN.replace("dog", "chèvre").encode("cp1252"), "line 3 is not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_its_place(read, text, message):
    with pytest.raises(nnjax.NnjaxError, match=f"mes données.CSV: .*{message}"):
        read(text)


def test_labels_are_names_even_when_they_look_like_numbers(read):
    text = "a,kind\n1,10\n2,-1\n3,9\n4,007\n"
    examples, task = read(text, layers=[nn.FullyConnected(4)])
    assert (task.classes, examples.labels.tolist()) == (("-1", "007", "9", "10"), [3, 0, 2, 1])
    examples, task = read(text, loss="mse", layers=[nn.FullyConnected(1)])
    assert (task.classes, examples.labels.ravel().tolist()) == ((), [10, -1, 9, 7])


def test_labels_with_decimal_commas_keep_their_order(read):
    examples, _ = read("a;kind\n1;10,5\n2;2,5\n3;3\n", layers=[nn.FullyConnected(3)])
    assert examples.labels.tolist() == [2, 0, 1]


def test_rows_above_the_header_are_not_lost_in_silence(read):
    with pytest.warns(UserWarning, match="header is in line 2, so line 1 is skipped"):
        read("7,8,dog\n" + CLEAN)


def test_numpys_header_names_the_first_column(read):
    examples, _ = read("# kind,a\ncat,1\ndog,2\n")
    assert (examples.inputs[0].tolist(), examples.labels.tolist()) == ([[1], [2]], [0, 1])


def test_outputs_without_a_class_are_pointed_out(read):
    with pytest.warns(UserWarning, match="5 outputs, but the labels name only 2"):
        read(CLEAN, layers=[nn.FullyConnected(5)])


def test_columns_are_chosen_by_name(read):
    np.testing.assert_array_equal(
        read(CLEAN, inputs=("height", "Width"))[0].inputs[0], INPUTS[:, ::-1]
    )
    np.testing.assert_array_equal(read(CLEAN, drop=("width",))[0].inputs[0], INPUTS[:, 1:])
    with pytest.raises(nnjax.NnjaxError, match="kind is an input, and also the label"):
        read(CLEAN, inputs=("width", "kind"))


def test_windows_keep_every_row(read):
    examples, _ = read(CLEAN, window=2)
    assert examples.mask.tolist() == [[True, True], [True, False]]
    np.testing.assert_array_equal(examples.inputs[0][examples.mask], INPUTS)
    assert examples.labels[examples.mask].tolist() == [0, 1, 0]
    pooled, _ = read(CLEAN, window=2, layers=[nn.MeanOverTime(), nn.FullyConnected(2)])
    assert pooled.labels.tolist() == [1, 0]


BARE = CLEAN.split("\n", 1)[1]
WITHOUT_HEADER = {
    "commas": BARE,
    "tabs": BARE.replace(",", "\t"),
    "decimal commas": BARE.replace(",", ";").replace(".", ","),
    "aligned": "  " + BARE.replace(",", "    ").replace("\n", "  \n "),
    "spaces and tabs": BARE.replace(",2", "  2")
    .replace(",3", "  3")
    .replace(",0", "  0")
    .replace(",", "\t"),
    "title": "Starting the IMU\n\n" + BARE,
    "padded title": "Pets,,\n" + BARE,
    "trailing commas": BARE.replace("\n", ",\n"),
    "closing semicolons": BARE.replace("\n", ";\n"),
    "dashes between gestures": "\n-,-,-\n" + BARE.replace("dog\n", "dog\n\n-,-,-\n"),
}


@pytest.mark.parametrize("text", WITHOUT_HEADER.values(), ids=WITHOUT_HEADER)
def test_a_table_without_a_header_keeps_its_first_row(read, text):
    examples, task = read(text, label=("2",))
    np.testing.assert_array_equal(examples.inputs[0], INPUTS)
    assert (examples.labels.tolist(), task.columns) == ([0, 1, 0], ("0", "1"))


@pytest.mark.parametrize(
    ("text", "label", "rows"),
    [
        ("0,1\n5,a\n7,b\n", "1", 2),
        ("2,0,1\na,5,6\nb,7,8\n", "2", 2),
        ("0,1,2,3\n5,6,7,0\n8,9,9,1\n", "3", 2),
        ("2019,2020\n5,1\n7,0\n", "2020", 2),
        ("5,1\n0,1\n3,0\n", "1", 3),
        ("1,0,7\n4,3,1\n1,6,0\n", "0", 3),
        ("p,x,s\ne,x,y\np,b,s\n", "0", 3),
        ("NA,2.5,a\n1,3.5,b\n", "2", 2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*missing values")
def test_columns_may_be_named_by_numbers_but_data_is_no_header(read, text, label, rows):
    assert read(text, label=(label,))[0].size == rows


def test_rows_that_end_in_semicolons_may_share_a_line_or_have_a_comma_more(read):
    text = "a,1.5,2.5;\n" * 60 + "b,3.5,4.5;a,5.5,6.5;\nb,7.5,8.5,;\nb,9.5,;\n"
    with pytest.warns(UserWarning, match="missing"):
        inputs = read(text, label=("0",))[0].inputs[0]
    assert inputs[60:].tolist() == [[3.5, 4.5], [5.5, 6.5], [7.5, 8.5], [9.5, 2.5]]


@pytest.mark.parametrize("mark", [",", "\t", " ", ", "])
def test_lines_for_the_serial_plotter_name_their_columns(read, mark):
    text = "x:1.5,y:-2,kind:0\nx:3,y:4.5,kind:1\n".replace(",", mark)
    examples, task = read(text)
    assert (examples.inputs[0].tolist(), task.columns) == ([[1.5, -2], [3, 4.5]], ("x", "y"))
    with pytest.raises(nnjax.NnjaxError, match="line 61"):
        read(text * 30 + "y:1,x:2,kind:0\n")


def test_a_first_row_that_is_cut_short_is_not_lost_in_silence(read):
    with pytest.warns(UserWarning, match="line 1 has 2 cells where the rows have 3"):
        read("0,dog\n" + BARE, label=("2",))


def test_spaces_among_numbers_do_not_outweigh_a_header_with_commas(read):
    examples, _ = read("a,b,kind\n1 250,5.5,0\n2 500,6.5,1\n")
    assert examples.inputs[0].tolist() == [[1250, 5.5], [2500, 6.5]]


def test_a_bad_cell_does_not_make_the_first_row_a_header(read):
    with pytest.raises(nnjax.NnjaxError, match="line 1, column '1' is '#DIV/0!'"):
        read(BARE.replace("20", "#DIV/0!"), label=("2",))


def test_a_first_row_that_may_be_either_needs_the_key(read):
    text = "0,1\n1,0\n2,1\n"
    with pytest.raises(nnjax.NnjaxError, match=r"line 1 \(0, 1\) may number the columns"):
        read(text, label=("1",))
    assert [read(text, label=("1",), header=own)[0].size for own in (True, False)] == [2, 3]


def test_new_rows_without_a_header_may_lack_the_label(read, tmp_path):
    _, task = read("a,5,6\nb,7,8\n", label=("0",))
    for text in ("a,1,2\nb,3,4\n", "1,2\n3,4\n"):
        (tmp_path / "new.csv").write_text(text)
        source = open_source(tmp_path / "new.csv", Selection(), task)
        assert source.inputs[0].tolist() == [[1, 2], [3, 4]]


def test_labels_and_inputs_share_the_decimal_mark(read):
    text, regression = "a\tb\n1,5\t1.250\n2,5\t987\n", ("mse", [nn.FullyConnected(1)])
    with pytest.warns(UserWarning, match="taken to separate thousands"):
        assert read(text, *regression, label=("b",))[0].labels.tolist() == [[1250], [987]]
        assert read(text, *regression, label=("a",))[0].inputs[0].tolist() == [[1250], [987]]
    examples, _ = read(text.replace(",", "."), *regression, label=("b",))
    assert examples.labels.tolist() == [[1.25], [987]]


def test_a_row_of_totals_is_refused_in_training(read):
    rows = "".join(f"{i},{i % 7},{i % 3 / 2},{i % 5}\n" for i in range(30))
    text, regression = f",a,b,kind\n{rows}", ("mse", [nn.FullyConnected(1)])
    read(text, *regression)
    with pytest.raises(nnjax.NnjaxError, match="line 32 holds the sums of the rows above"):
        read(f"{text}Total,85,15,60\n", *regression)
    with pytest.warns(UserWarning, match="line 32 holds the sums of the rows above"):
        read(f"{text}Total,85,15,60\n", *regression, is_resumed=True)


def test_a_row_of_totals_is_refused_in_one_of_many_files(tmp_path):
    rows = "a,b\n" + "".join(f"{i % 7},{i % 3 / 2}\n" for i in range(30))
    for name, last in [("cat", ""), ("dog", "85,15\n"), ("owl", "")]:
        (tmp_path / f"{name}.csv").write_text(rows + last)
    with pytest.raises(nnjax.NnjaxError, match=r"dog\.csv: line 32 holds the sums"):
        open_source(tmp_path, Selection(label=("label",), divide=lambda *_: None))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_durations_are_seconds_in_whatever_unit_they_were_saved(unit, tmp_path):
    waits = pa.array([90, 3], pa.duration("s")).cast(pa.duration(unit))
    pq.write_table(pa.table({"wait": waits}), tmp_path / "t.parquet")
    assert open_source(tmp_path / "t.parquet", Selection()).inputs[0].tolist() == [[90], [3]]
