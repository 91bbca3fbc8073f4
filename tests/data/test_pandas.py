"""pandas objects are read in their order, whatever their index says."""

import numpy as np
import pytest

from laminax import data
from laminax.data.tables import Row, write_table
from laminax.data.tables.labels import read_labels
from laminax.errors import DataError

pandas = pytest.importorskip("pandas")

ROWS = [{"text": "c", "n": 7}, {"text": "a", "n": 8}, {"text": "b", "n": 9}]


@pytest.fixture(params=[[2, 0, 1], [10, 20, 30], [0, 0, 1], ["x", "y", "z"]], ids=str)
def frame(request):
    return pandas.DataFrame(ROWS, index=request.param)


def test_examples_come_in_the_order_of_the_rows(frame):
    assert list(data.Examples(frame["text"])()) == ["c", "a", "b"]
    assert list(data.Examples((frame["text"], frame["n"]))()) == [("c", 7), ("a", 8), ("b", 9)]
    assert list(data.Examples(dict(frame))()) == list(data.Examples(frame)()) == ROWS


def test_a_frame_is_a_stream_of_rows_and_not_of_column_names(frame):
    assert list(data.Serial(lambda _: frame)()) == list(data.UnBatch()([frame])) == ROWS
    assert [batch["n"].tolist() for batch in data.Batch(2)(frame)] == [[7, 8], [9]]


def test_a_frame_with_numbered_columns_gives_its_rows():
    frame = pandas.DataFrame(np.array([[1, 2], [3, 4]]))
    assert list(data.Examples(frame)()) == [{0: 1, 1: 2}, {0: 3, 1: 4}]
    with pytest.raises(DataError, match="columns with different names"):
        data.Examples(frame.set_axis(["a", "a"], axis=1))


def test_settings_in_a_series_are_taken_in_order():
    boundaries, sizes = pandas.Series([2, 8], index=[1, 0]), pandas.Series([2, 1], index=[1, 0])
    batches = data.BucketByLength(boundaries, sizes)([([1, 2],), ([1] * 5,), ([3],)])
    assert [x.shape for (x,) in batches] == [(1, 8), (2, 2)]
    names = pandas.Series(["pos", "neg"], index=[1, 0])
    assert read_labels([Row("a.csv", 2, {"y": "neg"})], "y", names=names).targets.tolist() == [1]


def test_a_vocabulary_is_not_learnt_from_column_names(frame):
    assert data.train_bpe(frame["text"], 260).definition == data.train_bpe(list("abc"), 260).definition
    with pytest.raises(DataError, match="Give one column"):
        data.train_bpe(frame, 260)


def test_the_rows_of_a_frame_can_be_written(frame, tmp_path):
    with write_table(tmp_path / "a.csv", frame.columns) as writer:
        for _, row in frame.iterrows():
            writer.write(row)
    assert (tmp_path / "a.csv").read_text() == "text,n\nc,7\na,8\nb,9\n"
