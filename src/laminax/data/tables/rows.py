"""What every format is read into, and the limits that all of them share."""

import itertools
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from laminax.arguments import PathLike
from laminax.data.text_files import open_text
from laminax.errors import DataError

MAX_CELL_CHARS = 1_000_000
MAX_ROW_CHARS = 8 * MAX_CELL_CHARS  # Room for a full cell of JSON escapes, at six characters each.
MAX_COLUMNS, MAX_SHEET_ROWS = 16_384, 1_048_576  # As many as a spreadsheet has.

Wanted = Mapping[str, str]
"""Column names by the flag that chose each: `{"--text": "review"}`. With no flag, by itself."""


@dataclass(frozen=True, slots=True)
class Row:
    """One row: its file, the line on which it starts, and its cells by the file's own column names."""

    path: str
    line: int
    cells: dict[str, Any]

    def value(self, column: str) -> Any:
        """The cell as it is stored. `column` matches whatever its case and spaces."""
        if column in self.cells:
            return self.cells[column]
        for name in matching(column, self.cells):
            return self.cells[name]
        raise error_at(self.path, self.line, f'no "{column}". This row has: {listed(self.cells)}.')

    def text(self, column: str) -> str:
        """The cell as text that a tokenizer accepts. An empty cell gives ""."""
        value = self.value(column)
        if isinstance(value, list | dict):
            problem = f'"{column}" must hold one text or number, got {shown(cell_text(value))}.'
            raise error_at(self.path, self.line, problem)
        text = cell_text(value)
        # JSON can spell half an emoji, which no tokenizer takes.
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@dataclass(frozen=True)
class Table:
    """An open table. Iterating gives its rows in order, once."""

    path: str
    columns: tuple[str, ...]
    rows: Iterator[Row]

    def __iter__(self) -> Iterator[Row]:
        return self.rows


def cell_text(value: Any) -> str:
    """Text as it is, nothing for `None`, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else to_json(value)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_from_numpy)


def _from_numpy(value: Any) -> Any:
    if getattr(value, "dtype", None) == "float32" and value.ndim == 0:
        return float(str(value))  # 0.9, where widening would give 0.8999999761581421.
    return value.tolist() if hasattr(value, "tolist") else str(value)


def column_key(name: str) -> str:
    """A column's name without what does not count: case, spaces and Unicode spelling."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("\ufeff", "").split())


def matching(column: str, names: Iterable[str]) -> list[str]:
    """The names that are exactly `column` or, failing that, are so but for case and spaces."""
    key = column_key(column)
    alike = [name for name in names if column_key(name) == key]
    return [name for name in alike if name == column] or alike


def check_columns(path: str, columns: Sequence[str], wanted: Wanted) -> None:
    """Refuses a table in which a wanted column is absent, or is there twice."""
    for flag, column in wanted.items():
        found = matching(column, columns)
        if not found:
            raise DataError(
                f'{path} has no column "{column}". Its columns are: {listed(filter(None, columns))}.'
                + f" Choose one with {flag}." * (flag != column)
            )
        if len(found) > 1:
            raise DataError(f'{path} has {len(found)} columns named "{column}". Rename all but one.')


def unused_name(name: str, taken: Iterable[str]) -> str:
    """`name`, or the first of `name_2`, `name_3`... that is not taken."""
    keys = set(map(column_key, taken))
    candidate, number = name, 1
    while column_key(candidate) in keys:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


class TextFile(ExitStack):
    """A text file that is read in several passes, all of which are closed when its block ends."""

    def __init__(self, path: PathLike, encoding: str | None) -> None:
        super().__init__()
        self.path, self.encoding = os.path.expanduser(path), encoding

    def lines(self) -> Iterator[tuple[int, str]]:
        """Lines with their numbers and ends. An endless line, or endless empty ones, are refused early."""
        file = self.enter_context(open_text(self.path, encoding=self.encoding))
        last_text = blank_size = 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
            last_text, blank_size = (last_text, blank_size + len(line)) if line.isspace() else (number, 0)
            if blank_size > MAX_ROW_CHARS or number - last_text > MAX_SHEET_ROWS:
                raise error_at(self.path, last_text + 1, "the empty lines from here on are over the limit.")
            if len(line) > MAX_ROW_CHARS:
                raise error_at(
                    self.path, number, f"the line is over the limit of {MAX_ROW_CHARS:,} characters."
                )
            yield number, line

    def first_lines(self, count: int) -> list[str]:
        """The first `count` lines that are not empty, or fewer if they are long."""
        lines, size = [], 0
        for line in itertools.islice((line for _, line in self.lines() if not line.isspace()), count):
            lines.append(line)
            if (size := size + len(line)) > MAX_CELL_CHARS:
                break
        return lines


def check_row_size(path: str, line: int, cells: Sequence[Any]) -> None:
    if len(cells) > MAX_COLUMNS:
        raise error_at(path, line, f"the row is over the limit of {MAX_COLUMNS:,} columns.")
    if any(isinstance(cell, str) and len(cell) > MAX_CELL_CHARS for cell in cells):
        raise error_at(path, line, f"a cell is over the limit of {MAX_CELL_CHARS:,} characters. Shorten it.")


def error_at(path: str, line: int, problem: str) -> DataError:
    return DataError(f"{path}, line {line}: {problem}")


def shown(text: str) -> str:
    """`text`, short and printable enough for a message."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:60]) + "..." * (len(text) > 60)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(map(shown, names[:30])) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
