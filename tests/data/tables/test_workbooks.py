import datetime
import gzip
import zipfile

import pytest

from laminax.data.tables import open_table
from laminax.errors import DataError

openpyxl = pytest.importorskip("openpyxl")


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    book.active.append(["Notes", "by"])
    sheet = book.create_sheet("Data")
    for row in [
        ["Reviews"],
        [],
        ["Text ", "label", "day"],
        ["NA", 1, datetime.date(2024, 2, 1)],
        [],
        [7, 2.5],
    ]:
        sheet.append(row)
    sheet["A6"].number_format = sheet["E6"].number_format = "000"
    return book


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_sheet_with_the_wanted_columns_is_read(book, tmp_path, save, caplog, pack):
    book.save(tmp_path / "a.xlsx")
    with open_table(save("b.xlsx", pack((tmp_path / "a.xlsx").read_bytes())), {"--text": "text"}) as table:
        assert [(row.line, row.cells) for row in table] == [
            (4, {"Text": "NA", "label": 1, "day": "2024-02-01"}),
            (6, {"Text": "007", "label": 2.5, "day": None}),
        ]
    assert 'only the sheet "Data" is read, not: Sheet' in caplog.text


def test_a_formula_with_no_result_is_not_taken_for_an_empty_cell(book, tmp_path, read):
    book["Data"]["A4"] = "=B4&B6"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="line 4: the formula in A4 has no stored result"):
        read(tmp_path / "a.xlsx", "text")


def test_a_workbook_that_unpacks_too_far_is_refused(book, tmp_path, read):
    book.save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", bytes(17 << 20))
    with pytest.raises(DataError, match="over the limit for a workbook"):
        read(tmp_path / "a.xlsx", "text")


def test_a_sheet_padded_with_endless_empty_cells_is_refused(book, tmp_path, read):
    for row in range(10, 200):
        book.active.cell(row, 16_000).number_format = "0"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="over the limit on empty cells"):
        read(tmp_path / "a.xlsx", "text")


def test_a_damaged_workbook_is_refused(save, read):
    with pytest.raises(DataError, match="cannot be read as an xlsx workbook"):
        read(save("a.xlsx", b"PK\x03\x04 cut short"))
