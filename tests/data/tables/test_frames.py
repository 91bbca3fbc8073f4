"""Tables in memory read as their CSV files do."""

import datetime
import decimal
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from laminax.data.tables import open_table
from laminax.data.tables.labels import read_labels
from laminax.errors import DataError

ROWS = [
    {"text": "NA", "label": "Glad", "stars": 5, "weight": 0.9},
    {"text": None, "label": "Sad", "stars": None, "weight": 0.1},
    {"text": "=é 好", "label": "Sad", "stars": 1, "weight": None},
]
ARROW = pa.Table.from_pylist(ROWS)
ARROW = ARROW.set_column(3, "weight", ARROW["weight"].cast("float32"))
TYPES = {"label": "category", "stars": "Int64", "weight": "float32"}


def pandas_frame():
    return pd.DataFrame(ROWS, index=[7, 0, 3]).astype(TYPES)


def polars_frame():
    polars = pytest.importorskip("polars")
    return polars.DataFrame(ROWS, schema_overrides={"label": polars.Categorical, "weight": polars.Float32})


def dataset():
    return pytest.importorskip("datasets").Dataset(ARROW)


@pytest.mark.parametrize(
    "make",
    [
        pandas_frame,
        lambda: ROWS,
        lambda: ARROW,
        lambda: pa.Table.from_pandas(pandas_frame()),
        pytest.param(polars_frame, marks=pytest.mark.peers),
        pytest.param(dataset, marks=pytest.mark.peers),
        pytest.param(lambda: dataset().with_format("pandas"), marks=pytest.mark.peers),
        pytest.param(lambda: dataset().select([2, 0, 1]).select([1, 2, 0]), marks=pytest.mark.peers),
        pytest.param(lambda: dataset().to_iterable_dataset(), marks=pytest.mark.peers),
    ],
)
def test_every_kind_gives_the_same_plain_values(read, make):
    assert repr(read(make())) == repr(ROWS)


def test_a_dataframe_and_a_list_need_no_pyarrow(read, monkeypatch):
    frame = pd.DataFrame({"text": ["a", 7]}, dtype=object)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert read(frame, "text") == read([{"text": "a"}, {"text": 7}], "text") == [("a",), ("7",)]


def outcome(table):
    try:
        with open_table(table, {"--text": "text", "--label": "label"}) as opened:
            rows = list(opened)
        labels = read_labels(rows, "label")
        return [(row.line, row.text("text")) for row in rows], labels.names, labels.targets.tolist()
    except DataError as error:
        return str(error).replace("<DataFrame>", "TABLE").replace(str(table), "TABLE")


TEXTS = ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a", None, np.nan, pd.NA], "label": pd.Categorical(list("yxyx"), list("zyx"))}, None),
        ({" Text ": [1.5, 2.0, np.nan, 4.0], "LABEL": pd.Categorical([10, 2, 10, 2])}, None),
        ({"text": TEXTS, "label": np.float32([0.1, 0.9, 1.234, 2])}, None),
        ({"text": ["a", None, "c", "d"], "label": [1, None, 0, 1]}, None),
        ({"text": pd.to_datetime(["2020-01-02", None, "2021-03-04", None]), "label": [0, 1, 1, 0]}, None),
        ({"text": TEXTS, "label": pd.Categorical(["x", None, "y", None])}, 'line 3: "label" is empty'),
        ({"text": TEXTS, "label": pd.array([1, 0, None, 1], "Int64")}, 'line 4: "label" is empty'),
        ({"text": TEXTS, "label": ["x", "X", "y", "y"]}, "differs only in case"),
        ({"text": TEXTS, "mood": TEXTS}, 'no column "label". Its columns are: text, mood.'),
        ({"text": TEXTS, "Label": TEXTS, "LABEL": TEXTS}, '2 columns named "label"'),
        ({"text": [], "label": []}, "a header but no rows"),
        ({"text": ["a" * 1_000_001], "label": [1]}, "over the limit"),
    ],
)
def test_a_dataframe_gives_the_result_of_its_csv_file_or_the_same_message(tmp_path, columns, message):
    frame = pd.DataFrame(columns)
    frame.index = [9, 2, 2, 0][: len(frame)]
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert (found := outcome(frame)) == outcome(tmp_path / "a.csv")
    assert message in found if message else isinstance(found, tuple)


def test_truth_values_are_the_same_labels_in_a_frame_and_in_its_file(tmp_path):
    (frame := pd.DataFrame({"label": [True, False]})).to_csv(tmp_path / "a.csv", index=False)
    with open_table(frame) as typed, open_table(tmp_path / "a.csv", ["label"]) as written:
        names = read_labels(typed, "label").names
        assert read_labels(written, "label", names=names).targets.tolist() == [1, 0]


def test_an_index_is_a_column_only_if_it_has_a_name_of_its_own(read):
    frame = pd.DataFrame({"id": [5], "text": ["a"]})
    assert read(frame.set_index("id")) == read(frame.set_index("id", drop=False)) == [{"id": 5, "text": "a"}]


def test_columns_with_no_name_or_the_same_one_are_kept(read):
    assert read(pd.DataFrame([[1, 2, 3, 4]], columns=["a", "a", "", 0])) == [
        {"a": 1, "a_2": 2, "column_3": 3, "0": 4}
    ]


def test_a_key_of_any_dict_is_a_column_and_empty_rows_are_skipped_with_a_warning(read, caplog):
    assert read([{"a": 1}, {}, {"b": np.arange(2)}]) == [{"a": 1, "b": None}, {"a": None, "b": [0, 1]}]
    assert "<list>: empty rows are skipped, the first at line 3." in caplog.text


def test_values_that_json_lacks_read_as_their_text(read):
    values = ["é".encode(), decimal.Decimal("1.50"), datetime.date(2020, 1, 2), np.datetime64(0, "ns")]
    texts = read([{"text": it} for it in values], "text")
    assert texts == [("é",), ("1.50",), ("2020-01-02",), ("1970-01-01",)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "<list> is empty"),
        (["good", "bad"], "<list>, line 2: a row must be a dict.* got 'good'"),
        ({"train": ROWS, "test": ROWS}, "Its keys are: train, test. Choose one"),
        (iter(ROWS), "can be read only once"),
        (None, "<NoneType> is not a table"),
        (pd.Series(["good"]), "<Series> cannot be read as a table"),
    ],
)
def test_what_is_no_table_is_refused(read, given, message):
    with pytest.raises(DataError, match=message):
        read(given)


def test_a_frame_is_not_copied():
    frame = pd.DataFrame({"text": pd.array(["a" * 4000] * 5000, "string[pyarrow]")})
    tracemalloc.start()
    with open_table(frame) as table:
        size = sum(len(row.text("text")) for row in table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 20_000_000
    assert peak < size / 5
