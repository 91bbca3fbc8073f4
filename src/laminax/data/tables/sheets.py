"""Writes rows to an Excel workbook, through openpyxl, which keeps them in a temporary file until the end."""

import json
import math
import re
import zipfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from laminax.data.tables.rows import MAX_COLUMNS, MAX_SHEET_ROWS, cell_text, shown, to_json
from laminax.errors import DataError, import_extra
from laminax.files import failing_as

_MAX_CELL_CHARS = 32_767
_EXACT_BELOW = 10**15  # Excel keeps fifteen digits.
_ILLEGAL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LIKE_AN_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")  # Excel would read "_x0041_" as "A".
_ADVICE = "Write .csv or .jsonl instead."


class Sheet:
    """The one sheet of a new workbook. Texts are stored as texts, so none is a formula."""

    def __init__(self, path: str) -> None:
        self._openpyxl = import_extra("openpyxl", "xlsx", "Writing a workbook")
        self._book = self._openpyxl.Workbook(write_only=True)
        self._path, self._sheet = path, self._book.create_sheet()
        self._header: Sequence[str] = ()
        self._n_rows = 0

    def append(self, values: Sequence[Any]) -> None:
        """Adds a row. The first is the header."""
        if self._n_rows == MAX_SHEET_ROWS or len(values) > MAX_COLUMNS:
            limits = f"{MAX_SHEET_ROWS:,} rows, the header included, and {MAX_COLUMNS:,} columns"
            raise DataError(f"Cannot write {self._path}: a sheet holds at most {limits}. {_ADVICE}")
        self._header, self._n_rows = self._header or values, self._n_rows + 1
        cells = list(map(self._cell, values, self._header))
        with self._writing():
            self._sheet.append(cells)

    def save(self, file: Any) -> None:
        # `Workbook.save` leaves its archive open if it fails.
        with self._writing(), zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            self._openpyxl.writer.excel.ExcelWriter(self._book, archive).save()

    def close(self) -> None:
        """Removes the rows of a sheet that was not saved, which openpyxl would keep until Python exits."""
        with suppress(Exception):
            self._sheet.close()
        with suppress(Exception):
            self._sheet._writer.cleanup()

    def _writing(self) -> AbstractContextManager[None]:
        return failing_as(DataError, f"Cannot write {self._path}")  # To lxml, a full disk is no OSError.

    def _cell(self, value: Any, column: str) -> Any:
        value = value if isinstance(value, str) else json.loads(to_json(value))
        if value in (None, ""):
            return None
        if (isinstance(value, int) and abs(value) < _EXACT_BELOW) or (
            isinstance(value, float) and math.isfinite(value)
        ):
            return value
        text = _LIKE_AN_ESCAPE.sub("_x005F_", cell_text(value))
        if found := _ILLEGAL.search(text):
            raise self._unfit(
                column, f"has the character U+{ord(found[0]):04X}, which a workbook cannot hold"
            )
        if len(text.encode("utf-16-le")) > 2 * _MAX_CELL_CHARS:  # openpyxl would cut it in silence.
            raise self._unfit(column, f"is over Excel's limit of {_MAX_CELL_CHARS:,} characters")
        cell = self._openpyxl.cell.WriteOnlyCell(self._sheet, text)
        cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error.
        return cell

    def _unfit(self, column: str, problem: str) -> DataError:
        where = f'"{shown(column)}" in row {self._n_rows:,}, counting the header,'
        return DataError(f"Cannot write {self._path}: {where} {problem}. {_ADVICE}")
