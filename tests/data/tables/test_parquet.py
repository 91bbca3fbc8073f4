"""Reading and writing Parquet."""

import datetime
import decimal
import gzip
import random
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from laminax.data.tables import open_table, write_table
from laminax.data.tables import parquet as ours
from laminax.errors import DataError, MissingExtraError

ROW = {
    "text": "=é 好",
    "id": 2**62,
    "when": datetime.datetime(2020, 1, 2, 3, 4),
    "price": decimal.Decimal("1.50"),
    "image": b"\xff\x00",
    "spans": [{"start": 1, "label": "LOC"}],
    "ok": True,
}


def written(path, values):
    with write_table(path, ["a"]) as writer:
        for value in values:
            writer.write({"a": value})
    return parquet.read_table(path)["a"].to_pylist()


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gzip", "a.csv", "part-0"])
def test_a_file_is_known_by_its_content_and_has_no_column_for_a_shuffled_index(tmp_path, read, name):
    columns = {"text": ["a", None], "label": pd.Categorical(["y", "x"]), "w": np.float32([0.9, np.nan])}
    pd.DataFrame(columns, index=["q", "p"]).to_parquet(tmp_path / name)
    assert read(tmp_path / name) == [
        {"text": "a", "label": "y", "w": 0.9},
        {"text": None, "label": "x", "w": None},
    ]


def test_values_pass_from_one_file_to_another_with_their_types(tmp_path):
    parquet.write_table(pa.Table.from_pylist([ROW]), tmp_path / "in.parquet")
    with (
        open_table(tmp_path / "in.parquet") as table,
        write_table(tmp_path / "out.parquet", table.columns, ["score"]) as writer,
    ):
        writer.write(next(iter(table)).cells, np.float32(0.9))
    [row] = parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert row == ROW | {"score": 0.9}
    assert list(map(type, row.values())) == [*map(type, ROW.values()), float]


@pytest.mark.parametrize("group_rows", [1, 100])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, 1, 2.5], [None, 1.0, 2.5]),
        ([[], [{"start": 1}]], [[], [{"start": 1}]]),
        ([None, None], [None, None]),
        ([], []),
        ([1, "007", None], ["1", "007", None]),
        (["a", b"b"], ["a", "b"]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
        ([2**70], [str(2**70)]),
        ([{}, {}], ["{}", "{}"]),
        ([{"a": 1}, {"b": 2}], ['{"a": 1}', '{"b": 2}']),
        (["\ud83d"], ["\\ud83d"]),
    ],
)
def test_a_column_has_a_type_that_holds_every_value_or_is_text(
    tmp_path, monkeypatch, values, expected, group_rows
):
    monkeypatch.setattr(ours, "_GROUP_ROWS", group_rows)
    assert repr(written(tmp_path / "a.parquet", values)) == repr(expected)


def test_a_failed_write_leaves_the_older_file(tmp_path):
    written(path := tmp_path / "a.parquet", [1])
    with pytest.raises(ZeroDivisionError):
        written(path, (1 / it for it in (1, 0)))
    assert parquet.read_table(path)["a"].to_pylist() == [1]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it[:-20], "cannot be read as Parquet"),
        (lambda it: it.replace(b"good", b"food", 1), "cannot be read as a table.*checksum"),
        (gzip.compress, "gzipped Parquet file. Unpack it"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, save, read, change, message):
    written(tmp_path / "a.parquet", ["good"])
    with pytest.raises(DataError, match=message):
        read(save("b.parquet", change((tmp_path / "a.parquet").read_bytes())))


def test_without_pyarrow_the_extra_is_named(tmp_path, read, monkeypatch):
    written(tmp_path / "a.parquet", ["good"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for action in (read, lambda path: written(path, [])):
        with pytest.raises(MissingExtraError, match=r"laminax\[pyarrow\]"):
            action(tmp_path / "a.parquet")


def test_a_large_group_of_rows_is_not_read_whole(tmp_path):
    generator = random.Random(0)
    texts = [generator.randbytes(500).hex() for _ in range(30_000)]
    parquet.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    before = pa.total_allocated_bytes()
    with open_table(tmp_path / "a.parquet") as table:
        held = [pa.total_allocated_bytes() - before for _ in table]
    assert len(held) == len(texts)
    assert 0 < max(held) < 10_000_000
