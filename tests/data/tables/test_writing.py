import csv
import itertools
import json
import random
import tempfile
import tracemalloc

import numpy as np
import openpyxl
import pytest

from laminax.data.tables import open_table, write_table, writing
from laminax.errors import DataError

PIECES = ["a", "é", " ", ",", ";", "|", "\t", "\n", '"', "'", "=", "-", "@", "1", "NA", "😀", "\\", "#"]


def copy(source, target, **added):
    with open_table(source) as table, write_table(target, table.columns, added, source=source) as writer:
        for row in table:
            writer.write(row.cells, *added.values())


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.csv.gz"])
def test_what_is_written_reads_back_the_same(tmp_path, read, name):
    rng = random.Random(0)
    for _ in range(40):
        columns = ["text", "label", "note"][: rng.randint(1, 3)]
        rows = [{c: "".join(rng.choices(PIECES, k=rng.randint(0, 5))) for c in columns} for _ in range(6)]
        rows = [row for row in rows if "".join(row.values()).strip()]
        with write_table(tmp_path / name, columns) as writer:
            for row in rows:
                writer.write(row)
        with open_table(tmp_path / name, {"--text": "text"}) as table:
            assert [row.cells for row in table] == rows


def test_formulas_stay_text_in_csv_and_negative_numbers_stay_numbers(tmp_path):
    formulas, others = (
        ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\tx"],
        ["-1", "-0.5", "-1,5", "-1e-05", "'tis"],
    )
    with write_table(tmp_path / "a.csv", ["=name"]) as writer:
        for cell in formulas + others:
            writer.write({"=name": cell})
    with open(tmp_path / "a.csv", newline="") as file:
        assert [cell for [cell] in csv.reader(file)] == [f"'{cell}" for cell in ["=name", *formulas]] + others


def test_json_values_keep_their_types_and_are_json_in_a_csv_cell(save, tmp_path):
    row = {"id": 7, "text": "007", "ok": True, "none": None, "spans": [{"at": 0}], "cut": "\ud83d"}
    source = save("in.jsonl", json.dumps(row))
    copy(source, tmp_path / "out.jsonl", score=np.float32(0.9))
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {**row, "score": 0.9}
    copy(source, tmp_path / "out.csv", score=np.float32(0.9))
    assert (tmp_path / "out.csv").read_text().split("\n")[1] == '7,007,true,,"[{""at"": 0}]",\\ud83d,0.9'


def test_a_workbook_keeps_texts_as_texts_and_numbers_as_numbers(tmp_path, read):
    texts = ["=1+1", "#N/A", "007", " crème\n😀 ", "-1", "a" * 32_767]
    others = [7, True, np.float32(0.9), 10**15 + 1, float("inf"), [{"at": 0}], None]
    with write_table(tmp_path / "a.xlsx", ["=name"], ["n"]) as writer:
        for value in [*texts, *others, "_x000A_"]:
            writer.write({"=name": value}, 1)
    *cells, escaped = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]
    assert [(it.value, it.data_type) for it in cells] == [
        *((text, "s") for text in ["=name", *texts]),
        *[(7, "n"), (True, "b"), (0.9, "n"), ("1000000000000001", "s"), ("Infinity", "s")],
        *[('[{"at": 0}]', "s"), (None, "n")],
    ]
    assert escaped.value == "_x005F_x000A_"  # ECMA-376's spelling.
    assert read(tmp_path / "a.xlsx")[-1] == {"=name": "_x000A_", "n": 1}


@pytest.mark.parametrize(
    "texts, message",
    [
        (["a", "b\x0b"], r'"text" in row 3, .* U\+000B'),
        (["\ud83d"], r"U\+D83D"),
        (["\uffff"], r"U\+FFFF"),
        (["a" * 32_768], "limit of 32,767"),
        (["😀" * 16_384], "limit of 32,767"),
        (["a", "b", "c"], "at most 3 rows"),
    ],
)
def test_what_excel_cannot_hold_is_refused_and_leaves_nothing(save, tmp_path, monkeypatch, texts, message):
    monkeypatch.setattr(writing, "MAX_SHEET_ROWS", 3)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    target = save("a.xlsx", "older")
    with pytest.raises(DataError, match=message), write_table(target, ["text"]) as writer:
        for text in texts:
            writer.write({"text": text})
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "older"


def test_an_added_column_never_replaces_one_of_the_input(save, tmp_path, read):
    copy(save("in.csv", "text,Score\na,5\n"), tmp_path / "out.csv", score=0.5)
    assert read(tmp_path / "out.csv") == [{"text": "a", "Score": "5", "score_2": "0.5"}]


def test_a_failure_leaves_the_older_file_and_nothing_else(save, tmp_path):
    source, target = save("in.csv", "id,text\n1,a\n2,b\n3\n"), save("out.csv", "older")
    with pytest.raises(DataError, match="line 4"):
        copy(source, target)
    assert target.read_text() == "older"
    assert sorted(tmp_path.iterdir()) == [source, target]


@pytest.mark.parametrize(
    "name, message",
    [
        ("link.csv", "also the input"),
        ("a.xls", "End it in"),
        ("a.xlsx.gz", "End it in"),
        ("dir.csv", "a folder"),
        ("in.csv/a.csv", "Cannot write"),
    ],
)
def test_a_bad_target_is_refused(save, tmp_path, name, message):
    source = save("in.csv", "text\na\n")
    (tmp_path / "link.csv").symlink_to(source)
    (tmp_path / "dir.csv").mkdir()
    with pytest.raises(DataError, match=message):
        copy(source, tmp_path / name)
    assert source.read_text() == "text\na\n"


@pytest.mark.parametrize(
    "name, line, output",
    [
        ("a.csv", "1,{}\n", "out.tsv"),
        ("a.jsonl", '{{"text": "{}"}}\n', "out.tsv"),
        ("a.csv", "1,{}\n", "out.xlsx"),
    ],
)
def test_ten_times_the_rows_take_the_same_memory(save, tmp_path, name, line, output):
    peaks = []
    for n_rows in (300, 3000):
        source = save(name, "id,text\n" * (name == "a.csv") + line.format("a" * 3000) * n_rows)
        tracemalloc.start()
        copy(source, tmp_path / output)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_any_mix_of_apostrophes_and_formulas_is_safe_and_reads_back(tmp_path, read):
    cells = ["".join(it) for size in range(1, 7) for it in itertools.product("'=a ", repeat=size)]
    with write_table(tmp_path / "a.csv", ["id", "text"]) as writer:
        for cell in cells:
            writer.write({"id": 1, "text": cell})
    with open(tmp_path / "a.csv", newline="") as file:
        assert not any(cell.lstrip().startswith("=") for _, cell in csv.reader(file))
    assert [text for (text,) in read(tmp_path / "a.csv", "text")] == cells
