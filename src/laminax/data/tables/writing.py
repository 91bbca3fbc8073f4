"""Writes rows as CSV, TSV, JSON Lines or xlsx. The file appears whole or not at all."""

import io
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from laminax.arguments import PathLike
from laminax.data.output_files import output_name, replacing, writing
from laminax.data.tables.formulas import guard
from laminax.data.tables.reading import extension
from laminax.data.tables.rows import cell_text, listed, to_json, unused_name
from laminax.data.tables.sheets import Sheet
from laminax.errors import DataError

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}
# Semicolons too, or a spreadsheet that separates by them would start a cell there.
_NEEDS_QUOTES = {",": re.compile('[,;"\t\r\n]'), "\t": re.compile('["\t\r\n]')}


class TableWriter:
    """What `write_table` gives. `added` holds the added columns' names as written; `n_rows` counts."""

    def __init__(
        self, file: io.BufferedIOBase, path: str, columns: Sequence[str], added: Sequence[str]
    ) -> None:
        self._file, self._path = file, path
        self._columns = dict.fromkeys(columns)
        self._separator = _SEPARATORS.get(extension(path))
        self.added = _free_names(added, columns)
        self.n_rows = 0
        self._write_header([*columns, *self.added])

    def write(self, cells: Mapping[str, Any], *added: Any) -> None:
        """Writes a row's cells, then one value for each added column."""
        if len(added) != len(self.added) or not cells.keys() <= self._columns.keys():
            raise DataError(
                f"{self._path} has the columns {listed(self._columns)} and {len(self.added)} added, "
                f"but a row has {listed(cells)} and {len(added)} added."
            )
        self._write_row(cells, added)
        self.n_rows += 1

    def _write_header(self, names: Sequence[str]) -> None:
        if self._separator:
            self._write_line(_delimited(names, self._separator))

    def _write_row(self, cells: Mapping[str, Any], added: Sequence[Any]) -> None:
        if self._separator:
            self._write_line(_delimited([*map(cells.get, self._columns), *added], self._separator))
        else:
            self._write_line(to_json({**cells, **dict(zip(self.added, added, strict=True))}))

    def _write_line(self, line: str) -> None:
        with writing(self._path):
            # Half an emoji has no UTF-8; its escape is what JSON would have held.
            self._file.write(line.encode("utf-8", "backslashreplace") + b"\n")


class _SheetWriter(TableWriter):
    def __init__(self, sheet: Sheet, *arguments: Any) -> None:
        self._sheet = sheet
        super().__init__(*arguments)

    def _write_header(self, names: Sequence[str]) -> None:
        self._sheet.append(names)

    def _write_row(self, cells: Mapping[str, Any], added: Sequence[Any]) -> None:
        self._sheet.append([*map(cells.get, self._columns), *added])


@contextmanager
def write_table(
    path: PathLike,
    columns: Sequence[str],
    added: Sequence[str] = (),
    *,
    source: PathLike | None = None,
) -> Iterator[TableWriter]:
    """Streams rows to an `.xlsx` file, or to `.csv`, `.tsv` or `.jsonl`, gzipped if `.gz` follows.

    The file replaces any older one only when the block ends without an error, and never replaces
    `source`. An `added` column whose name is among `columns` gets a number, so no input is lost.

    >>> import tempfile
    >>> from pathlib import Path
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with write_table(Path(folder, "out.csv"), ["text"], ["score"]) as writer:
    ...         writer.write({"text": "=1+1"}, -0.5)
    ...     print(Path(folder, "out.csv").read_text(), end="")
    text,score
    '=1+1,-0.5
    """
    name = os.path.expanduser(path)
    is_workbook = name.lower().endswith(".xlsx")
    if not is_workbook and extension(name) not in _SEPARATORS:
        raise DataError(f"{name} names no format that can be written. End it in .csv, .tsv, .jsonl or .xlsx.")
    with replacing(output_name(name, source)) as file:
        if is_workbook:
            with closing(Sheet(name)) as sheet:
                yield _SheetWriter(sheet, file, name, columns, added)
                sheet.save(file)
        else:
            yield TableWriter(file, name, columns, added)


def _free_names(added: Sequence[str], columns: Sequence[str]) -> tuple[str, ...]:
    names: list[str] = []
    for name in added:
        names.append(unused_name(name, [*columns, *names]))
        if names[-1] != name:
            logging.getLogger("laminax").warning(
                'The input has a column "%s", so the new one is "%s".', name, names[-1]
            )
    return tuple(names)


def _delimited(values: Iterable[Any], separator: str) -> str:
    # Not `csv.writer`, which cannot be told to quote for a separator other than its own.
    cells = [guard(cell_text(value)) if separator == "," else cell_text(value) for value in values]
    needs_quotes = _NEEDS_QUOTES[separator].search
    return separator.join(
        '"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell for cell in cells
    )
